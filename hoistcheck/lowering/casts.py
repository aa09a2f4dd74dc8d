"""Conversions between element types."""

from dataclasses import replace

import ml_dtypes
import numpy as np

from hoistcheck.lowering import scalars
from hoistcheck.lowering.elements import (
    BF16,
    BOOL,
    F4,
    F16,
    F32,
    F64,
    FLOAT8,
    I32,
    I64,
    INDEX,
    POWERS_OF_TWO,
    U8,
    U16,
    U32,
    Element,
    arithmetic_type,
    holder_of,
)
from hoistcheck.lowering.scalars import Scalar, bits_of, converted, reinterpreted, where
from hoistcheck.lowering.tensors import SIZE_ELEMENTS


def cast(x: Scalar, element: Element, *, saturate: bool = True) -> Scalar:
    """Converts as C does. `saturate` says what an 8-bit float makes of a number past its range."""
    if x.element == element:
        return x
    if x.element.bits < 8 * x.element.dtype.itemsize and x.element != BOOL:
        held = replace(x, element=holder_of(x.element))
        held = replace(held, range=x.limits) if x.element.is_integer else held
        return cast(held, element, saturate=saturate)
    if element == BOOL:
        return widened(x).differs(0)
    if element.is_float:
        return _to_float(x, element, saturate)
    if element.bits < 8:
        return _to_sub_byte(x, element)
    if x.element.is_float:
        return _from_float(widened(x), element)
    return _resized(x, element)


def widened(x: Scalar) -> Scalar:
    """Returns a narrow float as float32."""
    return cast(x, arithmetic_type(x.element))


def round_to_even(x: Scalar) -> Scalar:
    return scalars.unary("math.roundeven", np.rint, x)


def _is_number(x: Scalar) -> bool:
    return x.known is not None and x.known.dtype != object


def _resized(x: Scalar, element: Element) -> Scalar:
    if _is_number(x) or (x.known is not None and element in SIZE_ELEMENTS):
        return scalars.known(x.known, element)
    is_signed = x.element.kind == "signed"
    if x.element.mlir == element.mlir:
        result = Scalar(element, x.value)
    elif INDEX in (x.element, element):
        result = converted("index_cast" if is_signed else "index_castui", x, element)
    elif x.element.bits > element.bits:
        result = converted("trunci", x, element)
    else:
        result = converted("extsi" if is_signed else "extui", x, element)
    fits = element.limits[0] <= x.limits[0] and x.limits[1] <= element.limits[1]
    return replace(result, range=x.limits if fits else None)


def _from_float(x: Scalar, element: Element) -> Scalar:
    """A narrow integer gets the low bits of a wide one, as under onnxruntime."""
    through = I64 if element in (U32, INDEX) else I32 if element.bits < 32 else element
    if _is_number(x):
        return _resized(scalars.known(x.known, through), element)
    whole = converted("fptosi" if through.kind == "signed" else "fptoui", x, through)
    return cast(whole, element)


def _to_sub_byte(x: Scalar, element: Element) -> Scalar:
    """onnxruntime rounds halves away from zero here, takes 0 beyond int32, and wraps the rest."""
    if x.element.is_float:
        real = cast(x, F32)
        real = where(abs(real) < 2.0**31, real, 0)
        whole = cast(real, I32)
        x = whole + cast((real - cast(whole, F32)) * 2, I32)
    low = element.limits[0]
    wrapped = ((cast(x, I32) - low) & (1 << element.bits) - 1) + low
    return replace(cast(wrapped, holder_of(element)), element=element)


def _to_float(x: Scalar, element: Element, saturate: bool) -> Scalar:
    if element not in (F32, F64):
        x = cast(x, F32)
        if element in FLOAT8:
            return _to_float8(x, element, saturate)
        if element in (F4, POWERS_OF_TWO):
            return replace(
                _to_float4(x) if element == F4 else to_power(x, "up", True), element=element
            )
    if _is_number(x):
        return scalars.known(x.known, element)
    if element == BF16:
        return _to_bfloat16(x)
    if not x.element.is_float:
        x = cast(x, I32 if max(map(abs, x.limits)) < 2**31 else I64) if x.element == INDEX else x
        return converted("sitofp" if x.element.kind == "signed" else "uitofp", x, element)
    if element == F16 or x.element == F64:
        return converted("truncf", x, element)
    wider = converted("extf", x if element == F32 else cast(x, F32), element)
    if element == F32 and x.element.name == "float8_e4m3fn":
        # IREE reads this type's negative NaN as -480.
        return where(wider < -448, np.nan, wider)
    return wider


def _to_bfloat16(x: Scalar) -> Scalar:
    """IREE computes bfloat16 in float32, and drops a rounding unless it goes by the bits."""
    bits = bits_of(x)
    rounded = (bits + ((bits >> 16) & 1) + 0x7FFF) >> 16
    return reinterpreted(cast(where(x.differs(x), 0x7FC0, rounded), U16), BF16)


def _to_float8(x: Scalar, element: Element, saturate: bool) -> Scalar:
    """Works out the code itself, as IREE's own conversion neither saturates nor always rounds."""
    facts = ml_dtypes.finfo(element.dtype)

    def code_of(number: float) -> int:
        return int(np.asarray(number, np.float32).astype(element.dtype).view(np.uint8))

    magnitude, dropped = abs(x), 23 - int(facts.nmant)
    bits = bits_of(magnitude)
    normal = (bits + ((bits >> dropped) & 1) + (1 << dropped - 1) - 1) >> dropped
    normal = normal - (126 + int(facts.minexp) << int(facts.nmant))
    small = magnitude.clamp(0, float(facts.smallest_normal)) / float(facts.smallest_subnormal)
    subnormal = cast(cast(round_to_even(small), I32), U32)
    code = where(magnitude < float(facts.smallest_normal), subnormal, normal)
    largest = code_of(facts.max)
    code = where(code > largest, largest if saturate else code_of(np.inf), code)
    code = where(x.differs(x), code_of(np.nan), code)
    sign = (bits_of(x) >> 31) << 7
    if not code_of(-0.0):
        sign = where(code.equals(0), 0, sign)
    return reinterpreted(cast(code | sign, U8), element)


def _to_float4(x: Scalar) -> Scalar:
    """Its values are 0.5 apart below 2, 1 apart below 4, and 2 apart up to 6."""
    x = where(x.differs(x), -0.0, x.clamp(-6, 6))
    step = where(abs(x) < 2, 0.5, where(abs(x) < 4, 1, x.like(2)))
    return round_to_even(x / step) * step


def to_power(x: Scalar, rounding: str, saturate: bool) -> Scalar:
    """Returns the power of two that float8e8m0 holds for a float32."""
    bits = bits_of(abs(x))
    exponent = (bits + {"up": 0x7FFFFF, "nearest": 0x400000}.get(rounding, 0)) >> 23
    too_large = where(exponent > 254, 254 if saturate else 255, exponent)
    code = where(bits >= 0x7F800000, where(bits.equals(0x7F800000), too_large, 255), too_large)
    return from_exponent(code)


def from_exponent(code: Scalar) -> Scalar:
    """Returns the value of a float8e8m0, from its 8 bits."""
    code = cast(code, U32)
    bits = where(code.equals(0), 0x400000, where(code.equals(255), 0x7FC00000, code << 23))
    return reinterpreted(bits, F32)
