"""Budgets on a build's sizes, and the weights to blame when one is exceeded."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal

from pydantic import PlainValidator

from hoistcheck.reporting.model.differences import Side, compare
from hoistcheck.reporting.model.records import BuildReport, WeightRow
from hoistcheck.reporting.model.workloads import counterpart, require_sizes, workloads_of
from hoistcheck.runtime.records import WorkloadReport
from hoistcheck.support.errors import InputError
from hoistcheck.support.toml_schema import Table, read_table
from hoistcheck.support.units import parse_size

VERSION = 1
SCHEMA = 1

_FIXED = ("file", "constants")
"""The figures that are the same under every workload."""
_MOST_BLAMED = 5


@dataclass(frozen=True)
class Percent:
    """A share of some other size."""

    value: Decimal


def parse_allowance(value: object) -> int | Percent:
    """Returns a size or a percentage, such as `"2 MB"` or `"5%"`, or raises ValueError."""
    if match := re.fullmatch(r"\s*\+?([0-9]{1,9}(?:\.[0-9]{1,9})?)\s*%\s*", str(value)):
        return Percent(Decimal(match[1]))
    try:
        return parse_size(value)
    except ValueError:
        raise ValueError(
            f"{str(value)[:40]!r} is neither a size nor a percentage. "
            "Write bytes, a size such as '2 MB', or a share such as '5%'"
        ) from None


_Size = Annotated[int, PlainValidator(parse_size)]
_Allowance = Annotated[int | Percent, PlainValidator(parse_allowance)]


class Budgets(Table):
    """The limits in a budget file. Each is also a flag of `check`."""

    version: Literal[1]
    max_file: _Size | None = None
    max_constants: _Size | None = None
    max_footprint: _Size | None = None
    max_state: _Size | None = None
    max_growth: _Allowance | None = None
    """Of the constants over the source weights."""
    max_increase: _Allowance | None = None
    """Of the file, the constants and the footprint, each over the baseline's."""
    baseline: Path | None = None


@dataclass(frozen=True)
class Blamed:
    """A row's part in an excess."""

    name: str
    bytes: int
    """Its size or, for a budget on growth, what it adds."""
    growth_bytes: int = 0
    """How much of its size hoisting added."""
    placement: str | None = None
    rule: str | None = None


@dataclass(frozen=True)
class Checked:
    """One figure of one build, against its budget."""

    build: str
    budget: str
    figure: str
    bytes: int
    limit_bytes: int
    excess_bytes: int
    estimated: bool
    blame: tuple[Blamed, ...]
    workload: str | None = None
    """Which workload the figure is of, if there are several."""


def read_budgets(path: Path) -> Budgets:
    """Reads a budget file. Its baseline is relative to the file."""
    budgets = read_table(path, "budget file", Budgets, VERSION)
    baseline = budgets.baseline and path.parent / budgets.baseline
    return budgets.model_copy(update={"baseline": baseline})


def require_limits(budgets: Budgets) -> None:
    """Raises InputError for budgets that could never fail."""
    if budgets.baseline and budgets.max_increase is None:
        raise InputError("a baseline needs a limit. Add --max-increase, such as 0, 1MB or 2%.")
    if budgets.max_increase is not None and not budgets.baseline:
        raise InputError("max-increase needs something to compare with. Add --baseline FILE.")
    if all(value is None for key, value in budgets if key.startswith("max_")):
        raise InputError(
            "no budget was given. Add --budgets FILE, or a limit such as --max-constants=24MB."
        )


