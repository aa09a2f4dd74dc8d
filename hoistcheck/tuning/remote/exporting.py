"""Trials for another device: a folder of modules, with a script that times them there.

A first export holds the contenders and the layers. Its results can start a second, which holds the
plans that the layers' timings lead to, beside the best of the first.
"""

import secrets
import shutil
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path, PurePosixPath

from hoistcheck.artifacts import elements
from hoistcheck.artifacts.archives import read_archive
from hoistcheck.artifacts.module import CompiledModule, read_module
from hoistcheck.pipeline.workspace import Workspace
from hoistcheck.runtime import host
from hoistcheck.runtime.inputs import Invocation, prepare_call
from hoistcheck.runtime.options import ParameterFile, RunOptions
from hoistcheck.runtime.parameter_binding import find_supply
from hoistcheck.runtime.workloads import is_implied, list_workloads
from hoistcheck.support.errors import InputError
from hoistcheck.tuning.executors.builder import Built
from hoistcheck.tuning.executors.evaluators import FileEvaluator
from hoistcheck.tuning.options import Limits, TuneOptions
from hoistcheck.tuning.records import Recipe, Trial, Tuning
from hoistcheck.tuning.remote.manifest import ExportedCall, LayerModule, Manifest, Module
from hoistcheck.tuning.remote.script import script
from hoistcheck.tuning.search import ranking
from hoistcheck.tuning.search.study import Study
from hoistcheck.tuning.search.trial_log import TrialLog
from hoistcheck.tuning.tuner import check_something_ran, describe, executor_for


