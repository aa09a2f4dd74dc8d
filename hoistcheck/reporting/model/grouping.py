"""Rows added up by weight, layer, type, placement or rule. The groups keep every byte."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from hoistcheck.reporting.model.records import WeightRow
from hoistcheck.reporting.model.settings import By, View

AS_IS = "as is"
"""Stands for the placement of a weight from which nothing is computed."""
SIZES = (
    "file_bytes",
    "memory_bytes",
    "archive_bytes",
    "parameter_bytes",
    "load_bytes",
    "source_bytes",
    "growth_bytes",
)

_PART = re.compile(r"[./:]*[^./:]+")
_SHAPE = re.compile(r"(?<![^ ])(?:[\d?]+x)+")


def grouped(rows: Iterable[WeightRow], view: View) -> list[WeightRow]:
    """Returns one row for each group of weights. Made-up rows stay as they are."""
    if view.by is By.WEIGHT:
        return list(rows)
    groups: dict[str, list[WeightRow]] = defaultdict(list)
    made_up: list[WeightRow] = []
    for row in rows:
        (made_up if row.made_up else groups[_label(row, view)]).append(row)
    return [merged(name, members) for name, members in groups.items()] + made_up


def largest(
    rows: Sequence[WeightRow], top: int, key: Callable[[WeightRow], tuple[int, ...]]
) -> list[WeightRow]:
    """Returns the `top` weights by `key`, an "others" row, and the made-up rows that hold bytes."""
    weights = sorted((row for row in rows if not row.made_up), key=key, reverse=True)
    if top and len(weights) > top + 1:
        rest = weights[top:]
        weights[top:] = [replace(merged(f"[{len(rest):,} others]", rest), made_up=True)]
    return weights + [row for row in rows if row.made_up and any(getattr(row, s) for s in SIZES)]


def by_growth(row: WeightRow) -> tuple[int, ...]:
    """Orders weights by what hoisting added to them, then by size."""
    return max(row.growth_bytes, 0), row.memory_bytes or 0, row.archive_bytes


def merged(name: str, rows: Sequence[WeightRow]) -> WeightRow:
    """Adds rows up. A type, placement or rule is kept if they all share it."""

    def shared(values: Iterable[Any]) -> Any:
        distinct = set(values)
        return distinct.pop() if len(distinct) == 1 else None

    fields: dict[str, Any] = {size: sum(getattr(row, size) or 0 for row in rows) for size in SIZES}
    words = {
        key: shared(getattr(row, key) for row in rows) for key in ("placement", "rule", "reason")
    }
    types: dict[str, Any] = {
        key: shared(elements(getattr(row, key)) for row in rows) or ""
        for key in ("source_type", "stored_type")
    }
    types = types if all(types.values()) else {}
    return WeightRow(name=name, id=f"group:{name}", **(fields | words | types))


def elements(types: str) -> str:
    """Returns `i8+f32` for `4x4xi8 + 4x4xf32`."""
    return "+".join(dict.fromkeys(_SHAPE.sub("", types).split(" + ")))


def conversion(row: WeightRow) -> str:
    """Returns a row's element type and any that it was converted to, as in `i8` or `i8>f32`."""
    source, stored = elements(row.source_type), elements(row.stored_type)
    if stored == f"{source} packed":
        return stored
    if "+" in stored:
        stored = "+".join(each for each in stored.split("+") if each != source)
    return f"{source}>{stored}" if source and stored and source != stored else source or stored


def layer_of(name: str, depth: int | None) -> str:
    """Returns a name's first `depth` parts, or else those up to its first number."""
    parts = _PART.findall(name)
    if depth is None:
        numbers = (n for n, part in enumerate(parts[:-1], 1) if re.search(r"[._]\d+$", part))
        depth = next(numbers, 1)
    layer = "".join(parts[:depth])
    # An exporter numbers the weights that it has no name for, as in `onnx::MatMul_812`.
    return (layer if len(parts) > 1 else re.sub(r"_\d+(_.*)?$", "", layer)) or name


def _label(row: WeightRow, view: View) -> str:
    if view.by is By.LAYER:
        return layer_of(row.name, view.depth)
    if view.by is By.TYPE:
        return conversion(row) or "unknown"
    return (row.placement if view.by is By.PLACEMENT else row.rule) or AS_IS
