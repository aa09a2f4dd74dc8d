"""From a plan to audited IR: IREE's hoisting runs on the rewritten module, then the audit."""

import secrets
from dataclasses import dataclass
from pathlib import Path

from hoistcheck.analysis.records import Stored
from hoistcheck.analysis.stock.inventory import take_inventory
from hoistcheck.enforce.audit import audit
from hoistcheck.ir import mlir, mlir_io
from hoistcheck.ir.barriers import remove_barriers
from hoistcheck.ir.sharing import share_reshaped_constants
from hoistcheck.pipeline.archives import exported_keys
from hoistcheck.pipeline.configuration import Configuration
from hoistcheck.pipeline.planning import make_plan
from hoistcheck.pipeline.workspace import Workspace
from hoistcheck.policy.model import Policy
from hoistcheck.policy.plan import Plan
from hoistcheck.toolchain.flags import Flags, Stage

_MARK = "hoistcheck.ordered"
"""The module attribute on IR that was written part of the way, under a policy."""


@dataclass(frozen=True)
class Enforced:
    plan: Plan
    stored: tuple[Stored, ...]
    rewritten: Path
    """The IR before global optimization runs on it again."""
    audited: Path
    """The IR at the end of dispatch creation, without our barriers."""


def enforce(
    workspace: Workspace, policy: Policy, configuration: Configuration, *, observe: bool
) -> Enforced:
    """Plans, rewrites, lets IREE hoist, and audits."""
    flags, token = configuration.ours, secrets.token_hex(8)
    rewritten, audited = (workspace.path_for(name, token) for name in ("rewritten", "audited"))
    stock = workspace.observed(configuration.stock) if observe else None
    plan = make_plan(workspace, policy, configuration, stock=stock, rewritten=rewritten)
    mlir_io.release_memory()
    hoisted = workspace.stage(Stage.HOIST, rewritten, flags, "preprocessing", "dispatch-creation")
    with mlir_io.opened(hoisted) as module:
        remove_barriers(module)
        share_reshaped_constants(module)
        stored = audit(plan, take_inventory(module, exported_keys(flags)))
        mlir_io.save(module, audited)
    del module
    mlir_io.release_memory()
    workspace.discard(hoisted)
    return Enforced(plan, stored, rewritten, audited)


def resume(workspace: Workspace, flags: Flags) -> Path:
    """Takes IR that we wrote at the end of global optimization through dispatch creation."""
    path = workspace.source.path
    hoisted = workspace.stage(Stage.HOIST, path, flags, "global-optimization", "dispatch-creation")
    output = workspace.path_for("resumed", hoisted.name)
    with mlir_io.opened(hoisted) as module:
        remove_barriers(module)
        share_reshaped_constants(module)
        mlir_io.save(module, output)
    return output


def marked(workspace: Workspace, path: Path, *, ordered: bool) -> Path:
    """Returns a copy of some IR that says it is ours, and whether it must run in order."""
    output = workspace.path_for("marked", path.name)
    with mlir_io.opened(path) as module:
        module.attributes[_MARK] = mlir.BoolAttr.get(ordered)
        mlir_io.save(module, output)
    return output


def read_mark(workspace: Workspace) -> bool | None:
    """Returns whether the input must run in order, or None if we did not write it."""
    with mlir_io.opened(workspace.source.path, workspace.source.label) as module:
        return mlir.BoolAttr(module.attributes[_MARK]).value if _MARK in module.attributes else None
