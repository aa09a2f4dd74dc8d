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
    session.changes.append(Change("opset", str(model.graph.name), f"{old} -> {_TARGET}"))
    return True
