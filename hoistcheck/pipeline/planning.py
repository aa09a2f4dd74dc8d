"""From a model to a plan, and from a plan to the rewritten IR."""

import logging
from dataclasses import replace
from pathlib import Path

from hoistcheck.analysis.candidates import describe_candidates
from hoistcheck.analysis.expressions import Expressions
from hoistcheck.analysis.records import Analysis, Candidate, Placement, Reason
from hoistcheck.analysis.stock.attribution import with_observed_stock
from hoistcheck.analysis.stock.inventory import take_inventory
from hoistcheck.analysis.stock.prediction import hoist_without_evaluating
from hoistcheck.analysis.weights import describe_weights
from hoistcheck.enforce.ordering import MARK, functions_to_order
from hoistcheck.enforce.rewriting import carry_out
from hoistcheck.expr.errors import UnsupportedError
from hoistcheck.ir import mlir, mlir_io
from hoistcheck.ir.graph import Node
from hoistcheck.ir.outlining import outline_weights
from hoistcheck.methods.base import EmitError
from hoistcheck.methods.matching import Barred, Matches
from hoistcheck.pipeline.archives import imported_names
from hoistcheck.pipeline.configuration import Configuration, configure
from hoistcheck.pipeline.retrying import RewriteError
from hoistcheck.pipeline.workspace import Workspace
from hoistcheck.policy.model import Policy
from hoistcheck.policy.plan import Decision, Entry, Plan
from hoistcheck.policy.planning import choose_again, choose_for_stored, decide
from hoistcheck.policy.stored_uses import is_kept_as_it_is, without_bypassed
from hoistcheck.support.errors import InputError, ToolError
from hoistcheck.support.files import atomic_output
from hoistcheck.toolchain import targets
from hoistcheck.toolchain.flags import ARCHIVE_EXPORTS, PHASES, Flags, Stage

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
    lowered = workspace.as_stock().lowered(flags)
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
    barred: Barred | None = None,
) -> Plan:
    """Analyses the model and decides.

    `stock` is stock's IR after its last hoisting run. The IR that carries the plan out is saved to
    `rewritten`.
    """
    flags, label = configuration.ours, workspace.source.label
    path = workspace.source.path if as_is else workspace.lowered(flags)
    names = imported_names(flags) | dict(workspace.names)
    observed = None
    if stock:
        with mlir_io.opened(stock) as module:
            observed = take_inventory(module, {})
    with workspace.weights_on_disk(), mlir_io.opened(path, label if as_is else None) as module:
        hoisting = flags.hoisting
        expressions = Expressions(
            module, names, hoisting.threshold, as_is=as_is, foldable=hoisting.foldable
        )
        target = targets.target_of(mlir_io.printed_devices(module), flags)
        matches = Matches(expressions, target, barred or {})
        records = matches.add(describe_candidates(expressions, hoisting))
        weights = {} if as_is else describe_weights(expressions, tiles_late=hoisting.tiles_late)
        analysis = Analysis(
            weights=tuple(weights.values()),
            candidates=tuple(records.values()),
            roots=tuple(dict.fromkeys(expressions.roots.values())),
            target=target.kind,
            threshold=hoisting.threshold,
            precisions=frozenset(expressions.roundings.values()),
        )
        if observed is not None:
            analysis = with_observed_stock(analysis, observed)
        decided = dict(zip(records, decide(analysis, policy), strict=True))
        decided |= _from_stored_values(decided, matches, analysis, policy)
        direct = {} if policy.is_stock else _direct(decided, weights, matches, analysis, policy)
        entries = tuple(without_bypassed(list(decided.values())))
        decided = dict(zip(decided, entries, strict=True))
        analysis = replace(analysis, candidates=tuple(entry.candidate for entry in entries))
        plan = Plan(
            model=label,
            policy=policy.name,
            flags=flags.words,
            analysis=analysis,
            entries=entries,
            direct=tuple(direct.values()),
        )
        if rewritten:
            module.attributes[MARK] = mlir.BoolAttr.get(bool(functions_to_order(plan)))
            try:
                carry_out(matches, decided, direct)
            except (EmitError, UnsupportedError) as error:
                raise RewriteError(plan, _own_fault(error), "its rewrite failed") from None
            if any(name in flags for name in ARCHIVE_EXPORTS):
                # IREE exports only globals, and it is hoisting that would have made them.
                outline_weights(module, everything=True)
            mlir_io.save(module, rewritten)
    return plan


def _own_fault(error: Exception) -> ToolError:
    return ToolError(
        "one of hoistcheck's own rewrites failed. Please report it; until then, put "
        f'`widen = "compiler"` in the policy. The cause: {error}'
    )


def _from_stored_values(
    decided: dict[Node, Entry], matches: Matches, analysis: Analysis, policy: Policy
) -> dict[Node, Entry]:
    """Matches and chooses again where a chain turns out to start at a value that is stored."""
    stored = {node for node, entry in decided.items() if entry.decision.stored}
    below = {decided[node].candidate.id for node in stored}
    affected = {}
    for node, entry in decided.items():
        if not below.isdisjoint(entry.candidate.sources):
            below.add(entry.candidate.id)
            if entry.decision.widening:
                affected[node] = entry.candidate
    again = [Entry(c, decided[node].decision) for node, c in matches.add(affected, stored).items()]
    return dict(zip(affected, choose_again(analysis, policy, again), strict=True)) if again else {}


def _direct(
    decided: dict[Node, Entry],
    weights: dict[Node, Candidate],
    matches: Matches,
    analysis: Analysis,
    policy: Policy,
) -> dict[Node, Entry]:
    """Matches and chooses for the tensors that a contraction reads as they are stored."""
    as_root = Decision(Placement.FOLD, "default", Reason.ROOT)
    kept = {node: Entry(candidate, as_root) for node, candidate in weights.items()}
    kept |= {node: entry for node, entry in decided.items() if is_kept_as_it_is(entry)}
    answered = []
    for node, entry in kept.items():
        loaded = entry.decision.placement is Placement.LOAD
        placement = Placement.LOAD if loaded else Placement.FOLD
        answered.append(Entry(matches.add_stored(node, entry.candidate, placement), entry.decision))
    return dict(zip(kept, choose_for_stored(analysis, policy, answered), strict=True))
