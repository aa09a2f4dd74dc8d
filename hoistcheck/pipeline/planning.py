"""From a model to a plan, and from a plan to the rewritten IR."""

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from hoistcheck.analysis.candidates import describe_candidates
from hoistcheck.analysis.expressions import Expressions
from hoistcheck.analysis.records import Analysis, Placement, Precision
from hoistcheck.analysis.stock.attribution import with_observed_stock
from hoistcheck.analysis.stock.inventory import take_inventory
from hoistcheck.analysis.stock.prediction import hoist_without_evaluating
from hoistcheck.codegen.instruction_sets import instruction_set_for
from hoistcheck.codegen.schedules import Tile
from hoistcheck.enforce.ordering import MARK, functions_to_order
from hoistcheck.enforce.rewriting import carry_out
from hoistcheck.expr.errors import UnsupportedError
from hoistcheck.fusion.launches import Request
from hoistcheck.fusion.planner import plan_kernels
from hoistcheck.fusion.weights import KernelWeight
from hoistcheck.ir import mlir, mlir_io
from hoistcheck.ir.graph import Node
from hoistcheck.ir.outlining import outline_weights
from hoistcheck.methods.base import Choice, EmitError
from hoistcheck.methods.matching import Barred, Matches
from hoistcheck.methods.settings import Activations
from hoistcheck.pipeline.archives import imported_names
from hoistcheck.pipeline.configuration import Configuration, configure
from hoistcheck.pipeline.fallback import with_fallbacks
from hoistcheck.pipeline.retrying import RewriteError
from hoistcheck.pipeline.workspace import Workspace
from hoistcheck.policy.model import Policy
from hoistcheck.policy.plan import Entry, Plan
from hoistcheck.policy.planning import decide
from hoistcheck.support.errors import InputError, ToolError
from hoistcheck.support.files import atomic_output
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
    target, observed = workspace.target(flags), None
    if stock:
        with mlir_io.opened(stock) as module:
            observed = take_inventory(module, {})
    with workspace.weights_on_disk(), mlir_io.opened(path, label if as_is else None) as module:
        hoisting = flags.hoisting
        expressions = Expressions(
            module, names, hoisting.threshold, as_is=as_is, foldable=hoisting.foldable
        )
        matches = Matches(
            expressions, describe_candidates(expressions, hoisting), target, barred or {}
        )
        analysis = Analysis(
            candidates=tuple(matches.candidates.values()),
            roots=tuple(dict.fromkeys(expressions.roots.values())),
            target=target.kind,
            threshold=hoisting.threshold,
            precisions=frozenset(expressions.roundings.values()),
        )
        if observed is not None:
            analysis = with_observed_stock(analysis, observed)
        entries = with_fallbacks(decide(analysis, policy), barred or {})
        formats = {each.activations for entry in entries for each in entry.decision.widening}
        if Activations.INT8 in formats:
            analysis = replace(analysis, precisions=analysis.precisions | {Precision.INTEGER})
        plan = Plan(
            model=label, policy=policy.name, flags=flags.words, analysis=analysis, entries=entries
        )
        decided = dict(zip(matches.candidates, entries, strict=True))
        stored = {node: entry for node, entry in decided.items() if entry.decision.stored}
        choices, requests = _chosen(expressions, matches, decided)
        requests = [replace(each, simulates=policy.simulates) for each in requests]
        isa, kernels = instruction_set_for(target), None
        if isa and requests:
            try:
                kernels = plan_kernels(expressions.graph, isa, requests, stored)
            except UnsupportedError as error:
                fault = _own_fault(error)
                raise (RewriteError(plan, fault, str(error)) if rewritten else fault) from None
            planned = tuple(launch.plan for launch in kernels.launches)
            plan = replace(plan, kernels=planned, left_to_iree=tuple(kernels.left_to_iree))
        if rewritten:
            module.attributes[MARK] = mlir.BoolAttr.get(bool(functions_to_order(plan)))
            try:
                carry_out(expressions, stored, choices, kernels)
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


def _chosen(
    expressions: Expressions, matches: Matches, decided: Mapping[Node, Entry]
) -> tuple[list[Choice[object]], list[Request]]:
    """Returns the matches that the plan chose, and a request for each that is for a kernel.

    They are in program order. One that may replace its consumer follows the op's other inputs.
    A look-up that reads a kernel's panels needs no method.
    """
    uses = [
        (read, entry, widening)
        for node, entry in decided.items()
        for read, widening in zip(
            expressions.reads.get(node, ()), entry.decision.widening, strict=False
        )
    ]
    readers = Counter((read.node, widening.method) for read, _, widening in uses)
    inline = {read for read, entry, _ in uses if entry.decision.read_at is Placement.INLINE}
    choices, requests = [], []
    for read, entry, widening in uses:
        candidate, method = entry.candidate, widening.method
        site, found = matches.of(read, entry.decision.read_at, method)
        shared = readers[read.node, method] > 1
        choices.append(Choice(method, site, found, candidate, widening.panels, shared))
        if isinstance(found, KernelWeight):
            tile = Tile.parse(widening.tile) if widening.tile else None
            weight = replace(found, look_ups=tuple(filter(inline.__contains__, found.look_ups)))
            rounds = widening.activations is Activations.INT8
            requests.append(Request(weight, tile, candidate.id, site.use.id, rounds))
    in_panels = {read for request in requests for read in request.weight.look_ups}
    choices = [choice for choice in choices if choice.site.read not in in_panels]
    choices.sort(key=lambda each: (each.site.read.op.position, each.site.may_replace_consumer))
    return choices, requests
