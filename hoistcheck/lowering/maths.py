"""Functions of one or two floats, in float32 or float64.

IREE's own exp, log, tanh and erf are accurate in float32. It has none in float64, and its other
functions lose accuracy or mistake special values, so they are built here from arithmetic.
"""

import math
from collections.abc import Sequence
from functools import cache
from itertools import pairwise

import numpy as np

from hoistcheck.lowering.casts import cast, round_to_even
from hoistcheck.lowering.elements import F32, F64, I32, I64, U32, U64
from hoistcheck.lowering.scalars import Operand, Scalar, bits_of, reinterpreted, unary, where

_LN2_HIGH = float.fromhex("0x1.62e42fee00000p-1")
_LN2_LOW = float.fromhex("0x1.a39ef35793c76p-33")
_SQUARINGS = 7
"""A whole exponent of up to this many bits is applied by multiplying, which is exact."""


def floor(x: Scalar) -> Scalar:
    return unary("math.floor", np.floor, x)


def ceil(x: Scalar) -> Scalar:
    return unary("math.ceil", np.ceil, x)


def sqrt(x: Scalar) -> Scalar:
    return unary("math.sqrt", np.sqrt, x)


def is_nan(x: Scalar) -> Scalar:
    return x.differs(x)


def is_negative(x: Scalar) -> Scalar:
    """Whether the sign bit is set, as it is for -0."""
    return (bits_of(x) >> x.element.bits - 1).differs(0)


def with_sign(magnitude: Scalar, of: Scalar) -> Scalar:
    sign = bits_of(of) & 1 << of.element.bits - 1
    return reinterpreted(bits_of(abs(magnitude)) | sign, of.element)


def round_away(x: Scalar) -> Scalar:
    """Rounds to the nearest integer, and halves away from zero."""
    whole = floor(abs(x))
    return with_sign(where(abs(x) - whole >= 0.5, whole + 1, whole), x)


def sign(x: Scalar) -> Scalar:
    below = -1 if x.element.kind != "unsigned" else 0
    return where(x > 0, 1, where(x < 0, below, x))


def exp(x: Scalar) -> Scalar:
    if x.element == F32 or x.known is not None:
        return unary("math.exp", np.exp, x)
    inside = x.clamp(-750, 750)
    twos = round_to_even(inside / math.log(2))
    rest = inside - twos * _LN2_HIGH - twos * _LN2_LOW
    result = _series(rest, [1 / math.factorial(n) for n in range(14)])
    whole = cast(cast(twos, I32), I64)
    for part in (whole >> 1, whole - (whole >> 1)):
        result = result * reinterpreted((part + 1023) << 52, F64)
    return where(is_nan(x), x, result)


def log(x: Scalar) -> Scalar:
    if x.element == F32 or x.known is not None:
        return unary("math.log", np.log, x)
    bits = reinterpreted(x, I64)
    twos = (bits - reinterpreted(x.like(math.sqrt(0.5)), I64)) >> 52
    near_one = reinterpreted(bits - (twos << 52), F64)
    ratio = (near_one - 1) / (near_one + 1)
    result = ratio * _series(ratio * ratio, [2 / (2 * n + 1) for n in range(12)])
    count = cast(cast(twos, I32), F64)
    result = result + count * _LN2_LOW + count * _LN2_HIGH
    special = where(x.equals(0), -math.inf, where(x > 0, x, math.nan))
    return where((x > 0) & (x < math.inf), result, special)


def expm1(x: Scalar) -> Scalar:
    terms = range(1, _by_type(x, 9, 16))
    return where(abs(x) < 0.5, x * _series(x, [1 / math.factorial(n) for n in terms]), exp(x) - 1)


def log1p(x: Scalar) -> Scalar:
    """The quotient makes up for what the sum has rounded away."""
    total = x + 1
    result = where(total.equals(x), log(total), log(total) * (x / (total - 1)))
    return where(total.equals(1), x, result)


def tanh(x: Scalar) -> Scalar:
    if x.element == F32:
        return unary("math.tanh", np.tanh, x)
    grown = expm1(abs(x).min(40) * 2)
    return with_sign(grown / (grown + 2), x)


def erf(x: Scalar) -> Scalar:
    if x.element == F32:
        return unary("math.erf", np.vectorize(math.erf, otypes=[float]), x)
    inside = x.max(-6).min(6)
    factors = [2**n / math.prod(range(1, 2 * n + 2, 2)) for n in range(105)]
    square = inside * inside
    near = inside * _series(square, factors) * exp(-square) * (2 / math.sqrt(math.pi))
    # Gelu multiplies 1 + erf by x, so far out that has to be exactly 0.
    return where(x <= -6, -1, where(x >= 6, 1, near))


def sigmoid(x: Scalar) -> Scalar:
    return 1 / (exp(-x) + 1)


def softplus(x: Scalar) -> Scalar:
    return x.max(0) + log1p(exp(-abs(x)))


def gelu(x: Scalar) -> Scalar:
    return x * 0.5 * (erf(x * math.sqrt(0.5)) + 1)


