"""Sums, extremes and what is built on them. Narrow floats are summed in float32."""

import math
from collections.abc import Sequence

from hoistcheck.lowering import maths, moves, scalars, sizes, tensors
from hoistcheck.lowering.casts import cast
from hoistcheck.lowering.elements import BOOL, F32, I32, I64, Element, arithmetic_type
from hoistcheck.lowering.program import current, require
from hoistcheck.lowering.scalars import Scalar, where
from hoistcheck.lowering.sizes import Size
from hoistcheck.lowering.structured import Reduction, elementwise, generic, position, reduce
from hoistcheck.lowering.tensors import Tensor

_MOST_TERMS = 1 << 15
"""A longer sum is made in stages. Term by term, float32 is off by 4e-4 after a million."""
_WIDTHS = range(1024, 63, -1)
_MANY_CHANNELS = 16


def converted(x: Tensor, element: Element) -> Tensor:
    """Returns a tensor in another element type."""
    return x if x.element == element else elementwise(lambda each: cast(each, element), x)


def wide(x: Tensor) -> Tensor:
    """Returns narrow floats as float32."""
    return converted(x, arithmetic_type(x.element))


def lowest(element: Element) -> float:
    return -math.inf if element.is_float else element.limits[0]


def highest(element: Element) -> float:
    return math.inf if element.is_float else element.limits[1]


def total(x: Tensor, axes: Sequence[int], *, keep: bool = True) -> Tensor:
    axes = sorted(set(axes))
    count = sizes.product(x.shape[axis] for axis in axes)
    if not x.element.is_float or x.is_empty or sizes.bounds(count)[1] <= _MOST_TERMS:
        return converted(reduce(wide(x), axes, Scalar.__add__, 0, keep=keep), x.element)
    first, *others = (axis for axis in axes if x.shape[axis] != 1)
    found = total(total(wide(x), [first]), others) if others else _long_total(wide(x), first)
    return converted(found if keep else moves.squeeze(found, *axes), x.element)


def _long_total(x: Tensor, axis: int) -> Tensor:
    """Folds an axis into rows, and adds up their columns first."""
    size, width = x.shape[axis], _row_width(x, axis)
    if width == 1:
        return reduce(x, [axis], Scalar.__add__, 0, keep=True)
    height = sizes.rounded_up(size, width) if isinstance(width, int) else size // width
    x = moves.pad(x, [(0, height * width - size if n == axis else 0) for n in range(x.rank)])
    rows = moves.reshape(x, (*x.shape[:axis], height, width, *x.shape[axis + 1 :]))
    return moves.squeeze(total(rows, [axis, axis + 1]), axis)


def _row_width(x: Tensor, axis: int) -> Size:
    """Prefers a divisor, which needs no padding."""
    size = x.shape[axis]
    if isinstance(size, int):
        return next((each for each in _WIDTHS if size % each == 0), _WIDTHS[0])
    for factor in map(sizes.of, sizes.factors(size)[1][1:]):
        if sizes.bounds(factor)[0] >= 0:
            return factor
    # A copy is worth it for a signal, but not for an axis that has many channels beside it.
    channels, batch = sizes.factors(sizes.product((*x.shape[:axis], *x.shape[axis + 1 :])))
    return _WIDTHS[-1] if abs(channels) < _MANY_CHANNELS and len(batch) < 2 else 1


def product(x: Tensor, axes: Sequence[int], *, keep: bool = True) -> Tensor:
    return converted(reduce(wide(x), axes, Scalar.__mul__, 1, keep=keep), x.element)


def extreme(x: Tensor, axes: Sequence[int], *, largest: bool, keep: bool = True) -> Tensor:
    """NaN wins. For truth values, this is `any` or `all`."""
    held = converted(x, I32) if x.element == BOOL else wide(x)
    start = lowest(x.element) if largest else highest(x.element)
    found = reduce(held, axes, Scalar.max if largest else Scalar.min, start, keep=keep)
    return converted(found, x.element)


def mean(x: Tensor, axes: Sequence[int], *, keep: bool = True) -> Tensor:
    """A mean of integers is rounded towards zero."""
    count = sizes.product(x.shape[axis] for axis in set(axes))
    if x.element.is_float:
        sums = total(wide(x), axes, keep=keep)
        return elementwise(lambda each: cast(each / count, x.element), sums)
    sums = total(converted(x, I64), axes, keep=keep)
    return elementwise(lambda each: cast(each / sizes.maximum(count, 1), x.element), sums)


