"""The loops around the microkernel, which take some rows of an input times one panel.

The depth is taken in chunks of KC steps. Each chunk of the panel is widened into the stage, and
tiles of MR rows run over it with their sums in registers. Between chunks the sums wait in memory.

A convolution is a matmul whose rows are positions in the image, and whose depth is some runs of
neighbouring inputs: a segment for each position in the window.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from hoistcheck.codegen.builder import Builder, Number, Value
from hoistcheck.codegen.cursor import Cursor
from hoistcheck.codegen.instructions import Instruction
from hoistcheck.codegen.microkernel import Row, Step, microkernel, word_at
from hoistcheck.codegen.panels import PackedPanel
from hoistcheck.codegen.schedules import Schedule
from hoistcheck.codegen.staging import InPlace, InPlacePanel, Stage
from hoistcheck.codegen.vectors import Vectors, vector
from hoistcheck.expr.indices import Axes, Index, atoms, extent
from hoistcheck.expr.terms import Load
from hoistcheck.layouts.codings import QUAD
from hoistcheck.layouts.panels import Panels

_ASSUMED_ROWS = 32
_SHORT_RUN = 9

Panel = PackedPanel | InPlacePanel


@dataclass(frozen=True)
class Product:
    """For each row and column, the sum of an input times a weight along the depth."""

    instruction: Instruction
    batch: Axes
    rows: Axes
    columns: Axes
    segments: Axes
    run: Axes
    """The inner axes of the depth, along which the inputs lie side by side."""
    inputs: Load
    weights: Panels | InPlace
    """Zeros fill each of its runs up to whole words."""

    @property
    def reads_quads(self) -> bool:
        return isinstance(self.weights, Panels) and self.instruction.word == "i32"

    def steps_in_run(self, code: Builder) -> Number:
        word = QUAD if self.reads_quads else self.instruction.group
        words = code.ceil_div(code.size(extent(self.run)), word)
        return code.mul(words, word // self.instruction.group)

    def steps(self, code: Builder) -> Number:
        return code.mul(self.steps_in_run(code), code.size(extent(self.segments)))

    def blocks(self, code: Builder, schedule: Schedule) -> Number:
        """Returns the number of blocks of rows, in the whole batch."""
        blocks = code.ceil_div(code.size(extent(self.rows)), schedule.mc)
        return code.mul(blocks, code.size(extent(self.batch)))


@dataclass(frozen=True)
class Inputs:
    """Where the rows of a block lie."""

    memory: Value
    start: Callable[[Number], Number]
    """Returns the offset of a row."""
    segment: Callable[[Number], Number] | None = None
    """Returns the offset of a segment within a row, if there are several."""
    run: Number = 0
    """The steps in a segment."""


@dataclass(frozen=True)
class Sums:
    """Rows of sums on the stack."""

    code: Vectors
    memory: Value
    word: str
    width: int
    first_column: Number = 0

    @classmethod
    def new(cls, code: Vectors, word: str, rows: int, width: int) -> "Sums":
        return cls(code, code.stack(word, rows * width), word, width)

    def offset(self, row: Number, column: Number = 0) -> Number:
        """A tile's rows lie a constant apart, which spares the registers of their addresses."""
        code, (first, further) = self.code, self.code.split(row)
        start = code.add(code.mul(first, self.width), self.first_column)
        return code.add(start, further * self.width, column)

    def load(self, row: Number, column: Number) -> Value:
        type_ = vector(self.code.lanes, self.word)
        return self.code.load(self.memory, self.offset(row, column), type_)

    def store(self, row: Number, column: Number, value: Value) -> None:
        self.code.store(value, self.memory, self.offset(row, column))


