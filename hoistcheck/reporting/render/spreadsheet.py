"""A report's rows as CSV, with sizes in bytes."""

import csv
import io

from hoistcheck.reporting.model.grouping import by_growth, grouped, largest
from hoistcheck.reporting.model.records import Report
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


def render_csv(report: Report, view: View) -> str:
    """Returns a line for each row of each build."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(("policy", *_COLUMNS, "estimated"))
    for build in report.builds:
        for row in largest(grouped(build.rows, view), view.top or 0, by_growth):
            cells = (build.policy, *(getattr(row, column) for column in _COLUMNS))
            writer.writerow((*map(inert, cells), str(build.estimated).lower()))
    return text.getvalue()


def inert(cell: object) -> object:
    """A spreadsheet would run text that starts like a formula, unless an apostrophe comes first."""
    if not isinstance(cell, str):
        return cell
    text = printable(cell)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
