"""Child processes that never outlive their caller.

A child runs in a process group led by a small shell, which waits on a pipe from this process and
kills the group when the pipe closes. So the child and its own children end however this process
does, SIGKILL included.
"""

import os
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO

from hoistcheck.support.errors import ToolError

_WATCHDOG = ("/bin/sh", "-c", "read line; kill -s KILL 0")


@dataclass(frozen=True)
class Finished:
    """How a child ended, and what it wrote."""

    status: int
    """The exit status, or minus the signal that ended it."""
    stdout: bytes
    stderr: bytes
    timed_out: bool = False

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
    capture_stdout: bool = True,
    capture_stderr: bool = True,
) -> Finished:
    """Runs a program to its end, or kills it after `timeout` seconds.

    `env` adds to this process's environment. A stream that is not captured is inherited. Without
    `stdin` the child reads nothing; it cannot read a terminal, as it is not in the foreground.
    """
    data = stdin if isinstance(stdin, bytes) else None
    with _process_group() as group:
        try:
            child = subprocess.Popen(
                argv,
                stdin=subprocess.PIPE if isinstance(stdin, bytes) else stdin or subprocess.DEVNULL,
                stdout=subprocess.PIPE if capture_stdout else None,
                stderr=subprocess.PIPE if capture_stderr else None,
                env={**os.environ, **env} if env else None,
                process_group=group,
            )
        except OSError as error:
            raise ToolError(f"cannot run {os.fspath(argv[0])}: {error.strerror}.") from None
        timed_out = False
        with child:
            try:
                stdout, stderr = child.communicate(data, timeout)
            except subprocess.TimeoutExpired:
                timed_out = True
                _kill(group)
                stdout, stderr = child.communicate()
            finally:
                _kill(group)
                child.wait()
    return Finished(child.returncode, stdout or b"", stderr or b"", timed_out)


@contextmanager
def _process_group() -> Iterator[int]:
    quiet = subprocess.DEVNULL
    with subprocess.Popen(
        _WATCHDOG, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, process_group=0
    ) as watchdog:
        try:
            yield watchdog.pid
        finally:
            _kill(watchdog.pid)
            watchdog.wait()


def _kill(group: int) -> None:
    # macOS answers EPERM for a group that holds only zombies.
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGKILL)
