"""Which of the runtime's drivers suits a module, and whether this machine can run its code."""

import platform
import re
from collections import Counter
from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import cache

from hoistcheck.artifacts.module import CompiledModule
from hoistcheck.artifacts.runtime_tools import find_tool
from hoistcheck.support import processes
from hoistcheck.support.cpus import describe_features
from hoistcheck.support.errors import InputError

_DRIVERS = ("local-sync", "local-task", "cuda", "hip", "vulkan", "metal", "amdgpu", "webgpu")
_ARCHITECTURES = {"amd64": "x86_64", "aarch64": "arm_64", "arm64": "arm_64", "riscv64": "riscv_64"}
_SYSTEM_FORMATS = {"Linux": "system-elf", "Darwin": "system-dylib", "Windows": "system-dll"}
_RUNTIME_MODULES = ("hal", "io_parameters")
_TIME_LIMIT = 60

Probe = Callable[[str], str | None]
"""Returns why a driver that is not the CPU's has no device, or None if it has one."""


def is_cpu_driver(driver: str) -> bool:
    """Returns whether a driver, or a device URI, runs on the host's CPU."""
    return driver.startswith("local")


def choose_driver(module: CompiledModule, driver: str | None, probe: Probe) -> str:
    """Returns `driver`, having checked that it suits the module, or else the module's default."""
    patterns = module.devices or ("*",)
    suitable = [name for name in _DRIVERS if any(fnmatchcase(name, p) for p in patterns)]
    if driver is None:
        if len(module.needs) > 1:
            suitable = [d for each in module.needs[0] for d in _DRIVERS if d.startswith(each.kind)]
        fallback = suitable[0] if suitable else patterns[0].rstrip("*")
        if len(module.devices) < 2:
            return fallback
        return next((n for n in suitable if not _device_problem(module, n, probe)), fallback)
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


def why_not_runnable(module: CompiledModule, driver: str | None, probe: Probe) -> str | None:
    """Returns why a module cannot run here, or None."""
    if module.undecodable:
        return f"the installed runtime cannot load it ({module.undecodable})"
    for name in module.dependencies:
        if name not in _RUNTIME_MODULES:
            return f"it needs the runtime module {name!r}, which IREE's Python runtime lacks"
    first = choose_driver(module, driver, probe)
    drivers = first, *other_drivers(module, first)
    return next(filter(None, (_device_problem(module, each, probe) for each in drivers)), None)


def _device_problem(module: CompiledModule, driver: str, probe: Probe) -> str | None:
    if not is_cpu_driver(driver):
        return probe(driver)
    machine = _ARCHITECTURES.get(platform.machine().lower(), platform.machine().lower())
    native = {f"embedded-elf-{machine}", f"{_SYSTEM_FORMATS.get(platform.system())}-{machine}"}
    if not module.formats or any(name.startswith("vmvx") for name in module.formats):
        return None
    if native.isdisjoint(module.formats):
        return f"its code is {' or '.join(module.formats)}, and this CPU is {machine}"
    by_target = (absent_features() & set(needed) for needed in module.cpu_features)
    if missing := min(by_target, key=len, default=None):
        return f"it was compiled for {describe_features(missing)}, which this CPU lacks"
    return None


def absent_features() -> frozenset[str]:
    """Returns LLVM's names for the features that IREE knows and finds missing in this CPU.

    On a system where IREE finds none at all, it cannot tell.
    """
    present = present_features()
    return frozenset(_features().keys() - present if present else ())


def present_features() -> frozenset[str]:
    """Returns those that it finds."""
    return frozenset(name for name, answer in _features().items() if answer == "1")


@cache
def _features() -> dict[str, str]:
    report = processes.run([find_tool("iree-cpuinfo")], _TIME_LIMIT).text
    return dict(re.findall(r"^(\S+) +([01])$", report, re.MULTILINE))
