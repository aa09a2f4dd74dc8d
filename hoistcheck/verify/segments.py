"""Cuts a model into segments, each of which can be judged on the reference's own values.

A step that flipped or a tie that went the other way spreads through a model, so two right runtimes
can end far apart. It cannot spread past a cut. A segment is about what one kernel does, so that a
fault in fusing its steps still shows.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from hoistcheck.frontend.originals import Array, Behaviour, Dataflow, Step

_SHARE_OF_LARGEST = {2: 0.04}
"""By the bytes of a float. It is 0.01 for any other."""
_STEPS = 2
_SHARE_OF_INDICES = 0.01
_CANCELLATION = 1e-4
"""A result may be off by this share of its inputs, as when a mean is taken from equal numbers."""
_LARGEST_ORDINARY = 100
"""A larger input is more likely a mask than a number that cancels."""

_CUT_AROUND = (Behaviour.AMPLIFIES, Behaviour.JUMPS, Behaviour.HIDES)
_CUT_BEFORE = (*_CUT_AROUND, Behaviour.SUMS)
_CUT_AFTER = (*_CUT_AROUND, Behaviour.ROUNDS, Behaviour.RANDOM)


@dataclass(frozen=True)
class Segment:
    """The steps that compute a value from those at earlier cuts. The last is the value's own."""

    key: str
    steps: tuple[Step, ...]
    sources: tuple[str, ...]


def computed_values(flow: Dataflow) -> dict[str, Step]:
    """Returns the values that depend on more than constants and sizes, each with its step."""
    varying, found = set(flow.inputs), dict[str, Step]()
    for step in flow.steps:
        reads_values = step.behaviour is not Behaviour.MEASURES and varying.intersection(
            step.inputs
        )
        if reads_values or step.behaviour is Behaviour.RANDOM:
            varying.update(step.outputs)
            found |= dict.fromkeys(step.outputs, step)
    return found


def natural_cuts(flow: Dataflow) -> list[str]:
    """Returns the values at which segments end, in the order in which they are computed."""
    makers, cuts = computed_values(flow), set(flow.outputs)
    for step in makers.values():
        if step.behaviour in _CUT_BEFORE:
            cuts.update(step.inputs)
        if step.behaviour in _CUT_AFTER:
            cuts.update(step.outputs)
    widened = {key for key, step in makers.items() if step.behaviour is Behaviour.WIDENS}
    read = {
        key for step in makers.values() if step.behaviour is Behaviour.SUMS for key in step.inputs
    }
    cuts -= (widened & read) - set(flow.outputs)
    return [key for key in makers if key in cuts]


def segments(flow: Dataflow, cuts: Sequence[str]) -> Iterator[Segment]:
    makers, ends = computed_values(flow), {*cuts, *flow.inputs}
    places = {step: place for place, step in enumerate(flow.steps)}
    for key in cuts:
        steps, pending = set[Step](), [makers[key]]
        while pending:
            steps.add(step := pending.pop())
            inner = (makers[each] for each in step.inputs if each in makers and each not in ends)
            pending += set(inner) - steps
        sources = dict.fromkeys(each for step in steps for each in step.inputs if each in ends)
        yield Segment(key, tuple(sorted(steps, key=places.__getitem__)), tuple(sources))


def fault(segment: Segment, actual: Array, values: Mapping[str, Array], least: float) -> str | None:
    """Says how a segment's result is wrong, if it is. `least` is a tolerance that always holds."""
    expected, sources = values[segment.key], [values[key] for key in segment.sources]
    floats = [each.astype(np.float64) for each in sources if each.dtype.kind == "f"]
    # Runtimes differ in which operators pass a NaN on.
    if segment.steps[-1].behaviour is Behaviour.RANDOM or any(np.isnan(x).any() for x in floats):
        return None
    if actual.shape != expected.shape:
        return f"its result has the shape {actual.shape}, not {expected.shape}"
    found, wanted = actual.astype(np.float64), expected.astype(np.float64)
    judged = np.isfinite(wanted)
    found, wanted = found[judged], wanted[judged]
    largest, spared = np.abs(wanted).max(initial=0), 0.0
    if expected.dtype.kind == "f":
        given = max((np.abs(x[np.isfinite(x)]).max(initial=0) for x in floats), default=0)
        allowed = max(least, _SHARE_OF_LARGEST.get(expected.itemsize, 0.01)) * largest
        allowed += _CANCELLATION * min(given, _LARGEST_ORDINARY)
    elif expected.dtype.kind != "b" and expected.itemsize <= 2:
        allowed = _STEPS + max(least, 0.01) * largest
    else:
        allowed, spared = 0, _SHARE_OF_INDICES * wanted.size
    wrong = np.flatnonzero(~(np.abs(found - wanted) <= allowed))
    if wrong.size <= spared:
        return None
    example = f"{found[wrong[0]]:.6g} for {wanted[wrong[0]]:.6g}"
    return f"{wrong.size:,} of {wanted.size:,} elements differ, such as {example}"
