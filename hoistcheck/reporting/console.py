"""A report for the terminal. It opens with the answer."""

from hoistcheck.reporting import summary
from hoistcheck.reporting.records import Report
from hoistcheck.reporting.screen import Screen
from hoistcheck.reporting.settings import View


def print_report(report: Report, view: View) -> None:
    """Prints the answer, the builds side by side, and where each build's bytes go."""
    screen, answer = Screen(), summary.answer(report)
    screen.paragraph(answer.cost, "bold")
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
        screen.paragraph(finding, "bold red" * finding.startswith("MISMATCH"), hang="  ")
    for build in report.builds:
        screen.line()
        screen.paragraph(f"Bytes under {build.policy}", "bold")
        screen.grid(summary.weights(build, view))
    screen.line()
    screen.paragraph(summary.setting(report), "dim")
    for note in summary.notes(report.builds):
        screen.paragraph(f"note: {note}", "dim", hang="      ")
