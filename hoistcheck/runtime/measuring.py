"""Measures modules, alone or side by side.

Each sample is a fresh process. Modules take turns within a round, and the order rotates, so that a
machine that speeds up or slows down affects all alike.
"""

import logging
import sys
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, field, replace
from functools import cache
from pathlib import Path
from statistics import median_low
from time import monotonic
from typing import Any

from numpy.typing import NDArray

from hoistcheck.artifacts.archives import Archive, read_archive
from hoistcheck.artifacts.module import CompiledModule, read_module
from hoistcheck.artifacts.parameters import by_parameter
from hoistcheck.artifacts.runtime_tools import worker_complaint
from hoistcheck.runtime import host, operands
from hoistcheck.runtime.inputs import Invocation, prepare_call
from hoistcheck.runtime.options import ParameterFile, RunOptions
from hoistcheck.runtime.parameter_binding import MAPPING_ALIGNMENT, Supply, find_supply
from hoistcheck.runtime.records import Measurement, Resident, Sample
from hoistcheck.runtime.requests import Ran, RunModule
from hoistcheck.runtime.statistics import median_interval
from hoistcheck.support import workers
from hoistcheck.support.errors import ToolError

UNCOUNTED = (
    "Load and scratch bytes are unknown, as the runtime's statistics can miss a GPU driver's pools."
)

_log = logging.getLogger(__name__)
_SILENT_SECONDS = 5


@dataclass(frozen=True)
class Subject:
    """A module to measure."""

    path: Path
    parameters: Sequence[ParameterFile] = ()
    """Archives of its own, beside those in the options that all subjects share."""
    label: str | None = None
    """What messages call it, if not by its path."""
    after_sample: Callable[[RunModule, Sample], None] | None = None
    """Called after each of its samples, so that other runs share the machine's state with them."""


@dataclass(frozen=True)
class Outcome:
    """A measurement, and the outputs of the module's first call if they were asked for."""

    measurement: Measurement
    outputs: tuple[NDArray[Any], ...] | None = None


def measure_module(
    path: Path, options: RunOptions | None = None, *, run: bool = True
) -> Measurement:
    """Measures one module. Without `run`, it gives only what the files tell."""
    return measure_side_by_side([Subject(path)], options, run=run)[0].measurement


def measure_side_by_side(
    subjects: Sequence[Subject],
    options: RunOptions | None = None,
    *,
    outputs: bool = False,
    run: bool = True,
    keep_going: bool = False,
    needs_parameters: bool = True,
) -> list[Outcome]:
    """Measures modules in turns, with the same inputs.

    A module that fails, crashes or hangs raises ToolError. With `keep_going` it drops out instead,
    and its measurement has a `failure`. A module that reads parameters and is given no archive
    raises InputError, or without `needs_parameters` is not run.
    """
    options = options or RunOptions()
    read = cache(read_archive)
    trials = [_prepare(subject, options, read, run, needs_parameters) for subject in subjects]
    running = [trial for trial in trials if trial.call]
    if running:
        names = running[0].label if len(running) == 1 else f"{len(running)} modules"
        rounds = "1 round" if options.rounds == 1 else f"{options.rounds} rounds"
        _log.info("measuring %s, %s", names, rounds)
    start = monotonic()
    for number in range(options.rounds if running else 0):
        if monotonic() - start > _SILENT_SECONDS:
            _log.info("round %d of %d", number + 1, options.rounds)
        first = number % len(running)
        for trial in running[first:] + running[:first]:
            try:
                if not trial.failure:
                    _sample(trial, options, outputs and number == 0)
            except workers.WorkerError as error:
                trial.failure = _explain(trial, error, options)
                if not keep_going:
                    raise ToolError(trial.failure) from None
    return [_outcome(trial, options) for trial in trials]


@dataclass
class _Trial:
    """One module on its way through the rounds."""

    label: str
    module: CompiledModule
    supply: Supply
    driver: str
    call: Invocation | None
    notes: list[str]
    after_sample: Callable[[RunModule, Sample], None] | None
    runs: list[Ran] = field(default_factory=list)
    counted: Ran | None = None
    outputs: tuple[NDArray[Any], ...] | None = None
    failure: str | None = None


def _prepare(
    subject: Subject,
    options: RunOptions,
    read: Callable[[Path], Archive],
    run: bool,
    needs_parameters: bool,
) -> _Trial:
    module = replace(read_module(subject.path), label=subject.label)
    obstacle = host.why_not_runnable(module, options.driver) if run else "that was not asked for"
    files = [*subject.parameters, *options.parameters]
    if not (obstacle or files or needs_parameters) and module.parameters:
        obstacle = "it reads parameters and no archive was given. Add `--parameters FILE`"
    supply = find_supply(module, files, read, required=not obstacle)
    call = None if obstacle else prepare_call(module, options)
    notes = [*call.notes] if call else [f"It was not run, because {obstacle}."]
    if module.undecodable:
        notes.append("Code was told from constants by its first bytes alone.")
    if module.parameters is None:
        notes.append(
            "The file does not tell which parameters it reads, so all that are given count."
        )
    driver = host.choose_driver(module, options.driver) if call else ""
    return _Trial(module.name, module, supply, driver, call, notes, subject.after_sample)


