"""ONNX input: reading a model, repairing it for IREE, and importing it as MLIR.

The work runs in a child process, so this module imports neither onnx nor the compiler.
"""

import logging
import mmap
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from hoistcheck.frontend.base import Frontend, Source
from hoistcheck.frontend.onnx.records import Change, DataFile, Imported, Prepared, summarize
from hoistcheck.frontend.options import OnnxOptions
from hoistcheck.support import claims
from hoistcheck.support.errors import InputError
from hoistcheck.support.files import atomic_output, read_head
from hoistcheck.support.isolation import call_isolated

__all__ = [
    "Change",
    "Imported",
    "OnnxFrontend",
    "Prepared",
    "data_files",
    "import_model",
    "prepare_model",
]

_logger = logging.getLogger(__name__)
_LOCATION_KEY = b"\n\x08location"
_MOST_WARNINGS = 10


class OnnxFrontend(Frontend):
    reference = "onnxruntime"
    original = f"{__name__}.original:OnnxOriginal"

    def recognises(self, head: bytes, path: Path) -> bool:
        return True

    def open(self, path: Path, label: str, options: OnnxOptions, folder: Path) -> Source:
        output = folder / f"{path.stem[:64]}.mlirbc"
        facts = import_model(path, options, output)
        return Source(
            output,
            label,
            self,
            imported=True,
            input_names=facts.input_names,
            output_names=facts.output_names,
            data_files=facts.data_files,
            flags=facts.flags,
            reference_rounds=facts.allows_rounding,
            operators=facts.operators,
            dimensions=facts.dimensions,
            options=options,
        )

    def run_reference(
        self, source: Source, inputs: Sequence[Any], function: str | None = None
    ) -> Sequence[Any]:
        feed = dict(zip(source.input_names, inputs, strict=True))
        return list(call_isolated(f"{__name__}.reference:run", (source.label, feed), source.label))


def import_model(path: Path, options: OnnxOptions, output: Path) -> Imported:
    """Repairs a model and writes it to `output` as MLIR bytecode with locations."""
    data_files(path)  # Their size counts towards the import's limits.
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
    """Returns the files that hold a model's external data, and claims them as inputs."""
    read_head(path, "model")
    if path.is_file():
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            if data.find(_LOCATION_KEY) < 0:
                return ()
    found = tuple(_run("list_data_files", path))
    for each in found:
        claims.reads(each, claims.MODEL_DATA)
    return found


def _run(job: str, path: Path, *arguments: object) -> Any:
    return call_isolated(f"{__name__}.child_process:{job}", (path, *arguments), subject=str(path))


def _warn(path: Path, warnings: tuple[str, ...]) -> None:
    for warning in warnings[:_MOST_WARNINGS]:
        _logger.warning("%s: %s", path, warning)
    if len(warnings) > _MOST_WARNINGS:
        _logger.warning("%s: and %d more warnings", path, len(warnings) - _MOST_WARNINGS)
