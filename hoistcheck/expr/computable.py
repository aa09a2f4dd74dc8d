"""Which terms a kernel can compute."""

from hoistcheck.expr.terms import (
    Apply,
    Argument,
    Constant,
    Gather,
    Load,
    LookUp,
    Position,
    Term,
    Variable,
    buffers_in,
    subterms,
)

IN_MEMORY = frozenset({"i8", "i16", "i32", "i64", "f16", "bf16", "f32", "f64"})
"""The types that a kernel loads and stores."""

_IN_REGISTERS = IN_MEMORY | {"i1", "i2", "i4"}
LARGEST_TABLE = 256
# IREE passes a dispatch at most 64 words, and each buffer's place may take two.
_MOST_OPERANDS = 22
_DIVISIONS = frozenset(f"arith.{verb}" for verb in ("divsi", "divui", "remsi", "remui"))
VECTOR_OPS = frozenset(
    [
        f"arith.{verb}"
        for verb in (
            *("addf", "subf", "mulf", "divf", "negf", "cmpf", "maximumf", "minimumf", "maxnumf"),
            *("minnumf", "addi", "subi", "muli", "andi", "ori", "xori", "shli", "shrui", "shrsi"),
            *("cmpi", "maxsi", "minsi", "maxui", "minui", "select", "extf", "truncf", "extsi"),
            *("extui", "trunci", "sitofp", "uitofp", "fptosi", "fptoui", "bitcast"),
        )
    ]
    + [
        f"math.{verb}"
        for verb in (
            *("absf", "absi", "ceil", "floor", "roundeven", "sqrt", "rsqrt", "exp", "log", "erf"),
            *("tanh", "fma"),
        )
    ]
)


def why_no_kernel(term: Term, *, has_positions: bool = False) -> str | None:
    """Says what in a term a kernel cannot compute, if anything.

    A term that is needed once for each element `has_positions`, and a weight has not.
    """
    parts = list(subterms(term))
    for part in parts:
        types = IN_MEMORY if isinstance(part, Load | Argument | LookUp) else _IN_REGISTERS
        if part.type not in types:
            return f"a kernel cannot read {part.type}"
        if isinstance(part, Apply) and not _has_op(part, divides=has_positions):
            return f"a kernel cannot compute {part.name}"
        if isinstance(part, Position) and not has_positions:
            return "its values depend on their positions"
        if isinstance(part, Gather) and any(isinstance(each, Variable) for each in subterms(part)):
            return "it gathers at positions that its own sums give"
        if isinstance(part, LookUp) and part.table.size.factor > LARGEST_TABLE:
            return f"it looks values up in a table of over {LARGEST_TABLE}"
    operands = {*buffers_in(term), *(part for part in parts if isinstance(part, Argument))}
    return "it has too many operands for one kernel" if len(operands) > _MOST_OPERANDS else None


def _has_op(term: Apply, *, divides: bool) -> bool:
    """A division by anything but a constant could trap in a lane past the end of a row."""
    if divides and term.name in _DIVISIONS:
        divisor = term.operands[-1]
        return isinstance(divisor, Constant) and divisor.number > 0
    return term.name in VECTOR_OPS
