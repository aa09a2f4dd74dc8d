"""The ways in which ONNX's libraries refuse a model."""

import onnx
import onnx_ir as ir

ONNX_ERRORS = (
    IndexError,
    RuntimeError,
    ValueError,
    ir.passes.PassError,
    ir.passes.PreconditionError,
    ir.serde.SerdeError,
    onnx.checker.ValidationError,
    onnx.defs.SchemaError,
    onnx.shape_inference.InferenceError,
    onnx.version_converter.ConvertError,
)


def first_cause(error: BaseException) -> str:
    """Returns the first line of what lies at the bottom of a chain of exceptions."""
    while error.__cause__ is not None:
        error = error.__cause__
    line = (str(error).strip() or type(error).__name__).splitlines()[0]
    # A failed assertion in ONNX's C++ starts with a source path and the condition.
    return line.rpartition("` failed: ")[2][:300].rstrip(". ")
