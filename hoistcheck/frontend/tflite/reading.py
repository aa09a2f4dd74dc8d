"""From a .tflite file to the schema's objects, and from those to plain records."""

import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import NDArray

from hoistcheck.frontend.tflite.graph import Entry, Graph, Operator, Quantization, Tensor
from hoistcheck.frontend.tflite.sparse import densified
from hoistcheck.support.errors import InputError


def _names(enumeration: type) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if isinstance(code, int)}


_OPERATORS = _names(schema.BuiltinOperator)
_TYPES = _names(schema.TensorType)
_PLAIN = "FLOAT16 FLOAT32 FLOAT64 INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64 BOOL"
_DTYPES: dict[str, np.dtype[Any]] = {
    **{name: np.dtype(name.lower()) for name in _PLAIN.split()},
    **{
        name: np.dtype(getattr(ml_dtypes, name.lower()))
        for name in ("BFLOAT16", "INT2", "INT4", "UINT4")
    },
    # A variable's handle. Only its identity matters.
    "RESOURCE": np.dtype(object),
}
MEDIAPIPE_TRANSPOSE = "Convolution2DTransposeBias"
"""A custom operator that LiteRT's default delegate has."""
_HYBRID = ("CONV_2D", "EMBEDDING_LOOKUP", "FULLY_CONNECTED")
_MOST_NAMED = 3
_QUANTIZED_DIMENSION_FIELD = 16


def read_model(path: Path, label: str) -> tuple[Any, bytes]:
    """Returns the schema's `ModelT` and the bytes for LiteRT. Refuses what can never work."""
    content = path.read_bytes()
    with damage_reported(label, content):
        content = _with_valid_axes(content)
        model = schema.ModelT.InitFromPackedBuf(content, 0)
        for buffer in model.buffers:
            # A model of over 2 GB keeps its weights after the flatbuffer.
            if buffer.offset > 1:
                buffer.data = np.frombuffer(content, np.uint8, buffer.size, buffer.offset)
        _fill_gaps(model)
        obstacles = list(_obstacles(model))
    if obstacles:
        raise InputError(f"{label} cannot be compiled. {' '.join(obstacles)}")
    return model, content


@contextmanager
def damage_reported(label: str, content: bytes) -> Iterator[None]:
    """Within this context, an offset or a number that leads nowhere is the file's fault."""
    try:
        yield
    except (struct.error, AttributeError, LookupError, TypeError, ValueError):
        raise InputError(
            f"{label} is a TFLite file that is cut off or damaged ({len(content):,} bytes). "
            "Download or export it again."
        ) from None


def _with_valid_axes(content: bytes) -> bytes:
    """Old converters gave a bias its filter's quantized axis, which LiteRT no longer accepts."""
    root, stale = schema.Model.GetRootAs(content), []
    for subgraph in map(root.Subgraphs, range(root.SubgraphsLength())):
        for tensor in map(subgraph.Tensors, range(subgraph.TensorsLength())):
            given = tensor.Quantization()
            if given and given.QuantizedDimension() and tensor.ShapeLength() == 1:
                stale.append(given._tab.Pos + given._tab.Offset(_QUANTIZED_DIMENSION_FIELD))
    if not stale:
        return content
    patched = bytearray(content)
    for position in stale:
        struct.pack_into("<i", patched, position, 0)
    return bytes(patched)


def _fill_gaps(model: Any) -> None:
    """An absent vector becomes an empty list, and a tensor without a name gets its number."""
    if not model.subgraphs:
        raise ValueError
    for subgraph in model.subgraphs:
        subgraph.tensors, subgraph.operators = subgraph.tensors or [], subgraph.operators or []
        for part in (subgraph, *subgraph.operators):
            part.inputs, part.outputs = _integers(part.inputs), _integers(part.outputs)
        for number, tensor in enumerate(subgraph.tensors):
            tensor.name = _text(tensor.name) or f"tensor_{number}"
            tensor.shape = _integers(tensor.shape)
            tensor.shapeSignature = _integers(tensor.shapeSignature)


