"""Moves tensor data from typed fields to `raw_data`, for the types that IREE reads only there."""

import onnx
import onnx_ir as ir
from onnx_ir import DataType

from hoistcheck.frontend.onnx import graphs, weights
from hoistcheck.frontend.onnx.editing import Session
from hoistcheck.frontend.onnx.records import Change

_READABLE = {
    DataType.BOOL,
    DataType.DOUBLE,
    DataType.FLOAT,
    DataType.INT8,
    DataType.INT16,
    DataType.INT32,
    DataType.INT64,
    DataType.STRING,
    DataType.UINT8,
    DataType.UINT32,
    DataType.UINT64,
}


def is_needed(tensor: onnx.TensorProto) -> bool:
    """Whether IREE's importer would refuse the field that holds a tensor's data."""
    is_typed = not tensor.HasField("raw_data") and tensor.data_location != tensor.EXTERNAL
    return is_typed and tensor.data_type not in _READABLE


def repair(session: Session) -> None:
    """Converts every initializer and tensor attribute that needs it."""

    def convert(tensor: ir.TensorProtocol, owner: str) -> ir.TensorProtocol:
        if not (isinstance(tensor, ir.serde.TensorProtoTensor) and is_needed(tensor.raw)):
            return tensor
        detail = f"{graphs.type_name(tensor.dtype)} data moved to raw_data"
        session.changes.append(Change("typed-fields", owner, detail))
        data = weights.typed_bytes(tensor.raw)
        return weights.from_bytes(data, tensor.dtype, tensor.shape.numpy(), tensor.name)

    weights.map_tensors(session.model, convert)
