"""Operators that move elements, or make them from sizes."""

from hoistcheck.frontend.onnx import nodes
from hoistcheck.frontend.onnx.nodes import Node, Row, Value
from hoistcheck.frontend.onnx.rows import axes as named_axes
from hoistcheck.frontend.onnx.splitting import RanksDifferError
from hoistcheck.lowering import building, moves, readback, sizes, tensors
from hoistcheck.lowering.casts import cast
from hoistcheck.lowering.elements import F32, I64
from hoistcheck.lowering.errors import MisfitError
from hoistcheck.lowering.program import require, require_at_least
from hoistcheck.lowering.scalars import Scalar, where
from hoistcheck.lowering.structured import generate, generic, position
from hoistcheck.lowering.tensors import Tensor


def _constant(node: Node) -> Tensor:
    name = str(node.source.outputs[0].name)
    if (tensor := node.get("value")) is not None:
        return nodes.constant(tensor, name)
    for kind, element in (("float", F32), ("int", I64)):
        for attribute in (f"value_{kind}", f"value_{kind}s"):
            if (numbers := node.get(attribute)) is not None:
                return tensors.constant(numbers, element, name)
    return tensors.constant(0)  # Its attribute is left unread, and so is refused.


def _constant_of_shape(node: Node) -> Tensor:
    given = node.get("value")
    filler = tensors.constant(0, F32) if given is None else nodes.constant(given)
    return moves.expand(moves.reshape(filler, ()), readback.read(node[0], "shape"))


def _shape(node: Node) -> Tensor:
    return tensors.from_sizes(node[0].shape[node.get("start") : node.get("end")])


def _reshape(node: Node) -> Tensor:
    x, wanted = node[0], node.sizes("shape", 1)
    if wanted is None:
        raise MisfitError("it has no shape")
    if not node.get("allowzero"):
        if 0 in wanted[x.rank :]:
            raise MisfitError("its shape copies a size that its input lacks")
        for axis, size in enumerate(wanted[: x.rank]):
            if size == 0 or sizes.bounds(size)[0] < 0:
                wanted[axis] = sizes.select(sizes.equal(size, 0), x.shape[axis], size)
    return moves.reshape_as_told(x, wanted)


def _squeeze(node: Node) -> Tensor:
    x, axes = node[0], node.sizes("axes", 1)
    if axes:
        dropped = named_axes.marks(axes, x.rank, distinct=not tensors.is_fixed(axes))
        for is_dropped, size in zip(dropped, x.shape, strict=True):
            require(sizes.either(1 - is_dropped, sizes.equal(size, 1)), f"{size} must equal 1")
    else:
        dropped = [sizes.resolved(sizes.equal(size, 1)) for size in x.shape]
        for is_dropped in dropped:
            if not isinstance(is_dropped, int):
                raise RanksDifferError(1 - is_dropped)
    count = sum(tensors.fixed(dropped)) if tensors.is_fixed(dropped) else len(axes or ())
    return moves.reshape(x, named_axes.without(x.shape, dropped, count))


def _unsqueeze(node: Node) -> Tensor:
    x, axes = node[0], node.sizes("axes", 1) or []
    return moves.reshape(
        x, named_axes.with_ones(x.shape, named_axes.marks(axes, x.rank + len(axes)))
    )


def _flatten(node: Node) -> Tensor:
    x, axis = node[0], node.get("axis", 1)
    return moves.flatten(x, axis if axis == x.rank else x.axis(axis))


def _transpose(node: Node) -> Tensor:
    return moves.transpose(node[0], node.get("perm") or range(node[0].rank)[::-1])


def _slice(node: Node) -> Tensor:
    x, starts, ends = node[0], node.sizes("starts", 1) or [], node.sizes("ends", 2) or []
    axes = node.sizes("axes", 3) or list(range(len(starts)))
    steps = node.sizes("steps", 4) or [1] * len(starts)
    # Where a call names the axes, these numbers take part in its arithmetic.
    starts, ends, steps = (list(map(moves.in_reach, each)) for each in (starts, ends, steps))
    starts = named_axes.spread(axes, starts, [0] * x.rank)
    ends = named_axes.spread(axes, ends, [moves.TO_THE_END] * x.rank)
    steps = named_axes.spread(axes, steps, [1] * x.rank)
    spans = {}
    for axis, (size, start, end, step) in enumerate(zip(x.shape, starts, ends, steps, strict=True)):
        if step != 1:
            # Going backwards, ONNX starts at the first element from any place before it.
            start = sizes.select(sizes.at_least(step, 0), start, sizes.maximum(start, -size))
        spans[axis] = moves.span(size, start, end, step)
    return moves.take(x, spans)


