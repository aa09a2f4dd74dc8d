"""Where a call rounds floats to integers or to 8-bit floats, so that a last bit can flip a step."""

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


def find_roundings(graph: Graph, hoisting: Hoisting) -> list[Op]:
    """Returns the ops that round a value which is computed in a call."""

    def is_constant(op: Op) -> bool:
        results = (result for each in (op, *op.ancestors()) for result in each.results)
        return op.function.name == "util.initializer" or any(map(hoisting.is_const, results))

    return [op for op in graph.ops if _rounds(op) and not is_constant(op)]


def _rounds(op: Op) -> bool:
    return op.name in _ROUNDING or (op.name in _NARROWING and op.results[0].type.bits <= 8)
