"""What a worker does with IREE's runtime.

It sends the name of each stage as it begins, and any outputs. Its start-up is paid for every
sample, so it imports little.
"""

import pickle
import re
import sys
from array import array
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

# The bindings alone: the iree.runtime package takes several times as long to import.
from iree._runtime.libs import _runtime as rt

from hoistcheck.calling.program import Devices, Program, View, open_device, result
from hoistcheck.runtime.records import Resident, Sample
from hoistcheck.runtime.requests import Operand, Ran, RunModule, Tensor
from hoistcheck.support.workers import send

_MAX_CALLS = 20_000


class _Memory(NamedTuple):
    resident: int
    anonymous: int
    peak: int


def probe(driver: str) -> None:
    """Raises an error unless a driver has a device."""
    open_device(driver)


def run(job: RunModule) -> Ran:
    """Loads a module and calls it."""
    send("opening the device")
    # One device stands in for all of its driver, so that one allocator counts everything.
    devices = Devices((job.driver, *job.other_drivers))
    device, arguments = devices.first, [_upload(devices, operand) for operand in job.inputs]
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")  # Resets Linux's peak RSS.
    before, counts_before = _memory(), _counts(device)

    send("reading parameters")
    start = perf_counter()
    parameters = devices.parameters(job.archives, job.aligned)
    send("loading")
    program = Program(devices, job.path, parameters)
    load_seconds = perf_counter() - start
    loaded, counts = _memory(), _counts(device)

    send("calling")
    function = program.lookup(job.function)

    def call() -> tuple[float, Any]:
        start = perf_counter()
        results = program.call(function, arguments, job.asynchronous)
        return perf_counter() - start, results

    first_seconds, results = call()
    if job.send_outputs:
        send(tuple(_download(devices, result(results, index)) for index in range(len(results))))
    del results
    times = array("d")
    deadline = perf_counter() + (job.seconds or 0)
    while job.seconds is not None and len(times) < _MAX_CALLS:
        times.append(call()[0])
        if perf_counter() >= deadline:
            break
    rss = _resident(before, loaded, _memory())
    latency = sorted(times)[len(times) // 2] if times else first_seconds
    return Ran(
        Sample(load_seconds, first_seconds, latency, len(times), rss),
        live_bytes=counts["live"] - counts_before["live"],
        scratch_bytes=_scratch(device, counts, call) if job.driver == "local-sync" else 0,
    )


def _upload(devices: Devices, operand: Operand) -> Any:
    if not isinstance(operand, Tensor):
        return operand
    return devices.upload(operand.data, operand.shape, operand.code)


def _download(devices: Devices, value: View | int | float | None) -> Operand | None:
    if value is None or isinstance(value, int | float):
        return value
    # Pickled straight from the buffer, as a copy would count towards the RSS.
    data: Any = pickle.PickleBuffer(devices.bytes_of(value).data.toreadonly())
    return Tensor(int(value.element_type), tuple(value.shape), data)


def _counts(device: Any) -> dict[str, int]:
    """Returns the allocator's statistics, for each kind of memory and in total."""
    counts = dict(device.allocator.statistics)
    for kind in ("host", "device"):
        counts[kind] = counts[f"{kind}_bytes_allocated"] - counts[f"{kind}_bytes_freed"]
    peak = counts["host_bytes_peak"] + counts["device_bytes_peak"]
    return counts | {"live": counts["host"] + counts["device"], "peak": peak}


def _scratch(device: Any, loaded: dict[str, int], call: Callable[[], object]) -> int:
    """Returns a call's peak.

    The allocator's peak cannot be reset. If it may date from loading, ballast brings the live bytes
    up to it, and one more call shows how far it rises.
    """
    counts = _counts(device)
    if counts["peak"] > loaded["peak"] and not loaded["host_bytes_peak"]:
        return counts["peak"] - loaded["live"]
    ballast = [
        device.allocator.allocate_buffer(int(memory), int(rt.BufferUsage.TRANSFER), slack)
        for kind, memory in (
            ("host", rt.MemoryType.HOST_LOCAL),
            ("device", rt.MemoryType.DEVICE_LOCAL),
        )
        if (slack := counts[f"{kind}_bytes_peak"] - counts[kind]) > 0
    ]
    level = _counts(device)["live"]
    call()
    peak = _counts(device)["peak"]
    del ballast
    return peak - level


def _memory() -> _Memory:
    if sys.platform == "linux":
        # psutil has no peak here, and `ru_maxrss` would include the parent's.
        sizes = dict(re.findall(rb"(\w+):\s+(\d+) kB", Path("/proc/self/status").read_bytes()))
        return _Memory(*(1024 * int(sizes[key]) for key in (b"VmRSS", b"RssAnon", b"VmHWM")))
    import psutil

    info = psutil.Process().memory_info()
    if sys.platform == "win32":
        return _Memory(info.rss, info.rss, info.peak_wset)
    import resource

    return _Memory(info.rss, info.rss, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


def _resident(before: _Memory, loaded: _Memory, after: _Memory) -> Resident:
    anonymous = after.anonymous - before.anonymous
    peak = max(loaded.peak, after.peak)
    return Resident(
        process_peak_bytes=peak,
        peak_bytes=peak - before.resident,
        load_peak_bytes=loaded.peak - before.resident,
        mapped_bytes=max(0, after.resident - before.resident - anonymous),
        anonymous_bytes=max(0, anonymous),
    )
