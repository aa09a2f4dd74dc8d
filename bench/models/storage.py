"""Ways to store a float model's weights compactly. Each returns a new model.

A weight is a float initializer that a MatMul, Gemm, Conv or Gather takes as its matrix, filter or
table. Biases and normalization parameters stay f32.
"""

import tempfile
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from bench.models.originals import Feed, Original

_BLOCK = 32


@dataclass(frozen=True)
class _Stored:
    """A weight as the op that widens it, with that op's constant operands by role."""

    op_type: str
    operands: dict[str, NDArray[Any]]
    attributes: dict[str, Any]


def float16(original: Original) -> ModelProto:
    """Stores each weight as f16 behind a Cast."""

    def store(weight: NDArray[np.float32], _channel_axis: int) -> _Stored:
        return _Stored("Cast", {"f16": weight.astype(np.float16)}, {"to": TensorProto.FLOAT})

    return _replace_weights(original.model, store)


def int8(original: Original) -> ModelProto:
    """Stores each weight as symmetric i8, one scale a channel, behind a DequantizeLinear."""

    def store(weight: NDArray[np.float32], channel_axis: int) -> _Stored:
        others = tuple(axis for axis in range(weight.ndim) if axis != channel_axis)
        levels, scale = _quantize(weight, others, 127)
        operands: Feed = {"quantized": levels, "scale": scale.ravel()}
        return _Stored("DequantizeLinear", operands, {"axis": channel_axis})

    return _replace_weights(original.model, store)


def int4(original: Original) -> ModelProto:
    """Stores each matrix as symmetric i4, one scale a block, behind a DequantizeLinear."""

    def store(weight: NDArray[np.float32], channel_axis: int) -> _Stored:
        axis = 1 - channel_axis
        blocks = weight.reshape(*weight.shape[:axis], -1, _BLOCK, *weight.shape[axis + 1 :])
        levels, scale = _quantize(blocks, (axis + 1,), 7)
        operands = {
            "quantized": levels.reshape(weight.shape).astype(ml_dtypes.int4),
            "scale": scale.squeeze(axis + 1),
        }
        return _Stored("DequantizeLinear", operands, {"axis": axis, "block_size": _BLOCK})

    model = onnx.version_converter.convert_version(original.model, 21)
    model.ir_version = helper.find_min_ir_version_for(model.opset_import)
    return _replace_weights(model, store)


def matmul_nbits(original: Original, **options: int) -> ModelProto:
    """Applies onnxruntime's 4-bit quantizer with some options. It leaves Gather tables f32."""
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(deepcopy(original.model), **options)
    quantizer.process()
    quantizer.model.topological_sort()
    model: ModelProto = quantizer.model.model
    return model


def qdq(
    original: Original, *, op_types: list[str] | None = None, per_channel: bool = False
) -> ModelProto:
    """Applies onnxruntime's static quantizer, which makes weights and activations i8."""
    from onnxruntime.quantization import QuantFormat, quantize_static

    samples = iter(original.samples[1:])

    class Calibration:
        def get_next(self) -> Feed | None:
            return next(samples, None)

    with tempfile.TemporaryDirectory(prefix="hoistcheck-bench-") as folder:
        source, result = Path(folder, "float.onnx"), Path(folder, "qdq.onnx")
        onnx.save(original.model, source)
        quantize_static(
            source,
            result,
            Calibration(),
            quant_format=QuantFormat.QDQ,
            op_types_to_quantize=op_types,
            per_channel=per_channel,
        )
        return onnx.load(result)


def _quantize(
    values: NDArray[np.float32], axes: tuple[int, ...], top: int
) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    """Returns levels from -top to top, and the scales that elements share along `axes`."""
    scale = np.maximum(np.abs(values).max(axes, keepdims=True) / top, np.float32(1e-12))
    return np.rint(values / scale).astype(np.int8), scale


def _replace_weights(
    source: ModelProto, store: Callable[[NDArray[np.float32], int], _Stored]
) -> ModelProto:
    """Each widening op takes its weight's name, so a tied weight is still stored once."""
    model = deepcopy(source)
    graph = model.graph
    graph.ClearField("node")
    graph.ClearField("initializer")
    pending = {tensor.name: tensor for tensor in source.graph.initializer}
    for node in source.graph.node:
        name, channel_axis = _weight_operand(node) or ("", 0)
        tensor = pending.get(name)
        if tensor is not None and tensor.data_type == TensorProto.FLOAT and len(tensor.dims) > 1:
            stored = store(numpy_helper.to_array(pending.pop(name)), channel_axis)
            operands = [
                numpy_helper.from_array(array, f"{name}_{role}")
                for role, array in stored.operands.items()
            ]
            graph.initializer.extend(operands)
            inputs = [operand.name for operand in operands]
            label = f"{name}_{stored.op_type}"
            graph.node.append(
                helper.make_node(stored.op_type, inputs, [name], label, **stored.attributes)
            )
    graph.node.extend(source.graph.node)
    graph.initializer.extend(pending.values())
    return model


def _weight_operand(node: NodeProto) -> tuple[str, int] | None:
    """Returns the operand that may be a weight, and its axis of output channels or table rows."""
    match node.op_type:
        case "Gather":
            return node.input[0], 0
        case "Conv":
            return node.input[1], 0
        case "MatMul":
            return node.input[1], 1
        case "Gemm":
            transposed = any(each.name == "transB" and each.i for each in node.attribute)
            return node.input[1], 0 if transposed else 1
    return None
