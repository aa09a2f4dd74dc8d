"""Whether two runs gave the same outputs.

An output's error is its largest difference from the reference, over the reference's largest
finite magnitude. That is also the least tolerance at which it passes. NaNs and infinities must be
in the same places. An integer differing by one is an error of one over the largest value.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]


@dataclass(frozen=True)
class OutputError:
    """How far one output is from its reference."""

    name: str
    error: float | None
    """None if no tolerance would let it pass."""
    problem: str | None = None
    """Why no tolerance would."""


@dataclass(frozen=True)
class Comparison:
    """The outputs of one run against those of another."""

    tolerance: float
    outputs: tuple[OutputError, ...]

    @property
    def error(self) -> float | None:
        """The least tolerance at which all outputs pass, or None if there is none."""
        errors = [output.error for output in self.outputs if output.error is not None]
        return max(errors, default=0.0) if len(errors) == len(self.outputs) else None

    @property
    def passed(self) -> bool:
        return self.error is not None and self.error <= self.tolerance

    @property
    def summary(self) -> str:
        """A clause on the worst output."""
        for output in self.outputs:
            if output.error is None:
                return f"{output.name} {output.problem}"
        if not self.error:
            return "outputs are identical" if self.outputs else "there are no outputs to compare"
        if self.passed:
            return f"outputs are within {_rounded_up(self.error)} of the largest value"
        worst = max(self.outputs, key=lambda output: output.error or 0)
        return (
            f"{worst.name} differs by more than {self.tolerance:g} of its largest value; "
            f"a tolerance of {_rounded_up(self.error)} would pass"
        )


def compare_outputs(
    outputs: Sequence[ArrayLike],
    reference: Sequence[ArrayLike],
    tolerance: float,
    names: Sequence[str] = (),
) -> Comparison:
    """Compares outputs with their references, in order."""
    if len(outputs) != len(reference):
        problem = f"is {len(outputs)}, and the reference has {len(reference)}"
        return Comparison(tolerance, (OutputError("the number of outputs", None, problem),))
    labels = [*names, *(f"output {index}" for index in range(len(names), len(outputs)))]
    pairs = zip(labels, outputs, reference, strict=False)
    return Comparison(
        tolerance, tuple(_compare(n, np.asarray(a), np.asarray(b)) for n, a, b in pairs)
    )


def _compare(name: str, actual: Array, expected: Array) -> OutputError:
    if actual.shape != expected.shape:
        return OutputError(name, None, f"has shape {actual.shape}, not {expected.shape}")
    actual, expected = actual.ravel(), expected.ravel()
    if actual.dtype.kind in "iub" and expected.dtype.kind in "iub":
        difference, scale = _integer_difference(actual, expected)
    else:
        wide = np.complex128 if "c" in (actual.dtype.kind, expected.dtype.kind) else np.float64
        actual, expected = actual.astype(wide), expected.astype(wide)
        finite = np.isfinite(actual) & np.isfinite(expected)
        alike = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
        if unlike := np.count_nonzero(~finite & ~alike):
            problem = f"differs in NaN or infinity at {unlike:,} of {actual.size:,} places"
            return OutputError(name, None, problem)
        with np.errstate(over="ignore"):
            difference = float(np.abs(actual[finite] - expected[finite]).max(initial=0))
        scale = float(np.abs(expected[finite]).max(initial=0))
    # A reference of all zeros has no scale, so the difference stands as it is.
    error = difference / (scale or 1)
    return OutputError(name, error) if np.isfinite(error) else OutputError(name, None, "overflows")


def _integer_difference(actual: Array, expected: Array) -> tuple[float, float]:
    """Returns the largest difference, exact beyond 2^53, and the reference's magnitude."""
    kinds = {actual.dtype.kind, expected.dtype.kind}
    if kinds == {"i", "u"} and actual.dtype.itemsize == expected.dtype.itemsize:
        # IREE's integers are signless, so an unsigned result can come back as signed.
        unsigned = f"u{actual.dtype.itemsize}"
        actual, expected = actual.view(unsigned), expected.view(unsigned)
    differs = actual != expected
    wide = object if max(actual.dtype.itemsize, expected.dtype.itemsize) == 8 else np.int64
    gaps = np.abs(actual[differs].astype(wide) - expected[differs].astype(wide))
    return float(gaps.max(initial=0)), float(np.abs(expected.astype(np.float64)).max(initial=0))


def _rounded_up(error: float) -> str:
    """Two digits, such that the figure shown does pass."""
    nearest = float(f"{error:.1e}")
    step = float(f"0.1e{f'{error:.1e}'.partition('e')[2]}")
    return f"{nearest if nearest >= error else nearest + step:.2g}"
