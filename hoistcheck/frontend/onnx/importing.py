"""From a graph to MLIR bytecode, through IREE's own importer."""

import warnings
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from iree.compiler import ir as mlir
from iree.compiler.extras import onnx_importer

from hoistcheck.artifacts.interface import ATTRIBUTE, Interface
from hoistcheck.frontend.onnx import graphs, weights
from hoistcheck.frontend.onnx.errors import ONNX_ERRORS, first_cause
from hoistcheck.support.files import utf8_name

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


def write_bytecode(model: ir.Model, interface: Interface, output: Path) -> None:
    """Writes the model in the torch-onnx dialect, each op located by its node's name."""
    context = mlir.Context()
    # MLIR's threads are shared by all contexts, and a forked worker has none of them.
    context.enable_multithreading(False)
    info = onnx_importer.ModelInfo(ir.serde.serialize_model(model))
    module = info.create_module(context=context).operation
    constants = _Constants(context, weights.by_location(model))
    try:
        with warnings.catch_warnings():
            # It warns of every unused result that has no type.
            warnings.simplefilter("ignore")
            onnx_importer.NodeImporter.define_function(
                info.main_graph, module, constants
            ).import_all()
        with context:
            _describe(module, interface)
        module.verify()
    except (onnx_importer.OnnxImportError, mlir.MLIRError, AssertionError, *ONNX_ERRORS) as error:
        raise graphs.MalformedError(f"IREE cannot import it: {first_cause(error)}") from None
    # Given a file object, MLIR would pass each weight through Python as a copy.
    with utf8_name(output) as name:
        module.write_bytecode(name)


def _describe(module: Any, interface: Interface) -> None:
    function = module.regions[0].blocks[0].operations[0]
    text = mlir.StringAttr.get(interface.to_text())
    function.attributes["iree.reflection"] = mlir.DictAttr.get({ATTRIBUTE: text})
