"""IREE's first hoisting run and const-eval, without the cost of evaluating anything.

The real pass makes the globals. Each that const-eval would fold then becomes a parameter of the
same type, which the later hoisting runs treat as they would the folded constant.
"""

from typing import Any

from iree.compiler import ir, passmanager

from hoistcheck.analysis.stock import hoistability
from hoistcheck.ir import constants
from hoistcheck.ir.names import symbol_name
from hoistcheck.ir.types import value_type
from hoistcheck.toolchain.flags import HoistingFlags

FOLDED_SCOPE = "hoistcheck.folded"

_AT_RUN_TIME = ("scf.", "cf.", "hal.", "io_parameters.", "util.call", "util.optimization_barrier")


def hoist_without_evaluating(module: Any, flags: HoistingFlags) -> None:
    """Takes a module from just before the first hoisting run to the end of that phase."""
    if flags.hoisting:
        hoist = f"iree-util-hoist-into-globals{{max-size-increase-threshold={flags.threshold}}}"
        passmanager.PassManager.parse(f"builtin.module({hoist})").run(module)
    if not flags.const_eval:
        return
    top = [view.operation for view in module.regions[0].blocks[0].operations]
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
        ops = [view.operation for view in initializer.regions[0].blocks[0].operations]
        stores = [op for op in ops if op.name == "util.global.store"]
        names = [op.attributes["global"].value for op in stores]
        if not immutable.keys() >= set(names) or not all(_can_fold(op, known) for op in ops):
            continue
        known.update(names)
        if all(value_type(op.operands[0].type).is_tensor for op in stores):
            for name in names:
                _stand_in(immutable[name])
            initializer.erase()


def _can_fold(op: Any, known: set[str]) -> bool:
    if op.name == "util.global.store":
        return hoistability.const_eval_supports(value_type(op.operands[0].type))
    if op.name == "util.global.load" and op.attributes["global"].value not in known:
        return False
    if op.name == "util.global.load" or op.name in hoistability.CONSTANTS:
        type_ = value_type(op.result.type)
        supported = not type_.is_tensor or hoistability.const_eval_supports(type_)
        return supported and op.name != "flow.tensor.constant"
    return not op.name.startswith(_AT_RUN_TIME)


def _stand_in(op: Any) -> None:
    name, type_ = op.attributes["sym_name"], op.attributes["type"].value
    parameter = f'#flow.parameter.named<"{FOLDED_SCOPE}"::{name}> : {type_}'
    op.attributes["initial_value"] = ir.Attribute.parse(parameter)
