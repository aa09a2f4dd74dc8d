"""Gives each executable of a merged module the target of the CPU whose function dispatches it.

This happens at the end of the phase `executable-sources`, where all have the first CPU's.
"""

from collections import defaultdict
from collections.abc import Sequence

from hoistcheck.ir import mlir
from hoistcheck.ir.mlir import Attribute, Operation
from hoistcheck.ir.walking import children, nested_ops, symbol_name
from hoistcheck.pipeline.merging import cpu_of


def retarget(module: Operation, targets: Sequence[str]) -> None:
    """`targets` has each CPU's printed `#hal.executable.target`."""
    executables = {symbol_name(op): op for op in children(module) if op.name == "hal.executable"}
    callers: dict[str, dict[int, set[Operation]]] = defaultdict(lambda: defaultdict(set))
    for function in (op for op in children(module) if op.name != "hal.executable"):
        for op in nested_ops(function):
            if op.name == "stream.cmd.dispatch":
                entry = mlir.SymbolRefAttr(mlir.ArrayAttr(op.attributes["entry_points"])[0])
                callers[entry.value[0]][cpu_of(function)].add(function)
    for name, by_cpu in callers.items():
        first, *others = sorted(by_cpu)
        # IREE has merged the dispatches that are alike in several builds.
        for cpu in others:
            with mlir.InsertionPoint(executables[name]):
                copy = executables[name].clone().operation
            copy.attributes["sym_name"] = mlir.StringAttr.get(f"{name}_cpu{cpu}")
            _set_target(copy, targets[cpu])
            for function in by_cpu[cpu]:
                mlir.SymbolTable.replace_all_symbol_uses(name, symbol_name(copy), function)
        _set_target(executables[name], targets[first])


def _set_target(executable: Operation, target: str) -> None:
    for variant in children(executable):
        if variant.name == "hal.executable.variant":
            variant.attributes["target"] = Attribute.parse(target)
