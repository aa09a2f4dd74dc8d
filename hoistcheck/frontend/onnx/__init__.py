"""ONNX input: reading a model, repairing it for IREE, and importing it as MLIR.

The work runs in a child process, so this module imports neither onnx nor the compiler.
"""

import logging
import mmap
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from hoistcheck.errors import InputError
from hoistcheck.files import atomic_output, read_head
from hoistcheck.frontend.onnx.diagnostics import explain_failure
from hoistcheck.frontend.onnx.isolation import call_isolated
from hoistcheck.frontend.onnx.records import Change, DataFile, Imported, Prepared, summarize
from hoistcheck.frontend.options import OnnxOptions

__all__ = [
    "Change",
    "Imported",
    "Prepared",
    "data_files",
    "explain_failure",
    "import_model",
    "prepare_model",
]

_logger = logging.getLogger(__name__)
_LOCATION_KEY = b"\n\x08location"
_MOST_WARNINGS = 10


def import_model(path: Path, options: OnnxOptions, output: Path) -> Imported:
    """Repairs a model and writes it to `output` as MLIR bytecode with locations."""
    with atomic_output(output) as draft:
        imported: Imported = _run("import_file", path, options, draft)
    _warn(path, imported.warnings)
    if imported.changes:
        _logger.info("prepared %s: %s", path.name, summarize(imported.changes))
    return imported


def prepare_model(path: Path, options: OnnxOptions, output: Path) -> Prepared:
    """Repairs a model and saves it. External data stays external, in `output` plus `.data`."""
    with ExitStack() as outputs:
        draft, data = outputs.enter_context(atomic_output(output)), None
        sources = {file.resolve() for file in data_files(path)}
        target = output.with_name(f"{output.name}.data")
        if output.resolve() != path.resolve():
            for file in (output, target):
                if file.resolve() in (*sources, path.resolve()):
                    raise InputError(f"{file} is part of {path}. Name another output.")
        if sources and (output.is_file() or not output.exists()):
            data = DataFile(outputs.enter_context(atomic_output(target)), target.name)
        prepared: Prepared = _run("prepare_file", path, options, draft, data)
    _warn(path, prepared.warnings)
    return prepared


def data_files(path: Path) -> tuple[Path, ...]:
    """Returns the files that hold a model's external data."""
    read_head(path, "model")
    if path.is_file():
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            if data.find(_LOCATION_KEY) < 0:
                return ()
    return tuple(_run("list_data_files", path))


def _run(job: str, path: Path, *arguments: object) -> Any:
    return call_isolated(f"{__name__}.jobs:{job}", (path, *arguments), subject=str(path))


def _warn(path: Path, warnings: tuple[str, ...]) -> None:
    for warning in warnings[:_MOST_WARNINGS]:
        _logger.warning("%s: %s", path, warning)
    if len(warnings) > _MOST_WARNINGS:
        _logger.warning("%s: and %d more warnings", path, len(warnings) - _MOST_WARNINGS)
