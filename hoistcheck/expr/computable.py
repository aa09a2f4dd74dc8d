"""Which terms a kernel can compute."""

from hoistcheck.expr.terms import Apply, Argument, Load, LookUp, Position, Term, subterms

IN_MEMORY = frozenset({"i8", "i16", "i32", "i64", "f16", "bf16", "f32", "f64"})
"""The types that a kernel loads and stores."""

_IN_REGISTERS = IN_MEMORY | {"i1", "i2", "i4"}
_LARGEST_TABLE = 256
# Integer division is missing because it could trap in a lane past the end of a row.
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


def why_no_kernel(term: Term) -> str | None:
    """Says what in a term a kernel cannot compute, if anything."""
    for part in subterms(term):
        types = IN_MEMORY if isinstance(part, Load | Argument | LookUp) else _IN_REGISTERS
        if part.type not in types:
            return f"a kernel cannot read {part.type}"
        if isinstance(part, Apply) and part.name not in VECTOR_OPS:
            return f"a kernel cannot compute {part.name}"
        if isinstance(part, Position):
            return "its values depend on their positions"
        if isinstance(part, LookUp) and part.table.size.factor > _LARGEST_TABLE:
            return f"it looks values up in a table of over {_LARGEST_TABLE}"
    return None
