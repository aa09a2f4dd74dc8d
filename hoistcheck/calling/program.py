"""A module in IREE's runtime: its devices, its buffers and its calls. Nothing here checks a call.

This is the only code that uses the runtime's bindings to call a module. It raises their errors.
"""

import mmap
import sys
import threading
import traceback
from collections.abc import Callable, Collection, Sequence
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import numpy as np

# The bindings alone: the iree.runtime package takes several times as long to import.
from iree._runtime.libs import _runtime as rt
from numpy.typing import NDArray

from hoistcheck.artifacts.records import ArchiveFile

RUNTIME_ERRORS = (RuntimeError, ValueError, IndexError)
"""What the bindings raise for a status that is not OK."""

SCALARS = (int, float)

View = Any
"""A tensor on a device. It has a `shape`, an `element_type` and a `byte_length`."""

_ON_DEVICE, _ANY_USE = int(rt.MemoryType.DEVICE_LOCAL), int(rt.BufferUsage.DEFAULT)
_P = ParamSpec("_P")
_R = TypeVar("_R")
_BYTE = np.dtype(np.uint8)
_KEEPING = "caching:*=*;512mib;256"
"""It keeps up to 256 buffers of any size, as long as all but one of them take under 512 MiB."""
_MOST_NEW_BYTES = 4 << 20
_flags = threading.Lock()
"""The runtime takes a number of threads only from a flag of the whole process."""


def open_device(driver: str, threads: int | None = None, *, keeps: bool = False) -> Any:
    """Returns the device of a URI, or a driver's default one. `threads` is for local-task.

    One that `keeps` freed buffers hands them out again.
    """
    with _flags:
        if threads:
            rt.parse_flags(f"--task_topology_group_count={threads}")
        try:
            found = rt.create_hal_driver(driver.partition("://")[0])
        finally:
            if threads:
                rt.parse_flags("--task_topology_group_count=0")
    if "://" in driver:
        return found.create_device_by_uri(driver)
    return found.create_default_device(allocators=[_KEEPING] if keeps else None)


class Devices:
    """The devices of a module. Inputs go to the first, and one stands in for all of its driver."""

    def __init__(
        self, drivers: Sequence[str], threads: int | None = None, *, keeps_scratch: bool = False
    ) -> None:
        """The system clears the pages of a large new buffer, which can take half of a call.

        So a device `keeps_scratch` for the next call, unless its driver has pools of its own.
        """
        self.keeps = keeps_scratch and {*drivers} == {"local-sync"}
        opened = {each: open_device(each, threads, keeps=self.keeps) for each in {*drivers}}
        self.instance, self.first = rt.VmInstance(), opened[drivers[0]]
        self.hal = rt.create_hal_module(self.instance, devices=[opened[d] for d in drivers])
        self._allocator = self.first.allocator
        self._made: int | None = None
        self._are_on_host = all(driver.startswith("local") for driver in drivers)

    def upload(self, data: object, shape: Sequence[int], code: int) -> View:
        """Copies contiguous bytes into a new tensor. `code` is the HAL's for its element type."""
        buffer = self._allocator.allocate_buffer_copy(_ON_DEVICE, _ANY_USE, self.first, data)
        return rt.HalBufferView(buffer, shape, code)

    def drop_kept(self) -> None:
        """Frees the buffers that wait to be handed out again."""
        if self.keeps:
            self._allocator.trim()
            self._made = None

    def end_call(self) -> None:
        """A buffer serves only its own size. If a call needed new ones, the old are of no use."""
        made, self._made = self._made, self._allocator.statistics.get("device_bytes_allocated", 0)
        if made is not None and self._made - made > _MOST_NEW_BYTES:
            self.drop_kept()

    def bytes_of(self, view: View) -> NDArray[np.uint8]:
        """Returns a tensor's bytes. They last only as long as this very array, not a view of it."""
        if not (size := view.byte_length):
            return np.empty(0, _BYTE)
        source = view if self._are_on_host else self._mappable(view.get_buffer())
        mapped: NDArray[np.uint8] = source.map().asarray((size,), _BYTE)
        return mapped

    def _mappable(self, buffer: Any) -> Any:
        """Returns a buffer, or a copy of it on the host if it cannot be mapped."""
        visible, mapping = int(rt.MemoryType.HOST_VISIBLE), int(rt.BufferUsage.MAPPING_SCOPED)
        if buffer.memory_type() & visible and buffer.allowed_usage() & mapping:
            return buffer
        staging = self._allocator.allocate_buffer(
            int(rt.MemoryType.HOST_LOCAL) | int(rt.MemoryType.DEVICE_VISIBLE),
            int(rt.BufferUsage.TRANSFER_TARGET) | mapping,
            buffer.byte_length(),
        )
        done = rt.HalFence.create_at(self.first.create_semaphore(0), 1)
        self.first.queue_copy(buffer, staging, rt.HalFence(0), done)
        done.wait()
        return staging

    def parameters(
        self, archives: Sequence[ArchiveFile], aligned: Collection[tuple[str, str]] = ()
    ) -> Any:
        """Returns the runtime module that serves some archives.

        `aligned` has the scope and key of parameters to copy to aligned memory first.
        """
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
        providers = (index.create_provider(scope=scope) for scope, index in indexes.items())
        return rt.create_io_parameters_module(self.instance, *providers)


