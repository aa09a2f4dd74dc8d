"""GroupQueryAttention with `sliding_window_cache`, which keeps only the latest positions.

The caller chooses the cache's capacity, at least the window. When it is full, the oldest rows go,
as many at once as leave a window. Here the node becomes an ordinary one, over the cache with the
new rows behind it, and the rows that stay are then picked from its result.
"""

import onnx_ir as ir
from onnx_ir import DataType

from hoistcheck.frontend.onnx import graphs
from hoistcheck.frontend.onnx.editing import Builder
from hoistcheck.frontend.onnx.graphs import attribute, operand, optional
from hoistcheck.frontend.onnx.operators import group_query
from hoistcheck.frontend.onnx.operators.group_query import Heads, Input
from hoistcheck.frontend.onnx.operators.tensors import counting, size_of, unsqueezed

WINDOW = "hoistcheck.window"
"""The key in such a cache's `meta` for the least length that it may have."""


def is_windowed(node: ir.Node) -> bool:
    """Whether a node has such a cache."""
    is_attention = graphs.is_op(node, "GroupQueryAttention", domain=graphs.MICROSOFT)
    return is_attention and bool(attribute(node, "sliding_window_cache"))


def note_window(node: ir.Node) -> None:
    """Marks a node's caches, so that the module's interface can give their least length."""
    for index in (Input.PAST_KEY, Input.PAST_VALUE):
        operand(node, index).meta[WINDOW] = attribute(node, "local_window_size")


def make_ordinary(node: ir.Node, build: Builder) -> None:
    """Changes the node itself, so that it counts positions from its cache's first row."""
    if optional(node, Input.BIAS) or optional(node, Input.QUERY_LENGTHS) or len(node.outputs) > 3:
        raise graphs.UnsupportedError(
            "it has sliding_window_cache with a bias, query_seqlens or a fourth output. "
            "Export it with a cache of full length."
        )
    window, past = attribute(node, "local_window_size", -1), operand(node, Input.PAST_KEY)
    if not 0 < window <= (graphs.dims(past)[2] or window):
        raise graphs.MalformedError(f"its cache cannot hold its window of {window}")
    length, capacity = size_of(build, operand(node, Input.QUERY), 1), size_of(build, past, 2)
    ends, starts, is_prompt = group_query.extents(node, build, length)
    step = build.apply("Max", build.apply("Sub", capacity, window - 1), 1)

    def dropped(count: ir.Value) -> ir.Value:
        """How many of so many positions have left the cache."""
        excess = build.apply("Max", build.op("Sub", count, capacity), 0)
        rounded_up = build.apply("Sub", build.op("Add", excess, step), 1)
        return build.op("Mul", build.op("Div", rounded_up, step), step)

    first = dropped(starts)
    shifts = build.op("Sub", dropped(ends), first)
    last = build.apply("Sub", build.op("Add", build.op("Sub", starts, first), length), 1)
    inputs = {
        Input.LAST_POSITIONS: build.cast(build.reshape(last, [-1]), DataType.INT32),
        Input.TOTAL_LENGTH: build.cast(build.op("Add", capacity, length), DataType.INT32),
    }
    if attribute(node, "do_rotary"):
        inputs[Input.POSITIONS] = group_query.positions(node, build, starts, length, is_prompt)
    for index, value in inputs.items():
        build.set_input(node, index, value)
    del node.attributes["sliding_window_cache"]
    for staged in node.outputs[1:]:
        if staged.uses() or staged.is_graph_output():
            _keep_rows(node, build, staged, shifts, capacity)
    build.finish()


def _keep_rows(
    node: ir.Node, before: Builder, staged: ir.Value, shifts: ir.Value, capacity: ir.Value
) -> None:
    """Gives the readers of `staged` each entry's `capacity` rows from its shift on."""
    assert node.graph is not None
    session, heads = before.session, Heads.of(node)
    kept = ir.Value(name=staged.name, type=staged.type, shape=staged.shape)
    staged.replace_all_uses_with(kept, replace_graph_outputs=True)
    staged.name = session.value_names.fresh(str(staged.name))
    past = operand(node, Input.PAST_KEY)
    staged.type = past.type
    staged.shape = ir.Shape([graphs.dims(past)[0], heads.keys, None, heads.size])
    end = ir.node("Identity", [staged], outputs=[kept], name=node.name)
    node.graph.insert_after(node, end)
    build = Builder(session, end)
    room = build.op("Add", capacity, size_of(build, operand(node, Input.QUERY), 1))
    rows = build.op("Add", unsqueezed(build, shifts, 1), counting(build, capacity))
    rows = build.op("Min", build.apply("Max", rows, 0), build.apply("Sub", room, 1))
    entries = unsqueezed(build, counting(build, size_of(build, staged, 0)), 1, 2)
    numbers = build.const([[head] for head in range(heads.keys)])
    numbers = build.op("Add", build.apply("Mul", entries, heads.keys), numbers)
    rows = build.op("Add", build.op("Mul", numbers, room), rows)
    build.replace(build.op("Gather", build.reshape(staged, [-1, heads.size]), rows))
