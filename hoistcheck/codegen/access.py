"""How the lanes of a vector lie in the tensors that a term reads."""

from collections.abc import Sequence
from enum import Enum, auto

from hoistcheck.expr.computable import IN_MEMORY
from hoistcheck.expr.indices import ONE, ZERO, Axes, Axis, Index, Size, atoms, extent
from hoistcheck.expr.terms import (
    Apply,
    Argument,
    Constant,
    Gather,
    Load,
    Padded,
    Position,
    Term,
    free_axes,
    loads_in,
    subterms,
)


class Access(Enum):
    """How the lanes of one vector lie in a buffer."""

    SAME = auto()
    DENSE = auto()
    NEAR = auto()
    """Within one vector, in a fixed pattern, as the bytes that hold some nibbles do."""
    SCATTERED = auto()


def access(offset: Index, axes: Sequence[Axis], lanes: int) -> Access:
    """Returns how `lanes` neighbours along some axes lie, starting at a multiple of `lanes`."""
    inner = _spanned(axes, lanes)
    if offset.strides.keys().isdisjoint(inner):
        return Access.SAME
    if offset.is_dense_over(inner):
        return Access.DENSE
    return Access.NEAR if near_pattern(offset, axes, lanes) else Access.SCATTERED


def _spanned(axes: Sequence[Axis], lanes: int) -> Axes:
    """Returns the innermost atoms, as far as one vector can reach."""
    inner: Axes = ()
    for axis in reversed(atoms(axes)):
        if extent(inner).factor % lanes:
            inner = (axis, *inner)
    return inner


def near_pattern(offset: Index, axes: Sequence[Axis], lanes: int) -> list[int] | None:
    """Returns each lane's distance from the first, if that is short and the same in all vectors."""
    inner = _spanned(axes, lanes)
    steps = [offset.strides.get(axis, ZERO).static for axis in inner]
    within = extent(inner[1:]).static
    if not within or lanes % within or extent(inner).factor % lanes or None in steps:
        return None
    sizes = [lanes // within, *(axis.size.factor for axis in inner[1:])]
    found = [0]
    for size, step in zip(sizes, steps, strict=True):
        found = [each + n * (step or 0) for each in found for n in range(size)]
    return found if min(found) == 0 and max(found) < lanes else None


def scattered_loads(term: Term, axes: Sequence[Axis], lanes: int) -> list[Load]:
    return [each for each in loads_in(term) if access(each.offset, axes, lanes) is Access.SCATTERED]


def pads_along(term: Term, axes: Sequence[Axis]) -> bool:
    """Could some lanes along these axes be padding while others are not, or be gathered apart?"""
    return any(differs_along(part, atoms(axes)) for part in subterms(term))


def goes_lane_by_lane(term: Term, axes: Sequence[Axis]) -> bool:
    """Is some part of a term computed for one lane at a time?"""
    parts = (part for part in subterms(term) if differs_along(part, atoms(axes)))
    return any(not isinstance(part, Padded) or not edge_of(part, atoms(axes)) for part in parts)


def differs_along(term: Term, axes: Axes) -> bool:
    """The same for a term itself, whatever its parts do."""
    if isinstance(term, Gather):
        return any(not free_axes(each).isdisjoint(axes) for each in term.positions)
    bounds = term.bounds if isinstance(term, Padded) else ()
    return any(not index.strides.keys().isdisjoint(axes) for index, _ in bounds)


def edge_of(term: Padded, axes: Axes) -> tuple[Index, Size] | None:
    """Returns the one bound that lanes along some atoms cross, if those inside are neighbours."""
    crossed = [bound for bound in term.bounds if not bound[0].strides.keys().isdisjoint(axes)]
    strides = crossed[0][0].strides if len(crossed) == 1 else {}
    if term.type not in IN_MEMORY:
        return None
    if not strides or strides.get(axes[0]) != ONE or not strides.keys().isdisjoint(axes[1:]):
        return None
    # The first lane inside may be any, so no load can count on where a vector starts.
    offsets = (load.offset for load in loads_in(term.inside) if len(axes) > 1)
    is_plain = all(
        each.is_dense_over(axes) or each.strides.keys().isdisjoint(axes) for each in offsets
    )
    return crossed[0] if is_plain else None


def in_memory_order(term: Term, axes: Axes) -> Axes:
    """Orders some atoms as they lie in the first tensor that spans them all."""
    gathers = [part for part in subterms(term) if isinstance(part, Gather)]
    for load in loads_in(term):
        strides = load.offset.strides
        for gather in gathers:
            for axis, position in zip(gather.axes, gather.positions, strict=True):
                if step := strides.get(atoms([axis])[-1]):
                    strides = dict.fromkeys(free_axes(position), step) | strides
        if strides.keys() >= {*axes}:
            far = {axis: abs(s.factor) << 10 * len(s.symbols) for axis, s in strides.items()}
            return tuple(sorted(axes, key=lambda axis: -far[axis]))
    return axes


def is_scalar(term: Term, axes: Axes) -> bool:
    """Is it worked out from positions alone, and the same in all lanes along some atoms?"""
    positions = []
    for part in subterms(term):
        if isinstance(part, Position):
            positions.append(part.index)
        elif not isinstance(part, Apply | Argument | Constant):
            return False
    return bool(positions) and all(each.strides.keys().isdisjoint(axes) for each in positions)
