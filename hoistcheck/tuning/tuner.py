"""A whole search on this machine, from an open model to its result."""

import math
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from hoistcheck.pipeline.workspace import Workspace
from hoistcheck.runtime.options import RunOptions
from hoistcheck.runtime.workloads import asked_workloads
from hoistcheck.support.errors import InputError, ToolError
from hoistcheck.tuning.executors import machine
from hoistcheck.tuning.executors.cache import digest
from hoistcheck.tuning.executors.evaluators import FileEvaluator, LocalEvaluator
from hoistcheck.tuning.executors.pool import Executor, Pool
from hoistcheck.tuning.options import Limits, TuneOptions
from hoistcheck.tuning.records import Skipped, Trial, Tuning
from hoistcheck.tuning.search import ranking
from hoistcheck.tuning.search.contenders import recipe_for
from hoistcheck.tuning.search.study import Study, may_round, tolerance_for
from hoistcheck.tuning.search.trial_log import TrialLog


def tune_model(
    workspace: Workspace,
    limits: Limits,
    options: TuneOptions,
    run: RunOptions,
    arguments: Sequence[str] = (),
    start: str | os.PathLike[str] | None = None,
) -> Tuning:
    """Searches from the policy `start`, and then measures the leader again beside its rivals."""
    started, first = time.monotonic(), recipe_for(start) if start else None
    with executor_for(options) as executor:
        evaluator = LocalEvaluator(workspace, executor, options.compile_timeout, run)
        study = open_study(evaluator, limits, options, started)
        if limits.footprint_bytes is not None and evaluator.is_for_gpu:
            raise InputError(
                f"the scratch memory of {workspace.source.label} cannot be counted on a GPU. "
                "Use --max-constants instead of --max-footprint."
            )
        skipped = study.search(first)
        finals = study.confirm(ranking.finalists(study.trials, limits))
    result = describe(evaluator, limits, options, study.trials, skipped, arguments)
    check_something_ran(result)
    result = replace(result, layers=tuple(study.layers), layers_of=study.layers_of)
    return ranking.conclude(result, finals)


@contextmanager
def executor_for(options: TuneOptions) -> Iterator[Executor]:
    """Yields the place where the options say to compile."""
    if options.scheduler is None:
        yield Pool(options.jobs)
        return
    from hoistcheck.tuning.executors.cluster import connect

    end = math.inf if options.time_limit is None else time.monotonic() + options.time_limit
    with connect(options.scheduler, options.jobs, end) as cluster:
        yield cluster


def open_study(
    evaluator: LocalEvaluator, limits: Limits, options: TuneOptions, started: float
) -> Study:
    """Returns a study that goes on from the log, if there is one."""
    log = TrialLog()
    if options.log:
        goal = digest(limits.given, options.compile_timeout, evaluator.options.timeout)
        log = TrialLog(
            Path(options.log), evaluator.study_key(tolerance_for(evaluator, options)), goal
        )
    return Study(evaluator, limits, options, log, started)


def describe(
    evaluator: FileEvaluator,
    limits: Limits,
    options: TuneOptions,
    trials: Sequence[Trial],
    skipped: Sequence[Skipped],
    arguments: Sequence[str],
) -> Tuning:
    """Returns a result that has no final timings and no winner yet."""
    return Tuning(
        model=evaluator.workspace.source.label,
        flags=evaluator.flags.words,
        arguments=tuple(arguments),
        machine=machine.description(),
        limits=limits,
        tolerance=tolerance_for(evaluator, options),
        may_round=may_round(evaluator, options),
        has_inputs=any(each.inputs for each in asked_workloads(evaluator.options)),
        trials=tuple(trials),
        skipped=tuple(skipped),
        reference=next((trial.name for trial in trials if trial.ok), None),
    )


def check_something_ran(tuning: Tuning) -> None:
    """If every trial failed, the fault is not in the limits."""
    if tuning.trials and not any(trial.ok for trial in tuning.trials):
        first = tuning.trials[0]
        raise ToolError(f"every trial of {tuning.model} failed. {first.name}: {first.failure}")
