"""The instructions that a microkernel multiplies and adds with."""

from collections.abc import Callable
from dataclasses import dataclass, field

from hoistcheck.codegen.builder import Value
from hoistcheck.codegen.vectors import Vectors, vector


@dataclass(frozen=True)
class Instruction:
    """Adds to each 32-bit lane of a sum the products of the elements in two words."""

    name: str
    activations: str
    """`f32`, `i16`, `i8` or `u8`. The weights are as wide, and signed."""
    write: Callable[[Vectors, Value, Value, Value], Value]
    """Is given words of activations, words of weights and the sums so far."""
    fold: int = field(default=1, kw_only=True)
    """With few columns, so many neighbouring lanes share one. Each takes its own steps of it."""

    @property
    def group(self) -> int:
        """How many inputs a step takes."""
        return 32 // int(self.activations[1:]) * self.fold

    @property
    def word(self) -> str:
        """The type of the words, and of the sums."""
        return "f32" if self.activations == "f32" else "i32"


@dataclass(frozen=True)
class BlockDot(Instruction):
    """Multiplies quads of rounded activations, from -127 to 127, by quads of weights."""

    weights: tuple[int, int]
    """The least and the greatest weight with which it is exact."""
    widen: Callable[[Vectors, Value], Value] | None = None
    """If it keeps its sums in halves of 16 bits, adds these up at the end of a block."""

    def is_exact(self, span: int, block: int) -> bool:
        """Is it so on a block of weights that lie up to `span` apart?"""
        fits_halves = span * 127 * block // 2 < 1 << 15
        return span <= self.weights[1] - self.weights[0] and (fits_halves or not self.widen)


FMA = Instruction("fma", "f32", Vectors.fma)
UNSIGNED, SIGNED = (0, 255), (-128, 127)


def intrinsic(name: str, activations: str, llvm_name: str, *, adds: bool = True) -> Instruction:
    """Returns an integer instruction that LLVM has. If it `adds`, it takes the sums first."""
    bits = int(activations[1:])

    def write(code: Vectors, inputs: Value, weights: Value, total: Value) -> Value:
        x, w = (
            code.bitcast(each, code.lanes * 32 // bits, f"i{bits}") for each in (inputs, weights)
        )
        if adds:
            return code.intrinsic(llvm_name, total.type, total, x, w)
        return code.apply("arith.addi", total, code.intrinsic(llvm_name, total.type, x, w))

    return Instruction(name, activations, write)


def spelled_out(name: str, activations: str) -> Instruction:
    """Returns an integer instruction that is made of shifts, products and sums."""
    bits, extend = int(activations[1:]), "arith.shrui" if activations[0] == "u" else "arith.shrsi"

    def write(code: Vectors, inputs: Value, weights: Value, total: Value) -> Value:
        for above in range(0, 32, bits):
            x, w = (
                code.with_number(shift, code.with_number("arith.shli", word, above), 32 - bits)
                for shift, word in ((extend, inputs), ("arith.shrsi", weights))
            )
            total = code.apply("arith.addi", total, code.apply("arith.muli", x, w))
        return total

    return Instruction(name, activations, write)


def block_dot(quads: Instruction) -> BlockDot:
    """Rounded activations are signed, so an operand that is unsigned takes the weights."""
    if quads.activations == "i8":
        return BlockDot(quads.name, "i8", quads.write, SIGNED)

    def swapped(code: Vectors, inputs: Value, weights: Value, total: Value) -> Value:
        return quads.write(code, weights, inputs, total)

    return BlockDot(quads.name, "i8", swapped, UNSIGNED)


def saturating_dots(llvm_name: str, pairs: Instruction, sign: str | None) -> tuple[BlockDot, ...]:
    """Returns the ways to use x86's `vpmaddubsw` in which it cannot saturate, the fastest first.

    It adds two products of an unsigned and a signed byte, in 16 bits. `pairs` adds two of those.
    Weights of all 8 bits give their signs to the activations, by the intrinsic `sign` if any.
    """

    def halves(code: Vectors, signed: Value, unsigned: Value) -> Value:
        both = (code.bitcast(each, 4 * code.lanes, "i8") for each in (unsigned, signed))
        return code.intrinsic(llvm_name, vector(2 * code.lanes, "i16"), *both)

    def widened(code: Vectors, sums: Value, total: Value | None = None) -> Value:
        ones = code.splat(1, vector(2 * code.lanes, "i16"))
        return pairs.write(code, sums, ones, total or code.zeros(code.lanes, "i32"))

    def in_halves(code: Vectors, inputs: Value, weights: Value, total: Value) -> Value:
        before = code.bitcast(total, 2 * code.lanes, "i16")
        after = code.apply("arith.addi", before, halves(code, inputs, weights))
        return code.bitcast(after, code.lanes, "i32")

    def in_words(code: Vectors, inputs: Value, weights: Value, total: Value) -> Value:
        return widened(code, halves(code, inputs, weights), total)

    def with_signs(code: Vectors, inputs: Value, weights: Value, total: Value) -> Value:
        x, w = (code.bitcast(each, 4 * code.lanes, "i8") for each in (inputs, weights))
        if sign:
            x = code.intrinsic(sign, x.type, x, w)
        else:
            zeros = code.zeros(4 * code.lanes, "i8")
            x = code.select(code.compare("slt", w, zeros), code.apply("arith.subi", zeros, x), x)
        return in_words(code, x, code.apply("math.absi", w), total)

    return (
        BlockDot("vpmaddubsw", "i8", in_halves, (0, 127), widened),
        BlockDot("vpmaddubsw", "i8", in_words, (0, 127)),
        BlockDot("vpmaddubsw", "i8", with_signs, SIGNED),
    )
