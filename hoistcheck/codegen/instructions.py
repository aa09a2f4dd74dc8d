"""The instructions that a microkernel multiplies and adds with."""

from collections.abc import Callable
from dataclasses import dataclass

from hoistcheck.codegen.builder import Value
from hoistcheck.codegen.vectors import Vectors


@dataclass(frozen=True)
class Instruction:
    """Adds to each 32-bit lane of a sum the products of the elements in two words."""

    name: str
    activations: str
    """`f32`, `i16`, `i8` or `u8`. The weights are as wide, and signed."""
    write: Callable[[Vectors, Value, Value, Value], Value]
    """Is given words of activations, words of weights and the sums so far."""

    @property
    def group(self) -> int:
        """How many elements a word holds."""
        return 32 // int(self.activations[1:])

    @property
    def word(self) -> str:
        """The type of the words, and of the sums."""
        return "f32" if self.activations == "f32" else "i32"


FMA = Instruction("fma", "f32", Vectors.fma)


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
