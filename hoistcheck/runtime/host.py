"""This machine: what it is, and which modules it can run."""

import os
import platform
import re
from collections import Counter
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

from hoistcheck.artifacts.module import CompiledModule
from hoistcheck.artifacts.runtime_tools import find_tool, worker_complaint
from hoistcheck.runtime.records import Machine
from hoistcheck.support import processes, workers
from hoistcheck.support.errors import InputError

_DRIVERS = ("local-sync", "local-task", "cuda", "hip", "vulkan", "metal", "amdgpu", "webgpu")
_ARCHITECTURES = {"amd64": "x86_64", "aarch64": "arm_64", "arm64": "arm_64", "riscv64": "riscv_64"}
_SYSTEM_FORMATS = {"Linux": "system-elf", "Darwin": "system-dylib", "Windows": "system-dll"}
_RUNTIME_MODULES = ("hal", "io_parameters")
_TIME_LIMIT = 60


def describe_machine() -> Machine:
    """Returns the facts that bear on a timing."""
    import psutil

    affinity = getattr(os, "sched_getaffinity", None)
    return Machine(
        system=f"{platform.system()} {platform.release()}",
        architecture=platform.machine(),
        cpu=_cpu_name(),
        cores=len(affinity(0)) if affinity else os.cpu_count() or 1,
        memory_bytes=psutil.virtual_memory().total,
        python=platform.python_version(),
    )


def is_cpu_driver(driver: str) -> bool:
    """Returns whether a driver, or a device URI, runs on the host's CPU."""
    return driver.startswith("local")


def choose_driver(module: CompiledModule, driver: str | None = None) -> str:
    """Returns `driver`, having checked that it suits the module, or else the module's default."""
    patterns = module.devices or ("*",)
    suitable = [name for name in _DRIVERS if any(fnmatchcase(name, p) for p in patterns)]
    if driver is None:
        if len(module.needs) > 1:
            suitable = [d for each in module.needs[0] for d in _DRIVERS if d.startswith(each.kind)]
        fallback = suitable[0] if suitable else patterns[0].rstrip("*")
        if len(module.devices) < 2:
            return fallback
        return next((name for name in suitable if not _device_problem(module, name)), fallback)
    name = driver.partition("://")[0]
    if name not in _DRIVERS:
        raise InputError(f"{name!r} is not a driver. Choose from {', '.join(_DRIVERS)}.")
    if name not in suitable:
        raise InputError(
            f"{module.name} was compiled for {' or '.join(suitable or patterns)}, not {name}. "
            "Leave out --driver."
        )
    return driver


def other_drivers(module: CompiledModule, driver: str) -> tuple[str, ...]:
    """Returns a driver for each device that a module needs beside one of `driver`."""
    counts = {driver: 1}
    for need in module.needs:
        choice = next((each for each in need if driver.startswith(each.kind)), need[0])
        name = next((d for d in (driver, *_DRIVERS) if d.startswith(choice.kind)), choice.kind)
        counts[name] = max(counts.get(name, 0), choice.ordinal + 1)
    return tuple(Counter(counts).elements())[1:]


def why_not_runnable(module: CompiledModule, driver: str | None = None) -> str | None:
    """Returns why a module cannot run here, or None. Each device is probed only once."""
    if module.undecodable:
        return f"the installed runtime cannot load it ({module.undecodable})"
    for name in module.dependencies:
        if name not in _RUNTIME_MODULES:
            return f"it needs the runtime module {name!r}, which IREE's Python runtime lacks"
    first = choose_driver(module, driver)
    problems = (_device_problem(module, each) for each in (first, *other_drivers(module, first)))
    return next(filter(None, problems), None)


def _device_problem(module: CompiledModule, driver: str) -> str | None:
    if not is_cpu_driver(driver):
        return _driver_problem(driver)
    machine = _ARCHITECTURES.get(platform.machine().lower(), platform.machine().lower())
    native = {f"embedded-elf-{machine}", f"{_SYSTEM_FORMATS.get(platform.system())}-{machine}"}
    if not module.formats or any(name.startswith("vmvx") for name in module.formats):
        return None
    if native.isdisjoint(module.formats):
        return f"its code is {' or '.join(module.formats)}, and this CPU is {machine}"
    by_target = (sorted(absent_features() & set(needed)) for needed in module.cpu_features)
    missing = min(by_target, key=len, default=[])
    if missing:
        more = f" and {len(missing) - 3} more" if len(missing) > 3 else ""
        return f"it was compiled for {', '.join(missing[:3])}{more}, which this CPU lacks"
    return None


@cache
def absent_features() -> frozenset[str]:
    """Returns LLVM's names for the features that IREE knows and finds missing in this CPU."""
    report = processes.run([find_tool("iree-cpuinfo")], _TIME_LIMIT).text
    return frozenset(re.findall(r"^(\S+) +0$", report, re.MULTILINE))


@cache
def _driver_problem(driver: str) -> str | None:
    try:
        workers.call("hoistcheck.runtime.worker:probe", driver, timeout=_TIME_LIMIT)
    except workers.WorkerError as error:
        return f"there is no {driver} device ({worker_complaint(error)})"
    return None


def _cpu_name() -> str:
    with suppress(OSError):
        if match := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return match[1]
    return platform.processor() or platform.machine()
