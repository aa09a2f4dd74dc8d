"""The kernel for matmuls and convolutions. templates/contraction.mlir.jinja has its loops.

A convolution is a matmul whose rows are positions in the image, and whose depth is some runs of
neighbouring inputs, one for each position in the window.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product

from hoistcheck.codegen.builder import Builder, Number, Signature, Value
from hoistcheck.codegen.cursor import Cursor, Lanes
from hoistcheck.codegen.executable import GROUP, Executable, make_executable, render
from hoistcheck.codegen.few_rows import Input, row_sums, suits_few_rows
from hoistcheck.codegen.instruction_sets import Dot, InstructionSet
from hoistcheck.codegen.panels import Panel
from hoistcheck.codegen.schedules import MOST_ROWS, STAGE_WORDS, SUM_WORDS, Schedule, Tile
from hoistcheck.codegen.staging import InPlace, Stage
from hoistcheck.codegen.vectors import Vectors, vector
from hoistcheck.expr.indices import Axes, Index, atoms, extent
from hoistcheck.expr.terms import Buffer, Load, Term, Variable, bits_of
from hoistcheck.layouts.panels import Panels

_ASSUMED_ROWS = 32


@dataclass(frozen=True)
class Product:
    """A contraction's sums: for each row and column, the products along the depth."""

    batch: Axes
    rows: Axes
    columns: Axes
    segments: Axes
    run: Axes
    """The inner axes of the depth, along which the inputs lie side by side."""
    inputs: Load
    weights: Panels | InPlace
    dot: Dot | None = None
    """For integers. Each run is then filled up to whole words with weights of zero."""


@dataclass(frozen=True)
class Block:
    """The sums that are made together: some rows of one panel."""

    most_rows: int
    """A multiple of the tile's, at which every block starts."""
    batch: Number
    first_row: Number
    rows: Number
    first_column: Number


@dataclass(frozen=True)
class Gemm:
    """Stores `result` at `target`. It is given a sum as `total`."""

    isa: InstructionSet
    schedule: Schedule
    sums: Product
    total: Variable
    result: Term
    target: Load
    weight_total: Variable | None = None
    """The sum of a column's integer weights, if the result needs it."""

    @property
    def output(self) -> Buffer:
        return self.target.buffer

    @property
    def activations(self) -> str:
        return self.sums.inputs.type

    @property
    def instruction(self) -> str:
        return (self.sums.dot.intrinsic or "mul") if self.sums.dot else "fma"

    def executable(self, name: str) -> Executable:
        writer = _Writer(self, Signature())
        body = stack_buffers(writer.word, writer.lanes) + render("contraction", kernel=writer)
        return make_executable(name, writer.signature, body, self.output, writer.groups)

    def body(self, signature: Signature, block: Block) -> str:
        """Returns the ops for one block, for a larger kernel that has the `stack_buffers`."""
        return render("contraction", kernel=_Writer(self, signature, block))


