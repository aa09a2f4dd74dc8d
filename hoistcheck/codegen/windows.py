"""Slides a window along a line of an image. Neighbouring results share what they load."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace

from hoistcheck.codegen.builder import Number, Value
from hoistcheck.codegen.cursor import Cursor
from hoistcheck.codegen.vectors import Vectors, vector
from hoistcheck.expr.computable import IN_MEMORY
from hoistcheck.expr.indices import Axis, Index, atoms, extent
from hoistcheck.expr.terms import Apply, Load, Padded, Position, Reduce, Term, free_axes, subterms

_FEW_TAPS, _WIDEST = 4, 16


class Window:
    """The one reduction in a term, as of a depthwise filter or a pooling."""

    def __init__(self, code: Vectors, term: Reduce, line: Axis) -> None:
        self._code, self.term, self._line = code, term, line
        self._taps = atoms(term.axes)
        most, length = (8 if len(code.isa.registers) > 16 else 6), line.size.static or 0
        self.count = min(range(most, most - 3, -1), key=lambda count: length % count)
        """How many results are worked out together."""
        self.count = min(self.count, length or most)

    @classmethod
    def find(cls, code: Vectors, term: Term, line: Axis) -> "Window | None":
        match [part for part in subterms(term) if isinstance(part, Reduce)]:
            case [only] if only.type in IN_MEMORY and (extent(only.axes).static or 0) > _FEW_TAPS:
                is_narrow = atoms(only.axes)[-1].size.factor <= _WIDEST
                return cls(code, only, line) if is_narrow else None
        return None

    def totals(
        self, at: Callable[[Number], Cursor], first: Number, count: Number
    ) -> Callable[[Number], Value]:
        """Reduces at some places from the first on. Returns what gives each one's total."""
        code, lanes = self._code, at(first).lanes.count
        room = code.stack(self.term.type, self.count * lanes)

        def together() -> None:
            for number, total in enumerate(self._reduce(at(first), self.count)):
                code.store(total, room, number * lanes)

        if count == self.count:
            together()
        else:
            with code.branch(code.below(count, self.count)) as (rest, whole):
                with code.arm(whole):
                    together()
                with code.arm(rest), code.loop(0, count) as loop:
                    (total,) = self._reduce(at(code.add(first, loop.position)), 1)
                    code.store(total, room, code.mul(loop.position, lanes))
        return lambda number: code.load(
            room, code.mul(number, lanes), vector(lanes, self.term.type)
        )

    def _reduce(self, cursor: Cursor, count: int) -> Sequence[Value]:
        code, term, rows, row = self._code, self.term, self._taps[:-1], self._taps[-1:]
        # As an axis of its own, the step from the first result stays a constant in each offset.
        step = (Axis(self._line.size, (self._line,)),)
        cursors = [
            replace(cursor, positions={**cursor.positions, step: n}, known={}) for n in range(count)
        ]
        starts, sliding = [each.value(term.start) for each in cursors], self._sliding()
        with code.loop(0, extent(rows).factor, carried=starts) as loop:
            totals = loop.yielded = list(loop.carried)
            loaded: dict[Hashable, Value] = {}
            for tap in range(extent(row).factor):
                for number, each in enumerate(cursors):
                    inner = replace(
                        each, positions={**each.positions, rows: loop.position, row: tap}, known={}
                    )
                    for part in sliding:
                        key = part, *map(inner.offset, _indices_in(part))
                        inner.known[part] = loaded[key] = loaded.get(key) or inner.value(part)
                    totals[number] = inner.combine(term, totals[number])
        return loop.results

    def _sliding(self) -> list[Term]:
        """Returns the factors of the reduction's body that differ along the line."""
        body = self.term.body
        is_product = isinstance(body, Apply) and body.name in ("arith.mulf", "arith.muli")
        factors = body.operands if isinstance(body, Apply) and is_product else (body,)
        return [each for each in factors if self._line in free_axes(each)]


def _indices_in(term: Term) -> Iterator[Index]:
    for part in subterms(term):
        if isinstance(part, Load):
            yield part.offset
        elif isinstance(part, Position):
            yield part.index
        elif isinstance(part, Padded):
            yield from (index for index, _ in part.bounds)
