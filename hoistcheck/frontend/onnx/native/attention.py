"""GroupQueryAttention on a CPU: one dispatch appends to the cache, and another attends to it."""

import math

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from hoistcheck.frontend.onnx import graphs
from hoistcheck.frontend.onnx.editing import Builder, Session
from hoistcheck.frontend.onnx.graphs import attribute, operand, optional
from hoistcheck.frontend.onnx.native import calls
from hoistcheck.frontend.onnx.operators import group_query, scores
from hoistcheck.frontend.onnx.operators.group_query import Heads, Input
from hoistcheck.frontend.onnx.operators.tensors import fixed_size, with_last_size

_MOST_LANES = 16
"""LLVM splits vectors that are wider than the target's."""
_TILE_ELEMENTS = 2048
"""A workgroup keeps this many elements of queries on its stack, and as many of their sums."""


def lower(session: Session, node: ir.Node, *, in_place: bool) -> None:
    """Replaces a node that `group_query.suits_dispatch` accepts."""
    build, heads = Builder(session, node), Heads.of(node)
    inputs = _inputs(node, build, heads)
    pairs = fixed_size(inputs["cos"], 1) if "cos" in inputs else 0
    if 2 * pairs > heads.size:
        raise graphs.MalformedError(
            f"node {node.name!r} rotates {2 * pairs} elements of a head of {heads.size}"
        )
    result, key, value = node.outputs
    results = {"result": calls.new_value(session, result)}
    for name, old in (("keys", key), ("values", value)):
        past = inputs[f"past_{name}"]
        batch, _, length, _ = graphs.dims(past)
        shape = [batch, heads.keys, length if in_place else None, heads.size]
        results[name] = calls.new_value(session, past, shape)
        old.shape = results[name].shape
    calls.insert(
        session,
        node,
        "attention",
        inputs,
        results,
        heads=heads,
        in_place=in_place,
        lanes=math.gcd(heads.size, _MOST_LANES),
        tile=min(32, _TILE_ELEMENTS // heads.size),
        scale=_literal(scores.scale_of(node, heads.size)),
        softcap=_literal(cap) if (cap := attribute(node, "softcap")) else None,
        window=max(attribute(node, "local_window_size", 0), 0),
        pairs=pairs,
        rotation=_rotation(heads.size, pairs, bool(attribute(node, "rotary_interleaved"))),
    )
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
    inputs["ruler"] = calls.ruler(build, group_query.total_length(node, build))
    return inputs


def _rotation(size: int, pairs: int, interleaved: bool) -> dict[str, list[int]]:
    """Returns the shuffles for head * cosines + partners * sines.

    The cosines are picked from (cos, ones), and the sines from (-sin, sin). An element that does
    not turn has its partner in a vector of zeros, which follows the head.
    """
    shuffles: dict[str, list[int]] = {"partners": [], "cosines": [], "sines": []}
    for index in range(size):
        picks = size, pairs, 0
        if index < 2 * pairs:
            pair, is_second = divmod(index, 2) if interleaved else divmod(index, pairs)[::-1]
            distance = 1 if interleaved else pairs
            picks = (
                (index - distance, pair, pairs + pair)
                if is_second
                else (index + distance, pair, pair)
            )
        for shuffle, pick in zip(shuffles.values(), picks, strict=True):
            shuffle.append(pick)
    return shuffles


def _literal(number: float) -> str:
    """A float32, bit for bit."""
    return f"0x{int(np.float32(number).view(np.uint32)):08X}"
