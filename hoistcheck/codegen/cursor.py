"""Evaluates terms at one cursor of a kernel's loops, a vector at a time."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce

from hoistcheck.codegen.access import (
    Access,
    access,
    differs_along,
    edge_of,
    is_scalar,
    near_pattern,
)
from hoistcheck.codegen.builder import Number, Value
from hoistcheck.codegen.vectors import Vectors, vector
from hoistcheck.expr.indices import ONE, Axes, Index, Size, atoms, extent
from hoistcheck.expr.terms import (
    Apply,
    Argument,
    Constant,
    Gather,
    Load,
    LookUp,
    Padded,
    Position,
    PushConstant,
    Reduce,
    Term,
    free_axes,
)

_MOST_UNROLLED = 25
_MOST_OPERANDS = 24


@dataclass(frozen=True)
class Lanes:
    """The neighbours along some axes that one vector holds."""

    axes: Axes
    start: Number
    count: int
    valid: Number | None = None
    """How many of them exist, if it may be fewer than all."""
    is_aligned: bool = True
    """Whether `start` is a multiple of `count`."""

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
        return self.code.cast(self._first(term))

    def _first(self, term: Term) -> Value:
        one = self if self.lanes.count == 1 else self._at(replace(self.lanes, count=1, valid=None))
        return self.code.first(one.value(term))

    def _at(self, lanes: Lanes) -> "Cursor":
        return Cursor(self.code, self.positions, lanes)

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
            case Apply() if lanes > 1 and is_scalar(term, self.lanes.axes):
                return code.broadcast(self._first(term), lanes)
            case Apply():
                operands = map(self.value, term.operands)
                value = code.apply(term.name, *operands, to=term.type, attributes=term.attributes)
                return code.rounded(value) if term.type == "bf16" else value
            case Position():
                return self._position(term)
            case Load():
                return self._load(term)
            case LookUp():
                return self._look_up(term)
            case Padded():
                return self._padded(term)
            case Reduce():
                return self._reduce(term)
            case Gather():
                return self._gathered(term)
        raise AssertionError(f"the kernel did not supply {term}")

    def _position(self, term: Position) -> Value:
        code, lanes = self.code, self.lanes
        first = code.broadcast(code.cast(self.offset(term.index), term.type), lanes.count)
        match access(term.index, lanes.axes, lanes.count):
            case Access.SAME:
                return first
            case Access.DENSE:
                steps = code.splat(list(range(lanes.count)), first.type)
                return code.apply("arith.addi", first, steps)
        return code.of_scalars([code.cast(at, term.type) for at in self._in_lanes(term.index)])

    def _in_lanes(self, index: Index) -> Iterator[Number]:
        """Yields an index's value in each lane. Lanes past the end repeat the last."""
        code, lanes = self.code, self.lanes
        for lane in range(lanes.count):
            step = lane if lanes.valid is None else code.min(code.add(lanes.valid, -1), lane)
            yield self._at(Lanes(lanes.axes, code.add(lanes.start, step), 1)).offset(index)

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
                pattern = near_pattern(load.offset, lanes.axes, lanes.count) or []
                near = code.read(
                    source, self.offset(load.offset), vector(max(pattern) + 1, load.type)
                )
                return code.shuffle(near, near, pattern)
        if len(runs := list(_runs(load.offset, lanes.axes))) == 1 and runs[0][:2] == (ONE, None):
            return self._strided(load, runs[0][2])
        offsets = self._in_lanes(load.offset)
        return code.of_scalars([code.read_scalar(source, at, load.type) for at in offsets])

    def _strided(self, load: Load, stride: Size) -> Value:
        """Lanes past the end repeat the last."""
        code, lanes = self.code, self.lanes
        steps = code.splat(list(range(lanes.count)), vector(lanes.count, "index"))
        if lanes.valid is not None:
            last = code.broadcast(code.index(code.add(lanes.valid, -1)), lanes.count)
            steps = code.apply("arith.minsi", steps, last)
        apart = code.broadcast(code.index(code.size(stride)), lanes.count)
        source, first = code.signature[load.buffer], self.offset(load.offset)
        return code.gather(source, first, code.apply("arith.muli", steps, apart), load.type)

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

    def _gathered(self, term: Gather) -> Value:
        if self.lanes.count > 1 and differs_along(term, self.lanes.axes):
            return self._lane_by_lane(term)
        pairs = zip(term.axes, term.positions, strict=True)
        places: dict[Axes, Number] = {(axis,): self.number(position) for axis, position in pairs}
        return Cursor(self.code, {**self.positions, **places}, self.lanes).value(term.body)

    def _padded(self, term: Padded) -> Value:
        code, lanes, edge = self.code, self.lanes, None
        if lanes.count > 1 and differs_along(term, lanes.axes):
            if not (edge := edge_of(term, lanes.axes)):
                return self._lane_by_lane(term)
            edge = None if self._is_between_vectors(*edge) else edge
        whole = (bound for bound in term.bounds if bound is not edge)
        tests = [code.below(self.offset(index), code.size(size)) for index, size in whole]
        if edge:
            return self._across_edge(term, tests, *self._overlap(*edge))
        with code.branch(reduce(code.both, tests)) as arms:
            for arm, part in zip(arms, (term.inside, term.outside), strict=True):
                with code.arm(arm):
                    # What is worked out in a branch is not known after it.
                    arm.yielded = [replace(self, known=dict(self.known)).value(part)]
        return arms[0].results[0]

    def _across_edge(
        self, term: Padded, tests: list[Value], skipped: Number, inside: Lanes
    ) -> Value:
        code, count, outside = self.code, inside.valid or 0, self.value(term.outside)
        with code.branch(reduce(code.both, tests, code.below(0, count))) as (within, beyond):
            with code.arm(within):
                found = self._at(inside).value(term.inside)
                if not free_axes(term.inside).isdisjoint(inside.axes):
                    found = code.shifted_up(found, skipped)
                found = code.select(
                    code.mask(code.add(skipped, count), inside.count), found, outside
                )
                if skipped != 0:
                    found = code.select(code.mask(skipped, inside.count), outside, found)
            within.yielded, beyond.yielded = [found], [outside]
        return within.results[0]

    def _is_between_vectors(self, index: Index, size: Size) -> bool:
        """Does a bound fall so that the lanes of a vector are all inside it, or all outside?"""
        lanes, inner = self.lanes, extent(self.lanes.axes[1:])
        others = (step for axis, step in index.strides.items() if axis is not lanes.axes[0])
        ends = size, *index.offsets, *others
        return lanes.is_aligned and all((end * inner).factor % lanes.count == 0 for end in ends)

    def _overlap(self, index: Index, size: Size) -> tuple[Number, Lanes]:
        """Returns how many lanes lie before a bound, and those that lie within it."""
        code, lanes = self.code, self.lanes
        inner = code.size(extent(lanes.axes[1:]))
        origin = self._at(replace(lanes, start=0)).offset(index)
        first = code.add(code.mul(origin, inner), lanes.start)
        skipped = 0 if isinstance(origin, int) and origin >= 0 else code.max(code.sub(0, first), 0)
        end = code.min(code.sub(code.mul(code.size(size), inner), first), lanes.count)
        end = end if lanes.valid is None else code.min(end, lanes.valid)
        start, valid = code.add(lanes.start, skipped), code.max(code.sub(end, skipped), 0)
        return skipped, Lanes(lanes.axes, start, lanes.count, code.index(valid), is_aligned=False)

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
