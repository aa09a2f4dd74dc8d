"""Makes a report: compiles under each policy, measures side by side, and accounts for the bytes."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from hoistcheck.analysis.records import Precision, Storage, Stored
from hoistcheck.artifacts.archives import read_archive
from hoistcheck.artifacts.module import CompiledModule, read_module
from hoistcheck.pipeline.building import Build, build
from hoistcheck.pipeline.fallback import fallback_notes
from hoistcheck.pipeline.several_cpus import SeveralCpus
from hoistcheck.pipeline.workspace import Workspace
from hoistcheck.policy.model import Policy
from hoistcheck.profiling.profiler import Recorder
from hoistcheck.reporting.model.accounting import weight_rows
from hoistcheck.reporting.model.comparing import with_agreements
from hoistcheck.reporting.model.estimating import with_estimates
from hoistcheck.reporting.model.parameters import list_parameters, own_archives, with_own_archives
from hoistcheck.reporting.model.profile_report import with_profiles
from hoistcheck.reporting.model.records import BuildReport, Chain, Choice, Report
from hoistcheck.runtime.inputs import plan_call
from hoistcheck.runtime.measuring import Outcome, Subject, measure_side_by_side
from hoistcheck.runtime.options import ParameterFile, RunOptions
from hoistcheck.runtime.records import Measurement
from hoistcheck.runtime.workloads import asked_workloads, list_workloads
from hoistcheck.support.errors import InputError
from hoistcheck.support.files import read_head
from hoistcheck.support.units import format_size
from hoistcheck.toolchain.flags import TARGET_CPU, Flags
from hoistcheck.verify.builds import require_reference
from hoistcheck.verify.tolerances import default_tolerance
from hoistcheck.version import tool_versions

_log = logging.getLogger(__name__)
_WHOLE_MODULE = {
    "compile-to": "end",
    "compile-mode": "std",
    "output-format": "vm-bytecode",
}


@dataclass(frozen=True)
class Compiled:
    """One policy's module, in the workspace's folder."""

    policy: str
    build: Build
    module: CompiledModule
    archives: tuple[ParameterFile, ...]
    """Those that it needs beside the user's."""


def make_report(
    workspace: Workspace,
    policies: Sequence[Policy],
    options: RunOptions,
    *,
    arguments: Sequence[str] = (),
    tolerance: float | None = None,
    reference: bool = False,
    run: bool = True,
    profile: bool = False,
) -> Report:
    """Returns the report. `arguments` are hoistcheck's own options that the model needs."""
    if tolerance is not None and not (math.isfinite(tolerance) and tolerance >= 0):
        raise InputError(f"the tolerance is {tolerance}. Give 0 or more, such as 0.01.")
    if reference:
        require_reference(workspace.source, run=run)
    if profile and isinstance(workspace, SeveralCpus):
        raise InputError("a profile is of one CPU's code. Give one --cpu.")
    compiled = compile_all(workspace, policies, options)
    report = measure_all(
        workspace,
        compiled,
        options,
        tolerance=tolerance,
        reference=reference,
        run=run,
        profile=profile,
    )
    if not isinstance(workspace, SeveralCpus):
        return replace(report, arguments=(*arguments, *workspace.flags))
    names = [cpu.name for cpu in workspace.cpus]
    note = (
        f"The module is for {', '.join(names)}, and under stock only for {names[0]}. The decisions "
        f"are those for the CPU that this machine chooses, or else for {names[0]}."
    )
    return replace(
        report,
        arguments=(
            *arguments,
            *(f"--cpu={n}" for n in names),
            *workspace.flags.without(TARGET_CPU),
        ),
        builds=tuple(replace(each, notes=(*each.notes, note)) for each in report.builds),
    )


def compile_all(
    workspace: Workspace, policies: Sequence[Policy], options: RunOptions
) -> list[Compiled]:
    """Compiles under each policy, having first checked what can be checked without that."""
    names = [policy.name for policy in policies]
    if not names or len(set(names)) < len(names):
        raise InputError(f"a report needs different policies, not {', '.join(names) or 'none'}.")
    for flags in (workspace.flags, *(Flags(policy.flags) for policy in policies)):
        _require_whole_module(flags)
    for file in options.parameters:
        read_archive(file.path)
    for given in (each for workload in asked_workloads(options) for each in workload.inputs):
        if isinstance(given.source, Path) and not given.source.is_fifo():
            read_head(given.source, "NumPy array")
    compiled = []
    for number, policy in enumerate(policies, 1):
        _log.info("build %d of %d: %s", number, len(policies), policy.name)
        folder = workspace.folder / f"build-{number}"
        folder.mkdir(exist_ok=True)
        own = with_own_archives(workspace, policy, folder)
        built = build(*own, folder / "module.vmfb", observe=True)
        module = replace(read_module(built.output), label=workspace.source.label)
        if module.functions and number == 1:
            for workload in list_workloads(module, options):
                plan_call(module, workload)  # A mistake need not wait for the other builds.
        archives = own_archives(module, Flags(built.flags), options.parameters)
        compiled.append(Compiled(policy.name, built, module, archives))
    return compiled


