"""Finishes a module for a GPU. Dispatches that IREE gets wrong or fails on get our kernels."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from hoistcheck.analysis.records import Placement, Stored
from hoistcheck.frontend.base import Source
from hoistcheck.frontend.refusals import Refusal, describe
from hoistcheck.gpu.serving import Served, Unserved, serve
from hoistcheck.ir import mlir_io
from hoistcheck.pipeline.retrying import RewriteError
from hoistcheck.pipeline.workspace import Workspace
from hoistcheck.policy.plan import Plan
from hoistcheck.support.compiler_messages import is_blamed, places_of_errors
from hoistcheck.support.errors import InputError
from hoistcheck.toolchain.compiler import CompilerError
from hoistcheck.toolchain.targets import gpu_of

_log = logging.getLogger(__name__)


def finish_for_gpu(
    workspace: Workspace,
    ir: Path,
    finish: Callable[[Path], None],
    plan: Plan | None,
    stored: Sequence[Stored],
) -> None:
    """Calls `finish` on IR at the end of dispatch creation, and again while that can help.

    First the dispatches that an error names get kernels, and if that is not enough, all do.
    """
    served, path = with_kernels(workspace, ir)
    _require_served(workspace.source, served.unserved, plan, stored)
    blamed: str | None = ""
    while True:
        try:
            finish(path)
            return
        except CompilerError as error:
            failure, before = error, served.count
        if failure.ended.killed or blamed is None or not served.left:
            raise _explained(workspace.source, failure)
        blamed += places_of_errors(failure.ended.stderr.decode(errors="replace"))
        served, path = with_kernels(workspace, ir, blamed)
        if served.count == before:
            blamed, (served, path) = None, with_kernels(workspace, ir, None)
        if served.count == before:
            raise _explained(workspace.source, failure)
        _log.info("IREE failed on a dispatch, so %d more get our kernels", served.count - before)


def with_kernels(workspace: Workspace, ir: Path, blamed: str | None = "") -> tuple[Served, Path]:
    """Returns IR with the kernels that it needs. `blamed` has the places at which IREE failed.

    With None, every dispatch gets kernels that can.
    """
    label = workspace.source.label if ir == workspace.source.path else ""
    output, served = workspace.path_for("kernels", ir.name), Served()
    with mlir_io.opened(ir, label) as module:
        if gpu := gpu_of(mlir_io.printed_devices(module)):
            served = serve(module, gpu, lambda place: blamed is None or is_blamed(place, blamed))
        if served.count:
            mlir_io.save(module, output)
    del module
    mlir_io.release_memory()
    return served, output if served.count else ir


def _require_served(
    source: Source, unserved: Sequence[Unserved], plan: Plan | None, stored: Sequence[Stored]
) -> None:
    """IREE may get such a dispatch wrong. It can stay only if stock IREE would have it too."""
    if not unserved:
        return
    refusals = [_refusal(source, each.place, each.cause) for each in unserved]
    advice = "Name a GPU that has the type, as with --iree-vulkan-target, or replace these."
    error = InputError(f"{source.label}: {describe(refusals, advice)}")
    keys = {key for each in unserved for key in each.weights}
    names = {each.name for each in stored if each.key in keys}
    uses = [
        use.id
        for entry in (plan.entries if plan else ())
        if entry.decision.read_at is Placement.INLINE
        and names & {entry.candidate.name, *(root.name for root in entry.candidate.roots)}
        for use, _ in entry.choices
    ]
    if plan and uses:
        raise RewriteError(plan, error, next(e.cause for e in unserved if e.weights), uses)
    if source.imported:
        raise error


def _explained(source: Source, error: CompilerError) -> CompilerError:
    """Names the nodes at which there are errors."""
    places = places_of_errors(error.ended.stderr.decode(errors="replace"))
    if not (names := [name for name in source.operators if is_blamed(name, places)]):
        return error
    refusals = [_refusal(source, name, "IREE fails on it for this GPU") for name in names]
    again = str(error).rpartition("\n")[2]
    explained = CompilerError(f"{source.label}: {describe(refusals)}\n{again}", error.ended)
    explained.status = InputError.status
    return explained


def _refusal(source: Source, place: str, cause: str) -> Refusal:
    if place in source.operators:
        return Refusal(f"node {place!r}", source.operators[place], cause)
    return Refusal(place or "the module", "a dispatch", cause)
