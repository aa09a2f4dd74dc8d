"""A profile in words and cells, which the terminal, Markdown and HTML all share."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from hoistcheck.fusion.plans import KernelPlan
from hoistcheck.profiling.records import Peak, TimeRow, largest_workload
from hoistcheck.reporting.model import profile_rows
from hoistcheck.reporting.model.profile_rows import Change
from hoistcheck.reporting.model.records import BuildReport
from hoistcheck.reporting.model.settings import View
from hoistcheck.support.terminal import Grid
from hoistcheck.support.units import format_seconds, format_size


@dataclass(frozen=True)
class Section:
    """A table, with what it is of and how to read it."""

    title: str
    grid: Grid
    caption: str = ""


def sections(build: BuildReport, view: View) -> Iterator[Section]:
    """Yields a build's time by layer and its scratch at the peak, if it has them."""
    if build.time_rows:
        yield Section(f"Time{timed_in(build)}", time_grid(build, view), describe_peak(build.peak))
    if build.scratch_rows:
        yield Section(f"Scratch at its peak{held_in(build)}", scratch_grid(build, view))


def timed_in(build: BuildReport) -> str:
    """Returns words that say which workload the time rows are of, if there are several."""
    return f" in {build.workloads[0].name}" if len(build.workloads) > 1 else ""


def held_in(build: BuildReport) -> str:
    """Returns words that say which workload the scratch rows are of, if there are several."""
    return f" in {largest_workload(build).name}" if len(build.workloads) > 1 else ""


def time_grid(build: BuildReport, view: View) -> Grid:
    total = sum(row.seconds for row in build.time_rows)
    lines = [
        (
            row.name,
            format_seconds(row.seconds),
            _share(row.seconds, total),
            *rate_cells(row, build.peak),
            row.method or "",
            row.weight or "",
            ", ".join(dict.fromkeys(map(_kernel, row.kernels))),
        )
        for row in profile_rows.shown_times(build.time_rows, view)
    ]
    lines.append(("total", format_seconds(total), "", "", "", "", "", "", ""))
    head = ("layer", "time", "share", "GFLOP/s", "GB/s", "of peak", "method", "weight", "kernel")
    return Grid(head, tuple(lines), frozenset({6, 7, 8}))


def _kernel(plan: KernelPlan) -> str:
    blocks = plan.schedule
    return f"{plan.kind} MR {blocks.mr} NR {blocks.nr}" if blocks else str(plan.kind)


def scratch_grid(build: BuildReport, view: View) -> Grid:
    total = sum(row.bytes for row in build.scratch_rows)
    lines = [
        (row.name, format_size(row.bytes), _share(row.bytes, total))
        for row in profile_rows.shown_scratch(build.scratch_rows, view)
    ]
    return Grid(("made by", "bytes", "share"), (*lines, ("total", format_size(total), "")))


def rate_cells(row: TimeRow, peak: Peak | None) -> tuple[str, str, str]:
    """Returns a row's GFLOP/s and GB/s, and the larger of their shares of the machine's peak."""
    if row.seconds <= 0:
        return "", "", ""
    flops, moved = (row.flops or 0) / row.seconds, (row.moved_bytes or 0) / row.seconds
    if not peak or not (flops or moved):
        return _rate(flops), _rate(moved), ""
    most = (row.in_integers and peak.integer_ops_per_second) or peak.flops_per_second
    nearest = max(flops / most, moved / peak.bytes_per_second)
    return _rate(flops), _rate(moved), f"{nearest:.0%}"


def describe_peak(peak: Peak | None) -> str:
    if not peak:
        return ""
    rates = f"{_rate(peak.flops_per_second)} GFLOP/s in f32"
    if peak.integer_ops_per_second:
        rates += f" and {_rate(peak.integer_ops_per_second)} in integers"
    return (
        f"This machine peaks at {rates}, and reads memory at {_rate(peak.bytes_per_second)} GB/s. "
        '"of peak" is against the nearer limit.'
    )


def change_grids(before: BuildReport, after: BuildReport, view: View) -> Iterator[Grid]:
    """Yields the layers whose time changed, and those whose share of the scratch peak did."""
    if times := profile_rows.time_changes(before, after, view):
        yield _change_grid("time by layer", times, view, format_seconds)
    if scratch := profile_rows.scratch_changes(before, after, view):
        yield _change_grid("scratch by layer", scratch, view, lambda size: format_size(int(size)))


def _change_grid(
    title: str, changes: Sequence[Change], view: View, show: Callable[[float], str]
) -> Grid:
    def added_up(name: str, rows: Sequence[Change]) -> Change:
        return Change(name, sum(row.before for row in rows), sum(row.after for row in rows))

    shown = list(changes[: view.rows or None])
    if rest := changes[len(shown) :]:
        shown.append(added_up(f"[{len(rest):,} others]", rest))
    lines = (
        (
            row.name,
            show(row.before) if row.before else "",
            show(row.after) if row.after else "",
            ("-" if row.change < 0 else "+") + show(abs(row.change)),
        )
        for row in (*shown, added_up("total of these", changes))
    )
    return Grid((title, "before", "after", "change"), tuple(lines))


def _rate(per_second: float) -> str:
    return f"{per_second / 1e9:.1f}" if per_second else ""


def _share(part: float, whole: float) -> str:
    return f"{part / whole:.1%}" if whole else ""
