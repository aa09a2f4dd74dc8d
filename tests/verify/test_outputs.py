import ml_dtypes
import numpy as np
import pytest
from pydantic import TypeAdapter

from hoistcheck.verify.outputs import Comparison, compare_outputs

NAN, INF = np.nan, np.inf


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([1.0, -9.0], [0.5, -10.0], 0.1),
        ([NAN, INF, 3.0], [NAN, INF, 4.0], 0.25),
        ([NAN, 1.0], [1.0, 1.0], None),
        ([1.0, 1.0], [NAN, 1.0], None),
        ([-INF], [INF], None),
        ([[1.0]], [1.0], None),
        ([0.25], [0.0], 0.25),
        ([], [], 0),
        (3.0, 4.0, 0.25),
        ([1 + 1j], [1 + 0j], 1),
        (np.array([3], ml_dtypes.bfloat16), [4.0], 0.25),
        (np.array([127], np.int8), np.array([-128], np.int8), 255 / 128),
        (np.array([-56, 1], np.int8), np.array([200, 2], np.uint8), 1 / 200),
        (np.array([200], np.uint8), np.array([-56], np.int8), 0),
        ([2**62 + 1], [2**62], 2**-62),
        ([True, False], [True, True], 1),
    ],
)
def test_the_error_is_relative_to_the_largest_value(actual, expected, error):
    comparison = compare_outputs([actual], [expected], 0.0)
    assert comparison.error == error
    assert comparison.passed == (error == 0)
    adapter = TypeAdapter(Comparison)
    assert adapter.validate_json(adapter.dump_json(comparison)) == comparison


def test_each_output_has_its_own_scale():
    comparison = compare_outputs([[1000.0], [1.5]], [[1000.0], [1.0]], 0.02, ["big", "small"])
    assert [output.error for output in comparison.outputs] == [0, 0.5]
    assert comparison.summary.startswith("small differs")


def test_the_tolerance_that_is_named_does_pass():
    for error in 10 ** np.random.default_rng(0).uniform(-9, 3, 200):
        pair = [[1 + error]], [[1.0]]
        named = float(compare_outputs(*pair, 0).summary.split()[-3])
        assert compare_outputs(*pair, named).passed
        assert named < 1.11 * error


def test_a_missing_output_fails():
    comparison = compare_outputs([[1.0]], [[1.0], [2.0]], 1e9)
    assert not comparison.passed
    assert comparison.summary == "the number of outputs is 1, and the reference has 2"