def _split(node: Node) -> list[Tensor]:
    x, count, axis = node[0], len(node.source.outputs), node.get("axis", 0)
    size, lengths = x.shape[x.axis(axis)], node.sizes("split", 1)
    if node.get("num_outputs") is not None and not lengths:
        each = sizes.rounded_up(size, count)
        lengths = [*[each] * (count - 1), size - each * (count - 1)]
    lengths = lengths or [size // count] * count
    if len(lengths) != count:
        raise MisfitError(f"it has {len(lengths)} lengths for {count} results")
    return moves.split(x, axis, lengths)


def _pad(node: Node) -> Tensor:
    x, numbers = node[0], node.sizes("paddings" if node.opset < 2 else "pads", 1) or []
    mode = node.choice("mode", ("constant", "edge", "reflect", "wrap"), "constant")
    axes = node.sizes("axes", 3) or list(range(x.rank))
    lows, highs = (
        named_axes.spread(axes, half, [0] * x.rank)
        for half in (numbers[: len(axes)], numbers[len(axes) :])
    )
    filler = node.optional(2)
    filler = None if filler is None or filler.is_empty else filler
    return moves.pad(x, list(zip(lows, highs, strict=True)), mode, filler or node.get("value", 0))


def _center_crop_pad(node: Node) -> Tensor:
    x, given = node[0], readback.read(node[1], "shape")
    wanted = named_axes.spread(node.get("axes") or range(x.rank), given, x.shape)
    extras = [goal - size for goal, size in zip(wanted, x.shape, strict=True)]
    lows = [sizes.select(sizes.at_least(extra, 0), extra // 2, -(-extra // 2)) for extra in extras]
    return moves.pad(x, [(low, extra - low) for low, extra in zip(lows, extras, strict=True)])


def _blocks(node: Node) -> tuple[int, bool]:
    block = node.required("blocksize")
    require_at_least(block, 1)
    return block, node.choice("mode", {"DCR": True, "CRD": False}, "DCR")


def _depth_to_space(node: Node) -> Tensor:
    (batch, depth, height, width), (block, depth_last) = (
        node[0].require_rank(4).shape,
        _blocks(node),
    )
    depth //= block * block
    parts = (block, block, depth) if depth_last else (depth, block, block)
    order = (0, 3, 4, 1, 5, 2) if depth_last else (0, 1, 4, 2, 5, 3)
    moved = moves.transpose(moves.reshape(node[0], (batch, *parts, height, width)), order)
    return moves.reshape(moved, (batch, depth, height * block, width * block))


def _space_to_depth(node: Node) -> Tensor:
    (batch, depth, height, width), (block, depth_last) = (
        node[0].require_rank(4).shape,
        _blocks(node),
    )
    height, width = height // block, width // block
    order = (0, 3, 5, 1, 2, 4) if depth_last else (0, 1, 3, 5, 2, 4)
    moved = moves.transpose(
        moves.reshape(node[0], (batch, depth, height, block, width, block)), order
    )
    return moves.reshape(moved, (batch, depth * block * block, height, width))


def _range(node: Node) -> Tensor:
    node.ignore("stash_type")
    return building.counting(
        node[0], node[1], node.optional(2) or tensors.constant(1, node[0].element)
    )


def _eye_like(node: Node) -> Tensor:
    x, shift = node[0].require_rank(2), node.get("k", 0)
    element = node.element("dtype", x.element)
    return generate(x.shape, lambda row, column: cast(column.equals(row + shift), element))


def _triangle(node: Node) -> Tensor:
    x, is_upper = node[0], node.get("upper", 1)
    shift = moves.reshape(node.optional(1) or tensors.constant(0), ())

    def element(each: Scalar, by: Scalar) -> Scalar:
        offset = cast(position(x.rank - 1) - position(x.axis(-2)), I64)
        return where(offset >= by if is_upper else offset <= by, each, 0)

    return generic(x.shape, [(x, range(x.rank)), (shift, [])], element)


def _identity(node: Node) -> list[Value]:
    return [node.value(0)]


ROWS = {
    "CenterCropPad": Row(_center_crop_pad),
    "Concat": Row(lambda node: moves.concatenate([node[0], *node.inputs[1:]], node.get("axis", 1))),
    "Constant": Row(_constant, "strings and sparse tensors"),
    "ConstantOfShape": Row(_constant_of_shape),
    "DepthToSpace": Row(_depth_to_space),
    "Expand": Row(lambda node: moves.expand(node[0], readback.read(node[1], "shape"))),
    "EyeLike": Row(_eye_like),
    "Flatten": Row(_flatten),
    "Identity": Row(_identity),
    "Pad": Row(_pad),
    "Range": Row(_range),
    "Reshape": Row(_reshape),
    "ReverseSequence": Row(
        lambda node: building.reverse_starts(
            node[0], node[1], node.get("batch_axis", 1), node.get("time_axis", 0)
        )
    ),
    "Shape": Row(_shape),
    "Size": Row(lambda node: tensors.from_sizes(node[0].count)),
    "Slice": Row(_slice),
    "SpaceToDepth": Row(_space_to_depth),
    "Split": Row(_split),
    "Squeeze": Row(_squeeze),
    "Tile": Row(lambda node: moves.tile(node[0], readback.read(node[1], "repeats"))),
    "Transpose": Row(_transpose),
    "Trilu": Row(_triangle),
    "Unsqueeze": Row(_unsqueeze),
    "com.microsoft.Range": Row(_range),
    "com.microsoft.Trilu": Row(_triangle),
}
