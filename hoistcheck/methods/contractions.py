"""Copies of a contraction that read another weight."""

from collections.abc import Sequence
from typing import Any

from iree.compiler import ir

from hoistcheck.analysis.chains.contraction import Contraction
from hoistcheck.ir import builder


def with_weight(contraction: Contraction, weight: Any, order: Sequence[int], init: Any) -> Any:
    """Returns the same op's result for `weight`, whose dimensions are the old one's in `order`."""
    copy = builder.clone(contraction.op.handle, {})
    copy.operands[contraction.weight], copy.operands[2] = weight, init
    copy.result.set_type(init.type)
    if list(order) != sorted(order):
        maps = list(contraction.loops.maps)
        results = maps[contraction.weight].results
        permuted = [results[dim] for dim in order]
        maps[contraction.weight] = ir.AffineMap.get(contraction.loops.count, 0, permuted)
        copy.attributes["indexing_maps"] = ir.ArrayAttr.get(list(map(ir.AffineMapAttr.get, maps)))
    return copy.result
