"""Axes that a node names. They may be an input, and so be known only in a call."""

from collections.abc import Callable, Sequence

from hoistcheck.lowering import moves, sizes
from hoistcheck.lowering.program import require
from hoistcheck.lowering.sizes import Size
from hoistcheck.lowering.tensors import Tensor


def counted(axis: Size, rank: int) -> Size:
    """Returns an axis counted from the front."""
    is_inside = sizes.at_least(axis, -rank) * sizes.at_least(rank - 1, axis)
    require(is_inside, f"axis {axis} is outside its input's {rank} dimensions")
    return sizes.select(sizes.at_least(axis, 0), axis, axis + rank)


def marks(axes: Sequence[Size], rank: int, *, distinct: bool = True) -> list[Size]:
    """Returns, for each axis of a tensor, whether it is named."""
    named = [counted(axis, rank) for axis in axes]
    found = [1 - sizes.product(1 - sizes.equal(axis, n) for axis in named) for n in range(rank)]
    if distinct:
        require(sizes.equal(sum(found), len(named)), "it names an axis twice")
    return found


def spread(axes: Sequence[Size], numbers: Sequence[Size], defaults: Sequence[Size]) -> list[Size]:
    """Returns a number for each axis: its own if it is named, or else its default."""
    require(int(len(axes) == len(numbers)), f"it has {len(numbers)} numbers for {len(axes)} axes")
    marks(axes, len(defaults))
    found = list(defaults)
    for axis, number in zip(axes, numbers, strict=True):
        place = counted(axis, len(defaults))
        found = [sizes.select(sizes.equal(place, n), number, old) for n, old in enumerate(found)]
    return found


def without(shape: Sequence[Size], dropped: Sequence[Size], count: int) -> list[Size]:
    """Returns a shape without the `count` axes that are marked."""
    found: list[Size] = [1] * (len(shape) - count)
    for axis, size in enumerate(shape):
        place = axis - sum(dropped[:axis])
        is_here = [(1 - dropped[axis]) * sizes.equal(place, n) for n in range(len(found))]
        found = [sizes.select(here, size, old) for here, old in zip(is_here, found, strict=True)]
    return found


def with_ones(shape: Sequence[Size], added: Sequence[Size]) -> list[Size]:
    """Returns a shape with a 1 at each axis that is marked."""
    found: list[Size] = []
    for axis, is_new in enumerate(added):
        size: Size = 1
        for n, old in enumerate(shape):
            size = sizes.select(sizes.equal(axis - sum(added[:axis]), n), old, size)
        found.append(sizes.select(is_new, 1, size))
    return found


def around(x: Tensor, axis: Size) -> Tensor:
    """Returns a tensor as [before, axis, after]."""
    axis = counted(axis, x.rank)
    tests: tuple[Callable[[int], Size], ...] = (
        lambda n: sizes.at_least(axis, n + 1),
        lambda n: sizes.equal(axis, n),
        lambda n: sizes.at_least(n - 1, axis),
    )
    groups = [
        sizes.product(sizes.select(test(n), s, 1) for n, s in enumerate(x.shape)) for test in tests
    ]
    return moves.reshape(x, groups)
