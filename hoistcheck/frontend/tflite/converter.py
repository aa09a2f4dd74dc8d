"""One operator at a time through tosa-converter-for-tflite.

Each operator goes in as a model of its own, with its weights as inputs. So weights never pass
through the converter and keep their names and bytes, and each operator that it lacks is found.
"""

from copy import copy
from functools import cache
from io import BytesIO
from math import prod
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from tosa_converter_for_tflite import tflite_flatbuffer_to_tosa_mlir

from hoistcheck.frontend.tflite.function import type_of
from hoistcheck.frontend.tflite.graph import Operator, Tensor, UnsupportedError
from hoistcheck.frontend.tflite.litert import captured_stderr
from hoistcheck.ir import mlir
from hoistcheck.support.files import utf8_name

_MOST_SETTINGS = 16


def arguments(operator: Operator) -> list[int]:
    """Returns the positions, among the given inputs, of those that the function takes."""
    # The converter crashes on an operator of constants alone. The largest is its data.
    sizes = [prod(tensor.shape) for tensor in operator.given]
    found = [number for number, tensor in enumerate(operator.given) if not _is_setting(tensor)]
    return found or [sizes.index(max(sizes))]


def _is_setting(tensor: Tensor) -> bool:
    """Is this a constant that the converter must see, such as a shape, axes or an exponent?"""
    if tensor.data is None:
        return False
    is_index = tensor.dtype in (np.int32, np.int64) and tensor.data.size <= _MOST_SETTINGS
    return is_index or tensor.data.size <= 1


def convert(operator: Operator, folder: Path) -> mlir.Module:
    """Returns a module whose function computes an operator in TOSA, from its `arguments`.

    A fused activation is left to the caller.
    """
    module = _converted(_as_model(operator), folder, mlir.Context.current)
    if module:
        function = module.body.operations[0].operation
        found = mlir.FunctionType(mlir.TypeAttr(function.attributes["function_type"]).value)
        wanted = [*(operator.given[number] for number in arguments(operator)), *operator.outputs]
        if [str(each) for each in (*found.inputs, *found.results)] == list(map(type_of, wanted)):
            return module
    types = dict.fromkeys(tensor.dtype.name for tensor in operator.tensors)
    raise UnsupportedError(f"the TOSA converter lacks this form of it, on {', '.join(types)}")


@cache
def _converted(model: bytes, folder: Path, context: mlir.Context) -> mlir.Module | None:
    source, output = folder / "operator.tflite", BytesIO()
    source.write_bytes(model)
    try:
        with captured_stderr(), utf8_name(source) as name:
            tflite_flatbuffer_to_tosa_mlir(name, output)
        # An operator that the converter lacks stays in TFLite's dialect, which IREE cannot parse.
        return mlir.Module.parse(output.getvalue(), context)
    except (RuntimeError, ValueError, mlir.MLIRError):
        return None


def _as_model(operator: Operator) -> bytes:
    tensors = operator.tensors
    count = len(operator.given)
    numbers = iter(range(count))
    node = schema.OperatorT(
        inputs=[-1 if each is None else next(numbers) for each in operator.inputs],
        outputs=list(range(count, len(tensors))),
    )
    if options := _options(operator):
        table = type(options).__name__.removesuffix("T")
        if hasattr(schema.BuiltinOptions, table):
            node.builtinOptionsType = getattr(schema.BuiltinOptions, table)
            node.builtinOptions = options
        else:
            node.builtinOptions2Type = getattr(schema.BuiltinOptions2, table)
            node.builtinOptions2 = options
    code = getattr(schema.BuiltinOperator, operator.kind)
    subgraph = schema.SubGraphT(
        tensors=[_tensor(each, number) for number, each in enumerate(tensors)],
        inputs=arguments(operator),
        outputs=node.outputs,
        operators=[node],
    )
    buffers = [
        schema.BufferT(data=None if number in subgraph.inputs else _bytes(tensor))
        for number, tensor in enumerate(tensors)
    ]
    model = schema.ModelT(
        version=3,
        operatorCodes=[
            schema.OperatorCodeT(deprecatedBuiltinCode=min(code, 127), builtinCode=code)
        ],
        subgraphs=[subgraph],
        buffers=[schema.BufferT(), *buffers],
    )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def _options(operator: Operator) -> Any:
    """The converter crashes on absent options, and drops some operators' fused activations."""
    default = getattr(schema, f"{operator.kind.title().replace('_', '')}OptionsT", None)
    options = copy(operator.options) or (default and default())
    if options and hasattr(options, "fusedActivationFunction"):
        options.fusedActivationFunction = schema.ActivationFunctionType.NONE
    return options


def _tensor(tensor: Tensor, number: int) -> Any:
    """Names are left out, so that operators of one form share one conversion."""
    result = schema.TensorT(
        shape=list(tensor.shape),
        type=getattr(schema.TensorType, tensor.dtype.name.upper()),
        buffer=number + 1,
        name=f"t{number}",
        hasRank=True,
    )
    if given := tensor.quantization:
        zero_point = [int(given.zero_point[0])]
        result.quantization = schema.QuantizationParametersT(scale=[1.0], zeroPoint=zero_point)
    return result


def _bytes(tensor: Tensor) -> Any:
    return None if tensor.data is None else np.frombuffer(tensor.data.tobytes(), np.uint8)
