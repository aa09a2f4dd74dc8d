"""When the repairs of single operators fire, and when IREE's own kernels must stay in use."""

import numpy as np
import pytest

from hoistcheck.support.errors import InputError
from tests.frontend.onnx.families import activation, kernel, parameters
from tests.frontend.onnx.support import (
    Net,
    assert_close,
    onnx_type,
    repair,
    repair_faithfully,
    run_iree,
    run_onnxruntime,
)

Q, DQ = "QuantizeLinear", "DequantizeLinear"
IMAGE = (2, 4, 8, 8)


def conv(net, scales=(), bias=True, image=IMAGE, **attributes):
    weight = kernel(
        net, "s8", (6, 4 // attributes.get("group", 1), *[3] * (len(image) - 2)), scales
    )
    inputs = *activation(net, "u8", image), *weight[:2], net.const(np.zeros(scales), "s8")
    bias = net.weight("s32", (6,)) if bias else None
    return net.op("QLinearConv", *inputs, *parameters(net, "u8", around=1), bias, **attributes)


def matmul(net, shape, scales=()):
    inputs = *activation(net, "u8", shape), *kernel(net, "s8", (8, 20), scales)
    return net.op("QLinearMatMul", *inputs, *parameters(net, "u8", around=1))


def pool(net, last):
    inputs = *activation(net, "u8", IMAGE), *parameters(net, "u8")
    return net.ms("QLinearGlobalAveragePool", *inputs, channels_last=last)


def nbits(net):
    inputs = net.input("f32", (1, 2, 32)), net.weight("u8", (8, 2, 8)), net.scale((8, 2))
    return net.ms("MatMulNBits", *inputs, K=32, N=8, bits=4, block_size=16)


def cast(net, start, target):
    return net.op("Cast", net.input(start, (8,)), to=onnx_type(target))


NATIVE = {
    "conv": conv,
    "padded conv": lambda net: conv(net, pads=[1, 2, 1, 2], group=2),
    "per-channel conv without a bias": lambda net: conv(net, (6,), bias=False),
    "matmul": lambda net: matmul(net, (9, 8)),
    "per-column matmul": lambda net: matmul(net, (9, 8), (20,)),
    "signed product": lambda net: net.op("MatMulInteger", *[net.input("s8", (4, 4))] * 2),
    "product": lambda net: net.op("MatMulInteger", *[net.input("u8", (4, 4))] * 2, net.zero("u8")),
    "integer conv": lambda net: net.op("ConvInteger", *[net.input("u8", IMAGE)] * 2),
    "add": lambda net: net.ms(
        "QLinearAdd", *activation(net, "u8", (8,)), *kernel(net, "u8", (8,)), *parameters(net, "u8")
    ),
    "channels-first pool": lambda net: pool(net, 0),
    "nbits": nbits,
    "per-axis weight": lambda net: net.dq(*kernel(net, "s8", (40, 40), (40,))),
    "int16 weight": lambda net: net.dq(*kernel(net, "s16", (40, 40))),
    "float8 weight": lambda net: net.dq(net.weight("e4m3", (40, 40)), net.scale()),
    "activation": lambda net: net.q(net.input("f32", (4, 4)), *parameters(net, "u8", (4,))),
    "half cast": lambda net: cast(net, "f16", "f32"),
    "signed cast": lambda net: cast(net, "f32", "s8"),
    "signed pool": lambda net: net.op("MaxPool", net.input("s8", IMAGE), kernel_shape=[2, 2]),
    "gather": lambda net: net.op("Gather", net.weight("u8", (9, 9)), net.feed(np.array([1]))),
}

REPAIRED = {
    "per-channel conv": (lambda net: conv(net, (6,)), [DQ, DQ, "Mul", "Cast", "Mul", "Conv", Q]),
    "uneven pads": (lambda net: conv(net, pads=[0, 0, 1, 1]), ["Pad", "QLinearConv"]),
    "1-D conv": (
        lambda net: conv(net, image=(2, 4, 30)),
        ["Unsqueeze", "Unsqueeze", "QLinearConv", "Squeeze"],
    ),
    "batched matmul": (
        lambda net: matmul(net, (2, 9, 8)),
        ["MatMulInteger", "Mul", "Cast", "Mul", Q],
    ),
    "concat": (
        lambda net: net.ms(
            "QLinearConcat",
            *parameters(net, "u8"),
            *activation(net, "u8", (8, 8)),
            *kernel(net, "u8", (8, 8)),
            axis=-1,
        ),
        [DQ, DQ, "Concat", Q],
    ),
    "gemm": (
        lambda net: net.ms("QGemm", *activation(net, "u8", (4, 8)), *kernel(net, "s8", (8, 5))),
        [DQ, DQ, "Gemm"],
    ),
    "channels-last pool": (
        lambda net: pool(net, 1),
        ["Transpose", DQ, "GlobalAveragePool", Q, "Transpose"],
    ),
    "onnxruntime's DQ": (lambda net: net.ms(DQ, *activation(net, "u8", (8,))), [DQ]),
    "uint16 weight": (
        lambda net: net.dq(*kernel(net, "u16", (8, 8))),
        ["Cast", "Cast", "Sub", "Mul"],
    ),
    "unevenly padded pool": (
        lambda net: net.op(
            "MaxPool", net.input("s8", IMAGE), kernel_shape=[2, 2], pads=[0, 0, 1, 1]
        ),
        ["Cast", "MaxPool", "Cast"],
    ),
    "unsigned pool": (
        lambda net: net.op("MaxPool", net.input("u8", IMAGE), kernel_shape=[2, 2]),
        ["Cast", "MaxPool", "Cast", "Cast"],
    ),
}


@pytest.mark.parametrize("name", NATIVE)
def test_what_iree_computes_correctly_is_left_alone(name, tmp_path):
    net = Net()
    net.output(NATIVE[name](net))
    result = repair(net, tmp_path, lossy=True)
    assert (result.repairs, result.ops) == (set(), [node.op_type for node in net.nodes])


@pytest.mark.compiles
def test_iree_does_compute_those_correctly(tmp_path):
    net = Net()
    for build in NATIVE.values():
        net.output(build(net))
    assert_close(run_iree(net.save(tmp_path), net.feeds), run_onnxruntime(net.model(), net.feeds))


@pytest.mark.parametrize("name", REPAIRED)
def test_the_rest_becomes_standard_operators(name, tmp_path):
    net, (build, ops) = Net(), REPAIRED[name]
    net.output(build(net))
    result = repair_faithfully(net, tmp_path)
    assert result.ops == ops
    assert {node.domain for node in result.model.graph.node} == {""}


@pytest.mark.compiles
def test_forms_that_onnxruntime_lacks_follow_the_specification(tmp_path):
    net, expected = Net(), []

    def known(kind, shape, make=None):
        array = net.random(kind, shape)
        return (make or net.const)(array), array.astype(np.int32)

    (a, left), (b, right) = known("u8", (6, 6), net.feed), known("s8", (6, 5))
    zero, rows = known("u8", (6,))
    net.output(net.op("MatMulInteger", a, b, zero))
    expected.append((left - rows[:, None]) @ right)

    (x, image), (w, weight) = known("u8", (1, 4, 5, 5), net.feed), known("u8", (6, 2, 1, 1))
    zero, channels = known("u8", (6,))
    net.output(net.op("ConvInteger", x, w, None, zero, group=2))
    weight = (weight[:, :, 0, 0] - channels[:, None]).reshape(2, 3, 2)
    expected.append(
        np.einsum("gmc,gchw->gmhw", weight, image.reshape(2, 2, 5, 5)).reshape(1, 6, 5, 5)
    )

    steps = net.feed(np.array([[10, 20, 60], [1, 1, 4]], np.uint8))
    unit = net.const(1, "f32"), net.const(0, "u8")
    net.output(net.ms("QLinearReduceMean", steps, *unit, *unit, axes=[1], keepdims=0))
    expected.append(np.array([30, 2], np.uint8))

    groups = net.rng.permutation(32) // 16
    inputs = net.feed(np.eye(32, dtype=np.float32)), net.const(np.zeros((1, 2, 8)), "u8")
    inputs += net.const([1, 1], "f32"), net.const([0x53], "u8"), net.const(groups, "s32")
    net.output(net.ms("MatMulNBits", *inputs, K=32, N=1, bits=4, block_size=16))
    expected.append(np.array([[-3], [-5]], np.float32)[groups])

    assert_close(run_iree(net.save(tmp_path), net.feeds), expected)


def test_scales_that_do_not_fit_name_the_node(tmp_path):
    net = Net()
    net.output(net.dq(net.weight("s8", (64, 4)), net.scale((3, 4)), axis=0, block_size=16))
    net.nodes[0].name = "layer.0"
    with pytest.raises(InputError, match=r"'layer.0' .* \[3, 4\] scales do not fit blocks of 16"):
        repair(net, tmp_path)
