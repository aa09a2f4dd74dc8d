"""One module under its workloads: taking its samples, and making a measurement of them."""

import sys
from collections.abc import Callable
from dataclasses import astuple, dataclass, field, replace
from statistics import median_low
from typing import Any

from numpy.typing import NDArray

from hoistcheck.artifacts.module import CompiledModule
from hoistcheck.artifacts.parameters import by_parameter
from hoistcheck.artifacts.runtime_tools import worker_complaint
from hoistcheck.runtime import host, operands
from hoistcheck.runtime.inputs import Invocation
from hoistcheck.runtime.options import RunOptions
from hoistcheck.runtime.parameter_binding import MAPPING_ALIGNMENT, Supply
from hoistcheck.runtime.records import Measurement, Resident, Sample, WorkloadReport
from hoistcheck.runtime.requests import Ran, RunModule
from hoistcheck.runtime.statistics import median_interval
from hoistcheck.support import workers

UNCOUNTED = (
    "Load and scratch bytes are unknown, as the runtime's statistics can miss a GPU driver's pools."
)


@dataclass
class Run:
    """One workload on its way through the rounds."""

    report: WorkloadReport
    call: Invocation | None
    """None once it is known that it cannot be measured."""
    optional: bool = False
    """Whether the module's other workloads go on if this one fails."""
    samples: list[Sample] = field(default_factory=list)
    counted: Ran | None = None
    outputs: tuple[NDArray[Any], ...] | None = None


@dataclass
class Trial:
    """One module on its way through the rounds."""

    module: CompiledModule
    supply: Supply
    drivers: tuple[str, ...]
    """One for each of its devices."""
    runs: list[Run]
    notes: list[str]
    after_sample: Callable[[RunModule, Sample], None] | None = None
    failure: str | None = None

    @property
    def on_cpu(self) -> bool:
        return all(map(host.is_cpu_driver, self.drivers))


def take_sample(trial: Trial, index: int, options: RunOptions, *, outputs: bool) -> None:
    """Runs one workload in a fresh process. If that fails, the trial or the run says how."""
    run = trial.runs[index]
    if trial.failure or not run.call:
        return
    function = run.call.function
    job = RunModule(
        path=str(trial.module.path),
        driver=trial.drivers[0],
        other_drivers=trial.drivers[1:],
        workload=index,
        function=function.name,
        asynchronous=function.asynchronous,
        inputs=tuple(map(operands.to_operand, run.call.arrays, function.inputs)),
        archives=trial.supply.files,
        seconds=options.sample_seconds,
        send_outputs=outputs,
    )
    try:
        reply = _ask(job, options.timeout + options.sample_seconds)
        if trial.on_cpu and not run.counted:
            run.counted = _count(trial, job, reply.value, options.timeout)
    except workers.WorkerError as error:
        if error.raised and error.sent[-1:] == ["loading"] and not trial.on_cpu:
            # The module may well be for another GPU than this machine's.
            cause = f"this machine's device cannot load it ({worker_complaint(error)})"
            trial.notes.append(f"It was not run, because {cause}.")
            trial.runs.clear()
            return
        failure = _explain(trial.module.name, function.name, error, options.timeout)
        if run.optional:
            trial.runs[index] = Run(replace(run.report, failure=failure), None)
        else:
            trial.failure = failure
        return
    run.samples.append(reply.value.sample)
    if outputs:
        run.outputs = tuple(map(operands.to_array, reply.sent[-1], function.results))
    if trial.after_sample:
        trial.after_sample(job, reply.value.sample)


def _ask(job: RunModule, timeout: float) -> workers.Reply:
    return workers.call("hoistcheck.runtime.worker:run", job, timeout=timeout)


def _count(trial: Trial, job: RunModule, ran: Ran, timeout: float) -> Ran:
    """Returns a run whose counts of bytes hold.

    Other drivers' pools bypass the allocator's statistics. Nor can those tell a parameter that was
    read in from a load-time result, so such parameters are made mappable for the count.
    """
    if job.driver == "local-sync" and not trial.supply.unmappable:
        return ran
    count = replace(
        job,
        driver="local-sync",
        other_drivers=tuple("local-sync" for _ in job.other_drivers),
        seconds=None,
        send_outputs=False,
        aligned=trial.supply.unmappable,
    )
    counted: Ran = _ask(count, timeout).value
    return counted


