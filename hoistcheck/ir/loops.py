"""Structured linalg ops as loop nests."""

from collections.abc import Sequence
from dataclasses import dataclass

from iree.compiler.dialects import linalg

from hoistcheck.ir import mlir
from hoistcheck.ir.mlir import AffineMap, Attribute, Block, Operation, Value
from hoistcheck.ir.walking import (
    ops_in,
)

Dims = tuple[int | None, ...]
"""The loop that indexes each dimension of an operand. None stands for any other expression."""
Indexing = AffineMap | Sequence[int | None]


@dataclass(frozen=True)
class Loops:
    """The loops of a structured op, and how they index its operands."""

    maps: tuple[AffineMap, ...]
    dims: tuple[Dims, ...]
    """For each operand, inputs first."""
    inputs: int
    count: int
    reductions: frozenset[int]
    body: Block

    @property
    def output(self) -> Dims:
        return self.dims[self.inputs]

    @property
    def yielded(self) -> Value:
        return ops_in(self.body)[-1].operands[0]

    @property
    def is_elementwise(self) -> bool:
        """Does it compute each element of one result on its own?"""
        return (
            not self.reductions
            and len(self.dims) == self.inputs + 1
            and None not in self.output
            and len(set(self.output)) == len(self.output) == self.count
        )

    @property
    def copies(self) -> bool:
        """Does it only move the elements of one input?"""
        if not self.is_elementwise or self.inputs != 1 or len(self.body.operations) != 1:
            return False
        return self.yielded == self.body.arguments[0]


def read_loops(op: Operation) -> Loops | None:
    """Returns the loop nest of a structured op, or None for any other op."""
    attribute = linalg.get_indexing_maps(op)
    if attribute is None or not len(op.regions):
        return None
    maps = tuple(mlir.AffineMapAttr(item).value for item in mlir.ArrayAttr(attribute))
    dims = tuple(tuple(map(_loop, affine_map.results)) for affine_map in maps)
    inputs = len(maps) - max(len(op.results), 1)
    count = maps[0].n_dims
    if "iterator_types" in op.attributes:
        kinds = enumerate(mlir.ArrayAttr(op.attributes["iterator_types"]))
        reductions = frozenset(loop for loop, kind in kinds if kind != _parallel())
    else:
        reductions = frozenset(range(count)).difference(dims[-1])
    return Loops(maps, dims, inputs, count, reductions, op.regions[0].blocks[0])


def indexing_maps(operands: Sequence[Indexing], count: int) -> Attribute:
    """Returns the attribute that says how `count` loops index each operand."""
    maps = [
        each
        if isinstance(each, AffineMap)
        else AffineMap.get(count, 0, [mlir.AffineDimExpr.get(n) for n in each if n is not None])
        for each in operands
    ]
    return mlir.ArrayAttr.get([mlir.AffineMapAttr.get(each) for each in maps])


def iterator_types(count: int, reductions: frozenset[int]) -> Attribute:
    """Returns the attribute that lists a generic op's loops."""
    reduction = mlir.Attribute.parse("#linalg.iterator_type<reduction>")
    return mlir.ArrayAttr.get([reduction if n in reductions else _parallel() for n in range(count)])


def _parallel() -> Attribute:
    return mlir.Attribute.parse("#linalg.iterator_type<parallel>")


def _loop(expression: mlir.AffineExpr) -> int | None:
    return expression.position if isinstance(expression, mlir.AffineDimExpr) else None
