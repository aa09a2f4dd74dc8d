"""This machine: what it is, and which modules it can run."""

import os
import platform
import re
from contextlib import suppress
from functools import cache
from pathlib import Path

from hoistcheck.artifacts.module import CompiledModule
from hoistcheck.artifacts.runtime_tools import worker_complaint
from hoistcheck.calling import drivers
from hoistcheck.calling.drivers import absent_features as absent_features
from hoistcheck.calling.drivers import is_cpu_driver as is_cpu_driver
from hoistcheck.calling.drivers import other_drivers as other_drivers
from hoistcheck.runtime.records import Machine
from hoistcheck.support import workers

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


def choose_driver(module: CompiledModule, driver: str | None = None) -> str:
    """Returns `driver`, having checked that it suits the module, or else the module's default."""
    return drivers.choose_driver(module, driver, _driver_problem)


def why_not_runnable(module: CompiledModule, driver: str | None = None) -> str | None:
    """Returns why a module cannot run here, or None. Each device is probed once, in a worker."""
    return drivers.why_not_runnable(module, driver, _driver_problem)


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
