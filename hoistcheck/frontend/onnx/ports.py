"""A model's inputs and outputs: which carry a cache, and what a caller must know of them."""

from collections.abc import Iterator, Mapping

import onnx_ir as ir

from hoistcheck.artifacts import interface
from hoistcheck.artifacts.interface import Interface, PortInfo
from hoistcheck.frontend.onnx import graphs
from hoistcheck.frontend.onnx.last_token import LAST_TOKEN
from hoistcheck.frontend.onnx.operators.windowed_cache import WINDOW

DimensionNames = Mapping[str, tuple[str | None, ...]]
"""For each port, the name of each axis that has one."""

_LOOK_UPS = {"Gather": "axis", "GatherBlockQuantized": "gather_axis"}
_MOVES = ("Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze")


def cache_pairs(graph: ir.Graph) -> list[tuple[ir.Value, ir.Value]]:
    """Returns each input with `past` in its name, and the output with `present` there instead."""
    inputs = {str(value.name): value for value in graphs.runtime_inputs(graph)}
    outputs = {str(value.name): value for value in graph.outputs}
    pairs = interface.cache_pairs(list(inputs), list(outputs))
    return [(inputs[past], outputs[present]) for past, present in pairs]


def named_dimensions(model: ir.Model) -> DimensionNames:
    """Returns the names as the file gives them, before any is fixed."""
    return {
        str(value.name): tuple(None if isinstance(d, int) else d.value for d in value.shape or ())
        for value in (*graphs.runtime_inputs(model.graph), *model.graph.outputs)
    }


def describe(model: ir.Model, names: DimensionNames, cache_length: int | None) -> Interface:
    """Returns what the compiled module says of its ports."""

    def port(value: ir.Value) -> PortInfo:
        shape = None if value.shape is None else tuple(graphs.dims(value))
        dims = names.get(str(value.name), ())
        return PortInfo(
            str(value.name),
            dims=dims if any(dims) and len(dims) == len(shape or ()) else (),
            limit=min(_table_sizes(value), default=None) if value.is_graph_input() else None,
            dtype=value.type.dtype.numpy().name if isinstance(value.type, ir.TensorType) else None,
            shape=shape,
            window=value.meta.get(WINDOW),
        )

    return interface.build_interface(
        map(port, graphs.runtime_inputs(model.graph)),
        map(port, model.graph.outputs),
        cache_length,
        last_token=LAST_TOKEN in model.meta,
    )


def _table_sizes(value: ir.Value) -> Iterator[int]:
    """Yields the length of each table that a value's elements are indices into."""
    for node, index in value.uses():
        if index == 1 and node.op_type in _LOOK_UPS:
            shape, axis = graphs.operand(node, 0).shape, _LOOK_UPS[node.op_type]
            size = None if shape is None else shape[graphs.attribute(node, axis, 0)]
            if isinstance(size, int):
                yield size
        elif index == 0 and graphs.is_op(node, *_MOVES, "Clip"):
            yield from _table_sizes(node.outputs[0])
