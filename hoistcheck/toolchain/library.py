"""IREE's compiler library, used in this process to read and write MLIR."""

import ctypes
import gc
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from iree.compiler import _mlir_libs, ir

from hoistcheck.errors import InputError
from hoistcheck.toolchain.diagnostics import shorten


def compiler_library() -> ctypes.CDLL:
    """Returns the shared library behind the bindings, which also exports MLIR's C API."""
    return ctypes.CDLL(str(next(Path(_mlir_libs.__file__).parent.glob("*IREECompiler.*"))))


@contextmanager
def opened(path: Path, label: str | None = None) -> Iterator[Any]:
    """Yields the module in an MLIR file, within a context of its own."""
    release_memory()
    context = ir.Context()
    context.enable_multithreading(False)
    collecting = gc.isenabled()
    # A graph is many small objects that all live to the end, so collections would find nothing.
    gc.disable()
    try:
        with context, ir.Location.unknown():
            try:
                module = ir.Module.parseFile(str(path))
            except ir.MLIRError as error:
                raise InputError(
                    f"{label or path} is not MLIR that this release of IREE can read. "
                    f"Fix it, or export it again.\n{shorten(str(error))}"
                ) from None
            yield module.operation
    finally:
        if collecting:
            gc.enable()


def release_memory() -> None:
    """Gives back the memory of the modules that were opened, before the compiler needs its own."""
    gc.collect()
    with suppress(AttributeError):  # Only glibc has it, and needs it.
        ctypes.CDLL(None).malloc_trim(0)


def save(module: Any, path: Path) -> None:
    """Writes a module as bytecode."""
    with path.open("wb") as file:
        module.write_bytecode(file)


def nested_ops(op: Any, skip: frozenset[str] = frozenset()) -> Iterator[Any]:
    """Yields the ops inside `op` in order, without entering those named in `skip`."""
    pending = [op]
    while pending:
        current = pending.pop()
        if current is not op:
            yield current
        if current.name not in skip:
            blocks = (block for region in current.regions for block in region.blocks)
            pending += reversed([view.operation for block in blocks for view in block.operations])
