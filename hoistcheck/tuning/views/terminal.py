"""Results as a table for the terminal."""

from hoistcheck.support.terminal import Grid, Screen
from hoistcheck.tuning.records import Tuning
from hoistcheck.tuning.search import ranking
from hoistcheck.tuning.views import wording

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
