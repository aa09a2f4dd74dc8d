"""Structured linalg ops as loop nests."""

from dataclasses import dataclass
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import linalg

Dims = tuple[int | None, ...]
"""The loop that indexes each dimension of an operand. None stands for any other expression."""


@dataclass(frozen=True)
class Loops:
    """The loops of a structured op, and how they index its operands."""

    maps: tuple[Any, ...]
    dims: tuple[Dims, ...]
    """For each operand, inputs first."""
    inputs: int
    count: int
    reductions: frozenset[int]
    body: Any

    @property
    def output(self) -> Dims:
        return self.dims[self.inputs]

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
        return bool(self.body.operations[0].operands[0] == self.body.arguments[0])


def read_loops(op: Any) -> Loops | None:
    """Returns the loop nest of a structured op, or None for any other op."""
    attribute = linalg.get_indexing_maps(op)
    if attribute is None or not len(op.regions):
        return None
    maps = tuple(ir.AffineMapAttr(item).value for item in ir.ArrayAttr(attribute))
    dims = tuple(tuple(map(_loop, affine_map.results)) for affine_map in maps)
    inputs = len(maps) - max(len(op.results), 1)
    count = maps[0].n_dims
    if "iterator_types" in op.attributes:
        kinds = enumerate(op.attributes["iterator_types"])
        reductions = frozenset(loop for loop, kind in kinds if kind != _parallel())
    else:
        reductions = frozenset(range(count)).difference(dims[-1])
    return Loops(maps, dims, inputs, count, reductions, op.regions[0].blocks[0])


def iterator_types(count: int, reductions: frozenset[int]) -> Any:
    """Returns the attribute that lists a generic op's loops."""
    reduction = ir.Attribute.parse("#linalg.iterator_type<reduction>")
    return ir.ArrayAttr.get([reduction if n in reductions else _parallel() for n in range(count)])


def _parallel() -> Any:
    return ir.Attribute.parse("#linalg.iterator_type<parallel>")


def _loop(expression: Any) -> int | None:
    return int(expression.position) if isinstance(expression, ir.AffineDimExpr) else None
