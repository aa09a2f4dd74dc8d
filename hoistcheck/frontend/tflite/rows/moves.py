"""Operators that move elements, or make them from sizes."""

from collections.abc import Callable, Sequence

from hoistcheck.frontend.tflite import numbers
from hoistcheck.frontend.tflite.calls import Call, Row
from hoistcheck.lowering import building, maths, moves, resampling, scalars, sizes, tensors
from hoistcheck.lowering.casts import cast
from hoistcheck.lowering.elements import F32, I32, I64, element_of
from hoistcheck.lowering.errors import MisfitError
from hoistcheck.lowering.moves import Span
from hoistcheck.lowering.program import require, require_at_least
from hoistcheck.lowering.reductions import converted
from hoistcheck.lowering.scalars import Scalar
from hoistcheck.lowering.sizes import Size
from hoistcheck.lowering.structured import broadcast_shapes
from hoistcheck.lowering.tensors import Tensor


def _move(
    move: Callable[[Call, Tensor], Tensor | list[Tensor]], index: int = 0, refuses: str = ""
) -> Row:
    return Row(lambda call: call.moved(lambda x: move(call, x), index), refuses)


def _join(join: Callable[[Sequence[Tensor], int], Tensor]) -> Row:
    return Row(
        lambda call: call.moved(
            lambda *parts: join(parts, call.option("axis")), *range(len(call.values))
        )
    )


def _reshape(call: Call, x: Tensor) -> Tensor:
    if call.has(1) and call[1].rank == 1:
        return moves.reshape_as_told(x, call.sizes(1, "shape"))
    listed = [int(size) for size in call.option("newShape", ())]
    return moves.reshape(x, [] if listed == [0] else listed)


def _squeeze(call: Call, x: Tensor) -> Tensor:
    axes = [int(axis) for axis in call.option("squeezeDims", ())]
    for size in () if axes else x.shape:
        if size != 1:
            require(1 - sizes.equal(size, 1), "its result would have another rank")
    return moves.squeeze(x, *(axes or [axis for axis, size in enumerate(x.shape) if size == 1]))


def _slice(call: Call, x: Tensor) -> Tensor:
    starts, lengths = call.sizes(1, "start"), call.sizes(2, "size")
    x.require_rank(len(starts)).require_rank(len(lengths))
    spans = {}
    for axis, (size, start, length) in enumerate(zip(x.shape, starts, lengths, strict=True)):
        length = sizes.select(sizes.equal(length, -1), size - start, length)
        for each in (start, length, size - start - length):
            require(sizes.at_least(each, 0), f"its slice lies outside an axis of {size}")
        spans[axis] = Span(start, length)
    return moves.take(x, spans)


def _strided_slice(call: Call, x: Tensor) -> Tensor:
    starts, ends, steps = (
        call.sizes(n, what) for n, what in enumerate(("start", "end", "stride"), 1)
    )
    if not len(starts) == len(ends) == len(steps):
        raise MisfitError("its starts, ends and strides differ in length")

    def has(mask: str, number: int) -> bool:
        return bool(call.option(f"{mask}Mask") >> number & 1)

    named = sum(not has("ellipsis", n) and not has("newAxis", n) for n in range(len(starts)))
    if named > x.rank:
        raise MisfitError(f"it slices {named} of {x.rank} axes")
    spans: dict[int, Span] = {}
    shape: list[Size] = []
    axis = 0
    for n, (start, end, step) in enumerate(zip(starts, ends, steps, strict=True)):
        if has("ellipsis", n):
            shape, axis = [*shape, *x.shape[axis : axis + x.rank - named]], axis + x.rank - named
            continue
        if has("newAxis", n):
            shape.append(1)
            continue
        size = x.shape[x.axis(axis)]
        if has("shrinkAxis", n):
            place = (
                0
                if has("begin", n)
                else sizes.select(sizes.at_least(start, 0), start, start + size)
            )
            require(
                sizes.at_least(place, 0) * sizes.at_least(size - 1, place),
                f"its index lies outside an axis of {size}",
            )
            spans[axis] = Span(place, 1)
        else:
            first = None if has("begin", n) else start
            end = end + moves.span(size, first, None, step).start if call.option("offset") else end
            spans[axis] = moves.span(size, first, None if has("end", n) else end, step)
            shape.append(spans[axis].length)
        axis += 1
    return moves.reshape(moves.take(x, spans), [*shape, *x.shape[axis:]])


def _pairs(call: Call, index: int, what: str) -> list[tuple[Size, Size]]:
    listed = call.sizes(index, what)
    for each in listed:
        require_at_least(each, 0)
    return list(zip(listed[::2], listed[1::2], strict=False))


