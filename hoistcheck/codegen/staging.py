"""Widens some rows of one panel of a weight into the stage, a small buffer on the stack.

The stage holds 32-bit words: floats, or groups of integers for a dot instruction. All the rows of a
workgroup then run over it, so a weight is widened once for them all, by its own arithmetic.
"""

from dataclasses import dataclass

from hoistcheck.codegen.builder import Number, Value
from hoistcheck.codegen.cursor import Cursor, Lanes, pads_along, scattered_loads
from hoistcheck.codegen.panels import Panel
from hoistcheck.codegen.vectors import Vectors, vector
from hoistcheck.expr.indices import Axes, atoms, extent
from hoistcheck.expr.terms import Term, loads_in


@dataclass(frozen=True)
class Stage:
    """Takes the rows from `first` up to `end`."""

    code: Vectors
    memory: Value
    width: int
    first: Number
    end: Number

    def put(self, value: Value, row: Number, column: Number) -> None:
        offset = self.code.mul(self.code.sub(row, self.first), self.width)
        self.code.store(value, self.memory, self.code.add(offset, column))

    def fill_from_panel(self, panel: Panel) -> None:
        code, block = self.code, panel.panels.block
        if block is None:
            self._fill_block(panel, 0, self.first, self.end)
            return
        with code.loop(code.div(self.first, block), code.ceil_div(self.end, block)) as loop:
            start = code.mul(loop.position, block)
            first, end = code.max(self.first, start), code.min(self.end, code.add(start, block))
            self._fill_block(panel, loop.position, first, end)

    def _fill_block(self, panel: Panel, block: Number, first: Number, end: Number) -> None:
        code, fields, lanes = self.code, panel.panels.codes.block, self.code.isa.lanes

        def fill(columns: list[Number]) -> None:
            with code.loop(code.div(first, fields), code.ceil_div(end, fields)) as rows:
                for column in columns:
                    for place, value in enumerate(panel.values(block, rows.position, column)):
                        self.put(value, code.add(code.mul(rows.position, fields), place), column)

        if fields == 1:
            fill(list(range(0, self.width, lanes)))
            return
        with code.loop(0, self.width, lanes) as columns:
            fill([columns.position])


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

    def reads_across(self, lanes: int) -> bool:
        """Are the neighbours along its columns side by side in memory?"""
        return self._is_dense(self.columns, lanes)

    def reads_down(self, lanes: int) -> bool:
        return self._is_dense(self.depth, lanes * self.group)

    def _is_dense(self, axes: Axes, lanes: int) -> bool:
        return not scattered_loads(self.value, axes, lanes) and not pads_along(self.value, axes)

    def fill(
        self, stage: Stage, at: dict[Axes, Number], first: Number, width: Number, square: Value
    ) -> None:
        """`first` and `width` are the panel's columns. `square` has room for a transpose."""
        code, lanes = stage.code, stage.code.isa.lanes
        with code.loop(0, width, lanes) as columns:
            column = code.add(first, columns.position)
            if self.reads_down(lanes) and not self.reads_across(lanes):
                with code.loop(stage.first, stage.end, lanes) as rows:
                    for n, value in enumerate(
                        self._square(code, at, column, rows.position, square)
                    ):
                        stage.put(value, code.add(rows.position, n), columns.position)
                return
            across = Lanes.within(code, self.columns, column, lanes)
            with code.loop(stage.first, stage.end) as rows:
                row = code.mul(rows.position, self.group)
                cursors = [
                    Cursor(code, {**at, self.depth: code.add(row, n)}, across)
                    for n in range(self.group)
                ]
                value, *second = (cursor.value(self.value) for cursor in cursors)
                if second:
                    order = [lane + half * lanes for lane in range(lanes) for half in (0, 1)]
                    value = code.bitcast(code.shuffle(value, second[0], order), lanes, "i32")
                stage.put(value, rows.position, columns.position)

    def prefetch(
        self,
        code: Vectors,
        at: dict[Axes, Number],
        column: Number,
        row: Number,
        part: Number,
        step: Number,
        stage: tuple[int, int],
    ) -> None:
        """Asks for one vector of a later stage, whose corner is at `column` and `row`.

        `part` picks a strip that is one vector wide, and `step` goes along that strip.
        """
        lanes = code.isa.lanes
        if len(atoms(self.columns)) > 1 or len(atoms(self.depth)) > 1:
            return  # The address would take a division in the innermost loop.
        if self.reads_across(lanes):
            down, across = step, code.mul(code.rem(part, stage[1] // lanes), lanes)
        else:
            words = min(stage[0], extent(self.depth).static or stage[0])
            down, across = code.mul(code.rem(part, -(-words // lanes)), lanes), step
        depth = code.mul(code.add(row, down), self.group)
        cursor = Cursor(code, {**at, self.columns: code.add(column, across), self.depth: depth})
        load = max(loads_in(self.value), key=lambda each: len(each.offset.strides), default=None)
        if load:
            code.prefetch(code.signature[load.buffer], cursor.offset(load.offset))

    def _square(
        self, code: Vectors, at: dict[Axes, Number], column: Number, row: Number, square: Value
    ) -> list[Value]:
        """Reads a vector down each of some columns, and returns them as rows."""
        lanes, word = code.isa.lanes, "f32" if self.group == 1 else "i32"
        last = code.add(code.size(extent(self.columns)), -1)
        down = Lanes.within(code, self.depth, code.mul(row, self.group), lanes * self.group)
        with code.loop(0, lanes) as loop:
            position = code.min(code.add(column, loop.position), last)
            value = Cursor(code, {**at, self.columns: position}, down).value(self.value)
            code.store(code.bitcast(value, lanes, word), square, code.mul(loop.position, lanes))
        return code.transpose(
            [code.load(square, n * lanes, vector(lanes, word)) for n in range(lanes)]
        )
