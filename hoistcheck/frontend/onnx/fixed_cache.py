"""Gives a key/value cache a fixed length, so that a call writes its new rows into the caller's own.

The ports stay the same. The cache no longer says how much of it is filled, so the attention mask
does: it has a column for each earlier token and each new one.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from hoistcheck.frontend.onnx import graphs, ports
from hoistcheck.frontend.onnx.nodes import Node, Value
from hoistcheck.frontend.onnx.operators import windowed_cache
from hoistcheck.frontend.onnx.operators.group_query import Input
from hoistcheck.frontend.onnx.rows.attention import group_query_attention, require_cache_room
from hoistcheck.lowering import moves, sizes
from hoistcheck.lowering.program import require
from hoistcheck.lowering.sizes import Size
from hoistcheck.lowering.tensors import Tensor

LENGTH_AXIS = -2


@dataclass
class FixedCache:
    """The caches of one model. With no length, it has none."""

    lengths: dict[ir.Value, int] = field(default_factory=dict)
    """The positions that each cache among the inputs gets."""
    _pasts: dict[ir.Value, ir.Value] = field(default_factory=dict)
    _whole: dict[ir.Value, Tensor] = field(default_factory=dict)
    _updated: dict[ir.Value, Value] = field(default_factory=dict)
    _filled: Size = 0

    @classmethod
    def of(cls, graph: ir.Graph, length: int | None) -> "FixedCache":
        cache = cls()
        if length is None:
            return cache
        for past, present in (pair for pair in ports.cache_pairs(graph) if _grows(*pair)):
            windowed = next(filter(windowed_cache.is_windowed, past.consumers()), None)
            cache.lengths[past] = (
                graphs.attribute(windowed, "local_window_size") if windowed else length
            )
            if not windowed:
                cache._pasts[present] = past
        if not cache.lengths:
            raise graphs.UnsupportedError(
                "--cache-length needs a key/value cache of dynamic length: inputs named like "
                "past_key_values.0.key and outputs named like present.0.key. Export the model with "
                "one, and do not fix its length with --dim."
            )
        return cache

    def filled_parts(self, arguments: Mapping[ir.Value, Tensor]) -> dict[ir.Value, Tensor]:
        """Returns each cache as the model expects it: only its rows that are filled."""
        self._whole = {past: arguments[past] for past in self._pasts.values()}
        self._updated = {}
        read = {
            past: whole
            for past, whole in self._whole.items()
            if not all(map(_is_attention, past.consumers()))
        }
        if read:
            self._filled = _past_length(arguments)
        return {past: self._first_rows(whole, self._filled) for past, whole in read.items()}

    def lower(self, node: Node) -> list[Value] | None:
        """Lowers a node that adds rows to a cache. It leaves any other alone."""
        source = node.source
        pasts = [self._pasts.get(each) for each in source.outputs]
        if (
            _is_attention(source)
            and pasts[1:3] == list(source.inputs[Input.PAST_KEY : Input.PAST_VALUE + 1])
            and all(pasts[1:3])
        ):
            whole = [self._whole[past] for past in filter(None, pasts[1:3])]
            node.values = [
                *node.values[: Input.PAST_KEY],
                *whole,
                *node.values[Input.PAST_VALUE + 1 :],
            ]
            results = group_query_attention(node, in_place=True)
            self._updated.update(zip(source.outputs[1:3], results[1:3], strict=True))
            return results
        past = pasts[0] if graphs.is_op(source, "Concat") and len(source.inputs) == 2 else None
        if (
            past is None
            or source.inputs[0] is not past
            or node[0].axis(node.get("axis")) != node[0].axis(LENGTH_AXIS)
        ):
            return None
        updated = self._updated[source.outputs[0]] = self._written(past, node[1], self._filled)
        return [self._first_rows(updated, self._filled + node[1].shape[LENGTH_AXIS])]

    def result(self, output: ir.Value, value: Value) -> Value:
        """Returns the function's result for an output. A cache made anew is copied back."""
        if output in self._updated or output not in self._pasts or not isinstance(value, Tensor):
            return self._updated.get(output, value)
        return self._written(self._pasts[output], value, 0)

    def _written(self, past: ir.Value, rows: Tensor, start: Size) -> Tensor:
        whole = self._whole[past]
        count = rows.require_rank(whole.rank).shape[LENGTH_AXIS]
        moves.with_shape(rows, (*whole.shape[:LENGTH_AXIS], count, whole.shape[-1]))
        require_cache_room(whole, start + count)
        return moves.put(whole, rows, (*[0] * (whole.rank - 2), start, 0))

    def _first_rows(self, whole: Tensor, count: Size) -> Tensor:
        require_cache_room(whole, count)
        return moves.part(whole, LENGTH_AXIS, 0, count)


def _is_attention(node: ir.Node) -> bool:
    return graphs.is_op(node, "GroupQueryAttention", domain=graphs.MICROSOFT)


def _grows(past: ir.Value, present: ir.Value) -> bool:
    """The cache of an encoder's keys comes and goes unchanged."""
    producer = present.producer()
    is_passed_on = producer is None or (
        graphs.is_op(producer, "Identity") and past in producer.inputs
    )
    return (
        not is_passed_on and "encoder" not in str(past.name) and graphs.dims(past)[-2:-1] == [None]
    )


def _past_length(arguments: Mapping[ir.Value, Tensor]) -> Size:
    inputs = {str(value.name).lower(): x for value, x in arguments.items()}
    masks = [x for name, x in inputs.items() if "mask" in name and "encoder" not in name]
    tokens = [x for name, x in inputs.items() if name.endswith(("input_ids", "inputs_embeds"))]
    if len(masks) != 1 or len(tokens) != 1:
        raise graphs.UnsupportedError(
            "--cache-length tells how full the cache is from the inputs attention_mask and "
            "input_ids (or inputs_embeds), and this model lacks one. Export it with both."
        )
    length = masks[0].shape[-1] - tokens[0].shape[1]
    require(sizes.at_least(length, 0), "attention_mask is shorter than the new tokens")
    return length
