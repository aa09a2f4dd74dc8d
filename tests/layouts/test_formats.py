"""Formats and panels of made-up weights, read back by the arithmetic that the docs give."""

import numpy as np
import pytest

from hoistcheck.expr.errors import UnsupportedError
from hoistcheck.expr.evaluation import evaluate
from hoistcheck.expr.indices import Axis, Index, Size
from hoistcheck.expr.terms import Apply, Buffer, Constant, Load, arith, resize
from hoistcheck.layouts.formats import read_format
from hoistcheck.layouts.matrix import Matrix
from hoistcheck.layouts.packing import CodePacking, IntegerPacking

COLUMNS, BLOCKS, BLOCK, WIDTH = 21, 3, 16, 8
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


@pytest.mark.parametrize(
    ("bits", "scale_rank", "coding", "block"),
    [(2, 2, "2-bit", BLOCK), (4, 2, "4-bit", BLOCK), (3, 1, "4-bit", DEPTH), (7, 1, "i8", DEPTH)],
)
def test_the_narrowest_coding_is_found_and_its_panels_give_the_weight(
    bits, scale_rank, coding, block
):
    w = Weight()
    term = scaled(w, w.codes(bits), scale_rank, zero=2)
    found = w.format(term)
    assert found.coding.name == coding
    assert [(side.term.type, side.block) for side in found.sides.values()] == [("f16", block)]
    packing = CodePacking.of(w.matrix(term), found, w.data, WIDTH)
    panels, stored = packing.panels, dict(packing.contents(w.data))
    assert found.bytes(COLUMNS, DEPTH) == sum(a[: -(-COLUMNS % 16)].nbytes for a in stored.values())
    codes = unpanelled(stored[panels.codes.buffer], panels.codes.rows)
    if found.coding.fields > 1:
        shifts = np.arange(0, 32, found.coding.bits, dtype=np.int32)
        codes = (codes[..., None] >> shifts & 2**found.coding.bits - 1).reshape(COLUMNS, -1)
    known = {panels.code: codes}
    for name, section in panels.sides.items():
        known[name] = unpanelled(stored[section.buffer], section.rows).repeat(section.block, 1)
    source, scale = w.arrays.values()
    scale = scale.astype("f4").reshape(COLUMNS, -1, 1)
    expected = ((source & 2**bits - 1) - np.float32(2)) * scale
    np.testing.assert_array_equal(
        evaluate(panels.value, (), None, known), expected.reshape(COLUMNS, -1)
    )


@pytest.mark.parametrize(("zero", "is_linear"), [(8, True), (7.5, False), (1000, False)])
def test_only_a_small_whole_zero_point_lets_the_scale_move(zero, is_linear):
    w = Weight()
    term = scaled(w, w.codes(4), zero=zero)
    panels = CodePacking.of(w.matrix(term), w.format(term), w.data, WIDTH).panels
    assert (panels.linear is not None) == is_linear


def test_a_weight_with_no_data_has_no_format():
    with pytest.raises(UnsupportedError, match="holds no data"):
        Weight().format(Constant.of_float(1))


@pytest.mark.parametrize(
    ("zero_points", "quads", "group", "sides"),
    [(False, True, 4, 0), (False, False, 2, 0), (True, True, 2, 1)],
)
def test_integers_are_stored_as_bytes_in_words(zero_points, quads, group, sides):
    w = Weight()
    term = resize(w.load("i8"), "i32")
    term = arith("subi", term, resize(w.load("i8", 1), "i32")) if zero_points else term
    packing = IntegerPacking.of(w.matrix(term), w.data, WIDTH, quads=quads)
    assert (packing.group, len(packing.panels.sides)) == (group, sides)
    words = dict(packing.contents(w.data))[packing.panels.codes.buffer]
    stored = np.ascontiguousarray(unpanelled(words, DEPTH // group)).view(
        "i1" if group == 4 else "u1"
    )
    source, *zeros = (array.reshape(COLUMNS, -1).astype(int) for array in w.arrays.values())
    np.testing.assert_array_equal(stored + packing.least.reshape(-1, 1), source - sum(zeros))