class Program:
    """A module that has been mapped and initialized. Its calls take turns, as it may have state."""

    def __init__(self, devices: Devices, path: str, parameters: Any) -> None:
        self.devices = devices
        self._module = rt.VmModule.wrap_buffer(devices.instance, _mapped(path, whole=True))
        self._context = rt.VmContext(devices.instance, [devices.hal, parameters, self._module])
        self._turn = threading.Lock()

    def lookup(self, name: str) -> Any:
        """Returns a function for `call`."""
        return self._module.lookup_function(name)

    def call(self, function: Any, arguments: Sequence[Any], asynchronous: bool = False) -> Any:
        """Calls with tensors and scalars, waits, and returns a list for `result` to read."""
        inputs, results = rt.VmVariantList(len(arguments) + 2), rt.VmVariantList(1)
        for argument in arguments:
            if isinstance(argument, int):
                inputs.push_int(argument)
            elif isinstance(argument, float):
                inputs.push_float(argument)
            else:
                inputs.push_ref(argument)
        if asynchronous:
            done = rt.HalFence.create_at(self.devices.first.create_semaphore(0), 1)
            inputs.push_ref(rt.HalFence(0))
            inputs.push_ref(done)
        with self._turn:
            self._context.invoke(function, inputs, results)
            if asynchronous:
                done.wait()
            if self.devices.keeps:
                self.devices.end_call()
        return results


def frees_tensors_on_failure(method: Callable[_P, _R]) -> Callable[_P, _R]:
    """A tensor that is freed after its device crashes, and an error's frames can outlive that."""

    @wraps(method)
    def guarded(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        earlier = sys.exception()
        try:
            return method(*args, **kwargs)
        except BaseException as raised:
            error: BaseException | None = raised
            while error and error is not earlier:
                traceback.clear_frames(error.__traceback__)
                error = error.__context__
            raise

    return guarded


def result(results: Any, index: int) -> View | int | float | None:
    """Returns one result of a call. One that is neither a tensor nor a scalar is None."""
    value = results.get_variant(index)
    if isinstance(value, SCALARS) or value is None:
        return value
    return value.deref(rt.HalBufferView) if value.isinstance(rt.HalBufferView) else None


def _mapped(path: str, *, whole: bool = False) -> mmap.mmap:
    """The bindings take only UTF-8 names, and open a module for writing too.

    They read the `whole` of a module in at once, so the same is done here.
    """
    with Path(path).open("rb") as file:
        if whole and sys.platform == "linux":
            return mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ)
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _aligned(aligned: Collection[tuple[str, str]], scope: str, index: Any) -> Any:
    copy = rt.ParameterIndex()
    for key, entry in index.items():
        if (scope, key) in aligned and entry.length:
            pages = mmap.mmap(-1, entry.length)
            source = entry.file_view if entry.is_file else entry.splat_pattern
            np.frombuffer(pages, np.uint8).reshape(-1, len(source))[:] = np.frombuffer(
                source, np.uint8
            )
            copy.add_buffer(key, pages)
        elif entry.is_file:
            handle, offset = entry.file_storage
            copy.add_from_file_handle(key, handle, entry.length, offset=offset)
        else:
            copy.add_splat(key, np.frombuffer(entry.splat_pattern, np.uint8), entry.length)
    return copy
