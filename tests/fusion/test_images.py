"""What lies between the convolutions of a network, against onnxruntime and inside its buffers."""

import platform

import numpy as np
import pytest

import hoistcheck
from tests.codegen.bounds import check_bounds, in_child
from tests.codegen.layers import Layers, stored, uniform
from tests.frontend.onnx.support import Net, run_onnxruntime
from tests.programs import HOST

pytestmark = pytest.mark.compiles


def network():
    """No number of channels is a multiple of a vector."""
    net = Net(18)

    def layer(kind, x, *shape, **attributes):
        scale = net.scale(around=0.015 / np.prod(shape[1:]) ** 0.5)
        return net.op(kind, x, net.dq(net.weight("s8", shape), scale), **attributes)

    x = net.input("f32", (1, 3, 4, 5), ["n", 3, "h", "w"])
    first = net.op("Relu", layer("Conv", x, 21, 3, 3, 3, pads=[1] * 4))
    part = net.op("Slice", first, *(net.const([each]) for each in (3, 14, 1)))
    depthwise = layer("Conv", first, 21, 1, 5, 5, pads=[2] * 4, group=21)
    joined = net.op("Concat", part, depthwise, first, axis=1)
    larger = net.op("Resize", joined, None, net.const([1, 1, 2, 2], "f32"), mode="linear")
    spread = layer("ConvTranspose", first, 21, 53, 4, 4, strides=[2, 2], pads=[1] * 4)
    net.output(layer("Conv", net.op("Add", larger, spread), 1, 53, 3, 3, pads=[1] * 4))
    net.output(net.op("ReduceMax", first))
    return net


def outputs_of(module, inputs):
    return list(map(hoistcheck.load(module).run, inputs))


@pytest.mark.parametrize("cpu", ["host", "x86-64-v3"])
def test_gathers_concatenations_and_windows_at_each_width(cpu, tmp_path, monkeypatch):
    if cpu != "host" and platform.machine().lower() not in ("x86_64", "amd64"):
        pytest.skip("runs AVX2")
    check_bounds(monkeypatch)
    net, module = network(), tmp_path / "model.vmfb"
    flags = [*HOST[:2], f"--iree-llvmcpu-target-cpu={cpu}"]
    built = hoistcheck.compile(net.save(tmp_path), module, flags=flags, verify=False)
    assert not built.plan.left_to_iree
    in_kernels = " ".join(layer for kernel in built.plan.kernels for layer in kernel.layers)
    assert all(name in in_kernels for name in ("Concat", "Resize", "ReduceMax"))
    inputs = [[net.random("f32", (1 + w % 2, 3, 1 + w % 4, w))] for w in (*range(1, 19), 301)]
    for given, found in zip(inputs, in_child(outputs_of, module, inputs), strict=True):
        expected = run_onnxruntime(net.model(), dict(zip(net.feeds, given, strict=True)))
        for actual, wanted in zip(found, expected, strict=True):
            np.testing.assert_allclose(actual, wanted, rtol=0, atol=1e-5 * np.abs(wanted).max())


def test_a_gather_at_positions_that_a_matmul_gives(tmp_path):
    layers = Layers()
    p = layers.program("main")
    x, table, q = p.argument((3, 8), "i8"), p.argument((512,)), uniform(p, 8, 20, dtype=np.int8)
    sums = p.matmul(p.cast(x, "extsi", "i32"), p.cast(stored(p, q), "extsi", "i32"))
    body = f"""%mask = arith.constant 511 : i32
    %low = arith.andi %a, %mask : i32
    %at = arith.index_cast %low : i32 to index
    %r = tensor.extract {table.name}[%at] : {table.type}"""
    given = [uniform(p, 3, 8, dtype=np.int8), uniform(p, 512)]
    expected = given[1][given[0].astype(int) @ q & 511]
    layers.add(p, p.generic("ij->ij", [sums], "f32", body), [(given, expected)])
    built = layers.compile(tmp_path, widen="packed")
    assert "matmul" in [kernel.kind for kernel in built.build.plan.kernels]
    built.check_all()


def test_a_weight_that_is_normalized_in_the_model_is_packed(tmp_path):
    net = Net(18)
    direction, gain = net.weight("f32", (20, 6, 5)), net.weight("f32", (1, 1, 5))
    norm = net.op("ReduceL2", direction, net.const([0, 1]))
    weight = net.op("Mul", net.op("Div", direction, norm), gain)
    net.output(net.op("Conv", net.input("f32", (1, 6, 40)), weight))
    built = hoistcheck.compile(net.save(tmp_path), tmp_path / "model.vmfb")
    assert [bool(kernel.layout) for kernel in built.plan.kernels if kernel.schedule] == [True]
    (found,) = hoistcheck.load(tmp_path / "model.vmfb").run(list(net.feeds.values()))
    (expected,) = run_onnxruntime(net.model(), net.feeds)
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5 * np.abs(expected).max())
