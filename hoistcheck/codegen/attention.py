"""Attention as one kernel with an online softmax, so that its scores never exist as a whole.

A workgroup takes a block of queries through the keys, KC at a time. It multiplies the queries by
those keys, turns the scores into weights, and multiplies these by the values. Both products are the
GEMM's own loops. For each query it keeps the largest score so far, the sum of the exponentials, and
the weighted mean of the values. A mean cannot overflow, as a sum that is divided last could.
"""

import math
from dataclasses import dataclass, replace
from functools import partial, reduce

from hoistcheck.codegen.builder import Number, Value
from hoistcheck.codegen.cursor import Cursor, Lanes
from hoistcheck.codegen.driver import Driver, Inputs, Product, Sums
from hoistcheck.codegen.executable import GROUP, Executable, make_executable
from hoistcheck.codegen.instruction_sets import InstructionSet
from hoistcheck.codegen.schedules import Schedule
from hoistcheck.codegen.staging import InPlace, Stage
from hoistcheck.codegen.streaming import in_place_sums
from hoistcheck.codegen.vectors import Vectors, vector
from hoistcheck.expr.indices import extent
from hoistcheck.expr.terms import Buffer, Load, Term, Variable, loads_in

_LOWEST = -3.4028234663852886e38
_HEADROOM = 128
"""A block's weights are divided by more than their number, so that its sum cannot overflow."""
_KEYS_AHEAD = 32
"""A single token waits for memory, so each of its loads asks for the same of a later key."""

DOT = Variable("f32")
"""A query times a key."""
MEAN = Variable("f32")
"""A channel of the values, weighted by the softmax of a query's scores."""
TOTAL = Variable("f32")
"""That softmax's divisor. It is 0, and so is the mean, for a query that sees no key."""


@dataclass(frozen=True)
class Attention:
    """Stores `result`, a term of MEAN and TOTAL, at `target`."""

    isa: InstructionSet
    schedule: Schedule
    product: Product
    """The queries times the keys, which are its columns."""
    score: Term
    """What becomes of DOT before the softmax: a scale, a cap, a mask."""
    values: InPlace
    """Its depth is the keys. Its columns, the channels, have a static size."""
    result: Term
    target: Load
    first_key: Term | None = None
    end_key: Term | None = None
    """The range of keys that a query sees, if not all. Neither end may fall from row to row."""
    sink: Term | None = None
    """The score of one more key, which has no value."""

    @property
    def output(self) -> Buffer:
        return self.target.buffer

    def executable(self, name: str) -> Executable:
        """The means are kept in the output, or in scratch if that is not f32."""
        code = Vectors(self.isa)
        means = self.output if self.output.type == "f32" else replace(self.output, type="f32")
        _Workgroup(self, code, code.signature[means]).write()
        results = list(dict.fromkeys((self.output, means)))
        return make_executable(name, code, results, lambda c: self.product.blocks(c, self.schedule))


def attention_schedule(isa: InstructionSet, product: Product, values: InPlace) -> Schedule:
    """The fewest rows that a call can have, as when it decodes one token, stream the operands."""
    keys, rows, lanes = product.weights, extent(product.rows), isa.lanes
    tile = isa.best_tile(extent(values.columns).static)
    schedule = Schedule.of_attention(tile, lanes, rows.static, extent(product.columns).static)
    streams = isinstance(keys, InPlace) and keys.can_stream(lanes) and values.reads_across(lanes)
    if streams and rows.factor <= tile.rows:
        return replace(schedule, streamed_rows=rows.factor)
    return schedule


