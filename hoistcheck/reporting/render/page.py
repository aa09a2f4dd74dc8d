"""A report as one HTML file that needs nothing else. Its own policy forbids any request."""

import base64
import hashlib
from collections.abc import Sequence
from importlib.resources import files
from pathlib import PurePath
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from rich.cells import chop_cells

from hoistcheck.analysis.records import meaning
from hoistcheck.reporting.model.grouping import AS_IS, elements
from hoistcheck.reporting.model.profile_rows import kind_of, shown_times
from hoistcheck.reporting.model.records import BuildReport, Report
from hoistcheck.reporting.model.settings import View
from hoistcheck.reporting.render import calls, charts, profiles, summary, treemap
from hoistcheck.support.terminal import quote
from hoistcheck.support.text import printable
from hoistcheck.support.units import format_seconds, format_size

_MAP_WIDTH, _MAP_HEIGHT = 560, 260
_LEAST_LETTERS = 16
_LETTER_WIDTH, _LINE_HEIGHT = 5.2, 12


def render_html(report: Report, view: View) -> str:
    """Returns the page."""
    templates = files(__package__) / "templates"
    style, script = (
        (templates / f"report.{kind}").read_text(encoding="utf-8") for kind in ("css", "js")
    )
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda v: printable(v) if isinstance(v, str) and not isinstance(v, Markup) else v,
    )
    environment.filters |= {"size": format_size, "seconds": format_seconds, "elements": elements}
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    answer = summary.answer(report)
    every = dict.fromkeys(row.name for build in report.builds for row in build.rows)
    every |= dict.fromkeys(chain.name for chain in report.candidates)
    numbers = {name: number for number, name in enumerate(every)}
    maps = _treemaps(report.builds)
    return environment.get_template("report.html").render(
        report=report,
        title=PurePath(report.model).name,
        style=Markup(style),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        answer=answer,
        command=[*map(quote, answer.command)],
        numbers=numbers,
        figures=summary.figures(report.builds),
        findings=list(summary.findings(report)),
        notes=summary.notes(report.builds),
        setting=summary.setting(report),
        tables=[summary.weights(build, view) for build in report.builds],
        bars=_bars(report.builds),
        latencies=_latencies(report.builds),
        maps=maps,
        kinds={k: text for k, text in treemap.KINDS.items() if any(k in m["kinds"] for m in maps)},
        candidates=_candidates(report),
        data=_data(report, numbers),
        **_profile(report, view),
    )


def _profile(report: Report, view: View) -> dict[str, Any]:
    """Returns what profile.html draws from."""
    timed = [build for build in report.builds if build.time_rows]
    kinds, seconds = charts.time_by_kind(timed)
    return {
        "timed": timed,
        "kind_of": kind_of,
        "layer_kinds": kinds,
        "kind_seconds": seconds,
        "shown_times": lambda build: shown_times(build.time_rows, view),
        "time_grid": lambda build: profiles.time_grid(build, view),
        "scratch_grid": lambda build: profiles.scratch_grid(build, view),
        "describe_peak": profiles.describe_peak,
        "timed_in": profiles.timed_in,
        "held_in": profiles.held_in,
        "timeline": charts.timeline,
        "chart_width": charts.WIDTH,
        "chart_height": charts.HEIGHT,
    }


def _latencies(builds: Sequence[BuildReport]) -> list[tuple[str, list[Any], float]]:
    """Returns a chart for each call that was timed: its title, its lines and its slowest sample."""
    found = []
    for call in calls.side_by_side(builds):
        lines = [(build.policy, run) for build, run in zip(builds, call.runs, strict=True) if run]
        if samples := [sample.latency_seconds for _, run in lines for sample in run.samples]:
            title = call.label.capitalize() + (f", {call.name}" if call.name else "")
            found.append((title, lines, max(samples)))
    return found