def schedule_for(product: Product, tile: Tile, lanes: int, *, sums_weights: bool) -> Schedule:
    """Rows that fit one tile stream a packed weight. Of a dynamic number, only one row does."""
    rows, weights = extent(product.rows).static, product.weights
    run, segments = extent(product.run).factor, extent(product.segments).factor
    depth = segments * -(-run // (product.dot.group if product.dot else 1))
    most = tile.rows - 1 if sums_weights else tile.rows
    if atoms(product.segments):
        most = 0 if product.dot else 1
    streams = isinstance(weights, Panels) and suits_few_rows(weights, depth) and (rows or 1) <= most
    return Schedule.of(tile, lanes, rows, (rows or 1) if streams else 0)


def stack_buffers(word: str, lanes: int) -> str:
    return render("stack", buffers=_stack(word, lanes))


def _stack(word: str, lanes: int) -> tuple[Value, ...]:
    return (
        Value("%sums", f"memref<{SUM_WORDS}x{word}>"),
        Value("%stage", f"memref<{STAGE_WORDS}x{word}>"),
        # IREE crashes on a stack buffer of indices.
        Value("%starts", f"memref<{MOST_ROWS + 1}xi64>"),
        Value("%square", f"memref<{lanes**2}x{word}>"),
    )


@dataclass(frozen=True)
class _Fragment:
    """Some ops for the template, and the value that they give."""

    code: Builder
    value: Value | None

    def __str__(self) -> str:
        return str(self.code)


class _Writer:
    """The numbers and the fragments that the template asks for."""

    def __init__(self, kernel: Gemm, signature: Signature, block: Block | None = None) -> None:
        """Without a block, it writes a workgroup's."""
        self.signature = signature
        self._kernel, self._sums = kernel, kernel.sums
        dot, weights = self._sums.dot, self._sums.weights
        self.lanes, self.vectors = kernel.isa.lanes, kernel.schedule.nr // kernel.isa.lanes
        self.width = self.lanes * self.vectors
        self.word = "i32" if dot else "f32"
        self.group = dot.group if dot else 1
        self.chunk = kernel.schedule.kc
        self.sums_weights = kernel.weight_total is not None
        self._panels = weights if isinstance(weights, Panels) else None

        self.setup = code = self._code()
        run = code.ceil_div(code.size(extent(self._sums.run)), self.group)
        self._depth = code.mul(run, code.size(extent(self._sums.segments)))
        self.unroll = 2 if self.lanes < 16 and isinstance(run, int) and run % 2 == 0 else 1
        self._block = block = block or self._workgroups_block()
        self.block_rows = block.most_rows
        self._plan_rows(kernel.schedule.mr)
        self._columns: Number = self.width
        if (columns := extent(self._sums.columns)).factor % self.width:
            self._columns = code.min(code.sub(code.size(columns), block.first_column), self.width)
        self.run, self.depth = code.index(run), code.index(self._depth)
        self.rows = code.index(block.rows)
        self.inputs = self.signature[self._sums.inputs.buffer]
        self.sums, self.stage, self.starts, self.square = _stack(self.word, self.lanes)

    def _plan_rows(self, height: int) -> None:
        """Picks the tiles for a block's rows, and for those left over."""
        rows = extent(self._sums.rows).static
        self._tiles = min(self.block_rows // height, -(-(rows or _ASSUMED_ROWS) // height))
        self.height = height if rows is None or rows >= height else 0
        self.last_height = min(height, 2) if rows is None else rows % height
        self._few_rows = rows or 1
        self.has_few_rows = self._kernel.schedule.streamed_rows > 0
        self.has_tiles = not self.has_few_rows or rows is None

    def _workgroups_block(self) -> Block:
        """Workgroups go across the panels, then evenly down the rows, then through the batch."""
        code, sums, most = self.setup, self._sums, self._kernel.schedule.mc
        rows, columns = code.size(extent(sums.rows)), code.size(extent(sums.columns))
        panels, blocks = code.ceil_div(columns, self.width), code.ceil_div(rows, most)
        line = code.div(GROUP, panels)
        first_row = code.mul(code.rem(line, blocks), most)
        return Block(
            most,
            batch=code.div(line, blocks) if atoms(sums.batch) else 0,
            first_row=first_row,
            rows=code.min(code.sub(rows, first_row), most),
            first_column=code.mul(code.rem(GROUP, panels), self.width),
        )

    def groups(self, code: Builder) -> Number:
        sums = self._sums
        panels = code.ceil_div(code.size(extent(sums.columns)), self.width)
        blocks = code.ceil_div(code.size(extent(sums.rows)), self.block_rows)
        return code.mul(code.mul(panels, blocks), code.size(extent(sums.batch)))

    def _code(self) -> Vectors:
        return Vectors(self.signature, self._kernel.isa)

    def _fragment(self, write: Callable[[Vectors], Number | None]) -> _Fragment:
        code = self._code()
        value = write(code)
        return _Fragment(code, None if value is None else code.index(value))

    def _panel(self, code: Vectors) -> Panel:
        assert self._panels
        return Panel(code, self._panels, self._block.batch, self._block.first_column, self._columns)

    def row_start(self, row: str) -> _Fragment:
        """The offset of a row's first input. A row past the last repeats the last."""

        def write(code: Vectors) -> Number:
            position = code.add(
                self._block.first_row, code.min(Value(row), code.add(self._block.rows, -1))
            )
            at = {self._sums.batch: self._block.batch, self._sums.rows: position}
            return Cursor(code, at).offset(self._sums.inputs.offset)

        return self._fragment(write)

    def segment_start(self, segment: str) -> _Fragment:
        steps = Index(self._sums.inputs.offset.steps)
        at: dict[Axes, Number] = {self._sums.segments: Value(segment)}
        return self._fragment(lambda code: Cursor(code, at).offset(steps))

    def fill_stage(self, first: str, end: str) -> Builder:
        code, weights = self._code(), self._sums.weights
        stage = Stage(code, self.stage, self.width, Value(first), Value(end))
        if isinstance(weights, InPlace):
            at = {self._sums.batch: self._block.batch}
            weights.fill(stage, at, self._block.first_column, self._columns, self.square)
        else:
            stage.fill_from_panel(self._panel(code))
        return code

    def prefetch(self, end: str, row: str, step: str) -> Builder:
        """Each tile asks for its share of what the stage takes next."""
        code, weights = self._code(), self._sums.weights
        tile = code.div(Value(row), self._kernel.schedule.mr)
        if isinstance(weights, InPlace):
            # After the last chunk of a panel comes the first of the next.
            panels = code.div(Value(end), code.max(self._depth, 1))
            column = code.add(self._block.first_column, code.mul(panels, self.width))
            first = code.sub(Value(end), code.mul(panels, self._depth))
            at = {self._sums.batch: self._block.batch}
            weights.prefetch(code, at, column, first, tile, Value(step), (self.chunk, self.width))
            return code
        codes = weights.codes
        size = bits_of(codes.buffer.type) // 8
        share = -int(-weights.bytes_per_row // size // self._tiles)
        start = self._panel(code).start(codes, code.div(Value(end), codes.block))
        taken = code.mul(code.add(code.mul(tile, self.chunk), Value(step)), share)
        for line in range(0, share * self.unroll, 64 // size):
            code.prefetch(self.signature[codes.buffer], code.add(start, taken, line))
        return code

    def free_registers(self) -> Builder:
        code = self._code()
        code.free_registers()
        return code

    def multiply_add(self, inputs: str, weights: str, total: str) -> _Fragment:
        code, dot = self._code(), self._sums.dot
        x, w, s = (Value(name, vector(self.lanes, self.word)) for name in (inputs, weights, total))
        return _Fragment(code, code.dot(dot, x, w, s) if dot else code.fma(x, w, s))

    def few_rows(self) -> Builder:
        """All rows if their number is static, and otherwise the case of one."""
        code, sums = self._code(), self._sums

        def input_at(row: int, position: Number) -> Value:
            at = {sums.batch: self._block.batch, sums.rows: code.add(self._block.first_row, row)}
            at[sums.segments + sums.run] = code.mul(position, self.group)
            cursor = Cursor(code, at, Lanes((), 0, self.lanes))
            if not sums.dot:
                return cursor.value(sums.inputs)
            parts = vector(self.group, sums.inputs.type)
            word = code.read(self.inputs, cursor.offset(sums.inputs.offset), parts)
            return code.broadcast(code.first(code.bitcast(word, 1, "i32")), self.lanes)

        assert isinstance(self._depth, int)
        inputs: dict[int, Input] = {row: partial(input_at, row) for row in range(self._few_rows)}
        if self.sums_weights:
            inputs[self.block_rows + 1] = lambda _: self._ones(code)
        totals = row_sums(self._panel(code), self._depth, list(inputs.values()), sums.dot)
        for (row, part), total in zip(product(inputs, range(self.vectors)), totals, strict=True):
            code.store(total, self.sums, row * self.width + part * self.lanes)
        return code

    def sum_weights(self, first: str, end: str) -> Builder:
        """Adds up each column of the stage, in the last row of the sums."""
        code, dot, words = self._code(), self._sums.dot, vector(self.lanes, self.word)
        assert dot
        columns, last = range(0, self.width, self.lanes), (self.block_rows + 1) * self.width
        before = [code.load(self.sums, last + column, words) for column in columns]
        with code.loop(0, code.sub(Value(end), Value(first)), carried=before) as loop:
            start = code.mul(loop.position, self.width)
            weights = (code.load(self.stage, code.add(start, each), words) for each in columns)
            loop.yielded = list(
                map(partial(code.dot, dot, self._ones(code)), weights, loop.carried)
            )
        for column, total in zip(columns, loop.results, strict=True):
            code.store(total, self.sums, last + column)
        return code

    def _ones(self, code: Vectors) -> Value:
        return code.splat("0x01010101", vector(self.lanes, self.word))

    def finish(self) -> Builder:
        """Applies what follows the contraction to each sum, and stores the result."""
        code, kernel, sums = self._code(), self._kernel, self._sums
        words = vector(self.lanes, self.word)
        with (
            code.loop(0, self._block.rows) as rows,
            code.loop(0, self._columns, self.lanes) as columns,
        ):
            offset = code.add(code.mul(rows.position, self.width), columns.position)
            known: dict[Term, Value] = {kernel.total: code.load(self.sums, offset, words)}
            if kernel.weight_total:
                offset = code.add((self.block_rows + 1) * self.width, columns.position)
                known[kernel.weight_total] = code.load(self.sums, offset, words)
            at = {
                sums.batch: self._block.batch,
                sums.rows: code.add(self._block.first_row, rows.position),
            }
            column = code.add(self._block.first_column, columns.position)
            cursor = Cursor(code, at, Lanes.within(code, sums.columns, column, self.lanes), known)
            cursor.store(cursor.value(kernel.result), kernel.target)
        return code
