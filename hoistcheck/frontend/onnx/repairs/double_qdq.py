"""Drops the middle of Q1 -> DQ1 -> Q2 -> DQ2, which rounds a tensor twice.

If the pairs are equal, the second rounding changes nothing. If they are not, and lossy repairs are
allowed, one pair that covers the intersection of their real ranges stands for both.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from hoistcheck.frontend.onnx import graphs
from hoistcheck.frontend.onnx.editing import Builder


@dataclass(frozen=True)
class _Grid:
    """The real values that a quantized tensor can stand for."""

    dtype: DataType
    real_type: DataType
    scale: float
    zero: int

    @property
    def ends(self) -> tuple[float, float]:
        low, high = self.dtype.min, self.dtype.max
        return (low - self.zero) * self.scale, (high - self.zero) * self.scale


def rewrite(node: ir.Node, build: Builder) -> str | None:
    """Removes `node` and the DequantizeLinear before it, if it is such a Q2."""
    if not graphs.is_op(node, "QuantizeLinear") or node.outputs[0].is_graph_output():
        return None
    middle, readers = _private_producer(node, "DequantizeLinear"), node.outputs[0].uses()
    first = middle and _private_producer(middle, "QuantizeLinear")
    if first is None or middle is None or not readers:
        return None
    if not all(index == 0 and graphs.is_op(user, "DequantizeLinear") for user, index in readers):
        return None
    last = [user for user, _ in readers]
    one, two = _shared_grid(first, [middle]), _shared_grid(node, last)
    if one is None or two is None or (one.dtype, one.real_type) != (two.dtype, two.real_type):
        return None
    if one == two:
        build.replace(first.outputs[0])
        return f"dropped with {middle.name}: both pairs are equal"
    grid = _intersect(one, two) if build.session.options.lossy else None
    if grid is None:
        return None
    scale, zero = build.const(grid.scale, grid.real_type), build.const(grid.zero, grid.dtype)
    for kept in (first, *last):
        build.set_input(kept, 1, scale)
        build.set_input(kept, 2, zero)
    build.replace(first.outputs[0])
    return f"dropped with {middle.name}: lossy, now scale {grid.scale:.6g}, zero point {grid.zero}"


def _private_producer(node: ir.Node, op_type: str) -> ir.Node | None:
    source = graphs.operand(node, 0)
    producer = source.producer()
    return producer if graphs.is_private(source) and graphs.is_op(producer, op_type) else None


def _shared_grid(quantize: ir.Node, dequantizes: list[ir.Node]) -> _Grid | None:
    dtype = quantize.outputs[0].dtype
    if dtype is None or not dtype.is_integer():
        return None
    grids = {_grid(node, dtype) for node in (quantize, *dequantizes)}
    return grids.pop() if len(grids) == 1 else None


def _grid(node: ir.Node, dtype: DataType) -> _Grid | None:
    scale, zero = graphs.operand(node, 1), graphs.optional(node, 2)
    scales = graphs.constant(scale)
    zeros = np.zeros(()) if zero is None else graphs.constant(zero)
    if scales is None or zeros is None or scales.size != 1 or zeros.size != 1:
        return None
    if graphs.attribute(node, "block_size") or not 0 < scales.item() < np.inf:
        return None
    return _Grid(dtype, graphs.dtype(scale), float(scales.item()), int(zeros.item()))


def _intersect(one: _Grid, two: _Grid) -> _Grid | None:
    low, high = max(one.ends[0], two.ends[0]), min(one.ends[1], two.ends[1])
    scale = (high - low) / (one.dtype.max - one.dtype.min)
    if not np.asarray(scale).astype(one.real_type.numpy()) > 0:
        return None
    return _Grid(one.dtype, one.real_type, scale, round(one.dtype.min - low / scale))
