"""The products of a GEMM whose input was rounded to 8 bits in blocks.

Within a block, a dot instruction sums the input's codes times the weight's, exactly. That sum is
then scaled, and added to the row's sums in f32, which wait on the stack. So all the registers of a
tile hold integers, and the tiles are those of the exact kernel.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from hoistcheck.codegen.builder import Number, Value
from hoistcheck.codegen.cursor import Cursor
from hoistcheck.codegen.driver import Driver, Sums
from hoistcheck.codegen.instructions import BlockDot
from hoistcheck.codegen.microkernel import Row, Step, microkernel
from hoistcheck.codegen.panels import PackedPanel
from hoistcheck.codegen.rounding import LARGEST_CODE, Blocks
from hoistcheck.codegen.staging import Stage
from hoistcheck.codegen.streaming import pieces
from hoistcheck.expr.indices import Index, atoms, extent
from hoistcheck.expr.terms import Term, arith
from hoistcheck.layouts.affine import Affine
from hoistcheck.layouts.codings import QUAD
from hoistcheck.layouts.panels import Panels

_Factors = Callable[[int, int], Value]
"""Returns one of a block's factors, for the vector at a column."""


@dataclass(frozen=True)
class Scaling:
    """What is done to a block's sum. Each term is an f32 for each column, or None."""

    zero: Term | None
    """Is added, times the sum of the input's codes."""
    scale: Term | None
    offset: Term | None
    """Is added as `zero` is, after the scale."""
    last: Term | None
    """A scale that all the blocks share, which is applied once to their total."""

    @classmethod
    def of(cls, panels: Panels) -> "Scaling":
        assert panels.affine
        zero, scale, offset = panels.affine.zero, panels.affine.scale, panels.affine.offset
        zero = zero and arith("negf", zero)
        if panels.block or offset:
            return cls(zero, scale, offset, None)
        return cls(zero, None, None, scale)

    @property
    def factors(self) -> list[Term]:
        return [each for each in (self.zero, self.scale, self.offset) if each]


def rows_beside(panels: Panels, form: Blocks) -> int:
    """Returns how many rows of the stage a block takes beside its steps."""
    return len(Scaling.of(panels).factors) + (1 if form.lifts else 0)


