"""What a report says, in words and cells that the terminal, Markdown and HTML all share."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePath

from hoistcheck.reporting.model.cells import ESTIMATE, describe_ratio, row_grid, size_cell
from hoistcheck.reporting.model.grouping import by_growth, conversion, grouped, largest
from hoistcheck.reporting.model.records import UNATTRIBUTED, BuildReport, Report, WeightRow
from hoistcheck.reporting.model.settings import View
from hoistcheck.reporting.render import calls
from hoistcheck.reporting.render.measurement import describe_call
from hoistcheck.runtime.statistics import Ratio, latency_ratio
from hoistcheck.support.terminal import Grid
from hoistcheck.support.units import format_seconds, format_size

_WORST = 3
_PLACES = {"fold": "in the file", "load": "at load"}


@dataclass(frozen=True)
class Answer:
    """What hoisting costs, which weights cost the most, and what to do about it."""

    cost: str
    detail: str
    worst: tuple[tuple[str, str], ...]
    """Each weight's name, and what happened to it."""
    remedy: str
    command: tuple[str, ...]


def answer(report: Report) -> Answer:
    """Judges the first build, and recommends the one with the least constants that is right."""
    first = report.builds[0]
    grown = [row for row in first.rows if row.growth_bytes > 0]
    grown.sort(key=by_growth, reverse=True)
    worst = tuple((row.name, _fate(row)) for row in grown[:_WORST])
    right = [build for build in report.builds[1:] if build.passed]
    best = min(right, key=lambda b: (b.constants_bytes or 0, b.footprint_bytes or 0), default=None)
    saved = (first.constants_bytes or 0) - (best.constants_bytes or 0) if best else 0
    policy, remedy = None, ""
    if best and saved > 0:
        policy = best.policy
        remedy = f"{policy} saves {_about(best)}{format_size(saved)} of constants"
        if first.footprint_bytes is not None and best.footprint_bytes is not None:
            before, after = format_size(first.footprint_bytes), format_size(best.footprint_bytes)
            verb = "but raises" if best.footprint_bytes > first.footprint_bytes else "and takes"
            remedy += f", {verb} the footprint from {before} to {after}"
        remedy += ". To compile with it:"
    elif grown and all(build.policy != "compact" for build in report.builds):
        policy, remedy = "compact", "compact, not measured here, keeps weights narrow. To use it:"
    elif grown and len(report.builds) > 1:
        matching = "" if report.passed else " and matching outputs"
        remedy = f"No other policy here has fewer constants{matching}."
    return Answer(*_cost(first, grown), worst, remedy, _command(report, policy))


def figures(builds: Sequence[BuildReport]) -> Grid:
    """Returns the builds side by side. A line that no build has a figure for is left out."""

    def sizes(label: str, key: str, *, estimable: bool = False) -> tuple[str, ...]:
        return label, *(size_cell(getattr(b, key), estimable and b.estimated) for b in builds)

    def resident(label: str, key: str) -> tuple[str, ...]:
        return label, *(size_cell(getattr(b.rss, key) if b.rss else None) for b in builds)

    archives = [sum(each.file_bytes for each in build.archives) or None for build in builds]
    loads = [build.load_seconds for build in builds]
    lines = [
        sizes("file", "file_bytes"),
        ("archives", *map(size_cell, archives)),
        sizes("footprint", "footprint_bytes", estimable=True),
        sizes("  constants", "constants_bytes", estimable=True),
        sizes("    embedded", "embedded_bytes"),
        ("    parameters", *(size_cell(build.parameter_bytes or None) for build in builds)),
        sizes("    made at load", "load_bytes", estimable=True),
        sizes("  scratch", "scratch_bytes", estimable=True),
        ("state", *(size_cell(build.state_bytes or None) for build in builds)),
        resident("peak RSS growth", "peak_bytes"),
        resident("  during load", "load_peak_bytes"),
        resident("  mapped", "mapped_bytes"),
        resident("  anonymous", "anonymous_bytes"),
        *(line for call in calls.side_by_side(builds) for line in _call_lines(call, builds)),
        ("load time", *(format_seconds(each.median) if each else "-" for each in loads)),
    ]
    known = (line for line in lines if set(line[1:]) != {"-"})
    return Grid(("", *(build.policy for build in builds)), tuple(known))


def _call_lines(call: calls.Call, builds: Sequence[BuildReport]) -> Iterator[tuple[str, ...]]:
    runs, indent = call.runs, "  " if call.name else ""
    if call.name:
        pairs = zip(runs, builds, strict=True)
        yield call.name, *("" for _ in runs)
        yield (
            "  scratch",
            *(size_cell(r.scratch_bytes if r else None, b.estimated) for r, b in pairs),
        )
        yield "  state", *(size_cell((run.state_bytes or None) if run else None) for run in runs)
    times = [run.latency_seconds if run else None for run in runs]
    spans = [each if each and each.confidence else None for each in times]
    yield indent + call.label, *(format_seconds(each.median) if each else "-" for each in times)
    yield f"{indent}  interval from", *(format_seconds(each.low) if each else "-" for each in spans)
    yield f"{indent}  interval to", *(format_seconds(each.high) if each else "-" for each in spans)
    yield f"{indent}  ratio", *(f"{r.interval.median:.2f}x" if r else "-" for r in _ratios(call))


