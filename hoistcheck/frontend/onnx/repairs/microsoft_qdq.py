"""Moves onnxruntime's own QuantizeLinear and DequantizeLinear to the standard domain.

Its quantizer writes them for 4-bit and 16-bit types before opset 21. They mean the same.
"""

import onnx_ir as ir

from hoistcheck.frontend.onnx import graphs
from hoistcheck.frontend.onnx.editing import Builder


def rewrite(node: ir.Node, build: Builder) -> str | None:
    """Changes a node's domain. Later repairs deal with types that the opset does not allow."""
    if not graphs.is_op(node, "QuantizeLinear", "DequantizeLinear", domain=graphs.MICROSOFT):
        return None
    node.domain = ""
    return f"{graphs.MICROSOFT} {node.op_type} -> the standard one"
