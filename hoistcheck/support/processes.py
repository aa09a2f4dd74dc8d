"""Child processes that never outlive their caller.

A child runs in a process group led by a small shell, which waits on a pipe from this process and
kills the group when the pipe closes. So the child and its own children end however this process
does, SIGKILL included. Windows has no such groups, so there a child is ended only by its caller.
"""

import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from time import monotonic
from typing import IO

from hoistcheck.support.errors import ToolError

_WATCHDOG = ("/bin/sh", "-c", "read line; kill -s KILL 0")
_STOP_SECONDS = 0.1


@dataclass(frozen=True)
class Finished:
    """How a child ended, and what it wrote."""

    status: int
    """The exit status, or minus the signal that ended it."""
    stdout: bytes
    stderr: bytes
    timed_out: bool = False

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
        if self.status >= 0:
            return f"exited with status {self.status}"
        names = {int(number): number.name for number in signal.Signals}
        return f"was killed by {names.get(-self.status, f'signal {-self.status}')}"


def run(
    argv: Sequence[str | os.PathLike[str]],
    timeout: float | None = None,
    *,
    stdin: bytes | IO[bytes] | None = None,
    env: Mapping[str, str] | None = None,
    stop: threading.Event | None = None,
    capture_stdout: bool = True,
    capture_stderr: bool = True,
) -> Finished:
    """Runs a program to its end, or kills it after `timeout` seconds or once `stop` is set.

    `env` adds to this process's environment. A stream that is not captured is inherited. Without
    `stdin` the child reads nothing; it cannot read a terminal, as it is not in the foreground.
    """
    with ExitStack() as stack:
        group = None if sys.platform == "win32" else stack.enter_context(_process_group())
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
        with child:
            try:
                if not (streams := _wait(child, timeout, stop)):
                    _kill(child, group)
                stdout, stderr = streams or child.communicate()
            finally:
                _kill(child, group)
                child.wait()
    return Finished(child.returncode, stdout or b"", stderr or b"", timed_out=not streams)


def _wait(
    child: "subprocess.Popen[bytes]", timeout: float | None, stop: threading.Event | None
) -> tuple[bytes, bytes] | None:
    """Returns what a child wrote, or None if it is time to kill it."""
    start = monotonic()
    while True:
        try:
            return child.communicate(timeout=_STOP_SECONDS if stop else timeout)
        except subprocess.TimeoutExpired:
            if not stop or stop.is_set() or (timeout is not None and monotonic() - start > timeout):
                return None


@contextmanager
def _process_group() -> Iterator[int]:
    quiet = subprocess.DEVNULL
    with subprocess.Popen(
        _WATCHDOG, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, process_group=0
    ) as watchdog:
        try:
            yield watchdog.pid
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
