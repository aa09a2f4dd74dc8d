"""Matmuls, convolutions, poolings and normalizations."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from hoistcheck.frontend.onnx.nodes import Node, Row
from hoistcheck.lowering import (
    indexing,
    maths,
    moves,
    products,
    readback,
    reductions,
    sizes,
    spreading,
    tensors,
    windows,
)
from hoistcheck.lowering.casts import cast, widened
from hoistcheck.lowering.elements import F32, Element
from hoistcheck.lowering.errors import MisfitError, UnsupportedError
from hoistcheck.lowering.program import require_equal
from hoistcheck.lowering.reductions import converted, wide
from hoistcheck.lowering.scalars import Scalar, where
from hoistcheck.lowering.sizes import Size
from hoistcheck.lowering.structured import elementwise, full
from hoistcheck.lowering.tensors import Shape, Tensor
from hoistcheck.lowering.windows import Image, Slide


def with_bias(sums: Tensor, bias: Tensor | None, element: Element) -> Tensor:
    """Adds a bias that broadcasts, and rounds to the result's type."""
    if bias is None:
        return converted(sums, element)
    bias = moves.fitted(bias, sums.shape)
    return elementwise(
        lambda total, term: cast(total + cast(term, total.element), element), sums, bias
    )


def by_channel(vector: Tensor, x: Tensor) -> Tensor:
    """Lines up a vector with an element for each channel."""
    require_equal(vector.count, x.shape[x.axis(1)])
    return moves.along(vector, 1, x.rank)


def gemm(node: Node, a: Tensor, b: Tensor, bias: Tensor | None, beta: float) -> Tensor:
    alpha = node.get("alpha", 1.0)
    flipped = {"left_transposed": node.get("transA", 0), "right_transposed": node.get("transB", 0)}
    sums = products.matmul(a, b.require_rank(2), **flipped)
    if not a.element.is_float and (alpha % 1 or beta % 1):
        raise UnsupportedError("it scales integers by a fraction")
    if alpha != 1:
        sums = elementwise(lambda total: total * alpha, sums)
    if bias is not None and beta not in (0, 1):
        bias = elementwise(lambda term: widened(term) * beta, bias)
    return with_bias(sums, bias if beta else None, a.element)


def _gemm(node: Node) -> Tensor:
    node.ignore("broadcast")
    return gemm(node, node[0], node[1], node.optional(2), node.get("beta", 1.0))


def _einsum(node: Node) -> Tensor:
    left, arrow, right = node.required("equation").replace(" ", "").partition("->")
    if len(terms := left.split(",")) != len(node.inputs):
        raise MisfitError(f"its equation has {len(terms)} terms for {len(node.inputs)} inputs")

    def labels(term: str, hidden: int) -> list[Hashable]:
        before, dots, after = term.partition("...")
        return [*before, *(range(-hidden, 0) if dots else ()), *after]

    counts = [
        x.rank - len(term) + 3 if "..." in term else 0
        for term, x in zip(terms, node.inputs, strict=True)
    ]
    if not arrow:
        right = "..." + "".join(
            sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1)
        )
    operands = [
        (x, labels(term, count)) for x, term, count in zip(node.inputs, terms, counts, strict=True)
    ]
    return products.einsum(operands, labels(right, max(counts)))


def _per_axis(node: Node, name: str, count: int, default: int) -> list[int]:
    numbers = list(node.get(name) or [default] * count)
    if len(numbers) != count:
        raise MisfitError(f"it has {len(numbers)} {name} where it needs {count}")
    return numbers


def plain_slides(node: Node, taps: Sequence[Size]) -> list[Slide]:
    count = len(taps)
    strides, dilations = (
        _per_axis(node, "strides", count, 1),
        _per_axis(node, "dilations", count, 1),
    )
    pads = _per_axis(node, "pads", 2 * count, 0)
    return list(map(Slide, taps, strides, dilations, pads[:count], pads[count:]))


