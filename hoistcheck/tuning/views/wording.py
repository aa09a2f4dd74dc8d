"""Sentences about a result, which the terminal, the page and the policy file share."""

from hoistcheck.runtime.statistics import Ratio
from hoistcheck.support.units import format_seconds, format_size
from hoistcheck.tuning.options import Limits
from hoistcheck.tuning.records import Trial, Tuning
from hoistcheck.tuning.search import ranking

HEADINGS = ("file", "constants", "footprint", "latency", "ratio")


def figure(name: str, value: float | None) -> str:
    """Returns the value of a figure such as `file_bytes`, with its unit."""
    if value is None:
        return ""
    return format_size(int(value)) if name.endswith("_bytes") else format_seconds(value)


def cells(trial: Trial) -> tuple[str, ...]:
    """Returns a trial's figures, in the order of HEADINGS."""
    sizes = (figure(f"{name}_bytes", getattr(trial, f"{name}_bytes")) for name in HEADINGS[:3])
    rough = "~" if trial.latency_seconds and not trial.interval else ""
    ratio = "1" if trial.interval else ""
    if trial.ratio:
        ratio = f"{trial.ratio.interval.median:.2f}"
    return (*sizes, rough + figure("latency_seconds", trial.latency_seconds), ratio)


def standing(tuning: Tuning, trial: Trial) -> str:
    """Returns a word for what became of a trial."""
    if not trial.ok:
        return str(trial.status)
    if tuning.limits.given and tuning.winner and trial.name == tuning.winner.name:
        return "winner"
    if ranking.excess(trial, tuning.limits.given):
        return "over"
    return "front" if trial.name in tuning.front else ""


def limits(given: Limits) -> str:
    parts = [f"{_label(name)} {figure(name, limit)}" for name, limit in given.given.items()]
    return f"Limits: {', '.join(parts)}." if parts else "No limit."


def verdict(tuning: Tuning) -> str:
    """Names the winner, or else the nearest miss."""
    if winner := tuning.winner:
        names = ("constants_bytes", "footprint_bytes", "latency_seconds")
        figures = (f"{_label(n)} {text}" for n in names if (text := figure(n, getattr(winner, n))))
        fits = " that fits" if tuning.limits.given else ""
        rivals = ranking.fitting(tuning.trials, tuning.limits.given)
        if tuning.limits.wants_smallest:
            claim = f"is the smallest trial{fits}"
        elif any(trial.ratio and trial.ratio.interval.median < 1 for trial in rivals):
            claim = f"wins, as no trial{fits} is measurably faster"
        else:
            claim = f"is the fastest trial{fits}"
        return f"{winner.name} {claim}: {', '.join(figures)}."
    if not (nearest := tuning.nearest):
        return "No trial both fits and held up when it was measured again."
    misses = []
    for name in ranking.excess(nearest, tuning.limits.given):
        value, limit = getattr(nearest, name), tuning.limits.given[name]
        if value is None:
            misses.append(f"{_label(name)} unknown")
        else:
            over = f"{figure(name, value - limit)} over the limit of {figure(name, limit)}"
            misses.append(f"{_label(name)} {figure(name, value)}, {over}")
    return f"Nothing fits. The nearest is {nearest.name}: {'; '.join(misses)}."


def second_export(tuning: Tuning) -> str | None:
    """Says how to go on, if the layers that a device timed promise a gain."""
    gain = sum(
        layer.seconds(own) - layer.seconds(layer.fastest)
        for layer in tuning.layers
        for own in layer.own
    )
    if gain <= 0:
        return None
    return (
        f"Timed alone, other variants of its layers take up to {format_seconds(gain)} off a call "
        f"of {tuning.layers_of}. To try them on the whole model, repeat the command that made the "
        "export, with a new folder for --export and with this --results."
    )


def comparisons(tuning: Tuning) -> list[str]:
    """Says how each rival fared against the winner in the final rounds."""
    return [f"{trial.name}: {ratio(trial.ratio)}" for trial in tuning.trials if trial.ratio]


def ratio(found: Ratio, *, verdict: bool = True) -> str:
    interval = found.interval
    text = f"{interval.median:.2f} ({interval.low:.2f} to {interval.high:.2f})"
    return f"{text}, {found.verdict}" if verdict else text


def method(tuning: Tuning) -> str:
    """Says where the timings come from, and what outputs were checked against."""
    rounds = max((len(trial.samples) for trial in tuning.trials if trial.interval), default=0)
    text = f"Timed on {tuning.machine}."
    if rounds:
        text += f" A ratio is over {tuning.baseline}, from {rounds} interleaved round"
        text += "s." if rounds > 1 else "."
    if any(trial.latency_seconds and not trial.interval for trial in tuning.trials):
        text += " A latency with ~ is from the search alone."
    if tuning.reference:
        text += (
            f" Outputs were compared with those of {tuning.reference}, "
            f"to {tuning.tolerance:g} of their largest value."
        )
    return text


def error(tuning: Tuning) -> str:
    """Says what rounding costs the winner, and on which inputs that is known."""
    winner = tuning.winner
    if not tuning.may_round or not winner or winner.output_error is None:
        return ""
    if winner.held_out_error is not None:
        return (
            f"Its error is {winner.searched_error:.2g} on the inputs that the search used, "
            f"and {winner.held_out_error:.2g} on those that it did not."
        )
    if tuning.has_inputs:
        return (
            f"Its error is {winner.output_error:.2g} on the inputs that the search used. "
            "To confirm it on others, give each set of inputs a --workload of its own."
        )
    return (
        f"Its error is {winner.output_error:.2g}, but on generated inputs only, which may say "
        "little of real ones. Give yours with --input."
    )


def _label(name: str) -> str:
    return name.partition("_")[0]
