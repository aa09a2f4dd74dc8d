"""Emits the scalar ops of a formula."""

from collections.abc import Callable, Mapping

from hoistcheck.analysis.chains.formula import (
    Apply,
    Axis,
    Index,
    Literal,
    Term,
    Whole,
    atoms,
    subterms,
)
from hoistcheck.ir import bf16, builder
from hoistcheck.ir.mlir import Value
from hoistcheck.methods.sources import Sources


def captures(term: Term, sources: Sources) -> dict[Term, Value]:
    """Returns the scalars and tables that a term reads. Call it outside the op that will."""
    return {part: sources.inline(part.node) for part in subterms(term) if isinstance(part, Whole)}


def evaluate(
    term: Term, known: Mapping[Term, Value], position: Callable[[Axis], Value] | None = None
) -> Value:
    """Returns a term's value, given its leaves and captures, and the position along each axis."""
    values = dict(known)

    def value_of(part: Term) -> Value:
        if part in values:
            return values[part]
        if isinstance(part, Apply):
            operands = map(value_of, part.operands)
            value = builder.create(part.name, part.type, *operands, **part.attributes)
            if bf16.rounds(part.name, part.type):
                value = bf16.rounded(value)
        elif isinstance(part, Literal):
            value = builder.constant(part.attribute)
        else:
            assert isinstance(part, Index) and position
            value = builder.index(0)
            for axis in atoms(part.axes):
                value = builder.arithmetic("mul", value, builder.index(axis.size))
                value = builder.arithmetic("add", value, position(axis))
        return values.setdefault(part, value)

    return value_of(term)
