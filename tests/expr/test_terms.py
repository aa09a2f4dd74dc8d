"""Terms, their ranges and their values, with Python's integers as the oracle."""

import operator
import random

import numpy as np
import pytest

from hoistcheck.expr.computable import why_no_kernel
from hoistcheck.expr.evaluation import can_evaluate, evaluate
from hoistcheck.expr.indices import Axis, Index, Size
from hoistcheck.expr.ranges import range_of, wraps
from hoistcheck.expr.terms import (
    Apply,
    Buffer,
    Constant,
    Load,
    LookUp,
    Padded,
    Position,
    Reduce,
    Variable,
    arith,
    bits_of,
    compare,
    free_axes,
    is_same_along,
    resize,
    substitute,
    subterms,
)

AXIS = Axis(Size(256))
BYTES = Buffer("i8", Size(256))
BYTE = Load(BYTES, Index.over([AXIS]))
ALL_BYTES = np.arange(-128, 128, dtype=np.int8)
SIGNED = {"addi": operator.add, "subi": operator.sub, "muli": operator.mul, "andi": operator.and_}
SIGNED |= {
    "ori": operator.or_,
    "xori": operator.xor,
    "shrsi": operator.rshift,
    "shli": operator.lshift,
}
UNSIGNED = {"shrui": operator.rshift, "divui": operator.floordiv, "remui": operator.mod}


def wrapped(number, bits):
    return (number + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)


def random_term(rng):
    """Returns a term of a byte, and its value for each byte."""
    term, values = BYTE, ALL_BYTES.tolist()
    for _ in range(rng.randint(1, 5)):
        bits, verb = bits_of(term.type), rng.choice([*SIGNED, *UNSIGNED, *["resize"] * 4])
        if verb == "resize":
            type_, unsigned = rng.choice(["i4", "i8", "i16", "i32"]), rng.random() < 0.5
            term = resize(term, type_, unsigned=unsigned)
            values = [each % (1 << bits) if unsigned else each for each in values]
        else:
            number = (
                rng.randint(1, 3) if verb in UNSIGNED or verb[:2] == "sh" else rng.randint(-8, 7)
            )
            term = arith(verb, term, Constant.of(number, term.type))
            values = [each % (1 << bits) for each in values] if verb in UNSIGNED else values
            values = [(SIGNED | UNSIGNED)[verb](each, number) for each in values]
        values = [wrapped(each, bits_of(term.type)) for each in values]
    return term, values


def test_random_integer_terms_have_their_values_and_stay_in_their_ranges():
    rng = random.Random(0)
    for _ in range(1000):
        term, values = random_term(rng)
        assert evaluate(term, (AXIS,), lambda _: ALL_BYTES).tolist() == values
        low, high = range_of(term)
        assert low <= min(values) and max(values) <= high


def test_the_ranges_of_codes_are_tight():
    nibble = arith("andi", arith("shrui", BYTE, Constant.of(4, "i8")), Constant.of(15, "i8"))
    centred = arith("subi", resize(nibble, "i32", unsigned=True), Constant.of(8, "i32"))
    assert (range_of(nibble), range_of(centred)) == ((0, 15), (-8, 7))
    assert range_of(resize(BYTE, "i32", unsigned=True)) == (0, 255)
    assert range_of(resize(BYTE, "i32"), lambda _: (-3, 4)) == (-3, 4)
    assert (wraps(centred), wraps(arith("subi", BYTE, Constant.of(8, "i8")))) == (False, True)


def test_a_float_is_rounded_at_each_step():
    half = Apply("arith.sitofp", (BYTE,), "f16")
    term = Apply("arith.extf", (arith("mulf", half, Constant("0.1", "f16", 0.1)),), "f32")
    expected = (ALL_BYTES.astype(np.float16) * np.float16(0.1)).astype(np.float32)
    np.testing.assert_array_equal(evaluate(term, (AXIS,), lambda _: ALL_BYTES), expected)


def test_a_comparison_selects():
    term = arith("select", compare("slt", BYTE, zero := Constant.of(0, "i8")), zero, BYTE)
    np.testing.assert_array_equal(evaluate(term, (AXIS,), lambda _: ALL_BYTES), ALL_BYTES.clip(0))
    assert can_evaluate(term)
    assert not can_evaluate(Apply("math.absi", (BYTE,), "i8"))


def test_a_shared_part_is_visited_and_replaced_once():
    variable = Variable("i8")
    twice = arith("addi", square := arith("muli", BYTE, BYTE), square)
    assert list(subterms(twice)) == [BYTE, square, twice]
    replaced = substitute(twice, {BYTE: variable})
    assert replaced.operands[0] is replaced.operands[1]
    assert replaced.operands[0].operands == (variable, variable)


def test_a_reduction_binds_its_axes_and_padding_frees_its_own():
    row, zero = Axis(Size(2)), Constant.of(0, "i8")
    element = Load(BYTES, Index.over([row, inner := Axis(Size(128))]))
    assert free_axes(Reduce("arith.addi", (inner,), element, zero)) == {row}
    assert free_axes(Padded(((Index.over([row]), Size(1)),), zero, zero)) == {row}


def test_terms_are_the_same_along_axes_that_walk_alike():
    other = Axis(Size(256))
    one, same = (arith("muli", load, load) for load in (BYTE, Load(BYTES, Index.over([other]))))
    assert is_same_along(one, (AXIS,), same, (other,))
    assert not is_same_along(one, (AXIS,), one, (other,))
    assert not is_same_along(BYTE, (AXIS,), Load(BYTES, Index.over([other]) + 1), (other,))


@pytest.mark.parametrize(
    ("term", "reason"),
    [
        (arith("addi", BYTE, BYTE), None),
        (arith("divsi", BYTE, BYTE), "a kernel cannot compute arith.divsi"),
        (Load(Buffer("i4", Size(2)), Index()), "a kernel cannot read i4"),
        (Position(Index()), "its values depend on their positions"),
        (LookUp(Buffer("f32", Size(257)), BYTE), "it looks values up in a table of over 256"),
    ],
)
def test_what_a_kernel_cannot_compute(term, reason):
    assert why_no_kernel(term) == reason
