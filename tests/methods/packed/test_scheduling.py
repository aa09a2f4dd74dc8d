import iree.runtime
import numpy as np
import onnx
import onnxruntime
import pytest

import hoistcheck
from tests.methods.packed.graphs import Graph

pytestmark = pytest.mark.compiles


def check_graph(seed, folder, chains=3):
    """Holds a graph to onnxruntime's outputs, and returns the methods of its layers."""
    graph = Graph(seed)
    graph.shortcut()
    for _ in range(chains):
        graph.chain(7)
    model, module, feed = folder / "model.onnx", folder / "model.vmfb", graph.feed()
    onnx.save(graph.model(), model)
    plan = hoistcheck.compile(model, module).plan
    uses = [use for entry in plan.entries for use in entry.decision.widening]
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    expected = onnxruntime.InferenceSession(model, options).run(None, feed)
    loaded = iree.runtime.load_vm_flatbuffer(module.read_bytes(), driver="local-sync")
    for actual, right in zip(loaded.main(*feed.values()), expected, strict=True):
        np.testing.assert_allclose(actual.to_host(), right, rtol=0, atol=2e-5 * np.abs(right).max())
    return {use.method for use in uses if use.consumer.contracts}


@pytest.mark.parametrize("seed", [0, 1])
def test_the_ops_around_layers_keep_their_values(seed, tmp_path):
    assert check_graph(seed, tmp_path) == {"packed"}
