"""Results as a table for the terminal."""

from hoistcheck.support.terminal import Grid, Screen
from hoistcheck.support.units import format_seconds
from hoistcheck.tuning.records import Tuning
from hoistcheck.tuning.search import ranking
from hoistcheck.tuning.views import wording

_MOST_FAILURE = 300
_MOST_LAYERS = 10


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


def print_layers(screen: Screen, tuning: Tuning) -> None:
    """Prints the shapes of layer that take the longest, each with its fastest variant."""
    if not tuning.layers:
        return
    layers = sorted(tuning.layers, key=lambda layer: -sum(map(layer.seconds, layer.own)))
    lines = [
        (
            f"{len(layer.members)} {layer.shape}",
            *(layer.own[0].label, format_seconds(layer.seconds(layer.own[0]))),
            *(layer.fastest.label, format_seconds(layer.seconds(layer.fastest))),
        )
        for layer in layers[:_MOST_LAYERS]
    ]
    screen.line()
    screen.paragraph(f"The layers of {tuning.layers_of}, each timed alone:")
    screen.grid(Grid(("layers", "has", "time", "fastest", "time"), tuple(lines), frozenset({1, 3})))
    if len(layers) > len(lines):
        screen.line(f"--json has all {len(layers)} shapes.")
    if errors := sorted(error for each in layers for error in each.errors if error is not None):
        screen.paragraph(
            f"Rounding its input to 8 bits, one layer alone moves the outputs by {errors[0]:.2g} "
            f"to {errors[-1]:.2g} of their largest value."
        )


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
    if error := wording.error(tuning):
        screen.paragraph(error)
    if tuning.winner and (lines := wording.comparisons(tuning)):
        screen.line("Its rivals' latency over its own, measured again in turns:")
        for line in lines:
            screen.paragraph(line, indent="  ", hang="    ")
