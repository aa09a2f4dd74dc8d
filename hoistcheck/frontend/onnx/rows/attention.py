"""Attention and rotary embeddings, as onnxruntime's optimizer and model builders write them."""

from hoistcheck.frontend.onnx import graphs
from hoistcheck.frontend.onnx.nodes import Node, Row, Value
from hoistcheck.frontend.onnx.operators import group_query, scores, windowed_cache
from hoistcheck.frontend.onnx.operators.group_query import Input
from hoistcheck.frontend.onnx.rows.defined import rewritten, spelled
from hoistcheck.frontend.onnx.splitting import both_ways
from hoistcheck.lowering import group_query as kernel
from hoistcheck.lowering import indexing, moves, readback, sizes, tensors
from hoistcheck.lowering.casts import cast
from hoistcheck.lowering.elements import F16, F32, I8, I32, I64
from hoistcheck.lowering.program import current, require, require_equal
from hoistcheck.lowering.reductions import converted
from hoistcheck.lowering.scalars import Scalar
from hoistcheck.lowering.sizes import Size
from hoistcheck.lowering.structured import full
from hoistcheck.lowering.tensors import Tensor

_GROUP_QUERY = (
    *("num_heads", "kv_num_heads", "scale", "softcap", "causal", "local_window_size", "do_rotary"),
    *("rotary_interleaved", "smooth_softmax", "qk_output", "sliding_window_cache"),
    *("q_norm_epsilon", "k_norm_epsilon", "qk_norm_epsilon"),
    *("k_quant_type", "v_quant_type", "kv_cache_bit_width"),
)
_HEADS = ("num_heads", "scale", "mask_filter_value", "unidirectional")
_PROJECTING = (*_HEADS, "do_rotary", "past_present_share_buffer")
_ROTARY = ("interleaved", "num_heads", "rotary_embedding_dim")


def group_query_attention(node: Node, *, in_place: bool = False) -> list[Value]:
    """With `in_place`, the new rows are written into the caller's cache."""
    node.ignore(*_GROUP_QUERY)
    past = node.optional(Input.PAST_KEY)
    if windowed_cache.is_windowed(node.source):
        least = node.get("local_window_size", 0)
        cause = f"its cache holds a sliding window. Give it at least {least} positions"
        require(sizes.at_least(node[Input.PAST_KEY].require_rank(4).shape[2], least), cause)
        windowed_cache.note_window(node.source)
        return rewritten(node, windowed_cache.make_ordinary)
    total = readback.read_one(node[Input.TOTAL_LENGTH], "total length")
    appends = _check(node, total, in_place=in_place)

    def spelled_out() -> list[Value]:
        found = rewritten(node, group_query.OPERATORS["GroupQueryAttention"].spell_out)
        for cache in found[1:3] if past and node.wants(1) and node.wants(2) else ():
            assert isinstance(cache, Tensor)
            require_equal(cache.shape[2], sizes.maximum(node[Input.PAST_KEY].shape[2], total))
        return found[: len(node.source.outputs)]

    def by_kernel() -> list[Value]:
        return _by_kernel(node, total, in_place=in_place) or spelled_out()

    return both_ways(appends * _suits_kernel(node), by_kernel, spelled_out, node.source)


def require_cache_room(cache: Tensor, count: Size) -> None:
    """Requires a cache of fixed length to hold so many positions."""
    room = cache.shape[-2]
    cause = f"the context is longer than the cache's {room} positions"
    require(sizes.at_least(room, count), f"{cause}. Compile with a larger --cache-length")


def _check(node: Node, total: Size, *, in_place: bool) -> Size:
    """Checks the sizes and lengths. Returns whether each query brings a key."""
    query, key, past = (
        node[Input.QUERY].require_rank(3),
        node.optional(Input.KEY),
        node.optional(Input.PAST_KEY),
    )
    batch, length, _ = query.shape
    new = length if key is None else key.require_rank(3).shape[1]
    require(
        sizes.either(sizes.equal(new, length), sizes.equal(new, 0)),
        f"{new} keys do not fit {length} queries",
    )
    if key is not None:
        moves.with_shape(node[Input.VALUE], moves.with_shape(key, (batch, *key.shape[1:])).shape)
    room: Size = 0
    if past is not None:
        moves.with_shape(
            past, (batch, node.required("kv_num_heads"), *past.require_rank(4).shape[2:])
        )
        room = moves.with_shape(node[Input.PAST_VALUE], past.shape).shape[2]
    require(
        sizes.at_least(total, length),
        "the whole context, as the attention mask gives it, is shorter than the new tokens",
    )
    if in_place:
        require_cache_room(node[Input.PAST_KEY], total)
    lasts = node[Input.LAST_POSITIONS]
    require_equal(lasts.count, batch)
    is_prompt = sizes.equal(length, total)

    def is_consistent(last: Scalar) -> Scalar:
        end = cast(last, I64) + 1
        if node.optional(Input.QUERY_LENGTHS) is not None:
            return (end >= 0) & (end <= total)
        return (end >= sizes.select(is_prompt, 1, length)) & (
            end <= sizes.minimum(total, room + new)
        )

    def check() -> bool:
        readback.require_each(
            is_consistent, lasts, cause="its seqlens_k contradicts its other lengths"
        )
        return True

    current().once((lasts, "consistent", *map(sizes.resolved, (length, total, room, new))), check)
    if node.get("do_rotary"):
        angles = moves.with_shape(node[Input.SIN], node[Input.COS].require_rank(2).shape).shape[0]
        if (positions := node.optional(Input.POSITIONS)) is None:
            require(
                sizes.at_least(angles, total),
                "the context is longer than the model's table of rotary positions",
            )
        else:
            indexing.require_inside(
                moves.with_shape(positions, (batch, length)), angles, wraps=False
            )
    return sizes.resolved(sizes.equal(new, length))


