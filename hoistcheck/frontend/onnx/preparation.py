"""The preparation stage: every repair, in order, until none applies."""

from collections.abc import Callable

import onnx_ir as ir

from hoistcheck.frontend.onnx import graphs, operators
from hoistcheck.frontend.onnx.editing import Builder, Session
from hoistcheck.frontend.onnx.records import Change
from hoistcheck.frontend.onnx.repairs import (
    byte_ops,
    casts,
    channels_last,
    decompose,
    dequantize,
    double_qdq,
    formulas,
    function_bodies,
    gather_blocks,
    half_precision,
    integer_conv,
    integer_matmul,
    loops,
    microsoft_qdq,
    opset,
    packed_matmul,
    pools,
    qdq_matmul,
    quantize,
    recurrent,
    resize,
    shapes,
    sub_byte,
    transposes,
    typed_fields,
)

Rewrite = Callable[[ir.Node, Builder], str | None]
"""Repairs a node and says what it did, or leaves it alone and returns None."""

# Operators become standard ones, the graph is simplified while it still has its QuantizeLinear and
# DequantizeLinear nodes, and only then do those that IREE cannot take become arithmetic.
_REWRITES: dict[str, Rewrite] = {
    "operators": operators.rewrite,
    "microsoft-qdq": microsoft_qdq.rewrite,
    "channels-last": channels_last.rewrite,
    "decompose": decompose.rewrite,
    "gather-blocks": gather_blocks.rewrite,
    "packed-matmul": packed_matmul.rewrite,
    "integer-conv": integer_conv.rewrite,
    "integer-matmul": integer_matmul.rewrite,
    "function-bodies": function_bodies.rewrite,
    "recurrent": recurrent.rewrite,
    "loops": loops.rewrite,
    "pools": pools.rewrite,
    "formulas": formulas.rewrite,
    "half-precision": half_precision.rewrite,
    "byte-ops": byte_ops.rewrite,
    "resize": resize.rewrite,
    "double-qdq": double_qdq.rewrite,
    "transposes": transposes.rewrite,
    "qdq-matmul": qdq_matmul.rewrite,
    "quantize": quantize.rewrite,
    "dequantize": dequantize.rewrite,
}


_SIMPLIFICATIONS: dict[str, Rewrite] = {
    "double-qdq": double_qdq.rewrite,
    "transposes": transposes.rewrite,
    "formulas": formulas.rewrite_subtraction,
}


def prepare(session: Session) -> None:
    """Repairs the session's model, and leaves each value with its type and shape."""
    typed_fields.repair(session)
    shapes.repair(session)
    if opset.repair(session):
        shapes.repair(session)
    while _rewrite_all(session):
        shapes.repair(session)


def simplify(session: Session) -> bool:
    """Applies the repairs that the lowering gains from. Returns whether a model changed."""
    before = len(session.changes)
    while any(_sweep(session, _typed_nodes(session), *each) for each in _SIMPLIFICATIONS.items()):
        pass
    return len(session.changes) > before


def _rewrite_all(session: Session) -> bool:
    before, nodes = len(session.changes), _typed_nodes(session)
    for name, rewrite in _REWRITES.items():
        while _sweep(session, nodes, name, rewrite):
            nodes = _typed_nodes(session)
    sub_byte.repair(session)
    _sweep(session, _typed_nodes(session), "casts", casts.rewrite)
    return len(session.changes) > before


def _sweep(session: Session, nodes: list[ir.Node], name: str, rewrite: Rewrite) -> bool:
    before = len(session.changes)
    for node in nodes:
        if node.graph is None:
            continue
        try:
            detail = rewrite(node, Builder(session, node))
        except graphs.MalformedError as error:
            raise graphs.MalformedError(
                f"node {node.name!r} ({node.op_type}) is malformed: {error}"
            ) from None
        if detail is not None:
            session.changes.append(Change(name, str(node.name), detail))
    return len(session.changes) > before


def _typed_nodes(session: Session) -> list[ir.Node]:
    return [node for node in session.model.graph.all_nodes() if _is_typed(node)]


def _is_typed(node: ir.Node) -> bool:
    """What follows an unknown operator has no types, and is left to be refused."""
    results = [value for value in node.outputs if value.name][:1]
    if graphs.is_op(node, "Loop") or node.op_type == recurrent.QUANTIZED:
        results = []  # Their repairs give them types.
    elif not results:
        return False
    return all(
        value is None or (value.type is not None and value.shape is not None)
        for value in (*node.inputs, *results)
    )
