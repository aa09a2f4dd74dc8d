"""The kernel for matmuls and convolutions. A workgroup takes one block of rows and one panel."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product

from hoistcheck.codegen.access import scattered_loads
from hoistcheck.codegen.blockwise import Blockwise, rows_beside
from hoistcheck.codegen.builder import Builder, Number, Value
from hoistcheck.codegen.cursor import Cursor, Lanes
from hoistcheck.codegen.driver import Driver, Panel, Product, Sums
from hoistcheck.codegen.executable import GROUP, Executable, make_executable
from hoistcheck.codegen.instruction_sets import InstructionSet
from hoistcheck.codegen.microkernel import Row, microkernel, word_at
from hoistcheck.codegen.panels import PackedPanel
from hoistcheck.codegen.rounding import Blocks
from hoistcheck.codegen.schedules import Schedule, Tile
from hoistcheck.codegen.staging import Stage
from hoistcheck.codegen.streaming import can_stream, streamed_sums
from hoistcheck.codegen.vectors import Vectors, vector
from hoistcheck.expr.indices import atoms, extent
from hoistcheck.expr.terms import Buffer, Load, Term, Variable, bits_of, free_axes
from hoistcheck.layouts.codings import QUAD
from hoistcheck.layouts.panels import Panels

_CACHE_BYTES = 512 << 10
"""What a kernel counts on having of the second cache."""


@dataclass(frozen=True)
class Gemm:
    """Stores `result`, the epilogue, at `target`. It is given a sum as `total`."""

    isa: InstructionSet
    schedule: Schedule
    product: Product
    total: Variable
    result: Term
    target: Load
    weight_total: Variable | None = None
    """The sum of a column's integer weights, if the result needs it."""
    input_total: Variable | None = None
    """The same for a row's integer inputs, up to the end of the last word of each run."""
    rounded: Blocks | None = None
    """The form of the input, if it was rounded to 8 bits."""

    @property
    def output(self) -> Buffer:
        return self.target.buffer

    def executable(self, name: str) -> Executable:
        """Workgroups go down a band of blocks, then across the panels, then to the next band."""
        code, columns = Vectors(self.isa), extent(self.product.columns)

        def panels(code: Builder) -> Number:
            return code.ceil_div(code.size(columns), self.schedule.nr)

        def groups(code: Builder) -> Number:
            return code.mul(panels(code), self.product.blocks(code, self.schedule))

        band, blocks = self._band, self.product.blocks(code, self.schedule)
        first = code.mul(code.div(GROUP, code.mul(panels(code), band)), band)
        height = 1 if band == 1 else code.min(code.sub(blocks, first), band)
        rest = code.rem(GROUP, code.mul(panels(code), band))
        _Workgroup(
            self, code, code.add(first, code.rem(rest, height)), code.div(rest, height)
        ).write()
        return make_executable(name, code, [self.output], groups)

    @property
    def _band(self) -> int:
        """How many blocks take a panel in turn, so that a large weight is not fetched for each."""
        weights, product = self.product.weights, self.product
        if not isinstance(weights, Panels) or atoms(product.batch):
            return 1
        codes, depth = weights.codes.buffer, extent(product.segments + product.run).factor
        if codes.size.factor * bits_of(codes.type) // 8 <= _CACHE_BYTES:
            return 1
        block = (
            self.schedule.mc * depth * (1 if self.rounded else bits_of(product.inputs.type) // 8)
        )
        return max(_CACHE_BYTES // block, 1)


def schedule_for(
    product: Product,
    tile: Tile,
    lanes: int,
    rounded: Blocks | None = None,
    *,
    sums_weights: bool = False,
) -> Schedule:
    """Rows that fit one tile stream a packed weight. Of a dynamic number, only one row does."""
    rows, weights, group = extent(product.rows).static, product.weights, product.instruction.group
    if not isinstance(weights, Panels) or product.instruction.fold > 1:
        return Schedule.of(tile, lanes, rows)
    most = tile.rows - 1 if sums_weights or (rounded and rounded.lifts) else tile.rows
    if atoms(product.segments) and not rounded:
        most = 1 if group == 1 else 0
    streamed = (rows or 1) if can_stream(weights) and (rows or 1) <= most else 0
    if not rounded:
        return Schedule.of(tile, lanes, rows, streamed, max(weights.group_steps, 16))
    turn = max(rounded.size, weights.group_steps)
    beside = turn // rounded.size * rows_beside(weights, rounded)
    return Schedule.of(tile, lanes, rows, streamed, turn // group, beside)


class _Workgroup:
    def __init__(self, gemm: Gemm, code: Vectors, block: Number, panel: Number) -> None:
        self._gemm, self._code, self._product, schedule = gemm, code, gemm.product, gemm.schedule
        self._driver = Driver(code, gemm.product, schedule, block, tail=min(schedule.mr, 2))
        first, columns = code.mul(panel, schedule.nr), extent(gemm.product.columns)
        width: Number = schedule.nr
        if columns.factor % schedule.nr:
            width = code.min(code.sub(code.size(columns), first), width)
        self._panel: Panel = self._driver.panel(gemm.product.weights, first, width)
        self._columns = range(0, schedule.nr, code.lanes)
        # After the block's rows come a spare one, and the sums of the weights.
        self._sums = Sums.new(code, gemm.total.type, schedule.mc + 2, schedule.nr)
        self._weights_row = schedule.mc + 1

    def write(self) -> None:
        if self._gemm.rounded:
            assert isinstance(self._panel, PackedPanel)
            blockwise = Blockwise(self._driver, self._panel, self._sums, self._gemm.rounded)
            blockwise.write()
            self._epilogue(blockwise.total)
        else:
            self._driver.either(self._stream, self._stage)
            self._epilogue(self._total)

    def _total(self, row: Number, column: Number) -> Value:
        """Folded lanes past the last column repeat the row's last vector."""
        code, fold = self._code, self._product.instruction.fold
        if fold == 1:
            return self._sums.load(row, column)
        places = (code.add(code.mul(column, fold), n * code.lanes) for n in range(fold))
        parts = [self._sums.load(row, code.min(at, self._columns[-1])) for at in places]
        return code.sums_of_neighbours(parts)

    def _stage(self) -> None:
        code, driver = self._code, self._driver
        stage = Stage(code, self._sums.word, self._gemm.schedule)
        if self._gemm.weight_total:
            self._store([self._weights_row], [code.zeros(code.lanes, "i32")] * len(self._columns))
        add_weights = partial(self._add_weights, stage)
        driver.multiply(stage, driver.inputs(), self._panel, self._sums, when_staged=add_weights)

    def _add_weights(self, stage: Stage) -> None:
        if not self._gemm.weight_total:
            return
        totals = microkernel(
            self._code,
            self._product.instruction,
            [self._ones],
            (0, self._code.sub(stage.end, stage.first), 1),
            lambda step: [(step, stage.row(step, len(self._columns)))],
            [self._sums.load(self._weights_row, column) for column in self._columns],
        )
        self._store([self._weights_row], totals)

    def _stream(self) -> None:
        assert isinstance(self._panel, PackedPanel)
        rows: dict[int, Row] = {
            row: partial(self._input, row) for row in range(self._gemm.schedule.streamed_rows)
        }
        if self._gemm.weight_total:
            rows[self._weights_row] = self._ones
        totals = streamed_sums(self._panel, self._product.instruction, list(rows.values()))
        self._store(list(rows), totals)

    def _input(self, row: int, step: Number) -> Value:
        code, product = self._code, self._product
        along = {product.segments + product.run: code.mul(step, product.instruction.group)}
        offset = Cursor(code, self._driver.at(row) | along).offset(product.inputs.offset)
        return word_at(code, product.instruction, code.signature[product.inputs.buffer], offset)

    def _ones(self, _: Number) -> Value:
        return self._code.each_byte(1)

    def _store(self, rows: Sequence[int], totals: Sequence[Value]) -> None:
        for place, total in zip(product(rows, self._columns), totals, strict=True):
            self._sums.store(*place, total)

    def _epilogue(self, total: Callable[[Number, Number], Value]) -> None:
        code, gemm, panel, product = self._code, self._gemm, self._panel, self._product
        rows, columns = (0, self._driver.rows), (0, panel.width, code.lanes)

        def write(row: Number, column: Number, known: dict[Term, Value]) -> None:
            known[gemm.total] = total(row, column)
            if gemm.weight_total:
                known[gemm.weight_total] = self._sums.load(self._weights_row, column)
            if gemm.input_total and isinstance(panel, PackedPanel):
                known |= panel.cursor(0, column).known
            first = code.add(panel.first_column, column)
            lanes = Lanes.within(code, product.columns, first, code.lanes)
            cursor = Cursor(code, self._driver.at(row), lanes, known)
            cursor.store(cursor.value(gemm.result), gemm.target)

        collected = scattered_loads(gemm.result, product.columns, code.lanes)
        if not gemm.input_total and any(free_axes(e).isdisjoint(product.rows) for e in collected):
            # Such a vector is put together once for all the rows.
            with code.loop(*columns) as outer, code.loop(*rows) as inner:
                write(inner.position, outer.position, {})
            return
        with code.loop(*rows) as outer:
            known: dict[Term, Value] = {}
            if gemm.input_total:
                known[gemm.input_total] = self._input_total(outer.position)
            with code.loop(*columns) as inner:
                write(outer.position, inner.position, known)

    def _input_total(self, row: Number) -> Value:
        """Sums each run by whole vectors, and what is left of it a word at a time."""
        code, product, instruction = self._code, self._product, self._product.instruction
        memory, zeros = code.signature[product.inputs.buffer], code.zeros(code.lanes, "i32")
        words = -(-extent(product.run).factor // QUAD)
        whole = words - words % code.lanes

        def add(bounds: tuple[int, int, int], read: Row, total: Value) -> Value:
            ones = [code.each_byte(1)]
            return microkernel(code, instruction, [read], bounds, lambda n: [(n, ones)], [total])[0]

        with code.loop(0, code.size(extent(product.segments)), carried=[zeros] * 2) as loop:
            cursor = Cursor(code, self._driver.at(row) | {product.segments: loop.position})
            start, type_ = cursor.offset(product.inputs.offset), vector(QUAD * code.lanes, "i8")

            def vector_at(word: Number) -> Value:
                read = code.load(memory, code.add(start, code.mul(word, QUAD)), type_)
                return code.bitcast(read, code.lanes, "i32")

            loop.yielded = [
                add((0, whole, code.lanes), vector_at, loop.carried[0]),
                add((whole, words, 1), self._driver.row(memory, start), loop.carried[1]),
            ]
        across = code.across(loop.results[0], partial(code.apply, "arith.addi"))
        return code.apply(
            "arith.addi", code.broadcast(code.first(across), code.lanes), loop.results[1]
        )
