"""Reading images between their pixels: resizing, and sampling at places that are data."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import product
from typing import Literal

from hoistcheck.lowering import maths, sizes, tensors
from hoistcheck.lowering.casts import cast, round_to_even
from hoistcheck.lowering.elements import I32, INDEX
from hoistcheck.lowering.program import require
from hoistcheck.lowering.scalars import Scalar, element_at, where
from hoistcheck.lowering.sizes import Size
from hoistcheck.lowering.structured import Reduction, generate, generic, position, reduce
from hoistcheck.lowering.tensors import Tensor

Place = Callable[[Scalar], Scalar]
"""Takes a position of the result along an axis, and gives a real position of the source."""
Tap = tuple[Scalar, Scalar]
"""A whole position, which may lie outside its axis, and its weight."""

_FAR = 2.0**30


def as_index(whole: Scalar) -> Scalar:
    """Returns a float with no fraction as an index. NaN lies far before every axis."""
    return cast(cast(whole.clamp(-_FAR, _FAR), I32), INDEX)


def require_pixels(x: Tensor, axes: Sequence[int], shape: Sequence[Size]) -> None:
    """Requires something to read along some axes, unless the result is empty."""
    has_some = sizes.product(sizes.at_least(x.shape[axis], 1) for axis in axes)
    require(
        sizes.either(has_some, sizes.equal(sizes.product(shape), 0)), "an empty image has no pixels"
    )


def picked(x: Tensor, axes: Mapping[int, tuple[Size, Place]]) -> Tensor:
    """Gives some axes new sizes, reading each at whole places, or else at its nearer end."""
    shape = [axes[axis][0] if axis in axes else size for axis, size in enumerate(x.shape)]
    require_pixels(x, list(axes), shape)

    def source(axis: int, at: Scalar) -> Scalar:
        return as_index(axes[axis][1](at)).clamp(0, x.shape[axis] - 1) if axis in axes else at

    return generate(shape, lambda *at: element_at(x, [source(*each) for each in enumerate(at)]))


def linear_taps(place: Scalar) -> list[Tap]:
    first = maths.floor(place)
    return [(as_index(first), 1 - (place - first)), (as_index(first) + 1, place - first)]


def cubic_weight(distance: Scalar, sharpness: float) -> Scalar:
    near = ((distance * (sharpness + 2) - (sharpness + 3)) * distance) * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * sharpness
    return where(distance <= 1, near, where(distance < 2, far, 0))


def cubic_taps(place: Scalar, sharpness: float) -> list[Tap]:
    first = maths.floor(place)
    return [
        (as_index(first) + step, cubic_weight(abs(place - first - step), sharpness))
        for step in range(-1, 3)
    ]


def interpolated(
    x: Tensor,
    axis: int,
    size: Size,
    taps: Callable[[Scalar], Sequence[Tap]],
    *,
    inside_only: bool = False,
) -> Tensor:
    """Resizes an axis of floats. A tap outside it reads the nearer end, or is left out."""
    shape, length = (*x.shape[:axis], size, *x.shape[axis + 1 :]), x.shape[axis]
    require_pixels(x, [axis], shape)

    def element(*at: Scalar) -> Scalar:
        places, weights = zip(*taps(at[axis]), strict=True)
        if inside_only:
            kept = [
                where((p >= 0) & (p < length), w, 0) for p, w in zip(places, weights, strict=True)
            ]
            weights = tuple(weight / sum(kept[1:], kept[0]) for weight in kept)
        first, *others = (
            element_at(x, [*at[:axis], place.clamp(0, length - 1), *at[axis + 1 :]])
            * cast(weight, x.element)
            for place, weight in zip(places, weights, strict=True)
        )
        return sum(others, first)

    return generate(shape, element)


def filtered(
    x: Tensor, axis: int, size: Size, count: Size, tap: Callable[[Scalar, Scalar], Tap]
) -> Tensor:
    """Resizes an axis by weighted means of `count` taps. The weights need not add up to 1."""
    shape, length = (*x.shape[:axis], size, *x.shape[axis + 1 :]), x.shape[axis]
    require_pixels(x, [axis], shape)
    weights = generate([size, count], lambda at, step: cast(tap(at, step)[1], x.element))
    # IREE cannot vectorize a sum of terms that are made from their positions alone.
    weights = tensors.result(weights.apart, x.element, weights.shape)
    totals = reduce(weights, [1], Scalar.__add__, 0)

    def term(weight: Scalar, total: Scalar) -> Scalar:
        at = [position(loop) for loop in range(x.rank)]
        place = tap(at[axis], position(x.rank))[0].clamp(0, length - 1)
        return element_at(x, [*at[:axis], place, *at[axis + 1 :]]) * (weight / total)

    over_taps = Reduction([count], Scalar.__add__, 0)
    return generic(shape, [(weights, [axis, x.rank]), (totals, [axis])], term, over_taps)


def weighted_sum(
    x: Tensor, leading: Sequence[Scalar], taps: Sequence[Sequence[Tap]], *, zeros_outside: bool
) -> Scalar:
    """Inside a body, adds up an image's elements at every choice of one tap for each last axis."""
    total = None
    for choice in product(*taps):
        pairs = list(zip(choice, x.shape[len(leading) :], strict=True))
        term = element_at(x, [*leading, *(place.clamp(0, size - 1) for (place, _), size in pairs)])
        for (place, _), size in pairs if zeros_outside else ():
            term = where((place >= 0) & (place < size), term, 0)
        term = term * math.prod((weight for _, weight in choice[1:]), start=choice[0][1])
        total = term if total is None else total + term
    assert total is not None
    return total


def grid_sample(
    x: Tensor,
    grid: Tensor,
    mode: Literal["linear", "nearest", "cubic"],
    outside: Literal["zeros", "border", "reflection"],
    *,
    corners_aligned: bool,
) -> Tensor:
    """Samples [batch, channels, ...] at places from -1 to 1. A place gives its last axis first."""
    space = x.shape[2:]
    shape = (*x.shape[:2], *grid.shape[1:-1])
    require_pixels(x, range(2, x.rank), shape)

    def reflected(place: Scalar, size: Size) -> Scalar:
        low = place.like(0 if corners_aligned else -0.5)
        span = place.like(size) - int(corners_aligned)
        distance = abs(place - low)
        flips = maths.floor(distance / span)
        rest = distance - flips * span
        found = where(maths.floor(flips * 0.5).equals(flips * 0.5), low + rest, low + span - rest)
        return where(span > 0, found, 0)

    def taps(relative: Scalar, size: Size) -> list[Tap]:
        length = relative.like(size)
        place = (
            (relative + 1) / 2 * (length - 1)
            if corners_aligned
            else ((relative + 1) * length - 1) / 2
        )
        if mode == "nearest":
            found = [(as_index(round_to_even(place)), place.like(1))]
        else:
            found = linear_taps(place) if mode == "linear" else cubic_taps(place, -0.75)
        if outside == "reflection":
            return [
                (as_index(reflected(cast(at, x.element), size)), weight) for at, weight in found
            ]
        return found

    def element(batch: Scalar, channel: Scalar, *at: Scalar) -> Scalar:
        places = [element_at(grid, [batch, *at, n]) for n in reversed(range(len(space)))]
        every = list(map(taps, places, space))
        return weighted_sum(x, [batch, channel], every, zeros_outside=outside == "zeros")

    return generate(shape, element)
