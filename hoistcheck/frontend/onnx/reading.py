"""Reading an ONNX file into a graph whose weights are held once, outside the protobuf."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from hoistcheck.frontend.onnx import functions, weights
from hoistcheck.frontend.onnx.errors import ONNX_ERRORS, first_cause
from hoistcheck.frontend.onnx.external import DataFiles
from hoistcheck.frontend.onnx.repairs import typed_fields
from hoistcheck.support.errors import InputError
from hoistcheck.support.files import read_head

_PROTOBUF_LIMIT = 2**31
_DEFAULT_OPSET = 17
_DATA_FIELDS = ("raw_data", "float_data", "int32_data", "int64_data", "double_data", "uint64_data")


@dataclass(frozen=True)
class Source:
    """A model as its file gives it."""

    model: ir.Model
    weight_bytes: int
    data_files: tuple[Path, ...]


def read_model(path: Path) -> Source:
    """Reads a model and checks its tensors. External data is mapped, not copied."""
    proto, files = _parse(path), DataFiles(path)
    detached: dict[str, weights.Weight] = {}
    weight_bytes = sum(_detach(tensor, path, files, detached) for tensor in all_tensors(proto))
    # A copy of the skeleton lets go of the parser's arena, which still holds every weight.
    proto = onnx.ModelProto.FromString(proto.SerializeToString())
    inputs = {port.name: port for port in proto.graph.input}
    for port in proto.graph.output:
        if port.name in inputs and not port.HasField("type"):
            port.CopyFrom(inputs[port.name])  # Otherwise the input would lose its type.
    try:
        model = ir.serde.deserialize_model(proto)
        if "ai.onnx" in model.opset_imports:
            model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
        model.opset_imports.setdefault("", _DEFAULT_OPSET)
        if model.functions:
            functions.inline(model)
        _check_wiring(model)
    except ONNX_ERRORS as error:
        raise InputError(f"{path} is malformed: {first_cause(error)}. Export it again.") from None
    weights.attach(model, detached)
    model.graph.name = model.graph.name or "main"
    return Source(model, weight_bytes, files.paths)


def find_data_files(path: Path) -> tuple[Path, ...]:
    """Returns the files that hold a model's external data, without reading them."""
    files = DataFiles(path)
    return tuple(sorted({files.locate(t) for t in all_tensors(_parse(path)) if _is_external(t)}))


def _check_wiring(model: ir.Model) -> None:
    """Sorts the nodes, which some editors leave out of order, and finds reads of nothing."""
    for graph in model.graphs():
        for value in (*graph.outputs, *(value for node in graph for value in node.inputs)):
            if value is not None and not (
                value.producer() or value.is_initializer() or value.is_graph_input()
            ):
                raise ValueError(f"nothing produces tensor {value.name!r}")
    model.graph.sort()


def _parse(path: Path) -> onnx.ModelProto:
    read_head(path, "model")
    if path.stat().st_size >= _PROTOBUF_LIMIT:
        raise InputError(
            f"{path} is over 2 GB, the limit of an ONNX file. Save the model with external data."
        )
    proto = onnx.ModelProto()
    try:
        proto.ParseFromString(path.read_bytes())
    except DecodeError:
        proto.Clear()
    if not (proto.graph.output and proto.opset_import):
        raise InputError(
            f"{path} is not an ONNX model, or is cut off. Export or download it again."
        )
    if proto.graph.sparse_initializer:
        raise InputError(
            f"{path} has sparse initializers, which IREE cannot read. Store them dense."
        )
    return proto


def all_tensors(proto: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Yields every initializer and tensor attribute, in subgraphs and functions too."""

    def within(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.TensorProto]:
        for node in nodes:
            for attribute in node.attribute:
                if attribute.HasField("t"):
                    yield attribute.t
                if attribute.HasField("g"):
                    yield from attribute.g.initializer
                    yield from within(attribute.g.node)

    yield from proto.graph.initializer
    yield from within(proto.graph.node)
    for function in proto.functions:
        yield from within(function.node)
        yield from (default.t for default in function.attribute_proto if default.HasField("t"))


def _is_external(tensor: onnx.TensorProto) -> bool:
    return bool(tensor.data_location == onnx.TensorProto.EXTERNAL)


def _detach(
    tensor: onnx.TensorProto, path: Path, files: DataFiles, detached: dict[str, weights.Weight]
) -> int:
    """Moves a large tensor's data to `detached`, and a small one's inline. Returns its size."""
    if tensor.data_type == onnx.TensorProto.STRING:
        return sum(map(len, tensor.string_data))
    try:
        dtype, shape = ir.DataType(tensor.data_type), tuple(tensor.dims)
        size = weights.byte_count(dtype, shape)
        if min(shape, default=0) < 0:
            raise ValueError(f"its shape is {list(shape)}")
        if _is_external(tensor):
            data = files.read(tensor, size)
        elif tensor.HasField("raw_data"):
            data = np.frombuffer(tensor.raw_data, np.uint8)
        else:
            data = weights.typed_bytes(tensor)
        if data.size != size:
            raise ValueError(f"it has {data.size:,} bytes where its shape needs {size:,}")
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{path}: tensor {tensor.name!r} is malformed: {first_cause(error)}. "
            "Export the model again."
        ) from None
    if size > weights.SMALL_BYTES and not typed_fields.is_needed(tensor):
        weight = weights.Weight(data, dtype, shape, tensor.name)
        detached[str(weight.location)] = weight
        for field in (*_DATA_FIELDS, "external_data"):
            tensor.ClearField(field)
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=str(weight.location))
    elif _is_external(tensor):
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
        tensor.raw_data = data.tobytes()
    return size