def gelu_tanh(x: Scalar) -> Scalar:
    """As a sigmoid, since 1 + tanh cancels."""
    return x * sigmoid(x * (x * x * 0.044715 + 1) * (2 * math.sqrt(2 / math.pi)))


def sinh(x: Scalar) -> Scalar:
    grown = expm1(abs(x))
    return with_sign(where(abs(x) < 1, (grown + grown / (grown + 1)) * 0.5, _half_exp(x, -1)), x)


def cosh(x: Scalar) -> Scalar:
    return _half_exp(x, 1)


def _half_exp(x: Scalar, factor: int) -> Scalar:
    """(exp|x| + factor * exp(-|x|)) / 2, which is finite for longer than exp|x| is."""
    root = exp(abs(x) * 0.5)
    return root * 0.5 * root + (0.5 * factor) / root / root


def asinh(x: Scalar) -> Scalar:
    size = abs(x)
    moderate = log1p(size + size * size / (sqrt(size * size + 1) + 1))
    return with_sign(where(size < 1e9, moderate, log(size) + math.log(2)), x)


def acosh(x: Scalar) -> Scalar:
    above = x - 1
    moderate = log1p(above + sqrt(above * (above + 2)))
    return where(x < 1, math.nan, where(x < 1e9, moderate, log(x) + math.log(2)))


def atanh(x: Scalar) -> Scalar:
    return with_sign(log1p(abs(x) * 2 / (1 - abs(x))) * 0.5, x)


def atan(x: Scalar) -> Scalar:
    return with_sign(_angle(abs(x), x.like(1)), x)


def atan2(y: Scalar, x: Scalar) -> Scalar:
    """As C's, with its signed zeros and infinities."""
    level = where(y.equals(0), y * 0, y.like(math.pi / 4))
    angle = where(abs(y).equals(abs(x)), abs(level), _angle(abs(y), abs(x)))
    return with_sign(where(is_negative(x), math.pi - angle, angle), y)


def asin(x: Scalar) -> Scalar:
    return atan2(x, sqrt((1 - x) * (x + 1)))


def acos(x: Scalar) -> Scalar:
    return atan2(sqrt((1 - x) * (x + 1)), x)


def _angle(rise: Scalar, run: Scalar) -> Scalar:
    """The arc tangent of a quotient of two magnitudes."""
    slope = rise.min(run) / rise.max(run)
    is_steep = slope > math.tan(math.pi / 8)
    small = where(is_steep, (slope - 1) / (slope + 1), slope)
    terms = range(_by_type(rise, 9, 21))
    angle = small * _series(small * small, [(-1) ** n / (2 * n + 1) for n in terms])
    angle = where(is_steep, angle + math.pi / 4, angle)
    return where(rise > run, math.pi / 2 - angle, angle)


def sin(x: Scalar) -> Scalar:
    quarter, sine, cosine = _reduced(x)
    result = where((quarter & 1).equals(0), sine, cosine)
    return where((quarter & 2).differs(0) ^ is_negative(x), -result, result)


def cos(x: Scalar) -> Scalar:
    quarter, sine, cosine = _reduced(x)
    result = where((quarter & 1).equals(0), cosine, sine)
    return where(((quarter + 1) & 2).differs(0), -result, result)


def tan(x: Scalar) -> Scalar:
    quarter, sine, cosine = _reduced(x)
    result = where((quarter & 1).equals(0), sine / cosine, -cosine / sine)
    return where(is_negative(x), -result, result)