class _Workgroup:
    def __init__(self, attention: Attention, code: Vectors, means: Value) -> None:
        self._attention, self._code, self._means = attention, code, means
        schedule, product = attention.schedule, attention.product
        # The means are updated in place, so no tile may repeat a row.
        tail = math.gcd(schedule.mr, extent(product.rows).factor)
        self._driver = Driver(code, product, schedule, GROUP, tail)
        self._stage = Stage(code, "f32", schedule)
        self._scores = Sums.new(code, "f32", schedule.mc + 1, schedule.kc)
        height = schedule.mc + -schedule.mc % code.lanes
        self._largest, self._total, self._kept, self._gained = (
            code.stack("f32", height) for _ in range(4)
        )
        """For each row. The last two are the factors of its old mean and of a block's sum."""
        self._channels = extent(attention.values.columns).factor
        self._keys = code.size(extent(product.columns))
        self._width = min(self._keys, schedule.kc) if isinstance(self._keys, int) else schedule.kc
        """The most scores that a row has at a time."""
        self._floats = vector(code.lanes, "f32")
        self._start_of = self._driver.row_offsets(attention.target.offset)

    def write(self) -> None:
        code, driver, step = self._code, self._driver, self._attention.schedule.kc
        with code.loop(0, driver.rows) as rows:
            self._begin(rows.position)
        queries = driver.inputs()
        first, end = self._range(0)[0], self._range(code.add(driver.rows, -1))[1]
        with code.loop(code.sub(first, code.rem(first, code.lanes)), end, step) as keys:
            count = code.min(code.sub(end, keys.position), step)
            block = queries, keys.position, count
            driver.either(partial(self._score_streamed, *block), partial(self._score, *block))
            self._softmax(keys.position)
            self._mix(keys.position, count)
        with code.loop(0, driver.rows) as rows:
            self._epilogue(rows.position)

    def _range(self, row: Number) -> tuple[Number, Number]:
        """Whatever the terms give, it lies within the keys."""
        code, cursor = self._code, Cursor(self._code, self._driver.at(row))
        first, end = self._attention.first_key, self._attention.end_key
        return (
            code.max(cursor.number(first), 0) if first else 0,
            code.min(cursor.number(end), self._keys) if end else self._keys,
        )

    def _state(self, state: Value, row: Number) -> Value:
        return self._code.broadcast(self._code.load_scalar(state, row, "f32"), self._code.lanes)

    def _set_state(self, row: Number, *pairs: tuple[Value, Value]) -> None:
        for state, value in pairs:
            self._code.store_scalar(self._code.first(value), state, row)

    def _begin(self, row: Number) -> None:
        code, start = self._code, self._start_of(row)
        largest, total = code.floats(_LOWEST), code.floats(0)
        if self._attention.sink:
            lanes = Lanes((), 0, code.lanes)
            sink = Cursor(code, self._driver.at(row), lanes).value(self._attention.sink)
            largest = _larger(code, sink, largest)
            total = _exp(code, code.apply("arith.subf", sink, largest))
        self._set_state(row, (self._largest, largest), (self._total, total))
        with code.loop(0, self._channels, code.lanes) as loop:
            lanes = Lanes.within(code, self._attention.values.columns, loop.position, code.lanes)
            code.store(code.floats(0), self._means, code.add(start, loop.position), lanes.valid)

    def _score(self, queries: Inputs, first: Number, count: Number) -> None:
        code, driver, width = self._code, self._driver, self._attention.schedule.nr
        with code.loop(0, count, width) as loop:
            columns = code.min(code.sub(count, loop.position), width)
            panel = driver.panel(driver.product.weights, code.add(first, loop.position), columns)
            scores = replace(self._scores, first_column=loop.position)
            driver.multiply(self._stage, queries, panel, scores, min(self._width, width))

    def _score_streamed(self, queries: Inputs, first: Number, count: Number) -> None:
        code, driver, keys = self._code, self._driver, self._attention.product.weights
        assert isinstance(keys, InPlace)
        numbers, ahead = range(driver.schedule.streamed_rows), (0, _KEYS_AHEAD)
        rows = [driver.row(queries.memory, queries.start(number)) for number in numbers]
        with code.loop(0, count, code.lanes) as loop:
            panel = driver.in_place(keys, code.add(first, loop.position), code.lanes)
            dots = in_place_sums(panel, rows, (0, queries.run), [code.floats(0)] * len(rows), ahead)
            for number, dot in enumerate(dots):
                self._scores.store(number, loop.position, dot)

    def _softmax(self, first: Number) -> None:
        """Turns a block's scores into weights. In short loops, the CPU overlaps several rows."""
        code, columns = self._code, range(0, self._width, self._code.lanes)
        add, larger = partial(code.apply, "arith.addf"), partial(_larger, code)
        # Until `_update`, these two hold a row's new largest score and the sum of its weights.
        largest, added = self._kept, self._gained
        with code.loop(0, self._driver.rows) as rows:
            row = rows.position
            scores = [self._masked_score(row, first, column) for column in columns]
            for column, score in zip(columns, scores, strict=True):
                self._scores.store(row, column, score)
            joined = reduce(larger, [*scores, self._state(self._largest, row)])
            self._set_state(row, (largest, code.across(joined, larger)))
        with code.loop(0, self._driver.rows) as rows:
            row, top, weights = rows.position, self._state(largest, rows.position), []
            for column in columns:
                below = code.apply("arith.subf", self._scores.load(row, column), top)
                weights.append(_exp(code, below, 1 / _HEADROOM))
                self._scores.store(row, column, weights[-1])
            self._set_state(row, (added, code.across(reduce(add, weights), add)))
        with code.loop(0, self._driver.rows, code.lanes) as rows:
            self._update(rows.position)

    def _update(self, first_row: Number) -> None:
        """Takes a block into the state of a vector of rows."""
        code, states = self._code, (self._largest, self._total, self._kept, self._gained)
        before, total, largest, added = (code.load(s, first_row, self._floats) for s in states)
        times = partial(code.apply, "arith.mulf")
        old = times(_exp(code, code.apply("arith.subf", before, largest)), total)
        total = code.fma(added, code.floats(_HEADROOM), old)
        # A total is 0 or at least 1, as the largest score's exponential is 1.
        share = code.apply("arith.divf", code.floats(1), _larger(code, code.floats(0.5), total))
        values = largest, total, times(old, share), times(share, code.floats(_HEADROOM))
        for state, value in zip(states, values, strict=True):
            code.store(value, state, first_row)

    def _masked_score(self, row: Number, first: Number, column: int) -> Value:
        code, attention, key = self._code, self._attention, self._code.add(first, column)
        # A vector past the last key reads the last one's part of any mask.
        last = code.add(self._keys, -1)
        read = code.min(key, code.sub(last, code.rem(last, code.lanes)))
        lanes = Lanes.within(code, attention.product.columns, read, code.lanes)
        known: dict[Term, Value] = {DOT: self._scores.load(row, column)}
        cursor = Cursor(code, self._driver.at(row), lanes, known)
        score = cursor.value(attention.score)
        # A mask is read in so many short runs that the CPU does not see them coming.
        for load in loads_in(attention.score):
            if load.offset.is_dense_over(lanes.axes):
                ahead = code.add(cursor.offset(load.offset), attention.schedule.kc)
                code.prefetch(code.signature[load.buffer], ahead)
        (start, end), hidden = self._range(row), code.floats(-math.inf)
        if not isinstance(end, int) or end % attention.schedule.kc:
            score = code.select(code.mask(code.sub(end, key), code.lanes), score, hidden)
        if start != 0:
            score = code.select(code.mask(code.sub(start, key), code.lanes), hidden, score)
        return score

    def _mix(self, first: Number, count: Number) -> None:
        code, width = self._code, self._attention.schedule.nr
        self._stage.first, self._stage.end = first, code.add(first, count)
        whole = self._channels - self._channels % width
        if whole:
            with code.loop(0, whole, width) as loop:
                self._mix_panel(loop.position, width)
        if whole < self._channels:
            self._mix_panel(whole, self._channels - whole)

    def _mix_panel(self, first: Number, width: int) -> None:
        code, driver, stage = self._code, self._driver, self._stage

        def place(row: Number, column: int) -> tuple[Number, int | None]:
            valid = width - column if width - column < code.lanes else None
            return code.add(self._start_of(row), first, column), valid

        def after(row: Number, column: int, total: Value) -> None:
            offset, valid = place(row, column)
            mean = code.load(self._means, offset, self._floats, valid)
            kept = code.apply("arith.mulf", mean, self._state(self._kept, row))
            mean = code.fma(total, self._state(self._gained, row), kept)
            code.store(mean, self._means, offset, valid)

        def streamed() -> None:
            numbers = range(driver.schedule.streamed_rows)
            places = [(row, column) for row in numbers for column in range(0, width, code.lanes)]
            rows = [driver.row(weights.memory, weights.start(row)) for row in numbers]
            zeros, bounds = [code.floats(0)] * len(places), (stage.first, stage.end)
            mixed = in_place_sums(panel, rows, bounds, zeros, (_KEYS_AHEAD, 0))
            for each, total in zip(places, mixed, strict=True):
                after(*each, total)

        def staged() -> None:
            panel.fill(stage)
            driver.tiles(stage, weights, panel, lambda *_: code.floats(0), after, width)

        panel = driver.in_place(self._attention.values, first, width)
        scores = self._scores
        weights = Inputs(scores.memory, lambda row: code.sub(scores.offset(row), stage.first))
        driver.either(streamed, staged)

    def _epilogue(self, row: Number) -> None:
        code, attention = self._code, self._attention
        start, total = self._start_of(row), self._state(self._total, row)
        with code.loop(0, self._channels, code.lanes) as loop:
            lanes = Lanes.within(code, attention.values.columns, loop.position, code.lanes)
            mean = code.load(self._means, code.add(start, loop.position), self._floats, lanes.valid)
            cursor = Cursor(code, self._driver.at(row), lanes, {MEAN: mean, TOTAL: total})
            cursor.store(cursor.value(attention.result), attention.target)


def _larger(code: Vectors, left: Value, right: Value) -> Value:
    """Returns `right` if either is NaN, as one instruction does."""
    return code.select(code.compare("ogt", left, right), left, right)


def _exp(code: Vectors, x: Value, factor: float = 1) -> Value:
    """Returns `factor` times e^x for x of at most 0, in half the ops of math.exp.

    With x = n ln 2 + r, it is 2^n times a Taylor series in r. Adding 1.5 * 2^23 rounds n, and
    leaves it in the last bits, with the bias that a float's exponent has. Below -88 it is 0.
    """
    x, magic = _larger(code, code.floats(-88), x), code.floats(1.5 * 2**23 + 127)
    biased = code.fma(x, code.floats(1 / math.log(2)), magic)
    r = code.fma(code.apply("arith.subf", biased, magic), code.floats(-math.log(2)), x)
    series = code.floats(factor / math.factorial(6))
    for power in reversed(range(6)):
        series = code.fma(series, r, code.floats(factor / math.factorial(power)))
    exponent = code.with_number("arith.shli", code.bitcast(biased, code.lanes, "i32"), 23)
    return code.apply("arith.mulf", series, code.bitcast(exponent, code.lanes, "f32"))
