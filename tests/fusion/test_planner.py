import iree.runtime
import numpy as np
import onnx
import onnxruntime
import pytest

import hoistcheck
from tests.codegen import layers as make
from tests.codegen.layers import Layers, uniform
from tests.frontend.onnx.support import Net, mismatch, run_iree, run_onnxruntime
from tests.fusion.graphs import Graph
from tests.programs import Program, command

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


def test_a_qdq_block_is_one_integer_kernel_for_each_layer(tmp_path, capsys):
    """The first layer's input is also the residual, and each result is quantized again."""
    net = Net(17)
    grids = [(net.scale(around=0.2), net.const(120 + n, "u8")) for n in range(3)]
    value = x = net.dq(net.input("u8", (1, 9, 64)), *grids[0])
    for grid in grids[1:]:
        weight = net.dq(net.kernel("s8", (64, 64)), net.scale(around=0.001))
        steps = net.q(net.op("Add", net.op("MatMul", value, weight), x), *grid)
        value = net.dq(steps, *grid)
    net.output(steps)
    model = net.save(tmp_path)
    actual = run_iree(model, net.feeds, "compact")
    assert not mismatch(*actual, *run_onnxruntime(net.model(), net.feeds))
    _, text, _ = command(capsys, "compile", model, "--compile-to=dispatch-creation")
    assert "flow.dispatch.workgroups" not in text
    assert "vector.fma" not in text


def test_an_input_behind_a_barrier_is_not_taken_for_a_weight(tmp_path):
    """IREE transposes this layer's result, which is larger than the weight would be if wide."""
    p = Program()
    zeros = p.filled((1, 512, 28, 28), "f32")
    x = p.op(f"util.optimization_barrier {zeros.name} : $T", zeros.shape, "f32")
    model = p.save(tmp_path, p.conv_nchw(x, p.dequantized(p.weight(128, 512, 1, 1), axis=0)))
    plan = hoistcheck.compile(model, tmp_path / "model.vmfb").plan
    assert [each.method for *_, each in plan.choices if each.consumer.contracts] == ["packed"]


def test_many_softmaxes_in_a_row_are_not_made_one_kernel(tmp_path):
    net = Net()
    value, bias = net.input("f32", (4, 64)), net.weight("f32", (64,))
    for _ in range(20):
        value = net.op("Add", net.op("Softmax", value), bias)
    net.output(net.op("MatMul", value, net.dq(net.weight("s8", (64, 64)), net.scale())))
    (actual,) = run_iree(net.save(tmp_path), net.feeds, "compact")
    assert mismatch(actual, run_onnxruntime(net.model(), net.feeds)[0]) is None


@pytest.mark.parametrize("size", [6, "?"])
def test_a_diagonal_of_a_channels_last_result(size, tmp_path):
    cases = Layers()
    p = cases.program("main")
    x, w = p.argument((size, size, 4)), make.i8_channels(p, 16, 4, axis=0)
    inputs = uniform(p, 6, 6, 4)
    sizes = ", ".join([p.size(x).name] * 2) if size == "?" else ""
    init = p.op(f"tensor.empty({sizes}) : $T", (16, size, size), "f32")
    fill = f"linalg.fill ins({p.scalar(0.0, 'f32').name} : f32) outs({init.name} : $T) -> $T"
    body = "%m = arith.mulf %a, %b : f32\n%r = arith.addf %out, %m : f32"
    image = p.generic("hwc,fc->fhw", [x, w.value], "f32", body, init=p.op(fill, init.shape, "f32"))
    result = p.empty((16, size), "f32", x)
    diagonal = p.generic("fii->fi", [image], "f32", "%r = arith.negf %a : f32", init=result)
    cases.add(p, diagonal, [([inputs], -np.einsum("iic,fc->fi", inputs.astype(float), w.array))])
    built = cases.compile(tmp_path)
    assert [use.method for use in built.methods("main")] == ["packed"]
    built.check("main")


def test_a_window_that_fits_once_with_room_to_spare(tmp_path):
    """Stock IREE makes invalid IR of these, as it drops the loops of size 1."""
    net = Net(17)
    for image, window, stride in ((4, 4), 3, 2), ((9, 4), 3, 2), ((7, 7), 5, 5), ((2, 2), 1, 2):
        options = {"kernel_shape": [window] * 2, "strides": [stride] * 2}
        x = net.input("f32", (1, 8, *image))
        for groups in (1, 8):
            weight = net.dq(net.weight("s8", (8, 8 // groups, window, window)), net.scale())
            net.output(net.op("Conv", x, weight, group=groups, **options))
        net.output(net.op("MaxPool", x, **options))
        net.output(net.op("AveragePool", x, **options))
    actual = run_iree(net.save(tmp_path), net.feeds, "compact")
    for pair in zip(actual, run_onnxruntime(net.model(), net.feeds), strict=True):
        assert not mismatch(*pair)
