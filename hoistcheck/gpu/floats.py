"""Floats of under 32 bits, which a kernel holds as the f32 of the same value, and remainders.

Only integer ops round here, since a driver may simplify float arithmetic.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from hoistcheck.gpu.code import Code
from hoistcheck.ir.mlir import Value

_INFINITY, _NAN = 0x7F800000, 0x7FC00000


@dataclass(frozen=True)
class Format:
    """A sign, an exponent and a mantissa."""

    bits: int
    mantissa: int
    bias: int
    largest: int
    """The code of the largest finite number."""
    overflow: int
    """The code of what is larger still."""
    nan: int

    @property
    def sign(self) -> int:
        return 1 << self.bits - 1


FORMATS = {
    "f16": Format(16, 10, 15, 0x7BFF, 0x7C00, 0x7E00),
    "bf16": Format(16, 7, 127, 0x7F7F, 0x7F80, 0x7FC0),
    "f8E5M2": Format(8, 2, 15, 0x7B, 0x7C, 0x7E),
    "f8E4M3FN": Format(8, 3, 7, 0x7E, 0x7F, 0x7F),
    "f8E5M2FNUZ": Format(8, 2, 16, 0x7F, 0x80, 0x80),
    "f8E4M3FNUZ": Format(8, 3, 8, 0x7F, 0x80, 0x80),
    "f4E2M1FN": Format(4, 1, 1, 0x7, 0x7, 0x8),
}


def decoded(code: Code, word: Value, form: Format) -> Value:
    """Returns the f32 for the code in the low bits of an i32."""
    do, dropped = code.binary, 23 - form.mantissa
    if form.bias == 127:
        return code.op("arith.bitcast", code.f32, do("shli", word, dropped))
    magnitude, sign = do("andi", word, form.sign - 1), do("andi", word, form.sign)
    step = code.number(2.0 ** (1 - form.bias - form.mantissa), code.f32)
    subnormal = do("mulf", code.op("arith.sitofp", code.f32, magnitude), step)
    bits = code.select(
        code.compare("slt", magnitude, 1 << form.mantissa),
        code.op("arith.bitcast", code.i32, subnormal),
        do("addi", do("shli", magnitude, dropped), 127 - form.bias << 23),
    )
    if form.largest < form.sign - 1:
        bits = code.select(code.compare("sgt", magnitude, form.largest), _NAN, bits)
    if form.largest < form.overflow < form.nan:
        bits = code.select(code.compare("eq", magnitude, form.overflow), _INFINITY, bits)
    if form.overflow == form.sign:
        bits = code.select(code.compare("eq", do("ori", sign, magnitude), form.nan), _NAN, bits)
    return code.op("arith.bitcast", code.f32, do("ori", bits, do("shli", sign, 32 - form.bits)))


def encoded(code: Code, value: Value, form: Format) -> Value:
    """Returns the code that is nearest to an f32, and the even one of two."""
    do, constant = code.binary, partial(code.number, type_=code.i32)
    bits = code.op("arith.bitcast", code.i32, value)
    magnitude = do("andi", bits, 0x7FFFFFFF)
    kept, shift = do("subi", magnitude, 127 - form.bias << 23), constant(23 - form.mantissa)
    if form.bias != 127:
        below = do("subi", constant(128 - form.bias), do("shrui", magnitude, 23))
        is_subnormal = code.compare("sgt", below, 0)
        kept = code.select(is_subnormal, do("ori", do("andi", bits, 0x7FFFFF), 0x800000), kept)
        shift = code.select(is_subnormal, do("minsi", do("addi", shift, below), 25), shift)
    half = do("shli", constant(1), do("subi", shift, 1))
    bias = do("addi", do("subi", half, 1), do("andi", do("shrui", kept, shift), 1))
    word = do("shrui", do("addi", kept, bias), shift)
    word = code.select(code.compare("ugt", word, form.largest), form.overflow, word)
    word = code.select(code.compare("sgt", magnitude, _INFINITY), form.nan, word)
    signed = do("ori", word, do("andi", do("shrui", bits, 32 - form.bits), form.sign))
    if form.overflow == form.sign:  # There is no -0: its code is NaN.
        return code.select(code.compare("eq", word, 0), word, signed)
    return signed


def remainder(code: Code, left: Value, right: Value) -> Value:
    """Returns C's `fmod` of two f32. SPIR-V's own rounds the quotient, and so loses the result."""
    do, constant = code.binary, partial(code.number, type_=code.i32)
    bits = [code.op("arith.bitcast", code.i32, each) for each in (left, right)]
    x, y = (do("andi", each, 0x7FFFFFFF) for each in bits)
    high, low = (do("maxsi", do("shrui", each, 23), 1) for each in (x, y))
    dividend, divisor = (
        do("subi", each, do("shli", do("subi", exponent, 1), 23))
        for each, exponent in ((x, high), (y, low))
    )
    divisor = do("maxsi", divisor, 1)

    def doubled(_: Value, state: Sequence[Value]) -> list[Value]:
        return [do("remui", do("shli", state[0], 1), divisor)]

    bounds = [code.op("arith.index_cast", code.index_type, n) for n in (low, high, constant(1))]
    (rest,) = code.loop(bounds, [do("remui", dividend, divisor)], doubled)
    # The rest counts units of the divisor's last place. One that is subnormal becomes 0.
    rest = code.op("arith.bitcast", code.i32, code.op("arith.sitofp", code.f32, rest))
    scaled = do("addi", rest, do("shli", do("subi", low, 150), 23))
    is_tiny = do("ori", code.compare("eq", rest, 0), code.compare("slt", scaled, 1 << 23))
    found = code.select(code.compare("slt", x, y), x, code.select(is_tiny, 0, scaled))
    is_nan = do("ori", code.compare("sgt", y, _INFINITY), code.compare("sge", x, _INFINITY))
    found = code.select(do("ori", is_nan, code.compare("eq", y, 0)), _NAN, found)
    return code.op("arith.bitcast", code.f32, do("ori", found, do("xori", bits[0], x)))
