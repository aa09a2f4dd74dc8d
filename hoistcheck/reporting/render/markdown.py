"""Reports and differences as GitHub-flavoured Markdown, short enough for a pull request."""

import html
import re
from collections.abc import Iterable

from hoistcheck.reporting.model.differences import Difference
from hoistcheck.reporting.model.records import Report
from hoistcheck.reporting.model.settings import View
from hoistcheck.reporting.render import profiles, summary
from hoistcheck.support.terminal import Grid, command_lines
from hoistcheck.support.text import printable

_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;"}
_MARKUP = re.compile(r"[\\`*\[\]|~$#&<>]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|^[-+](?= )")
_COMMAND_WIDTH = 100


def render_report(report: Report, view: View) -> str:
    """Returns the answer and the builds side by side, with each build's rows folded away."""
    answer = summary.answer(report)
    parts = [
        f"### Footprint of {_name(report.model)}",
        f"**{_text(answer.cost)}** {_text(answer.detail)}",
        "\n".join(f"- {_name(name)}: {_text(fate)}" for name, fate in answer.worst),
        _text(answer.remedy),
        _fenced(command_lines(answer.command, _COMMAND_WIDTH)) if answer.command else "",
        _table(summary.figures(report.builds)),
        _list(summary.findings(report)),
    ]
    for build in report.builds:
        weights = profiles.Section("Bytes", summary.weights(build, view))
        for section in (weights, *profiles.sections(build, view)):
            title = f"{section.title} under <code>{html.escape(printable(build.policy))}</code>"
            body = _table(section.grid, names=True), _text(section.caption)
            parts += [f"<details><summary>{title}</summary>", *body, "</details>"]
    parts += [_text(summary.setting(report)), _list(summary.notes(report.builds))]
    return _joined(parts)


def render_differences(differences: Iterable[Difference], view: View) -> str:
    """Returns a section for each pair of builds."""
    parts = []
    for each in differences:
        profiled = profiles.change_grids(each.before, each.after, view)
        parts += [
            f"### {_name(each.labels[0])} to {_name(each.labels[1])}",
            f"**{_text(each.headline())}**",
            _table(each.figures()),
            _text(each.latency or ""),
            _table(each.decision_grid(view), names=True) if each.decisions else "",
            _table(each.weights(view), names=True) if each.rows else "",
            *(_table(grid, names=True) for grid in profiled),
            _list(each.notes),
        ]
    return _joined(parts)


def _joined(parts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, parts)) + "\n"


def _text(text: str) -> str:
    return _MARKUP.sub(lambda found: _ENTITIES.get(found[0], f"\\{found[0]}"), printable(text))


def _name(name: str) -> str:
    """Inside `<code>`, a forge also makes no mention, issue link or emoji of a name."""
    return f"<code>{_text(name)}</code>"


def _list(items: Iterable[str]) -> str:
    return "\n".join(f"- {_text(item)}" for item in items)


def _fenced(lines: Iterable[str]) -> str:
    text = "\n".join(lines).strip()
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", text)))
    return f"{fence}sh\n{text}\n{fence}"


def _table(grid: Grid, *, names: bool = False) -> str:
    def first(text: str) -> str:
        indent = len(text) - len(text.lstrip(" "))
        return _name(text) if names else "&emsp;" * (indent // 2) + _text(text.lstrip(" "))

    def cell(column: str, text: str) -> str:
        return _name(text) if names and text and column == "weight" else _text(text)

    rule = ["---" if n == 0 or n in grid.words else "--:" for n in range(len(grid.head))]
    lines = [[*map(_text, grid.head)], rule]
    lines += ([first(line[0]), *map(cell, grid.head[1:], line[1:])] for line in grid.lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
