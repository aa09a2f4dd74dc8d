"""The geometry of a profile's charts: scratch over one call, and time by kind of layer."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from hoistcheck.profiling.records import Moment
from hoistcheck.reporting.model.profile_rows import shown_times
from hoistcheck.reporting.model.records import BuildReport
from hoistcheck.reporting.model.settings import By, View

WIDTH, HEIGHT = 560, 130
_COLOURS = 8
_OTHER = "everything else"
_LEAST_WIDTH = 0.75


@dataclass(frozen=True)
class Timeline:
    """Scratch from the start of a call to its end, in a box of WIDTH by HEIGHT."""

    live: str
    """The outline of an area, as the data of an SVG path."""
    allocated: str
    most_bytes: int
    seconds: float | None
    """The length of the axis. None if steps are drawn equally wide, as they were not timed."""
    steps: list[tuple[float, float, Moment]]
    """The left edge and width of each step that is wide enough to point at."""
    peak: tuple[float, float, Moment]
    """The place of the step that the scratch rows describe."""


def timeline(moments: Sequence[Moment]) -> Timeline:
    """Lays the steps out from left to right, each as wide as its time."""
    seconds = sum(moment.seconds or 0 for moment in moments)
    lengths = [
        (moment.seconds or 0) / seconds if seconds else 1 / len(moments) for moment in moments
    ]
    edges = [round(WIDTH * share, 1) for share in accumulate(lengths, initial=0.0)]
    most = max(1, *(moment.allocated_bytes for moment in moments))

    def height(size: int) -> float:
        return round(HEIGHT * (1 - size / most), 1)

    def outline(sizes: Sequence[int]) -> str:
        corners = (f"V{height(size)}H{edge}" for size, edge in zip(sizes, edges[1:], strict=True))
        return f"M0 {HEIGHT}{''.join(corners)}V{HEIGHT}"

    steps = [(edges[n], round(edges[n + 1] - edges[n], 1), m) for n, m in enumerate(moments)]
    left, width, top = max(steps, key=lambda step: (step[2].allocated_bytes, step[2].live_bytes))
    return Timeline(
        live=outline([moment.live_bytes for moment in moments]),
        allocated=outline([moment.allocated_bytes for moment in moments]),
        most_bytes=most,
        seconds=seconds or None,
        steps=[step for step in steps if step[1] >= _LEAST_WIDTH],
        peak=(round(left + width / 2, 1), height(top.live_bytes), top),
    )


def time_by_kind(builds: Sequence[BuildReport]) -> tuple[list[str], list[list[float]]]:
    """Returns the slowest kinds of layer and one for the rest, and each build's seconds in them."""
    totals = [defaultdict[str, float](float) for _ in builds]
    shares = defaultdict[str, float](float)
    for build, total in zip(builds, totals, strict=True):
        whole = sum(row.seconds for row in build.time_rows) or 1
        for row in shown_times(build.time_rows, View(By.TYPE, top=0)):
            total[row.name] += row.seconds
            shares[row.name] += row.seconds / whole
    kinds = sorted(shares, key=lambda name: -shares[name])[:_COLOURS]
    bars = [
        [*(total[kind] for kind in kinds), sum(t for n, t in total.items() if n not in kinds)]
        for total in totals
    ]
    return [*kinds, _OTHER], bars
