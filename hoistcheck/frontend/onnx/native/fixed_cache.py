"""Gives a key/value cache a fixed length, so that a call writes its new rows into the caller's own.

The ports stay the same. The cache no longer says how much of it is filled, so the attention mask
does: it has a column for each earlier token and each new one.
"""

import onnx_ir as ir

from hoistcheck.frontend.onnx import graphs, ports
from hoistcheck.frontend.onnx.editing import Builder, Session
from hoistcheck.frontend.onnx.native import calls
from hoistcheck.frontend.onnx.operators.group_query import Input
from hoistcheck.frontend.onnx.operators.tensors import size_of, unsqueezed
from hoistcheck.frontend.onnx.operators.windowed_cache import WINDOW

_LENGTH_AXIS = -2


def apply(session: Session) -> set[ir.Node]:
    """Returns the GroupQueryAttention nodes that must now update their cache themselves."""
    graph, length = session.model.graph, session.options.cache_length
    assert length is not None
    pairs = [pair for pair in ports.cache_pairs(graph) if _grows(*pair)]
    if not pairs:
        raise graphs.UnsupportedError(
            "--cache-length needs a key/value cache of dynamic length: inputs named like "
            "past_key_values.0.key and outputs named like present.0.key. Export the model with "
            "one, and do not fix its length with --dim."
        )
    updaters = set()
    for past, present in pairs:
        readers, producer = list(past.uses()), present.producer()
        assert producer is not None
        sizes = list(past.shape or ())
        sizes[_LENGTH_AXIS] = past.meta.get(WINDOW, length)
        past.shape = ir.Shape(sizes)
        if WINDOW in past.meta:
            continue
        if _keeps_cache(producer, past):
            updaters.add(producer)
            readers = [use for use in readers if use.node is not producer]
        elif _appends(producer, past):
            readers = [use for use in readers if use.node is not producer]
            _append_in_place(session, producer, past)
        else:
            _write_back(session, producer, past, present)
        for node, index in readers:
            build = Builder(session, node)
            node.replace_input_with(index, _first_rows(build, past, _past_length(build)))
    return updaters


def _grows(past: ir.Value, present: ir.Value) -> bool:
    """The cache of an encoder's keys comes and goes unchanged."""
    is_computed = not graphs.is_op(present.producer(), "Identity") or not any(
        use.node is present.producer() for use in past.uses()
    )
    sizes = graphs.dims(past)
    return present.producer() is not None and is_computed and sizes[-2:-1] == [None]


def _keeps_cache(node: ir.Node, past: ir.Value) -> bool:
    is_attention = graphs.is_op(node, "GroupQueryAttention", domain=graphs.MICROSOFT)
    return is_attention and past in node.inputs[Input.PAST_KEY : Input.PAST_VALUE + 1]


def _appends(node: ir.Node, past: ir.Value) -> bool:
    rank = len(graphs.dims(past))
    return (
        graphs.is_op(node, "Concat")
        and len(node.inputs) == 2
        and node.inputs[0] is past
        and graphs.attribute(node, "axis") % rank == _LENGTH_AXIS % rank
    )


def _append_in_place(session: Session, concat: ir.Node, past: ir.Value) -> None:
    build, present, new = Builder(session, concat), concat.outputs[0], graphs.operand(concat, 1)
    start = _past_length(build)
    updated = _updated(build, concat, past, new, start)
    end = build.op("Add", start, size_of(build, new, _LENGTH_AXIS))
    _return_instead(session, present, updated)
    build.replace(_first_rows(build, updated, end))


def _write_back(session: Session, producer: ir.Node, past: ir.Value, present: ir.Value) -> None:
    """For any other way to compute the new cache: it is copied over the old."""
    end = ir.node("Identity", [present], name=session.node_names.fresh(f"{producer.name}/cache"))
    session.model.graph.append(end)
    build = Builder(session, end)
    _return_instead(session, present, _updated(build, end, past, present, None))
    session.model.graph.remove(end, safe=True)


def _updated(
    build: Builder, before: ir.Node, cache: ir.Value, rows: ir.Value, start: ir.Value | None
) -> ir.Value:
    result = calls.new_value(build.session, cache)
    inputs = {"cache": cache, "rows": rows}
    if start is not None:
        inputs["ruler"] = calls.ruler(build, start)
    calls.insert(build.session, before, "cache_update", inputs, {"cache": result})
    return result


def _return_instead(session: Session, present: ir.Value, updated: ir.Value) -> None:
    outputs = session.model.graph.outputs
    outputs[outputs.index(present)] = updated
    name, present.name = present.name, session.value_names.fresh(str(present.name))
    updated.name = name


def _first_rows(build: Builder, cache: ir.Value, count: ir.Value) -> ir.Value:
    start, axis = build.const([0]), build.const([len(graphs.dims(cache)) + _LENGTH_AXIS])
    rows = build.op("Slice", cache, start, unsqueezed(build, count, 0), axis)
    sizes: list[int | None] = graphs.dims(cache)
    sizes[_LENGTH_AXIS] = None
    rows.shape = ir.Shape(sizes)
    return rows


def _past_length(build: Builder) -> ir.Value:
    inputs = {str(v.name).lower(): v for v in graphs.runtime_inputs(build.session.model.graph)}
    masks = [v for name, v in inputs.items() if "mask" in name and "encoder" not in name]
    tokens = [v for name, v in inputs.items() if name.endswith(("input_ids", "inputs_embeds"))]
    if len(masks) != 1 or len(tokens) != 1:
        raise graphs.UnsupportedError(
            "--cache-length tells how full the cache is from the inputs attention_mask and "
            "input_ids (or inputs_embeds), and this model lacks one. Export it with both."
        )
    return build.op("Sub", size_of(build, masks[0], -1), size_of(build, tokens[0], 1))
