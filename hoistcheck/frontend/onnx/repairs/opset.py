"""Raises an old opset. IREE lacks or misreads the early forms of several operators."""

import onnx
import onnx_ir as ir

from hoistcheck.frontend.onnx import graphs, weights
from hoistcheck.frontend.onnx.editing import Session
from hoistcheck.frontend.onnx.errors import ONNX_ERRORS, first_cause
from hoistcheck.frontend.onnx.records import Change

_TARGET = 17
_OLDEST_USABLE = 13
"""The nodes that other repairs add are valid from this opset on."""


def repair(session: Session) -> bool:
    """Converts the model with ONNX's version converter. Returns whether it did."""
    old = session.opset
    if old >= _TARGET:
        return False
    try:
        proto = onnx.version_converter.convert_version(
            ir.serde.serialize_model(session.model), _TARGET
        )
        model = ir.serde.deserialize_model(proto)
    except ONNX_ERRORS as error:
        problem = f"opset {old} cannot be raised to {_TARGET}: {first_cause(error)}"
        if old < _OLDEST_USABLE:
            raise graphs.MalformedError(problem) from None
        session.warnings.append(f"{problem}. Keeping opset {old}.")
        return False
    weights.attach(model, weights.by_location(session.model))
    session.adopt(model)
    if old <= 10:
        _keep_rounding(session)
    session.changes.append(Change("opset", str(model.graph.name), f"{old} -> {_TARGET}"))
    return True


def _keep_rounding(session: Session) -> None:
    """The old nearest-neighbour Resize rounds up where it shrinks, which the converter forgets."""
    for node in session.model.graph.all_nodes():
        if not graphs.is_op(node, "Resize") or graphs.attribute(node, "mode") == "linear":
            continue
        scales = graphs.constant(graphs.operand(node, 2))
        if scales is None or (scales >= 1).all():
            continue
        if (scales <= 1).all():
            node.attributes["nearest_mode"] = ir.AttrString("nearest_mode", "ceil")
        else:
            session.warnings.append(
                f"node {node.name!r} both shrinks and enlarges, so it may pick other neighbours "
                f"in opset {_TARGET}. Export the model in opset 11 or later."
            )
