"""The steps that all attention operators share, on [batch, heads, length, size] tensors."""

import math

import numpy as np
import onnx_ir as ir

from hoistcheck.frontend.onnx.editing import Builder
from hoistcheck.frontend.onnx.graphs import attribute, dtype
from hoistcheck.frontend.onnx.operators.tensors import (
    fixed_size,
    scaled,
    swap_heads,
    widened,
)


def scale_of(node: ir.Node, head_size: int) -> float:
    """Returns the factor on the products of queries and keys."""
    return float(attribute(node, "scale") or 1 / math.sqrt(head_size))


def products(node: ir.Node, build: Builder, query: ir.Value, key: ir.Value) -> ir.Value:
    """Returns the scaled product of each query with each key."""
    key = build.transpose(_for_each_head(build, key, fixed_size(query, 1)), [0, 1, 3, 2])
    scores = build.op("MatMul", widened(build, query), key)
    return scaled(build, scores, scale_of(node, fixed_size(query, 3)))


def only_where(build: Builder, visible: ir.Value, scores: ir.Value) -> ir.Value:
    """Gives the other keys no weight."""
    lowest = build.const(np.finfo(np.float32).min, dtype(scores))
    return build.op("Where", visible, scores, lowest)


def mixed(
    build: Builder, weights: ir.Value, value: ir.Value, heads: int, result_type: ir.DataType
) -> ir.Value:
    """Returns the weighted sums of the values, as [batch, length, heads * size]."""
    result = build.op("MatMul", weights, _for_each_head(build, value, heads))
    merged = build.reshape(swap_heads(build, result), [None, None, heads * fixed_size(value, 3)])
    return build.cast(merged, result_type)


def _for_each_head(build: Builder, value: ir.Value, heads: int) -> ir.Value:
    """Repeats each key or value head for the query heads of its group."""
    group = heads // fixed_size(value, 1)
    if group > 1:
        value = build.op("Gather", value, build.const(np.arange(heads) // group), axis=1)
    return widened(build, value)
