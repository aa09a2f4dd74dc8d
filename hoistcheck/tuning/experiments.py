"""Runs an experiment: every point is built and verified, and then all are timed in turns."""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from hoistcheck.frontend.options import OnnxOptions
from hoistcheck.pipeline.workspace import open_workspace
from hoistcheck.runtime.options import Input, ParameterFile, RunOptions
from hoistcheck.support.files import read_head
from hoistcheck.tuning.executors.evaluators import LocalEvaluator
from hoistcheck.tuning.experiment_file import Grid, ModelTable
from hoistcheck.tuning.options import Limits, TuneOptions
from hoistcheck.tuning.records import Skipped, Tuning
from hoistcheck.tuning.search import ranking
from hoistcheck.tuning.tuner import describe, executor_for, open_study


def run_experiment(
    grid: Grid, folder: Path, flags: Sequence[str], options: TuneOptions, run: RunOptions
) -> list[Tuning]:
    """Returns a result for each model. Their files are named from `folder`."""
    started, results = time.monotonic(), []
    runs = [_run_options(model, folder, run) for model in grid.models]
    with executor_for(options) as executor:
        for model, own in zip(grid.models, runs, strict=True):
            path, onnx = _path(folder, model.path), OnnxOptions(model.dims)
            with open_workspace(path, [*model.flags, *flags], onnx) as workspace:
                evaluator = LocalEvaluator(workspace, executor, options.compile_timeout, own)
                study = open_study(evaluator, Limits(), options, started)
                made = study.run_all(grid.recipes)
                trials = [trial for trial in made if trial]
                finals = study.confirm([trial for trial in trials if trial.ok])
                skipped = [
                    Skipped(recipe.name, "the time limit was reached")
                    for recipe, trial in zip(grid.recipes, made, strict=True)
                    if not trial
                ]
                result = describe(
                    evaluator, Limits(), options, trials, skipped, onnx.as_arguments()
                )
                reference = study.reference.name if study.reference else None
            result = replace(
                result, model=model.name or model.path, reference=reference, may_round=False
            )
            results.append(ranking.conclude(result, finals, choose=False))
    return results


def _run_options(model: ModelTable, folder: Path, shared: RunOptions) -> RunOptions:
    """Also checks the model's files, so that the last model's typo costs no time."""
    read_head(_path(folder, model.path), "model")
    inputs, archives = [], []
    for name, path in (_named(folder, text) for text in model.inputs):
        read_head(path, "NumPy array")
        inputs.append(Input(path, name or None))
    for scope, path in (_named(folder, text) for text in model.parameters):
        read_head(path, "parameter archive")
        archives.append(ParameterFile(path, scope))
    return replace(
        shared,
        function=model.function or shared.function,
        inputs=inputs or shared.inputs,
        parameters=archives or shared.parameters,
    )


def _named(folder: Path, text: str) -> tuple[str, Path]:
    name, equals, path = text.partition("=")
    if not equals or _path(folder, text).exists():
        name, path = "", text
    return name, _path(folder, path)


def _path(folder: Path, text: str) -> Path:
    return folder / (Path(text).expanduser() if text.startswith("~/") else text)
