"""This machine and its tools: what identifies them, and the lock that keeps timings undisturbed."""

import logging
import platform
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import asdict
from functools import cache
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from hoistcheck.runtime.host import absent_features, describe_machine
from hoistcheck.support import processes
from hoistcheck.support.cpus import Cpu, find_cpus
from hoistcheck.support.errors import ToolError
from hoistcheck.toolchain.compiler import Compiler
from hoistcheck.toolchain.flags import Flags
from hoistcheck.toolchain.targets import host_flags
from hoistcheck.tuning.executors.cache import digest, file_digest
from hoistcheck.version import tool_versions

_log = logging.getLogger(__name__)
_SILENT_SECONDS = 0.2


def tools(compiler: Compiler) -> dict[str, str]:
    """Returns the versions that bear on a build. A checkout's code changes under one number."""
    return tool_versions() | {
        "iree-compile": digest(compiler.ask("--version"))[:12],
        "hoistcheck's code": code_digest(),
        "architecture": platform.machine(),
    }


@cache
def host_cpu(compiler: Compiler) -> Cpu:
    """Returns what the compiler takes `host` for on this machine."""
    command = [str(compiler.path), "-", *host_flags(Flags()), "--compile-to=preprocessing"]
    text = processes.run(command, 60, stdin=b"module {}").stdout.decode(errors="replace")
    if not (cpus := find_cpus(text)):
        raise ToolError(
            "iree-compile does not tell what this host's CPU is. "
            "Name it with --iree-llvmcpu-target-cpu."
        )
    return cpus[0]


def identity() -> str:
    """Returns a digest that differs between machines, even those of one make."""
    return digest(platform.node(), sorted(absent_features()), asdict(describe_machine()))


def description() -> str:
    machine = describe_machine()
    return f"{machine.cpu}, {machine.cores} {'core' if machine.cores == 1 else 'cores'}"


@contextmanager
def turn(*, alone: bool) -> Iterator[None]:
    """Waits until no run of this user is timing here, or with `alone` until none is working."""
    folder = Path(tempfile.gettempdir(), f"hoistcheck.{digest(psutil.Process().username())[:8]}")
    folder.mkdir(0o700, exist_ok=True)
    with ExitStack() as held:
        # A timing holds the door throughout, so that a stream of compilations cannot starve it.
        if alone:
            held.enter_context(_waiting_for(folder / "door"))
            for path in folder.glob("busy-*"):
                with _waiting_for(path):
                    pass
                path.unlink(missing_ok=True)
        else:
            with _waiting_for(folder / "door"):
                own = folder / f"busy-{secrets.token_hex(8)}"
                held.callback(own.unlink, missing_ok=True)
                held.enter_context(FileLock(own))
        yield


def _waiting_for(path: Path) -> AbstractContextManager[object]:
    lock = FileLock(path)
    try:
        return lock.acquire(timeout=_SILENT_SECONDS)
    except Timeout:
        _log.info("waiting for another run on this machine, to keep timings undisturbed")
        return lock.acquire()


@cache
def code_digest(package: Path = Path(__file__).parents[2]) -> str:
    """Returns a digest of all its files, templates too. Only a wheel has the policies in it."""
    files = {path.relative_to(package): path for path in package.rglob("*") if path.is_file()}
    return digest(
        {
            name.as_posix(): file_digest(path)
            for name, path in files.items()
            if name.parts[0] != "policies" and "__pycache__" not in name.parts
        }
    )[:12]
