"""GroupQueryAttention: causal attention over a cache, where several query heads share their keys.

Each batch entry has a length of its own, `seqlens_k` + 1. A call whose new tokens are all there is
takes them to be padded on the right. Any other call appends them where the entry's cache ends.
"""

from dataclasses import dataclass
from enum import IntEnum

import onnx_ir as ir
from onnx_ir import DataType

from hoistcheck.frontend.onnx import graphs
from hoistcheck.frontend.onnx.editing import Builder
from hoistcheck.frontend.onnx.graphs import attribute, dtype, operand, optional
from hoistcheck.frontend.onnx.operators import scores
from hoistcheck.frontend.onnx.operators.base import Call, Operator, Shape
from hoistcheck.frontend.onnx.operators.normalizations import normalized
from hoistcheck.frontend.onnx.operators.rotary import rotated
from hoistcheck.frontend.onnx.operators.tensors import (
    counting,
    fixed_size,
    plus,
    reduced,
    size_of,
    split_heads,
    swap_heads,
    unsqueezed,
    widened,
    with_last_size,
)


class Input(IntEnum):
    QUERY = 0
    KEY = 1
    VALUE = 2
    PAST_KEY = 3
    PAST_VALUE = 4
    LAST_POSITIONS = 5
    TOTAL_LENGTH = 6
    COS = 7
    SIN = 8
    POSITIONS = 9
    BIAS = 10
    SINK = 11
    KEY_SCALE = 12
    VALUE_SCALE = 13
    QUERY_GAIN = 14
    KEY_GAIN = 15
    QUERY_LENGTHS = 16