def _zero(call: Call, x: Tensor) -> int:
    """Returns what stands for 0 in a tensor that is being moved."""
    return (
        numbers.scale_and_zero(call.output)[1]
        if call.output.quantization and x.element != F32
        else 0
    )


def _pad(call: Call) -> list[Tensor]:
    pads = _pairs(call, 1, "padding")
    if call.has(2):
        return call.moved(lambda x, filler: moves.pad(x, pads, filler=filler), 0, 2)
    return call.moved(lambda x: moves.pad(x, pads, filler=_zero(call, x)), 0)


def _mirror_pad(call: Call, x: Tensor) -> Tensor:
    return moves.pad(
        x, _pairs(call, 1, "padding"), "symmetric" if call.option("mode") else "reflect"
    )


def _split(call: Call, x: Tensor) -> list[Tensor]:
    (axis,), count = call.numbers(0, "axis"), len(call.operator.outputs)
    return moves.split(x, axis, [x.shape[x.axis(axis)] // count] * count)


def _split_unevenly(call: Call, x: Tensor) -> list[Tensor]:
    lengths, (axis,) = call.sizes(1, "lengths"), call.numbers(2, "axis")
    rest = x.shape[x.axis(axis)] - sum(lengths) - 1
    return moves.split(
        x, axis, [sizes.select(sizes.equal(each, -1), rest, each) for each in lengths]
    )


def _unpack(call: Call, x: Tensor) -> list[Tensor]:
    axis = call.option("axis")
    return [
        moves.squeeze(each, axis) for each in moves.split(x, axis, [1] * len(call.operator.outputs))
    ]


def _block(call: Call) -> int:
    require_at_least(block := int(call.option("blockSize")), 1)
    return block


def _depth_to_space(call: Call, x: Tensor) -> Tensor:
    (batch, height, width, depth), block = x.require_rank(4).shape, _block(call)
    parts = moves.reshape(x, (batch, height, width, block, block, depth // block**2))
    return moves.reshape(
        moves.transpose(parts, (0, 1, 3, 2, 4, 5)),
        (batch, height * block, width * block, parts.shape[5]),
    )


def _space_to_depth(call: Call, x: Tensor) -> Tensor:
    (batch, height, width, depth), block = x.require_rank(4).shape, _block(call)
    parts = moves.reshape(x, (batch, height // block, block, width // block, block, depth))
    return moves.flatten(moves.transpose(parts, (0, 1, 3, 2, 4, 5)), 1, 2, 3)


def _blocks(call: Call, x: Tensor) -> tuple[list[int], list[tuple[Size, Size]]]:
    blocks, ends = call.numbers(1, "block shape"), _pairs(call, 2, "padding")
    if x.rank != len(blocks) + 2 or len(ends) != len(blocks) or min(blocks, default=0) < 1:
        raise MisfitError("its blocks do not fit its input")
    return blocks, ends


def _space_to_batch(call: Call, x: Tensor) -> Tensor:
    blocks, pads = _blocks(call, x)
    x = moves.pad(x, [(0, 0), *pads, (0, 0)], filler=_zero(call, x))
    space = [size // block for size, block in zip(x.shape[1:], blocks, strict=False)]
    parts = moves.reshape(
        x, [x.shape[0], *(n for pair in zip(space, blocks, strict=True) for n in pair), x.shape[-1]]
    )
    order = [*range(2, parts.rank - 1, 2), 0, *range(1, parts.rank, 2)]
    return moves.reshape(
        moves.transpose(parts, order), [x.shape[0] * sizes.product(blocks), *space, x.shape[-1]]
    )


def _batch_to_space(call: Call, x: Tensor) -> Tensor:
    (blocks, crops), count = _blocks(call, x), x.rank - 2
    parts = moves.reshape(x, [*blocks, x.shape[0] // sizes.product(blocks), *x.shape[1:]])
    order = [count, *(axis for n in range(count) for axis in (count + 1 + n, n)), parts.rank - 1]
    whole = moves.flatten(moves.transpose(parts, order), *range(1, parts.rank, 2))
    return moves.pad(whole, [(0, 0), *((-low, -high) for low, high in crops), (0, 0)])


def _resized_axes(call: Call, x: Tensor) -> dict[int, tuple[Size, Callable[[], Scalar]]]:
    """Returns the new height and width, each with its step through the source."""
    found: dict[int, tuple[Size, Callable[[], Scalar]]] = {}
    for axis, after in enumerate(wanted := call.sizes(1, "size"), 1):
        require_at_least(after, 1)
        before = x.require_rank(4).shape[axis]
        ends = sizes.at_least(after, 2) * int(bool(call.option("alignCorners")))

        def step(before: Size = before - ends, after: Size = after - ends) -> Scalar:
            return scalars.known(before, F32) / after

        found[axis] = after, step
    require(int(len(wanted) == 2), "its size must have two elements")
    return found


def _resize_nearest(call: Call, x: Tensor) -> Tensor:
    is_aligned, offset = call.option("alignCorners"), 0.5 * call.option("halfPixelCenters")
    is_unsigned = numbers.outer_type(call.output).name == "uint8"

    def place(axis: int, after: Size, step: Callable[[], Scalar]) -> resampling.Place:
        if is_unsigned and not is_aligned and not offset:
            # LiteRT's kernel for these steps in fixed point.
            return lambda at: cast(
                (cast(at, I64) * (x.shape[axis] * 65536 // after + 1)) >> 16, F32
            )
        return lambda at: (maths.round_away if is_aligned else maths.floor)(
            (cast(at, F32) + offset) * step()
        )

    axes = _resized_axes(call, x)
    return resampling.picked(
        x, {axis: (after, place(axis, after, step)) for axis, (after, step) in axes.items()}
    )


def _resize_linear(call: Call) -> Tensor:
    x, offset = converted(call.real(0), F32), 0.5 * call.option("halfPixelCenters")
    for axis, (after, step) in reversed(_resized_axes(call, x).items()):

        def taps(at: Scalar, step: Callable[[], Scalar] = step) -> list[resampling.Tap]:
            return resampling.linear_taps(((cast(at, F32) + offset) * step() - offset).max(0))

        x = resampling.interpolated(x, axis, after, taps)
    return converted(call.result(x), element_of(call.output.dtype))


def _broadcast(call: Call, x: Tensor) -> Tensor:
    shape = tuple(call.sizes(1, "shape"))
    tensors.require_room(shape)
    return moves.expand(moves.fitted(x, shape), shape)


def _shape(call: Call, listed: Sequence[Size] | Size) -> Tensor:
    element = element_of(call.output.dtype)
    if element not in (I32, I64):
        raise MisfitError(f"its result is {element}")
    return tensors.from_sizes(listed, element)


ROWS = {
    "BATCH_TO_SPACE_ND": _move(_batch_to_space),
    "BROADCAST_ARGS": Row(
        lambda call: _shape(
            call, broadcast_shapes(*(tuple(call.sizes(n, "shape")) for n in (0, 1)))
        )
    ),
    "BROADCAST_TO": _move(_broadcast),
    "CONCATENATION": _join(moves.concatenate),
    "DEPTH_TO_SPACE": _move(_depth_to_space),
    "EXPAND_DIMS": _move(lambda call, x: moves.unsqueeze(x, *call.numbers(1, "axis"))),
    "FILL": _move(lambda call, x: moves.expand(moves.reshape(x, ()), call.sizes(0, "shape")), 1),
    "MIRROR_PAD": _move(_mirror_pad),
    "PACK": _join(moves.stack),
    "PAD": Row(_pad),
    "PADV2": Row(_pad),
    "RANGE": Row(lambda call: building.counting(call[0], call[1], call[2])),
    "RANK": Row(lambda call: _shape(call, call[0].rank)),
    "RESHAPE": _move(_reshape),
    "RESIZE_BILINEAR": Row(_resize_linear),
    "RESIZE_NEAREST_NEIGHBOR": _move(_resize_nearest),
    "REVERSE_SEQUENCE": _move(
        lambda call, x: building.reverse_starts(
            x, call[1], call.option("batchDim"), call.option("seqDim")
        )
    ),
    "REVERSE_V2": _move(lambda call, x: moves.reverse(x, *call.numbers(1, "axis"))),
    "SHAPE": Row(lambda call: _shape(call, call[0].shape)),
    "SLICE": _move(_slice),
    "SPACE_TO_BATCH_ND": _move(_space_to_batch),
    "SPACE_TO_DEPTH": _move(_space_to_depth),
    "SPLIT": _move(_split, 1),
    "SPLIT_V": _move(_split_unevenly),
    "SQUEEZE": _move(_squeeze),
    "STRIDED_SLICE": _move(_strided_slice),
    "TILE": _move(lambda call, x: moves.tile(x, call.sizes(1, "multiples"))),
    "TRANSPOSE": _move(lambda call, x: moves.transpose(x, call.numbers(1, "order"))),
    "UNPACK": _move(_unpack),
}
