"""Has a module check its CPU when it is loaded, where it would otherwise die of SIGILL in a call.

The check is a few queries of the stock runtime. It runs before any dispatch.
"""

from collections.abc import Sequence
from pathlib import Path

import jinja2

from hoistcheck.ir import mlir, mlir_io
from hoistcheck.ir.mlir import Operation
from hoistcheck.ir.walking import children, global_type
from hoistcheck.pipeline.workspace import Workspace
from hoistcheck.support import cpus
from hoistcheck.toolchain.flags import Flags
from hoistcheck.toolchain.targets import Target, target_of

CHOICE = "__hoistcheck_cpu"
"""In a module for several CPUs, the global that holds the position of the one that was chosen."""

_MARK = "hoistcheck.checks_cpu"
_TEMPLATE = Path(__file__).with_name("templates") / "cpu_check.mlir.jinja"


def with_cpu_check(workspace: Workspace, ir: Path, flags: Flags) -> Path:
    """Returns IR at the end of dispatch creation with a check, if its target can have one."""
    if not has_devices(flags):
        return ir
    output = workspace.path_for("checked", ir.name)
    with mlir_io.opened(
        ir, workspace.source.label if ir == workspace.source.path else ""
    ) as module:
        target = target_of(mlir_io.printed_devices(module), flags)
        is_needed = _MARK not in module.attributes and bool(_to_query(target))
        if is_needed:
            add_cpu_check(module, [target])
            mlir_io.save(module, output)
    del module
    mlir_io.release_memory()
    return output if is_needed else ir


def has_devices(flags: Flags) -> bool:
    """Does the module run on the runtime's devices? An inline one has none to ask."""
    return flags.value("iree-execution-model", "async").startswith("async")


def add_cpu_check(module: Operation, targets: Sequence[Target]) -> None:
    """Has loading fail unless the first target fits the CPU, and set CHOICE to the last to fit."""
    template = jinja2.Template(_TEMPLATE.read_text("utf-8"), undefined=jinja2.StrictUndefined)
    first, *others = targets
    text = template.render(
        universal=cpus.DETECTED[first.architecture][0],
        required={name: cpus.describe_features([name]) for name in _to_query(first)},
        others=list(map(_to_query, others)),
        choice=CHOICE,
    )
    parsed = mlir.Module.parse(text)
    ops = children(module)
    # A device's executables are loaded where its global stands.
    after = max(index for index, op in enumerate(ops) if is_device(op)) + 1
    body = module.regions[0].blocks[0]
    with mlir.InsertionPoint(ops[after] if after < len(ops) else body):
        for op in children(parsed.operation):
            op.clone()
    module.attributes[_MARK] = mlir.UnitAttr.get()


def is_device(op: Operation) -> bool:
    """Is an op the global of a device?"""
    return op.name == "util.global" and str(global_type(op)) == "!hal.device"


def _to_query(target: Target) -> list[str]:
    """Returns the features that the runtime can detect, less those that another implies."""
    return cpus.without_implied(cpus.detectable(target.architecture, target.features))