@dataclass(frozen=True)
class Heads:
    """How many heads a node has, and how wide each is."""

    queries: int
    keys: int
    size: int

    @classmethod
    def of(cls, node: ir.Node) -> "Heads":
        queries, keys = attribute(node, "num_heads", 0), attribute(node, "kv_num_heads", 0)
        count = queries if optional(node, Input.KEY) else queries + 2 * keys
        width = fixed_size(operand(node, Input.QUERY), 2)
        if min(queries, keys) < 1 or queries % keys or width % count:
            raise graphs.MalformedError(
                f"{queries} heads with {keys} for keys do not fit a width of {width}"
            )
        return cls(queries, keys, width // count)


def total_length(node: ir.Node, build: Builder) -> ir.Value:
    """Returns the length of the longest entry after the call, as an int64 scalar."""
    return build.reshape(build.cast(operand(node, Input.TOTAL_LENGTH), DataType.INT64), [])


def extents(node: ir.Node, build: Builder, length: ir.Value) -> tuple[ir.Value, ir.Value, ir.Value]:
    """Returns where each entry ends and its new tokens start, as columns, and if it is a prompt."""
    last = build.cast(operand(node, Input.LAST_POSITIONS), DataType.INT64)
    ends = build.apply("Add", build.reshape(last, [-1, 1]), 1)
    is_prompt = build.op("Equal", length, total_length(node, build))
    starts = build.op("Where", is_prompt, build.const(0), build.op("Sub", ends, length))
    return ends, starts, is_prompt


def positions(
    node: ir.Node, build: Builder, starts: ir.Value, length: ir.Value, is_prompt: ir.Value
) -> ir.Value:
    """Returns each new token's row in the rotary tables."""
    steps, given = counting(build, length), optional(node, Input.POSITIONS)
    if given is None:
        return build.op("Add", starts, steps)
    # Of a prompt's positions, onnxruntime reads only the very first.
    first = build.slice(build.slice(given, 0, 0, 1), 1, 0, 1)
    return build.op("Where", is_prompt, build.op("Add", first, steps), given)


def sinks(node: ir.Node, build: Builder) -> ir.Value | None:
    """Returns the score of each head's extra key, which takes weight but has no value."""
    if (given := optional(node, Input.SINK)) is not None:
        return build.cast(given, DataType.FLOAT)
    if attribute(node, "smooth_softmax", 0) > 0:
        return build.const([0] * Heads.of(node).queries, DataType.FLOAT)
    return None


def _shapes(call: Call) -> list[Shape]:
    (batch, length, width), heads = call.shape(0), call.get("num_heads")
    keys = call.get("kv_num_heads")
    size = width // (heads if call.has(Input.KEY) else heads + 2 * keys)
    cache = [batch, keys, None, size]
    return [[batch, length, heads * size], cache, cache, [batch, heads, length, None]]


def _spell_out(node: ir.Node, build: Builder) -> list[ir.Value]:
    if optional(node, Input.KEY_SCALE) or optional(node, Input.VALUE_SCALE):
        raise graphs.UnsupportedError("its cache is quantized. Export it without that.")
    real, total = dtype(operand(node, Input.QUERY)), total_length(node, build)
    query, key, value = _new_tokens(node, build)
    length, appended = size_of(build, query, 1), size_of(build, key, 1)
    ends, starts, is_prompt = extents(node, build, length)
    # A layer that shares another's cache brings no keys.
    written = build.op("Where", build.apply("Equal", appended, 0), ends, starts)
    if (counts := optional(node, Input.QUERY_LENGTHS)) is not None:
        appended = build.reshape(build.cast(counts, DataType.INT64), [-1, 1])
        written = starts = build.op("Sub", ends, appended)
    rows_of_keys = size_of(build, key, 1)
    rows = build.op("Add", starts, counting(build, length))
    if attribute(node, "do_rotary"):
        turns = positions(node, build, starts, length, is_prompt)
        cos, sin = (_angles(build, operand(node, index), turns) for index in (Input.COS, Input.SIN))
        interleaved = bool(attribute(node, "rotary_interleaved"))
        query = rotated(build, query, cos, sin, heads_axis=2, interleaved=interleaved)
        ends_at = build.const([0]), unsqueezed(build, rows_of_keys, 0), build.const([1])
        angles = [build.op("Slice", each, *ends_at) for each in (cos, sin)]
        for each, whole in zip(angles, (cos, sin), strict=True):
            each.shape = ir.Shape([None, None, graphs.dims(whole)[2]])
        key = rotated(build, key, *angles, heads_axis=2, interleaved=interleaved)
    key, value = (
        _appended(build, optional(node, index), build.cast(new, real), written, appended, total)
        for index, new in ((Input.PAST_KEY, key), (Input.PAST_VALUE, value))
    )
    columns = counting(build, total)
    used = [build.op("Gather", each, columns, axis=2) for each in (key, value)]
    logits = scores.products(node, build, swap_heads(build, query), used[0])
    if cap := attribute(node, "softcap"):
        logits = build.apply("Mul", build.op("Tanh", build.apply("Div", logits, cap)), cap)
    if (bias := optional(node, Input.BIAS)) is not None:
        logits = plus(build, logits, build.op("Gather", bias, columns, axis=3))
    visible = _visible(node, build, rows, columns, ends)
    shown = weights = _softmax(build, scores.only_where(build, visible, logits), sinks(node, build))
    if attribute(node, "qk_output") == 1:
        shown = build.op("Where", visible, logits, build.const(0, dtype(logits)))
    result = scores.mixed(build, weights, used[1], fixed_size(query, 2), real)
    return [result, key, value, build.cast(shown, real)]


def _new_tokens(node: ir.Node, build: Builder) -> list[ir.Value]:
    """Returns the queries, keys and values, as [batch, length, heads, size]."""
    heads, given = Heads.of(node), list(filter(None, node.inputs[: Input.VALUE + 1]))
    counts = [heads.queries, heads.keys, heads.keys]
    if len(given) == 1:
        ends = [heads.size * sum(counts[:index]) for index in range(4)]
        given = [build.slice(given[0], 2, ends[index], ends[index + 1]) for index in range(3)]
    tokens = [
        split_heads(build, widened(build, with_last_size(build, value, count * heads.size)), count)
        for value, count in zip(given, counts, strict=True)
    ]
    for index, name in enumerate(("q_norm_epsilon", "k_norm_epsilon")):
        if (gain := optional(node, Input.QUERY_GAIN + index)) is not None:
            epsilon = attribute(node, name, attribute(node, "qk_norm_epsilon", 1e-6))
            tokens[index], _ = normalized(build, tokens[index], gain, epsilon)
    return tokens


def _angles(build: Builder, table: ir.Value, turns: ir.Value) -> ir.Value:
    """A position past the table's end gives NaN, as a graph cannot fail."""
    inside = unsqueezed(build, build.op("Less", turns, size_of(build, table, 0)), 2)
    rows = _rows_of(build, table, turns)
    return build.op("Where", inside, rows, build.const(float("nan"), dtype(table)))


def _rows_of(build: Builder, table: ir.Value, indices: ir.Value, axis: int = 0) -> ir.Value:
    """A Gather that stays inside its table."""
    last = build.apply("Sub", size_of(build, table, axis), 1)
    inside = build.op("Min", build.apply("Max", indices, 0), last)
    return build.op("Gather", table, inside, axis=axis)


def _appended(
    build: Builder,
    past: ir.Value | None,
    new: ir.Value,
    starts: ir.Value,
    count: ir.Value,
    total: ir.Value,
) -> ir.Value:
    """Returns each entry's cache up to its start, then `count` new rows, then zeros."""
    heads, size = fixed_size(new, 2), fixed_size(new, 3)
    length = total if past is None else build.op("Max", total, size_of(build, past, 2))
    columns = counting(build, length)
    offsets = build.op("Sub", unsqueezed(build, columns, 0), starts)
    entries = unsqueezed(build, counting(build, size_of(build, new, 0)), 1)
    tokens = build.op("Add", build.op("Mul", entries, size_of(build, new, 1)), offsets)
    # With a spare row, even an empty tensor has one to read.
    spare = build.op("Pad", build.reshape(new, [-1, heads, size]), build.const([0, 0, 0, 1, 0, 0]))
    result = swap_heads(build, _rows_of(build, spare, tokens))
    is_filled = unsqueezed(build, build.op("Less", offsets, count), 1, 3)
    result = build.op("Where", is_filled, result, build.const(0, dtype(new)))
    if past is None:
        return result
    past = build.op("Pad", with_last_size(build, past, size), build.const([0, 0, 0, 0, 0, 0, 1, 0]))
    is_old = unsqueezed(build, build.apply("Less", offsets, 0), 1, 3)
    return build.op("Where", is_old, _rows_of(build, past, columns, axis=2), result)


def _visible(
    node: ir.Node, build: Builder, rows: ir.Value, columns: ir.Value, ends: ir.Value
) -> ir.Value:
    """Returns which keys each query sees, as [batch, 1, queries or 1, keys]."""
    visible = build.op("Less", columns, unsqueezed(build, ends, 1, 3))
    if not attribute(node, "causal", 1):
        return visible
    ages = build.op("Sub", unsqueezed(build, rows, 1, 3), columns)
    visible = build.op("And", visible, build.apply("GreaterOrEqual", ages, 0))
    if (window := attribute(node, "local_window_size", -1)) > 0:
        visible = build.op("And", visible, build.apply("Less", ages, window))
    return visible


def _softmax(build: Builder, logits: ir.Value, sink: ir.Value | None) -> ir.Value:
    if sink is None:
        return build.op("Softmax", logits, axis=3)
    sink = build.reshape(sink, [-1, 1, 1])
    top = build.op("Max", reduced(build, "ReduceMax", logits, 3), sink)
    powers, extra = (build.op("Exp", build.op("Sub", each, top)) for each in (logits, sink))
    total = build.op("Add", build.op("ReduceSum", powers, build.const([3])), extra)
    return build.op("Div", powers, total)


OPERATORS = {"GroupQueryAttention": Operator(_spell_out, _shapes)}