def _bars(builds: Sequence[BuildReport]) -> list[list[tuple[str, str, int, float]]]:
    """Returns each build's footprint as kinds, labels, sizes and shares of the largest one."""
    bars = []
    for build in builds:
        grown = sum(max(r.file_bytes - r.source_bytes, 0) for r in build.rows if not r.made_up)
        bars.append(
            [
                ("compact", "embedded", build.embedded_bytes - grown),
                ("grown", "growth in the file", grown),
                ("parameter", "parameters", build.parameter_bytes or 0),
                ("load", "made at load", build.load_bytes or 0),
                ("scratch", "scratch", build.scratch_bytes or 0),
            ]
        )
    most = max(1, *(sum(part[2] for part in bar) for bar in bars))
    return [[(*part, 100 * part[2] / most) for part in bar if part[2] > 0] for bar in bars]


def _treemaps(builds: Sequence[BuildReport]) -> list[dict[str, Any]]:
    """A byte has the same area in every map."""
    parts = [list(treemap.parts_of(build)) for build in builds]
    totals = [sum(part.bytes for part in each) for each in parts]
    maps = []
    for each, total in zip(parts, totals, strict=True):
        height = _MAP_HEIGHT * total / max(*totals, 1)
        cells = [
            (part, [round(side, 1) for side in box], _label(part, box))
            for part, box in treemap.lay_out(each, _MAP_WIDTH, height)
        ]
        kinds = {part.kind for part in each}
        size = _MAP_WIDTH, round(height, 1)
        maps.append({"total": total, "size": size, "cells": cells, "kinds": kinds})
    return maps


def _label(part: treemap.Part, box: treemap.Box) -> list[str]:
    """Returns the lines that fit in a box: a part's size, under as much of its name as helps."""
    room, height = int((box[2] - 6) / _LETTER_WIDTH), int((box[3] - 4) / _LINE_HEIGHT)
    size = format_size(part.bytes)
    if height < 1 or room < len(size) - 1:  # A point and a space are narrow.
        return []
    name = chop_cells(printable(part.name), room)
    if len(name) > 1 and room < _LEAST_LETTERS:
        return [size]
    if len(name) >= height:
        name = [*name[: height - 2], name[height - 2][:-1] + "…"] if height > 1 else []
    return [*name, size]


def _candidates(report: Report) -> list[tuple[int, Any, list[Any]]]:
    """Returns each candidate's position, record and choices, the costliest first."""
    by_build = [{choice.id: choice for choice in build.decisions} for build in report.builds]
    found = [
        (number, chain, [choices.get(chain.id) for choices in by_build])
        for number, chain in enumerate(report.candidates)
    ]
    return sorted(
        found,
        key=lambda c: (-max((x.net_bytes for x in c[2] if x), default=0), -c[1].result_bytes),
    )


def _data(report: Report, numbers: dict[str, int]) -> dict[str, Any]:
    """Returns what the script shows of a selection. Each text is stored once, and numbered."""
    texts: dict[str, int] = {}

    def text(value: str) -> int:
        return texts.setdefault(value, len(texts))

    rows = [
        {
            numbers[row.name]: [
                text(row.stored_type or "nothing"),
                text(format_size(row.memory_bytes or row.archive_bytes)),
                text(format_size(row.growth_bytes, signed=True)),
                text(row.placement or AS_IS),
            ]
            for row in build.rows
            if not row.made_up
        }
        for build in report.builds
    ]
    candidates = [
        {
            "id": chain.id,
            "weight": numbers[chain.name],
            "why": [
                c and [text(c.placement), text(f"{c.rule}: {meaning(c.reason)}")] for c in choices
            ],
            "steps": [
                [
                    *map(text, (step.name or step.op, step.type, format_size(step.bytes))),
                    step.inputs,
                    *map(int, (bool(step.name), step.cut, step.widens)),
                ]
                for step in chain.steps
            ],
        }
        for _, chain, choices in sorted(_candidates(report), key=lambda each: each[0])
    ]
    return {
        "policies": [text(build.policy) for build in report.builds],
        "names": [text(name) for name in numbers],
        "rows": rows,
        "candidates": candidates,
        "texts": [printable(each) for each in texts],
    }
