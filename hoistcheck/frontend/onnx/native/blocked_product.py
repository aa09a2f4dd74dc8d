"""MatMulNBits as a call of one function for each shape of weight.

IREE's import takes about 10 ms for an operator, and spelling one node out takes fourteen. For a
language model, that would be half of the time that it takes to compile.
"""

import onnx_ir as ir
from onnx_ir import DataType

from hoistcheck.frontend.onnx import graphs, packing
from hoistcheck.frontend.onnx.editing import Builder, Session
from hoistcheck.frontend.onnx.graphs import attribute, operand, optional
from hoistcheck.frontend.onnx.native import calls
from hoistcheck.frontend.onnx.operators.tensors import plus, with_last_size


def lower(session: Session, node: ir.Node) -> None:
    """Replaces a node that `packed_matmul.suits_call` accepts."""
    build, bits = Builder(session, node), attribute(node, "bits", 4)
    rows, columns, block = (attribute(node, name) for name in ("N", "K", "block_size"))
    x, blocks = with_last_size(build, operand(node, 0), columns), columns // block
    inputs = {
        "x": x,
        "codes": build.reshape(operand(node, 1), [rows, blocks, block * bits // 8]),
        "scales": build.reshape(operand(node, 2), [rows, blocks]),
    }
    if (zeros := optional(node, 3)) is not None:
        zeros = build.reshape(zeros, [rows, -1])
        if zeros.dtype == DataType.UINT8:
            zeros = packing.unpacked(build, zeros, packing.field_type(bits), blocks)
        inputs["zeros"] = build.cast(zeros, graphs.dtype(x))
    result = calls.new_value(session, x, [*graphs.dims(x)[:-1], rows])
    calls.insert(session, node, "blocked_product", inputs, {"y": result}, bits=bits)
    build.replace(plus(build, result, optional(node, 5)))