def export_trials(
    workspace: Workspace,
    limits: Limits,
    options: TuneOptions,
    run: RunOptions,
    folder: Path,
    arguments: Sequence[str] = (),
    start: Recipe | None = None,
    earlier: Tuning | None = None,
) -> Manifest:
    """Writes a new `folder`, with a search's first trials or those that follow `earlier` ones."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is not an empty folder. Name a new one for the export.")
    draft = folder.resolve().with_name(f".{folder.resolve().name[:64]}.{secrets.token_hex(4)}.tmp")
    try:
        draft.mkdir(parents=True)
    except OSError as error:
        raise InputError(f"cannot write {folder}: {error.strerror}. Name another.") from None
    try:
        with executor_for(options) as executor:
            evaluator = FileEvaluator(workspace, executor, options.compile_timeout, run)
            known = limits if earlier else _known_here(limits)
            study = Study(evaluator, known, options, TrialLog(), time.monotonic())
            skipped = () if earlier else study.search(start)
            trials = _second_trials(evaluator, study, earlier) if earlier else study.trials
        tuning = describe(evaluator, limits, options, trials, skipped, arguments)
        tuning = replace(tuning, layers=tuple(evaluator.untimed[0]), layers_of=study.layers_of)
        check_something_ran(tuning)
        manifest = _write(draft, evaluator, tuning)
        draft.replace(folder.resolve())
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return manifest


def _second_trials(evaluator: FileEvaluator, study: Study, earlier: Tuning) -> list[Trial]:
    """Returns the plans, after the reference and the earlier trials that could still win."""
    base = next((t for t in earlier.trials if t.name == earlier.layers_of and t.ok), None)
    if not base or not earlier.layers:
        raise InputError("those results hold no timings of layers. Export without --results.")
    if evaluator.fingerprint(base.recipe) != base.fingerprint:
        raise InputError(
            f"those results are not of {evaluator.workspace.source.label} as it is built now. "
            "Give the model, the flags and the tools of the first export."
        )
    plans = study.go_on(earlier.trials, base, earlier.layers)
    rivals = ranking.finalists(earlier.trials, earlier.limits)
    kept = [t.recipe for t in earlier.trials if t in rivals or t.name == earlier.reference]
    evaluator.build(kept)
    again = [reading.trial for reading in evaluator.measure(kept)]
    return again + plans


def _known_here(limits: Limits) -> Limits:
    """Scratch and time are measured on the device. A footprint is at least its constants."""
    given = [n for n in (limits.constants_bytes, limits.footprint_bytes) if n is not None]
    return Limits(constants_bytes=min(given, default=None), file_bytes=limits.file_bytes)


def _write(folder: Path, evaluator: FileEvaluator, tuning: Tuning) -> Manifest:
    options, copier = evaluator.options, _Copier(folder)
    modules: list[Module] = []
    layer_modules = []
    for trial in tuning.trials:
        if trial.ok and isinstance(built := evaluator.built(trial.recipe), Built):
            stem = f"trial{len(modules) + 1:02}"
            module = copier.copy(built.module, stem, [*built.archives, *options.parameters])
            modules.append(Module(stem, trial.fingerprint, module.embedded_bytes))
    for number, (path, probes) in enumerate(evaluator.untimed[1].items(), 1):
        layer_modules.append(LayerModule(f"layers{number:02}", tuple(probes)))
        copier.copy(path, layer_modules[-1].stem, options.parameters, "layers")
    driver, workloads = host.choose_driver(module, options.driver), list_workloads(module, options)
    named = [workload for workload in workloads if not is_implied(options, workload)]
    calls = [prepare_call(module, workload) for workload in named or workloads]
    first, *further = map(_exported, calls)
    manifest = Manifest(
        **vars(first),
        stamp=secrets.token_hex(8),
        tuning=tuning,
        modules=tuple(modules),
        rounds=options.rounds,
        counts_memory=driver == "local-sync",
        layer_modules=tuple(layer_modules),
        further_calls=tuple(further),
    )
    numbers = count()
    words = [_write_inputs(folder, call, numbers) for call in calls]
    text = script(manifest, driver, words, copier.flags, options)
    (folder / "run.sh").write_text(text, "utf-8", newline="\n")
    (folder / "run.sh").chmod(0o755)
    manifest.write(folder)
    return manifest


def _exported(call: Invocation) -> ExportedCall:
    inputs = zip(call.arrays, call.ports, strict=True)
    return ExportedCall(
        input_bytes=sum(array.nbytes for array, port in inputs if port.kind == "tensor"),
        outputs=tuple(_raw_type(port.element) for port in call.function.results),
    )


def _raw_type(element: str | None) -> str | None:
    """A .npy file cannot hold bf16 or fp8."""
    dtype = elements.to_dtype(element or "")
    return element if dtype is not None and dtype.isbuiltin != 1 else None


def _write_inputs(folder: Path, call: Invocation, numbers: Iterator[int]) -> list[str]:
    """Returns the flags that make a call."""
    words = [f"--function={call.function.name}"]
    for array, port in zip(call.arrays, call.ports, strict=True):
        name = f"input{next(numbers)}.bin"
        if port.kind == "scalar":
            words.append(f"--input={array.item()}")
        elif array.size:
            (folder / name).write_bytes(array.tobytes())
            words.append(f"--input={port.type}=@{name}")
        else:
            words.append(f"--input={port.type}")
    return words


class _Copier:
    """Copies modules into an export, and each of their archives once."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._archives: dict[str, str] = {}
        self.flags: dict[str, list[str]] = {}
        """What loads each module, by its stem."""

    def copy(
        self, path: Path, stem: str, archives: Sequence[ParameterFile], inside: str = "."
    ) -> CompiledModule:
        module, name = read_module(path), PurePosixPath(inside, f"{stem}.vmfb")
        (self._folder / inside).mkdir(exist_ok=True)
        shutil.copyfile(path, self._folder / name)
        self.flags[stem] = [f"--module={name}"]
        for file in find_supply(module, archives, read_archive, required=True).files:
            if file.path not in self._archives:
                self._archives[file.path] = f"parameters{len(self._archives)}.{file.format}"
                shutil.copyfile(file.path, self._folder / self._archives[file.path])
            scope = f"{file.scope}=" if file.scope else ""
            self.flags[stem].append(f"--parameters={scope}{self._archives[file.path]}")
        return module