def log_sum_exp(x: Tensor, axes: Sequence[int], *, keep: bool = True) -> Tensor:
    real = wide(x)
    top = extreme(real, axes, largest=True)
    shift = elementwise(lambda each: where(abs(each) < math.inf, each, 0), top)
    sums = total(elementwise(lambda each, by: maths.exp(each - by), real, shift), axes)
    found = elementwise(lambda each, by: cast(maths.log(each) + by, x.element), sums, shift)
    return found if keep else moves.squeeze(found, *axes)


def position_of_extreme(x: Tensor, axis: int, *, largest: bool, last: bool = False) -> Tensor:
    """Returns the index of the first or last extreme, without the axis. NaN is passed over."""
    axis = x.axis(axis)
    length, shape = x.shape[axis], (*x.shape[:axis], *x.shape[axis + 1 :])
    has_some = sizes.either(sizes.at_least(length, 1), sizes.equal(sizes.product(shape), 0))
    require(has_some, "an empty axis has no extreme")
    held = converted(x, I32) if x.element == BOOL else wide(x)
    neutral = lowest(x.element) if largest else highest(x.element)
    numbers = held
    if x.element.is_float:
        numbers = elementwise(lambda each: where(maths.is_nan(each), neutral, each), held)
    best = extreme(numbers, [axis], largest=largest, keep=False)
    loops = [*range(axis), len(shape), *range(axis, len(shape))]
    absent = -1 if last else 2**31 - 1
    found = generic(
        shape,
        [(held, loops), (best, range(len(shape)))],
        lambda each, top: where(each.equals(top), cast(position(len(shape)), I32), absent),
        Reduction([length], Scalar.max if last else Scalar.min, absent),
    )
    return elementwise(lambda place: cast(where(place.equals(absent), 0, place), I64), found)


def softmax(x: Tensor, axis: int) -> Tensor:
    axis, real = x.axis(axis), wide(x)
    if x.is_empty:
        return x
    # IREE keeps a softmax's row on the stack, so the row's length must be known.
    if real.element != F32 or x.shape[axis] == 1 or not isinstance(x.shape[axis], int):
        top = extreme(real, [axis], largest=True)
        powers = elementwise(lambda each, by: maths.exp(each - by), real, top)
        # The attention kernel knows a softmax by its one sum.
        sums = reduce(powers, [axis], Scalar.__add__, 0, keep=True)
        return converted(elementwise(Scalar.__truediv__, powers, sums), x.element)
    room = tensors.empty(x.shape, F32)
    operands = f"ins({real.value} : {real.type}) outs({room.name} : {room.type})"
    (name,) = current().emit(f"linalg.softmax dimension({axis}) {operands} -> {room.type}")
    return converted(tensors.result(name, F32, x.shape), x.element)


def log_softmax(x: Tensor, axis: int) -> Tensor:
    axes, real = [x.axis(axis)], wide(x)
    shifted = elementwise(Scalar.__sub__, real, extreme(real, axes, largest=True))
    # Added to the 1 of a near certainty, the others' tiny share would be lost.
    powers = elementwise(maths.exp, shifted)

    def whole(power: Scalar) -> Scalar:
        """It has no jump, since each sum may work out its terms anew, to other last bits."""
        return (power * 4 - 2).max(0).min(1)

    rest = total(elementwise(lambda each: each - whole(each), powers), axes)
    ties = total(elementwise(whole, powers), axes)
    sums = elementwise(lambda others, count: maths.log1p(others + (count - 1)), rest, ties)
    return elementwise(lambda each, by: cast(each - by, x.element), shifted, sums)


def standardized(
    x: Tensor, axes: Sequence[int], epsilon: float, *, centred: bool = True
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Divides by the deviation along some axes. Also returns the mean and the factor."""
    real = wide(x)
    average = mean(real, axes) if centred else None
    if average is not None:
        real = elementwise(Scalar.__sub__, real, average)
    variance = mean(elementwise(lambda each: each * each, real), axes)
    factor = elementwise(lambda each: 1 / maths.sqrt(each + epsilon), variance)
    return elementwise(Scalar.__mul__, real, factor), average, factor


def as_scalar(x: Tensor) -> Scalar:
    """Reads a tensor's only element, inside the body of an op."""
    return scalars.element_at(x, [0] * x.rank)
