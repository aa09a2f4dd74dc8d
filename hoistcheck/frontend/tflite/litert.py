"""LiteRT, as the reference for a model's outputs."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from numpy.typing import NDArray

from hoistcheck.frontend.tflite.graph import Entry
from hoistcheck.frontend.tflite.reading import dtype_of, find_entries, read_model
from hoistcheck.support.errors import ToolError

Arrays = Sequence[NDArray[Any]]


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
            native = invoke(Interpreter(model_content=content, num_threads=1), model, entry, typed)
        return [np.asarray(native.GetTensor(port, entry.subgraph)) for port in subgraph.outputs]
    except (RuntimeError, ValueError) as error:
        raise ToolError(f"LiteRT cannot run {label}: {cause(error)}.") from None


def invoke(interpreter: Any, model: Any, entry: Entry, inputs: Arrays) -> Any:
    """Runs a function, and returns the native interpreter that holds its tensors."""
    # The public class reaches a later subgraph only through a signature, and only to run it.
    native, index = interpreter._interpreter, entry.subgraph
    ports = list(zip(model.subgraphs[index].inputs, inputs, strict=True))
    for port, array in ports:
        native.ResizeInputTensor(port, np.array(array.shape, np.int32), False, index)
    native.AllocateTensors(index)
    for port, array in ports:
        native.SetTensor(port, array, index)
    native.Invoke(index)
    return native


def cause(error: Exception) -> str:
    return " ".join(str(error).split())[:300].rstrip(".")
