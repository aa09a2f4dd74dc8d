"""Emits the scalar ops of a formula."""

from collections.abc import Callable, Mapping

from hoistcheck.expr.indices import Axis
from hoistcheck.expr.terms import Apply, Argument, Constant, LookUp, Position, Term, subterms
from hoistcheck.ir import bf16, builder, mlir
from hoistcheck.ir.mlir import Value
from hoistcheck.lifting.formulas import Formula
from hoistcheck.methods.sources import Sources

Known = dict[object, Value]
"""The values of some terms, and the tables that they look up."""


def captures(formula: Formula, sources: Sources) -> Known:
    """Returns the scalars and tables that a formula reads. Call it outside the op that will."""
    known: Known = {}
    for part in subterms(formula.term):
        if isinstance(part, Argument):
            known[part] = sources.inline(formula.nodes[part])
        elif isinstance(part, LookUp):
            table = sources.inline(formula.nodes[part.table])
            known[part.table] = builder.reshape(table, [part.table.size.factor])
    return known


def evaluate(
    term: Term, known: Mapping[object, Value], position: Callable[[Axis], Value] | None = None
) -> Value:
    """Returns a term's value, given its loads and captures, and the position along each axis."""
    values = dict(known)
    for part in subterms(term):
        type_ = mlir.Type.parse(part.type)
        match part:
            case Constant():
                values[part] = builder.parsed_constant(part.text, part.type)
            case LookUp():
                at = builder.as_index(values[part.position])
                values[part] = builder.extract(values[part.table], [at])
            case Position():
                assert position
                total = builder.index(sum(offset.factor for offset in part.index.offsets))
                for axis, stride in part.index.strides.items():
                    step = builder.arithmetic("mul", position(axis), builder.index(stride.factor))
                    total = builder.arithmetic("add", total, step)
                values[part] = builder.from_index(total, type_)
            case Apply():
                parsed = mlir.DictAttr(mlir.Attribute.parse(f"{{{part.attributes}}}"))
                operands = (values[operand] for operand in part.operands)
                value = builder.create(
                    part.name, type_, *operands, **{a.name: a.attr for a in parsed}
                )
                values[part] = bf16.rounded(value) if bf16.rounds(part.name, type_) else value
    return values[term]
