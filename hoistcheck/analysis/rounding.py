"""Where a call rounds to a coarse type, so that a difference in a last bit can flip a step."""

from hoistcheck.analysis.records import Precision
from hoistcheck.analysis.stock.hoisting import Hoisting
from hoistcheck.ir.graph import Graph, Op

_ROUNDING = frozenset(
    {
        "arith.fptosi",
        "arith.fptoui",
        "iree_linalg_ext.quantize_affine",
        "math.round",
        "math.roundeven",
    }
)
_NARROWING = frozenset({"arith.truncf", "arith.scaling_truncf"})
_ARITHMETIC = frozenset({"arith.addf", "arith.subf", "arith.mulf", "arith.divf"})
_HALVES = {"f16": Precision.F16, "bf16": Precision.BF16}


def find_roundings(graph: Graph, hoisting: Hoisting) -> dict[Op, Precision]:
    """Returns the ops that round a value which is computed in a call, and what they round to."""

    def is_constant(op: Op) -> bool:
        results = (result for each in (op, *op.ancestors()) for result in each.results)
        return op.function.name == "util.initializer" or any(map(hoisting.is_const, results))

    return {op: found for op in graph.ops if (found := _rounds_to(op)) and not is_constant(op)}


def _rounds_to(op: Op) -> Precision | None:
    if op.name in _ROUNDING:
        return Precision.INTEGER
    if op.name in _NARROWING and op.results[0].type.bits <= 8:
        return Precision.F8
    if op.name in _NARROWING or op.name in _ARITHMETIC or op.name.startswith("math."):
        return _HALVES.get(op.results[0].type.element)
    return None
