"""Layers are cut from the real compiler's lowered IR."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from hoistcheck import load_policy
from hoistcheck.ir import mlir_io
from hoistcheck.ir.walking import children, nested_ops, number_in, producer, symbol_name
from hoistcheck.pipeline.configuration import configure
from hoistcheck.pipeline.layer_records import Call
from hoistcheck.pipeline.layers import cut_layers, keep_layers
from hoistcheck.pipeline.planning import make_plan
from hoistcheck.pipeline.workspace import open_workspace

pytestmark = pytest.mark.compiles


def model():
    """Two alike matmuls and a wider one, on twice the rows of the input, and convolutions."""
    random, nodes, weights = np.random.default_rng(0), [], []
    for name, shape in {"a": (32, 32), "b": (32, 32), "c": (32, 48), "k": (8, 4, 3, 3)}.items():
        weights.append(numpy_helper.from_array(random.integers(-9, 9, shape, np.int8), f"{name}8"))
        nodes.append(helper.make_node("DequantizeLinear", [f"{name}8", "scale"], [name]))
    weights.append(numpy_helper.from_array(np.float32(0.37), "scale"))
    weights.append(numpy_helper.from_array(random.random((8, 8, 3, 3), np.float32), "f"))
    nodes += [
        helper.make_node("Concat", "xx", "p", axis=0),
        helper.make_node("MatMul", "pa", "q"),
        helper.make_node("Softmax", "q", "r"),
        helper.make_node("MatMul", "rb", "s"),
        helper.make_node("Softmax", "s", "t"),
        helper.make_node("MatMul", "tc", "u"),
        helper.make_node("Tanh", "u", "y"),
        helper.make_node("Conv", "ik", "j", pads=[1] * 4),
        helper.make_node("Conv", "jf", "z", pads=[1] * 4),
    ]
    shapes = {"x": ["n", 32], "i": [2, 4, 6, 6], "y": [None, 48], "z": [2, 8, 6, 6]}
    ports = [helper.make_tensor_value_info(n, TensorProto.FLOAT, s) for n, s in shapes.items()]
    graph = helper.make_graph(nodes, "main", ports[:2], ports[2:], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)])


def test_alike_layers_share_an_entry_point_that_has_the_calls_sizes(tmp_path):
    onnx.save(model(), tmp_path / "model.onnx")
    layers, kept = tmp_path / "layers.mlirbc", tmp_path / "kept.mlirbc"
    with open_workspace(tmp_path / "model.onnx") as workspace:
        policy = load_policy("compact")
        configuration = configure(workspace, policy)
        analysis = make_plan(workspace, policy, configuration).analysis

        def cut(*rows):
            calls = [Call("main", ((n, 32), (2, 4, 6, 6))) for n in rows]
            return cut_layers(workspace.lowered(configuration.ours), analysis, calls, layers)

        others, shapes = cut(5, 8), cut(5, 7)
    names = {candidate.id: candidate.name for candidate in analysis.candidates}
    found = {" ".join(names[id_] for (id_,) in shape.members): shape for shape in shapes}
    assert {weights: shape.description for weights, shape in found.items()} == {
        "a8 b8": "matmul by 32x32xi8 to ?x32",
        "c8": "matmul by 32x48xi8 to ?x48",
        "k8": "conv by 8x4x3x3xi8 to 2x8x6x6",
        "f": "conv by 8x8x3x3xf32 to 2x8x6x6",
    }
    unchanged = {shape.digest for shape in others}
    assert {weights for weights, shape in found.items() if shape.digest in unchanged} == {"k8", "f"}

    keep_layers(layers, found["c8"].entry_points, kept)
    with mlir_io.opened(kept) as module:
        functions = [op for op in children(module) if op.name == "util.func"]
        assert tuple(map(symbol_name, functions)) == found["c8"].entry_points
        for function, rows in zip(functions, (10, 14), strict=True):
            ops = list(nested_ops(function))
            first = next(op for op in ops if op.name == "util.optimization_barrier")
            assert number_in(producer(first.operands[0]).attributes["value"]) == rows
            assert "math.tanh" in {op.name for op in ops}
            assert "math.exp" not in {op.name for op in ops}
