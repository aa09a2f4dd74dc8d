"""What changed from one build to another: the same rows as in a report, with signs."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from hoistcheck.analysis.records import Reason
from hoistcheck.reporting.model.accounting import bare_rows
from hoistcheck.reporting.model.cells import ESTIMATE, describe_ratio, row_grid, size_cell
from hoistcheck.reporting.model.grouping import AS_IS, SIZES, grouped, largest
from hoistcheck.reporting.model.profile_rows import changes_as_json
from hoistcheck.reporting.model.records import BuildReport, Choice, Report, WeightRow
from hoistcheck.reporting.model.settings import View
from hoistcheck.runtime.statistics import Verdict, latency_ratio, separate_verdict
from hoistcheck.support.errors import InputError
from hoistcheck.support.terminal import Grid
from hoistcheck.support.units import format_seconds, format_size

SCHEMA = 1

_FIGURES = {
    "file_bytes": "file",
    "footprint_bytes": "footprint",
    "constants_bytes": "  constants",
    "embedded_bytes": "    embedded",
    "parameter_bytes": "    parameters",
    "load_bytes": "    made at load",
    "scratch_bytes": "  scratch",
}
_FROM_FILES = ("file_bytes", "embedded_bytes", "parameter_bytes")
_NOT_KEPT = (Reason.ABSORBED, Reason.NO_ESCAPE)

Pair = tuple[WeightRow | None, WeightRow | None]


@dataclass(frozen=True)
class Side:
    """One build, and where it comes from."""

    label: str
    report: Report
    build: BuildReport


@dataclass(frozen=True)
class Changed:
    """A decision that differs. Each side is a placement, and the rule that chose it."""

    id: str
    name: str
    before: str
    before_rule: str | None
    after: str
    after_rule: str | None
    net_bytes: int
    """The change in what the decision adds."""


@dataclass(frozen=True)
class Difference:
    """Two builds, and the rows and decisions that are not the same in both."""

    labels: tuple[str, str]
    before: BuildReport
    after: BuildReport
    rows: tuple[WeightRow, ...]
    """Each size is the later one less the earlier one."""
    decisions: tuple[Changed, ...]
    verdict: Verdict | None
    latency: str | None
    notes: tuple[str, ...]

    def change(self, figure: str) -> int | None:
        """Returns how much a figure grew, or None unless both builds have it."""
        old, new = getattr(self.before, figure), getattr(self.after, figure)
        return None if old is None or new is None else int(new - old)

    def headline(self) -> str:
        changes = {
            name: self.change(f"{name}_bytes") for name in ("file", "constants", "footprint")
        }
        parts = [f"{n} {format_size(c, signed=True)}" for n, c in changes.items() if c]
        moved = "Bytes moved between rows, but no total changed." if self.rows else ""
        text = f"Changed: {', '.join(parts)}." if parts else moved or "No size changed."
        count = len(self.decisions)
        decisions = "1 decision" if count == 1 else f"{count:,} decisions"
        return f"{text} {decisions} changed." if count else text

    def figures(self) -> Grid:
        lines = []
        for key, label in _FIGURES.items():
            old, new, change = getattr(self.before, key), getattr(self.after, key), self.change(key)
            if old or new:
                marks = [b.estimated and key not in _FROM_FILES for b in (self.before, self.after)]
                cells = map(size_cell, (old, new), marks)
                size = "-" if change is None else format_size(change, signed=True)
                lines.append(
                    (label, *cells, size, f"{change / old:+.1%}" if change and old else "")
                )
        times = self.before.latency_seconds, self.after.latency_seconds
        if any(times):
            lines.append(
                ("latency", *(format_seconds(t.median) if t else "-" for t in times), "", "")
            )
        return Grid(("", "before", "after", "change", ""), tuple(lines))

    def weights(self, view: View) -> Grid:
        rows = largest(grouped(self.rows, view), view.rows, _by_change)
        estimated = self.before.estimated or self.after.estimated
        return row_grid(rows, view, estimated=estimated, signed=True)

    def decision_grid(self, view: View) -> Grid:
        shown = self.decisions[: view.rows or None]
        lines = [
            (
                each.name,
                *(each.before, each.before_rule or ""),
                *(each.after, each.after_rule or ""),
                format_size(each.net_bytes, signed=True),
            )
            for each in shown
        ]
        if rest := self.decisions[len(shown) :]:
            size = format_size(sum(each.net_bytes for each in rest), signed=True)
            lines.append((f"[{len(rest):,} others]", "", "", "", "", size))
        head = ("changed decision", "was", "by", "is", "by", "change")
        return Grid(head, tuple(lines), frozenset(range(1, 5)))

    def to_json(self) -> dict[str, Any]:
        def side(label: str, build: BuildReport) -> dict[str, Any]:
            figures = {key: getattr(build, key) for key in (*_FIGURES, "estimated")}
            return {"label": label, "policy": build.policy} | figures

        return {
            "before": side(self.labels[0], self.before),
            "after": side(self.labels[1], self.after),
            "change": {key: self.change(key) for key in _FIGURES},
            "latency": self.latency and {"verdict": self.verdict, "summary": self.latency},
            "rows": [asdict(row) for row in self.rows],
            "decisions": [asdict(each) for each in self.decisions],
            **changes_as_json(self.before, self.after),
            "notes": list(self.notes),
        }


def choose_build(label: str, report: Report, policy: str) -> Side:
    """Returns a report's build under a policy. A bare module stands for any."""
    for build in report.builds:
        if build.policy == policy or build.weight_bytes is None:
            return side_of(label, report, build)
    known = ", ".join(build.policy for build in report.builds)
    raise InputError(f"{label} has no build under {policy}. Choose from {known}.")