def _ratios(call: calls.Call) -> list[Ratio | None]:
    first, *others = call.runs
    return [None, *(latency_ratio(run, first) if run and first else None for run in others)]


def weights(build: BuildReport, view: View) -> Grid:
    """Returns a build's rows, those that grew the most first, and their total."""
    rows = largest(grouped(build.rows, view), view.rows, by_growth)
    return row_grid(rows, view, estimated=build.estimated)


def findings(report: Report) -> Iterator[str]:
    """Yields a sentence for each comparison of outputs and of latency."""
    first = report.builds[0]
    for build in report.builds:
        for each in build.outputs:
            mark = "" if each.passed else "MISMATCH: "
            yield f"{mark}{build.policy} against {each.reference}: {each.summary}."
    for call in calls.side_by_side(report.builds):
        where = f" in {call.name}" if call.name else ""
        for build, ratio in zip(report.builds, _ratios(call), strict=True):
            if ratio:
                subject = f"Latency of {build.policy} against {first.policy}{where}"
                yield f"{subject}: {describe_ratio(ratio)}."


def notes(builds: Sequence[BuildReport]) -> list[str]:
    """Returns each note once, with the policies that it is about unless that is all of them."""
    about: dict[str, list[str]] = {}
    for build in builds:
        for note in build.notes:
            about.setdefault(note, []).append(build.policy)
    found = [n if len(p) >= len(builds) else f"{', '.join(p)}: {n}" for n, p in about.items()]
    if any(build.estimated for build in builds):
        found.append(f"{ESTIMATE} marks an estimate.")
    return found


def setting(report: Report) -> str:
    """Returns a sentence on what was run, and where."""
    build = next((build for build in report.builds if build.samples), report.builds[0])
    version = report.versions.get("iree-compile") or report.versions.get("iree-base-compiler")
    text = f"IREE {version or 'of an unknown version'}, {', '.join(build.formats) or 'no code'}."
    if not build.samples or not build.latency_seconds:
        return text
    count = len(build.samples)
    rounds = f"{count} processes each, {build.latency_seconds.confidence:.0%} intervals"
    return f"{text} {describe_call(build)}; {rounds if count > 1 else 'one process each'}."


def _about(build: BuildReport) -> str:
    return "an estimated " if build.estimated else ""


def _cost(build: BuildReport, grown: Sequence[WeightRow]) -> tuple[str, str]:
    """The cost is what the weights that grew have gained. What others lost is told apart."""
    if build.constants_bytes is None or build.weight_bytes is None:
        return f"What hoisting costs under {build.policy} is unknown without the model.", ""
    cost = sum(row.growth_bytes for row in grown)
    saved = -sum(min(row.growth_bytes, 0) for row in build.rows)
    verdict = _about(build) + format_size(cost) if cost else "nothing"
    constants, weights = format_size(build.constants_bytes), format_size(build.weight_bytes)
    details = [f"There are {constants} of constants for {weights} of weights."]
    if saved and 100 * saved >= cost:
        details.append(f"Folding saves {format_size(saved)}{' elsewhere' if cost else ''}.")
    if build.load_bytes:
        details.append(f"The file does not show the {format_size(build.load_bytes)} made at load.")
    untraced = sum(row.memory_bytes or 0 for row in build.rows if row.id == UNATTRIBUTED)
    if 100 * untraced > build.constants_bytes:
        details.append(f"{format_size(untraced)} could not be traced to a weight.")
    if count := len(grown):
        grew = "1 weight grew" if count == 1 else f"{count:,} weights grew"
        details.append(f"{grew}, most of all:" if count > _WORST else f"{grew}:")
    return f"Under {build.policy}, hoisting costs {verdict}.", " ".join(details)


def _fate(row: WeightRow) -> str:
    where = _PLACES.get(row.placement or "", "")
    return " ".join(
        filter(None, (format_size(row.growth_bytes, signed=True), conversion(row), where))
    )


def _command(report: Report, policy: str | None) -> tuple[str, ...]:
    if not policy:
        return ()
    piped = report.model == "<stdin>"
    path = f"./{report.model}" if report.model.startswith(("-", "@")) else report.model
    output = "module" if piped else PurePath(report.model).stem.lstrip("-@") or "module"
    words = (
        "-" if piped else path,
        f"--policy={policy}",
        *report.arguments,
        "-o",
        f"{output}.vmfb",
    )
    return ("hoistcheck", "compile", *words)
