"""Results as a table for the terminal, and as CSV."""

import csv
import io
from collections.abc import Sequence

from hoistcheck.reporting.render.screen import Screen
from hoistcheck.reporting.render.spreadsheet import inert
from hoistcheck.reporting.render.summary import Grid
from hoistcheck.tuning import ranking, wording
from hoistcheck.tuning.records import Tuning

_FIGURES = ("file_bytes", "constants_bytes", "footprint_bytes", "latency_seconds")
_MOST_FAILURE = 300


def print_trials(screen: Screen, tuning: Tuning) -> None:
    """Prints the trials, and why some failed or were left out."""
    screen.paragraph(tuning.model, "bold")
    lines = [(t.name, *wording.cells(t), wording.standing(tuning, t)) for t in tuning.trials]
    screen.grid(Grid(("trial", *wording.HEADINGS, ""), tuple(lines), frozenset({6})))
    screen.line()
    screen.paragraph(wording.method(tuning))
    for trial in tuning.trials:
        if trial.failure:
            failure = " ".join(trial.failure.split())[:_MOST_FAILURE]
            screen.paragraph(f"{trial.name} {trial.status}: {failure}", hang="  ")
    reasons: dict[str, list[str]] = {}
    for skipped in tuning.skipped:
        reasons.setdefault(skipped.reason, []).append(skipped.name)
    if reasons:
        screen.line()
        screen.line("Not tried:")
    for reason, names in reasons.items():
        screen.paragraph(f"{', '.join(names)}: {reason}", indent="  ", hang="    ")


def print_verdict(screen: Screen, tuning: Tuning) -> None:
    """Prints the front if there is no limit, and the winner with its rivals."""
    screen.line()
    if not tuning.limits.given:
        screen.line("The Pareto front of memory and latency, smallest first:")
        for trial in ranking.front([t for t in tuning.trials if t.name in tuning.front]):
            size = wording.figure("memory_bytes", trial.memory_bytes)
            time = wording.figure("latency_seconds", trial.latency_seconds)
            screen.paragraph(f"{trial.name}: {size}, {time}", indent="  ", hang="    ")
    screen.paragraph(wording.verdict(tuning), "bold")
    if tuning.winner and tuning.limits.given and (lines := wording.comparisons(tuning)):
        screen.line("Its rivals' latency over its own, measured again in turns:")
        for line in lines:
            screen.paragraph(line, indent="  ", hang="    ")


def to_csv(tunings: Sequence[Tuning]) -> str:
    """Returns a row for each trial. An experiment's options each have a column."""
    rows = []
    for tuning in tunings:
        for trial in tuning.trials:
            interval, ratio = trial.interval, trial.ratio and trial.ratio.interval
            rows.append(
                {"model": tuning.model, "trial": trial.name, "status": str(trial.status)}
                | {name: getattr(trial, name) for name in _FIGURES}
                | {f"latency_{end}": getattr(interval, end, None) for end in ("low", "high")}
                | {"ratio": ratio.median if ratio else 1 if interval else None}
                | {f"ratio_{end}": getattr(ratio, end, None) for end in ("low", "high")}
                | {
                    "front": str(trial.name in tuning.front).lower(),
                    "output_error": trial.output_error,
                }
                | {"flags": " ".join(trial.recipe.flags), "failure": trial.failure}
                | trial.recipe.axes
            )
    columns = list(dict.fromkeys(column for row in rows for column in row))
    text = io.StringIO()
    lines: list[Sequence[object]] = [
        columns,
        *([row.get(column) for column in columns] for row in rows),
    ]
    csv.writer(text).writerows([inert(cell) for cell in line] for line in lines)
    return text.getvalue()
