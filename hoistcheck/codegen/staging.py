"""Widens some rows of one panel of a weight into the stage, a small buffer on the stack.

The stage holds 32-bit words: floats, or groups of integers for a dot instruction. All the rows of a
workgroup then run over it, so a weight is widened once for them all.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from hoistcheck.codegen.access import pads_along, scattered_loads
from hoistcheck.codegen.builder import Number, Value
from hoistcheck.codegen.cursor import Cursor, Lanes
from hoistcheck.codegen.schedules import Schedule
from hoistcheck.codegen.vectors import Vectors, vector
from hoistcheck.expr.indices import Axes, atoms, extent
from hoistcheck.expr.terms import Term, loads_in


class Stage:
    """Holds the steps of the depth from `first` up to `end`."""

    def __init__(self, code: Vectors, word: str, schedule: Schedule) -> None:
        self.code, self.word, self.width, self.steps = code, word, schedule.nr, schedule.kc
        self.first: Number = 0
        self.end: Number = 0
        self._memory = code.stack(word, self.steps * self.width)

    def put(self, value: Value, step: Number, column: Number) -> None:
        offset = self.code.mul(self.code.sub(step, self.first), self.width)
        self.code.store(value, self._memory, self.code.add(offset, column))

    def row(self, number: Number, vectors: int) -> list[Value]:
        """Returns the first vectors of one of its own rows."""
        return [self.get(number, n * self.code.lanes) for n in range(vectors)]

    def get(self, row: Number, column: int) -> Value:
        code = self.code
        offset = code.add(code.mul(row, self.width), column)
        return code.load(self._memory, offset, vector(code.lanes, self.word))


@dataclass(frozen=True)
class InPlace:
    """A second operand that is read where it lies: a parameter, or another activation."""

    value: Term
    """An f32, or an i16 of which two make a word."""
    columns: Axes
    depth: Axes

    @property
    def group(self) -> int:
        return 2 if self.value.type == "i16" else 1

    @property
    def word(self) -> str:
        return "i32" if self.group == 2 else "f32"

    def reads_across(self, lanes: int) -> bool:
        """Are the neighbours along its columns side by side in memory?"""
        return self._is_dense(self.columns, lanes)

    def reads_down(self, lanes: int) -> bool:
        return self._is_dense(self.depth, lanes * self.group)

    def span(self, lanes: int) -> int:
        """Returns the steps that are read at a time: a square of them, if it must be transposed."""
        return lanes if self.reads_down(lanes) and not self.reads_across(lanes) else 1

    def can_stream(self, lanes: int) -> bool:
        """Whether it can be used as it is read. It cannot if the depth ends inside a square."""
        is_dense = self.reads_across(lanes) or self.reads_down(lanes)
        return is_dense and extent(self.depth).factor % self.span(lanes) == 0

    def _is_dense(self, axes: Axes, lanes: int) -> bool:
        return not scattered_loads(self.value, axes, lanes) and not pads_along(self.value, axes)


@dataclass(frozen=True)
class InPlacePanel:
    """Some columns of such an operand, inside a kernel."""

    code: Vectors
    operand: InPlace
    at: Mapping[Axes, Number]
    first_column: Number
    width: Number

    def fill(self, stage: Stage) -> None:
        code, span = self.code, self.operand.span(self.code.lanes)
        with (
            code.loop(0, self.width, code.lanes) as columns,
            code.loop(stage.first, stage.end, span) as steps,
        ):
            for n, value in enumerate(self.read(steps.position, columns.position)):
                stage.put(value, code.add(steps.position, n), columns.position)

    def read(
        self, step: Number, column: Number, ahead: tuple[int, int] | None = None
    ) -> list[Value]:
        """Returns one vector of each of a span of steps.

        With each load, it asks for what lies so many steps and columns `ahead`, if any.
        """
        code, operand, lanes = self.code, self.operand, self.code.lanes
        row, column = code.mul(step, operand.group), code.add(self.first_column, column)

        def value(row: Number, column: Number, axes: Axes, count: int) -> Value:
            if ahead:
                self._prefetch_at(code.add(row, ahead[0]), code.add(column, ahead[1]))
            at = {**self.at, operand.depth: row, operand.columns: column}
            along = Lanes.within(code, axes, at.pop(axes), count)
            return Cursor(code, at, along).value(operand.value)

        if operand.span(lanes) > 1:
            last, word = code.add(code.size(extent(operand.columns)), -1), operand.word
            columns = (code.min(code.add(column, n), last) for n in range(lanes))
            down = (value(row, each, operand.depth, lanes * operand.group) for each in columns)
            return code.transpose([code.bitcast(each, lanes, word) for each in down])
        first, *second = (
            value(code.add(row, n), column, operand.columns, lanes) for n in range(operand.group)
        )
        if not second:
            return [first]
        order = [lane + half * lanes for lane in range(lanes) for half in (0, 1)]
        return [code.bitcast(code.shuffle(first, second[0], order), lanes, "i32")]

    def prefetch(self, stage: Stage, tile: Number, tiles: int, step: Number, steps: int) -> None:
        """Asks for a share of what the stage takes next. Each tile has a strip of that."""
        code, operand = self.code, self.operand
        across, depth = operand.reads_across(code.lanes), code.size(extent(operand.depth))
        words = min(stage.steps, depth) if isinstance(depth, int) else stage.steps
        strips = -(-(stage.width if across else words) // code.lanes)
        strip = code.mul(code.rem(tile, strips), code.lanes)
        down, right = (step, strip) if across else (strip, step)
        # After the last chunk of a panel comes the first of the next.
        end = code.mul(stage.end, operand.group)
        panels = code.div(end, depth)
        row = code.add(code.rem(end, depth), code.mul(down, operand.group))
        self._prefetch_at(row, code.add(self.first_column, code.mul(panels, stage.width), right))

    def _prefetch_at(self, row: Number, column: Number) -> None:
        """With more than one axis on a side, the address would take a division."""
        operand, loads = self.operand, loads_in(self.operand.value)
        if loads and len(atoms(operand.columns)) == len(atoms(operand.depth)) == 1:
            load = max(loads, key=lambda each: len(each.offset.strides))
            cursor = Cursor(self.code, {**self.at, operand.depth: row, operand.columns: column})
            self.code.prefetch(self.code.signature[load.buffer], cursor.offset(load.offset))
