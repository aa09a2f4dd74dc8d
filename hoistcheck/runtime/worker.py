"""What a worker does with IREE's runtime.

It sends the name of each stage as it begins, and any outputs. Its start-up is paid for every
sample, so it imports little.
"""

import mmap
import pickle
import re
import sys
from array import array
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

# The bindings alone: the iree.runtime package takes several times as long to import.
from iree._runtime.libs import _runtime as rt

from hoistcheck.runtime.records import Resident, Sample
from hoistcheck.runtime.requests import ArchiveFile, Operand, Ran, RunModule, Tensor
from hoistcheck.support.workers import send

_MAX_CALLS = 20_000


class _Memory(NamedTuple):
    resident: int
    anonymous: int
    peak: int


def probe(driver: str) -> None:
    """Raises an error unless a driver has a device."""
    open_device(driver)


def open_device(driver: str) -> Any:
    """Returns the device of a URI, or a driver's default one."""
    found = rt.get_cached_hal_driver(driver.partition("://")[0])
    return found.create_device_by_uri(driver) if "://" in driver else found.create_default_device()


def parameter_providers(
    archives: Sequence[ArchiveFile], aligned: Collection[tuple[str, str]] = ()
) -> list[Any]:
    """Returns a provider for each scope. `aligned` is as in `RunModule`."""
    indexes: dict[str, Any] = {}
    for archive in archives:
        index = indexes.setdefault(archive.scope, rt.ParameterIndex())
        handle = rt.FileHandle.wrap_memory(_mapped(archive.path))
        if archive.format == "irpa":
            index.load_from_file_handle(handle, archive.format)
            continue
        for entry in archive.entries:
            index.add_from_file_handle(entry.key, handle, entry.length, offset=entry.offset)
    if aligned:
        indexes = {scope: _aligned(aligned, scope, index) for scope, index in indexes.items()}
    return [index.create_provider(scope=scope) for scope, index in indexes.items()]


def _mapped(path: str, *, whole: bool = False) -> mmap.mmap:
    """The bindings take only UTF-8 names, and open a module for writing too.

    They read the `whole` of a module in at once, so the same is done here.
    """
    with Path(path).open("rb") as file:
        if whole and sys.platform == "linux":
            return mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ)
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _aligned(aligned: Collection[tuple[str, str]], scope: str, index: Any) -> Any:
    result = rt.ParameterIndex()
    for key, entry in index.items():
        if (scope, key) in aligned and entry.length:
            pages = mmap.mmap(-1, entry.length)
            source = entry.file_view if entry.is_file else entry.splat_pattern
            np.frombuffer(pages, np.uint8).reshape(-1, len(source))[:] = np.frombuffer(
                source, np.uint8
            )
            result.add_buffer(key, pages)
        elif entry.is_file:
            handle, offset = entry.file_storage
            result.add_from_file_handle(key, handle, entry.length, offset=offset)
        else:
            result.add_splat(key, np.frombuffer(entry.splat_pattern, np.uint8), entry.length)
    return result


def run(job: RunModule) -> Ran:
    """Loads a module and calls it."""
    send("opening the device")
    drivers = (job.driver, *job.other_drivers)
    # One device stands in for all of its driver, so that one allocator counts everything.
    opened = {driver: open_device(driver) for driver in dict.fromkeys(drivers)}
    instance, device = rt.VmInstance(), opened[job.driver]
    modules = [rt.create_hal_module(instance, devices=[opened[driver] for driver in drivers])]
    arguments = [_upload(device, operand) for operand in job.inputs]
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")  # Resets Linux's peak RSS.
    before, counts_before = _memory(), _counts(device)

    send("reading parameters")
    start = perf_counter()
    modules.append(
        rt.create_io_parameters_module(instance, *parameter_providers(job.archives, job.aligned))
    )
    send("loading")
    module = rt.VmModule.wrap_buffer(instance, _mapped(job.path, whole=True))
    context = rt.VmContext(instance, [*modules, module])
    load_seconds = perf_counter() - start
    loaded, counts = _memory(), _counts(device)

    send("calling")
    call = _caller(job, device, context, module.lookup_function(job.function), arguments)
    first_seconds, results = call()
    if job.send_outputs:
        send(tuple(_download(device, results, index) for index in range(len(results))))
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


def _caller(
    job: RunModule, device: Any, context: Any, function: Any, arguments: list[Any]
) -> Callable[[], tuple[float, Any]]:
    def call() -> tuple[float, Any]:
        inputs, results = rt.VmVariantList(len(arguments) + 2), rt.VmVariantList(1)
        for argument in arguments:
            if isinstance(argument, int):
                inputs.push_int(argument)
            elif isinstance(argument, float):
                inputs.push_float(argument)
            else:
                inputs.push_ref(argument.ref)
        done = rt.HalFence.create_at(device.create_semaphore(0), 1) if job.asynchronous else None
        if done is not None:
            inputs.push_ref(rt.HalFence(0).ref)
            inputs.push_ref(done.ref)
        start = perf_counter()
        context.invoke(function, inputs, results)
        if done is not None:
            done.wait()
        return perf_counter() - start, results

    return call


def _upload(device: Any, operand: Operand) -> Any:
    if not isinstance(operand, Tensor):
        return operand
    buffer = device.allocator.allocate_buffer_copy(
        memory_type=int(rt.MemoryType.DEVICE_LOCAL),
        allowed_usage=int(rt.BufferUsage.DEFAULT),
        device=device,
        buffer=operand.data,
    )
    return rt.HalBufferView(buffer, operand.shape, operand.code)


def _download(device: Any, results: Any, index: int) -> Operand | None:
    value = results.get_variant(index)
    if isinstance(value, int | float):
        return value
    if value is None or not value.isinstance(rt.HalBufferView):
        return None
    view = value.deref(rt.HalBufferView)
    buffer, size = view.get_buffer(), view.byte_length
    if not size:
        return Tensor(int(view.element_type), tuple(view.shape), b"")
    host = _mappable(device, buffer).map().asarray([size], np.dtype(np.uint8))
    # Pickled straight from the buffer, as a copy would count towards the RSS.
    data: Any = pickle.PickleBuffer(memoryview(host).toreadonly())
    return Tensor(int(view.element_type), tuple(view.shape), data)


def _mappable(device: Any, buffer: Any) -> Any:
    """Returns a buffer, or a copy of it on the host if it cannot be mapped."""
    visible, mapping = int(rt.MemoryType.HOST_VISIBLE), int(rt.BufferUsage.MAPPING_SCOPED)
    if buffer.memory_type() & visible and buffer.allowed_usage() & mapping:
        return buffer
    staging = device.allocator.allocate_buffer(
        int(rt.MemoryType.HOST_LOCAL) | int(rt.MemoryType.DEVICE_VISIBLE),
        int(rt.BufferUsage.TRANSFER_TARGET) | mapping,
        buffer.byte_length(),
    )
    done = rt.HalFence.create_at(device.create_semaphore(0), 1)
    device.queue_copy(buffer, staging, rt.HalFence(0), done)
    done.wait()
    return staging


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
