"""Quantization as plain arithmetic: lining scales and zero points up with their tensor.

A blocked tensor is reshaped so that each block has an axis of its own. Its scales then broadcast,
and are never stored at the tensor's size.
"""

from collections.abc import Callable, Sequence

import onnx_ir as ir
from onnx_ir import DataType

from hoistcheck.frontend.onnx import graphs
from hoistcheck.frontend.onnx.editing import Builder

Formula = Callable[..., ir.Value]
"""Elementwise arithmetic on a tensor, a scale and perhaps a zero point."""


def dequantized(
    build: Builder,
    source: ir.Value,
    scale: ir.Value,
    zero: ir.Value | None,
    *,
    axis: int,
    block: int | None,
    result_type: DataType,
) -> ir.Value:
    """Returns (source - zero) * scale. `apply` says what `axis` and `block` mean."""
    # Half precision holds the difference of two bytes exactly, so the product rounds only once.
    is_small = graphs.dtype(source).is_integer() and graphs.dtype(source).bitwidth <= 8
    is_half = is_small and scale.dtype == result_type == DataType.FLOAT16
    real = DataType.FLOAT16 if is_half else DataType.FLOAT

    def formula(steps: ir.Value, scale: ir.Value, zero: ir.Value | None = None) -> ir.Value:
        return build.op("Mul", steps if zero is None else build.op("Sub", steps, zero), scale)

    inputs = [source, scale] if zero is None or graphs.is_zero(zero) else [source, scale, zero]
    reals = [build.cast(value, real) for value in inputs]
    return build.cast(apply(build, formula, reals, axis, block), result_type)


def apply(
    build: Builder, formula: Formula, inputs: Sequence[ir.Value], axis: int, block: int | None
) -> ir.Value:
    """Applies `formula` to a tensor and its parameters.

    Those hold one element, or one for each `block` indices of `axis`. With a `block` of 0 they are
    vectors along `axis`, and with None they broadcast as they are.
    """
    source, *parameters = inputs
    if block is None:
        return formula(source, *parameters)
    if all(map(graphs.is_single, parameters)):
        return formula(source, *(build.reshape(each, []) for each in parameters))
    shape = graphs.dims(source)
    axis = graphs.axis_of(axis, len(shape))
    if block < 0:
        raise graphs.MalformedError(f"its block size is {block}")
    if block == 0:
        return formula(source, *(_along(build, each, axis, shape) for each in parameters))
    size = shape[axis]
    for each in parameters:
        _check_blocks(each, shape, axis, block)
    if size is not None and size <= block:
        return formula(source, *parameters)
    if size is None or None in shape[axis:] or size % block:
        return formula(source, *(_spread(build, each, source, axis, block) for each in parameters))
    return _by_blocks(build, formula, inputs, axis, block)


def _along(build: Builder, vector: ir.Value, axis: int, shape: list[int | None]) -> ir.Value:
    if graphs.is_single(vector):
        return build.reshape(vector, [])
    sizes = graphs.dims(vector)
    if len(sizes) != 1 or (None not in (sizes[0], shape[axis]) and sizes[0] != shape[axis]):
        raise graphs.MalformedError(f"{sizes} scales do not fit axis {axis} of {shape}")
    return build.reshape(vector, [*sizes, *[1] * (len(shape) - axis - 1)])


def _check_blocks(parameter: ir.Value, shape: list[int | None], axis: int, block: int) -> None:
    if graphs.is_single(parameter) and not graphs.dims(parameter):
        return
    size, sizes = shape[axis], graphs.dims(parameter)
    if len(sizes) != len(shape) or (size and sizes[axis] not in (None, -(-size // block))):
        raise graphs.MalformedError(
            f"{sizes} scales do not fit blocks of {block} on axis {axis} of {shape}"
        )


def _by_blocks(
    build: Builder, formula: Formula, inputs: Sequence[ir.Value], axis: int, block: int
) -> ir.Value:
    source, *parameters = inputs
    shape = graphs.dims(source)
    before, size, after = shape[:axis], shape[axis], shape[axis + 1 :]
    assert size is not None
    own_axis = build.const([axis + 1])
    result = formula(
        build.reshape(source, [*before, size // block, block, *after]),
        *(build.op("Unsqueeze", p, own_axis) if graphs.dims(p) else p for p in parameters),
    )
    return build.reshape(result, shape)


def _spread(
    build: Builder, parameter: ir.Value, source: ir.Value, axis: int, block: int
) -> ir.Value:
    """For a short last block, or dynamic sizes: looks up the block of each index.

    The look-up fuses with the arithmetic. Padding to whole blocks would not: it leaves the whole
    widened tensor in scratch memory.
    """
    if not graphs.dims(parameter):
        return parameter
    size = graphs.dims(source)[axis]
    if size is None:
        end = build.op("Gather", build.op("Shape", source), build.const(axis))
    else:
        end = build.const(size)
    blocks = build.apply("Div", build.op("Range", build.const(0), end, build.const(1)), block)
    return build.op("Gather", parameter, blocks, axis=axis)
