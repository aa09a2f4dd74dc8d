"""A quick slice of every generator. `python -m bench.operators` runs them for long."""

import numpy as np
import pytest

from hoistcheck.frontend.onnx import rows as onnx_rows
from hoistcheck.frontend.tflite import rows as tflite_rows
from tests.generators import running
from tests.generators.catalog import ROWS, case
from tests.generators.onnx.drawing import Draw
from tests.generators.running import GOOD, Outcome
from tools import operators

_BATCH = 45
_CHAINS = [(row, seed) for row in ROWS if row.startswith("chain/") for seed in range(1, 15)]
_ONCE_WRONG = [
    ("chain/onnx", 1638),
    ("chain/onnx", 1642),
    ("chain/onnx", 2717),
    ("onnx/com.microsoft.DynamicQuantizeLSTM", 209),
    ("onnx/com.microsoft.MultiHeadAttention", 102),
    ("onnx/com.microsoft.QLinearWhere", 2003),
    ("onnx/DeformConv", 274),
    ("onnx/DFT", 2037),
    ("onnx/Gelu", 100),
    ("onnx/GroupedMatMul", 3033),
    ("onnx/LinearAttention", 3),
    ("onnx/Loop", 207),
    ("onnx/Pad", 236),
    ("onnx/Pow", 277),
    ("onnx/Resize", 235),
    ("onnx/RMSNormalization", 2097),
    ("onnx/SequenceErase", 2001),
    ("onnx/Sign", 249),
    ("onnx/Slice", 4007),
    ("onnx/Sum", 203),
    ("tflite/FLOOR_DIV", 226),
    ("tflite/GREATER", 2033),
    ("tflite/POW", 2011),
    ("tflite/SCATTER_ND", 274),
    ("tflite/SELECT", 232),
    ("tflite/WHILE", 1),
]
_SLICE = [*((row, 0) for row in ROWS), *_CHAINS, *_ONCE_WRONG]


def test_every_row_has_a_generator():
    tables = {f"onnx/{name}" for name in onnx_rows.TABLE}
    tables |= {f"tflite/{name}" for name in (*tflite_rows.TABLE, *tflite_rows.CONTROL)}
    assert tables == {row for row in ROWS if not row.startswith("chain/")}


@pytest.mark.compiles
@pytest.mark.parametrize("start", range(0, len(_SLICE), _BATCH), ids=lambda n: _SLICE[n][0])
def test_generated_cases_are_right(start, tmp_path):
    cases = [case(*each) for each in _SLICE[start : start + _BATCH]]
    outcomes = dict(zip((each.name for each in cases), running.run(cases, tmp_path), strict=True))
    assert {name: found for name, found in outcomes.items() if found[0] not in GOOD} == {}
    assert sum(outcome is Outcome.RIGHT for outcome, _ in outcomes.values()) > len(cases) * 0.8


def test_the_manual_lists_the_tables():
    assert operators.PAGE.read_text() == operators.page(), "run `python -m tools.operators`"


@pytest.mark.compiles
def test_many_dynamic_sizes_become_the_elements_of_a_tensor(tmp_path):
    draw = Draw("Mul", 0)
    size = draw.op("Shape", draw.feed(np.zeros(7, np.float32), [None]))
    draw.emit(size, draw.const(np.arange(60) - 9))
    assert running.run([draw.case()], tmp_path) == [(Outcome.RIGHT, "")]


@pytest.mark.compiles
def test_a_slice_may_start_at_the_end_of_an_axis(tmp_path):
    draw = Draw("Slice", 0)
    draw.opset, x = 21, draw.feed(np.ones((3, 2), np.float32))
    draw.emit(x, draw.const([0, 2]), draw.feed(np.array([2, 5])))
    assert running.run([draw.case()], tmp_path) == [(Outcome.RIGHT, "")]


def long_sum(number, shape, dims, axes):
    draw = Draw("ReduceSum", number)
    draw.opset, terms = 21, draw.tame("f32", shape) ** 2
    draw.emit(draw.op("Reshape", draw.feed(terms, dims), draw.const([0, -1])), draw.const(axes))
    draw.oracle = lambda: [
        terms.reshape(len(terms), -1).sum(tuple(axes), float, keepdims=True).astype(np.float32)
    ]
    return draw.case()


@pytest.mark.compiles
def test_a_sum_of_a_million_terms_loses_none(tmp_path):
    forms = [
        ((2, 1_000_003), None, [1]),
        ((1_000_003, 2), (None, 2), [0]),
        ((20, 500, 501), (20, None, None), [1]),
        ((1001, 1003), (None, None), [0, 1]),
    ]
    cases = [long_sum(number, *each) for number, each in enumerate(forms)]
    assert running.run(cases, tmp_path) == [(Outcome.RIGHT, "")] * len(forms)
