"""GroupQueryAttention on a CPU: one dispatch appends to the cache, and another attends to it."""

import onnx_ir as ir
from onnx_ir import DataType

from hoistcheck.codegen.group_query import GroupQuery, TensorType, group_query_attention
from hoistcheck.frontend.onnx import graphs
from hoistcheck.frontend.onnx.editing import Builder, Session
from hoistcheck.frontend.onnx.graphs import attribute, operand, optional
from hoistcheck.frontend.onnx.native import calls
from hoistcheck.frontend.onnx.operators import group_query, scores
from hoistcheck.frontend.onnx.operators.group_query import Heads, Input
from hoistcheck.frontend.onnx.operators.tensors import fixed_size, with_last_size


def lower(session: Session, node: ir.Node, *, in_place: bool) -> None:
    """Replaces a node that `group_query.suits_dispatch` accepts."""
    build, heads = Builder(session, node), Heads.of(node)
    inputs = _inputs(node, build, heads)
    pairs = fixed_size(inputs["cos"], 1) if "cos" in inputs else 0
    if 2 * pairs > heads.size:
        raise graphs.MalformedError(
            f"node {node.name!r} rotates {2 * pairs} elements of a head of {heads.size}"
        )
    form = GroupQuery(
        inputs={name: TensorType(**vars(calls.TensorType.of(v))) for name, v in inputs.items()},
        query_heads=heads.queries,
        key_heads=heads.keys,
        head_size=heads.size,
        scale=scores.scale_of(node, heads.size),
        softcap=attribute(node, "softcap", 0),
        window=max(attribute(node, "local_window_size", 0), 0),
        interleaved=bool(attribute(node, "rotary_interleaved")),
        in_place=in_place,
    )
    results = {}
    for name, old, type_ in zip(
        ("query", "past_keys", "past_values"), node.outputs, form.results, strict=True
    ):
        named = old.shape if name == "query" and old.shape else type_.sizes
        sizes = [
            given if size is None else size for given, size in zip(named, type_.sizes, strict=True)
        ]
        results[name] = calls.new_value(session, inputs[name], sizes)
        old.shape = results[name].shape
    text = group_query_attention(form, session.options.target)
    calls.insert(session, node, "attention", inputs, results, text=text)
    build.replace(*results.values())


def _inputs(node: ir.Node, build: Builder, heads: Heads) -> dict[str, ir.Value]:
    inputs = {"query": operand(node, Input.QUERY)}
    if optional(node, Input.KEY) is not None:
        for name, index in (("key", Input.KEY), ("value", Input.VALUE)):
            inputs[name] = with_last_size(build, operand(node, index), heads.keys * heads.size)
    for name, index in (("past_keys", Input.PAST_KEY), ("past_values", Input.PAST_VALUE)):
        inputs[name] = with_last_size(build, operand(node, index), heads.size)
    last = operand(node, Input.LAST_POSITIONS)
    inputs["lasts"] = last if len(graphs.dims(last)) == 1 else build.reshape(last, [-1])
    if attribute(node, "do_rotary"):
        inputs["cos"], inputs["sin"] = operand(node, Input.COS), operand(node, Input.SIN)
        if (positions := optional(node, Input.POSITIONS)) is not None:
            inputs["positions"] = build.cast(positions, DataType.INT32)
    if (sinks := group_query.sinks(node, build)) is not None:
        inputs["sinks"] = sinks
    inputs["context"] = calls.ruler(build, group_query.total_length(node, build))
    return inputs
