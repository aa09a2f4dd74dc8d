"""Which trials fit, which lie on the Pareto front, and which wins."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import median

from hoistcheck.runtime.statistics import Verdict, median_interval, paired_ratio
from hoistcheck.tuning.options import Limits
from hoistcheck.tuning.records import Trial, Tuning

FAR_APART = 1.5
"""Timings that differ by this factor do so beyond doubt, however few they are."""

_RIVALS = 3
_NOISE = 1.15
"""A search's timings are few, so a trial that misses by this factor gets a second chance."""


def latency(trial: Trial) -> float:
    return math.inf if trial.latency_seconds is None else trial.latency_seconds


def memory(trial: Trial) -> float:
    return math.inf if trial.memory_bytes is None else trial.memory_bytes


def excess(trial: Trial, limits: dict[str, float]) -> dict[str, float]:
    """Returns each limit that a trial breaks, with the figure as a multiple of it."""
    figures = {name: getattr(trial, name) for name in limits}
    return {
        name: math.inf if figure is None else figure / max(limits[name], 1e-12)
        for name, figure in figures.items()
        if figure is None or figure > limits[name]
    }


def fitting(trials: Sequence[Trial], limits: dict[str, float]) -> list[Trial]:
    return [trial for trial in trials if trial.ok and not excess(trial, limits)]


def best(trials: Sequence[Trial], limits: Limits) -> Trial | None:
    """Returns the trial that leads, going by each one's latency as it stands."""
    order = (memory, latency) if limits.wants_smallest else (latency, memory)
    return min(fitting(trials, limits.given), key=lambda t: [f(t) for f in order], default=None)


def nearest(trials: Sequence[Trial], limits: Limits) -> Trial | None:
    """Returns the trial whose worst excess is the least."""

    def distance(trial: Trial) -> tuple[float, float]:
        return max(excess(trial, limits.given).values(), default=0), latency(trial)

    return min((trial for trial in trials if trial.ok), key=distance, default=None)


def front(trials: Sequence[Trial], slack: float = 1) -> list[Trial]:
    """Returns, smallest first, the trials that no smaller one beats by `slack` in latency."""
    found, fastest = [], math.inf
    for trial in sorted((t for t in trials if t.ok), key=lambda t: (memory(t), latency(t))):
        if latency(trial) < fastest * slack:
            found.append(trial)
        fastest = min(fastest, latency(trial))
    return found


def finalists(trials: Sequence[Trial], limits: Limits) -> list[Trial]:
    """Returns the trials to measure again: those that could win, and the default beside them."""
    sized = sorted(fitting(trials, limits.sizes), key=latency)
    if not sized:
        return []
    close = [trial for trial in sized if latency(trial) <= latency(sized[0]) * FAR_APART]
    if limits.wants_smallest:
        near = [t for t in sized if latency(t) <= limits.given["latency_seconds"] * _NOISE]
        safe = [t for t in near if latency(t) * _NOISE <= limits.given["latency_seconds"]]
        rivals = [*sorted(near, key=memory)[:_RIVALS], *sorted(safe, key=memory)[:1], sized[0]]
    elif limits.given:
        rivals = [*close[:_RIVALS], *sized[:2], *front(close)]
    else:
        rivals = [*sized[:2], *front(trials, _NOISE)]
    chosen = {trial.fingerprint for trial in rivals}
    return [t for t in trials if t.fingerprint in chosen or (t.ok and t.name == "compact")]


def conclude(tuning: Tuning, finals: Sequence[Trial], *, choose: bool = True) -> Tuning:
    """Completes a result, given the trials whose samples were taken side by side."""
    limits, trials = tuning.limits, _with_finals(tuning.trials, finals)
    confirmed = [trial for trial in trials if trial.interval]
    winner = _winner(confirmed, limits) if choose else None
    baseline = winner or next(iter(confirmed), None)
    if baseline:
        trials = [
            replace(trial, ratio=paired_ratio(trial.samples, baseline.samples))
            if trial.interval and trial.fingerprint != baseline.fingerprint
            else trial
            for trial in trials
        ]
    # A trial that only the search has timed may seem to fit, but it is never named.
    rest = [trial for trial in trials if excess(trial, limits.given)]
    points = [trial.fingerprint for trial in front(trials if limits.given else confirmed)]
    return replace(
        tuning,
        trials=tuple(trials),
        baseline=baseline.name if baseline else None,
        winner=winner,
        nearest=nearest(rest, limits) if choose and not winner else None,
        front=tuple(t.name for point in points for t in trials if t.fingerprint == point),
    )


def _with_finals(trials: Sequence[Trial], finals: Sequence[Trial]) -> list[Trial]:
    """Puts in the final timings, and brings the others to their scale."""
    again = {trial.fingerprint: trial for trial in finals}
    drifts = [
        median(again[trial.fingerprint].samples) / trial.latency_seconds
        for trial in trials
        if trial.fingerprint in again and again[trial.fingerprint].ok and trial.latency_seconds
    ]
    result = []
    for trial in trials:
        final = again.get(trial.fingerprint)
        if final and final.ok:
            interval = median_interval(final.samples)
            timing = replace(trial, samples=final.samples, interval=interval)
            result.append(replace(timing, latency_seconds=interval.median))
        elif final:
            result.append(replace(trial, status=final.status, failure=final.failure))
        elif trial.latency_seconds and drifts:
            result.append(replace(trial, latency_seconds=trial.latency_seconds * median(drifts)))
        else:
            result.append(trial)
    return result


def _winner(confirmed: Sequence[Trial], limits: Limits) -> Trial | None:
    """Returns the smallest trial that fits, unless a rival is measurably faster."""
    fit = fitting(confirmed, limits.given)
    if not limits.wants_smallest:
        for trial in sorted(fit, key=memory):
            if not any(_beats(rival, trial, len(fit) - 1) for rival in fit if rival is not trial):
                return trial
    return best(fit, limits)


def _beats(rival: Trial, trial: Trial, rivals: int) -> bool:
    """Of several rivals one is ahead by luck, so the ratio's interval widens with their number.

    The fourth root is about what Bonferroni's rule does to Student's interval over six rounds.
    """
    ratio = paired_ratio(rival.samples, trial.samples)
    centre, top = math.log(ratio.interval.median), math.log(ratio.interval.high)
    measurable = ratio.verdict is Verdict.FASTER and centre + (top - centre) * rivals**0.25 < 0
    return measurable or ratio.interval.high * FAR_APART < 1
