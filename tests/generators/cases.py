"""A generated case, and how its results are judged: element by element."""

from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from tests.generators.values import is_float

_RELATIVE = {"float64": 1e-11, "float32": 1e-5, "float16": 2e-3, "bfloat16": 1.6e-2}


@dataclass
class Tolerance:
    """Floats may be off by their type's relative error, and by `absolute` times as much of 1."""

    absolute: float = 0
    """For results of order 1 in which terms cancel."""
    looser: float = 1
    """A factor on both, for a reference that is itself less exact."""
    steps: int = 0
    """How far a rounded integer may be off. Only a tie can go either way, so few may be."""
    share: float = 0.1
    exact: bool = False
    """Whether floats must be equal, to the sign of a zero."""


@dataclass
class Case:
    """A model file, one call of it, and what the format's own runtime makes of that."""

    name: str
    suffix: str
    content: bytes
    inputs: list
    reference: Callable[[], list]
    """It raises if the runtime rejects the call."""
    tolerance: Tolerance
    must_fail: bool = False
    """Whether the call is invalid in a way that has to be reported."""
    check: Callable[[list], str | None] | None = None
    """Judges results that no other runtime repeats."""
    description: Callable[[], str] = str


def difference(actual, expected, tolerance):
    """Says how a result differs from the reference's, if it does."""
    if actual.shape != expected.shape:
        return f"the shape is {actual.shape}, not {expected.shape}"
    if is_float(expected.dtype):
        wrong = ~_floats_agree(actual, expected, tolerance)
    else:
        steps = np.abs(actual.astype(object) - expected.astype(object))
        is_few = np.count_nonzero(steps) <= 2 + tolerance.share * expected.size
        wrong = np.asarray(steps > (tolerance.steps if is_few else 0), bool)
    if not wrong.any():
        return None
    first = tuple(np.argwhere(wrong)[0].tolist())
    return (
        f"{wrong.sum()} of {wrong.size} differ: at {first}, {actual[first]} for {expected[first]}"
    )


def _floats_agree(actual, expected, tolerance):
    limits = ml_dtypes.finfo(expected.dtype)
    relative = _RELATIVE.get(expected.dtype.name, 0) * tolerance.looser * (not tolerance.exact)
    with np.errstate(all="ignore"):
        a, e = actual.astype(np.float64), expected.astype(np.float64)
        # IREE's runtime flushes subnormal numbers to zero.
        floor = float(limits.smallest_normal) * 4 * (limits.nexp >= 8)
        floor += float(limits.smallest_subnormal) * bool(relative)
        near = np.abs(a - e) <= relative * (np.abs(e) + tolerance.absolute) + floor
    agree = (a == e) | (near & np.isfinite(e)) | (np.isnan(a) & np.isnan(e))
    return agree & ((np.signbit(a) == np.signbit(e)) | np.isnan(e) | (not tolerance.exact))