class Driver:
    """Writes the loops for one block. The blocks go down the rows, and then through the batch."""

    def __init__(
        self, code: Vectors, product: Product, schedule: Schedule, block: Number, tail: int
    ) -> None:
        """A dynamic number of rows ends in tiles of `tail` rows. A row past the last repeats it."""
        self.code, self.product, self.schedule = code, product, schedule
        rows, static = code.size(extent(product.rows)), extent(product.rows).static
        blocks = code.ceil_div(rows, schedule.mc)
        self.batch = code.div(block, blocks) if atoms(product.batch) else 0
        self.first_row = code.mul(code.rem(block, blocks), schedule.mc)
        self.rows = code.min(code.sub(rows, self.first_row), schedule.mc)
        self._tail = tail if static is None else static % schedule.mr
        self.tile_count = -(-min(static or _ASSUMED_ROWS, schedule.mc) // schedule.mr)

    def at(self, row: Number) -> dict[Axes, Number]:
        """Returns the position of one of the block's rows."""
        product = self.product
        return {product.batch: self.batch, product.rows: self.code.add(self.first_row, row)}

    def row_offsets(self, index: Index) -> Callable[[Number], Number]:
        """Works out an index at each row once. Each line of an image may take divisions."""
        # IREE crashes on a stack buffer of indices.
        code, table = self.code, self.code.stack("i64", self.schedule.mc + 1)
        rows, first, end = (
            self.product.rows,
            self.first_row,
            self.code.add(self.first_row, self.rows),
        )
        line = atoms(rows)[-1:]
        length = code.size(extent(line))
        with code.loop(code.div(first, length), code.ceil_div(end, length)) as lines:
            start = code.mul(lines.position, length)
            at = {self.product.batch: self.batch, atoms(rows)[:-1]: lines.position}
            bounds = code.max(code.sub(first, start), 0), code.min(code.sub(end, start), length)
            with code.loop(*bounds) as loop:
                offset = code.cast(Cursor(code, at | {line: loop.position}).offset(index), "i64")
                code.store_scalar(offset, table, code.add(code.sub(start, first), loop.position))
        code.store_scalar(code.load_scalar(table, code.add(self.rows, -1), "i64"), table, self.rows)
        return lambda row: code.cast(code.load_scalar(table, row, "i64"))

    def inputs(self) -> Inputs:
        code, product, load = self.code, self.product, self.product.inputs

        def segment(number: Number) -> Number:
            return Cursor(code, {product.segments: number}).offset(Index(load.offset.steps))

        memory, starts = code.signature[load.buffer], self.row_offsets(load.offset)
        has_segments = bool(atoms(product.segments))
        return Inputs(memory, starts, segment if has_segments else None, product.steps_in_run(code))

    def panel(self, weights: Panels | InPlace, first_column: Number, width: Number) -> Panel:
        if isinstance(weights, Panels):
            fold = self.product.instruction.fold
            return PackedPanel(self.code, weights, self.batch, first_column, width, fold)
        return self.in_place(weights, first_column, width)

    def in_place(self, operand: InPlace, first_column: Number, width: Number) -> InPlacePanel:
        at = {self.product.batch: self.batch}
        return InPlacePanel(self.code, operand, at, first_column, width)

    def either(self, streamed: Callable[[], None], staged: Callable[[], None]) -> None:
        """Writes the way that the schedule has for the block's rows, or both if a call decides."""
        code, few = self.code, self.schedule.streamed_rows
        if not few or extent(self.product.rows).static:
            (streamed if few else staged)()
            return
        with code.branch(code.below(self.rows, few + 1)) as arms:
            for region, write in zip(arms, (streamed, staged), strict=True):
                with code.arm(region):
                    write()

    def multiply(
        self,
        stage: Stage,
        inputs: Inputs,
        panel: Panel,
        sums: Sums,
        columns: int | None = None,
        when_staged: Callable[[], None] = lambda: None,
    ) -> None:
        """Sums over the whole depth, a chunk at a time."""
        code, depth = self.code, self.product.steps(self.code)
        zeros = code.zeros(code.lanes, sums.word)
        is_single = isinstance(depth, int) and depth <= self.schedule.kc
        if not is_single:
            with code.loop(0, code.add(self.rows, 1)) as rows:
                for column in range(0, self.schedule.nr, code.lanes):
                    sums.store(rows.position, column, zeros)
        with code.loop(0, depth, self.schedule.kc) as loop:
            stage.first = 0 if is_single else loop.position
            stage.end = code.min(code.add(stage.first, self.schedule.kc), depth)
            panel.fill(stage)
            when_staged()
            before = (lambda *_: zeros) if is_single else sums.load
            self.tiles(stage, inputs, panel, before, sums.store, columns)

    def tiles(
        self,
        stage: Stage,
        inputs: Inputs,
        panel: Panel,
        before: Callable[[Number, int], Value],
        after: Callable[[Number, int, Value], None],
        columns: int | None = None,
    ) -> None:
        """Multiplies all the rows by the stage, or by its first `columns`.

        A tile starts from what `before` gives for each row and column, and `after` gets its sums.
        """
        offsets = range(0, columns or self.schedule.nr, self.code.lanes)
        for tile, rows in self.row_tiles():
            places = [(row, column) for row in rows for column in offsets]
            prefetch = partial(panel.prefetch, stage, tile, self.tile_count)
            sums = self._tile(stage, inputs, rows, [before(*each) for each in places], prefetch)
            for place, total in zip(places, sums, strict=True):
                after(*place, total)

    def row_tiles(self) -> Iterator[tuple[Number, list[Number]]]:
        """Yields a tile's number and rows, inside a loop over the whole tiles and then the rest."""
        code = self.code
        whole = code.sub(self.rows, code.rem(self.rows, self.schedule.mr))
        code.free_registers()
        for height, first, end in (self.schedule.mr, 0, whole), (self._tail, whole, self.rows):
            if height:
                with code.loop(first, end, height) as loop:
                    rows = [code.add(loop.position, n) for n in range(height)]
                    yield code.div(loop.position, self.schedule.mr), rows
        code.free_registers()

    def _tile(
        self,
        stage: Stage,
        inputs: Inputs,
        rows: Sequence[Number],
        sums: Sequence[Value],
        prefetch: Callable[[Number, int], None],
    ) -> Sequence[Value]:
        code, instruction, run = self.code, self.product.instruction, inputs.run
        starts = [inputs.start(row) for row in rows]
        unroll = 2 if code.lanes < 16 and isinstance(run, int) and run and run % 2 == 0 else 1
        is_whole = stage.first == 0 and isinstance(stage.end, int)
        if is_whole and inputs.segment and isinstance(run, int) and run <= _SHORT_RUN:
            unroll = run

        def steps(first: Value) -> Iterator[Step]:
            if not is_whole or not inputs.segment:
                prefetch(first, unroll)
            for step in (code.add(first, n) for n in range(unroll)):
                yield step, stage.row(step, len(sums) // len(rows))

        def add(first: Number, end: Number, lead: Number, sums: Sequence[Value]) -> Sequence[Value]:
            """`lead` is the offset in a row of the stage's first step."""
            bounds = code.sub(first, stage.first), code.sub(end, stage.first), unroll
            words = [self.row(inputs.memory, code.add(start, lead)) for start in starts]
            return microkernel(code, instruction, words, bounds, steps, sums)

        if not inputs.segment:
            return add(stage.first, stage.end, code.mul(stage.first, instruction.group), sums)
        segments = code.div(stage.first, run), code.ceil_div(stage.end, run)
        with code.loop(*segments, carried=sums) as loop:
            first = code.mul(loop.position, run)
            lead = code.mul(code.sub(stage.first, first), instruction.group)
            lead = code.add(inputs.segment(loop.position), lead)
            bounds = first, code.add(first, run)
            if not is_whole:
                bounds = code.max(first, stage.first), code.min(bounds[1], stage.end)
            loop.yielded = add(*bounds, lead, loop.carried)
        return loop.results

    def row(self, memory: Value, start: Number) -> Row:
        code, instruction = self.code, self.product.instruction
        return lambda step: word_at(
            code, instruction, memory, code.add(start, code.mul(step, instruction.group))
        )
