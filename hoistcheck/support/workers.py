"""Calling a function in a fresh process, for work that can crash, hang or exhaust memory.

The call goes to the worker as a pickle on stdin. Pickles come back on stdout: whatever the function
passes to `send`, and last what it returned or raised.
"""

import gc
import io
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import IO, Any

from hoistcheck.support import processes
from hoistcheck.support.errors import HoistcheckError

_channel: IO[bytes] | None = None


@dataclass(frozen=True)
class Reply:
    """What a worker's function returned, and what it passed to `send` before that."""

    value: Any
    sent: list[Any]


class WorkerError(Exception):
    """A worker died, or its function raised something other than a HoistcheckError."""

    def __init__(self, ended: processes.Finished, sent: list[Any], raised: str | None) -> None:
        super().__init__(raised or ended.ending)
        self.ended, self.sent = ended, sent
        self.raised = raised
        """The exception's type and message, if there was one. Its traceback is a note."""


@dataclass(frozen=True)
class _End:
    value: Any = None
    error: HoistcheckError | None = None
    raised: str | None = None
    traceback: str = ""


def call(
    function: str,
    *arguments: object,
    timeout: float | None = None,
    memory: int | None = None,
    env: Mapping[str, str] | None = None,
    stop: threading.Event | None = None,
    fork: bool = False,
) -> Reply:
    """Calls `module:function` in a worker, and raises here any HoistcheckError that it raises.

    The worker is killed at the limits of `processes.run`, or once `stop` is set. With `fork`,
    which takes no `stop`, it starts as a copy of this process where that is safe, and so
    imports less.
    """
    # NumPy's idle BLAS threads would spin beside the work.
    env = {"OPENBLAS_NUM_THREADS": "1", **(env or {})}
    if fork and sys.platform == "linux" and threading.active_count() == 1:
        ended = processes.fork(partial(_serve_forked, function, arguments, env), timeout, memory)
    else:
        env["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
        command = [sys.executable, "-P", "-c", f"from {__name__} import _main; _main()"]
        request = pickle.dumps((function, arguments))
        ended = processes.run(command, timeout, memory=memory, stdin=request, env=env, stop=stop)
    sent, stream = [], io.BytesIO(ended.stdout)
    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            sent.append(pickle.load(stream))
    if ended.status or not sent or not isinstance(sent[-1], _End):
        raise WorkerError(ended, sent, None)
    end = sent.pop()
    if end.raised:
        failure = WorkerError(ended, sent, end.raised)
        failure.add_note(end.traceback)
        raise failure
    if end.error:
        raise end.error
    return Reply(end.value, sent)


def send(message: object) -> None:
    """From inside a worker, gives the caller a message that outlives a crash."""
    assert _channel
    pickle.dump(message, _channel, protocol=5)
    _channel.flush()


def _serve_forked(
    function: str, arguments: tuple[object, ...], env: Mapping[str, str], channel: IO[bytes]
) -> None:
    gc.freeze()  # The caller's garbage can own its files and threads.
    os.environ.update(env)
    _serve(function, arguments, channel)


def _main() -> None:
    channel = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Native code may print.
    function, arguments = pickle.load(sys.stdin.buffer)
    _serve(function, arguments, channel)


def _serve(function: str, arguments: tuple[object, ...], channel: IO[bytes]) -> None:
    global _channel
    _channel = channel
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    module, _, name = function.partition(":")
    try:
        end = _End(getattr(import_module(module), name)(*arguments))
    except HoistcheckError as error:
        # Once dask is imported, an exception is pickled with these, and they can hold anything.
        error.__cause__ = error.__context__ = None
        end = _End(error=error)
    except Exception as error:
        end = _End(raised=f"{type(error).__name__}: {error}", traceback=traceback.format_exc())
    send(end)
    os._exit(0)
