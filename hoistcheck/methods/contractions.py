"""Copies of a contraction that read another weight."""

from collections.abc import Sequence

from hoistcheck.analysis.chains.contraction import Contraction
from hoistcheck.ir import builder
from hoistcheck.ir.loops import indexing_maps
from hoistcheck.ir.mlir import AffineMap, Value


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
