"""Results as one offline page: for each model, latency against memory and error, and the table."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.resources import files

import jinja2

from hoistcheck.support.text import printable
from hoistcheck.tuning.records import Trial, Tuning
from hoistcheck.tuning.search import ranking
from hoistcheck.tuning.views import wording

_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 740, 16, 350
_LABEL_GAP = 26


@dataclass(frozen=True)
class _Axis:
    """A linear scale from zero."""

    start: float
    end: float
    step: float
    steps: int
    unit: str
    scale: float

    @classmethod
    def up_to(cls, most: float, start: float, end: float, units: dict[str, float]) -> "_Axis":
        most = most * 1.04 or 1
        unit = next((u for u in reversed(units) if units[u] <= most), next(iter(units)))
        power = 10.0 ** math.floor(math.log10(most / 6))
        step = next(power * m for m in (1, 2, 5, 10) if most / (power * m) <= 8)
        return cls(start, end, step, math.ceil(most / step), unit, units[unit])

    def at(self, value: float) -> float:
        return round(self.start + (self.end - self.start) * value / self.step / self.steps, 1)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        values = (self.step * number for number in range(self.steps + 1))
        return [(self.at(value), f"{value / self.scale:g}") for value in values]


@dataclass
class _Mark:
    """A point. Trials that share a build share one."""

    trial: Trial
    numbers: list[int]
    kind: str
    x: float
    y: float
    label_x: float = 0
    label_y: float = 0


def to_html(tunings: Sequence[Tuning], title: str, *, verdicts: bool) -> str:
    """Returns the page. With `verdicts`, it names each model's winner."""
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    template = environment.from_string((files(__package__) / "plot.html").read_text("utf-8"))
    sections = [
        (each, list(filter(None, (_memory_plot(each), _error_plot(each))))) for each in tunings
    ]
    return template.render(title=title, sections=sections, verdicts=verdicts, wording=wording)


def _memory_plot(tuning: Tuning) -> dict[str, object] | None:
    timed = [t for t in tuning.trials if t.ok and t.latency_seconds and t.memory_bytes is not None]
    if not timed:
        return None
    units = {"bytes": 1, "kB": 1e3, "MB": 1e6, "GB": 1e9}
    x = _Axis.up_to(max(map(ranking.memory, timed)), _LEFT, _RIGHT, units)
    y, marks = _marks(tuning, timed, lambda trial: x.at(ranking.memory(trial)))
    front = sorted((m.x, m.y) for m in marks if m.trial.name in tuning.front)
    steps = "".join(f"H{right}V{down}" for right, down in front[1:])
    return {
        "x": x,
        "y": y,
        "marks": marks,
        "line": f"M{front[0][0]} {front[0][1]}{steps}H{_RIGHT}" if front else "",
        "against": "constants" if timed[0].footprint_bytes is None else "footprint",
    }


def _error_plot(tuning: Tuning) -> dict[str, object] | None:
    """The reference is left out, as it can be so slow that the rest would not be told apart."""
    timed = [
        trial
        for trial in tuning.trials
        if trial.latency_seconds and trial.output_error is not None
        if trial.name != tuning.reference
    ]
    if not timed or not tuning.may_round:
        return None
    most = max(tuning.tolerance, *(trial.output_error or 0 for trial in timed))
    x = _Axis.up_to(most, _LEFT, _RIGHT, {"% of the largest output": 0.01})
    y, marks = _marks(tuning, timed, lambda trial: x.at(trial.output_error or 0))
    line = f"M{x.at(tuning.tolerance)} {_TOP}V{_BOTTOM}"
    return {"x": x, "y": y, "marks": marks, "line": line, "against": "error"}


def _marks(
    tuning: Tuning, timed: Sequence[Trial], x_of: Callable[[Trial], float]
) -> tuple[_Axis, list[_Mark]]:
    """Returns the axis of latency, and the points in the order of drawing."""
    slowest = max(t.interval.high if t.interval else ranking.latency(t) for t in timed)
    y = _Axis.up_to(slowest, _BOTTOM, _TOP, {"\N{MICRO SIGN}s": 1e-6, "ms": 1e-3, "s": 1})
    marks: dict[str, _Mark] = {}
    for number, trial in enumerate(tuning.trials, 1):
        if trial in timed:
            place = x_of(trial), y.at(ranking.latency(trial))
            mark = _Mark(trial, [], wording.standing(tuning, trial) or "other", *place)
            marks.setdefault(trial.fingerprint, mark).numbers.append(number)
    _place_labels(list(marks.values()))
    return y, sorted(marks.values(), key=lambda mark: mark.kind in ("front", "winner"))


def _place_labels(marks: list[_Mark]) -> None:
    """Each label takes the first spot around its point that nothing else has."""
    taken = [(mark.x, mark.y, 7.0) for mark in marks]
    for mark in marks:
        half = 3.5 * len(", ".join(map(str, mark.numbers)))
        spots = [
            (mark.x + side * (half + reach), mark.y + rise)
            for reach in (8, 8 + _LABEL_GAP, 8 + 2 * _LABEL_GAP)
            for rise in (-9, 9, -22, 22)
            for side in (1, -1)
        ]
        free = (
            (x, y)
            for x, y in spots
            if _LEFT < x - half < _RIGHT - 2 * half
            and all(abs(x - a) > half + width or abs(y - b) > 12 for a, b, width in taken)
        )
        mark.label_x, mark.label_y = next(free, spots[0])
        taken.append((mark.label_x, mark.label_y, half))
