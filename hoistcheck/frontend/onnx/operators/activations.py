"""Gelu and its relatives."""

import math

import onnx_ir as ir

from hoistcheck.frontend.onnx.editing import Builder
from hoistcheck.frontend.onnx.graphs import attribute, dtype, operand, optional
from hoistcheck.frontend.onnx.operators.base import Operator
from hoistcheck.frontend.onnx.operators.tensors import plus, scaled, widened


def _biased(node: ir.Node, build: Builder) -> ir.Value:
    return plus(build, widened(build, operand(node, 0)), optional(node, 1))


def _gated(node: ir.Node, build: Builder, x: ir.Value, gate: ir.Value) -> list[ir.Value]:
    """x * (gate + 1) / 2, for a gate between -1 and 1."""
    result = build.apply("Mul", build.op("Mul", x, build.apply("Add", gate, 1)), 0.5)
    return [build.cast(result, dtype(operand(node, 0)))]


def _gelu(node: ir.Node, build: Builder) -> list[ir.Value]:
    x = _biased(node, build)
    return _gated(node, build, x, build.op("Erf", build.apply("Mul", x, math.sqrt(0.5))))


def _fast_gelu(node: ir.Node, build: Builder) -> list[ir.Value]:
    x = _biased(node, build)
    factor = build.apply("Add", build.apply("Mul", build.op("Mul", x, x), 0.044715), 1)
    angle = build.apply("Mul", build.op("Mul", x, factor), math.sqrt(2 / math.pi))
    return _gated(node, build, x, build.op("Tanh", angle))


def _quick_gelu(node: ir.Node, build: Builder) -> list[ir.Value]:
    x = widened(build, operand(node, 0))
    gate = build.op("Sigmoid", scaled(build, x, attribute(node, "alpha", 1.702)))
    return [build.cast(build.op("Mul", x, gate), dtype(operand(node, 0)))]


OPERATORS = {
    "BiasGelu": Operator(_gelu),
    "FastGelu": Operator(_fast_gelu),
    "Gelu": Operator(_gelu),
    "QuickGelu": Operator(_quick_gelu),
}
