"""Widening after a gather.

Requires a structured op that reads a table only through `tensor.extract`. Ensures that it extracts
from the narrow tensors instead and widens those elements, with the same arithmetic.
"""

from typing import Any

from iree.compiler import ir

from hoistcheck.analysis.chains.formula import Axis, Formula, Term, atoms
from hoistcheck.ir import builder
from hoistcheck.ir.graph import Op
from hoistcheck.methods import emit_scalar
from hoistcheck.methods.sources import Sources


def widen_after_gather(look_ups: list[Op], formula: Formula, sources: Sources) -> None:
    """Replaces each look-up in the wide table. The insertion point is before the consumer."""
    captured = emit_scalar.captures(formula.term, sources)
    tensors = {
        leaf: builder.reshape(sources.inline(leaf.node), [axis.size for axis in atoms(leaf.axes)])
        for leaf in formula.leaves
    }
    for look_up in look_ups:
        with ir.InsertionPoint(look_up.handle):
            positions = _positions(formula, list(look_up.handle.operands)[1:])
            elements: dict[Term, Any] = {
                leaf: builder.create(
                    "tensor.extract",
                    tensor.type.element_type,
                    tensor,
                    *(positions[axis] for axis in atoms(leaf.axes)),
                )
                for leaf, tensor in tensors.items()
            }
            value = emit_scalar.evaluate(
                formula.term, {**captured, **elements}, positions.__getitem__
            )
        look_up.handle.result.replace_all_uses_with(value)


def _positions(formula: Formula, indices: list[Any]) -> dict[Axis, Any]:
    positions = {}
    for axes, rest in zip(formula.dims, indices, strict=True):
        for axis in axes[:0:-1]:
            size = builder.index(axis.size)
            positions[axis] = builder.create("arith.remui", rest.type, rest, size)
            rest = builder.create("arith.divui", rest.type, rest, size)
        positions |= dict.fromkeys(axes[:1], rest)
    return positions