def _suits_kernel(node: Node) -> bool:
    """Whether the CPU's attention kernel has all that a node asks for."""
    past = node.optional(Input.PAST_KEY)
    extras = (Input.BIAS, *range(Input.KEY_SCALE, len(node.values)))
    return (
        node.scope.options.target.is_cpu
        and past is not None
        and past.element in (F32, F16)
        and not node[Input.QUERY].is_empty
        and not any(map(node.optional, extras))
        and len(node.source.outputs) == 3
        and bool(node.get("causal", 1))
    )


def _by_kernel(node: Node, total: Size, *, in_place: bool) -> list[Value] | None:
    """One dispatch appends to the cache, and another attends to it."""
    query, heads, key_heads = (
        node[Input.QUERY],
        node.required("num_heads"),
        node.required("kv_num_heads"),
    )
    (batch, length, width), is_packed = query.shape, node.optional(Input.KEY) is None
    if not isinstance(width, int) or min(heads, key_heads) < 1 or heads % key_heads:
        return None
    size, rest = divmod(width, heads + 2 * key_heads * is_packed)
    if rest or not kernel.takes_heads_of(size):
        return None
    inputs, room = {"query": query}, node[Input.PAST_KEY].shape[2]
    for name, index in () if is_packed else (("key", Input.KEY), ("value", Input.VALUE)):
        inputs[name] = moves.with_shape(node[index], (batch, length, key_heads * size))
    for name, index in (("past_keys", Input.PAST_KEY), ("past_values", Input.PAST_VALUE)):
        inputs[name] = moves.with_shape(node[index], (batch, key_heads, room, size))
    inputs["lasts"] = moves.reshape(node[Input.LAST_POSITIONS], [batch])
    if node.get("do_rotary"):
        inputs["cos"], inputs["sin"] = node[Input.COS], node[Input.SIN]
        if not isinstance(pairs := node[Input.COS].shape[1], int) or 2 * pairs > size:
            return None
        if positions := node.optional(Input.POSITIONS):
            inputs["positions"] = converted(positions, I32)
    if sinks := node.optional(Input.SINK):
        inputs["sinks"] = converted(moves.with_shape(sinks, [heads]), F32)
    elif node.get("smooth_softmax", 0) > 0:
        inputs["sinks"] = full([heads], 0, F32)
    inputs["context"] = tensors.empty([total], I8)
    found = kernel.attend(
        inputs,
        room if in_place else sizes.maximum(room, total),
        node.scope.options.target,
        query_heads=heads,
        key_heads=key_heads,
        head_size=size,
        scale=scores.scale_of(node.source, size),
        softcap=node.get("softcap", 0),
        window=max(node.get("local_window_size", 0), 0),
        interleaved=bool(node.get("rotary_interleaved")),
        in_place=in_place,
    )
    return list(found)


_MICROSOFT = {
    "Attention": spelled(
        "Attention",
        *_PROJECTING,
        "qkv_hidden_sizes",
        "rotary_embedding_dim",
        refuses="do_rotary, a shared buffer, or a mask of four dimensions",
    ),
    "GroupQueryAttention": Row(group_query_attention, "a quantized cache"),
    "MultiHeadAttention": spelled(
        "MultiHeadAttention", *_HEADS, refuses="past_sequence_length and cache_indirection"
    ),
    "QAttention": spelled("QAttention", *_PROJECTING, refuses="do_rotary and a shared buffer"),
    "RotaryEmbedding": spelled("RotaryEmbedding", *_ROTARY, "scale", "is_packed_batching"),
}
ROWS = {
    "RotaryEmbedding": spelled("RotaryEmbedding", *_ROTARY, domain=""),
    **{f"{graphs.MICROSOFT}.{name}": row for name, row in _MICROSOFT.items()},
}
