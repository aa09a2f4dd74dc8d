"""Child processes that never outlive their caller.

A child runs in a process group led by a small shell, which waits on a pipe from this process and
kills the group when the pipe closes. So the child and its own children end however this process
does, SIGKILL included. Windows has no such groups, so there a child is ended only by its caller.
"""

import math
import os
import selectors
import signal
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from time import monotonic
from typing import IO

from hoistcheck.support.errors import ToolError

_WATCHDOG = ("/bin/sh", "-c", "read line; kill -s KILL 0")
_WATCH_SECONDS = 0.2
_DISK_FULL = ("No space left on device", "Disk quota exceeded", "File too large")


@dataclass(frozen=True)
class Finished:
    """How a child ended, and what it wrote."""

    status: int
    """The exit status, or minus the signal that ended it."""
    stdout: bytes
    stderr: bytes
    timed_out: bool = False
    out_of_memory: bool = False
    """Whether it was killed for passing its limit of memory."""

    @property
    def text(self) -> str:
        """Its stdout, with the same line ends on every system."""
        return self.stdout.decode(errors="replace").replace("\r\n", "\n")

    @property
    def disk_was_full(self) -> bool:
        """Whether it failed because it could not write a file to its end."""
        said = self.stderr.decode(errors="replace")
        signalled = self.ending == "was killed by SIGXFSZ"
        return self.status != 0 and (signalled or any(each in said for each in _DISK_FULL))

    @property
    def killed(self) -> bool:
        """Whether SIGKILL ended it, as it does a process when the system runs out of memory."""
        return self.status == -9

    @property
    def last_words(self) -> str:
        """The last line of its stderr."""
        return self.stderr.decode(errors="replace").strip().rpartition("\n")[2]

    @property
    def ending(self) -> str:
        """A phrase such as "was killed by SIGSEGV" or "exited with status 1"."""
        if self.timed_out:
            return "ran past its time limit"
        if self.out_of_memory:
            return "passed its limit of memory"
        if self.status >= 0:
            return f"exited with status {self.status}"
        names = {int(number): number.name for number in signal.Signals}
        return f"was killed by {names.get(-self.status, f'signal {-self.status}')}"


def run(
    argv: Sequence[str | os.PathLike[str]],
    timeout: float | None = None,
    *,
    memory: int | None = None,
    stdin: bytes | IO[bytes] | None = None,
    env: Mapping[str, str] | None = None,
    stop: threading.Event | None = None,
    capture_stdout: bool = True,
    capture_stderr: bool = True,
) -> Finished:
    """Runs a program to its end, or kills it at a limit or once `stop` is set.

    `timeout` is in seconds, and `memory` in bytes, for it and its own children together.
    `env` adds to this process's environment. A stream that is not captured is inherited. Without
    `stdin` the child reads nothing; it cannot read a terminal, as it is not in the foreground.
    """
    with ExitStack() as stack:
        group = None if sys.platform == "win32" else stack.enter_context(_watchdog()).pid
        if isinstance(stdin, bytes):
            data, stdin = stdin, stack.enter_context(tempfile.TemporaryFile())
            stdin.write(data)
            stdin.seek(0)
        try:
            child = subprocess.Popen(
                argv,
                stdin=stdin or subprocess.DEVNULL,
                stdout=subprocess.PIPE if capture_stdout else None,
                stderr=subprocess.PIPE if capture_stderr else None,
                env={**os.environ, **env} if env else None,
                process_group=group,
            )
        except OSError as error:
            raise ToolError(f"cannot run {os.fspath(argv[0])}: {error.strerror}.") from None
        watch, streams = _Watch(child.pid, timeout, memory, stop), None
        with child:
            try:
                while not streams and not watch.is_over():
                    with suppress(subprocess.TimeoutExpired):
                        streams = child.communicate(timeout=watch.interval)
                _kill(child, group)
                stdout, stderr = streams or child.communicate()
            finally:
                _kill(child, group)
                child.wait()
    return watch.finished(child.returncode, stdout or b"", stderr or b"")


