"""Rotary position embeddings. IREE's own lowering takes a 3-D input's positions for its heads."""

import onnx_ir as ir
from onnx_ir import DataType

from hoistcheck.frontend.onnx import graphs
from hoistcheck.frontend.onnx.editing import Builder
from hoistcheck.frontend.onnx.graphs import attribute, dims, dtype, operand, optional
from hoistcheck.frontend.onnx.operators.base import Operator
from hoistcheck.frontend.onnx.operators.tensors import (
    counting,
    fixed_size,
    merge_heads,
    size_of,
    split_heads,
    unsqueezed,
    widened,
)


def rotated(
    build: Builder, x: ir.Value, cos: ir.Value, sin: ir.Value, *, heads_axis: int, interleaved: bool
) -> ir.Value:
    """Turns pairs of each head's first elements by angles of the shape [batch, length, pairs]."""
    pairs, size = fixed_size(cos, -1), fixed_size(x, 3)
    if not 0 < 2 * pairs <= size:
        raise graphs.MalformedError(f"it rotates {2 * pairs} elements of a head of {size}")
    cos, sin = (unsqueezed(build, build.cast(each, dtype(x)), heads_axis) for each in (cos, sin))
    if interleaved:
        end, axis, step = (build.const([number]) for number in (2 * pairs, 3, 2))
        a, b = (build.op("Slice", x, build.const([start]), end, axis, step) for start in (0, 1))
    else:
        a, b = build.slice(x, 3, 0, pairs), build.slice(x, 3, pairs, 2 * pairs)
    parts = [
        build.op("Sub", build.op("Mul", a, cos), build.op("Mul", b, sin)),
        build.op("Add", build.op("Mul", a, sin), build.op("Mul", b, cos)),
    ]
    if interleaved:
        paired = build.op("Concat", *(unsqueezed(build, part, 4) for part in parts), axis=4)
        parts = [build.reshape(paired, [None, None, None, 2 * pairs])]
    if 2 * pairs < size:
        parts.append(build.slice(x, 3, 2 * pairs, size))
    return build.op("Concat", *parts, axis=3) if len(parts) > 1 else parts[0]


def _embedding(
    node: ir.Node, build: Builder, tables: list[ir.Value], positions: ir.Value | None
) -> list[ir.Value]:
    x, heads = widened(build, operand(node, 0)), attribute(node, "num_heads", 0)
    pairs = attribute(node, "rotary_embedding_dim", 0) // 2 or fixed_size(tables[0], -1)
    is_flat = len(dims(x)) == 3
    if is_flat:
        x = split_heads(build, x, heads or fixed_size(x, 2) // (2 * pairs))
    if positions is not None:
        tables = [build.op("Gather", table, positions) for table in tables]
    cos, sin = (build.slice(table, 2, 0, pairs) for table in tables)
    interleaved = bool(attribute(node, "interleaved"))
    x = rotated(build, x, cos, sin, heads_axis=2 if is_flat else 1, interleaved=interleaved)
    return [build.cast(merge_heads(build, x) if is_flat else x, dtype(operand(node, 0)))]


def _microsoft(node: ir.Node, build: Builder) -> list[ir.Value]:
    x, positions = operand(node, 0), build.cast(operand(node, 1), DataType.INT64)
    if len(dims(positions)) < 2:
        steps = counting(build, size_of(build, x, len(dims(x)) - 2))
        positions = build.op("Add", unsqueezed(build, steps, 0), build.reshape(positions, [1]))
    tables = [operand(node, 2), operand(node, 3)]
    if pairs := attribute(node, "rotary_embedding_dim", 0) // 2:
        tables = [_in_rows_of(build, table, pairs) for table in tables]
    return _embedding(node, build, tables, positions)


def _in_rows_of(build: Builder, table: ir.Value, pairs: int) -> ir.Value:
    """onnxruntime reads a table that is wider than the rotation as if it had no spare columns."""
    if dims(table)[1] in (None, pairs):
        return table
    flat = build.slice(build.reshape(table, [-1]), 0, 0, fixed_size(table, 0) * pairs)
    return build.reshape(flat, [-1, pairs])


def _standard(node: ir.Node, build: Builder) -> list[ir.Value]:
    return _embedding(node, build, [operand(node, 1), operand(node, 2)], optional(node, 3))


OPERATORS = {"RotaryEmbedding": Operator(_microsoft)}
STANDARD = {"RotaryEmbedding": Operator(_standard)}