def check_build(side: Side, budgets: Budgets, baseline: Side | None = None) -> list[Checked]:
    """Holds a build against each budget. A figure that it lacks is an error, never a pass."""
    build = side.build

    def checked(budget: str, figure: str, size: int, limit: int, blame: list[Blamed]) -> Checked:
        estimated = build.estimated or bool(
            budget == "max-increase" and baseline and baseline.build.estimated
        )
        excess = max(size - limit, 0)
        blamed = tuple(blame[:_MOST_BLAMED]) if excess else ()
        return Checked(
            side.label, budget, figure, size, limit, excess, estimated and figure != "file", blamed
        )

    found = [
        checked(f"max-{figure}", figure, _figure(side, figure), limit, _largest(build, figure))
        for figure in _FIXED
        if (limit := getattr(budgets, f"max_{figure}")) is not None
    ]
    workloads = workloads_of(build)
    names = [each.name if len(workloads) > 1 else None for each in workloads]
    for figure, limit in (("footprint", budgets.max_footprint), ("state", budgets.max_state)):
        for workload, name in zip(workloads, names, strict=True):
            if limit is not None:
                size = _figure(side, figure, workload, f"max-{figure}")
                blame = (
                    _largest(build, figure, workload.scratch_bytes) if figure == "footprint" else []
                )
                found.append(
                    replace(checked(f"max-{figure}", figure, size, limit, blame), workload=name)
                )
    if budgets.max_growth is not None:
        if build.weight_bytes is None:
            raise InputError(
                f"{side.label} does not tell how large its source weights were. "
                "For max-growth, check the model or a saved report."
            )
        limit = _allowed(budgets.max_growth, build.weight_bytes)
        grown = _ranked([_blamed(row, row.growth_bytes) for row in build.rows])
        found.append(checked("max-growth", "growth", _figure(side, "growth"), limit, grown))
    if baseline and budgets.max_increase is not None:
        rows, allowance = compare(baseline, side).rows, budgets.max_increase

        def increase(figure: str, old: int, new: int, scratch: int = 0) -> Checked:
            blame = [replace(each, growth_bytes=0) for each in _shares(rows, figure, scratch)]
            return checked(
                "max-increase", figure, new - old, _allowed(allowance, old), _ranked(blame)
            )

        found += [increase(each, _figure(baseline, each), _figure(side, each)) for each in _FIXED]
        for workload, name in zip(workloads, names, strict=True):
            new = _figure(side, "footprint", workload, "max-increase")
            earlier = counterpart(baseline, workload)
            old = _figure(baseline, "footprint", earlier, "max-increase")
            scratch = (workload.scratch_bytes or 0) - (earlier.scratch_bytes or 0)
            found.append(replace(increase("footprint", old, new, scratch), workload=name))
    return found


def _figure(
    side: Side, figure: str, workload: WorkloadReport | None = None, budget: str = ""
) -> int:
    build = side.build
    if workload is None:
        size: int | None = getattr(build, f"{figure}_bytes")
    elif figure == "state":
        size = workload.state_bytes
    else:
        constants, scratch = build.constants_bytes, workload.scratch_bytes
        size = None if constants is None or scratch is None else constants + scratch
    if size is None:
        notes = list(build.notes)
        if build.weight_bytes is None:
            notes.append("Check the model or a saved report, which have estimates.")
        raise InputError(f"the {figure} of {side.label} cannot be told. {' '.join(notes)}".strip())
    if workload:
        require_sizes(side.label, workload, budget)
    return size


def _allowed(allowance: int | Percent, base: int) -> int:
    return int(allowance.value * base / 100) if isinstance(allowance, Percent) else allowance


def _largest(build: BuildReport, figure: str, scratch: int | None = None) -> list[Blamed]:
    return _ranked(list(_shares(build.rows, figure, scratch)))


def _shares(rows: Sequence[WeightRow], figure: str, scratch: int | None) -> Iterator[Blamed]:
    for row in rows:
        size = row.file_bytes if figure == "file" else row.memory_bytes or 0
        growth = 0 if row.made_up else max(size - row.source_bytes, 0)
        yield _blamed(row, size, growth)
    if figure == "footprint" and scratch:
        yield Blamed("[scratch]", scratch)


def _blamed(row: WeightRow, size: int, growth: int = 0) -> Blamed:
    return Blamed(row.name, size, growth, row.placement, row.rule)


def _ranked(blame: list[Blamed]) -> list[Blamed]:
    return sorted((each for each in blame if each.bytes > 0), key=lambda each: -each.bytes)
