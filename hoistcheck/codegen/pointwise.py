"""The kernel for everything but contractions: one term, evaluated for each element of a result.

The lanes run along the result's innermost axes. A reduction that differs from lane to lane, as in
a depthwise convolution or a pooling, is a loop for each vector. One that is the same for a whole
row, as in a softmax or a normalization, is done once for the row, with lanes of its own.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial, reduce

from hoistcheck.codegen.access import (
    goes_lane_by_lane,
    in_memory_order,
    pads_along,
    scattered_loads,
)
from hoistcheck.codegen.builder import Builder, Number, Value
from hoistcheck.codegen.cursor import Cursor, Lanes
from hoistcheck.codegen.executable import GROUP, Executable, make_executable
from hoistcheck.codegen.instruction_sets import InstructionSet
from hoistcheck.codegen.vectors import Vectors
from hoistcheck.codegen.windows import Window
from hoistcheck.expr.indices import Axes, Index, atoms, extent
from hoistcheck.expr.terms import (
    Apply,
    Buffer,
    Load,
    Reduce,
    Term,
    free_axes,
    is_same_along,
    subterms,
)

_ELEMENTS_PER_GROUP = 8192
_LONG_ROW = 256
_LONG_LINE = 128
_CHAINS = 4
_MOST_CHAINED_OPS = 8
_ASSUMED_SIZE = 64


@dataclass(frozen=True)
class Pointwise:
    """A term at each position along `outer` and `inner`, stored row-major in `output`."""

    isa: InstructionSet
    term: Term
    outer: Axes
    inner: Axes
    output: Buffer

    @classmethod
    def over(cls, isa: InstructionSet, term: Term, axes: Axes, output: Buffer) -> "Pointwise":
        """Runs the lanes along the innermost axes, as far out as that costs nothing."""
        axes = atoms(axes)
        reductions = [part for part in subterms(term) if isinstance(part, Reduce)]

        def suits(first: int) -> bool:
            inner = axes[first:]
            if goes_lane_by_lane(term, inner):
                return False
            if first == len(axes) - 1:
                return not any(_reads_rows(isa, each, inner) for each in reductions)
            short = (extent(inner[1:]).static or _LONG_ROW) < _LONG_ROW
            # Lanes cross the edge of the padding only if they would otherwise be idle.
            if pads_along(term, inner[:1]) and (extent(inner[1:]).static or isa.lanes) >= isa.lanes:
                return False
            shared = all(free_axes(r).isdisjoint(inner) for r in reductions)
            return short and shared and not scattered_loads(term, inner, isa.lanes)

        first = len(axes)
        while first and suits(first - 1):
            first -= 1
        return cls(isa, term, axes[:first], axes[first:], output)

    @cached_property
    def lanes(self) -> int:
        """A few channels take a narrower vector."""
        lanes, size = self.isa.lanes, extent(self.inner).static
        while size and lanes // 2 >= size:
            lanes //= 2
        return lanes

    @cached_property
    def row_totals(self) -> list[Reduce]:
        """The reductions that are done once for each row, each after those that it needs."""
        reductions = (part for part in subterms(self.term) if isinstance(part, Reduce))
        return [
            each
            for each in reductions
            if free_axes(each) <= set(self.outer) and not pads_along(each.body, each.axes)
        ]

    @property
    def is_efficient(self) -> bool:
        """Is every load a whole vector, and is no reduction repeated?"""
        lanes = self.isa.lanes
        totals = self.row_totals
        others = [r for r in subterms(self.term) if isinstance(r, Reduce) and r not in totals]
        return (
            bool(self.inner or totals)
            and not scattered_loads(self.term, self.inner, self.lanes)
            and all(free_axes(each) == set(self.outer) for each in totals)
            and all(_along_memory(each, lanes)[1] for each in totals)
            and all(free_axes(each) == {*self.outer, *self.inner} for each in others)
            and not (totals and others)
        )

    def executable(self, name: str) -> Executable:
        code = Vectors(self.isa)
        if not self.row_totals and self.outer and self._has_window:
            return make_executable(name, code, [self.output], self._write_lines(code))
        rows = extent(self.outer)
        reduced = [extent(each.axes) for each in self.row_totals]
        work = max(size.static or _ASSUMED_SIZE for size in (extent(self.inner), *reduced))
        step = max(_ELEMENTS_PER_GROUP // work, 1)
        first = code.mul(GROUP, step)
        with code.loop(first, code.min(code.add(first, step), code.size(rows))) as loop:
            self._write_row(code, loop.position)

        def groups(counting: Builder) -> Number:
            return counting.ceil_div(counting.size(rows), step)

        return make_executable(name, code, [self.output], groups)

    @property
    def _has_window(self) -> bool:
        reduces = any(isinstance(part, Reduce) for part in subterms(self.term))
        return reduces or pads_along(self.term, self.outer)

    @property
    def _target(self) -> Load:
        return Load(self.output, Index.over(self.outer + self.inner))

    def _write_lines(self, code: Vectors) -> Callable[[Builder], Number]:
        """A workgroup takes a piece of one line of an image. Returns what counts the workgroups."""
        line, window = self.outer[-1], Window.find(code, self.term, self.outer[-1])
        step = window.count if window else 1
        piece = max(_ELEMENTS_PER_GROUP // (extent(self.inner).static or _ASSUMED_SIZE), _LONG_LINE)
        piece -= piece % step

        def pieces(code: Builder) -> Number:
            return code.ceil_div(code.size(line.size), piece)

        first = code.mul(code.rem(GROUP, pieces(code)), piece)
        end = code.min(code.add(first, piece), code.size(line.size))
        with (
            code.loop(first, end, step) as places,
            code.loop(0, code.size(extent(self.inner)), self.lanes) as channels,
        ):

            def at(place: Number) -> Cursor:
                positions = {self.outer[:-1]: code.div(GROUP, pieces(code)), (line,): place}
                return Cursor(
                    code, positions, Lanes.within(code, self.inner, channels.position, self.lanes)
                )

            count: Number = step
            if line.size.factor % step:
                count = code.min(code.sub(end, places.position), step)
            total = window.totals(at, places.position, count) if window else None
            with code.loop(0, count) as loop:
                cursor = at(code.add(places.position, loop.position))
                if window and total:
                    cursor.known[window.term] = total(loop.position)
                cursor.store(cursor.value(self.term), self._target)
        return lambda code: code.mul(code.size(extent(self.outer[:-1])), pieces(code))

    def _write_row(self, code: Vectors, row: Number) -> None:
        """Writes the ops for one position along `outer`."""
        positions, totals = {self.outer: row}, dict[Term, Value]()
        for each in self.row_totals:
            totals[each] = self._total(code, each, positions, totals)
        with code.loop(0, code.size(extent(self.inner)), self.lanes) as loop:
            lanes = Lanes.within(code, self.inner, loop.position, self.lanes)
            cursor = Cursor(code, positions, lanes, _spread(code, totals, self.lanes))
            if self._summed:
                cursor.known[self._summed] = cursor.value(self._target)
            cursor.store(cursor.value(self.term), self._target)

    @cached_property
    def _summed(self) -> Term | None:
        """An exponential that the last total has just added up, as in a softmax.

        That loop leaves it in the output, to be read back and not computed again.
        """
        last = self.row_totals[-1] if self.row_totals else None
        if not last or last.type != self.output.type or self.lanes != self.isa.lanes:
            return None
        if not isinstance(last.body, Apply) or last.body.name != "math.exp":
            return None
        if _along_memory(last, self.lanes) != ((), atoms(last.axes)):
            return None
        parts = subterms(self.term)
        return next((p for p in parts if is_same_along(last.body, last.axes, p, self.inner)), None)

    def _total(
        self, code: Vectors, term: Reduce, positions: dict[Axes, Number], totals: dict[Term, Value]
    ) -> Value:
        count = self.isa.lanes
        # Adding the start to every lane would count it many times. A minimum or maximum can.
        adds = term.combine in ("arith.addf", "arith.addi")
        start = Cursor(code, positions, Lanes((), 0, count), _spread(code, totals, count))
        first = code.zeros(count, term.type) if adds else start.value(term.start)
        (segments, run), combine = _along_memory(term, count), partial(code.apply, term.combine)
        segments, run = (segments, run) if run else ((), segments)
        length = code.size(extent(run))

        def add(segment: Number, lanes: Lanes, total: Value) -> Value:
            at = {**positions, segments: segment}
            cursor = Cursor(code, at, lanes, _spread(code, totals, count))
            found = cursor.combine(term, total)
            if self._summed and term is self.row_totals[-1]:
                offset = Index.over(self.outer + term.axes)
                cursor.store(cursor.value(term.body), Load(self.output, offset))
            if lanes.valid is None:
                return found
            return code.select(code.mask(lanes.valid, count), found, total)

        # A step that does little would wait for the one before, so several totals take turns.
        is_long = not isinstance(length, int) or length >= 2 * _CHAINS * count
        chains = _CHAINS if is_long and len([*subterms(term.body)]) <= _MOST_CHAINED_OPS else 1
        whole = code.sub(length, code.rem(length, chains * count)) if chains > 1 else 0
        with code.loop(0, code.size(extent(segments)), carried=[first] * chains) as outer:
            found = list(outer.carried)
            if chains > 1:
                with code.loop(0, whole, chains * count, found) as loop:
                    loop.yielded = [
                        add(
                            outer.position, Lanes(run, code.add(loop.position, n * count), count), t
                        )
                        for n, t in enumerate(loop.carried)
                    ]
                found = list(loop.results)
            with code.loop(whole, length, count, found[:1]) as loop:
                lanes = Lanes.within(code, run, loop.position, count)
                loop.yielded = [add(outer.position, lanes, loop.carried[0])]
            outer.yielded = [*loop.results, *found[1:]]
        total = code.across(reduce(combine, outer.results), combine)
        if adds:
            start = Cursor(code, positions, known=_spread(code, totals, 1))
            total = code.apply(term.combine, start.value(term.start), total)
        return code.first(total)


def _spread(code: Vectors, totals: dict[Term, Value], lanes: int) -> dict[Term, Value]:
    return {term: code.broadcast(total, lanes) for term, total in totals.items()}


def _reads_rows(isa: InstructionSet, term: Reduce, inner: Axes) -> bool:
    """Does a reduction differ along `inner`, and yet read memory along its own axes?"""
    if free_axes(term).isdisjoint(inner) or pads_along(term.body, term.axes):
        return False
    lanes = isa.lanes
    scattered = scattered_loads(term.body, inner, lanes)
    return bool(scattered and _along_memory(term, lanes)[1])


def _along_memory(term: Reduce, lanes: int) -> tuple[Axes, Axes]:
    """Returns a reduction's atoms as segments, and the run along which its lanes load vectors."""
    own = atoms(term.axes)
    if not scattered_loads(term.body, own, lanes):
        return (), own
    axes = in_memory_order(term.body, own)
    for first in range(len(axes)):
        is_worth_it = (extent(axes[first:]).static or lanes) * 4 > lanes
        if is_worth_it and not scattered_loads(term.body, axes[first:], lanes):
            return axes[:first], axes[first:]
    return own, ()
