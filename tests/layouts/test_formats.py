"""Formats and panels of made-up weights, read back by the arithmetic that the docs give."""

import numpy as np
import pytest

from hoistcheck.expr.errors import UnsupportedError
from hoistcheck.expr.evaluation import evaluate
from hoistcheck.expr.indices import Axis, Index, Size
from hoistcheck.expr.terms import Apply, Buffer, Constant, Load, Variable, arith, resize
from hoistcheck.layouts.affine import as_affine
from hoistcheck.layouts.codings import Coding
from hoistcheck.layouts.formats import read_format
from hoistcheck.layouts.matrix import Matrix
from hoistcheck.layouts.packing import CodePacking, IntegerPacking

COLUMNS, BLOCKS, BLOCK, WIDTH = 21, 8, 16, 8
DEPTH = BLOCKS * BLOCK


class Weight:
    """Tensors over [columns, blocks, block]."""

    def __init__(self):
        self.column, self.block, self.inner = (Axis(Size(n)) for n in (COLUMNS, BLOCKS, BLOCK))
        self.random, self.arrays = np.random.default_rng(0), {}

    def load(self, type_, rank=3, low=-128, high=128):
        axes = (self.column, self.block, self.inner)[:rank]
        shape = [axis.size.factor for axis in axes]
        array = self.random.uniform(low, high, shape).astype(
            {"i8": "i1", "f16": "f2", "f32": "f4"}[type_]
        )
        self.arrays[buffer := Buffer(type_, Size(array.size))] = array
        return Load(buffer, Index.over(axes))

    def data(self, buffer):
        return self.arrays[buffer].reshape(-1)

    def codes(self, bits):
        return arith("andi", self.load("i8"), Constant.of(2**bits - 1, "i8"))

    def matrix(self, term):
        return Matrix(term, (), (self.column,), (), (self.block, self.inner))

    def format(self, term):
        return read_format(term, (self.column,), (self.block, self.inner), lambda _: None)


def scaled(w, codes, scale_rank=2, zero=0):
    centred = arith("subf", Apply("arith.sitofp", (codes,), "f32"), Constant.of_float(zero))
    return arith("mulf", centred, Apply("arith.extf", (w.load("f16", scale_rank, 0.1, 2),), "f32"))


def unpanelled(array, rows):
    """Returns [columns, rows] of a section."""
    firsts = range(0, COLUMNS, WIDTH)
    panels = (array[n * rows : min(n + WIDTH, COLUMNS) * rows].reshape(rows, -1) for n in firsts)
    return np.hstack(list(panels)).T


def packed(w, term):
    """Returns a weight's packing, and [columns, depth] of the values that its panels give."""
    packing = CodePacking.of(w.matrix(term), w.format(term), w.data, WIDTH)
    stored, column, row = dict(packing.contents(w.data)), Variable("i64"), Variable("i64")
    known = dict(zip((column, row), np.indices((COLUMNS, DEPTH)), strict=True))
    return packing, evaluate(packing.panels.looked_up(column, row), (), stored.get, known)


@pytest.mark.parametrize(
    ("bits", "scale_rank", "coding"),
    [
        (2, 2, "2-bit"),
        (3, 2, "3-bit"),
        (4, 1, "4-bit"),
        (5, 2, "5-bit"),
        (6, 2, "6-bit"),
        (7, 1, "i8"),
    ],
)
def test_the_narrowest_coding_is_found_and_its_panels_give_the_weight(bits, scale_rank, coding):
    w = Weight()
    packing, values = packed(w, scaled(w, w.codes(bits), scale_rank, zero=2))
    source, scale = w.arrays.values()
    assert packing.coding == coding
    assert packing.panels.block == (BLOCK if scale_rank == 2 else None)
    assert (
        packing.format.bytes(COLUMNS, DEPTH)
        == scale.nbytes + source.size * int(coding.strip("-bit")) // 8
    )
    expected = ((source & 2**bits - 1) - np.float32(2)) * scale.astype("f4").reshape(COLUMNS, -1, 1)
    np.testing.assert_array_equal(values, expected.reshape(COLUMNS, -1))


def test_a_quad_of_nibbles_is_a_shift_and_a_mask_away():
    (word,) = Coding.of_fields(4).pack(np.arange(8, dtype=np.uint8))
    assert (word & 0x0F0F0F0F, word >> 4 & 0x0F0F0F0F) == (0x03020100, 0x07060504)


def test_a_scale_that_is_quantized_stays_so():
    w = Weight()
    codes, small = w.codes(4), arith("andi", w.load("i8", 2), Constant.of(15, "i8"))
    term = arith("mulf", Apply("arith.sitofp", (codes,), "f32"), scaled(w, small, 1))
    packing, values = packed(w, term)
    sides = [(side.coding.name, side.block) for side in packing.format.sides.values()]
    assert sides == [("4-bit", BLOCK), ("f16", DEPTH)]
    source, scales, whole = w.arrays.values()
    expected = (source & 15) * ((scales & 15) * whole.astype("f4")[:, None])[..., None]
    np.testing.assert_array_equal(values, expected.reshape(COLUMNS, -1))


def test_the_affine_form_gives_the_weight():
    w = Weight()
    zero = Apply("arith.uitofp", (w.load("i8", 2),), "f32")
    centred = arith("subf", Apply("arith.sitofp", (w.codes(4),), "f32"), zero)
    weight = arith("addf", arith("mulf", w.load("f32", 2), centred), w.load("f32", 1))
    for term, is_exact in (weight, True), (arith("divf", weight, w.load("f32", 1, 1, 9)), False):
        found = w.format(term)
        form = as_affine(found, w.data)
        assert (form.levels, form.is_exact) == (tuple(range(16)), is_exact)
        known = {
            name: w.matrix(term).values(side.term, w.data) for name, side in found.sides.items()
        }
        known[found.code] = w.matrix(term).values(found.codes.term, w.data)
        parts = (form.level, form.zero, form.scale, form.offset, found.value)
        level, zeros, scale, offset, value = (evaluate(each, (), None, known) for each in parts)
        np.testing.assert_allclose((level - zeros) * scale + offset, value, rtol=1e-4, atol=1e-3)


def test_a_weight_that_is_not_affine_has_no_such_form():
    w = Weight()
    once = scaled(w, w.codes(4))
    wrapping = arith("subi", w.codes(4), w.load("i8", 2))
    for term in arith("mulf", once, once), scaled(w, wrapping):
        assert as_affine(w.format(term), w.data) is None


def test_a_weight_with_no_data_has_no_format():
    with pytest.raises(UnsupportedError, match="holds no data"):
        Weight().format(Constant.of_float(1))


@pytest.mark.parametrize("zero_points", [False, True])
def test_integers_are_stored_as_signed_bytes_in_quads(zero_points):
    w = Weight()
    term = resize(w.load("i8"), "i32")
    term = arith("subi", term, resize(w.load("i8", 1), "i32")) if zero_points else term
    packing = IntegerPacking.of(w.matrix(term), w.data, WIDTH)
    assert (packing.is_centred, len(packing.panels.sides)) == (not zero_points, zero_points)
    words = dict(packing.contents(w.data))[packing.panels.codes.buffer]
    stored = np.ascontiguousarray(unpanelled(words, DEPTH // 4)).view("i1")
    source, *zeros = (array.reshape(COLUMNS, -1).astype(int) for array in w.arrays.values())
    np.testing.assert_array_equal(stored + packing.centre.reshape(-1, 1), source - sum(zeros))