def _integers(vector: Any) -> list[int]:
    return [] if vector is None else [int(number) for number in vector]


def _text(name: bytes | None) -> str:
    return (name or b"").decode(errors="replace")


def kind_of(model: Any, operator: Any) -> str:
    code = model.operatorCodes[operator.opcodeIndex]
    number = max(code.builtinCode, code.deprecatedBuiltinCode)
    if number == schema.BuiltinOperator.CUSTOM and _text(code.customCode) == MEDIAPIPE_TRANSPOSE:
        return MEDIAPIPE_TRANSPOSE
    return _OPERATORS.get(number, f"builtin operator {number}")


def _obstacles(model: Any) -> Iterable[str]:
    custom: dict[str, None] = {}
    tensors = defaultdict(list)
    for subgraph in model.subgraphs:
        for operator in subgraph.operators:
            if kind_of(model, operator) == "CUSTOM":
                custom[_text(model.operatorCodes[operator.opcodeIndex].customCode)] = None
        for tensor in subgraph.tensors:
            if form := _unsupported_form(tensor):
                tensors[form].append(tensor.name)
    if flex := [name for name in custom if name.startswith("Flex")]:
        yield (
            f"It has Flex operators, which need TensorFlow: {', '.join(flex)}. "
            "Export it without SELECT_TF_OPS."
        )
    if others := [name for name in custom if not name.startswith("Flex")]:
        yield (
            f"It has custom operators, whose code is not in the file: {', '.join(others)}. "
            "Export it with builtin operators only."
        )
    for form, names in tensors.items():
        more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
        shown = ", ".join(map(repr, names[:_MOST_NAMED]))
        yield f"It has {form}: {shown}{more}. Export it without them."


def _unsupported_form(tensor: Any) -> str | None:
    type_ = _TYPES.get(tensor.type, "unknown")
    if type_ not in _DTYPES:
        return f"tensors of type {type_.lower()}"
    given = tensor.quantization
    if given and given.detailsType not in (0, schema.QuantizationDetails.BlockwiseQuantization):
        return "tensors that are quantized in a custom way, or along several axes"
    if getattr(tensor, "externalBuffer", 0):
        return "weights in another file"
    return None


def find_entries(model: Any) -> list[Entry]:
    """Returns a function for each signature. An only one is called `main`, as IREE's tools like."""
    definitions = model.signatureDefs or []
    if not definitions:
        graph = model.subgraphs[0]
        names = (_port_names(graph, ports, None) for ports in (graph.inputs, graph.outputs))
        return [Entry("main", 0, None, *names)]
    entries = []
    for each in definitions:
        graph, key = model.subgraphs[each.subgraphIndex], _text(each.signatureKey)
        inputs = _port_names(graph, graph.inputs, each.inputs)
        outputs = _port_names(graph, graph.outputs, each.outputs)
        function = key if len(definitions) > 1 else "main"
        entries.append(Entry(function, each.subgraphIndex, key, inputs, outputs))
    return entries


def _port_names(subgraph: Any, ports: list[int], signature: Any) -> tuple[str, ...]:
    names = {port.tensorIndex: _text(port.name) for port in signature or ()}
    return tuple(names.get(port) or subgraph.tensors[port].name for port in ports)


