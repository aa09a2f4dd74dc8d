"""The error of each layer that rounds alone, from one module with switches, against NumPy."""

import numpy as np
import pytest

from hoistcheck import Input, RunOptions, Workload
from hoistcheck.pipeline.workspace import open_workspace
from hoistcheck.tuning.executors.evaluators import LocalEvaluator
from hoistcheck.tuning.executors.pool import Pool
from hoistcheck.tuning.records import Layer, Setting, Variant
from hoistcheck.tuning.search.contenders import recipe_for
from tests.codegen.layers import i8_channels, rounded
from tests.programs import Program
from tests.tuning.fixtures import in_process, sandbox  # noqa: F401


@pytest.mark.compiles
@pytest.mark.usefixtures("in_process")
def test_a_layers_error_is_measured_on_the_inputs_that_are_not_held_out(tmp_path):
    p = Program()
    x, first, second = p.argument(("?", 37)), i8_channels(p, 37, 64), i8_channels(p, 64, 20)
    model = p.save(tmp_path, p.matmul(p.matmul(x, first.value), second.value))
    used, held_out = p.random.standard_normal((2, 5, 37), np.float32)
    held_out[:, 0] = 1000
    workloads = [Workload(inputs=[Input(each)]) for each in (used, held_out)]
    options = RunOptions(workloads=workloads, rounds=1, sample_seconds=0)
    recipe, rounding = recipe_for("compact"), Variant(setting=Setting(None, activations="int8"))
    with open_workspace(model) as workspace:
        evaluator = LocalEvaluator(workspace, Pool(1), 100, options)
        members = tuple(
            (each.id,) for each in evaluator.survey(()).analysis.candidates if each.uses
        )
        [layer] = evaluator._with_errors(recipe, [Layer("", "", members, (), (rounding,))], ())
        assert evaluator.measure([recipe], 1)[0].held_out == [1]
    hidden = used @ first.array
    exact = hidden @ second.array
    each = rounded(used, 40) @ first.array @ second.array, rounded(hidden, 32) @ second.array
    expected = [np.abs(found - exact).max() / np.abs(exact).max() for found in each]
    assert layer.errors == pytest.approx(expected, rel=0.01)