class Blockwise:
    """Writes the loops of one workgroup, which leave its results in `sums`."""

    def __init__(self, driver: Driver, panel: PackedPanel, sums: Sums, form: Blocks) -> None:
        self._driver, self._panel, self._sums, self._form = driver, panel, sums, form
        self._code, product, affine = driver.code, driver.product, panel.panels.affine
        assert affine and isinstance(product.instruction, BlockDot)
        self._affine: Affine = affine
        self._dot, self._scaling = product.instruction, Scaling.of(panel.panels)
        self._steps, self._memory = form.quads, self._code.signature[product.inputs.buffer]
        self._columns = range(0, driver.schedule.nr, self._code.lanes)
        self._blocks = panel.panels.codes.values // form.size
        self._in_turn = max(panel.panels.codes.coding.rows // form.size, 1)
        """The blocks that are taken together, as they share a group of codes."""
        least, most = int(min(affine.levels)), int(max(affine.levels))
        self._centre = least if most - least <= self._dot.weights[1] else least + 128
        """What is taken from the levels to give the instruction's bytes."""

    def write(self) -> None:
        code, zeros = self._code, self._code.floats(0)
        with code.loop(0, code.add(self._driver.rows, 1)) as rows:
            for column in self._columns:
                self._sums.store(rows.position, column, zeros)
        self._driver.either(self._streamed, self._staged)

    def total(self, row: Number, column: Number) -> Value:
        total, last = self._sums.load(row, column), self._scaling.last
        if not last:
            return total
        return self._code.apply("arith.mulf", total, self._panel.cursor(0, column).value(last))

    def _streamed(self) -> None:
        code, driver, panel = self._code, self._driver, self._panel
        rows, offset = range(driver.schedule.streamed_rows), driver.product.inputs.offset
        starts = [Cursor(code, driver.at(row)).offset(offset) for row in rows]

        def steps(first: Number, quads: range, group: Value) -> Iterator[Step]:
            panel.prefetch_ahead(group, 1)
            for n, quad in enumerate(quads):
                step = code.add(code.mul(code.sub(group, first), len(quads)), n)
                yield step, [self._bytes(group, quad, column) for column in self._columns]

        with code.loop(0, self._blocks // self._in_turn) as turn:
            for block, first, end, quads in pieces(panel, turn.position, self._form.size):
                each, factors = partial(steps, first, quads), partial(self._factor, block)
                self._add_block(rows, starts, block, (first, end, 1), each, factors)

    def _staged(self) -> None:
        """In the stage, each block's steps are followed by its factors, and by any lift."""
        code, driver, schedule = self._code, self._driver, self._driver.schedule
        count = schedule.kc // self._steps
        height = self._steps + rows_beside(self._panel.panels, self._form)
        stage = Stage(code, "i32", replace(schedule, kc=count * height))
        start_of = driver.row_offsets(driver.product.inputs.offset)
        with code.loop(0, self._blocks, count) as chunk:
            first = chunk.position
            end = code.min(code.add(first, count), self._blocks)
            with code.loop(code.div(first, self._in_turn), code.div(end, self._in_turn)) as turn:
                self._fill(stage, turn.position, first, height)
            for tile, rows in driver.row_tiles():
                starts = list(map(start_of, rows))
                with code.loop(first, end) as block:
                    number = code.sub(block.position, first)
                    turns = code.mul(code.add(code.mul(tile, count), number), self._steps)
                    top = code.mul(number, height)
                    steps = partial(self._staged_steps, stage, top, end, turns)
                    factors = partial(self._staged_factor, stage, top)
                    bounds = 0, self._steps, 1
                    lifts = partial(stage.get, code.add(top, height - 1))
                    self._add_block(rows, starts, block.position, bounds, steps, factors, lifts)

    def _fill(self, stage: Stage, turn: Number, first_block: Number, height: int) -> None:
        code = self._code
        for block, first, end, quads in pieces(self._panel, turn, self._form.size):
            top = code.mul(code.sub(block, first_block), height)
            with code.loop(first, end) as group:
                row = code.add(top, code.mul(code.sub(group.position, first), len(quads)))
                for column in self._columns:
                    for n, quad in enumerate(quads):
                        stage.put(
                            self._bytes(group.position, quad, column), code.add(row, n), column
                        )
            if self._form.lifts:
                self._put_lifts(stage, top, code.add(top, height - 1))
            for number in range(len(self._scaling.factors)):
                for column in self._columns:
                    bits = code.bitcast(self._factor(block, number, column), code.lanes, "i32")
                    stage.put(bits, code.add(top, self._steps + number), column)

    def _put_lifts(self, stage: Stage, top: Number, row: Number) -> None:
        code, width = self._code, len(self._columns)
        lifts = self._dots(
            [self._lift],
            (0, self._steps, 1),
            lambda step: [(step, stage.row(code.add(top, step), width))],
            [code.zeros(code.lanes, "i32")],
        )
        for column, lift in zip(self._columns, lifts, strict=True):
            stage.put(lift, row, column)

    def _lift(self, _: Number) -> Value:
        """A lifted block's sum lacks the product of the weights and a row of these."""
        return self._code.each_byte(LARGEST_CODE)

    def _staged_steps(
        self, stage: Stage, top: Number, end: Number, turns: Number, step: Value
    ) -> Iterator[Step]:
        code, panel = self._code, self._panel
        quads, first = panel.panels.codes.coding.rows // QUAD, code.mul(end, self._steps)
        panel.prefetch_share(first, quads, self._driver.tile_count, code.add(turns, step), 1)
        yield step, stage.row(code.add(top, step), len(self._columns))

    def _staged_factor(self, stage: Stage, top: Number, number: int, column: int) -> Value:
        code = self._code
        bits = stage.get(code.add(top, self._steps + number), column)
        return code.bitcast(bits, code.lanes, "f32")

    def _factor(self, block: Number, number: int, column: int) -> Value:
        shared = self._panel.panels.block
        own = self._code.div(block, shared // self._form.size) if shared else 0
        return self._panel.cursor(own, column).value(self._scaling.factors[number])

    def _bytes(self, group: Number, quad: int, column: int) -> Value:
        """Returns a quad of levels, less the centre."""
        code, levels = self._code, self._affine.levels
        word, shift = self._panel.quad(group, quad, column)
        if len(levels) < 256:
            word = code.with_number("arith.shrui", word, shift)
            word = code.apply("arith.andi", word, code.each_byte(len(levels) - 1))
        if not self._affine.is_linear:
            return code.bytes_looked_up([int(each) - self._centre for each in levels], word)
        flipped = self._affine.flipped ^ self._centre - int(min(levels))
        return code.apply("arith.xori", word, code.each_byte(flipped))

    def _add_block(
        self,
        rows: Sequence[Number],
        starts: Sequence[Number],
        block: Number,
        bounds: tuple[Number, Number, int],
        steps: Callable[[Value], Iterable[Step]],
        factors: _Factors,
        lifts: Callable[[int], Value] | None = None,
    ) -> None:
        """Adds one block's products to a tile's sums. `starts` has the offsets of its rows.

        Without `lifts`, which gives them for a column, any lifts are a further row of the tile.
        """
        code, width, zeros = (
            self._code,
            len(self._columns),
            self._code.zeros(self._code.lanes, "i32"),
        )
        words: list[Row] = [partial(self._word, code.add(s, self._record(block))) for s in starts]
        firsts = [code.with_number("arith.muli", w(self._steps + 1), self._centre) for w in words]
        further: list[Row] = [self._lift] if self._form.lifts and not lifts else []
        sums = self._dots(words + further, bounds, steps, firsts + [zeros] * len(further))
        for number, (row, word) in enumerate(zip(rows, words, strict=True)):
            scale = code.bitcast(word(self._steps), code.lanes, "f32")
            codes = code.apply("arith.sitofp", word(self._steps + 1), to="f32")
            is_lifted = word(self._steps + 2) if self._form.lifts else None
            for n, column in enumerate(self._columns):
                total = sums[number * width + n]
                if is_lifted:
                    lift = lifts(column) if lifts else sums[n - width]
                    total = code.apply(
                        "arith.addi", total, code.apply("arith.andi", lift, is_lifted)
                    )
                scaled = self._scaled(total, codes, factors, column)
                self._sums.store(row, column, code.fma(scaled, scale, self._sums.load(row, column)))

    def _dots(
        self,
        rows: Sequence[Row],
        bounds: tuple[Number, Number, int],
        steps: Callable[[Value], Iterable[Step]],
        firsts: Sequence[Value],
    ) -> Sequence[Value]:
        """Returns a tile of sums in i32. Those of each row start from its entry in `firsts`."""
        code, dot = self._code, self._dot
        starts = [first for first in firsts for _ in self._columns]
        if not dot.widen:
            return microkernel(code, dot, rows, bounds, steps, starts)
        zeros = [code.zeros(code.lanes, "i32")] * len(starts)
        halves = zip(microkernel(code, dot, rows, bounds, steps, zeros), starts, strict=True)
        return [code.apply("arith.addi", dot.widen(code, each), start) for each, start in halves]

    def _record(self, block: Number) -> Number:
        """Returns the offset of a block within a row of the input."""
        code, product, words = self._code, self._driver.product, self._form.words
        if not atoms(product.segments):
            return code.mul(block, words)
        in_run = self._form.count(extent(product.run).factor)
        cursor = Cursor(code, {product.segments: code.div(block, in_run)})
        segment = cursor.offset(Index(product.inputs.offset.steps))
        return code.add(segment, code.mul(code.rem(block, in_run), words))

    def _word(self, record: Number, place: Number) -> Value:
        code = self._code
        return code.broadcast(
            code.load_scalar(self._memory, code.add(record, place), "i32"), code.lanes
        )

    def _scaled(self, total: Value, codes: Value, factors: _Factors, column: int) -> Value:
        """Up to the scale these are whole numbers below 2^24, so a zero point cancels exactly."""
        code, scaling = self._code, self._scaling
        given = (factors(number, column) for number in range(len(scaling.factors)))
        total = code.apply("arith.sitofp", total, to="f32")
        if scaling.zero:
            total = code.fma(codes, next(given), total)
        if scaling.scale:
            total = code.apply("arith.mulf", total, next(given))
        return code.fma(codes, next(given), total) if scaling.offset else total
