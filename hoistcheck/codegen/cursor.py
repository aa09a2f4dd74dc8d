"""Evaluates terms at one cursor of a kernel's loops, a vector at a time."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from hoistcheck.codegen.builder import Number, Value
from hoistcheck.codegen.vectors import Vectors, vector
from hoistcheck.expr.indices import ONE, ZERO, Axes, Axis, Index, Size, atoms, extent
from hoistcheck.expr.terms import (
    Apply,
    Argument,
    Buffer,
    Constant,
    Load,
    LookUp,
    Padded,
    Position,
    PushConstant,
    Reduce,
    Term,
    loads_in,
    subterms,
)

_MOST_UNROLLED = 25
_MOST_OPERANDS = 24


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
    return Access.NEAR if _pattern(offset, inner, lanes) else Access.SCATTERED


def _spanned(axes: Sequence[Axis], lanes: int) -> Axes:
    """Returns the innermost atoms, as far as one vector can reach."""
    inner: Axes = ()
    for axis in reversed(atoms(axes)):
        if extent(inner).factor % lanes:
            inner = (axis, *inner)
    return inner


def _pattern(offset: Index, inner: Axes, lanes: int) -> list[int] | None:
    """Returns each lane's distance from the first, if that is short and the same in all vectors."""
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
    """Could some lanes along these axes be padding while others are not?"""
    bounds = (bound for part in subterms(term) if isinstance(part, Padded) for bound in part.bounds)
    return any(not index.strides.keys().isdisjoint(atoms(axes)) for index, _ in bounds)


@dataclass(frozen=True)
class Lanes:
    """The neighbours along some axes that one vector holds."""

    axes: Axes
    start: Number
    count: int
    valid: Number | None = None
    """How many of them exist, if it may be fewer than all."""

    @classmethod
    def within(cls, code: Vectors, axes: Axes, start: Number, count: int) -> "Lanes":
        size = extent(axes)
        valid = code.sub(code.size(size), start) if size.factor % count else None
        return cls(atoms(axes), start, count, valid)