def _padding(node: Node) -> str:
    return str(
        node.choice("auto_pad", ("", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"), "NOTSET")
    )


def slides_of(node: Node, space: Shape, taps: Sequence[Size] | None = None) -> list[Slide]:
    """Returns how a node's window moves. A convolution's filters give its `taps`."""
    stated = node.required("kernel_shape") if taps is None else node.get("kernel_shape") or taps
    if len(stated) != len(space) or len(taps or stated) != len(space):
        raise MisfitError(f"its window does not have its input's {len(space)} spatial axes")
    slides = plain_slides(node, list(map(require_equal, stated, taps or stated)))
    if (padding := _padding(node)).startswith("SAME"):
        pairs = zip(slides, space, strict=True)
        return [slide.keeping(size, odd_one_first=padding == "SAME_LOWER") for slide, size in pairs]
    return [replace(each, before=0, after=0) for each in slides] if padding == "VALID" else slides


def _convolution(node: Node) -> Tensor:
    x, filters, bias = node[0], node[1], node.optional(2)
    slides = slides_of(node, x.shape[2:], filters.shape[2:])
    sums = windows.convolution(x, filters, slides, node.get("group", 1))
    return with_bias(sums, bias and by_channel(bias, sums), x.element)


def _transposed_convolution(node: Node) -> Tensor:
    x, filters, bias, groups = (
        node[0],
        node[1].require_rank(node[0].rank),
        node.optional(2),
        node.get("group", 1),
    )
    space, taps = x.shape[2:], filters.shape[2:]
    node.ignore("kernel_shape")
    slides, padding = plain_slides(node, taps), _padding(node)
    extras, stated = _per_axis(node, "output_padding", len(taps), 0), node.get("output_shape")
    shape = []
    for n, (slide, size) in enumerate(zip(slides, space, strict=True)):
        whole = (size - 1) * slide.stride + slide.reach + extras[n]
        if stated or padding.startswith("SAME"):
            cut = sizes.maximum(
                whole - (stated[n - len(taps)] if stated else size * slide.stride), 0
            )
            slides[n] = replace(
                slide, before=cut // 2 if padding == "SAME_UPPER" else cut - cut // 2
            )
            shape.append(stated[n - len(taps)] if stated else whole - cut)
        elif padding == "VALID":
            slides[n] = replace(slide, before=0)
            shape.append(whole)
        else:
            shape.append(whole - slide.before - slide.after)
    tensors.require_room(shape)
    sums = spreading.transposed_convolution(x, filters, slides, groups, tuple(shape))
    return with_bias(sums, bias and by_channel(bias, sums), x.element)


def _columns_to_image(node: Node) -> Tensor:
    x = node[0].require_rank(3)
    shape, taps = readback.read(node[1], "image shape"), readback.read(node[2], "block shape")
    if len(shape) != len(taps):
        raise MisfitError("its image and its blocks differ in rank")
    tensors.require_room(shape)
    slides = plain_slides(node, taps)
    places = list(map(Slide.outputs, slides, shape))
    patches = moves.reshape(
        wide(x), (x.shape[0], x.shape[1] // sizes.product(taps), *taps, *places)
    )
    space = range(2, 2 + len(taps))
    patches = moves.transpose(patches, [0, *(axis + len(taps) for axis in space), *space, 1])
    return converted(
        spreading.overlap_add(patches, slides, tuple(shape), Image(len(shape) + 2)), x.element
    )


def _max_pool(node: Node) -> list[Tensor]:
    x, is_column_major = node[0], node.get("storage_order", 0)
    slides = slides_of(node, x.shape[2:])
    maxima = windows.max_pool(x, slides, Image(x.rank), round_up=node.get("ceil_mode", 0))
    if not node.wants(1):
        return [maxima]
    return [maxima, windows.positions_of_maxima(x, maxima, slides, column_major=is_column_major)]


def average_pool(node: Node, x: Tensor) -> Tensor:
    settings = {"round_up": node.get("ceil_mode", 0), "padding": node.get("count_include_pad", 0)}
    return windows.average_pool(x, slides_of(node, x.shape[2:]), Image(x.rank), **settings)


def _norm_of(node: Node, add: Callable[[Tensor], Tensor]) -> Tensor:
    x, order = node[0], node.get("p", 2)
    sums = add(elementwise(lambda each: maths.power(abs(widened(each)), order), x))
    return elementwise(lambda total: cast(maths.power(total, 1 / order), x.element), sums)


def _norm_pool(node: Node) -> Tensor:
    slides, round_up = slides_of(node, node[0].shape[2:]), node.get("ceil_mode", 0)
    return _norm_of(
        node, lambda x: windows.pool(x, slides, Image(x.rank), Scalar.__add__, 0, round_up=round_up)
    )


def _max_unpool(node: Node) -> Tensor:
    x, indices = node[0], moves.with_shape(node[1], node[0].shape)
    pairs = zip(slides_of(node, x.shape[2:]), x.shape[2:], strict=True)
    shape = [
        *x.shape[:2],
        *((size - 1) * s.stride + s.reach - s.before - s.after for s, size in pairs),
    ]
    if node.optional(2) is not None:
        shape = readback.read(node[2], "shape")
    tensors.require_room(shape)
    flat, updates = full([sizes.product(shape)], 0, x.element), moves.reshape(x, [x.count])
    places = moves.reshape(indices, [x.count, 1])
    return moves.reshape(indexing.scatter_nd(flat, places, updates, wraps=False), shape)


def scaled_and_shifted(x: Tensor, gain: Tensor, shift: Tensor | None, element: Element) -> Tensor:
    gain = moves.fitted(gain, x.shape)
    return with_bias(
        elementwise(lambda each, by: each * cast(by, each.element), x, gain), shift, element
    )


def _batch_normalization(node: Node) -> list[Tensor]:
    x, epsilon, momentum = node[0], node.get("epsilon", 1e-5), node.get("momentum", 0.9)
    node.ignore("is_test")
    real = wide(moves.unsqueeze(x, 1) if x.rank == 1 else x)
    is_spatial = node.get("spatial", 1)
    gain, shift, mean, variance = (
        converted(by_channel(node[n], real) if is_spatial else node[n], real.element)
        for n in range(1, 5)
    )
    updated = []
    if node.get("training_mode", 0):
        others, before = [0, *range(2, real.rank)], (mean, variance)
        mean = reductions.mean(real, others)
        variance = reductions.mean(elementwise(lambda e, m: (e - m) * (e - m), real, mean), others)
        for old, new in zip(before, (mean, variance), strict=True):
            mixed = elementwise(
                lambda a, b: cast(a * momentum + b * (1 - momentum), node[3].element), old, new
            )
            updated.append(moves.reshape(mixed, node[3].shape))
    factor = elementwise(lambda by, spread: by / maths.sqrt(spread + epsilon), gain, variance)
    found = elementwise(
        lambda e, m, by, plus: cast((e - m) * by + plus, x.element), real, mean, factor, shift
    )
    return [moves.reshape(found, x.shape), *updated]


def _instance_normalization(node: Node) -> Tensor:
    x = node[0]
    found, _, _ = reductions.standardized(x, Image(x.rank).space, node.get("epsilon", 1e-5))
    return scaled_and_shifted(found, by_channel(node[1], x), by_channel(node[2], x), x.element)


def _group_normalization(node: Node) -> Tensor:
    x, groups = node[0], node.required("num_groups")
    node.ignore("stash_type")
    grouped = moves.reshape(
        x, (x.shape[0], groups, x.shape[x.axis(1)] // max(groups, 1), *x.shape[2:])
    )
    found, _, _ = reductions.standardized(
        grouped, range(2, grouped.rank), node.get("epsilon", 1e-5)
    )
    # Before opset 21, the gain and the shift had an element for each group.
    found = moves.reshape(found, x.shape) if node.opset >= 21 else found
    found = scaled_and_shifted(
        found, by_channel(node[1], found), by_channel(node[2], found), x.element
    )
    return moves.reshape(found, x.shape)


def _layer_normalization(node: Node, *, centred: bool = True) -> list[Tensor]:
    x, gain, stash = node[0], node[1], node.element("stash_type", F32)
    axes = range(x.axis(node.get("axis", -1)), x.rank)
    found, mean, factor = reductions.standardized(
        x, axes, node.get("epsilon", 1e-5), centred=centred
    )
    statistics = [converted(each, stash) for each in (mean, factor) if each is not None]
    element = x.element if centred else gain.element
    return [
        scaled_and_shifted(found, gain, node.optional(2) if centred else None, element),
        *statistics,
    ]


def _lp_normalization(node: Node) -> Tensor:
    x, axis = node[0], node[0].axis(node.get("axis", -1))
    is_squared = node.choice("p", {1: False, 2: True}, 2)
    sums = reductions.total(elementwise(lambda e: e * e if is_squared else abs(e), wide(x)), [axis])
    norms = elementwise(maths.sqrt, sums) if is_squared else sums
    return elementwise(
        lambda e, norm: cast(where(norm.equals(0), 0, widened(e) / norm), x.element), x, norms
    )


def _mean_variance_normalization(node: Node) -> Tensor:
    x, epsilon = wide(node[0]), node.get("epsilon", 1e-9)
    axes = [x.axis(axis) for axis in node.get("axes", [0, 2, 3]) or range(x.rank)]
    centred = elementwise(Scalar.__sub__, x, reductions.mean(x, axes))
    variance = reductions.mean(elementwise(lambda each: each * each, centred), axes)
    return elementwise(
        lambda e, v: cast(e / (maths.sqrt(v) + epsilon), node[0].element), centred, variance
    )


def _local_response(node: Node) -> Tensor:
    size = node.required("size")
    window, alpha = (
        Slide(size, before=(size - 1) // 2, after=size // 2),
        node.get("alpha", 1e-4) / max(size, 1),
    )
    return windows.local_response(
        node[0], node[0].axis(1), window, node.get("bias", 1.0), alpha, node.get("beta", 0.75)
    )


def _space(node: Node) -> range:
    return Image(node[0].rank).space


ROWS = {
    "AveragePool": Row(lambda node: average_pool(node, node[0])),
    "BatchNormalization": Row(_batch_normalization, "the statistics of a batch before opset 14"),
    "Col2Im": Row(_columns_to_image),
    "Conv": Row(_convolution),
    "ConvTranspose": Row(_transposed_convolution),
    "Einsum": Row(_einsum),
    "Gemm": Row(_gemm, "integers with a fraction for alpha or beta"),
    "GlobalAveragePool": Row(lambda node: reductions.mean(node[0], _space(node))),
    "GlobalLpPool": Row(lambda node: _norm_of(node, lambda x: reductions.total(x, _space(node)))),
    "GlobalMaxPool": Row(lambda node: reductions.extreme(node[0], _space(node), largest=True)),
    "GroupNormalization": Row(_group_normalization),
    "InstanceNormalization": Row(_instance_normalization),
    "LayerNormalization": Row(_layer_normalization),
    "LpNormalization": Row(_lp_normalization),
    "LpPool": Row(_norm_pool),
    "LRN": Row(_local_response),
    "MatMul": Row(lambda node: converted(products.matmul(node[0], node[1]), node[0].element)),
    "MaxPool": Row(_max_pool),
    "MaxUnpool": Row(_max_unpool),
    "MeanVarianceNormalization": Row(_mean_variance_normalization),
    "RMSNormalization": Row(lambda node: _layer_normalization(node, centred=False)),
    "com.microsoft.SimplifiedLayerNormalization": Row(
        lambda node: _layer_normalization(node, centred=False)
    ),
}
