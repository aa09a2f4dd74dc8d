"""Bare modules as reports of one build, so that `diff` and `check` can take either."""

from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from hoistcheck.reporting.model.accounting import bare_rows
from hoistcheck.reporting.model.documents import is_report, read_report
from hoistcheck.reporting.model.records import BuildReport, Report
from hoistcheck.runtime.measuring import Subject, measure_side_by_side
from hoistcheck.runtime.options import RunOptions
from hoistcheck.runtime.records import Measurement
from hoistcheck.support.files import read_head
from hoistcheck.version import tool_versions


def is_module(path: Path) -> bool:
    """Does a file look like a .vmfb, whole or not?"""
    if not path.is_file() or path.suffix.lower() == ".vmfb":
        return path.suffix.lower() == ".vmfb"
    head = read_head(path, "model, module or report", 12)
    return head.startswith(b"PK\x03\x04") or head[8:] == b"IREE"


def open_reports(paths: Sequence[Path], options: RunOptions, *, run: bool) -> list[Report]:
    """Reads the saved reports among `paths`, and measures the modules side by side."""
    saved = {
        path: read_report(path)
        for path in dict.fromkeys(paths)
        if path.is_fifo() or is_report(path)
    }
    subjects = [Subject(path) for path in paths if path not in saved]
    outcomes = iter(measure_side_by_side(subjects, options, run=run, needs_parameters=False))
    return [saved.get(path) or _as_report(next(outcomes).measurement) for path in paths]


def _as_report(measured: Measurement) -> Report:
    figures: dict[str, Any] = {each.name: getattr(measured, each.name) for each in fields(measured)}
    figures["rows"] = bare_rows(measured)
    build = BuildReport(**figures, policy="")
    return Report(versions=tool_versions(), model=measured.module, builds=(build,))