def measure_all(
    workspace: Workspace,
    compiled: Sequence[Compiled],
    options: RunOptions,
    *,
    tolerance: float | None = None,
    reference: bool = False,
    run: bool = True,
    profile: bool = False,
) -> Report:
    """Measures the modules, or estimates what cannot be measured here, and compares outputs."""
    source = workspace.source
    recorders = [Recorder(options.timeout) for _ in compiled]
    subjects = [
        Subject(each.build.output, each.archives, f"{source.label} under {each.policy}")
        for each in compiled
    ]
    if profile:
        pairs = zip(subjects, recorders, strict=True)
        subjects = [replace(each, after_sample=recorder.after_sample) for each, recorder in pairs]
    outcomes = measure_side_by_side(
        subjects, options, outputs=True, run=run, needs_parameters=False
    )
    builds = [_describe(workspace, *pair, options) for pair in zip(compiled, outcomes, strict=True)]
    if profile:
        made = [(each.build, each.module) for each in compiled]
        builds = with_profiles(workspace, builds, made, recorders, options)
    loosest = tolerance
    if tolerance is None:
        plans = [each.build.plan for each in compiled if each.build.plan]
        precisions = [each for plan in plans for each in plan.analysis.precisions]
        tolerance = loosest = default_tolerance(precisions)
        if source.reference_rounds:
            loosest = default_tolerance([*precisions, Precision.INTEGER])
    builds = with_agreements(source, builds, outcomes, tolerance, loosest if reference else None)
    chains: dict[str, Chain] = {}
    for each in compiled:
        chains |= {chain.id: chain for chain in _chains(each.build) if chain.id not in chains}
    return Report(
        versions=tool_versions() | {"iree-compile": workspace.compiler.version},
        model=source.label,
        tolerance=tolerance,
        builds=tuple(builds),
        candidates=tuple(chains.values()),
    )


def _require_whole_module(flags: Flags) -> None:
    partial = [name for name, whole in _WHOLE_MODULE.items() if flags.value(name, whole) != whole]
    if flags.is_on("split-input-file"):
        partial.append("split-input-file")
    if flags.phase("compile-from", "start") > Flags().phase("compile-from", "preprocessing"):
        partial.append("compile-from")
    if partial:
        raise InputError(f"a report compiles a whole model to one .vmfb. Remove --{partial[0]}.")


def _describe(
    workspace: Workspace, compiled: Compiled, outcome: Outcome, options: RunOptions
) -> BuildReport:
    built, measured = compiled.build, outcome.measurement
    assert built.plan and built.stored is not None
    estimated = measured.load_bytes is None
    if estimated:
        measured = with_estimates(workspace, built, compiled.module, measured, options)
    measured = _with_variables(measured, built.stored)
    parameters = list_parameters(compiled.module, measured.archives, Flags(built.flags))
    rows = weight_rows(measured, built.plan, built.stored, parameters)

    def lasting(path: str) -> str:
        return Path(path).name if Path(path).is_relative_to(workspace.folder) else path

    figures: dict[str, Any] = {
        field.name: getattr(measured, field.name) for field in fields(Measurement)
    } | {
        "module": lasting(measured.module),
        "archives": tuple(replace(each, path=lasting(each.path)) for each in measured.archives),
        "rows": rows,
        "notes": (*measured.notes, *fallback_notes(built.plan)),
    }
    return BuildReport(
        **figures,
        policy=compiled.policy,
        flags=tuple(word.replace(f"{built.output.parent}/", "") for word in built.flags),
        weight_bytes=sum(row.source_bytes for row in rows),
        estimated=estimated,
        decisions=tuple(
            Choice(
                id=entry.candidate.id,
                placement=entry.decision.placement,
                rule=entry.decision.rule,
                reason=str(entry.decision.reason),
                net_bytes=entry.decision.net_bytes,
            )
            for entry in built.plan.placed
        ),
    )


def _with_variables(measured: Measurement, stored: Sequence[Stored]) -> Measurement:
    """A module's mutable globals are state too."""
    held = sum(each.bytes for each in stored if each.mutable and each.storage is Storage.LOAD)
    if not held:
        return measured
    note = (
        f"{format_size(held)} of the state is in the module's variables, and among its constants."
    )
    return replace(
        measured,
        state_bytes=held + (measured.state_bytes or 0),
        workloads=tuple(
            replace(each, state_bytes=held + (each.state_bytes or 0)) for each in measured.workloads
        ),
        notes=(*measured.notes, note),
    )


def _chains(built: Build) -> list[Chain]:
    assert built.plan
    return [
        Chain(
            id=candidate.id,
            name=candidate.name,
            function=candidate.function,
            source_type=candidate.source_type,
            source_bytes=candidate.source_bytes,
            result_type=candidate.result_type,
            result_bytes=candidate.result_bytes,
            steps=candidate.chain,
        )
        for candidate in built.plan.analysis.candidates
        if not candidate.is_root
    ]
