"""From a plan to audited IR: IREE's hoisting runs on the rewritten module, then the audit."""

import secrets
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from hoistcheck.analysis.records import Stored
from hoistcheck.analysis.stock.inventory import take_inventory
from hoistcheck.enforce.audit import AuditError, audit
from hoistcheck.enforce.ordering import (
    MARK,
    dispatching_functions,
    functions_to_order,
    keep_in_order,
)
from hoistcheck.enforce.promises import broken_promises
from hoistcheck.ir import mlir, mlir_io
from hoistcheck.ir.barriers import remove_barriers
from hoistcheck.ir.sharing import share_reshaped_constants
from hoistcheck.methods.matching import Barred
from hoistcheck.pipeline.archives import complete_export
from hoistcheck.pipeline.configuration import Configuration
from hoistcheck.pipeline.fallback import PLACEMENT
from hoistcheck.pipeline.planning import make_plan
from hoistcheck.pipeline.retrying import RewriteError
from hoistcheck.pipeline.workspace import Workspace
from hoistcheck.policy.model import Policy
from hoistcheck.policy.plan import Plan
from hoistcheck.support.errors import CheckError
from hoistcheck.toolchain.compiler import CompilerError
from hoistcheck.toolchain.flags import Flags, Stage

_WRITTEN_WHOLE = "IREE writes the whole weight to scratch all the same"


@dataclass(frozen=True)
class Enforced:
    plan: Plan
    stored: tuple[Stored, ...]
    rewritten: Path
    """The IR before global optimization runs on it again."""
    audited: Path
    """The IR at the end of dispatch creation, without our barriers."""
    ordered: set[str]
    """The functions whose dispatches should run in program order."""
    unordered: set[str]


def enforce(
    workspace: Workspace,
    policy: Policy,
    configuration: Configuration,
    barred: Barred,
    *,
    observe: bool,
) -> Enforced:
    """Plans, rewrites, lets IREE hoist, and audits."""
    flags, token = configuration.ours, secrets.token_hex(8)
    rewritten, audited = (workspace.path_for(name, token) for name in ("rewritten", "audited"))
    falls_back = any(what == PLACEMENT for _, what in barred)
    stock = workspace.observed(configuration.stock) if observe or falls_back else None
    plan = make_plan(
        workspace, policy, configuration, stock=stock, rewritten=rewritten, barred=barred
    )
    mlir_io.release_memory()
    try:
        hoisted = workspace.stage(
            Stage.HOIST, rewritten, flags, "preprocessing", "dispatch-creation"
        )
    except CompilerError as error:
        raise RewriteError(plan, error) from None
    with workspace.weights_on_disk(), mlir_io.opened(hoisted) as module:
        remove_barriers(module)
        share_reshaped_constants(module)
        exported = complete_export(module, flags)
        try:
            stored = audit(plan, take_inventory(module, exported))
        except AuditError as error:
            reason = f"policy {plan.policy} did not hold for it"
            raise RewriteError(plan, error, reason, candidates=error.candidates) from None
        if broken := broken_promises(module, plan, stored, exported):
            raise RewriteError(plan, _method_did_not_hold(plan, broken[0]), _WRITTEN_WHOLE, broken)
        mlir_io.save(module, audited)
        functions = set(dispatching_functions(module))
    del module
    mlir_io.release_memory()
    workspace.discard(hoisted)
    ordered = functions_to_order(plan)
    return Enforced(plan, stored, rewritten, audited, ordered, functions - ordered)


def _method_did_not_hold(plan: Plan, use_id: str) -> CheckError:
    name, method = next((c.name, w.method) for c, use, w in plan.choices if use.id == use_id)
    return CheckError(
        f"policy {plan.policy} did not hold for {plan.model}, so nothing was written: {name} "
        f'should be {method}, but {_WRITTEN_WHOLE}. Use widen = "auto" for it.'
    )


def resume(workspace: Workspace, flags: Flags) -> Path:
    """Takes IR that we wrote at the end of global optimization through dispatch creation."""
    path = workspace.source.path
    hoisted = workspace.stage(Stage.HOIST, path, flags, "global-optimization", "dispatch-creation")
    return without_barriers(workspace, hoisted, dispatches_formed=True)


def without_barriers(workspace: Workspace, path: Path, *, dispatches_formed: bool) -> Path:
    """Returns a copy of some IR without our barriers. Only with dispatches does the plan hold."""
    output = workspace.path_for("cleared", path.name)
    with mlir_io.opened(path) as module:
        remove_barriers(module)
        if dispatches_formed:
            share_reshaped_constants(module)
        elif MARK in module.attributes:
            del module.attributes[MARK]
        mlir_io.save(module, output)
    return output


def partly_in_order(workspace: Workspace, ir: Path, functions: Collection[str]) -> Path:
    """Returns a copy of some IR in which only some functions are ordered. No one can edit it."""
    output = workspace.path_for("ordered", ir.name)
    with mlir_io.opened(ir) as module:
        keep_in_order(module, functions)
        mlir_io.save(module, output)
    return output


def read_mark(workspace: Workspace) -> bool | None:
    """Returns whether the input must run in order, or None if we did not write it."""
    with mlir_io.opened(workspace.source.path, workspace.source.label) as module:
        return mlir.BoolAttr(module.attributes[MARK]).value if MARK in module.attributes else None