def _explain(label: str, function: str, error: workers.WorkerError, timeout: float) -> str:
    stage = next((each for each in reversed(error.sent) if isinstance(each, str)), "starting")
    doing = f"calling {function}" if stage == "calling" else stage
    if error.ended.timed_out:
        return (
            f"{label} was still {doing} after {timeout:g} s. "
            "If it is slow rather than hung, raise --timeout."
        )
    advice = "Check that iree-run-module can load it."
    if stage == "calling":
        advice = "If the inputs do not suit it, choose others with --input or --shape."
    if error.ended.killed:
        advice = "The system may have run out of memory."
    return f"{label} failed while {doing}: {worker_complaint(error)}. {advice}"


def conclude(trial: Trial, seed: int) -> Measurement:
    """Returns what the files tell, with what the samples do if there are any."""
    module, supply = trial.module, trial.supply
    static = Measurement(
        module=str(module.path),
        file_bytes=module.file_bytes,
        embedded_bytes=module.embedded_bytes,
        parameter_bytes=supply.parameter_bytes,
        rows=module.rows(),
        segments=tuple(segment.length for segment in module.constants),
        parameters=by_parameter(module.parameters or ()),
        archives=supply.archives,
        formats=module.formats,
        machine=host.describe_machine(),
        failure=trial.failure,
        notes=tuple(dict.fromkeys(trial.notes)),
    )
    if trial.failure or not trial.runs:
        return static
    reports = tuple(map(_report, trial.runs))
    first = reports[0]
    residents = (_resident(each.samples) for each in reports if each.samples)
    failures = (f"{each.name} was not measured: {each.failure}" for each in reports if each.failure)
    measurement = replace(
        static,
        function=first.function,
        driver=trial.drivers[0],
        inputs=first.inputs,
        seed=seed,
        latency_seconds=first.latency_seconds,
        load_seconds=median_interval([sample.load_seconds for sample in first.samples]),
        rss=max(residents, key=lambda each: each.peak_bytes),
        samples=first.samples,
        workloads=reports,
        state_bytes=max(each.state_bytes or 0 for each in reports),
        notes=(*static.notes, *failures, *_caveats(trial)),
    )
    counted = trial.runs[0].counted
    return _with_counts(measurement, trial, counted) if counted else measurement


def _report(run: Run) -> WorkloadReport:
    if not run.samples:
        return run.report
    return replace(
        run.report,
        scratch_bytes=run.counted.scratch_bytes if run.counted else None,
        latency_seconds=median_interval([sample.latency_seconds for sample in run.samples]),
        samples=tuple(run.samples),
    )


def _resident(samples: tuple[Sample, ...]) -> Resident:
    figures = (astuple(sample.rss) for sample in samples if sample.rss)
    return Resident(*map(median_low, zip(*figures, strict=True)))


def _with_counts(measurement: Measurement, trial: Trial, counted: Ran) -> Measurement:
    module, parameters = trial.module, trial.supply.parameter_bytes or 0
    copies = trial.supply.copied_bytes + sum(
        s.length for s in module.constants if s.copied or s.offset % MAPPING_ALIGNMENT
    )
    load = max(0, counted.live_bytes - copies)
    constants = module.embedded_bytes + parameters + load
    scratch = max(each.scratch_bytes or 0 for each in measurement.workloads)
    return replace(
        measurement,
        parameter_bytes=parameters,
        load_bytes=load,
        scratch_bytes=scratch,
        constants_bytes=constants,
        footprint_bytes=constants + scratch,
        rows=module.rows(constants),
    )


def _caveats(trial: Trial) -> list[str]:
    notes, driver = [], trial.drivers[0]
    if not trial.on_cpu:
        notes += [UNCOUNTED, "RSS leaves out device memory."]
    elif driver != "local-sync":
        notes.append(
            f"Load and scratch bytes were counted under local-sync, as {driver} keeps no "
            "count of its pools. RSS and times are its own."
        )
    if len(set(trial.drivers)) < len(trial.drivers):
        notes.append("It was built for several devices of one kind, and one stood in for them all.")
    if sys.platform != "linux":
        notes.append("Only Linux tells mapped pages from others, so all of RSS shows as anonymous.")
    return notes
