"""Brings a report that an earlier release saved up to date. No other code knows its forms."""

from dataclasses import replace
from typing import Any

from hoistcheck.artifacts.records import Port
from hoistcheck.reporting.model.records import BuildReport, Report
from hoistcheck.runtime.records import WorkloadReport


def upgrade(report: Report, document: dict[str, Any]) -> Report:
    """Returns the report that was read from `document`, as this release would have saved it."""
    pairs = zip(report.builds, document["builds"], strict=True)
    builds = (build if "workloads" in saved else _with_workload(build) for build, saved in pairs)
    return replace(report, builds=tuple(builds))


def _with_workload(build: BuildReport) -> BuildReport:
    """The first reports had one call, whose figures were the build's own."""
    assumed = any(note.startswith("Dynamic sizes were taken as 1.") for note in build.notes)
    workload = WorkloadReport(
        name=build.function or "",
        function=build.function or "",
        inputs=build.inputs,
        assumed_sizes=assumed,
        scratch_bytes=build.scratch_bytes,
        latency_seconds=build.latency_seconds,
        samples=build.samples,
        ports=tuple(_port(index, text, assumed) for index, text in enumerate(build.inputs)),
    )
    return replace(build, workloads=(workload,))


def _port(index: int, text: str, assumed: bool) -> Port:
    """Those reports do not tell which sizes were dynamic, so each that may have been is."""
    sizes = [int(word) for word in text.split("x") if word.isdecimal()]
    element = text.split("x", len(sizes))[-1]
    shape = tuple(size if assumed and size != 1 else None for size in sizes)
    return Port(f"input{index}", "tensor", element, shape)
