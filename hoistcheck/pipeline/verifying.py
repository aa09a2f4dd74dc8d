"""Runs a new module beside its source's runtime, before it is written."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from hoistcheck.analysis.records import Precision
from hoistcheck.artifacts.module import read_module
from hoistcheck.artifacts.records import ParameterFile
from hoistcheck.pipeline import trying
from hoistcheck.pipeline.tracing import Compile, Tracer
from hoistcheck.pipeline.trying import Tried, UnverifiableError
from hoistcheck.pipeline.workspace import Workspace
from hoistcheck.policy.model import Policy
from hoistcheck.policy.plan import Plan
from hoistcheck.support import workers
from hoistcheck.support.errors import CheckError, HoistcheckError, InputError
from hoistcheck.support.units import format_size
from hoistcheck.toolchain.flags import ARCHIVE_EXPORTS, Flags, scoped_path
from hoistcheck.verify.records import Verification
from hoistcheck.verify.tolerances import default_tolerance

_log = logging.getLogger(__name__)
_LEAST_TOLERANCE = 1e-3
"""A larger difference is traced, which takes another compilation."""
_MEMORY_PER_BYTE = 4
"""The module holds the weights once, and the reference up to three times."""
_LEAST_SECONDS = 20
_LONG_SECONDS = 60
_UNSTABLE = "the reference's own outputs move far if its inputs are rounded otherwise"


@dataclass(frozen=True)
class Built:
    """A module that is still a draft."""

    workspace: Workspace
    policy: Policy
    plan: Plan | None
    flags: Flags
    path: Path
    seconds: float
    """How long it took to compile."""


def verify(built: Built, compile: Compile) -> Verification:
    """Raises CheckError if a module disagrees with its source."""
    workspace, plan = built.workspace, built.plan
    source, runtime = workspace.source, workspace.source.frontend.reference
    precisions = [
        *(plan.analysis.precisions if plan else ()),
        *[Precision.INTEGER] * source.reference_rounds,
    ]
    tolerance = max(default_tolerance(precisions), _LEAST_TOLERANCE)
    rounded = plan.rounding if plan else ""
    try:
        calls = _try(built, tolerance)
        for each in calls:
            if each.failure:
                raise _wrong(
                    workspace,
                    f"fails on inputs of {_shapes(each)} that {runtime} takes: {each.failure}",
                )
        compared = [
            (each.comparison, each) for each in calls if each.comparison and each.comparison.outputs
        ]
        untried = next((each.untried for each in calls if each.untried), "")
        if not compared:
            random = f"its outputs are random, from node {calls[0].left_out!r} on"
            raise UnverifiableError(untried or random)
        comparison, worst = max(
            compared, key=lambda pair: float("inf") if pair[0].error is None else pair[0].error
        )
        summary = comparison.summary.partition(";")[0]
        if not comparison.passed:
            rounds = source.reference_rounds or bool(rounded)
            tracer = Tracer(workspace, built.policy, compile, worst, rounds)
            if built.seconds > _LONG_SECONDS and tracer.is_noise():
                raise UnverifiableError(
                    f"{summary}. But {_UNSTABLE}, and tracing would take another long compilation"
                )
            _log.info("beside %s, %s. Tracing that", runtime, summary)
            if fault := _traced(tracer):
                raise _wrong(
                    workspace,
                    f"disagrees with {runtime} on inputs of {_shapes(worst)}: {summary}. "
                    f"On that runtime's own values, {fault}",
                )
            if rounded and comparison.error is not None:
                summary = replace(comparison, tolerance=comparison.error).summary
            summary = f"each layer is right on its values. By rounding or ties, {summary}"
        if untried:
            raise UnverifiableError(f"some of its calls are right, and for another, {untried}")
    except UnverifiableError as error:
        return Verification(verified=False, summary=f"not verified: {str(error).rstrip('.')}")
    count = f" in {len(calls)} calls" if len(calls) > 1 else ""
    rest = (
        f", leaving out those that node {worst.left_out!r} makes random" if worst.left_out else ""
    )
    rest += f", as {rounded}" if rounded else ""
    return Verification(
        verified=True,
        error=comparison.error,
        summary=f"verified against {runtime}{count}: {summary}{rest}",
    )


def _try(built: Built, tolerance: float) -> list[Tried]:
    workspace, source, flags = built.workspace, built.workspace.source, built.flags
    if not (source.frontend.original and source.original):
        raise UnverifiableError(source.frontend.unverifiable)
    try:
        module = replace(read_module(built.path, quickly=True), label="the module")
    except InputError:
        raise UnverifiableError("the output is not a module that can be run") from None
    needed = _MEMORY_PER_BYTE * sum(
        each.stat().st_size for each in (source.original, *source.data_files)
    )
    if needed > psutil.virtual_memory().available:
        raise UnverifiableError(f"that could take {format_size(needed)}, more than is free")
    exports = (scoped_path(value) for name in ARCHIVE_EXPORTS for value in flags.values(name))
    archives = [ParameterFile(file, scope) for scope, file in exports if file.exists()]
    job = f"{trying.__name__}:try_module", source, module, archives, tolerance
    try:
        calls: list[Tried] = workers.call(
            *job,
            timeout=max(built.seconds, _LEAST_SECONDS),
            memory=psutil.virtual_memory().available,
            fork=True,
        ).value
    except workers.WorkerError as error:
        ended = error.ended
        who = "the module" if error.sent[-1:] == [trying.MODULE] else source.frontend.reference
        if who == "the module" and not (
            error.raised or ended.timed_out or ended.killed or ended.out_of_memory
        ):
            raise _wrong(workspace, f"{ended.ending} when it was run") from None
        raise UnverifiableError(
            f"{who} {f'failed ({error.raised})' if error.raised else ended.ending}"
        ) from None
    return calls


def _traced(tracer: Tracer) -> str | None:
    try:
        return tracer.fault()
    except UnverifiableError:
        raise
    except HoistcheckError as error:
        cause = str(error).partition("\n")[0].rstrip(".:")
        untraced = f"no layer could be tried by itself ({cause})"
        if tracer.is_noise():
            raise UnverifiableError(f"{_UNSTABLE}, and {untraced}") from None
        return untraced


def _shapes(tried: Tried) -> str:
    shapes: Sequence[str] = [str(list(each.shape)) for each in tried.inputs]
    return ", ".join(shapes[:3]) + " and more" * (len(shapes) > 3)


def _wrong(workspace: Workspace, what: str) -> CheckError:
    source = workspace.source
    advice = "Please report this." if source.options.prepare else "Leave out --no-prepare."
    return CheckError(
        f"the module of {source.label} {what}. Nothing was written. {advice} "
        "--no-verify writes the module as it is."
    )
