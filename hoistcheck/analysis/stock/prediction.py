"""IREE's first hoisting run and const-eval, without the cost of evaluating anything.

The real pass makes the globals. Each that const-eval would fold then becomes a parameter of the
same type, which the later hoisting runs treat as they would the folded constant.
"""

from hoistcheck.analysis.stock import hoistability
from hoistcheck.ir import constants
from hoistcheck.ir.mlir import Operation
from hoistcheck.ir.mlir_io import run_passes
from hoistcheck.ir.types import value_type
from hoistcheck.ir.walking import children, global_of, global_type, ops_in, symbol_name
from hoistcheck.toolchain.flags import HoistingFlags

FOLDED_SCOPE = "hoistcheck.folded"

_AT_RUN_TIME = ("scf.", "cf.", "hal.", "io_parameters.", "util.call", "util.optimization_barrier")


def hoist_without_evaluating(module: Operation, flags: HoistingFlags) -> None:
    """Takes a module from just before the first hoisting run to the end of that phase."""
    if flags.hoisting:
        hoist = f"iree-util-hoist-into-globals{{max-size-increase-threshold={flags.threshold}}}"
        run_passes(module, hoist)
    if not flags.const_eval:
        return
    top = children(module)
    immutable = {
        symbol_name(op): op
        for op in top
        if op.name == "util.global" and "is_mutable" not in op.attributes
    }
    known = {
        name
        for name, op in immutable.items()
        if "initial_value" in op.attributes
        and not constants.parameter_name(op.attributes["initial_value"])
    }
    for initializer in (op for op in top if op.name == "util.initializer"):
        ops = ops_in(initializer.regions[0].blocks[0])
        stores = [op for op in ops if op.name == "util.global.store"]
        names = [global_of(op) for op in stores]
        if not immutable.keys() >= set(names) or not all(
            _can_fold(op, known, flags.foldable) for op in ops
        ):
            continue
        known.update(names)
        if all(value_type(op.operands[0].type).is_tensor for op in stores):
            for name in names:
                _stand_in(immutable[name])
            initializer.erase()


def _can_fold(op: Operation, known: set[str], foldable: frozenset[str]) -> bool:
    if op.name == "util.global.store":
        return value_type(op.operands[0].type).element in foldable
    if op.name == "util.global.load" and global_of(op) not in known:
        return False
    if op.name == "util.global.load" or op.name in hoistability.CONSTANTS:
        type_ = value_type(op.result.type)
        supported = not type_.is_tensor or type_.element in foldable
        return supported and op.name != "flow.tensor.constant"
    return not op.name.startswith(_AT_RUN_TIME)


def _stand_in(op: Operation) -> None:
    op.attributes["initial_value"] = constants.parameter(
        FOLDED_SCOPE, symbol_name(op), global_type(op)
    )
