"""IREE's compiler library, used in this process to read and write MLIR."""

import ctypes
import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from iree.compiler import _mlir_libs, passmanager

from hoistcheck.ir import mlir
from hoistcheck.ir.bytecode import make_mappable
from hoistcheck.ir.mlir import Operation
from hoistcheck.ir.walking import children
from hoistcheck.support.compiler_messages import shorten
from hoistcheck.support.errors import HoistcheckError, InputError, ToolError
from hoistcheck.support.files import utf8_name

_WORTH_RELEASING = 1 << 20
_large = threading.Event()
"""Set when a module has been opened that is worth the time of a full collection."""


def compiler_library() -> ctypes.CDLL:
    """Returns the shared library behind the bindings, which also exports MLIR's C API."""
    return ctypes.CDLL(str(next(Path(_mlir_libs.__file__).parent.glob("*IREECompiler.*"))))


@contextmanager
def opened(path: Path, label: str | None = None) -> Iterator[Operation]:
    """Yields the module in an MLIR file, within a context of its own.

    `label` is for a user's file. Without one, the file is a stage that the compiler wrote.
    """
    release_memory()
    if path.stat().st_size >= _WORTH_RELEASING:
        _large.set()
    context = mlir.Context()
    context.enable_multithreading(False)
    collecting = gc.isenabled()
    # A graph is many small objects that all live to the end, so collections would find nothing.
    gc.disable()
    try:
        with context, mlir.Location.unknown():
            try:
                with utf8_name(path) as name:
                    module = mlir.Module.parseFile(name)
            except mlir.MLIRError as error:
                raise _unreadable(label, str(error)) from None
            yield module.operation
    finally:
        if collecting:
            gc.enable()


def _unreadable(label: str | None, diagnostics: str) -> HoistcheckError:
    cause = shorten(diagnostics)
    if label:
        return InputError(
            f"{label} is not MLIR that this release of IREE can read. "
            f"Fix it, or export it again.\n{cause}"
        )
    if "see current operation" in diagnostics:  # Only the verifier adds that note.
        return ToolError(
            "a stage of the compilation made IR that does not verify. That is a fault of IREE or "
            f"of hoistcheck, not of your installation. Please report it with the model.\n{cause}"
        )
    return ToolError(
        "IREE's Python bindings cannot read what iree-compile wrote. If that is your own build, "
        f"install the iree-base-compiler that goes with it.\n{cause}"
    )


def release_memory() -> None:
    """Gives back the memory of the modules that were opened, before the compiler needs its own."""
    if not _large.is_set():
        return
    _large.clear()
    gc.collect()
    with suppress(AttributeError):  # Only glibc has it, and needs it.
        ctypes.CDLL(None).malloc_trim(0)


def save(module: Operation, path: Path) -> None:
    """Writes a module as bytecode."""
    with path.open("wb") as file:
        module.write_bytecode(file)
    make_mappable(path)


def run_passes(module: Operation, pipeline: str) -> None:
    passmanager.PassManager.parse(f"builtin.module({pipeline})").run(module)


def printed_devices(module: Operation) -> list[str]:
    """Returns the printed attribute of each device that a module is compiled for."""
    return [
        str(op.attributes["initial_value"])
        for op in children(module)
        if op.name == "util.global"
        and "initial_value" in op.attributes
        and str(op.attributes["type"]) == "!hal.device"
    ]
