"""Makes the weights that a function widens just in time share their scratch.

No widening depends on the call's input, so IREE would run all at the start, each into a buffer of
its own. Its `debug` partitioning keeps program order, within one submission. That also ends all
concurrency between dispatches, so only a function that saves enough gets it.
"""

from collections import defaultdict
from collections.abc import Collection

from hoistcheck.ir import mlir
from hoistcheck.ir.mlir import Operation
from hoistcheck.ir.walking import children, nested_ops, symbol_name
from hoistcheck.methods.settings import Widen
from hoistcheck.policy.plan import Plan

MARK = "hoistcheck.ordered"
"""The module attribute on IR in which a plan was carried out. It says whether order is needed."""

_LEAST_SAVING = 1 << 16
_LEAST_SHARE_OF_WEIGHTS = 0.02


def functions_to_order(plan: Plan) -> set[str]:
    """Returns the functions whose dispatches should run in program order."""
    buffers: dict[str, list[int]] = defaultdict(list)
    for candidate, _, widening in plan.choices:
        if widening.method == Widen.JUST_IN_TIME:
            size = candidate.result_bytes // widening.panels
            buffers[candidate.function] += [size] * widening.panels
    least = max(_LEAST_SAVING, plan.weight_bytes * _LEAST_SHARE_OF_WEIGHTS)
    return {function for function, sizes in buffers.items() if sum(sizes) - max(sizes) >= least}


def dispatching_functions(module: Operation) -> dict[str, Operation]:
    """Returns the functions that run dispatches, by their names in a plan."""
    return {
        symbol_name(op).removesuffix("$async"): op
        for op in children(module)
        if op.name == "util.func" and any("flow.dispatch" in each.name for each in nested_ops(op))
    }


def keep_in_order(module: Operation, names: Collection[str]) -> None:
    """Orders some functions only.

    IREE cannot read this attribute in the form that it prints. So it is written as opaque text,
    and only into the input of a run that prints no IR.
    """
    config = mlir.OpaqueAttr.get("stream", b'partitioning_config<"debug">', mlir.Type.parse("none"))
    for name, function in dispatching_functions(module).items():
        if name in names:
            function.attributes["stream.partitioning"] = config