def _reduced(x: Scalar) -> tuple[Scalar, Scalar, Scalar]:
    """Returns how many quarter turns |x| is nearest to, and the sine and cosine of the rest.

    This is Payne and Hanek's reduction: the significand times those bits of 2 / pi that matter at
    its exponent, in words of 32 bits. It is as accurate for 1e38 as for 1.
    """
    fraction_bits, bias, count = (23, 127, 3) if x.element == F32 else (52, 1023, 6)
    bits = bits_of(abs(x))
    significand = (bits & (1 << fraction_bits) - 1) | 1 << fraction_bits
    factors = [cast(significand >> shift, U32) for shift in range(0, x.element.bits, 32)]
    start = cast(bits >> fraction_bits, U32).max(bias - 1) - (bias - 1)
    table = _two_over_pi(fraction_bits + 3, (bias + 2) // 32 + count + 1)
    words = [_pick(start >> 5, table[n : n + (bias + 2) // 32 + 1]) for n in range(count + 1)]
    shift = start & 31
    window = [(a << shift) | ((b >> 1) >> (31 - shift)) for a, b in pairwise(words)]
    top, *lower = _low_product(factors, window[::-1])[::-1]
    quarter = (top + (1 << 29)) >> 30
    # The rest is negative if it was rounded up. Its complement then keeps the small digits.
    flip = reinterpreted(reinterpreted(top << 2, I32) >> 31, U32)
    digits = [(top ^ flip) & (1 << 30) - 1, *(word ^ flip for word in lower)]
    rest = x.like(0)
    for digit in reversed(digits):
        halves = cast(cast(digit >> 16, I32), x.element), cast(cast(digit & 0xFFFF, I32), x.element)
        rest = rest * 2.0**-32 + halves[1] + halves[0] * 65536
    rest = rest * (math.pi / 2**31)
    is_small = abs(x) < 0.75
    rest = where(is_small, abs(x), where(flip.equals(0), rest, -rest))
    rest = where(abs(x) < math.inf, rest, math.nan)
    terms, square = range(_by_type(x, 6, 10)), rest * rest
    sine = rest * _series(square, [(-1) ** n / math.factorial(2 * n + 1) for n in terms])
    cosine = _series(square, [(-1) ** n / math.factorial(2 * n) for n in terms])
    return where(is_small, 0, quarter), sine, cosine


@cache
def _two_over_pi(zeros: int, count: int) -> tuple[int, ...]:
    """Returns words of the bits of 2 / pi, after some zeros. Pi comes from Machin's formula."""
    one = 1 << 32 * count + 64

    def arc_cotangent(number: int) -> int:
        terms = range(1, one.bit_length(), 2)
        return sum((-1) ** (n // 2) * (one // number**n // n) for n in terms)

    pi = 16 * arc_cotangent(5) - 4 * arc_cotangent(239)
    bits = (2 * one << 32 * count - zeros) // pi
    return tuple(bits >> 32 * place & 0xFFFFFFFF for place in reversed(range(count)))


def _pick(position: Scalar, words: Sequence[int]) -> Scalar:
    found = position.like(words[0])
    for number, word in enumerate(words[1:], 1):
        found = where(position.equals(number), word, found)
    return found


def _low_product(first: Sequence[Scalar], second: Sequence[Scalar]) -> list[Scalar]:
    """Multiplies two long numbers, lowest word first, keeping as many words as the second has."""
    total = [second[0].like(0)] * len(second)
    for offset, factor in enumerate(first):
        carry = factor.like(0)
        for place, word in enumerate(second[: len(second) - offset], offset):
            low = factor * word + carry
            total[place] = total[place] + low
            overflows = cast(low < carry, U32) + cast(total[place] < low, U32)
            carry = _high_word(factor, word) + overflows
    return total


def _high_word(a: Scalar, b: Scalar) -> Scalar:
    """The upper half of a product. Not every GPU has integers of 64 bits."""
    (a_high, a_low), (b_high, b_low) = ((each >> 16, each & 0xFFFF) for each in (a, b))
    first = a_high * b_low + ((a_low * b_low) >> 16)
    second = a_low * b_high + (first & 0xFFFF)
    return a_high * b_high + (first >> 16) + (second >> 16)


def power(x: Scalar, exponent: Operand) -> Scalar:
    """As C's pow."""
    y = x.like(exponent)
    if x.known is not None and (powers := y.known) is not None:
        return unary("", lambda base: np.power(base, powers), x)
    if y.number is not None and abs(y.number) < 1 << _SQUARINGS and y.number % 1 == 0:
        count, bits = y.like(abs(y.number)), int(abs(y.number)).bit_length()
        product = whole_power(x, count, bits)
        # A product too small to be a normal number is flushed to 0, though its inverse is finite.
        if y.number < -1:
            return where(product.equals(0), whole_power(1 / x, count, bits), 1 / product)
        return 1 / product if y.number < 0 else product
    root = where(x.equals(-math.inf), math.inf, sqrt(x) + 0)
    if y.number == 0.5:
        return root
    is_whole = floor(y).equals(y)
    is_odd = is_whole & floor(y * 0.5).differs(y * 0.5)
    result = where(abs(x).equals(1) & (is_whole | x.equals(1)), 1, exp(y * log(abs(x))))
    result = where(is_odd & is_negative(x), -result, result)
    result = where((x < 0) & (x > -math.inf) & ~is_whole, math.nan, result)
    if y.number is not None:
        return result
    product = whole_power(x, abs(y).clamp(0, 1 << _SQUARINGS), _SQUARINGS)
    is_small = is_whole & (abs(y) < 1 << _SQUARINGS) & product.differs(0)
    result = where(is_small, where(y < 0, 1 / product, product), result)
    return where(y.equals(0.5), root, result)


def whole_power(x: Scalar, exponent: Scalar, bits: int) -> Scalar:
    """Raises to an exponent of some bits that is not negative, by squaring."""
    exponent, total = cast(exponent, U32 if bits <= 32 else U64), x.like(1)
    for bit in range(bits):
        is_set = ((exponent >> bit) & 1).differs(0)
        if is_set.number != 0:
            total = where(is_set, x * total, total)
        x = x * x if bit < bits - 1 else x
    return total


def _by_type(x: Scalar, single: int, double: int) -> int:
    return single if x.element == F32 else double


def _series(x: Scalar, factors: Sequence[float]) -> Scalar:
    total = x.like(factors[-1])
    for factor in reversed(factors[:-1]):
        total = total * x + factor
    return total
