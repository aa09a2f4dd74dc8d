"""From a graph to MLIR bytecode, through IREE's own importer."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from iree.compiler import ir as mlir
from iree.compiler.extras import onnx_importer

from hoistcheck.frontend.onnx import weights

_ALIGNMENT = 8


class _Constants(onnx_importer.ContextCache):  # type: ignore[misc]
    """Hands MLIR a view of each weight, where IREE's importer would want it in the protobuf."""

    def __init__(self, context: Any, detached: dict[str, weights.Weight]) -> None:
        super().__init__(context)
        self._detached = detached

    def tensor_proto_to_attr(self, tensor: onnx.TensorProto) -> Any:
        if not tensor.external_data:
            return super().tensor_proto_to_attr(tensor)
        data = self._detached[tensor.external_data[0].value].data
        if data.ctypes.data % _ALIGNMENT:
            data = np.array(data)
        return mlir.DenseResourceElementsAttr.get_from_buffer(
            data,
            self._sanitize_name(tensor.name),
            self.tensor_proto_to_builtin_type(tensor),
            alignment=_ALIGNMENT,
        )


def write_bytecode(model: ir.Model, output: Path) -> None:
    """Writes the model in the torch-onnx dialect, each op located by its node's name."""
    context = mlir.Context()
    info = onnx_importer.ModelInfo(ir.serde.serialize_model(model))
    module = info.create_module(context=context).operation
    constants = _Constants(context, weights.by_location(model))
    onnx_importer.NodeImporter.define_function(info.main_graph, module, constants).import_all()
    module.verify()
    with output.open("wb") as file:
        module.write_bytecode(file)
