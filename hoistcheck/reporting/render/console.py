"""Reports, differences and budgets for the terminal."""

from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING

from hoistcheck.reporting.model.differences import Difference
from hoistcheck.reporting.model.records import Report
from hoistcheck.reporting.model.settings import View
from hoistcheck.reporting.render import profiles, summary
from hoistcheck.support.terminal import Screen
from hoistcheck.support.units import format_size

if TYPE_CHECKING:
    from hoistcheck.reporting.model.budgets import Checked


def print_report(report: Report, view: View) -> None:
    """Prints the answer, the builds side by side, and where each build's bytes go."""
    screen, answer = Screen(), summary.answer(report)
    screen.paragraph(answer.cost, "bold")
    screen.paragraph(answer.detail)
    for name, fate in answer.worst:
        screen.paragraph(f"{name}: {fate}", indent="  ", hang="    ")
    if answer.remedy:
        screen.line()
        screen.paragraph(answer.remedy)
    if answer.command:
        screen.command(answer.command)
    screen.line()
    screen.grid(summary.figures(report.builds))
    if findings := list(summary.findings(report)):
        screen.line()
    for finding in findings:
        screen.paragraph(finding, "bold red" if finding.startswith("MISMATCH") else "", hang="  ")
    for build in report.builds:
        screen.line()
        screen.paragraph(f"Bytes under {build.policy}", "bold")
        screen.grid(summary.weights(build, view))
        for section in profiles.sections(build, view):
            screen.line()
            screen.paragraph(f"{section.title} under {build.policy}", "bold")
            screen.grid(section.grid)
            screen.paragraph(section.caption, "dim")
    screen.line()
    screen.paragraph(summary.setting(report), "dim")
    for note in summary.notes(report.builds):
        screen.paragraph(f"note: {note}", "dim", hang="      ")


def print_differences(differences: Sequence[Difference], view: View) -> None:
    """Prints, for each pair of builds, the totals and then the decisions and rows that changed."""
    screen = Screen()
    for number, each in enumerate(differences):
        if number:
            screen.line()
        screen.paragraph(f"From {each.labels[0]} to {each.labels[1]}")
        screen.paragraph(each.headline(), "bold")
        screen.line()
        screen.grid(each.figures())
        if each.latency:
            screen.paragraph(each.latency)
        for shown, grid in ((each.decisions, each.decision_grid), (each.rows, each.weights)):
            if shown:
                screen.line()
                screen.grid(grid(view))
        for changes in profiles.change_grids(each.before, each.after, view):
            screen.line()
            screen.grid(changes)
        for note in each.notes:
            screen.paragraph(f"note: {note}", "dim", hang="      ")


def print_checks(results: Sequence["Checked"]) -> None:
    """Prints a line for each budget, with the excess and the blame where it is exceeded."""
    screen = Screen()
    for build, checks in groupby(results, key=lambda each: each.build):
        screen.paragraph(build, "bold")
        for each in checks:
            _print_check(screen, each)
    failed = sum(bool(each.excess_bytes) for each in results)
    verdict = f"{failed} of {len(results)} exceeded" if failed else f"all {len(results)} met"
    screen.paragraph(f"Budgets: {verdict}.", "bold")


def _print_check(screen: Screen, each: "Checked") -> None:
    relative = each.budget in ("max-growth", "max-increase")
    what = {"max-growth": "growth over source", "max-increase": f"{each.figure} over baseline"}
    size = format_size(each.bytes, signed=relative) + (" (estimate)" if each.estimated else "")
    text, limit = f"{what.get(each.budget, each.figure)} {size}", format_size(each.limit_bytes)
    text += f" in {each.workload}" if each.workload else ""
    if not each.excess_bytes:
        screen.paragraph(f"{text}, within {each.budget} {limit}", indent="ok    ", hang=" " * 6)
        return
    excess = format_size(each.excess_bytes)
    excess += "" if excess.endswith(" B") else f" ({each.excess_bytes:,} bytes)"
    text += f" exceeds {each.budget} {limit} by {excess}"
    screen.paragraph(text, "bold red", indent="FAIL  ", hang=" " * 6)
    for blamed in each.blame:
        facts = [format_size(blamed.bytes, signed=relative)]
        if blamed.growth_bytes:
            facts.append(f"grown by {format_size(blamed.growth_bytes)}")
        if blamed.placement:
            facts.append(f"{blamed.placement} ({blamed.rule})")
        screen.paragraph(f"{blamed.name}: {', '.join(facts)}", indent=" " * 8, hang=" " * 10)
