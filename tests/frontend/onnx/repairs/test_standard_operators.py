"""The standard operators that IREE lacks or miscomputes, against onnxruntime and ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest

from tests.frontend.onnx.families import FLOAT8
from tests.frontend.onnx.support import (
    TYPES,
    Net,
    assert_close,
    listed,
    onnx_type,
    repair,
    repair_faithfully,
    run_iree,
    run_onnxruntime,
)


def near_one(net, *shape):
    return net.feed(1 + net.random("f16", shape) / 16)


def floats(net, *values):
    return net.feed(np.array(values, np.float32))


def pool_with_indices(net, dims=None):
    image = net.input("f32", (2, 3, 4, 4), dims)
    return net.results("MaxPool", 2, image, kernel_shape=[2, 2], strides=[2, 2])


def loop(net, count, condition):
    def body(number, going, total):
        total = net.op("Add", total, net.op("Cast", number, to=onnx_type("f32")))
        going = net.op("Identity", going)
        return going, total, net.op("Neg", total)

    graph = net.branch(body, ("s64", ()), ("bool", ()), ("f32", (3,)))
    return net.results("Loop", 2, count, condition, net.input("f32", (3,)), body=graph)


def skipped_loop(net):
    def body(number, going, total):
        return net.op("Identity", going), net.op("Add", total, total)

    graph = net.branch(body, ("s64", ()), ("bool", ()), ("f32", (3,)))
    inputs = net.const(3), net.feed(np.array(False)), net.input("f32", (3,))
    return net.op("Loop", *inputs, body=graph)


def recurrent(net, op_type, *, lengths=None, peepholes=False, dims=None, **attributes):
    ways = 2 if attributes.get("direction") == "bidirectional" else 1
    gates = {"RNN": 1, "GRU": 3, "LSTM": 4}[op_type] * 4

    def weight(*shape):
        return net.const(net.random("f32", (ways, *shape)) / 4)

    inputs = [net.input("f32", (5, 2, 3), dims), weight(gates, 3), weight(gates, 4)]
    inputs += weight(2 * gates), lengths and net.feed(np.array(lengths, np.int32)), weight(2, 4)
    inputs += [None, weight(12)] if peepholes else []
    return net.results(op_type, 3 if op_type == "LSTM" else 2, *inputs, hidden_size=4, **attributes)


def integer_product(net, left, right):
    return net.op("MatMulInteger", net.input("u8", left), net.weight("u8", right), net.zero("u8"))


def scaled_product(net, scales):
    inputs = net.input("u8", (5, 8)), net.weight("u8", (8, 5)), net.scale(scales), net.scale((1,))
    return net.ms("MatMulIntegerToFloat", *inputs)


def resized(net, scales, dims=None, **attributes):
    return net.op("Resize", net.input("f32", (1, 2, 4, 7), dims), None, scales, **attributes)


CASES = {
    "a linear Resize to rounded sizes": lambda net: resized(
        net, net.const([1, 1, 0.6, 1.5], "f32"), mode="linear"
    ),
    "a cubic one": lambda net: resized(net, net.const([1, 1, 1, 0.8], "f32"), mode="cubic"),
    "a nearest one of dynamic width": lambda net: resized(
        net, net.const([1, 1, 1, 0.6], "f32"), (1, 2, 4, "width")
    ),
    "Gemm's alpha with no C": lambda net: net.op(
        "Gemm", net.input("f32", (2, 3)), net.weight("f32", (4, 3)), alpha=0.3, transB=1
    ),
    "a large Softplus": lambda net: net.op("Softplus", floats(net, -200, -1, 0, 3, 200)),
    "a large ReduceLogSumExp": lambda net: net.op(
        "ReduceLogSumExp", floats(net, (200, 201), (-3, 1)), net.const([1]), keepdims=0
    ),
    "reducing an axis of size 1": lambda net: [
        net.op(name, floats(net, (3,), (0.5,)), net.const([1]))
        for name in ("ReduceL2", "ReduceLogSum", "ReduceLogSumExp")
    ],
    "normalizing zeros": lambda net: net.op("LpNormalization", floats(net, (0, 0), (3, 4))),
    "large squares in float16": lambda net: net.op(
        "LRN", net.feed(net.random("f16", (1, 4, 2, 2)) * 300), size=3
    ),
    "long sums in float16": lambda net: [
        net.op(name, near_one(net, 2, 5000), net.const(axis))
        for name, axis in (
            ("CumSum", 1),
            ("ReduceSum", [1]),
            ("ReduceL2", [1]),
            ("ReduceMean", [1]),
        )
    ],
    "wide pools in float16": lambda net: [
        net.op("GlobalAveragePool", near_one(net, 1, 2, 70, 70)),
        net.op("AveragePool", near_one(net, 1, 2, 70, 70), kernel_shape=[70, 70]),
    ],
    "Softmax in float16": lambda net: [
        net.op("Softmax", near_one(net, 2, length)) for length in (7, 5000)
    ],
    "boxes with swapped corners": lambda net: net.op(
        "NonMaxSuppression",
        floats(net, ((1, 1, 0, 0), (0, 0.1, 1, 1.1), (5, 6, 6, 5))),
        floats(net, ((0.9, 0.8, 0.7),)),
        net.const([3]),
        net.const([0.5], "f32"),
    ),
    "negative pads": lambda net: net.op(
        "Pad", net.input("f32", (3, 4)), net.feed(np.array([-1, 2, 1, -3]))
    ),
    "a near certainty in float16": lambda net: net.op(
        "Slice",
        net.op("LogSoftmax", net.feed(np.array([9, 0], np.float16))),
        net.const([0]),
        net.const([1]),
    ),
    "a LogSoftmax spelled out": lambda net: net.op(
        "Sub",
        (x := net.input("f32", (2, 3))),
        net.op("Log", net.op("ReduceSum", net.op("Exp", x), net.const([0]))),
    ),
    "an approximate Gelu": lambda net: net.op("Gelu", net.input("f32", (9,)), approximate="tanh"),
    "quantizing zeros": lambda net: net.results("DynamicQuantizeLinear", 3, floats(net, 0, 0, 0)),
    "a last window in the padding": lambda net: net.op(
        "AveragePool",
        net.input("f32", (1, 3, 2, 2)),
        kernel_shape=[3, 3],
        strides=[3, 3],
        pads=[1, 1, 1, 1],
        ceil_mode=1,
    ),
    "MaxPool's indices": pool_with_indices,
    "MaxUnpool": lambda net: net.op(
        "MaxUnpool", *pool_with_indices(net), kernel_shape=[2, 2], strides=[2, 2]
    ),
    "a scan output": lambda net: loop(net, net.const(4), None),
    "a scan output with a given count": lambda net: loop(net, net.feed(np.array(3)), None),
    "a loop that never starts": skipped_loop,
    "an LSTM with lengths and peepholes": lambda net: recurrent(
        net, "LSTM", lengths=(5, 2), peepholes=True, direction="bidirectional"
    ),
    "a reversed GRU": lambda net: recurrent(net, "GRU", direction="reverse", clip=0.7),
    "a GRU of dynamic length": lambda net: recurrent(
        net, "GRU", dims=("steps", 2, 3), linear_before_reset=1
    ),
    "an RNN's activation": lambda net: recurrent(
        net, "RNN", activations=["HardSigmoid"], activation_alpha=[0.3], activation_beta=[0.4]
    ),
    "a vector by a batch": lambda net: integer_product(net, (8,), (2, 8, 5)),
    "a batch by a vector": lambda net: integer_product(net, (2, 5, 8), (8,)),
    "a left scale for each column": lambda net: scaled_product(net, (5,)),
    "a left scale for each row": lambda net: scaled_product(net, (5, 1)),
    "RMSNormalization": lambda net: net.op(
        "RMSNormalization", net.input("f32", (2, 3, 8)), net.weight("f32", (8,))
    ),
    "a weighted loss": lambda net: net.op(
        "SoftmaxCrossEntropyLoss",
        net.input("f32", (3, 5)),
        net.feed(np.array([4, 0, 2])),
        net.scale((5,)),
    ),
    "Attention": lambda net: net.op(
        "Attention", *(net.input("f32", (1, 2, 4, 8)) for _ in range(3)), is_causal=1
    ),
}


def build(*names):
    net = Net(23)
    for name in names:
        for result in listed(CASES[name](net)):
            net.output(result)
    return net


@pytest.mark.parametrize("name", CASES)
def test_a_repair_is_valid_stable_and_computes_the_same(name, tmp_path):
    assert repair_faithfully(build(name), tmp_path).repairs


@pytest.mark.compiles
def test_iree_then_computes_what_onnxruntime_does(tmp_path):
    net = build(*CASES)
    actual = run_iree(net.save(tmp_path), net.feeds, "compact")
    assert_close(actual, run_onnxruntime(net.model(), net.feeds))


def test_a_near_certainty_keeps_its_tiny_logarithm(tmp_path):
    net = Net()
    net.output(net.op("LogSoftmax", floats(net, 18, 0, 0)))
    ((actual, *_),) = run_onnxruntime(repair_faithfully(net, tmp_path).model, net.feeds)
    assert actual == pytest.approx(-np.log1p(2 * np.exp(-18)), rel=1e-5, abs=0)


@pytest.mark.compiles
def test_every_tie_and_special_value_becomes_the_right_float8(tmp_path):
    net, expected = Net(), []
    for kind in FLOAT8:
        values = np.arange(256, dtype=np.uint8).view(TYPES[kind]).astype(np.float32)
        values = np.sort(values[np.isfinite(values)])
        ties = (values[1:] + values[:-1]) / 2
        beside = [np.nextafter(ties, np.float32(side)) for side in (-np.inf, np.inf)]
        special = np.array([np.nan, np.inf, -np.inf, 1e9, -1e9, values[-1] * 1.01], np.float32)
        reals = np.concatenate([values, ties, *beside, special])
        source, limit = net.feed(reals), float(ml_dtypes.finfo(TYPES[kind]).max)
        for narrow, bounded in (
            (net.q(source, net.const(1, "f32"), net.zero(kind)), reals.clip(-limit, limit)),
            (net.op("Cast", source, to=onnx_type(kind), saturate=0), reals),
        ):
            net.output(net.op("Cast", narrow, to=onnx_type("f32")))
            expected.append(bounded.astype(TYPES[kind]).astype(np.float32))
    for pair in zip(run_iree(net.save(tmp_path), net.feeds, "compact"), expected, strict=True):
        np.testing.assert_array_equal(*pair)


def test_a_quantized_lstm_is_repaired_to_the_lstm_of_its_dequantized_weights(tmp_path):
    """onnxruntime's own also rounds the activations to 8 bits, so it agrees only roughly."""
    quantized, plain = Net(), Net()
    for kind, scales, direction in (("s8", (1,), "forward"), ("u8", (2, 16), "bidirectional")):
        source = quantized.random("f32", (5, 2, 3)) / 2
        stored, parameters, real = [], [], []
        for rows in (3, 4):
            steps = quantized.random(kind, (scales[0], rows, 16)) // 2
            scale = quantized.rng.uniform(0.002, 0.004, scales).astype(np.float32)
            zero = np.full(scales, 60 if kind == "u8" else 0, TYPES[kind])
            stored.append(quantized.const(steps))
            parameters += quantized.const(scale), quantized.const(zero)
            zero, scale = (each.reshape(scales[0], 1, -1) for each in (zero, scale))
            real.append(plain.const(((steps.astype(np.float32) - zero) * scale).transpose(0, 2, 1)))
        attributes = {"hidden_size": 4, "direction": direction}
        inputs = quantized.feed(source), *stored, *[None] * 5, *parameters
        for name in quantized.results(
            "DynamicQuantizeLSTM", 3, *inputs, domain="com.microsoft", **attributes
        ):
            quantized.output(name)
        for name in plain.results("LSTM", 3, plain.feed(source), *real, **attributes):
            plain.output(name)
    actual = run_onnxruntime(repair(quantized, tmp_path).model, quantized.feeds)
    assert_close(actual, run_onnxruntime(plain.model(), plain.feeds))
    for pair in zip(actual, run_onnxruntime(quantized.model(), quantized.feeds), strict=True):
        np.testing.assert_allclose(*pair, atol=2 / 255)
