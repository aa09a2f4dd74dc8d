"""Convolutions and fully connected layers in each form that a model can be stored in."""

import numpy as np
import pytest

import hoistcheck
from tests.frontend.tflite.models import (
    FORMS,
    RELU,
    RELU6,
    VALID,
    Model,
    assert_close,
    random_inputs,
    under_iree,
    under_litert,
)

pytestmark = pytest.mark.compiles


def network(g):
    x = g.conv(g.input(1, 8, 7, 3), (8, 3, 2, 3), (2, 1), fusedActivationFunction=RELU6)
    return g.dense(g.depthwise(x, (3, 3, 8), (2, 2), fusedActivationFunction=RELU), (12, 64))


def residual(g):
    x = g.input(2, 3, 3, 8)
    sum_ = g.activation(scale=0.07, zero=11)
    return g.op("ADD", [g.conv(x, (8, 1, 1, 8)), x], sum_, "Add", fusedActivationFunction=RELU6)


def widening_residual(g):
    x = g.input(1, 3, 3, 6)
    shortcut = g.op("PAD", [x, g.constant([[0, 0], [0, 0], [0, 0], [0, 4]])])
    return g.op("ADD", [shortcut, g.conv(x, (10, 1, 1, 6))], None, "Add")


def padded(g):
    x = g.op("PAD", [g.input(1, 5, 5, 4), g.constant([[0, 0], [1, 1], [2, 0], [0, 0]])])
    y = g.conv(x, (5, 2, 2, 4), padding=VALID, dilationHFactor=2, dilationWFactor=3)
    # Without shapes in the file, LiteRT would take its fixed-point kernel, not the delegate.
    g.table.tensors[x].shape, g.table.tensors[y].shape = [1, 7, 7, 4], [1, 5, 4, 5]
    return y


def float_ports(g):
    x = g.op("QUANTIZE", [g.input(3, 16, dtype="float32")])
    return g.op("DEQUANTIZE", [g.dense(x, (9, 16))], g.tensor("float32"))


def uint8_ports(g):
    x = g.tensor("uint8", (3, 16), scale=0.03, zero=119)
    g.table.inputs.append(x)
    result = g.tensor("uint8", scale=0.05, zero=100)
    return g.op("QUANTIZE", [g.dense(g.op("QUANTIZE", [x]), (9, 16))], result)


def labelled_uint8(g):
    """TensorFlow 1's dynamic-range form. Whole numbers up to 127 pass LiteRT's rounding."""
    values = g.random.integers(-127, 128, (9, 16), np.int8)
    weight = g.tensor("uint8", values.shape, scale=0.01, data=values)
    x = g.op(
        "PADV2", [g.op("ROUND", [g.input(1, 15)]), g.constant([[0, 0], [1, 0]]), g.floats(127)]
    )
    g.table.tensors[x].shape = [1, 16]
    return g.op("FULLY_CONNECTED", [x, weight, -1], None, "FullyConnected")


CASES = {
    **{form: (form, network) for form in (*FORMS, "int16")},
    "residual": ("int8", residual),
    "residual with padded channels": ("float16", widening_residual),
    "padded and dilated": ("int8", padded),
    "multiplier": (
        "int8",
        lambda g: g.depthwise(g.input(1, 4, 4, 3), (2, 2, 6), depthMultiplier=2),
    ),
    "one channel": (
        "uint8",
        lambda g: g.depthwise(g.input(1, 6, 5, 1), (4, 3, 8), depthMultiplier=8),
    ),
    "groups": ("float", lambda g: g.conv(g.input(1, 4, 4, 4), (6, 1, 1, 2))),
    "rows kept": (
        "int8",
        lambda g: g.dense(g.input(2, 3, 16), (9, 16), bias=False, keepNumDims=True),
    ),
    "int8 labelled uint8": ("float", labelled_uint8),
    "float ports": ("int8", float_ports),
    "uint8 ports": ("int8", uint8_ports),
}
STEPS = {"int16": 4, "uint8 ports": 1}
"""Where LiteRT rounds in fixed point and we round in f32. Three layers add up their steps."""


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    """Ours and LiteRT's for each case. Cases of one function start from the same seed."""
    folder, model = tmp_path_factory.mktemp("layers"), Model()
    graph = model.graph()
    for form, build in CASES.values():
        graph.form, graph.random = form, np.random.default_rng(1)
        graph.output(build(graph))
    path = model.save(folder / "layers.tflite")
    inputs = random_inputs(path)
    inputs[FORMS.index("dynamic_range")] = inputs[FORMS.index("weight_only")]
    module = hoistcheck.compile(path, folder / "layers.vmfb").output
    pairs = zip(under_iree(module, inputs)[0], under_litert(path, inputs)[0], strict=True)
    return dict(zip(CASES, pairs, strict=True))


@pytest.mark.parametrize("case", [case for case in CASES if case != "dynamic_range"])
def test_a_layer_gives_what_litert_gives(outputs, case):
    assert_close(*outputs[case], steps=STEPS.get(case, 0))


def test_a_dynamic_range_model_runs_without_rounding_its_activations(outputs):
    ours, rounded = outputs["dynamic_range"]
    assert_close(ours, outputs["weight_only"][1])
    assert_close(ours, rounded, share=0.02)
