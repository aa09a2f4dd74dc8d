"""Vector ops as text."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hoistcheck.codegen.builder import Builder, Number, Signature, Value
from hoistcheck.expr.terms import Constant, is_integer

_EXTREMES = ("arith.maximumf", "arith.minimumf", "arith.maxnumf", "arith.minnumf")


def vector(lanes: int, element: str) -> str:
    return f"vector<{lanes}x{element}>"


def shape_of(value: Value) -> tuple[int, str]:
    """Returns a vector's lanes and element type."""
    lanes, _, element = value.type.removeprefix("vector<").removesuffix(">").partition("x")
    return int(lanes), element


@dataclass(frozen=True, kw_only=True)
class Registers:
    """The vectors of an instruction set."""

    lanes: int
    """The 32-bit elements in one."""
    registers: tuple[str, ...] = ()
    """LLVM's names for them."""
    permute: str | None = None
    """The intrinsic that looks lanes up in one vector of floats."""
    permute_bytes: str | None = None
    """The one that looks bytes up among 16, of which each 128 bits have a copy."""
    has_masks: bool = False
    """Whether a masked load or store is as quick as a whole one."""


class Vectors(Builder):
    """The ops of one kernel."""

    def __init__(self, isa: Registers) -> None:
        super().__init__(Signature())
        self.isa, self.lanes = isa, isa.lanes
        self._rooms: dict[str, Value] = {}

    def splat(self, text: object, type_: str) -> Value:
        """Returns a constant vector. `text` is one element, or a list of all."""
        return self.pure(type_, f"arith.constant dense<{text}> : {type_}")

    def floats(self, number: float, lanes: int | None = None) -> Value:
        """Returns one f32 in some lanes, or in a whole vector."""
        return self.splat(Constant.of_float(number).text, vector(lanes or self.lanes, "f32"))

    def each_byte(self, byte: int) -> Value:
        """Returns a whole vector of words, with the same in each of their bytes."""
        return self.splat(byte * 0x01010101, vector(self.lanes, "i32"))

    def zeros(self, lanes: int, element: str) -> Value:
        return self.splat("0" if element.startswith("i") else "0.0", vector(lanes, element))

    def broadcast(self, scalar: Value, lanes: int) -> Value:
        type_ = vector(lanes, scalar.type)
        return self.pure(type_, f"vector.broadcast {scalar} : {scalar.type} to {type_}", scalar)

    def of_scalars(self, scalars: Sequence[Value]) -> Value:
        type_ = vector(len(scalars), scalars[0].type)
        text = f"vector.from_elements {', '.join(map(str, scalars))} : {type_}"
        return self.pure(type_, text, *scalars)

    def shifted_up(self, value: Value, by: Number) -> Value:
        """Moves each lane to a later one. The first lanes then hold anything."""
        lanes, element = shape_of(value)
        if by == 0:
            return value
        if value.type not in self._rooms:
            self._rooms[value.type] = self.stack(element, 2 * lanes)
        with self.branch(self.below(0, by)) as (shifted, unshifted), self.arm(shifted):
            self.store(value, self._rooms[value.type], by)
            shifted.yielded = [self.load(self._rooms[value.type], 0, value.type)]
            unshifted.yielded = [value]
        return shifted.results[0]

    def first(self, value: Value) -> Value:
        element = shape_of(value)[1]
        return self.pure(element, f"vector.extract {value}[0] : {element} from {value.type}", value)

    def apply(self, name: str, *operands: Value, to: str = "", attributes: str = "") -> Value:
        """Writes an elementwise op. `to` is the result's element type, if it is another."""
        if name in _EXTREMES and shape_of(operands[0])[1] == "f16":
            # IREE would take these vectors for scalars, or call a function that it cannot link.
            wide = (self.apply("arith.extf", each, to="f32") for each in operands)
            return self.apply("arith.truncf", self.apply(name, *wide), to="f16")
        type_ = vector(shape_of(operands[0])[0], to) if to else operands[0].type
        names = ", ".join(map(str, operands))
        types = ", ".join(operand.type for operand in operands)
        text = f'"{name}"({names}) {{{attributes}}} : ({types}) -> {type_}'
        return self.pure(type_, text, *operands)

    def select(self, test: Value, chosen: Value, other: Value) -> Value:
        return self.apply("arith.select", test, chosen, other, to=shape_of(chosen)[1])

    def compare(self, predicate: str, left: Value, right: Value) -> Value:
        """`predicate` is MLIR's name for it, such as `slt` for integers or `ogt` for floats."""
        lanes, element = shape_of(left)
        text = f"arith.cmp{'i' if is_integer(element) else 'f'} {predicate}, {left}, {right}"
        return self.pure(vector(lanes, "i1"), f"{text} : {left.type}", left, right)

    def with_number(self, name: str, value: Value, number: float) -> Value:
        return self.apply(name, value, self.splat(number, value.type))

    def merged(self, mask: Value, chosen: Value, other: Value) -> Value:
        """Returns the bits of `chosen` where the mask has ones, and those of `other` elsewhere."""
        differences = self.apply("arith.andi", self.apply("arith.xori", chosen, other), mask)
        return self.apply("arith.xori", differences, other)

    def bytes_looked_up(self, table: Sequence[int], words: Value) -> Value:
        """Replaces each byte of a whole vector by its entry in a table of up to 16."""
        assert self.isa.permute_bytes
        positions, entries = self.bitcast(words, 4 * self.lanes, "i8"), [*table, *[0] * 16][:16]
        copies = self.splat(entries * (self.lanes // 4), positions.type)
        found = self.intrinsic(self.isa.permute_bytes, positions.type, copies, positions)
        return self.bitcast(found, self.lanes, "i32")

    def rounded(self, value: Value) -> Value:
        """IREE computes bf16 in f32, and drops a rounding unless the value goes by its bits."""
        bits = self.apply("arith.extui", self.apply("arith.bitcast", value, to="i16"), to="i32")
        bits = self.with_number("arith.shrui", self.with_number("arith.shli", bits, 16), 16)
        return self.apply("arith.bitcast", self.apply("arith.trunci", bits, to="i16"), to="bf16")

    def fma(self, left: Value, right: Value, total: Value) -> Value:
        return self.apply("vector.fma", left, right, total)

    def bitcast(self, value: Value, lanes: int, element: str) -> Value:
        """IREE drops the sign of an `arith.extsi` that comes right after this. Use shifts there."""
        type_ = vector(lanes, element)
        if type_ == value.type:
            return value
        return self.pure(type_, f"vector.bitcast {value} : {value.type} to {type_}", value)

    def shuffle(self, left: Value, right: Value, lanes: Sequence[int]) -> Value:
        type_ = vector(len(lanes), shape_of(left)[1])
        text = f"vector.shuffle {left}, {right} {list(lanes)} : {left.type}, {right.type}"
        return self.pure(type_, text, left, right)

    def intrinsic(self, name: str, type_: str, *operands: Value) -> Value:
        names = ", ".join(map(str, operands))
        types = ", ".join(operand.type for operand in operands)
        text = f'llvm.call_intrinsic "{name}"({names}) : ({types}) -> {type_}'
        return self.pure(type_, text, *operands)

    def mask(self, valid: Number, lanes: int) -> Value:
        count, type_ = self.index(valid), vector(lanes, "i1")
        return self.pure(type_, f"vector.create_mask {count} : {type_}", count)

    def read(self, source: Value, offset: Number, type_: str, valid: Number | None = None) -> Value:
        """As `load`, from a buffer that the kernel does not write, so that it may leave a loop."""
        if isinstance(valid, Value) and not self.isa.has_masks:
            return self.load(source, offset, type_, valid)
        text, *operands = self._load(source, offset, type_, valid)
        return self.pure(type_, text, *operands, reads=True)

    def read_scalar(self, source: Value, offset: Number, type_: str) -> Value:
        at = self.index(offset)
        return self.pure(type_, f"memref.load {source}[{at}] : {source.type}", at, reads=True)

    def gather(self, source: Value, offset: Number, steps: Value, element: str) -> Value:
        lanes = shape_of(steps)[0]
        at, type_ = self.index(offset), vector(lanes, element)
        mask, zeros = self.splat("true", vector(lanes, "i1")), self.zeros(lanes, element)
        text = (
            f"vector.gather {source}[{at}][{steps}], {mask}, {zeros} : "
            f"{source.type}, {steps.type}, {mask.type}, {type_} into {type_}"
        )
        return self.pure(type_, text, at, steps, reads=True)

    def load(self, source: Value, offset: Number, type_: str, valid: Number | None = None) -> Value:
        """Loads the first `valid` lanes, or all. The others are zero. `valid` is not negative."""
        text = self._load(source, offset, type_, valid)[0]
        if not isinstance(valid, Value) or self.isa.has_masks:
            return self.here(type_, text)
        with self.branch(self.below(valid, shape_of(Value("", type_))[0])) as (partial, whole):
            with self.arm(partial):
                partial.yielded = [self.here(type_, text)]
            with self.arm(whole):
                whole.yielded = [self.load(source, offset, type_)]
        return partial.results[0]

    def _load(
        self, source: Value, offset: Number, type_: str, valid: Number | None
    ) -> tuple[str, *tuple[Value, ...]]:
        at, (lanes, element) = self.index(offset), shape_of(Value("", type_))
        if valid is None:
            return f"vector.load {source}[{at}] : {source.type}, {type_}", at
        mask, zeros = self.mask(valid, lanes), self.zeros(lanes, element)
        types = f"{source.type}, {mask.type}, {type_} into {type_}"
        return f"vector.maskedload {source}[{at}], {mask}, {zeros} : {types}", at, mask

    def load_scalar(self, source: Value, offset: Number, type_: str) -> Value:
        return self.here(type_, f"memref.load {source}[{self.index(offset)}] : {source.type}")

    def store_scalar(self, value: Value, target: Value, offset: Number) -> None:
        self.effect(f"memref.store {value}, {target}[{self.index(offset)}] : {target.type}")

    def store(
        self, value: Value, target: Value, offset: Number, valid: Number | None = None
    ) -> None:
        """Stores the first `valid` lanes, or all."""
        at, lanes = self.index(offset), shape_of(value)[0]
        plain = f"vector.store {value}, {target}[{at}] : {target.type}, {value.type}"
        if valid is None:
            self.effect(plain)
            return
        mask = self.mask(valid, lanes)
        masked = (
            f"vector.maskedstore {target}[{at}], {mask}, {value} : "
            f"{target.type}, {mask.type}, {value.type}"
        )
        if self.isa.has_masks or isinstance(valid, int):
            self.effect(masked)
            return
        with self.branch(self.below(valid, lanes)) as (partial, whole):
            partial.lines.append(masked)
            whole.lines.append(plain)

    def prefetch(self, source: Value, offset: Number) -> None:
        at = self.index(offset)
        self.effect(f"memref.prefetch {source}[{at}], read, locality<3>, data : {source.type}")

    def free_registers(self) -> None:
        """Lets no vector stay in a register past this point. It emits no instruction.

        LLVM otherwise keeps the constants of an outer loop in registers, and spills a tile's sums.
        """
        clobbers = ",".join(f"~{{{name}}}" for name in self.isa.registers)
        self.effect(f'llvm.inline_asm has_side_effects "", "{clobbers}" : () -> ()')

    def across(self, value: Value, combine: Callable[[Value, Value], Value]) -> Value:
        """Combines all the lanes of a vector, into a vector of one lane."""
        count = shape_of(value)[0]
        while count := count // 2:
            value = combine(*(self.shuffle(value, value, range(n, n + count)) for n in (0, count)))
        return value

    def interleaved(self, rows: Sequence[Value]) -> list[Value]:
        """Returns as many vectors: the first lane of each, then the second, and so on."""
        rows, half = list(rows), len(rows) // 2
        order = [lane + n * self.lanes for lane in range(self.lanes) for n in (0, 1)]
        for _ in range(half.bit_length()):
            pairs = zip(rows[:half], rows[half:], strict=True)
            parts = order[: self.lanes], order[self.lanes :]
            rows = [self.shuffle(*pair, part) for pair in pairs for part in parts]
        return rows

    def sums_of_neighbours(self, rows: Sequence[Value]) -> Value:
        """Undoes that, and adds up the vectors of floats that it gives."""
        while len(rows) > 1:
            halves = [range(n, 2 * self.lanes, 2) for n in (0, 1)]
            pairs = zip(rows[::2], rows[1::2], strict=True)
            rows = [self.apply("arith.addf", *(self.shuffle(*p, h) for h in halves)) for p in pairs]
        return rows[0]

    def transpose(self, rows: Sequence[Value]) -> list[Value]:
        """Transposes a square of vectors, by swapping ever larger blocks across its diagonal."""
        rows, lanes, block = list(rows), len(rows), 1
        while block < lanes:
            low = [lane - block + lanes if lane & block else lane for lane in range(lanes)]
            high = [lane + lanes if lane & block else lane + block for lane in range(lanes)]
            for row in (row for row in range(lanes) if not row & block):
                pair = rows[row], rows[row + block]
                rows[row], rows[row + block] = self.shuffle(*pair, low), self.shuffle(*pair, high)
            block *= 2
        return rows
