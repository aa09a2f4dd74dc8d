"""float64, which IREE narrows to float32 unless it is told not to.

A narrowed module still says that its ports are float64, and then misreads them. So a model with
such a port is compiled in float64 throughout, and any other is left to be narrowed.
"""

import onnx_ir as ir
from onnx_ir import DataType

from hoistcheck.frontend.onnx import graphs

_LIBRARY_CALLS = (
    *("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cos", "Cosh", "Sin", "Sinh", "Tan"),
    *("Celu", "Elu", "Gelu", "Mish", "Selu", "Sigmoid", "Softplus", "Tanh"),
    *(
        "Erf",
        "Exp",
        "Log",
        "Mod",
        "Pow",
        "LogSoftmax",
        "Softmax",
        "ReduceLogSum",
        "ReduceLogSumExp",
    ),
    *("GRU", "LSTM", "RNN", "SoftmaxCrossEntropyLoss"),
)
"""IREE's CPU modules link no math library for float64."""


def has_ports(model: ir.Model) -> bool:
    """Whether an input or output is float64."""
    ports = (*graphs.runtime_inputs(model.graph), *model.graph.outputs)
    return any(value.dtype == DataType.DOUBLE for value in ports)


def flags(model: ir.Model) -> tuple[str, ...]:
    """Returns the compiler flags that the model needs."""
    return ("--iree-input-demote-f64-to-f32=false",) if has_ports(model) else ()


def cause(node: ir.Node) -> str | None:
    """Says why a node of a model with such ports cannot be compiled, if it cannot."""
    is_double = any(value is not None and value.dtype == DataType.DOUBLE for value in node.inputs)
    if is_double and graphs.is_op(node, *_LIBRARY_CALLS):
        return "IREE has this operator in float32, but not in float64"
    return None
