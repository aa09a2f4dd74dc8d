"""Measures modules, alone or side by side.

Each sample is a fresh process. Modules take turns within a round, and the order rotates, so that a
machine that speeds up or slows down affects all alike.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from time import monotonic
from typing import Any

from numpy.typing import NDArray

from hoistcheck.artifacts.archives import Archive, read_archive
from hoistcheck.artifacts.module import read_module
from hoistcheck.runtime import host
from hoistcheck.runtime.inputs import Invocation, plan_call
from hoistcheck.runtime.options import ParameterFile, RunOptions, Workload
from hoistcheck.runtime.parameter_binding import find_supply
from hoistcheck.runtime.records import Measurement, Sample
from hoistcheck.runtime.requests import RunModule
from hoistcheck.runtime.size_search import accepted_call
from hoistcheck.runtime.trials import Run, Trial, conclude, take_sample
from hoistcheck.runtime.workloads import describe_workload, is_implied, list_workloads, notes_on
from hoistcheck.support.errors import InputError, ToolError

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
    """Those of each workload, one after another."""
    runs: Sequence[Run] = ()
    """Each workload with its inputs and outputs."""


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
    """Measures modules in turns, under each workload, with the same inputs.

    A module that fails, crashes or hangs raises ToolError. With `keep_going` it drops out instead,
    and its measurement has a `failure`. A module that reads parameters and is given no archive
    raises InputError, or without `needs_parameters` is not run.
    """
    options = options or RunOptions()
    read = cache(read_archive)
    calls: dict[object, Invocation] = {}
    trials = [_prepare(each, options, read, calls, run, needs_parameters) for each in subjects]
    running = [trial for trial in trials if trial.runs]
    if running:
        names = running[0].module.name if len(running) == 1 else f"{len(running)} modules"
        rounds = "1 round" if options.rounds == 1 else f"{options.rounds} rounds"
        _log.info("measuring %s, %s", names, rounds)
    start = monotonic()
    for number in range(options.rounds if running else 0):
        if monotonic() - start > _SILENT_SECONDS:
            _log.info("round %d of %d", number + 1, options.rounds)
        first = number % len(running)
        for index in range(max(len(trial.runs) for trial in running)):
            for trial in running[first:] + running[:first]:
                if index < len(trial.runs):
                    take_sample(trial, index, options, outputs=outputs and number == 0)
                if trial.failure and not keep_going:
                    raise ToolError(trial.failure)
    return [_outcome(trial, options, outputs) for trial in trials]


def _prepare(
    subject: Subject,
    options: RunOptions,
    read: Callable[[Path], Archive],
    calls: dict[object, Invocation],
    run: bool,
    needs_parameters: bool,
) -> Trial:
    module = replace(read_module(subject.path), label=subject.label)
    obstacle = host.why_not_runnable(module, options.driver) if run else "that was not asked for"
    files = [*subject.parameters, *options.parameters]
    if not (obstacle or files or needs_parameters) and module.parameters:
        obstacle = "it reads parameters and no archive was given. Add `--parameters FILE`"
    supply = find_supply(module, files, read, required=not obstacle)
    trial = Trial(module, supply, (), [], [], subject.after_sample)
    if obstacle:
        trial.notes.append(f"It was not run, because {obstacle}.")
    else:
        driver = host.choose_driver(module, options.driver)
        trial.drivers = (driver, *host.other_drivers(module, driver))
        for index, workload in enumerate(list_workloads(module, options)):
            trial.runs.append(_start(trial, options, index, workload, calls))
            if call := trial.runs[-1].call:
                trial.notes += notes_on(trial.runs[-1].report, call)
    if module.undecodable:
        trial.notes.append("Code was told from constants by its first bytes alone.")
    if module.parameters is None:
        trial.notes.append(
            "The file does not tell which parameters it reads, so all that are given count."
        )
    return trial


def _start(
    trial: Trial,
    options: RunOptions,
    index: int,
    workload: Workload,
    calls: dict[object, Invocation],
) -> Run:
    """Modules with the same functions share their inputs in `calls`, as a cache can be large."""
    optional = index > 0 and is_implied(options, workload)
    module, where = trial.module, (trial.drivers, trial.supply.files, options.timeout)
    key = module.functions, index
    try:
        calls[key] = call = calls.get(key) or accepted_call(module, workload, *where)
    except InputError as error:
        if not optional:
            raise
        report = describe_workload(options, workload, plan_call(module, workload))
        return Run(replace(report, failure=str(error)), None)
    return Run(describe_workload(options, workload, call), call, optional)


def _outcome(trial: Trial, options: RunOptions, outputs: bool) -> Outcome:
    measurement = conclude(trial, options.seed)
    if not (outputs and measurement.samples):
        return Outcome(measurement)
    arrays = tuple(array for run in trial.runs for array in run.outputs or ())
    return Outcome(measurement, arrays, trial.runs)
