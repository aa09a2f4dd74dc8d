"""From a model to a plan, and from a plan to the rewritten IR."""

import logging
from dataclasses import replace
from pathlib import Path

from hoistcheck.analysis.candidates import describe_candidates
from hoistcheck.analysis.expressions import Expressions
from hoistcheck.analysis.records import Analysis, Candidate, Consumer
from hoistcheck.analysis.stock.attribution import with_observed_stock
from hoistcheck.analysis.stock.inventory import take_inventory
from hoistcheck.analysis.stock.prediction import hoist_without_evaluating
from hoistcheck.enforce.rewriting import carry_out
from hoistcheck.ir import mlir_io
from hoistcheck.ir.names import Names, find_names
from hoistcheck.ir.outlining import outline_weights
from hoistcheck.pipeline.archives import imported_names
from hoistcheck.pipeline.configuration import Configuration, configure
from hoistcheck.pipeline.workspace import Workspace
from hoistcheck.policy.model import Policy
from hoistcheck.policy.plan import Plan
from hoistcheck.policy.planning import decide
from hoistcheck.support.errors import InputError
from hoistcheck.support.files import atomic_output
from hoistcheck.toolchain import targets
from hoistcheck.toolchain.flags import ARCHIVE_EXPORTS, EARLY_DATA_TILING, PHASES, Flags, Stage

_log = logging.getLogger(__name__)


def plan_model(workspace: Workspace, policy: Policy, *, as_is: bool = False) -> Plan:
    """Returns the plan, with what stock does in all its hoisting runs, or in one run `as_is`."""
    configuration = configure(workspace, policy)
    if as_is:
        return make_plan(workspace, policy, configuration, as_is=True)
    flags = configuration.stock
    if flags.phase("compile-from", "start") > PHASES.index("preprocessing"):
        raise InputError(
            f"{workspace.source.label} is past IREE's first hoisting run, as --compile-from says. "
            "Give an earlier stage, or use `analyze --as-is`."
        )
    _log.info("analysing %s", workspace.source.label)
    return make_plan(workspace, policy, configuration, stock=_predicted(workspace, flags))


def _predicted(workspace: Workspace, flags: Flags) -> Path:
    """Returns what `workspace.observed` would, but with stand-ins for the folded values."""
    lowered = workspace.lowered(flags)
    hoisted = workspace.path_for("predicted", lowered.name, flags.hoisting)
    if not hoisted.exists():
        with atomic_output(hoisted) as draft, mlir_io.opened(lowered) as module:
            hoist_without_evaluating(module, flags.hoisting)
            mlir_io.save(module, draft)
    phases = "global-optimization", "dispatch-creation"
    return workspace.stage(Stage.OBSERVE, hoisted, flags, *phases)


def make_plan(
    workspace: Workspace,
    policy: Policy,
    configuration: Configuration,
    *,
    stock: Path | None = None,
    as_is: bool = False,
    rewritten: Path | None = None,
) -> Plan:
    """Analyses the model and decides.

    `stock` is stock's IR after its last hoisting run. The IR that carries the plan out is saved to
    `rewritten`.
    """
    flags, label = configuration.ours, workspace.source.label
    path = workspace.source.path if as_is else workspace.lowered(flags)
    names = _names(workspace, configuration)
    observed = None
    if stock:
        with mlir_io.opened(stock) as module:
            observed = take_inventory(module, {})
    with mlir_io.opened(path, label if as_is else None) as module:
        hoisting = flags.hoisting
        expressions = Expressions(module, names, hoisting.threshold, as_is=as_is)
        records = describe_candidates(expressions, hoisting)
        tiles_late = flags.data_tiling and not flags.is_on(EARLY_DATA_TILING)
        analysis = Analysis(
            candidates=tuple(_tiled(c) if tiles_late else c for c in records.values()),
            roots=tuple(dict.fromkeys(expressions.roots.values())),
            target=targets.target_of(mlir_io.printed_devices(module), flags).kind,
            threshold=hoisting.threshold,
        )
        if observed is not None:
            analysis = with_observed_stock(analysis, observed)
        entries = decide(analysis, policy)
        if rewritten:
            decided = dict(zip(records, entries, strict=True))
            carry_out(expressions, decided)
            if any(name in flags for name in ARCHIVE_EXPORTS):
                # IREE exports only globals, and it is hoisting that would have made them.
                outline_weights(module, everything=True)
            mlir_io.save(module, rewritten)
    return Plan(
        model=label, policy=policy.name, flags=flags.words, analysis=analysis, entries=entries
    )


def _names(workspace: Workspace, configuration: Configuration) -> Names:
    with mlir_io.opened(workspace.source.path, workspace.source.label) as module:
        return imported_names(configuration.ours) | dict(find_names(module))


def _tiled(candidate: Candidate) -> Candidate:
    """A matmul that is tiled later would lose its tiling if its weight had another type."""
    uses = tuple(
        replace(use, packed=True, fusable=False) if use.consumer is Consumer.MATMUL else use
        for use in candidate.uses
    )
    return replace(candidate, uses=uses)
