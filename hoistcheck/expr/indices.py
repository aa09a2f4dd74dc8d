"""Sizes that may be dynamic, and positions in tensors as sums over a kernel's axes.

An axis is one loop of a kernel. A reshape can split it into parts, and everything that was said of
the axis then holds for those.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count

from hoistcheck.expr.errors import UnsupportedError

_serials = count()


@dataclass(frozen=True, order=True)
class Symbol:
    """A size that is known only in a call."""

    serial: int = field(default_factory=_serials.__next__)


@dataclass(frozen=True)
class Size:
    """A number times some symbols."""

    factor: int
    symbols: tuple[Symbol, ...] = ()

    @property
    def static(self) -> int | None:
        return None if self.symbols else self.factor

    def __mul__(self, other: "Size | int") -> "Size":
        other = Size(other) if isinstance(other, int) else other
        if not (factor := self.factor * other.factor):
            return ZERO
        return Size(factor, tuple(sorted(self.symbols + other.symbols)))

    def __add__(self, other: "Size") -> "Size":
        if self.factor and other.factor and self.symbols != other.symbols:
            raise UnsupportedError("it reads a diagonal of a tensor of dynamic size")
        return Size(self.factor + other.factor, self.symbols or other.symbols) * 1

    def over(self, divisor: "Size") -> "Size | None":
        """Returns the quotient, if it is whole whatever the symbols are."""
        left = Counter(self.symbols)
        left.subtract(divisor.symbols)
        if not divisor.factor or self.factor % divisor.factor or min(left.values(), default=0) < 0:
            return None
        return Size(self.factor // divisor.factor, tuple(sorted(left.elements())))


ZERO, ONE = Size(0), Size(1)


def product(sizes: Iterable[Size]) -> Size:
    total = ONE
    for size in sizes:
        total *= size
    return total


@dataclass(eq=False)
class Axis:
    """A range of positions."""

    size: Size
    parts: tuple["Axis", ...] = ()


Axes = tuple[Axis, ...]


def atoms(axes: Iterable[Axis]) -> Axes:
    """Returns the axes with each split one replaced by its parts, outermost first."""
    return tuple(atom for axis in axes for atom in (atoms(axis.parts) if axis.parts else (axis,)))


def extent(axes: Iterable[Axis]) -> Size:
    """Returns the number of positions that some axes span together."""
    return product(axis.size for axis in atoms(axes))


@dataclass(frozen=True)
class Index:
    """A sum of axes, each times a stride, and of offsets."""

    steps: tuple[tuple[Axis, Size], ...] = ()
    offsets: tuple[Size, ...] = ()

    def __post_init__(self) -> None:
        """Refuses at once a sum that has no strides, while its reader can still go another way."""
        if any(stride.symbols for _, stride in self.steps):
            _ = self.strides

    @classmethod
    def over(cls, axes: Iterable[Axis]) -> "Index":
        """Returns the row-major position along some axes."""
        index = cls()
        for axis in axes:
            index = index * axis.size + cls(((axis, ONE),))
        return index

    def __add__(self, other: "Index | int") -> "Index":
        if isinstance(other, int):
            other = Index(offsets=(Size(other),)) if other else Index()
        return Index(self.steps + other.steps, self.offsets + other.offsets)

    def __mul__(self, factor: Size | int) -> "Index":
        steps = tuple((axis, stride * factor) for axis, stride in self.steps)
        return Index(steps, tuple(offset * factor for offset in self.offsets))

    @property
    def strides(self) -> dict[Axis, Size]:
        """The stride of each atom. One that stands in the sum twice, as on a diagonal, has both."""
        found: dict[Axis, Size] = {}
        for axis, stride in self.steps:
            for atom in reversed(atoms([axis])):
                found[atom] = found[atom] + stride if atom in found else stride
                stride *= atom.size
        return found

    def as_axes(self) -> Axes | None:
        """Returns the atoms whose row-major position this is, if it is one."""
        rest, order, stride = self.strides, [], ONE
        while rest:
            axis = next((axis for axis in rest if rest[axis] == stride), None)
            if not axis:
                return None
            del rest[axis]
            order.append(axis)
            stride *= axis.size
        return None if self.offsets else tuple(reversed(order))

    def is_dense_over(self, axes: Sequence[Axis]) -> bool:
        """Do neighbours along these axes, taken row-major, lie side by side?"""
        strides = self.strides
        return all(strides.get(axis) == step for axis, step in Index.over(axes).strides.items())


Indices = tuple[Index, ...]
"""An element of a tensor: an index for each dimension."""


def logical_order(indices: Indices) -> Axes:
    """Returns the atoms of a tensor's own indices, outermost first."""
    return atoms(axis for index in indices for axis, _ in index.steps)


def new_indices(shape: Sequence[Size]) -> Indices:
    """Returns an index over a new axis for each dimension that is longer than 1."""
    return tuple(Index() if size == ONE else Index.over([Axis(size)]) for size in shape)


def flatten(indices: Sequence[Index], shape: Sequence[Size]) -> Index:
    """Returns an element's offset in a row-major tensor."""
    offset = Index()
    for index, size in zip(indices, shape, strict=True):
        offset = offset * size + index
    return offset


def unflatten(index: Index, shape: Sequence[Size]) -> tuple[Index, ...] | None:
    """Undoes `flatten`, splitting axes where it must. Returns None if that takes a division."""
    long = [size for size in shape if size != ONE]
    if len(long) <= 1:
        return tuple(Index() if size == ONE else index for size in shape)
    axes = index.as_axes()
    if not axes:
        return None
    rest, indices = list(axes), []
    outermost = next(dim for dim, size in enumerate(shape) if size != ONE)
    for dim in reversed(range(len(shape))):
        taken = rest if dim == outermost else _take(rest, shape[dim])
        if taken is None:
            return None
        indices.append(Index.over(taken))
    return tuple(reversed(indices))


def _take(axes: list[Axis], size: Size) -> list[Axis] | None:
    """Removes and returns the innermost axes that span `size`."""
    taken: list[Axis] = []
    while size != ONE:
        if not axes:
            return None
        axis = axes.pop()
        if (left := size.over(axis.size)) is None:
            if (outer := axis.size.over(size)) is None:
                return None
            axis.parts = Axis(outer), Axis(size)
            axes.append(axis.parts[0])
            axis, left = axis.parts[1], ONE
        taken.insert(0, axis)
        size = left
    return taken
