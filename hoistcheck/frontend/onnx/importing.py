"""From a graph to MLIR bytecode, through IREE's own importer."""

import warnings
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from iree.compiler import ir as mlir
from iree.compiler.extras import onnx_importer

from hoistcheck.frontend.onnx import graphs, weights
from hoistcheck.frontend.onnx.errors import ONNX_ERRORS, first_cause

_ALIGNMENT = 8


class _Constants(onnx_importer.ContextCache):  # type: ignore[misc]
    """Hands MLIR a view of each weight, where IREE's importer would want it in the protobuf."""

    def __init__(self, context: Any, detached: dict[str, weights.Weight]) -> None:
        super().__init__(context)
        self._detached = detached

    def tensor_proto_to_attr(self, tensor: onnx.TensorProto) -> Any:
        if not tensor.external_data:
            return super().tensor_proto_to_attr(tensor)
        return mlir.DenseResourceElementsAttr.get_from_buffer(
            self._detached[tensor.external_data[0].value].data,
            self._sanitize_name(tensor.name),
            self.tensor_proto_to_builtin_type(tensor),
            alignment=_ALIGNMENT,
        )


def write_bytecode(model: ir.Model, output: Path) -> None:
    """Writes the model in the torch-onnx dialect, each op located by its node's name."""
    _check_types(model)
    context = mlir.Context()
    info = onnx_importer.ModelInfo(ir.serde.serialize_model(model))
    module = info.create_module(context=context).operation
    constants = _Constants(context, weights.by_location(model))
    try:
        with warnings.catch_warnings():
            # It warns of every unused result that has no type.
            warnings.simplefilter("ignore")
            importer = onnx_importer.NodeImporter.define_function(
                info.main_graph, module, constants
            )
            importer.import_all()
        module.verify()
    except (onnx_importer.OnnxImportError, mlir.MLIRError, AssertionError, *ONNX_ERRORS) as error:
        raise graphs.MalformedError(f"IREE cannot import it: {first_cause(error)}") from None
    # Given a file object, MLIR would pass each weight through Python as a copy.
    module.write_bytecode(str(output))


def _check_types(model: ir.Model) -> None:
    """Says where the trouble starts. The compiler would complain of some later node, or crash."""
    for value in graphs.values(model):
        node = value.producer()
        if value.type is None and (value.uses() or value.is_graph_output()):
            raise graphs.MalformedError(_untyped(value, node))
        if value.dtype is not None and value.dtype not in onnx_importer.ELEM_TYPE_TO_IR_TYPE_CB:
            raise graphs.MalformedError(
                f"tensor {value.name!r} is {graphs.type_name(value.dtype)}, a type that IREE lacks"
            )


def _untyped(value: ir.Value, node: ir.Node | None) -> str:
    if node is None:
        return f"input {value.name!r} has no type"
    operator = f"{node.domain}.{node.op_type}".lstrip(".")
    return (
        f"the result of node {node.name!r} ({operator}) has no type: "
        "the operator is unknown, or its inputs do not fit it"
    )
