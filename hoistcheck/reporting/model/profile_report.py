"""Adds each build's profile to a report."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from hoistcheck.artifacts.module import CompiledModule
from hoistcheck.pipeline.building import Build
from hoistcheck.pipeline.workspace import Workspace
from hoistcheck.profiling.peak import measure_peak
from hoistcheck.profiling.profiler import Recorder, profile_build
from hoistcheck.profiling.records import Peak, Profile
from hoistcheck.reporting.model.records import BuildReport
from hoistcheck.runtime.options import RunOptions
from hoistcheck.support.errors import ToolError

_log = logging.getLogger(__name__)
_FAITHFUL = 0.8, 1.25
"""The ratios of a profiled call to a plain one that need no note."""


def with_profiles(
    workspace: Workspace,
    reports: Sequence[BuildReport],
    builds: Sequence[tuple[Build, CompiledModule]],
    recorders: Sequence[Recorder],
    options: RunOptions,
) -> list[BuildReport]:
    """Returns the builds' reports with their rows of time and scratch."""

    @cache
    def peak(driver: str) -> Peak:
        _log.info("measuring this machine's peak rates")
        return measure_peak(workspace.compiler, driver, workspace.folder, options.timeout)

    found = []
    for report, (built, _), recorder in zip(reports, builds, recorders, strict=True):
        if report.workloads:
            _log.info("profiling %s", report.policy)
            profile = profile_build(workspace, built, report, recorder.calls)
            report = _with_profile(report, profile, recorder.obstacle)
        try:
            if report.driver and report.time_rows:
                report = replace(report, peak=peak(report.driver))
        except ToolError as error:
            cause = str(error).partition("\n")[0]
            report = replace(report, notes=(*report.notes, f"The peak rates are unknown: {cause}"))
        found.append(report)
    return found


def _with_profile(report: BuildReport, profile: Profile, obstacle: str) -> BuildReport:
    notes = [*report.notes, *profile.notes]
    if obstacle:
        notes.append(f"There is no time by layer, because {obstacle}.")
    if profile.time_rows and report.latency_seconds:
        ratio = sum(row.seconds for row in profile.time_rows) / report.latency_seconds.median
        if not _FAITHFUL[0] <= ratio <= _FAITHFUL[1]:
            notes.append(
                f"A profiled call took {ratio:.2f} times as long as a plain one. The machine may "
                "be busy, or the call too short to profile: read the time rows as shares."
            )
    return replace(
        report,
        time_rows=profile.time_rows,
        scratch_rows=profile.scratch_rows,
        timeline=profile.timeline,
        notes=tuple(notes),
    )
