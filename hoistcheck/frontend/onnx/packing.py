"""Unpacking 2-bit and 4-bit elements in the graph, so that they are stored packed.

The bytes are broadcast against a shift for each of their fields. That is elementwise work, which
the compiler can fuse into whatever reads the weight.
"""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from hoistcheck.frontend.onnx import graphs, weights
from hoistcheck.frontend.onnx.editing import Builder

_FIELDS = {2: DataType.UINT2, 4: DataType.UINT4, 8: DataType.UINT8}


def field_type(bits: int) -> DataType:
    """Returns the type of the elements that onnxruntime's operators pack into uint8."""
    if bits not in _FIELDS:
        raise graphs.MalformedError(f"it has {bits}-bit elements")
    return _FIELDS[bits]


def as_bytes(build: Builder, source: ir.Value, shape: Sequence[int]) -> ir.Value:
    """Returns a uint8 constant over the very bytes of the constant `source`."""
    tensor = graphs.constant_tensor(source)
    if tensor is None:
        raise graphs.MalformedError(f"{source.name!r} is not a constant")
    data = weights.from_bytes(weights.raw_bytes(tensor), DataType.UINT8, shape)
    return build.tensor(data, source=source)


def unpacked_constant(build: Builder, source: ir.Value) -> ir.Value:
    """Returns the elements of a sub-byte constant, computed from its packed bytes."""
    dtype = graphs.dtype(source)
    shape = [size or 0 for size in graphs.dims(source)]
    per_byte = 8 // dtype.bitwidth
    if shape[-1] % per_byte == 0:
        packed = as_bytes(build, source, [*shape[:-1], shape[-1] // per_byte])
        return unpacked(build, packed, dtype, shape[-1])
    axis = next((axis for axis, size in enumerate(shape) if size % per_byte == 0), None)
    if axis is None:
        packed = as_bytes(build, source, [weights.byte_count(dtype, shape)])
        return build.reshape(unpacked(build, packed, dtype, math.prod(shape)), shape)
    return unpacked(build, _repacked(build, source, axis), dtype, shape[axis], axis=axis)


def _repacked(build: Builder, source: ir.Value, axis: int) -> ir.Value:
    """Packs along another axis a constant whose rows end within a byte. Unpacking then fuses."""
    elements, bits = graphs.constant(source), graphs.dtype(source).bitwidth
    assert elements is not None
    fields, per_byte = np.moveaxis(elements.view(np.uint8), axis, 0), 8 // bits
    packed = np.zeros_like(fields[::per_byte])
    for index in range(per_byte):
        packed |= (fields[index::per_byte] & (1 << bits) - 1) << index * bits
    return build.tensor(weights.from_array(np.moveaxis(packed, 0, axis)), source=source)


def unpacked(
    build: Builder,
    packed: ir.Value,
    dtype: DataType,
    count: int,
    *,
    axis: int = -1,
    high_first: bool = False,
) -> ir.Value:
    """Returns the first `count` elements along an axis: as bytes, or floats for float4."""
    bits = dtype.bitwidth
    shape = graphs.dims(packed)
    axis = graphs.axis_of(axis, len(shape))
    if bits == 8:
        return build.slice(packed, axis, 0, count)
    before, size, after = shape[:axis], shape[axis], shape[axis + 1 :]
    if size is None or size * 8 // bits < count:
        raise graphs.MalformedError(f"{packed.name!r} is too small for {count} elements a row")
    shifts = np.arange(0, 8, bits)[:: 1 if high_first else -1].reshape(-1, *[1] * len(after))
    fields = build.op("Unsqueeze", packed, build.const([axis + 1]))
    fields = build.op("BitShift", fields, build.const(shifts, DataType.UINT8), direction="LEFT")
    is_signed = dtype.is_integer() and dtype.is_signed()
    if is_signed:
        # The sum wraps, which flips the sign bit: the field then counts up from the type's minimum.
        fields = build.apply("Add", fields, 128)
    fields = build.op("BitShift", fields, build.const(8 - bits, DataType.UINT8), direction="RIGHT")
    if is_signed:
        fields = build.apply("Add", build.cast(fields, DataType.INT8), dtype.min)
    elif dtype == DataType.FLOAT4E2M1:
        fields = _float4(build, build.cast(fields, DataType.FLOAT))
    return build.slice(build.reshape(fields, [*before, size * 8 // bits, *after]), axis, 0, count)


def _float4(build: Builder, code: ir.Value) -> ir.Value:
    """Codes 0 to 7 stand for 0, 0.5, 1, 1.5, 2, 3, 4, 6: the highest of three straight lines."""
    negative = build.op("Floor", build.apply("Mul", code, 1 / 8))
    low = build.op("Sub", code, build.apply("Mul", negative, 8))
    magnitude = build.op(
        "Max",
        build.apply("Mul", low, 0.5),
        build.apply("Sub", low, 2),
        build.apply("Sub", build.apply("Mul", low, 2), 8),
    )
    return build.op("Mul", magnitude, build.apply("Add", build.apply("Mul", negative, -2), 1))
