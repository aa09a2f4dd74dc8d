"""A whole search on this machine, from an open model to its result."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from hoistcheck.pipeline.workspace import Workspace
from hoistcheck.runtime.options import RunOptions
from hoistcheck.support.errors import InputError, ToolError
from hoistcheck.tuning import machine, ranking
from hoistcheck.tuning.cache import digest
from hoistcheck.tuning.labs import FileLab, LocalLab
from hoistcheck.tuning.log import TrialLog
from hoistcheck.tuning.options import Limits, TuneOptions
from hoistcheck.tuning.pool import Executor, Pool
from hoistcheck.tuning.records import Skipped, Trial, Tuning
from hoistcheck.tuning.study import Study, tolerance_for


def tune_model(
    workspace: Workspace,
    limits: Limits,
    options: TuneOptions,
    run: RunOptions,
    arguments: Sequence[str] = (),
) -> Tuning:
    """Searches, and then measures the leader again beside its rivals."""
    started = time.monotonic()
    with executor_for(options) as executor:
        lab = LocalLab(workspace, executor, options.compile_timeout, run)
        study = open_study(lab, limits, options, started)
        if limits.footprint_bytes is not None and lab.is_for_gpu:
            raise InputError(
                f"the scratch memory of {workspace.source.label} cannot be counted on a GPU. "
                "Use --max-constants instead of --max-footprint."
            )
        skipped = study.search()
        finals = study.confirm(ranking.finalists(study.trials, limits))
    result = describe(lab, limits, options, study.trials, skipped, arguments)
    check_something_ran(result)
    return ranking.conclude(result, finals)


@contextmanager
def executor_for(options: TuneOptions) -> Iterator[Executor]:
    """Yields the place where the options say to compile."""
    if options.scheduler is None:
        yield Pool(options.jobs)
        return
    from hoistcheck.tuning.cluster import connect

    with connect(options.scheduler, options.jobs) as cluster:
        yield cluster


def open_study(lab: LocalLab, limits: Limits, options: TuneOptions, started: float) -> Study:
    """Returns a study that goes on from the log, if there is one."""
    log = TrialLog()
    if options.log:
        goal = digest(limits.given, options.compile_timeout, lab.options.timeout)
        log = TrialLog(Path(options.log), lab.study_key(tolerance_for(lab, options)), goal)
    return Study(lab, limits, options, log, started)


def describe(
    lab: FileLab,
    limits: Limits,
    options: TuneOptions,
    trials: Sequence[Trial],
    skipped: Sequence[Skipped],
    arguments: Sequence[str],
) -> Tuning:
    """Returns a result that has no final timings and no winner yet."""
    return Tuning(
        model=lab.workspace.source.label,
        flags=lab.flags.words,
        arguments=tuple(arguments),
        machine=machine.description(),
        limits=limits,
        tolerance=tolerance_for(lab, options),
        trials=tuple(trials),
        skipped=tuple(skipped),
        reference=next((trial.name for trial in trials if trial.ok), None),
    )


def check_something_ran(tuning: Tuning) -> None:
    """If every trial failed, the fault is not in the limits."""
    if tuning.trials and not any(trial.ok for trial in tuning.trials):
        first = tuning.trials[0]
        raise ToolError(f"every trial of {tuning.model} failed. {first.name}: {first.failure}")
