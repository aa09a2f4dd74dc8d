"""A report's rows as CSV, with sizes in bytes."""

import csv
import io
from collections.abc import Iterator
from dataclasses import replace

from hoistcheck.reporting.model.grouping import by_growth, grouped, largest
from hoistcheck.reporting.model.profile_rows import shown_scratch, shown_times
from hoistcheck.reporting.model.records import BuildReport, Report
from hoistcheck.reporting.model.settings import View
from hoistcheck.support.text import printable

_COLUMNS = (
    "name",
    "id",
    "source_type",
    "source_bytes",
    "stored_type",
    "file_bytes",
    "archive_bytes",
    "parameter_bytes",
    "load_bytes",
    "memory_bytes",
    "growth_bytes",
    "placement",
    "rule",
    "reason",
)
_TIME_COLUMNS = ("seconds", "dispatches", "weight", "method", "flops", "moved_bytes")


def render_csv(report: Report, view: View) -> str:
    """Returns a line for each row of each build. A profile adds columns, and lines of its own."""
    columns = ["policy", *_COLUMNS, "estimated"]
    if any(build.time_rows or build.scratch_rows for build in report.builds):
        columns += ["kind", *_TIME_COLUMNS, "scratch_bytes"]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(columns)
    for build in report.builds:
        shared = {"policy": build.policy, "estimated": str(build.estimated).lower()}
        for line in _lines(build, replace(view, top=view.top or 0)):
            writer.writerow(inert((shared | line).get(column)) for column in columns)
    return text.getvalue()


def _lines(build: BuildReport, view: View) -> Iterator[dict[str, object]]:
    for row in largest(grouped(build.rows, view), view.rows, by_growth):
        yield {"kind": "weight"} | {column: getattr(row, column) for column in _COLUMNS}
    for timed in shown_times(build.time_rows, view):
        yield {"kind": "time"} | {key: getattr(timed, key) for key in ("name", *_TIME_COLUMNS)}
    for held in shown_scratch(build.scratch_rows, view):
        yield {"kind": "scratch", "name": held.name, "scratch_bytes": held.bytes}


def inert(cell: object) -> object:
    """A spreadsheet would run text that starts like a formula, unless an apostrophe comes first."""
    if not isinstance(cell, str):
        return cell
    text = printable(cell)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
