"""Reading a model in a worker.

A format's native code can crash on a model, which must not take the caller down. A worker also
gives back the memory of the weights and of the format's library before the compiler starts.
"""

import gc
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from hoistcheck.support import workers
from hoistcheck.support.errors import ToolError
from hoistcheck.support.files import DISK_FULL, full_disk
from hoistcheck.support.limits import limits_for


def call_isolated(
    function: str, arguments: tuple[object, ...], subject: str, library: str = "ONNX"
) -> Any:
    """Returns what `module:function` returns. If it fails, the error is about `subject`.

    The worker's limits grow with the files among `arguments`.
    """
    limits = limits_for(each for each in arguments if isinstance(each, Path))
    try:
        return workers.call(
            f"{__name__}:_read",
            *(function, arguments),
            timeout=limits.seconds,
            memory=limits.memory_bytes,
            fork=True,
        ).value
    except workers.WorkerError as error:
        ended = error.ended
        advice = f"If {library}'s own tools accept the model, this is a fault of hoistcheck."
        if ended.disk_was_full:
            raise full_disk(*(e.parent for e in arguments if isinstance(e, Path))) from error
        if excess := limits.excess(ended):
            cause = f"reading it was stopped, as {excess}."
        elif ended.killed:
            cause = "the process that read it was killed. It may have run out of memory."
        elif error.raised:
            summary = error.raised.splitlines()[0][:200]
            cause = f"reading it failed unexpectedly ({summary}). {advice}"
        else:
            said = f" ({ended.last_words[:200]})" if ended.last_words else ""
            cause = f"the process that read it {ended.ending}{said}. {advice}"
        raise ToolError(f"{subject}: {cause}") from error


def _read(function: str, arguments: tuple[object, ...]) -> Any:
    gc.disable()  # The worker is short-lived.
    try:
        return resolve_name(function)(*arguments)
    except OSError as error:
        raise (full_disk() if error.errno in DISK_FULL else ToolError(str(error))) from None
    except MemoryError:
        raise ToolError("ran out of memory while reading the model.") from None