def side_of(label: str, report: Report, build: BuildReport) -> Side:
    """Returns a build, named after its file and its policy."""
    return Side(f"{label} ({build.policy})" if build.policy else label, report, build)


def pair_builds(
    labels: Sequence[str], reports: Sequence[Report], policies: Sequence[str] = ()
) -> list[tuple[Side, Side]]:
    """Pairs the builds of two reports: those chosen, those of one policy, or else the last."""
    if len(policies) > 2:
        raise InputError("--policy is given more than twice. Give one, or one for each side.")
    theirs = {build.policy for build in reports[1].builds}
    shared = [(b.policy, b.policy) for b in reports[0].builds if b.policy in theirs]
    last = reports[0].builds[-1].policy, reports[1].builds[-1].policy
    return [
        (choose_build(labels[0], reports[0], old), choose_build(labels[1], reports[1], new))
        for old, new in ([(policies[0], policies[-1])] if policies else shared or [last])
    ]


def compare(before: Side, after: Side, *, side_by_side: bool = False) -> Difference:
    """Returns what changed. `side_by_side` says that the two took turns when they were timed."""
    old, new = before.build, after.build
    notes = list(_caveats(before, after))
    if old.weight_bytes is None or new.weight_bytes is None:
        old, new = (replace(b, rows=bare_rows(b), decisions=()) for b in (old, new))
        notes.append("A .vmfb does not name its weights. Compare two reports to see which changed.")
    pairs = _match(old.rows, new.rows)
    loads_known = old.load_bytes is not None and new.load_bytes is not None
    rows = (_subtract(*pair, loads_known) for pair in pairs)
    changed = [row for row in rows if any(getattr(row, size) for size in SIZES)]
    verdict, latency = _latency(old, new, side_by_side)
    return Difference(
        labels=(before.label, after.label),
        before=old,
        after=new,
        rows=tuple(sorted(changed, key=_by_change, reverse=True)),
        decisions=_decisions(old, new, after.report, pairs),
        verdict=verdict,
        latency=latency,
        notes=tuple(notes),
    )


def _by_change(row: WeightRow) -> tuple[int, ...]:
    return abs(row.memory_bytes or 0), abs(row.file_bytes), abs(row.archive_bytes)


def _match(before: Sequence[WeightRow], after: Sequence[WeightRow]) -> list[Pair]:
    """Matches by id, and then by name, which is all that an unnamed weight has once retrained."""
    keys: tuple[Callable[[WeightRow], object], ...] = (
        lambda row: row.id,
        lambda row: row.name,
        lambda row: (row.name.rsplit(":", 2)[1:] or row.name, row.source_type),
    )
    pairs: list[Pair] = []
    for key in keys:
        waiting: dict[str, list[WeightRow]] = defaultdict(list)
        for row in before:
            waiting[repr(key(row))].append(row)
        found = [(w.pop(0) if (w := waiting[repr(key(row))]) else None, row) for row in after]
        pairs += (pair for pair in found if pair[0])
        before = [row for rows in waiting.values() for row in rows]
        after = [row for partner, row in found if not partner]
    return [*pairs, *((row, None) for row in before), *((None, row) for row in after)]


