"""The fresh process in which IREE's runtime does one job.

It reads the job from stdin and writes messages to stdout: each stage as it begins, any outputs,
and last the answer. Its start-up is paid for every sample, so it imports little.
"""

import mmap
import os
import pickle
import resource
import sys
from array import array
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

# The bindings alone: the iree.runtime package takes several times as long to import.
from iree._runtime.libs import _runtime as rt

from hoistcheck.runtime.records import Resident, Sample
from hoistcheck.runtime.requests import (
    ArchiveFile,
    Failed,
    Job,
    ListEntries,
    OpenDevice,
    Operand,
    Ran,
    RunModule,
    Tensor,
)

Send = Callable[[object], None]

_MAX_CALLS = 20_000


def main() -> None:
    """Does the job on stdin."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    channel = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # A module may print.

    def send(message: object) -> None:
        pickle.dump(message, channel, protocol=5)
        channel.flush()

    try:
        send(_answer(pickle.load(sys.stdin.buffer), send))
    except Exception as error:
        send(Failed(str(error) or type(error).__name__))
    os._exit(0)


def _answer(job: Job, send: Send) -> object:
    if isinstance(job, OpenDevice):
        return bool(_open_device(job.driver))
    if isinstance(job, ListEntries):
        return [
            (key, entry.file_storage[1] if entry.is_file else None, entry.length)
            for key, entry in _index(job.archive).items()
        ]
    return _run(job, send)


def _open_device(driver: str) -> Any:
    found = rt.get_cached_hal_driver(driver.partition("://")[0])
    return found.create_device_by_uri(driver) if "://" in driver else found.create_default_device()


def _index(archive: ArchiveFile, index: Any = None) -> Any:
    index = rt.ParameterIndex() if index is None else index
    index.load(archive.path, format=archive.format)
    return index


def _providers(job: RunModule) -> list[Any]:
    indexes: dict[str, Any] = {}
    for archive in job.archives:
        indexes[archive.scope] = _index(archive, indexes.get(archive.scope))
    if job.aligned:
        indexes = {scope: _aligned(job, scope, index) for scope, index in indexes.items()}
    return [index.create_provider(scope=scope) for scope, index in indexes.items()]


def _aligned(job: RunModule, scope: str, index: Any) -> Any:
    result = rt.ParameterIndex()
    for key, entry in index.items():
        if (scope, key) in job.aligned and entry.length:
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


def _run(job: RunModule, send: Send) -> Ran:
    send("opening the device")
    instance, device = rt.VmInstance(), _open_device(job.driver)
    modules = [rt.create_hal_module(instance, device)]
    arguments = [_upload(device, operand) for operand in job.inputs]
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak RSS.
    before, counts_before = _memory(), _counts(device)

    send("reading parameters")
    start = perf_counter()
    modules.append(rt.create_io_parameters_module(instance, *_providers(job)))
    send("loading")
    module = rt.VmModule.mmap(instance, job.path)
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


def _memory() -> dict[str, int]:
    """Returns Linux's figures for this process. `ru_maxrss` would include the parent's peak."""
    try:
        lines = Path("/proc/self/status").read_text().splitlines()
    except OSError:
        return {}
    fields = (line.split() for line in lines if line.endswith(" kB"))
    return {name.rstrip(":"): int(size) * 1024 for name, size, _ in fields}


def _resident(
    before: dict[str, int], loaded: dict[str, int], after: dict[str, int]
) -> Resident | None:
    if not {"VmHWM", "VmRSS", "RssAnon"} <= after.keys():
        return None
    anonymous = after["RssAnon"] - before["RssAnon"]
    peak = max(loaded["VmHWM"], after["VmHWM"])
    return Resident(
        process_peak_bytes=peak,
        peak_bytes=peak - before["VmRSS"],
        load_peak_bytes=loaded["VmHWM"] - before["VmRSS"],
        mapped_bytes=max(0, after["VmRSS"] - before["VmRSS"] - anonymous),
        anonymous_bytes=max(0, anonymous),
    )


if __name__ == "__main__":
    main()
