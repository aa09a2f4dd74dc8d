"""From a graph to MLIR bytecode, through IREE's own importer."""

import warnings
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from iree.compiler import ir as mlir
from iree.compiler.extras import onnx_importer

from hoistcheck.artifacts.interface import ATTRIBUTE, Interface
from hoistcheck.frontend.onnx import graphs, inference, weights
from hoistcheck.frontend.onnx.errors import ONNX_ERRORS, first_cause
from hoistcheck.frontend.onnx.native import calls
from hoistcheck.frontend.onnx.operators.base import NATIVE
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


class _Importer(onnx_importer.NodeImporter):  # type: ignore[misc]
    """Also imports the nodes that carry a function written in MLIR, as calls of that function."""

    def import_all(self, func: bool = True) -> None:
        self._callees: dict[str, Any] = {}
        self._nv_map.update(zip(self._gi.input_map, self._b.arguments, strict=True))
        super().import_all(func)

    def import_node(self, node: onnx.NodeProto) -> None:
        if node.domain != NATIVE:
            return super().import_node(node)  # type: ignore[no-any-return]
        name, signature = self._callee(node)
        with mlir.InsertionPoint(self._b), mlir.Location.name(node.name):
            arguments = [
                mlir.Operation.create("torch_c.to_builtin_tensor", [kind], [self._nv_map[value]])
                for value, kind in zip(node.input, signature.inputs, strict=True)
            ]
            call = mlir.Operation.create(
                "util.call",
                signature.results,
                [argument.result for argument in arguments],
                {"callee": mlir.FlatSymbolRefAttr.get(name)},
            )
            for value, result in zip(node.output, call.results, strict=True):
                kind = self._cc.type_proto_to_type(self._gi.find_type_proto_for_name(value))
                back = mlir.Operation.create("torch_c.from_builtin_tensor", [kind], [result])
                self._nv_map[value] = back.result
        return None

    def _callee(self, node: onnx.NodeProto) -> tuple[str, Any]:
        """Returns the name and type of a node's function. Nodes with equal texts share one."""
        text = node.attribute[0].s.decode()
        if text not in self._callees:
            name = f"hoistcheck_{node.op_type}_{len(self._callees)}"
            parsed = mlir.Module.parse(text.replace(calls.OWN_NAME, f"@{name}"), self._c)
            *_, function = definitions = list(parsed.body.operations)
            for definition in definitions:
                self._m.regions[0].blocks[0].append(definition)
            self._callees[text] = name, mlir.TypeAttr(function.attributes["function_type"]).value
        return self._callees[text]  # type: ignore[no-any-return]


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
            importer = _Importer.define_function(info.main_graph, module, constants)
            # IREE's method makes its own class, whichever it is called on.
            importer = _Importer(
                info.main_graph,
                parent_op=importer._p,
                block=importer._b,
                context_cache=constants,
                module_op=module,
                module_cache=importer._mc,
            )
            importer.import_all()
        with context:
            _describe(module, model, interface)
        module.verify()
    except (onnx_importer.OnnxImportError, mlir.MLIRError, AssertionError, *ONNX_ERRORS) as error:
        raise graphs.MalformedError(f"IREE cannot import it: {first_cause(error)}") from None
    # Given a file object, MLIR would pass each weight through Python as a copy.
    with utf8_name(output) as name:
        module.write_bytecode(name)


def _describe(module: Any, model: ir.Model, interface: Interface) -> None:
    function = module.regions[0].blocks[0].operations[0]
    text = mlir.StringAttr.get(interface.to_text())
    function.attributes["iree.reflection"] = mlir.DictAttr.get({ATTRIBUTE: text})
    if names := inference.dimension_names(model):
        module.attributes["hoistcheck.dimensions"] = mlir.ArrayAttr.get(
            [mlir.StringAttr.get(name) for name in names]
        )
    if interface.max_context is not None:
        # Without this, IREE copies an argument before it lets anything write to it.
        consumed = {"iree.abi.consume": mlir.UnitAttr.get()}
        updated = {port.updates for port in interface.outputs}
        function.attributes["arg_attrs"] = mlir.ArrayAttr.get(
            [mlir.DictAttr.get(consumed if p.name in updated else {}) for p in interface.inputs]
        )
