"""The whole jobs that run in the child process."""

from pathlib import Path

import onnx
import onnx_ir as ir

from hoistcheck.errors import InputError
from hoistcheck.frontend.onnx import weights
from hoistcheck.frontend.onnx.importing import write_bytecode
from hoistcheck.frontend.onnx.reading import find_data_files, read_model
from hoistcheck.frontend.onnx.records import Imported
from hoistcheck.frontend.options import OnnxOptions


def import_file(path: Path, options: OnnxOptions, output: Path) -> Imported:
    """Reads, repairs and imports a model."""
    source = read_model(path)
    model = source.model
    graph = model.graph
    name = graph.name = graph.name or "main"
    inputs = [value for value in graph.inputs if not value.is_initializer()]
    known = {str(d) for v in inputs for d in v.shape or () if not isinstance(d, int)}
    if unknown := options.dims.keys() - known:
        raise InputError(f"{path} has no dimension {min(unknown)!r}. It has: {sorted(known)}.")
    for value in (*inputs, *graph.outputs, *(v for node in graph for v in node.outputs)):
        if value.shape is not None:
            value.shape = ir.Shape([options.dims.get(str(d), d) for d in value.shape])
    for node in graph.all_nodes():
        node.name = node.name or f"{node.op_type}:{node.outputs[0].name}"
    proto = ir.serde.serialize_model(model)
    if options.prepare and model.opset_imports.get("", 17) < 17:
        proto = onnx.version_converter.convert_version(proto, 17)
    result = ir.serde.deserialize_model(onnx.shape_inference.infer_shapes(proto, data_prop=True))
    weights.attach(result, weights.by_location(model))
    write_bytecode(result, output)
    return Imported(
        changes=(),
        warnings=(),
        weight_bytes=source.weight_bytes,
        input_names=tuple(str(value.name) for value in inputs),
        output_names=tuple(str(value.name) for value in graph.outputs),
        data_files=source.data_files,
        function=name,
    )


def list_data_files(path: Path) -> tuple[Path, ...]:
    """Returns the files that hold a model's external data."""
    return find_data_files(path)
