"""Inlines a model's local functions."""

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass


def inline(model: ir.Model) -> None:
    """Replaces each call with the function's nodes.

    A function may import another opset than the model. A node whose operator differs between the
    two keeps its own opset as its `version`, for the `opset` repair to raise.
    """
    for function in model.functions.values():
        own = function.opset_imports.get("", function.opset_imports.get("ai.onnx"))
        for node in function.all_nodes():
            if own and not node.domain and _differs(node.op_type, own, model.opset_imports[""]):
                node.version = own
        for domain, version in function.opset_imports.items():
            if domain != "ai.onnx":
                model.opset_imports.setdefault(domain, version)
        function.opset_imports.clear()
    domains = {function.domain for function in model.functions.values()}
    InlinePass()(model)
    model.functions.clear()
    for domain in domains - {"", *(node.domain for node in model.graph.all_nodes())}:
        model.opset_imports.pop(domain, None)


def _differs(op_type: str, one: int, other: int) -> bool:
    versions = {
        onnx.defs.get_schema(op_type, opset).since_version if onnx.defs.has(op_type, opset) else 0
        for opset in (one, other)
    }
    return len(versions) > 1