def read_graph(model: Any, index: int) -> Graph:
    subgraph = model.subgraphs[index]
    # Some exporters leave sample values in the buffers of tensors that a call computes.
    computed = {*subgraph.inputs, *(n for each in subgraph.operators for n in each.outputs)}
    _sign_hybrid_weights(model, subgraph)
    tensors = []
    for number, each in enumerate(subgraph.tensors):
        stored = None if number in computed else _data(each, model.buffers[each.buffer].data)
        tensors.append(_tensor(each, stored))
    for number, each in enumerate(subgraph.tensors):
        if each.quantization and each.quantization.detailsType:
            blocks = _blocks(tensors[number].shape, each.quantization.details, tensors)
            tensors[number] = replace(tensors[number], quantization=blocks)
    operators = (
        Operator(
            kind_of(model, each),
            tuple(tensors[number] if number >= 0 else None for number in each.inputs),
            tuple(tensors[number] for number in each.outputs),
            _options(model, each),
        )
        for each in subgraph.operators
    )
    inputs, outputs = ([tensors[n] for n in ports] for ports in (subgraph.inputs, subgraph.outputs))
    return Graph(tuple(inputs), tuple(outputs), tuple(operators))


def _options(model: Any, operator: Any) -> Any:
    if kind_of(model, operator) != MEDIAPIPE_TRANSPOSE:
        return operator.builtinOptions or operator.builtinOptions2
    # These are the bytes of a C struct, in which the paddings count from 1.
    padding, across, down = np.frombuffer(bytes(operator.customOptions), "<i4", 3).tolist()
    return schema.TransposeConvOptionsT(padding - 1, across, down)


def _blocks(shape: tuple[int, ...], details: Any, tensors: Sequence[Tensor]) -> Quantization:
    """The blocks run along the last axis, and their scales are a tensor of their own."""
    *others, block = _integers(getattr(details, "blockShape", None)) or [details.blockSize]
    scales = tensors[details.scales].data
    zeros = tensors[details.zeroPoints].data if details.zeroPoints > 0 else np.zeros(1, np.int32)
    if scales is None or zeros is None or block < 1 or any(size != 1 for size in others):
        raise ValueError
    sides = (*shape[:-1], -(-shape[-1] // block))
    return Quantization(
        scales.reshape(sides),
        zeros.reshape(sides) if zeros.any() else np.zeros(1, np.int32),
        len(shape) - 1,
        block,
    )


def _sign_hybrid_weights(model: Any, subgraph: Any) -> None:
    """TensorFlow 1 labelled a dynamic-range model's int8 weights as uint8."""
    for operator in subgraph.operators:
        if kind_of(model, operator) in _HYBRID and operator.outputs:
            weight, result = subgraph.tensors[operator.inputs[1]], operator.outputs[0]
            if dtype_of(weight) == np.uint8 and dtype_of(subgraph.tensors[result]) == np.float32:
                weight.type = schema.TensorType.INT8


def dtype_of(tensor: Any) -> np.dtype[Any]:
    return _DTYPES[_TYPES[tensor.type]]


def _data(tensor: Any, raw: NDArray[np.uint8] | None) -> NDArray[Any] | None:
    dtype, count = dtype_of(tensor), prod(tensor.shape)
    if not count:
        return np.zeros(tensor.shape, dtype)
    if raw is None or not len(raw):
        return None
    if tensor.sparsity:
        return densified(raw, dtype, tensor.shape, tensor.sparsity)
    if dtype.name.endswith(("int2", "int4")):
        return np.frombuffer(raw, np.uint8, -(-count * int(dtype.name[-1]) // 8))
    return np.frombuffer(raw, dtype, count).reshape(tensor.shape)


def _tensor(tensor: Any, data: NDArray[Any] | None) -> Tensor:
    dtype, given = dtype_of(tensor), tensor.quantization
    quantization, unsigned = None, False
    if "int" in dtype.name and given and given.scale is not None and np.any(given.scale):
        zero_point = np.array(_integers(given.zeroPoint) or [0], np.int32)
        if unsigned := dtype == np.uint8:
            dtype, zero_point = np.dtype(np.int8), zero_point - 128
            data = None if data is None else np.asarray(data ^ 0x80).view(np.int8)
        axis = given.quantizedDimension if len(given.scale) > 1 else 0
        quantization = Quantization(given.scale, zero_point, axis)
    shape = tuple(tensor.shape)
    return Tensor(tensor.name, dtype, shape, data, quantization, unsigned, tensor.isVariable)