def _sample(trial: _Trial, options: RunOptions, send_outputs: bool) -> None:
    assert trial.call
    function = trial.call.function
    job = RunModule(
        path=str(trial.module.path),
        driver=trial.driver,
        function=function.name,
        asynchronous=function.asynchronous,
        inputs=tuple(map(operands.to_operand, trial.call.arrays, function.inputs)),
        archives=trial.supply.files,
        seconds=options.sample_seconds,
        send_outputs=send_outputs,
    )
    reply = _ask(job, options.timeout + options.sample_seconds)
    ran = reply.value
    trial.runs.append(ran)
    if trial.after_sample:
        trial.after_sample(job, ran.sample)
    if send_outputs:
        trial.outputs = tuple(map(operands.to_array, reply.sent[-1], function.results))
    if trial.counted or not host.is_cpu_driver(trial.driver):
        return
    # Other drivers' pools bypass the allocator's statistics. Nor can those tell a parameter that
    # was read in from a load-time result, so such parameters are made mappable for the count.
    if job.driver != "local-sync" or trial.supply.unmappable:
        count = replace(job, driver="local-sync", seconds=None, send_outputs=False)
        ran = _ask(replace(count, aligned=trial.supply.unmappable), options.timeout).value
    trial.counted = ran


def _ask(job: RunModule, timeout: float) -> workers.Reply:
    return workers.call("hoistcheck.runtime.worker:run", job, timeout=timeout)


def _explain(trial: _Trial, error: workers.WorkerError, options: RunOptions) -> str:
    assert trial.call
    stage = next((each for each in reversed(error.sent) if isinstance(each, str)), "starting")
    calling = stage == "calling"
    doing = f"calling {trial.call.function.name}" if calling else stage
    if error.ended.timed_out:
        return (
            f"{trial.label} was still {doing} after {options.timeout:g} s. "
            "If it is slow rather than hung, raise --timeout."
        )
    advice = "Check that iree-run-module can load it."
    if calling:
        advice = "If the inputs do not suit it, choose others with --input or --shape."
    if error.ended.killed:
        advice = "The system may have run out of memory."
    return f"{trial.label} failed while {doing}: {worker_complaint(error)}. {advice}"


def _outcome(trial: _Trial, options: RunOptions) -> Outcome:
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
        notes=tuple(trial.notes),
    )
    if trial.failure or not trial.call:
        return Outcome(static)
    samples = tuple(ran.sample for ran in trial.runs)
    residents = [astuple(sample.rss) for sample in samples if sample.rss]
    measurement = replace(
        static,
        function=trial.call.function.name,
        driver=trial.driver,
        inputs=tuple(map(operands.describe, trial.call.arrays, trial.call.function.inputs)),
        seed=options.seed,
        latency_seconds=median_interval([sample.latency_seconds for sample in samples]),
        load_seconds=median_interval([sample.load_seconds for sample in samples]),
        rss=Resident(*map(median_low, zip(*residents, strict=True))),
        samples=samples,
        notes=(*trial.notes, *_caveats(trial)),
    )
    if trial.counted:
        measurement = _with_counts(measurement, trial, trial.counted)
    return Outcome(measurement, trial.outputs)


def _with_counts(measurement: Measurement, trial: _Trial, counted: Ran) -> Measurement:
    module, parameters = trial.module, trial.supply.parameter_bytes or 0
    copies = trial.supply.copied_bytes + sum(
        s.length for s in module.constants if s.copied or s.offset % MAPPING_ALIGNMENT
    )
    load = max(0, counted.live_bytes - copies)
    constants = module.embedded_bytes + parameters + load
    return replace(
        measurement,
        parameter_bytes=parameters,
        load_bytes=load,
        scratch_bytes=counted.scratch_bytes,
        constants_bytes=constants,
        footprint_bytes=constants + counted.scratch_bytes,
        rows=module.rows(constants),
    )


def _caveats(trial: _Trial) -> list[str]:
    notes = []
    if not host.is_cpu_driver(trial.driver):
        notes += [UNCOUNTED, "RSS leaves out device memory."]
    elif trial.driver != "local-sync":
        notes.append(
            f"Load and scratch bytes were counted under local-sync, as {trial.driver} keeps no "
            "count of its pools. RSS and times are its own."
        )
    if sys.platform != "linux":
        notes.append("Only Linux tells mapped pages from others, so all of RSS shows as anonymous.")
    return notes
