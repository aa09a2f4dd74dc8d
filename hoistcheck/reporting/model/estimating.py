"""The memory of a build that was not counted, read from the compiler's IR."""

import logging
from dataclasses import replace

from hoistcheck.artifacts.module import CompiledModule
from hoistcheck.pipeline.building import Build
from hoistcheck.pipeline.workspace import Workspace
from hoistcheck.runtime.estimates import estimate_calls
from hoistcheck.runtime.inputs import plan_call
from hoistcheck.runtime.options import RunOptions
from hoistcheck.runtime.records import Measurement
from hoistcheck.runtime.trials import UNCOUNTED
from hoistcheck.runtime.workloads import describe_workload, list_workloads, notes_on
from hoistcheck.toolchain.flags import Flags, Stage

_log = logging.getLogger(__name__)


def with_estimates(
    workspace: Workspace,
    built: Build,
    module: CompiledModule,
    measured: Measurement,
    options: RunOptions,
) -> Measurement:
    """Takes a build's IR on to the stream phase, where its allocations can be read."""
    assert built.ir and built.plan
    _log.info("estimating memory under %s", built.plan.policy)
    notes = [note for note in measured.notes if note != UNCOUNTED]
    notes.append("Load and scratch bytes are estimates from the compiler's IR.")
    workloads = list_workloads(module, options) if module.functions else []
    plans = [plan_call(module, workload) for workload in workloads]
    path = workspace.stage(
        Stage.OBSERVE, built.ir, Flags(built.flags), "dispatch-creation", "stream"
    )
    calls = [(plan.function.name, plan.shapes) for plan in plans]
    found = estimate_calls(path, workspace.source.label, calls)
    described = [describe_workload(options, *pair) for pair in zip(workloads, plans, strict=True)]
    reports = tuple(
        replace(report, scratch_bytes=estimate.scratch_bytes)
        for report, estimate in zip(measured.workloads or described, found, strict=False)
    )
    notes += [
        note for each, plan in zip(described, plans, strict=True) for note in notes_on(each, plan)
    ]
    notes += [note for estimate in found for note in estimate.notes]
    constants = measured.embedded_bytes + (measured.parameter_bytes or 0) + found[0].load_bytes
    known = [each.scratch_bytes for each in found if each.scratch_bytes is not None]
    scratch = max(known) if len(known) == len(found) else None
    return replace(
        measured,
        load_bytes=found[0].load_bytes,
        scratch_bytes=scratch,
        constants_bytes=constants,
        footprint_bytes=None if scratch is None else constants + scratch,
        state_bytes=max((each.state_bytes or 0 for each in reports), default=None),
        workloads=reports,
        notes=tuple(dict.fromkeys(notes)),
    )
