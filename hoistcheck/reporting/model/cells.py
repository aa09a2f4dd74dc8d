"""Sizes, rows and ratios as text, which reports and differences share."""

from collections.abc import Sequence

from hoistcheck.reporting.model.grouping import conversion
from hoistcheck.reporting.model.records import WeightRow
from hoistcheck.reporting.model.settings import View
from hoistcheck.runtime.statistics import Ratio, Verdict
from hoistcheck.support.terminal import Grid
from hoistcheck.support.units import format_size

ESTIMATE = "~"


def size_cell(size: int | None, estimated: bool = False) -> str:
    """Returns a size, marked if it is an estimate, or a dash if it is unknown."""
    return "-" if size is None else (ESTIMATE if estimated else "") + format_size(size)


def row_grid(
    rows: Sequence[WeightRow], view: View, *, estimated: bool = False, signed: bool = False
) -> Grid:
    """Returns rows as a table, with a total."""
    shown = {"source": "source_bytes", "file": "file_bytes"}
    shown |= {"archive": "archive_bytes"} if any(row.archive_bytes for row in rows) else {}
    shown |= {"at load": "load_bytes"} if any(row.load_bytes for row in rows) else {}
    shown |= {"growth": "growth_bytes"}

    def cell(key: str, size: int) -> str:
        text = format_size(size, signed=signed or key == "growth_bytes")
        mark = ESTIMATE if estimated and key == "load_bytes" else ""
        return mark + text if size else ""

    lines = [
        (
            row.name,
            conversion(row),
            *(cell(key, getattr(row, key)) for key in shown.values()),
            row.placement or "",
            row.rule or "",
        )
        for row in rows
    ]
    totals = (cell(key, sum(getattr(row, key) for row in rows)) for key in shown.values())
    lines.append(("total", "", *totals, "", ""))
    head = (view.by, "type", *shown, "placed", "rule")
    return Grid(head, tuple(lines), frozenset({1, len(head) - 2, len(head) - 1}))


def describe_ratio(ratio: Ratio) -> str:
    """Returns a ratio of times with its interval, and whether it stands out from the noise."""
    span = ratio.interval
    if ratio.verdict is Verdict.UNKNOWN:
        return f"{span.median:.2f}x, but too few rounds to tell that from noise"
    measured = (
        f"{span.median:.2f}x, {span.confidence:.0%} interval {span.low:.2f} to {span.high:.2f}"
    )
    noise = ", inside the noise" if ratio.verdict is Verdict.SAME else ""
    return f"{ratio.verdict}{noise} ({measured})"
