"""How far the outputs of two right builds can be apart, as a share of the largest value."""

from collections.abc import Iterable

from hoistcheck.analysis.records import Precision

# Sums in another order differ in their last bits. Wherever a value is then rounded, that can flip a
# step of the type, and later layers spread it.
_TOLERANCES = {
    Precision.F32: 1e-4,  # About 1,000 steps, as the long sums of many layers add up.
    Precision.F16: 0.01,  # 10 steps.
    Precision.BF16: 0.025,  # 3 steps.
    Precision.INTEGER: 0.06,  # 8 of the 127 steps of an i8.
    Precision.F8: 0.125,  # One step of f8E4M3.
}


def default_tolerance(precisions: Iterable[Precision]) -> float:
    """Returns the tolerance for a model whose calls round to these types."""
    return max(_TOLERANCES[each] for each in (Precision.F32, *precisions))