def _subtract(old: WeightRow | None, new: WeightRow | None, loads_known: bool) -> WeightRow:
    row = new or old
    assert row
    sizes: dict[str, Any] = {
        size: (getattr(new, size, 0) or 0) - (getattr(old, size, 0) or 0) for size in SIZES
    }
    if not loads_known:
        sizes["memory_bytes"] -= sizes["load_bytes"]
        sizes["load_bytes"] = 0
    return replace(row, **sizes) if new else replace(row, placement=None, rule=None, **sizes)


def _decisions(
    old: BuildReport, new: BuildReport, report: Report, pairs: Sequence[Pair]
) -> tuple[Changed, ...]:
    names = {chain.id: chain.name for chain in report.candidates}
    earlier = {choice.id: choice for choice in old.decisions}
    found = [
        Changed(
            now.id,
            names.get(now.id, now.id),
            *(was.placement, was.rule, now.placement, now.rule),
            now.net_bytes - was.net_bytes,
        )
        for now in new.decisions
        if (was := earlier.get(now.id)) and _differs(was, now, old.policy == new.policy)
    ]
    # A weight whose chain changed has a new candidate, which no id can match.
    listed = {each.name for each in found}
    found += [
        Changed(
            b.candidate or b.id,
            b.name,
            *(a.placement or AS_IS, a.rule, b.placement or AS_IS, b.rule),
            b.growth_bytes - a.growth_bytes,
        )
        for a, b in pairs
        if a
        and b
        and a.placement != b.placement
        and b.name not in listed
        and (a.candidate != b.candidate or a.load_bytes != b.load_bytes)
    ]
    return tuple(sorted(found, key=lambda each: -abs(each.net_bytes)))


def _differs(was: Choice, now: Choice, same_policy: bool) -> bool:
    """Two policies may well reach one placement by different rules, which changes nothing."""
    if was.reason in _NOT_KEPT and now.reason in _NOT_KEPT:
        return False
    return was.placement != now.placement or (same_policy and was.rule != now.rule)


def _latency(old: BuildReport, new: BuildReport, paired: bool) -> tuple[Verdict | None, str | None]:
    if not old.latency_seconds or not new.latency_seconds:
        return None, None
    if paired and (ratio := latency_ratio(new, old)):
        return ratio.verdict, f"Latency: {describe_ratio(ratio)}."
    settings: dict[str, Callable[[BuildReport], object]] = {
        "machines": lambda b: (b.machine.cpu, b.machine.cores),
        "drivers": lambda b: b.driver,
        "inputs": lambda b: b.inputs,
    }
    if unlike := [name for name, of in settings.items() if of(old) != of(new)]:
        return None, f"Latency is not compared, as the {' and '.join(unlike)} differ."
    verdict = separate_verdict(new.latency_seconds, old.latency_seconds)
    times = f"{new.latency_seconds.median / max(old.latency_seconds.median, 1e-12):.2f}x"
    if verdict is Verdict.UNKNOWN:
        return verdict, f"Latency: {times}, but too few rounds to tell that from noise."
    if verdict is Verdict.SAME:
        return verdict, f"Latency: {verdict}, inside the noise ({times}; the intervals overlap)."
    return verdict, f"Latency: {verdict} ({times}), in separate runs. The machine may have drifted."


def _caveats(before: Side, after: Side) -> Iterator[str]:
    for tool, old in before.report.versions.items():
        if (new := after.report.versions.get(tool, old)) != old:
            yield f"{tool} went from {old} to {new}."
    if before.build.formats != after.build.formats:
        old, new = (", ".join(side.build.formats) or "no code" for side in (before, after))
        yield f"The target went from {old} to {new}."
    for side in (before, after):
        if side.build.load_bytes is None:
            yield f"{side.label} was not run, so its load and scratch bytes are unknown."
    if bool(before.build.scratch_rows) != bool(after.build.scratch_rows):
        yield "Only one side has a profile, so layers are not compared."
    if before.build.estimated or after.build.estimated:
        yield f"{ESTIMATE} marks an estimate."
