"""The manners in which a generator's case is set: alone, large, or between other operators."""

from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

VARIED = 1000
"""Cases of lower seeds are all plain, and so quick."""


class Manner(Enum):
    PLAIN = auto()
    LARGE = auto()
    """One or two sizes are like a real model's, where IREE tiles and vectorizes."""
    EMBEDDED = auto()
    """Operators that only move elements come before and after, for IREE and the planner to fuse."""


def manner_of(seed):
    """The last digit decides."""
    others = {1: Manner.LARGE} | dict.fromkeys((3, 5, 7), Manner.EMBEDDED)
    return others.get(seed % 10, Manner.PLAIN) if seed >= VARIED else Manner.PLAIN


def large_sizes(rng, seed):
    """Returns the sizes that a case uses once each, beside its small ones."""
    if manner_of(seed) is not Manner.LARGE:
        return []
    first = int(rng.choice([100, 129, 256, 384, 509, 1000, 1024, 2048, 4099]))
    return [first, *rng.choice([49, 64, 100], int(first < 400)).tolist()]


@dataclass
class Move:
    """An operator that makes an operand out of other inputs."""

    kind: str
    arrays: list
    dims: list
    """Those of each input, with None for a size that only the call gives."""
    setting: list
    """A permutation, a shape, an axis, or an axis with a slice's start, end and step."""


def move_to(rng, array, dims):
    """Returns a move whose result is an array that is not empty."""
    axis, shape = int(rng.integers(array.ndim)), list(array.shape)

    def along(kind, arrays, *setting):
        own = [[*dims[:axis], dims[axis] and x.shape[axis], *dims[axis + 1 :]] for x in arrays]
        return Move(kind, arrays, own, [axis, *setting])

    match rng.choice(["transpose", "transpose", "inner", "every other", "flip", "split", "join"]):
        case "transpose" if array.ndim > 1:
            order = rng.permutation(array.ndim).tolist()
            own = [dims[each] for each in order]
            return Move("transpose", [array.transpose(order)], [own], np.argsort(order).tolist())
        case "split" if axis:
            merged = [*shape[: axis - 1], shape[axis - 1] * shape[axis], *shape[axis + 1 :]]
            own = [*dims[: axis - 1], dims[axis - 1] and merged[axis - 1], *shape[axis + 1 :]]
            shape[axis - 1] = -1
            return Move("reshape", [array.reshape(merged)], [own], shape)
        case "join" if shape[axis] > 1:
            return along("join", np.split(array, [rng.integers(1, shape[axis])], axis))
        case "every other":
            both = np.stack([array, np.flip(array)], axis + 1)
            shape[axis] *= 2
            return along("slice", [both.reshape(shape)], 0, 1 << 30, 2)
        case "flip":
            return along("slice", [np.flip(array, axis)], -1, -(1 << 30), -1)
    ends = np.flip(array).take([0], axis)
    return along("slice", [np.concatenate([ends, array, ends], axis)], 1, -1, 1)


AFTER = {
    "flatten": np.ravel,
    "every other": lambda x: np.ravel(x)[::2],
    "twice": lambda x: np.stack([x, x], -1),
    "transpose": np.transpose,
}
"""What may follow a result of any rank."""
