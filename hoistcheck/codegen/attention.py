"""Attention's three kernels as one, so that its scores never exist as a whole.

A row of the result needs only the same row of scores. So a workgroup takes a block of rows through
all three kernels, in its own part of two small buffers, and goes on to another block. Each element
is computed just as the separate kernels would compute it.
"""

from dataclasses import dataclass, replace

from hoistcheck.codegen.builder import Builder, Number, Signature, Value
from hoistcheck.codegen.executable import GROUP, Executable, make_executable
from hoistcheck.codegen.gemm import Block, Gemm, stack_buffers
from hoistcheck.codegen.pointwise import Pointwise
from hoistcheck.codegen.staging import InPlace
from hoistcheck.codegen.vectors import Vectors
from hoistcheck.expr.indices import ONE, Axes, Index, Size, Symbol, atoms, extent
from hoistcheck.expr.terms import Buffer, Load, Term, loads_in, substitute

_GROUPS = 16
_BLOCK_ROWS = 48
HELD_ROWS = _GROUPS * _BLOCK_ROWS
"""The most rows of scores that exist at a time."""


@dataclass(frozen=True)
class Attention:
    """`softmax` reads the result of `scoring` as `scores`, and `mixing` takes its result."""

    scoring: Gemm
    scores: Buffer
    softmax: Pointwise
    """Anything that goes row by row."""
    mixing: Gemm

    @property
    def output(self) -> Buffer:
        return self.mixing.output

    @property
    def rows(self) -> Size:
        return extent(self.softmax.outer)

    @property
    def length(self) -> Size:
        return extent(self.softmax.inner)

    @property
    def goes_by_rows(self) -> bool:
        """Do the three agree on the rows, and lay them out one after another?"""
        first, last = self.scoring.sums, self.mixing.sums
        depth, outer = last.segments + last.run, atoms(self.softmax.outer)
        return (
            all(isinstance(each.weights, InPlace) and not each.dot for each in (first, last))
            and all(_BLOCK_ROWS % each.schedule.mr == 0 for each in (self.scoring, self.mixing))
            and (extent(first.batch), extent(first.rows)) == (extent(last.batch), extent(last.rows))
            and extent(first.batch + first.rows) == self.rows
            and extent(first.columns) == extent(depth) == self.length != ONE
            and _is_over(self.scoring.target, first.batch + first.rows + first.columns)
            and _is_over(last.inputs, last.batch + last.rows + depth)
            and all(self._stays_in_row(load, outer) for load in self._loads_of_scores)
        )

    @property
    def _loads_of_scores(self) -> list[Load]:
        return [load for load in loads_in(self.softmax.term) if load.buffer is self.scores]

    def _stays_in_row(self, load: Load, outer: Axes) -> bool:
        axes = load.offset.as_axes() or ()
        return axes[: len(outer)] == outer and extent(axes[len(outer) :]) == self.length

    def executable(self, name: str) -> Executable:
        """Its scratch buffers need `length` elements for each row, up to HELD_ROWS."""
        code, shift = Builder(Signature()), Symbol()
        held = self._moved(Index(offsets=(Size(1, (shift,)),)))
        code.effect(stack_buffers("f32", self.softmax.isa.lanes))
        rows = code.size(extent(self.mixing.sums.rows))
        per_batch = code.ceil_div(rows, _BLOCK_ROWS)
        with code.loop(GROUP, self._blocks(code), _GROUPS) as loop:
            batch = code.div(loop.position, per_batch)
            first_row = code.mul(code.rem(loop.position, per_batch), _BLOCK_ROWS)
            count = code.min(code.sub(rows, first_row), _BLOCK_ROWS)
            line = code.add(code.mul(batch, rows), first_row)
            code.signature.computed[shift] = _outside(code, self._shift(code, line))
            place = [_outside(code, number) for number in (batch, first_row, count)]
            _write_panels(code, held.scoring, *place)
            with code.loop(line, code.add(line, count)) as lines:
                row = Vectors(code.signature, self.softmax.isa)
                held.softmax.write_row(row, _outside(code, lines.position))
                code.effect(str(row))
            _write_panels(code, held.mixing, *place)
        return make_executable(
            name,
            code.signature,
            str(code),
            self.output,
            lambda counting: counting.min(self._blocks(counting), _GROUPS),
            scratch=(held.scores, held.softmax.output),
        )

    def _blocks(self, code: Builder) -> Number:
        sums = self.mixing.sums
        per_batch = code.ceil_div(code.size(extent(sums.rows)), _BLOCK_ROWS)
        return code.mul(per_batch, code.size(extent(sums.batch)))

    def _shift(self, code: Builder, line: Number) -> Number:
        """Moves a block to its workgroup's part of a buffer, unless the buffer has all rows."""
        is_short = code.min(code.max(code.add(code.size(self.rows), -HELD_ROWS), 0), 1)
        rows = code.mul(code.sub(code.mul(GROUP, _BLOCK_ROWS), line), is_short)
        return code.mul(rows, code.size(self.length))

    def _moved(self, shift: Index) -> "Attention":
        size = self.length * HELD_ROWS
        scores, weights = Buffer(self.scores.type, size), Buffer(self.softmax.output.type, size)
        loads: dict[Term, Term] = {
            load: Load(scores, load.offset + shift) for load in self._loads_of_scores
        }
        term = substitute(self.softmax.term, loads)
        sums = self.mixing.sums
        return Attention(
            replace(self.scoring, target=Load(scores, self.scoring.target.offset + shift)),
            scores,
            replace(self.softmax, term=term, output=weights, start=shift),
            replace(
                self.mixing, sums=replace(sums, inputs=Load(weights, sums.inputs.offset + shift))
            ),
        )


def _is_over(load: Load, axes: Axes) -> bool:
    return load.offset.as_axes() == atoms(axes)


def _outside(code: Builder, number: Number) -> Value:
    """Returns a number as it is seen by another run of ops, which is put inside this one."""
    return Value(code.index(number).name)


def _write_panels(code: Builder, kernel: Gemm, batch: Value, first: Value, rows: Value) -> None:
    width = kernel.schedule.nr
    with code.loop(0, code.size(extent(kernel.sums.columns)), width) as loop:
        block = Block(_BLOCK_ROWS, batch, first, rows, _outside(code, loop.position))
        code.effect(kernel.body(code.signature, block))
