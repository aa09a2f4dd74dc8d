"""Fourier transforms, windows and mel filters. A transform is one or two products."""

import math

from hoistcheck.frontend.onnx.nodes import Node, Row
from hoistcheck.frontend.onnx.rows import axes as named_axes
from hoistcheck.lowering import maths, moves, products, readback, sizes
from hoistcheck.lowering.casts import cast
from hoistcheck.lowering.elements import F32, F64, Element
from hoistcheck.lowering.errors import MisfitError
from hoistcheck.lowering.products import Factor
from hoistcheck.lowering.program import require, require_at_least
from hoistcheck.lowering.reductions import as_scalar, converted, wide
from hoistcheck.lowering.scalars import Scalar, element_at, where
from hoistcheck.lowering.sizes import Size
from hoistcheck.lowering.structured import elementwise, generate
from hoistcheck.lowering.tensors import Tensor

_LONG_PERIOD = 128


def fourier(
    x: Tensor, length: Size, bins: Size, parts: int = 2, *, inverse: bool = False
) -> Tensor:
    """Transforms [before, samples, after, 1 or 2] over a period of `length`, giving some `bins`."""
    require(
        sizes.at_least(x.shape[3], 1) * sizes.at_least(2, x.shape[3]),
        "its last size must be 1 or 2",
    )
    require_at_least(length, 1)

    def basis(turns: Scalar, part: Scalar, given: Scalar) -> Scalar:
        # The angle is reduced in integers, where a quarter turn gives exactly 0.
        quarters = turns % length * 4 + (part - given) * (-length if inverse else length)
        quarters = (quarters + 4 * length) % (4 * length)
        quarters = quarters.min(4 * length - quarters)
        return maths.sin(cast(length - quarters, x.element) / length * (math.pi / 2))

    def scaled(weight: Scalar) -> Scalar:
        return weight / length if inverse else weight

    (before, samples, after, given), outer = x.shape, _factor_of(length)
    if outer == 1 or samples != length:
        weights = generate(
            (bins, parts, samples, given), lambda f, p, t, g: scaled(basis(f * t, p, g))
        )
        return products.contract(Factor(x), "atbg", Factor(weights), "fptg", "afbp")
    # One step of Cooley and Tukey: time is `inner` i + j, and frequency is k + `outer` m.
    inner, rounds = length // outer, sizes.rounded_up(bins, outer)
    first = generate((outer, given, outer, 2), lambda i, g, k, q: basis(i * k * inner, q, g))
    second = generate(
        (outer, inner, 2, rounds, parts),
        lambda k, j, q, m, p: scaled(basis(j * (k + m * outer), p, q)),
    )
    x = moves.reshape(x, (before, outer, inner, after, given))
    half = products.contract(Factor(x), "aijbg", Factor(first), "igkq", "abkqj")
    whole = products.contract(Factor(half), "abkqj", Factor(second), "kjqmp", "abkmp")
    whole = moves.reshape(
        moves.transpose(whole, (0, 3, 2, 1, 4)), (before, rounds * outer, after, parts)
    )
    return moves.part(whole, 1, 0, bins)


def _factor_of(length: Size) -> int:
    """Returns the largest factor of a long period up to its square root."""
    if not isinstance(length, int) or length < _LONG_PERIOD:
        return 1
    return max(n for n in range(1, math.isqrt(length) + 1) if length % n == 0)


