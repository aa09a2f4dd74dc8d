"""The layout of a treemap: a rectangle for each weight, grouped by how it is kept."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import squarify

from hoistcheck.reporting.model.records import BuildReport

KINDS = {
    "compact": "in the file, no larger than its source",
    "grown": "in the file, grown",
    "parameter": "in a parameter archive",
    "load": "made at load",
    "overhead": "code, metadata and padding",
}
_MOST_CELLS = 300
_LEAST_AREA = 12

Box = tuple[float, float, float, float]


@dataclass(frozen=True)
class Part:
    """The bytes that one row has of one kind."""

    name: str
    kind: str
    bytes: int
    is_weight: bool


def parts_of(build: BuildReport) -> Iterator[Part]:
    """Yields every byte of a build's file, archives and load-time memory."""
    for row in build.rows:
        in_file = "grown" if row.file_bytes > row.source_bytes else "compact"
        for kind, size in (
            ("overhead" if row.made_up else in_file, row.file_bytes),
            ("overhead" if row.made_up else "parameter", row.archive_bytes or row.parameter_bytes),
            ("load", row.load_bytes),
        ):
            if size:
                yield Part(row.name, kind, size, not row.made_up)


def lay_out(parts: Sequence[Part], width: float, height: float) -> list[tuple[Part, Box]]:
    """Tiles a rectangle. Parts too small to see become one for each kind."""
    sizes = sorted((part.bytes for part in parts), reverse=True)
    if not sizes:
        return []
    least = max(sum(sizes) * _LEAST_AREA / (width * height), *sizes[_MOST_CELLS:][:1], 0)
    kinds: dict[str, list[Part]] = defaultdict(list)
    for part in sorted(parts, key=lambda part: -part.bytes):
        kinds[part.kind].append(part)
    groups = sorted(kinds.values(), key=lambda group: -sum(part.bytes for part in group))
    totals = [sum(part.bytes for part in group) for group in groups]
    cells: list[tuple[Part, Box]] = []
    for group, box in zip(groups, _tile(totals, (0, 0, width, height)), strict=True):
        shown = [part for part in group if part.bytes > least]
        if len(rest := group[len(shown) :]) > 1:
            size = sum(part.bytes for part in rest)
            rest = [Part(f"[{len(rest):,} others]", group[0].kind, size, False)]
        shown = sorted(shown + rest, key=lambda part: -part.bytes)
        cells += zip(shown, _tile([part.bytes for part in shown], box), strict=True)
    return cells


def _tile(sizes: Sequence[int], box: Box) -> list[Box]:
    x, y, width, height = box
    if width <= 0 or height <= 0:
        return [(x, y, 0, 0)] * len(sizes)
    found = squarify.squarify(squarify.normalize_sizes(sizes, width, height), x, y, width, height)
    return [(each["x"], each["y"], each["dx"], each["dy"]) for each in found]
