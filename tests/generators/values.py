"""Seeded arrays, with the values on which operators go wrong."""

import ml_dtypes
import numpy as np

SPECIALS = (np.nan, np.inf, -np.inf)
_EDGES = (0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 1.5, 2.5, -2.5, 2.0, 3.0, -3.0, 6.0, 20.0, -20.0, 100.0)


def is_float(dtype):
    return "float" in np.dtype(dtype).name


def tame(rng, dtype, shape):
    """Numbers of one magnitude, whose sum has no large rounding error and does not overflow."""
    dtype = np.dtype(dtype)
    if dtype == np.bool_:
        return np.asarray(rng.random(shape) < 0.5)
    if is_float(dtype):
        return np.asarray(rng.normal(0, 1, shape)).astype(dtype)
    limits = ml_dtypes.iinfo(dtype)
    return np.asarray(rng.integers(max(limits.min, -5), min(limits.max, 5) + 1, shape)).astype(
        dtype
    )


def hostile(rng, dtype, shape, *, specials=True):
    """Every magnitude, ties, signed zeros, and the ends of an integer's range.

    There are no subnormal numbers, which IREE's runtime takes for zero.
    """
    dtype = np.dtype(dtype)
    if dtype == np.bool_:
        return tame(rng, dtype, shape)
    if not is_float(dtype):
        limits = ml_dtypes.iinfo(dtype)
        wide = np.uint64 if limits.min == 0 else np.int64
        ends = np.array([limits.min, limits.max, limits.max - 1, limits.max // 2 + 1, 0, 1], wide)
        pools = [
            rng.integers(limits.min, limits.max, shape, wide, endpoint=True),
            tame(rng, dtype, shape).astype(wide),
            rng.choice(ends, shape),
        ]
    else:
        limits = ml_dtypes.finfo(dtype)
        exponents = rng.uniform(int(limits.minexp) + 1, int(limits.maxexp) - 1.3, shape)
        pools = [
            rng.normal(0, 1, shape),
            rng.normal(0, 30, shape).clip(-float(limits.max), float(limits.max)),
            rng.choice([-1, 1], shape) * 2.0**exponents,
            rng.choice(_EDGES + (SPECIALS * 2 if specials else ()), shape),
        ]
    with np.errstate(all="ignore"):
        return np.asarray(np.choose(rng.integers(len(pools), size=shape), pools)).astype(dtype)


def sprinkled(rng, array, share=0.04):
    """Returns floats with a few NaN and infinities among them."""
    if not is_float(array.dtype):
        return array
    chosen = rng.random(array.shape) < share
    return np.where(chosen, rng.choice(SPECIALS, array.shape).astype(array.dtype), array)
