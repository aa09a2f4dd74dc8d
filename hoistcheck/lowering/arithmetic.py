"""Divisions. An integer divisor of 0 fails the call, and no division can trap."""

import math
from collections.abc import Callable

from hoistcheck.lowering import maths, readback, scalars
from hoistcheck.lowering.casts import cast, widened
from hoistcheck.lowering.elements import BOOL, F64
from hoistcheck.lowering.errors import UnsupportedError
from hoistcheck.lowering.scalars import Scalar, where
from hoistcheck.lowering.structured import elementwise
from hoistcheck.lowering.tensors import Tensor


def divide(a: Tensor, b: Tensor) -> Tensor:
    """A quotient of integers is rounded towards zero."""
    if a.element.is_float:
        return elementwise(lambda x, y: cast(widened(x) / widened(y), a.element), a, b)
    safe = _checked(a, b)
    return elementwise(lambda x, y: where(_is_minus_one(y), -x, x / safe(y)), a, b)


def floor_divide(a: Tensor, b: Tensor) -> Tensor:
    """Returns the floor of the exact quotient."""

    def of_floats(x: Scalar, y: Scalar) -> Scalar:
        quotient, rest = x / y, abs(x % y)
        whole = maths.floor(quotient)
        # The quotient may have been rounded up to an integer, which the remainder shows.
        is_below = where(quotient > 0, rest > abs(y) * 0.5, (rest > 0) & (rest < abs(y) * 0.5))
        is_close = whole.equals(quotient) & whole.differs(0) & (abs(whole) < 2.0**24)
        # A negative one that is too small for a float has been rounded up to 0.
        vanished = quotient.equals(0) & (abs(y) < math.inf) & x.differs(0) & ((x < 0) ^ (y < 0))
        return where((is_close & is_below) | vanished, whole - 1, whole)

    if a.element.is_float:
        _refuse_doubles(a)
        return elementwise(of_floats, a, b)
    safe = _checked(a, b)

    def of_integers(x: Scalar, y: Scalar) -> Scalar:
        rounded_up = _has_other_sign(x % safe(y), y)
        return where(_is_minus_one(y), -x, x / safe(y) - cast(rounded_up, x.element))

    return elementwise(of_integers, a, b)


def remainder(a: Tensor, b: Tensor, *, floored: bool) -> Tensor:
    """It has the sign of the dividend, or if `floored`, of the divisor."""
    _refuse_doubles(a)
    safe = (lambda y: y) if a.element.is_float else _checked(a, b)

    def formula(x: Scalar, y: Scalar) -> Scalar:
        x, y = widened(x), widened(y)
        rest = x % safe(y)
        if floored:
            zero = maths.with_sign(rest, y) if a.element.is_float else rest
            rest = where(_has_other_sign(rest, y), rest + y, where(rest.equals(0), zero, rest))
        return cast(rest, a.element)

    return elementwise(formula, a, b)


def _refuse_doubles(x: Tensor) -> None:
    if x.element == F64:
        raise UnsupportedError("IREE has this operator in float32, but not in float64")


def _has_other_sign(rest: Scalar, divisor: Scalar) -> Scalar:
    return rest.differs(0) & ((rest < 0) ^ (divisor < 0))


def _checked(dividend: Tensor, divisor: Tensor) -> Callable[[Scalar], Scalar]:
    """Returns a formula that makes a divisor safe. A CPU traps on 0, and may on -1."""
    if not dividend.is_empty:
        readback.require_each(
            lambda y: y.differs(0), divisor, cause="it divides an integer by zero"
        )
    low, high = divisor.limits
    # Past the end of a tensor of divisors, IREE's vectors hold zeros.
    if (low > 0 or high < -1) and divisor.count == 1:
        return lambda y: y
    return lambda y: where(y.equals(0) | _is_minus_one(y), 1, y)


def _is_minus_one(y: Scalar) -> Scalar:
    return y.equals(-1) if y.limits[0] < 0 else scalars.known(False, BOOL)
