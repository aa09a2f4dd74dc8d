"""A model under its own runtime, on one thread."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx.numpy_helper import from_array, to_array

Run = Callable[[Sequence[np.ndarray]], list[np.ndarray]]

_SHAKE, _LEAST_SHAKEN = 1e-6, 64


def open_peer(path: Path, *, optimized: bool) -> Run:
    """LiteRT always has its default delegate. Unoptimized, onnxruntime runs each node as it is."""
    return _litert(path) if path.suffix == ".tflite" else _onnxruntime(path, optimized)


def open_shaken(path: Path) -> Run:
    """Changes the inputs a little, and the weights of ONNX, since token ids cannot be changed."""
    if path.suffix == ".tflite":
        run = _litert(path)
    else:
        model = onnx.load(path)
        for each in model.graph.initializer:
            if each.data_type == onnx.TensorProto.FLOAT and math.prod(each.dims) >= _LEAST_SHAKEN:
                each.CopyFrom(from_array(_shaken(to_array(each)), each.name))
        run = _onnxruntime(model.SerializeToString(), False)
    return lambda arrays: run([_shaken(x) if x.dtype.kind == "f" else x for x in arrays])


def _shaken(x: np.ndarray) -> np.ndarray:
    """Moves each float that is no whole number as far as a layer's rounding would."""
    factors = np.random.default_rng(0).normal(1, _SHAKE, x.shape)
    return np.where(x == np.round(x), x, x * factors).astype(x.dtype)


def weight_bytes(path: Path) -> int:
    if path.suffix == ".tflite":
        from hoistcheck.frontend.tflite.reading import read_model as read_tflite

        model, _ = read_tflite(path, path.name)
        used = {tensor.buffer for graph in model.subgraphs for tensor in graph.tensors}
        return sum(len(data) for each in used if (data := model.buffers[each].data) is not None)
    from hoistcheck.frontend.onnx.reading import read_model

    return read_model(path).weight_bytes


def _onnxruntime(model: Path | bytes, optimized: bool) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model, options)
    names = [each.name for each in session.get_inputs()]
    return lambda arrays: session.run(None, dict(zip(names, arrays, strict=True)))


def _litert(path: Path) -> Run:
    from ai_edge_litert.interpreter import Interpreter

    interpreter, sized = Interpreter(str(path), num_threads=1), []
    inputs = [each["index"] for each in interpreter.get_input_details()]
    outputs = [each["index"] for each in interpreter.get_output_details()]

    def run(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        if sized != (shapes := [each.shape for each in arrays]):
            for port, shape in zip(inputs, shapes, strict=True):
                interpreter.resize_tensor_input(port, shape)
            interpreter.allocate_tensors()
            sized[:] = shapes
        for port, array in zip(inputs, arrays, strict=True):
            interpreter.set_tensor(port, array)
        interpreter.invoke()
        return list(map(interpreter.get_tensor, outputs))

    return run
