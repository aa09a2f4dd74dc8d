"""Reading a model in a worker.

A format's native code can crash on a model, which must not take the caller down. A worker also
gives back the memory of the weights and of the format's library before the compiler starts.
"""

import gc
from pkgutil import resolve_name
from typing import Any

from hoistcheck.support import workers
from hoistcheck.support.errors import ToolError


def call_isolated(
    function: str, arguments: tuple[object, ...], subject: str, library: str = "ONNX"
) -> Any:
    """Returns what `module:function` returns. If `library` fails, the error is about `subject`."""
    try:
        return workers.call(f"{__name__}:_read", function, arguments, fork=True).value
    except workers.WorkerError as error:
        if error.ended.killed:
            cause = "the process that read it was killed. It may have run out of memory."
        elif error.raised:
            summary = error.raised.splitlines()[0][:200]
            cause = f"reading it failed unexpectedly ({summary}). {_advice(library)}"
        else:
            cause = (
                f"{library}'s native code crashed on this model, and {error}. {_advice(library)}"
            )
        raise ToolError(f"{subject}: {cause}") from error


def _advice(library: str) -> str:
    return f"If {library}'s own tools accept the model, this is a fault of hoistcheck."


def _read(function: str, arguments: tuple[object, ...]) -> Any:
    gc.disable()  # The worker is short-lived.
    try:
        return resolve_name(function)(*arguments)
    except OSError as error:
        raise ToolError(str(error)) from None
    except MemoryError:
        raise ToolError("ran out of memory while reading the model.") from None
