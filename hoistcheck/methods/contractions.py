"""Copies of a contraction that read another weight."""

from collections.abc import Sequence

from hoistcheck.ir import builder
from hoistcheck.ir.loops import indexing_maps
from hoistcheck.ir.mlir import AffineMap, Value
from hoistcheck.lifting.contractions import Contraction
from hoistcheck.lifting.formulas import Formula, axes_of

NAMED_MATMULS = ("linalg.matmul", "linalg.batch_matmul")


def stored_order(contraction: Contraction, formula: Formula) -> list[int]:
    """Orders a matmul's weight like its largest tensor, so that widening need not transpose."""
    dims, name = list(range(len(formula.dims))), contraction.op.name
    takes_maps = name in (*NAMED_MATMULS, "linalg.generic", "linalg.contract")
    if not takes_maps or contraction.is_convolution or not formula.loads:
        return dims
    largest = axes_of(max(formula.loads, key=lambda load: load.buffer.size.factor))

    def place(dim: int) -> int:
        return min((largest.index(a) for a in formula.dims[dim] if a in largest), default=-1)

    # A named batch matmul wants its batch first.
    first = int(name == "linalg.batch_matmul")
    return dims[:first] + sorted(dims[first:], key=place)


def with_weight(
    contraction: Contraction, weight: Value, order: Sequence[int], init: Value
) -> Value:
    """Returns the same op's result for `weight`, whose dimensions are the old one's in `order`."""
    copy = builder.clone(contraction.op.handle, {})
    copy.operands[contraction.weight], copy.operands[2] = weight, init
    copy.result.set_type(init.type)
    if list(order) != sorted(order):
        maps = list(contraction.loops.maps)
        results = maps[contraction.weight].results
        permuted = [results[dim] for dim in order]
        maps[contraction.weight] = AffineMap.get(contraction.loops.count, 0, permuted)
        copy.attributes["indexing_maps"] = indexing_maps(maps, contraction.loops.count)
    return copy.result
