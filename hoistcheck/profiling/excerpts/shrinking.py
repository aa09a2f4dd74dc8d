"""Chooses smaller shapes for an excerpt.

Sizes are replaced by value, so dimensions that were equal stay equal. A size that a reshape splits
becomes the product of its parts. One that takes part in any other arithmetic, as under padding or
a sliding window, stays as it is.
"""

from collections.abc import Iterator
from math import prod

from hoistcheck.ir import mlir
from hoistcheck.ir.loops import read_loops
from hoistcheck.ir.mlir import Operation, Type, Value
from hoistcheck.ir.types import element_of, shape_of
from hoistcheck.ir.walking import nested_ops

_SIDE = 32
"""A weight of 32 by 32 is still too large for the compiler to move into its code."""
_RESHAPES = ("tensor.collapse_shape", "tensor.expand_shape")


def shrunk_types(module: Operation) -> dict[Type, Type]:
    """Returns the type to use in place of each tensor type."""
    ops = list(nested_ops(module))
    fixed = {size for op in ops for size in _fixed_sizes(op)}
    parts = dict(split for op in ops if op.name in _RESHAPES for split in _splits(op))
    for whole in sorted(parts, reverse=True):
        if whole in fixed:
            fixed.update(parts[whole])

    def shrunk(size: int) -> int:
        if size in parts:
            return prod(map(shrunk, parts[size]))
        return size if size in fixed else min(size, _SIDE)

    values = (value for op in ops for value in _tensors(*op.operands, *op.results))
    return {
        value.type: mlir.RankedTensorType.get(list(map(shrunk, shape_of(value))), element_of(value))
        for value in values
    }


def _tensors(*values: Value) -> list[Value]:
    return [value for value in values if isinstance(value.type, mlir.RankedTensorType)]


def _splits(reshape: Operation) -> Iterator[tuple[int, list[int]]]:
    expanded, collapsed = shape_of(reshape.operands[0]), shape_of(reshape.result)
    if reshape.name == "tensor.expand_shape":
        expanded, collapsed = collapsed, expanded
    groups = mlir.ArrayAttr(reshape.attributes["reassociation"])
    for whole, group in zip(collapsed, groups, strict=True):
        sizes = [expanded[mlir.IntegerAttr(axis).value] for axis in mlir.ArrayAttr(group)]
        if whole > max(sizes):
            yield whole, sizes


def _fixed_sizes(op: Operation) -> set[int]:
    if loops := op.name.startswith("linalg.") and read_loops(op):
        indexed = list(zip(op.operands, loops.dims, strict=True))
        windowed = [dims for _, dims in indexed if None in dims]
        plain = {loop for dims in windowed for loop in dims if loop is not None}
        # A loop that only a weight and the result share is a channel, and not part of a window.
        weights = [dims for _, dims in indexed[: loops.inputs] if None not in dims]
        plain |= {n for dims in weights for n in dims if n is not None and n in loops.output}
        return {
            size
            for value, dims in indexed
            for size, loop in zip(shape_of(value) if dims else (), dims, strict=True)
            if windowed and loop not in plain
        }
    shapes = [set(shape_of(value)) for value in _tensors(*op.operands, *op.results)]
    if op.name in (*_RESHAPES, "func.return") or not shapes:
        return set()
    return set.union(*shapes) - set.intersection(*shapes)