@dataclass(frozen=True)
class Cursor:
    """A position along each group of axes, and the lanes. A group's position is row-major."""

    code: Vectors
    positions: Mapping[Axes, Number]
    lanes: Lanes = Lanes((), 0, 1)
    known: dict[Term, Value] = field(default_factory=dict)

    def offset(self, index: Index) -> Number:
        """Returns an index's value in the first lane. Axes with no position count as 0."""
        code = self.code
        parts = [code.size(offset) for offset in index.offsets]
        for axes, position in (*self.positions.items(), (self.lanes.axes, self.lanes.start)):
            for inner, size, stride in _runs(index, atoms(axes)):
                along = code.div(position, code.size(inner))
                along = along if size is None else code.rem(along, code.size(size))
                parts.append(code.mul(along, code.size(stride)))
        return code.add(*parts)

    def value(self, term: Term) -> Value:
        if term not in self.known:
            self.known[term] = self._evaluate(term)
        return self.known[term]

    def number(self, term: Term) -> Value:
        """Returns an integer term's value in the first lane, as an index."""
        return self.code.cast(self.code.first(self.value(term)))

    def store(self, value: Value, target: Load) -> None:
        """Writes to the elements that `target` would read, which must lie side by side."""
        buffer = self.code.signature[target.buffer]
        self.code.store(value, buffer, self.offset(target.offset), self.lanes.valid)

    def _evaluate(self, term: Term) -> Value:
        code, lanes = self.code, self.lanes.count
        match term:
            case PushConstant() if len(code.signature.values) < _MOST_OPERANDS:
                return code.broadcast(code.signature[term], lanes)
            case Constant():
                return code.splat(term.text, vector(lanes, term.type))
            case Argument():
                return code.broadcast(code.signature[term], lanes)
            case Apply():
                operands = map(self.value, term.operands)
                value = code.apply(term.name, *operands, to=term.type, attributes=term.attributes)
                return code.rounded(value) if term.type == "bf16" else value
            case Position():
                assert term.index.strides.keys().isdisjoint(self.lanes.axes)
                return code.broadcast(code.cast(self.offset(term.index), term.type), lanes)
            case Load():
                return self._load(term)
            case LookUp():
                return self._look_up(term)
            case Padded():
                return self._padded(term)
            case Reduce():
                return self._reduce(term)
        raise AssertionError(f"the kernel did not supply {term}")

    def _load(self, load: Load) -> Value:
        code, lanes = self.code, self.lanes
        source = code.signature[load.buffer]
        match access(load.offset, lanes.axes, lanes.count):
            case Access.SAME:
                scalar = code.read_scalar(source, self.offset(load.offset), load.type)
                return code.broadcast(scalar, lanes.count)
            case Access.DENSE:
                type_ = vector(lanes.count, load.type)
                return code.read(source, self.offset(load.offset), type_, lanes.valid)
            case Access.NEAR:
                pattern = (
                    _pattern(load.offset, _spanned(lanes.axes, lanes.count), lanes.count) or []
                )
                near = code.read(
                    source, self.offset(load.offset), vector(max(pattern) + 1, load.type)
                )
                return code.shuffle(near, near, pattern)
        if len(runs := list(_runs(load.offset, lanes.axes))) == 1 and runs[0][:2] == (ONE, None):
            return self._gather(load, runs[0][2])
        last = code.add(code.size(extent(lanes.axes)), -1)
        offsets = []
        for lane in range(lanes.count):
            position = code.add(lanes.start, lane)
            position = position if lanes.valid is None else code.min(position, last)
            offsets.append(Cursor(code, self.positions, Lanes(lanes.axes, position, 1)))
        return self._collect(load.buffer, [cursor.offset(load.offset) for cursor in offsets])

    def _gather(self, load: Load, stride: Size) -> Value:
        """Lanes past the end repeat the last."""
        code, lanes = self.code, self.lanes
        steps = code.splat(list(range(lanes.count)), vector(lanes.count, "index"))
        if lanes.valid is not None:
            last = code.broadcast(code.index(code.add(lanes.valid, -1)), lanes.count)
            steps = code.apply("arith.minsi", steps, last)
        apart = code.broadcast(code.index(code.size(stride)), lanes.count)
        source, first = code.signature[load.buffer], self.offset(load.offset)
        return code.gather(source, first, code.apply("arith.muli", steps, apart), load.type)

    def _collect(self, buffer: Buffer, offsets: Sequence[Number]) -> Value:
        code = self.code
        scalars = [code.read_scalar(code.signature[buffer], at, buffer.type) for at in offsets]
        type_ = vector(len(scalars), buffer.type)
        text = f"vector.from_elements {', '.join(map(str, scalars))} : {type_}"
        return code.pure(type_, text, *scalars)

    def _look_up(self, term: LookUp) -> Value:
        code, lanes = self.code, self.lanes.count
        positions, entries = self.value(term.position), term.table.size.factor
        permute = code.isa.permute
        if permute and lanes == code.isa.lanes and term.type == "f32" and entries <= 2 * lanes:
            table, type_ = code.signature[term.table], vector(lanes, "f32")
            halves = []
            for first in range(0, entries, lanes):
                valid = entries - first if entries - first < lanes else None
                half = code.read(table, first, type_, valid)
                halves.append(code.intrinsic(permute, type_, half, positions))
            if len(halves) == 1:
                return halves[0]
            low = code.compare("ult", positions, code.splat(lanes, positions.type))
            return code.select(low, *halves)
        # A lane past the end of a row holds any bits at all.
        positions = code.with_number("arith.minui", positions, entries - 1)
        positions = code.apply("arith.index_castui", positions, to="index")
        return code.gather(code.signature[term.table], 0, positions, term.type)

    def _padded(self, term: Padded) -> Value:
        code = self.code
        if self.lanes.count > 1 and pads_along(term, self.lanes.axes):
            return self._lane_by_lane(term)
        tests = [code.below(self.offset(index), code.size(size)) for index, size in term.bounds]
        for test in tests[1:]:
            tests[0] = code.pure("i1", f"arith.andi {tests[0]}, {test} : i1", tests[0], test)
        outside = self.value(term.outside)
        with code.branch(tests[0]) as (within, beyond), code.arm(within):
            inner = Cursor(code, self.positions, self.lanes, dict(self.known))
            within.yielded, beyond.yielded = [inner.value(term.inside)], [outside]
        return within.results[0]

    def _lane_by_lane(self, term: Term) -> Value:
        code, lanes = self.code, self.lanes
        end = lanes.count if lanes.valid is None else code.min(lanes.valid, lanes.count)
        with code.loop(0, end, carried=[code.zeros(lanes.count, term.type)]) as loop:
            lane = Lanes(lanes.axes, code.add(lanes.start, loop.position), 1)
            scalar = code.first(Cursor(code, self.positions, lane).value(term))
            (whole,) = loop.carried
            types = f"{term.type} into {whole.type}"
            text = f"vector.insert {scalar}, {whole}[{loop.position}] : {types}"
            loop.yielded = [code.here(whole.type, text)]
        return loop.results[0]

    def _reduce(self, term: Reduce) -> Value:
        """Each lane has a total of its own, as in a depthwise convolution or a pooling."""
        return self._accumulate(term, atoms(term.axes), self.value(term.start))

    def _accumulate(self, term: Reduce, axes: Axes, total: Value) -> Value:
        code = self.code
        if not axes:
            return self.combine(term, total)

        def step(position: Number, total: Value) -> Value:
            inner = Cursor(code, {**self.positions, axes[:1]: position}, self.lanes)
            return inner._accumulate(term, axes[1:], total)

        if (extent(axes).static or _MOST_UNROLLED + 1) <= _MOST_UNROLLED:
            for position in range(axes[0].size.factor):
                total = step(position, total)
            return total
        with code.loop(0, code.size(axes[0].size), carried=[total]) as loop:
            loop.yielded = [step(loop.position, loop.carried[0])]
        return loop.results[0]

    def combine(self, term: Reduce, total: Value) -> Value:
        """Returns a total, combined with the reduction's body at this cursor."""
        body = term.body
        if term.combine == "arith.addf" and isinstance(body, Apply) and body.name == "arith.mulf":
            return self.code.fma(self.value(body.operands[0]), self.value(body.operands[1]), total)
        return self.code.apply(term.combine, total, self.value(body))


def _runs(index: Index, axes: Axes) -> Iterator[tuple[Size, Size | None, Size]]:
    """Yields the runs of axes that step through memory as one.

    Each is the positions inside it, its size unless it is outermost, and its stride.
    """
    strides, inner, rest = index.strides, ONE, list(axes)
    while rest:
        axis = rest.pop()
        size, stride = axis.size, strides.get(axis)
        while stride and rest and strides.get(rest[-1]) == stride * size:
            size *= rest.pop().size
        if stride:
            yield inner, size if rest else None, stride
        inner *= size
