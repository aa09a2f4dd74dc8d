"""This machine and its tools: what identifies them, and the lock that keeps timings undisturbed."""

import fcntl
import logging
import os
import platform
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import cache
from pathlib import Path

from hoistcheck.artifacts.runtime_tools import find_tool
from hoistcheck.runtime.host import describe_machine
from hoistcheck.support import processes
from hoistcheck.toolchain.compiler import Compiler
from hoistcheck.tuning.executors.cache import digest, file_digest
from hoistcheck.version import tool_versions

_log = logging.getLogger(__name__)
_BUILDING_PACKAGES = ("analysis", "enforce", "pipeline", "policy", "toolchain")
_CPU_FACTS = re.compile(r"^(?:vendor_id|cpu family|model|flags|Features|CPU part)\s*:.*", re.M)


def tools(compiler: Compiler) -> dict[str, str]:
    """Returns the versions that bear on a build. A checkout's code changes under one number."""
    return tool_versions() | {
        "iree-compile": digest(compiler.ask("--version"))[:12],
        "hoistcheck's code": _code_digest(),
        "architecture": platform.machine(),
    }


@cache
def host_cpu() -> str:
    """Returns a digest of all that `--iree-llvmcpu-target-cpu=host` could resolve to here."""
    features = processes.run([find_tool("iree-cpuinfo")], 60).stdout.decode(errors="replace")
    facts = sorted(set(_CPU_FACTS.findall(_read("/proc/cpuinfo"))))
    return digest(describe_machine().cpu, features, facts)


def identity() -> str:
    """Returns a digest that differs between machines, even those of one make."""
    facts = asdict(describe_machine())
    return digest(platform.node(), _read("/etc/machine-id"), host_cpu(), facts)


def description() -> str:
    machine = describe_machine()
    return f"{machine.cpu}, {machine.cores} {'core' if machine.cores == 1 else 'cores'}"


@contextmanager
def turn(*, alone: bool) -> Iterator[None]:
    """Waits until no run of this user is timing here, or with `alone` until none is working."""
    stem = Path(tempfile.gettempdir(), f"hoistcheck-{os.getuid()}")
    with _opened(stem.with_suffix(".lock")) as room:
        # Whoever waits holds the door, so that a stream of compilations cannot starve a timing.
        with _opened(stem.with_suffix(".queue")) as door:
            _lock(door, fcntl.LOCK_EX, say=alone)
            _lock(room, fcntl.LOCK_EX if alone else fcntl.LOCK_SH, say=True)
        yield


def _lock(descriptor: int, mode: int, *, say: bool) -> None:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        if say:
            _log.info("waiting for another run on this machine, to keep timings undisturbed")
        fcntl.flock(descriptor, mode)


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@cache
def _code_digest() -> str:
    package = Path(__file__).parents[2]
    files = sorted(path for name in _BUILDING_PACKAGES for path in (package / name).glob("*.py"))
    return digest([file_digest(path) for path in files])[:12]


def _read(path: str) -> str:
    with suppress(OSError):
        return Path(path).read_text(errors="replace")
    return ""
