"""Attention and QAttention, which hold their input projection, and MultiHeadAttention."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise

import onnx_ir as ir
from onnx_ir import DataType

from hoistcheck.frontend.onnx import graphs
from hoistcheck.frontend.onnx.editing import Builder
from hoistcheck.frontend.onnx.graphs import attribute, dims, dtype, operand, optional
from hoistcheck.frontend.onnx.operators import scores
from hoistcheck.frontend.onnx.operators.base import Call, Operator, Shape
from hoistcheck.frontend.onnx.operators.tensors import (
    counting,
    fixed_size,
    plus,
    size_of,
    split_heads,
    swap_heads,
    unsqueezed,
    with_last_size,
)


def _attend(
    node: ir.Node,
    build: Builder,
    heads: Sequence[ir.Value],
    past: Sequence[ir.Value],
    mask: ir.Value | None,
    bias: ir.Value | None,
) -> list[ir.Value]:
    """Returns the result, all keys, all values, and the scores before the softmax."""
    query, *cache = heads
    if past:
        cache = [
            build.op("Concat", with_last_size(build, old, fixed_size(new, 3)), new, axis=2)
            for old, new in zip(past, cache, strict=True)
        ]
    key, value = cache
    columns = counting(build, size_of(build, key, 2))
    logits = plus(build, scores.products(node, build, query, key), bias)
    if mask is not None:
        penalty = build.const(attribute(node, "mask_filter_value", -10000), dtype(logits))
        kept = _kept(build, mask, size_of(build, query, 0), columns)
        logits = plus(
            build, logits, build.op("Where", kept, build.const(0, dtype(logits)), penalty)
        )
    if attribute(node, "unidirectional"):
        length = size_of(build, query, 2)
        rows = plus(build, counting(build, length), size_of(build, past[0], 2) if past else None)
        earlier = build.op("LessOrEqual", columns, unsqueezed(build, rows, 1))
        # onnxruntime lets a single query see every key.
        visible = build.op("Or", earlier, build.apply("Equal", length, 1))
        logits = scores.only_where(build, visible, logits)
    weights = build.op("Softmax", logits, axis=3)
    result = scores.mixed(build, weights, value, fixed_size(query, 1), dtype(query))
    return [result, key, value, build.cast(logits, dtype(query))]


def _kept(build: Builder, mask: ir.Value, batch: ir.Value, columns: ir.Value) -> ir.Value:
    """Returns which keys a mask keeps. A vector holds where they end, and then where they start."""
    rank = len(dims(mask))
    if rank > 3:
        raise graphs.UnsupportedError("its mask has four dimensions. Export it without that.")
    if rank > 1:
        return unsqueezed(build, build.apply("Greater", mask, 0), *range(1, 5 - rank))
    bounds, count = build.cast(mask, DataType.INT64), size_of(build, mask, 0)
    entries = counting(build, batch)
    has_starts = build.cast(build.op("Equal", count, build.op("Add", batch, batch)), DataType.INT64)
    ends = build.op("Gather", bounds, entries)
    starts = build.op("Gather", bounds, plus(build, entries, build.op("Mul", batch, has_starts)))
    starts = build.op("Mul", starts, has_starts)
    return build.op(
        "And",
        build.op("GreaterOrEqual", columns, unsqueezed(build, starts, 1, 2, 3)),
        build.op("Less", columns, unsqueezed(build, ends, 1, 2, 3)),
    )


def _pieces(build: Builder, value: ir.Value, axis: int, widths: Sequence[int]) -> list[ir.Value]:
    return [build.slice(value, axis, *ends) for ends in pairwise(accumulate(widths, initial=0))]


def _entries(build: Builder, value: ir.Value, axis: int, count: int) -> list[ir.Value]:
    pieces = _pieces(build, value, axis, [1] * count)
    return [build.op("Squeeze", piece, build.const([axis])) for piece in pieces]


def _total(past: object, new: object) -> int | None:
    return past + new if isinstance(past, int) and isinstance(new, int) else None


def _projecting_shapes(call: Call, *, past: int) -> list[Shape]:
    batch, length, _ = call.shape(0)
    heads, width = call.get("num_heads"), call.get("qkv_hidden_sizes", [call.shape(1)[1] // 3])[-1]
    total = _total(call.shape(past)[3], length) if call.has(past) else length
    return [[batch, length, width], [2, batch, heads, total, width // heads]]


def _projected(
    node: ir.Node,
    build: Builder,
    projection: ir.Value,
    past: ir.Value | None,
    mask: ir.Value | None,
    bias: ir.Value | None,
) -> list[ir.Value]:
    for name in ("do_rotary", "past_present_share_buffer"):
        if attribute(node, name):
            raise graphs.UnsupportedError(f"it sets {name}. Export it without that.")
    widths = attribute(node, "qkv_hidden_sizes") or [fixed_size(projection, 2) // 3] * 3
    heads = [
        swap_heads(build, split_heads(build, piece, attribute(node, "num_heads", 0)))
        for piece in _pieces(build, plus(build, projection, optional(node, 2)), 2, widths)
    ]
    old = [] if past is None else _entries(build, with_last_size(build, past, _size(heads)), 0, 2)
    result, key, value, _ = _attend(node, build, heads, old, mask, bias)
    if widths[1] != widths[2]:
        return [result]
    return [result, build.op("Concat", *(unsqueezed(build, v, 0) for v in (key, value)), axis=0)]


def _size(heads: Sequence[ir.Value]) -> int:
    return fixed_size(heads[0], 3)


def _attention(node: ir.Node, build: Builder) -> list[ir.Value]:
    weight = operand(node, 1)
    x = with_last_size(build, operand(node, 0), fixed_size(weight, 0))
    projection = build.op("MatMul", x, weight)
    return _projected(
        node, build, projection, optional(node, 4), optional(node, 3), optional(node, 5)
    )


def _quantized_attention(node: ir.Node, build: Builder) -> list[ir.Value]:
    factors = [operand(node, 0), operand(node, 1)]
    zeros = [optional(node, 6 + n) or build.const(0, dtype(v)) for n, v in enumerate(factors)]
    scale = build.op("Mul", operand(node, 3), operand(node, 4))
    steps = build.cast(build.op("MatMulInteger", *factors, *zeros), dtype(scale))
    projection = build.op("Mul", steps, scale)
    return _projected(node, build, projection, optional(node, 8), optional(node, 5), None)


def _multi_head_shapes(call: Call) -> list[Shape]:
    (batch, length, *_), heads = call.shape(0), call.get("num_heads")
    key, value = call.shape(1 if call.has(1) else 0), call.shape(2) if call.has(2) else None
    sizes = [shape[-1] // heads if len(shape) == 3 else shape[-1] for shape in (key, value or key)]
    total = key[2] if len(key) == 4 else key[1]
    if call.has(6):
        total = _total(call.shape(6)[2], total)
    cache = [[batch, heads, total, size] for size in sizes]
    return [[batch, length, heads * sizes[1]], *cache, [batch, heads, length, total]]


def _multi_head(node: ir.Node, build: Builder) -> list[ir.Value]:
    if optional(node, 8) or optional(node, 9):
        raise graphs.UnsupportedError(
            "it has past_sequence_length or cache_indirection. Export it without that."
        )
    count, given = attribute(node, "num_heads", 0), list(filter(None, node.inputs[:3]))
    if len(given) < 3:
        given[-1:] = _entries(build, given[-1], 3, 4 - len(given))
    # Keys and values that come with their heads in front are final, and get no bias.
    is_final = optional(node, 2) is not None and len(dims(given[2])) == 4
    heads, start = [], 0
    for index, value in enumerate(given):
        if index == 0 or not is_final:
            value = split_heads(build, value, count) if len(dims(value)) == 3 else value
            if (bias := optional(node, 3)) is not None:
                end = start + count * fixed_size(value, 3)
                value = plus(
                    build, value, build.reshape(build.slice(bias, 0, start, end), [count, -1])
                )
                start = end
            value = swap_heads(build, value)
        heads.append(value)
    past = list(filter(None, node.inputs[6:8]))
    return _attend(node, build, heads, past, optional(node, 4), optional(node, 5))


OPERATORS = {
    "Attention": Operator(_attention, partial(_projecting_shapes, past=4)),
    "MultiHeadAttention": Operator(_multi_head, _multi_head_shapes),
    "QAttention": Operator(
        _quantized_attention, partial(_projecting_shapes, past=8), lambda call: [call.dtype(3)]
    ),
}
