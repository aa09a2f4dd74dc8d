"""LiteRT, as the reference for a model's outputs and as the judge of its shapes."""

import os
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import IO, Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from numpy.typing import NDArray

from hoistcheck.frontend.tflite.graph import Entry
from hoistcheck.frontend.tflite.reading import dtype_of, find_entries, kind_of, read_model
from hoistcheck.support.errors import InputError, ToolError

Arrays = Sequence[NDArray[Any]]

_READ_ONLY_SHAPES = ("SHAPE", "RANK")
_IMPURE = ("RANDOM", "MULTINOMIAL", "IF", "WHILE")
_LARGEST_SHAPE = 64
"""The most elements that a tensor may have and still count as arithmetic on shapes."""


@contextmanager
def captured_stderr() -> Iterator[IO[bytes]]:
    """Diverts what native code prints. Only for a child process, which has no other thread."""
    with tempfile.TemporaryFile() as sink:
        saved = os.dup(2)
        os.dup2(sink.fileno(), 2)
        try:
            yield sink
        finally:
            os.dup2(saved, 2)
            os.close(saved)


def run(path: Path, label: str, function: str | None, inputs: Arrays) -> list[NDArray[Any]]:
    """Runs one function as an application would: with the default delegate."""
    model, content = read_model(path, label)
    entries = find_entries(model)
    entry = next((each for each in entries if each.function == function), entries[0])
    subgraph = model.subgraphs[entry.subgraph]
    # IREE's integers are signless.
    pairs = zip(inputs, subgraph.inputs, strict=True)
    typed = [array.view(dtype_of(subgraph.tensors[port])) for array, port in pairs]
    try:
        with captured_stderr():
            return _call(Interpreter(model_content=content, num_threads=1), model, entry, typed)
    except (RuntimeError, ValueError) as error:
        raise ToolError(f"LiteRT cannot run {label}: {_cause(error)}.") from None


def settle_shapes(
    content: bytes, label: str, model: Any, entries: Sequence[Entry]
) -> list[dict[int, NDArray[Any]]]:
    """Gives each tensor in `model` the shape that follows from those of the entries' inputs.

    Returns, for each subgraph, the values that depend on nothing but shapes. Loading the file
    also has LiteRT check it, and check each operator's operands.
    """
    foldable = [_shape_arithmetic(model, subgraph) for subgraph in model.subgraphs]
    try:
        with captured_stderr(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            interpreter = Interpreter(
                model_content=content,
                num_threads=1,
                experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
                experimental_preserve_all_tensors=any(foldable),
            )
            for entry in entries:
                subgraph = model.subgraphs[entry.subgraph]
                ports = [subgraph.tensors[port] for port in subgraph.inputs]
                inputs = [np.zeros(port.shape, dtype_of(port)) for port in ports]
                _call(interpreter, model, entry, inputs, invoke=any(foldable))
            for index, subgraph in enumerate(model.subgraphs):
                for details in interpreter.get_tensor_details(index):
                    # Past the file's tensors come the kernels' own.
                    if details["index"] < len(subgraph.tensors):
                        subgraph.tensors[details["index"]].shape = details["shape"].tolist()
            return [
                {number: interpreter.get_tensor(number, index) for number in numbers}
                for index, numbers in enumerate(foldable)
            ]
    except (RuntimeError, ValueError) as error:
        raise InputError(
            f"{label} does not load in LiteRT: {_cause(error)}. "
            "Check any --dim, or else export the model again."
        ) from None


def _call(
    interpreter: Any, model: Any, entry: Entry, inputs: Arrays, *, invoke: bool = True
) -> list[NDArray[Any]]:
    # The public class reaches a later subgraph only through a signature, and only to run it.
    native, index = interpreter._interpreter, entry.subgraph
    ports = list(zip(model.subgraphs[index].inputs, inputs, strict=True))
    for port, array in ports:
        native.ResizeInputTensor(port, np.array(array.shape, np.int32), False, index)
    native.AllocateTensors(index)
    if not invoke:
        return []
    for port, array in ports:
        native.SetTensor(port, array, index)
    native.Invoke(index)
    return [np.asarray(native.GetTensor(port, index)) for port in model.subgraphs[index].outputs]


def _shape_arithmetic(model: Any, subgraph: Any) -> set[int]:
    """Returns the small tensors that are computed from shapes and constants alone."""
    computed = {*subgraph.inputs, *(n for each in subgraph.operators for n in each.outputs)}
    computed.update(n for n, tensor in enumerate(subgraph.tensors) if tensor.isVariable)
    found: set[int] = set()
    for operator in subgraph.operators:
        kind, varying = kind_of(model, operator), computed.intersection(operator.inputs)
        results = [subgraph.tensors[number] for number in operator.outputs]
        integers = all(dtype_of(each) in (np.int32, np.int64) for each in results)
        foldable = (varying or integers) and varying <= found and not kind.startswith(_IMPURE)
        if kind in _READ_ONLY_SHAPES or (foldable and all(map(_is_small, results))):
            found.update(operator.outputs)
    return found


def _is_small(tensor: Any) -> bool:
    return prod(tensor.shape) <= _LARGEST_SHAPE and -1 not in tensor.shapeSignature


def _cause(error: Exception) -> str:
    return " ".join(str(error).split())[:300].rstrip(".")
