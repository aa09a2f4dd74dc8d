"""A model's inputs and outputs: which carry a cache, and what a caller must know of them."""

import re
from collections.abc import Iterator, Mapping

import onnx_ir as ir

from hoistcheck.artifacts.interface import Interface, PortInfo
from hoistcheck.frontend.onnx import graphs

DimensionNames = Mapping[str, tuple[str | None, ...]]
"""For each port, the name of each axis that has one."""

_CACHE_WORD = re.compile(r"(?:past|present)(?:_key_values?(?![a-z]))?", re.IGNORECASE)
_MOVES = ("Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze")


def cache_pairs(graph: ir.Graph) -> list[tuple[ir.Value, ir.Value]]:
    """Returns each input with `past` in its name, and the output with `present` there instead."""
    presents = {
        _CACHE_WORD.sub("", str(value.name)): value
        for value in graph.outputs
        if "present" in str(value.name).lower()
    }
    return [
        (value, presents[stem])
        for value in graphs.runtime_inputs(graph)
        if "past" in str(value.name).lower()
        and (stem := _CACHE_WORD.sub("", str(value.name))) in presents
    ]


def named_dimensions(model: ir.Model) -> DimensionNames:
    """Returns the names as the file gives them, before any is fixed."""
    return {
        str(value.name): tuple(None if isinstance(d, int) else d.value for d in value.shape or ())
        for value in (*graphs.runtime_inputs(model.graph), *model.graph.outputs)
    }


def describe(model: ir.Model, names: DimensionNames, cache_length: int | None) -> Interface:
    """Returns what the compiled module says of its ports."""
    updates = {present: past.name for past, present in cache_pairs(model.graph)}

    def dims(value: ir.Value) -> tuple[str | None, ...]:
        found = names.get(str(value.name), ())
        return found if any(found) and len(found) == len(value.shape or ()) else ()

    inputs = [
        PortInfo(str(value.name), dims(value), limit=min(_table_sizes(value), default=None))
        for value in graphs.runtime_inputs(model.graph)
    ]
    outputs = [PortInfo(str(v.name), dims(v), updates.get(v)) for v in model.graph.outputs]
    return Interface(tuple(inputs), tuple(outputs), cache_length)


def _table_sizes(value: ir.Value) -> Iterator[int]:
    """Yields the length of each table that a value's elements are indices into."""
    for node, index in value.uses():
        if index == 1 and graphs.is_op(node, "Gather"):
            shape = graphs.operand(node, 0).shape
            size = None if shape is None else shape[graphs.attribute(node, "axis", 0)]
            if isinstance(size, int):
                yield size
        elif index == 0 and graphs.is_op(node, *_MOVES, "Clip"):
            yield from _table_sizes(node.outputs[0])
