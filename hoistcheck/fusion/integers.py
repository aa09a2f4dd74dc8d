"""Integer operands as the bytes that a dot instruction reads, and what that leaves out of a sum."""

from dataclasses import dataclass

from hoistcheck.codegen.instructions import Instruction
from hoistcheck.expr.terms import Apply, Constant, Term, Variable, arith, free_axes, resize
from hoistcheck.layouts.codings import QUAD
from hoistcheck.layouts.packing import IntegerPacking


@dataclass(frozen=True)
class Bytes:
    """An integer input as a byte that a dot instruction reads, plus the same number everywhere."""

    byte: Term
    shift: Term | None

    @classmethod
    def of(cls, term: Term, instruction: Instruction) -> "Bytes | None":
        term, zero = _unextended(term), None
        if isinstance(term, Apply) and term.name == "arith.subi" and term.type in ("i32", "i64"):
            zero = resize(term.operands[1], "i32")
            term = _unextended(term.operands[0])
        extends = isinstance(term, Apply) and term.name in ("arith.extsi", "arith.extui")
        if not isinstance(term, Apply) or not extends or term.operands[0].type != "i8":
            return None
        if zero and free_axes(zero):
            return None
        byte, shift, is_unsigned = term.operands[0], 0, instruction.activations == "u8"
        if (term.name == "arith.extui") != is_unsigned:
            byte = Apply("arith.xori", (byte, Constant.of(-128, "i8")), "i8")
            shift = -128 if is_unsigned else 128
        if zero:
            return cls(byte, Apply("arith.subi", (Constant.of(shift, "i32"), zero), "i32"))
        return cls(byte, Constant.of(shift, "i32") if shift else None)


def _unextended(term: Term) -> Term:
    while isinstance(term, Apply) and term.name == "arith.extsi" and term.operands[0].type != "i8":
        term = term.operands[0]
    return term


@dataclass(frozen=True)
class Correction:
    """Turns the sum of `x * w` over some bytes into that of `(x + shift) * (w + centre)`."""

    addends: tuple[Term, ...] = ()
    weight_total: Variable | None = None
    input_total: Variable | None = None
    """The sums of each operand's bytes, if the kernel has to supply them."""

    @classmethod
    def of(cls, inputs: Bytes, weights: IntegerPacking) -> "Correction":
        addends, weight_total, input_total = [], None, None
        if inputs.shift:
            weight_total = Variable("i32")
            addends.append(arith("muli", inputs.shift, weight_total))
        if weights.panels.least and not weights.is_centred:
            input_total = Variable("i32")
            total: Term = input_total
            if inputs.shift:
                depth = Constant.of(weights.panels.codes.values * QUAD, "i32")
                total = arith("addi", total, arith("muli", inputs.shift, depth))
            least = arith("shrsi", weights.panels.least, Constant.of(16, "i32"))
            addends.append(arith("muli", arith("addi", least, Constant.of(128, "i32")), total))
        return cls(tuple(addends), weight_total, input_total)

    def applied(self, total: Term) -> Term:
        """A step may wrap, as the result is right in 32 bits all the same."""
        for addend in self.addends:
            total = arith("addi", total, addend)
        return total