def fork(
    serve: Callable[[IO[bytes]], object], timeout: float | None, memory: int | None
) -> Finished:
    """Like `run`, for a copy of this process that calls `serve` with the stream for its stdout.

    `serve` must end the process.
    """
    with _watchdog() as watchdog, ExitStack() as stack:
        (answers, channel), (messages, errors) = os.pipe(), os.pipe()
        streams = {answers: bytearray(), messages: bytearray()}
        for end in streams:
            stack.callback(os.close, end)
        with warnings.catch_warnings():
            # Python counts the idle threads of native libraries, which the child never uses.
            warnings.simplefilter("ignore", DeprecationWarning)
            child = os.fork()
        if child == 0:
            try:
                os.setpgid(0, watchdog.pid)
                assert watchdog.stdin
                watchdog.stdin.close()
                os.dup2(errors, 1)  # Native code may print.
                os.dup2(errors, 2)
                serve(os.fdopen(channel, "wb"))
            finally:
                os._exit(1)
        watch = _Watch(child, timeout, memory, None)
        try:
            os.close(channel)
            os.close(errors)
            _drain(streams, watch)
        finally:
            os.kill(child, signal.SIGKILL)  # One that has closed its streams keeps its own status.
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            os.killpg(watchdog.pid, signal.SIGKILL)
    return watch.finished(status, bytes(streams[answers]), bytes(streams[messages]))


def _drain(streams: dict[int, bytearray], watch: "_Watch") -> None:
    """Reads each pipe to its end, or until the child is over a limit."""
    with selectors.DefaultSelector() as pipes:
        for end in streams:
            pipes.register(end, selectors.EVENT_READ)
        while pipes.get_map() and not watch.is_over():
            for key, _ in pipes.select(watch.interval):
                streams[key.fd] += (data := os.read(key.fd, 1 << 20))
                if not data:
                    pipes.unregister(key.fd)


class _Watch:
    """Tells when it is time to kill a child."""

    def __init__(
        self, pid: int, timeout: float | None, memory: int | None, stop: threading.Event | None
    ) -> None:
        self._pid, self._memory, self._stop = pid, memory, stop
        self._looked = monotonic()
        self._deadline = math.inf if timeout is None else self._looked + timeout
        self._timed_out = self._out_of_memory = False

    @property
    def interval(self) -> float | None:
        """The seconds until `is_over` should be asked again."""
        wait = max(self._deadline - monotonic(), 0)
        wait = min(wait, _WATCH_SECONDS) if self._memory or self._stop else wait
        return None if wait == math.inf else wait

    def is_over(self) -> bool:
        now = monotonic()
        self._timed_out = now >= self._deadline or bool(self._stop and self._stop.is_set())
        if self._memory and now - self._looked >= _WATCH_SECONDS:
            self._looked, self._out_of_memory = now, _memory_of(self._pid) > self._memory
        return self._timed_out or self._out_of_memory

    def finished(self, status: int, stdout: bytes, stderr: bytes) -> Finished:
        return Finished(status, stdout, stderr, self._timed_out, self._out_of_memory)


def _memory_of(pid: int) -> int:
    """Returns the resident bytes of a process and its children. Linux leaves out mapped files."""
    import psutil

    total = 0
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        for each in (process, *process.children(recursive=True)):
            info = each.memory_info()
            total += info.rss - getattr(info, "shared", 0)
    return total


@contextmanager
def _watchdog() -> Iterator["subprocess.Popen[bytes]"]:
    """Yields the leader of a new process group."""
    quiet = subprocess.DEVNULL
    with subprocess.Popen(
        _WATCHDOG, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, process_group=0
    ) as watchdog:
        try:
            yield watchdog
        finally:
            watchdog.kill()


def _kill(child: "subprocess.Popen[bytes]", group: int | None) -> None:
    if group is not None:
        # macOS answers EPERM for a group that holds only zombies.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(group, signal.SIGKILL)
    elif child.poll() is None:
        import psutil

        with suppress(psutil.Error):
            for descendant in psutil.Process(child.pid).children(recursive=True):
                descendant.kill()
        child.kill()
