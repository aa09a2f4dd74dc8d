"""Calling a function in a child process.

ONNX's C++ code can crash on a malformed model, which must not take the caller down. A child also
gives back the memory of the weights and of onnx itself before the compiler starts.
"""

import gc
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
import warnings
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from hoistcheck.support.errors import HoistcheckError, ToolError

_BOOTSTRAP = (
    "import pickle, sys; sys.path[:], call = pickle.load(sys.stdin.buffer); "
    f"from {__name__} import _answer; _answer(*pickle.loads(call))"
)


@dataclass(frozen=True)
class _Unexpected:
    summary: str
    traceback: str


def call_isolated(function: str, arguments: tuple[object, ...], subject: str) -> Any:
    """Returns what `module:function` returns in a child process, or raises what it raises."""
    with tempfile.TemporaryDirectory(prefix="hoistcheck-") as folder:
        reply = Path(folder, "reply")
        can_fork = sys.platform == "linux" and threading.active_count() == 1
        status = (_fork if can_fork else _spawn)(function, arguments, reply)
        if status == -signal.SIGINT:
            raise KeyboardInterrupt
        if status != 0:
            raise ToolError(_describe_death(status, subject))
        result = pickle.loads(reply.read_bytes())
    if isinstance(result, _Unexpected):
        error = ToolError(
            f"{subject}: reading it failed unexpectedly ({result.summary.splitlines()[0][:200]}). "
            "If `onnx.checker` accepts the model, this is a fault of hoistcheck."
        )
        error.add_note(result.traceback)
        raise error
    if isinstance(result, BaseException):
        raise result
    return result


def _fork(function: str, arguments: tuple[object, ...], reply: Path) -> int:
    """The quick way: whatever the caller has imported stays imported."""
    with warnings.catch_warnings():
        # Python counts the idle worker threads of native libraries, which the child never uses.
        warnings.simplefilter("ignore", DeprecationWarning)
        child = os.fork()
    if child == 0:
        try:
            _answer(function, arguments, reply)
        finally:
            os._exit(1)
    try:
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    except BaseException:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        raise


def _spawn(function: str, arguments: tuple[object, ...], reply: Path) -> int:
    request = pickle.dumps((sys.path, pickle.dumps((function, arguments, reply))))
    return subprocess.run([sys.executable, "-P", "-c", _BOOTSTRAP], input=request).returncode


def _answer(function: str, arguments: tuple[object, ...], reply: Path) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    # The child is short-lived, and does no linear algebra.
    gc.disable()
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    module, _, name = function.partition(":")
    try:
        result = getattr(import_module(module), name)(*arguments)
    except (HoistcheckError, OSError) as error:
        result = error
    except MemoryError:
        result = ToolError("ran out of memory while reading the model.")
    except Exception as error:
        result = _Unexpected(f"{type(error).__name__}: {error}", traceback.format_exc())
    reply.write_bytes(pickle.dumps(result))
    os._exit(0)


def _describe_death(status: int, subject: str) -> str:
    cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    if status == -9:
        return f"{subject}: the process that read it was killed. It may have run out of memory."
    return (
        f"{subject}: ONNX's native code crashed on this model ({cause}). "
        "The model is probably malformed: check it with `onnx.checker`, or export it again."
    )
