"""Small pieces of graph that several operators need. They work for dynamic sizes too."""

import onnx_ir as ir
from onnx_ir import DataType

from hoistcheck.frontend.onnx import graphs
from hoistcheck.frontend.onnx.editing import Builder


def fixed_size(value: ir.Value, axis: int) -> int:
    """Returns a size that the operator cannot be compiled without."""
    sizes = graphs.dims(value)
    size = sizes[graphs.axis_of(axis, len(sizes))]
    if size is None:
        raise graphs.UnsupportedError(
            f"axis {axis} of {value.name!r} is dynamic. Fix its size with --dim."
        )
    return size


def size_of(build: Builder, value: ir.Value, axis: int) -> ir.Value:
    """Returns the size of an axis, as an int64 scalar."""
    if (size := graphs.dims(value)[axis]) is not None:
        return build.const(size)
    return build.op("Gather", build.op("Shape", value), build.const(axis % len(graphs.dims(value))))


def counting(build: Builder, end: ir.Value) -> ir.Value:
    """Returns 0, 1, ... up to the scalar `end`."""
    return build.op("Range", build.const(0), end, build.const(1))


def unsqueezed(build: Builder, value: ir.Value, *axes: int) -> ir.Value:
    """Returns `value` with new axes of size 1."""
    return build.op("Unsqueeze", value, build.const(axes))


def widened(build: Builder, value: ir.Value) -> ir.Value:
    """Returns 16-bit floats as float32, in which onnxruntime computes these operators."""
    return value if value.dtype == DataType.DOUBLE else build.cast(value, DataType.FLOAT)


def plus(build: Builder, value: ir.Value, term: ir.Value | None) -> ir.Value:
    """Adds a term that may be left out."""
    if term is None:
        return value
    return build.op("Add", value, build.cast(term, graphs.dtype(value)))


def scaled(build: Builder, value: ir.Value, factor: float) -> ir.Value:
    """Multiplies by a number."""
    return value if factor == 1 else build.apply("Mul", value, factor)


def reduced(build: Builder, op_type: str, value: ir.Value, *axes: int) -> ir.Value:
    """Applies ReduceMean or ReduceMax, keeping the axes."""
    if build.session.opset < 18:
        return build.op(op_type, value, axes=list(axes))
    return build.op(op_type, value, build.const(axes))


def split_heads(build: Builder, value: ir.Value, heads: int) -> ir.Value:
    """[batch, length, heads * size] to [batch, length, heads, size]."""
    width = fixed_size(value, 2)
    if heads < 1 or width % heads:
        raise graphs.MalformedError(f"a width of {width} does not divide into {heads} heads")
    return build.reshape(value, [None, None, heads, width // heads])


def merge_heads(build: Builder, value: ir.Value) -> ir.Value:
    """[batch, length, heads, size] to [batch, length, heads * size]."""
    return build.reshape(value, [None, None, fixed_size(value, 2) * fixed_size(value, 3)])


def swap_heads(build: Builder, value: ir.Value) -> ir.Value:
    """Exchanges the axes of length and heads."""
    return build.transpose(value, [0, 2, 1, 3])


def with_last_size(build: Builder, value: ir.Value, size: int) -> ir.Value:
    """Returns a value whose last size its consumer fixes, with that size in its type.

    An input of the model is changed itself, so that a call with another size is refused.
    """
    *leading, last = graphs.dims(value)
    if last is not None and last != size:
        raise graphs.MalformedError(f"the last size of {value.name!r} is {last}, not {size}")
    if value.shape is not None and value.is_graph_input():
        value.shape = ir.Shape([*value.shape[:-1], size])
    return build.reshape(value, [*leading, size])
