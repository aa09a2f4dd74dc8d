"""A profile's rows, grouped for a view and compared between builds. Groups keep every share."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from hoistcheck.profiling.records import ScratchRow, TimeRow
from hoistcheck.reporting.model.grouping import layer_of
from hoistcheck.reporting.model.records import BuildReport
from hoistcheck.reporting.model.settings import By, View

_Row = TypeVar("_Row", TimeRow, ScratchRow)
_NO_WEIGHT = "no weight"


@dataclass(frozen=True)
class Change:
    """One row's seconds or bytes in two builds."""

    name: str
    before: float
    after: float

    @property
    def change(self) -> float:
        return self.after - self.before


def shown_times(rows: Sequence[TimeRow], view: View) -> list[TimeRow]:
    """Returns the slowest groups of layers, an "others" row, and the made-up rows."""
    return _shown(rows, view, _merge_times, lambda row: row.seconds)


def shown_scratch(rows: Sequence[ScratchRow], view: View) -> list[ScratchRow]:
    """Returns the largest groups of layers, an "others" row, and the made-up rows."""
    return _shown(rows, view, _merge_scratch, lambda row: row.bytes)


def kind_of(name: str) -> str:
    """Returns `/layer.*/fc1` for `/layer.3/fc1`, which the repeats of a layer have in common."""
    return re.sub(r"(?<=[./_])\d+(?![^./_])", "*", name)


def time_changes(before: BuildReport, after: BuildReport, view: View) -> list[Change]:
    """Returns the rows that differ, largest change first. Empty unless both builds have times."""
    everything = View(view.by, 0, view.depth)
    sides = (shown_times(build.time_rows, everything) for build in (before, after))
    return _changes(*([(row.name, row.seconds) for row in rows] for rows in sides))


def scratch_changes(before: BuildReport, after: BuildReport, view: View) -> list[Change]:
    """Returns the rows that differ, largest change first. Empty unless both builds have them."""
    everything = View(view.by, 0, view.depth)
    sides = (shown_scratch(build.scratch_rows, everything) for build in (before, after))
    return _changes(*([(row.name, row.bytes) for row in rows] for rows in sides))


def changes_as_json(before: BuildReport, after: BuildReport) -> dict[str, Any]:
    """Returns the keys that a profile adds to `diff --json`."""

    def listed(changes: Sequence[Change], unit: str) -> list[dict[str, Any]]:
        return [
            {"name": c.name, unit: c.change, f"before_{unit}": c.before, f"after_{unit}": c.after}
            for c in changes
        ]

    return {
        "time_rows": listed(time_changes(before, after, View()), "seconds"),
        "scratch_rows": listed(scratch_changes(before, after, View()), "bytes"),
    }


def _changes(
    before: Sequence[tuple[str, float]], after: Sequence[tuple[str, float]]
) -> list[Change]:
    if not before or not after:
        return []
    # A layer can have the name of a made-up row.
    totals: dict[str, list[float]] = defaultdict(lambda: [0, 0])
    for side, rows in enumerate((before, after)):
        for name, amount in rows:
            totals[name][side] += amount
    changes = (Change(name, old, new) for name, (old, new) in totals.items() if old != new)
    return sorted(changes, key=lambda each: -abs(each.change))


def _shown(
    rows: Sequence[_Row],
    view: View,
    merge: Callable[[str, Sequence[_Row], bool], _Row],
    amount: Callable[[_Row], float],
) -> list[_Row]:
    groups: dict[str, list[_Row]] = defaultdict(list)
    for row in rows:
        if not row.made_up:
            groups[_label(row, view)].append(row)
    merged = (merge(name, members, False) for name, members in groups.items())
    layers = sorted(merged, key=amount, reverse=True)
    if view.rows and len(layers) > view.rows + 1:
        rest = layers[view.rows :]
        layers[view.rows :] = [merge(f"[{len(rest):,} others]", rest, True)]
    return layers + [row for row in rows if row.made_up]


def _label(row: TimeRow | ScratchRow, view: View) -> str:
    if view.by is By.LAYER:
        return layer_of(row.name, view.depth)
    if view.by is By.TYPE:
        return kind_of(row.name)
    if view.by is By.PLACEMENT and isinstance(row, TimeRow):
        return row.method or _NO_WEIGHT
    return row.name


def _merge_times(name: str, rows: Sequence[TimeRow], made_up: bool) -> TimeRow:
    weights = {row.weight for row in rows if row.weight}
    methods = {row.method for row in rows if row.method}
    moved = [row.moved_bytes for row in rows if row.moved_bytes is not None]
    return TimeRow(
        name=name,
        seconds=sum(row.seconds for row in rows),
        made_up=made_up,
        dispatches=sum(row.dispatches for row in rows),
        weight=weights.pop() if len(weights) == 1 and not made_up else None,
        kernels=() if made_up else tuple(kernel for row in rows for kernel in row.kernels),
        method=methods.pop() if len(methods) == 1 and not made_up else None,
        flops=sum(row.flops or 0 for row in rows) or None,
        in_integers={row.in_integers for row in rows if row.flops} == {True},
        moved_bytes=sum(moved) if len(moved) == len(rows) else None,
    )


def _merge_scratch(name: str, rows: Sequence[ScratchRow], made_up: bool) -> ScratchRow:
    return ScratchRow(name=name, bytes=sum(row.bytes for row in rows), made_up=made_up)