def _transform(node: Node) -> Tensor:
    x, is_inverse, is_half = wide(node[0]), node.get("inverse", 0), node.get("onesided", 0)
    (axis,) = node.sizes("axis", 2) or [1 if node.opset < 20 else -2]
    axis = named_axes.counted(axis, x.rank)
    require(1 - sizes.equal(axis, x.rank - 1), "its last axis holds the parts of a number")
    before, size, after = named_axes.around(x, axis).shape
    given = moves.reshape(x, (before, size, after // x.shape[-1], x.shape[-1]))
    length = 2 * (size - 1) if is_inverse and is_half else size
    length = length if node.optional(1) is None else readback.read_one(node[1], "length")
    given = moves.part(
        given,
        1,
        0,
        sizes.minimum(
            size, length // 2 + 1 if is_inverse and is_half else sizes.maximum(length, 0)
        ),
    )
    if is_inverse and is_half:
        # Each bin between the two ends also stands for its mirror image.
        twice = generate(
            given.shape[1:2],
            lambda n: where(n.equals(0) | (n * 2).equals(length), 1, cast(n, x.element).like(2)),
        )
        found = fourier(
            elementwise(Scalar.__mul__, given, moves.along(twice, 1, 4)),
            length,
            length,
            1,
            inverse=True,
        )
    else:
        found = fourier(given, length, length // 2 + 1 if is_half else length, inverse=is_inverse)
    shape = [
        sizes.select(sizes.equal(axis, n), found.shape[1], old)
        for n, old in enumerate(x.shape[:-1])
    ]
    return converted(moves.reshape(found, (*shape, found.shape[3])), node[0].element)


def _short_time(node: Node) -> Tensor:
    x = wide(node[0].require_rank(2, 3))
    x = moves.unsqueeze(x, 2) if x.rank == 2 else x
    step, window = readback.read_one(node[1], "step"), node.optional(2)
    if node.optional(3) is None and window is None:
        raise MisfitError("it has neither a window nor a frame length")
    length = (
        node[2].count if node.optional(3) is None else readback.read_one(node[3], "frame length")
    )
    require_at_least(step, 1)
    require_at_least(x.shape[1], length)
    window = window and moves.with_shape(wide(window), [length])

    def sample(entry: Scalar, frame: Scalar, time: Scalar, part: Scalar) -> Scalar:
        found = element_at(x, [entry, frame * step + time, part])
        return found if window is None else found * element_at(window, [time])

    count = (x.shape[1] - length) // step + 1
    frames = generate((x.shape[0], count, length, x.shape[2]), sample)
    frames = moves.reshape(frames, (x.shape[0] * count, length, 1, x.shape[2]))
    bins = length // 2 + 1 if node.get("onesided", 1) else length
    return converted(
        moves.reshape(fourier(frames, length, bins), (x.shape[0], count, bins, 2)), node[0].element
    )


def _window(node: Node, *factors: float) -> Tensor:
    """A sum of cosines of alternating sign."""
    size, element = readback.read_one(node[0], "size"), node.element("output_datatype", F32)
    period, real = size - 1 + node.get("periodic", 1), F64 if element == F64 else F32

    def weight(at: Scalar) -> Scalar:
        angle = cast(at, real) * (2 * math.pi) / period
        terms = (
            maths.cos(angle * n) * (factor * (-1) ** n) for n, factor in enumerate(factors[1:], 1)
        )
        return cast(sum(terms, angle.like(factors[0])), element)

    return generate([size], weight)


def _hamming(node: Node) -> Tensor:
    alpha, beta = (0.54, 0.46) if node.opset >= 29 else (25 / 46, 21 / 46)
    return _window(node, node.get("alpha", alpha), node.get("beta", beta))


def _mel_weights(node: Node) -> Tensor:
    count, length = (readback.read_one(node[n], name) for n, name in enumerate(("bins", "length")))
    element: Element = node.element("output_datatype", F32)

    def edge(number: Scalar) -> Scalar:
        rate, low, high = (cast(as_scalar(moves.reshape(node[n], ())), F64) for n in (2, 3, 4))
        low, high = (maths.log(each / 700 + 1) for each in (low, high))
        hertz = maths.expm1(low + (high - low) * cast(number, F64) / (count + 2)) * 700
        return maths.floor(hertz * (length + 1) / rate)

    edges = generate([count + 2], edge)

    def weight(frequency: Scalar, number: Scalar) -> Scalar:
        at, (low, centre, high) = (
            cast(frequency, F64),
            (element_at(edges, [number + n]) for n in range(3)),
        )
        slope = where(at < centre, (at - low) / (centre - low), (high - at) / (high - centre))
        return cast(where(at.equals(centre), 1, where((at > low) & (at < high), slope, 0)), element)

    return generate((length // 2 + 1, count), weight)


ROWS = {
    "BlackmanWindow": Row(lambda node: _window(node, 0.42, 0.5, 0.08)),
    "DFT": Row(_transform),
    "HammingWindow": Row(_hamming),
    "HannWindow": Row(lambda node: _window(node, 0.5, 0.5)),
    "MelWeightMatrix": Row(_mel_weights),
    "STFT": Row(_short_time),
}
