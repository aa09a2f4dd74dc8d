"""Recognises a contraction: a matmul or a convolution, in whatever form it is written."""

from dataclasses import dataclass
from functools import cached_property
from math import prod

from hoistcheck.ir import mlir
from hoistcheck.ir.graph import Node, Op
from hoistcheck.ir.loops import Loops
from hoistcheck.ir.mlir import Operation, Value
from hoistcheck.ir.walking import ops_in, producer
from hoistcheck.lifting.shapes import constant_number

CASTS = frozenset(
    f"arith.{verb}" for verb in ("extsi", "extui", "sitofp", "uitofp", "extf", "truncf")
)


@dataclass(frozen=True)
class Contraction:
    """An op that sums the products of its first two operands: an input and a weight."""

    op: Op
    loops: Loops
    weight: int
    """The weight's operand number: 0 or 1."""
    factors: tuple[Value, Value]
    """What the body makes of each of the two operands before it multiplies them."""

    @property
    def other(self) -> int:
        return 1 - self.weight

    @property
    def input(self) -> Node:
        return self.op.operands[self.other]

    @property
    def is_convolution(self) -> bool:
        return None in self.loops.dims[self.other]

    @property
    def is_data_tiled(self) -> bool:
        return self.op.name.endswith("mmt4d")

    @property
    def starts_at_zero(self) -> bool:
        init = self.op.operands[-1].op
        return bool(init and init.name == "linalg.fill" and constant_number(init.operands[0]) == 0)

    @property
    def reuse(self) -> int | None:
        """How many products each element of the weight takes part in, unless that is dynamic."""
        sizes = zip(self.loops.output, self.op.results[0].type.shape or (), strict=True)
        others = [size for loop, size in sizes if loop not in self.loops.dims[self.weight]]
        return None if None in others else prod(size or 0 for size in others)

    @property
    def spans_innermost(self) -> bool:
        sizes = zip(self.loops.output, self.op.results[0].type.shape or (), strict=True)
        loops = [loop for loop, size in sizes if size != 1]
        return bool(loops) and loops[-1] in self.loops.dims[self.weight]

    @cached_property
    def casts(self) -> list[list[Operation]]:
        """For each of the two operands, the casts that come last before the product."""
        found: list[list[Operation]] = [[], []]
        for casts, value in zip(found, self.factors, strict=True):
            while (op := producer(value)) and op.name in CASTS:
                casts.insert(0, op)
                value = op.operands[0]
        return found

    @property
    def only_casts(self) -> bool:
        """Does it have no operand but the two, and do nothing to them but cast them?"""
        pairs = zip(self.casts, self.factors, strict=True)
        starts = [casts[0].operands[0] if casts else factor for casts, factor in pairs]
        return starts == list(self.loops.body.arguments)[:-1]


def as_contraction(op: Op, weight: int = 1) -> Contraction | None:
    """Returns an op as a contraction with this operand as its weight, if it is one.

    Further operands may be scalars, such as zero points. Only the input may have a sliding window.
    """
    loops = op.loops
    if not loops or not loops.reductions or loops.inputs < 2 or len(op.results) != 1 or weight > 1:
        return None
    if None in loops.output or None in loops.dims[weight]:
        return None
    if any(each.type.shape for each in op.operands[2:-1]):
        return None
    factors = _factors(loops)
    return Contraction(op, loops, weight, factors) if factors else None


def loops_in(expression: mlir.AffineExpr) -> list[int]:
    """Returns the loops that index one dimension of an operand."""
    if isinstance(expression, mlir.AffineBinaryExpr):
        return loops_in(expression.lhs) + loops_in(expression.rhs)
    return [expression.position] if isinstance(expression, mlir.AffineDimExpr) else []


def _factors(loops: Loops) -> tuple[Value, Value] | None:
    """Finds `total + left * right` in a body, where each factor reads just one of the tensors."""
    first, second, *_, total = loops.body.arguments
    add = producer(loops.yielded)
    if not add or add.name not in ("arith.addf", "arith.addi"):
        return None
    terms = [each for each in add.operands if each != total]
    multiply = producer(terms[0]) if len(terms) == 1 else None
    if not multiply or multiply.name not in ("arith.mulf", "arith.muli"):
        return None
    reads = {each: {each} for each in (first, second, total)}
    for step in ops_in(loops.body)[:-1]:
        if step.name in ("linalg.index", "tensor.extract"):
            return None
        found = {each for operand in step.operands for each in reads.get(operand, ())}
        reads |= dict.fromkeys(step.results, found)
    left, right = multiply.operands
    for pair in (left, right), (right, left):
        if [reads.get(each) for each in pair] == [{first}, {second}]:
            return pair
    return None
