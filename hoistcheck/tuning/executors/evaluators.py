"""The real evaluators: one runs its builds on this machine, and one only reads their files."""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, astuple, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from hoistcheck.artifacts.archives import read_archive
from hoistcheck.artifacts.module import CompiledModule, read_module
from hoistcheck.artifacts.records import ArchiveFile
from hoistcheck.artifacts.runtime_tools import worker_complaint
from hoistcheck.pipeline.layer_records import Call
from hoistcheck.pipeline.workspace import Workspace
from hoistcheck.runtime import host, measuring
from hoistcheck.runtime.inputs import plan_call
from hoistcheck.runtime.measuring import Outcome, Subject, measure_side_by_side
from hoistcheck.runtime.options import Input, ParameterFile, RunOptions, Workload
from hoistcheck.runtime.parameter_binding import find_supply
from hoistcheck.runtime.records import Interval
from hoistcheck.runtime.workloads import asked_workloads, list_workloads
from hoistcheck.support import workers
from hoistcheck.support.errors import HoistcheckError, InputError, ToolError
from hoistcheck.toolchain.flags import Flags
from hoistcheck.tuning.executors import machine
from hoistcheck.tuning.executors.builder import Builder, Built
from hoistcheck.tuning.executors.cache import Cache, digest, file_digest
from hoistcheck.tuning.executors.layer_errors import measure_errors
from hoistcheck.tuning.executors.layer_modules import LayerBuilder, Modules
from hoistcheck.tuning.executors.pool import Executor
from hoistcheck.tuning.records import Layer, Recipe, Status, Trial
from hoistcheck.tuning.search.evaluator import Reading
from hoistcheck.tuning.search.variants import Times, add_up, with_times

_log = logging.getLogger(__name__)


class FileEvaluator(Builder):
    """Tells what the files and the compiler's IR do, for modules that will run elsewhere."""

    runs = False

    def __init__(
        self, workspace: Workspace, executor: Executor, timeout: float, options: RunOptions
    ) -> None:
        super().__init__(workspace, executor, Cache.from_environment(), timeout)
        self.options = options
        self.untimed: tuple[list[Layer], Modules] = [], {}
        """The layers that were to be timed, and their modules."""

    @property
    def width(self) -> int:
        return self.executor.width

    @property
    def flags(self) -> Flags:
        return self.workspace.flags

    @property
    def known_flags(self) -> Collection[str]:
        return self.workspace.compiler.options()

    def measure(self, recipes: Sequence[Recipe], rounds: int | None = None) -> list[Reading]:
        builds = [self.built(recipe) for recipe in recipes]
        subjects = [
            Subject(built.module, built.archives, recipe.name)
            for recipe, built in zip(recipes, builds, strict=True)
            if isinstance(built, Built)
        ]
        # A trial that did not compile leaves nothing for its pacemaker to be compared with.
        if rounds and not isinstance(builds[0], Built):
            recipes, builds, subjects = recipes[:1], builds[:1], []
        outcomes = iter(self._measure(subjects, rounds) if subjects else ())
        readings = []
        for recipe, built in zip(recipes, builds, strict=True):
            trial = Trial(recipe=recipe, fingerprint=self.fingerprint(recipe))
            if isinstance(built, HoistcheckError):
                readings.append(Reading(replace(trial, status=Status.FAILED, failure=str(built))))
            else:
                readings.append(_reading(trial, built, next(outcomes), self.options))
        return readings

    def time_layers(self, recipe: Recipe, rounds: bool = False) -> list[Layer]:
        """No layer's error can be measured here, so none gets variants that round."""
        builder = self._layer_builder(recipe, rounds=False)
        self.untimed = builder.layers, builder.build(range(len(builder.layers)))
        return []

    def _layer_builder(self, recipe: Recipe, *, rounds: bool) -> LayerBuilder:
        module = self._module(recipe)
        plans = (plan_call(module, workload) for workload in list_workloads(module, self.options))
        calls = [Call(plan.function.name.removesuffix("$async"), plan.shapes) for plan in plans]
        return LayerBuilder(self, recipe, calls, rounds)

    def _module(self, recipe: Recipe) -> CompiledModule:
        self.build([recipe])
        if isinstance(built := self.built(recipe), HoistcheckError):
            raise built
        return read_module(built.module)

    def _measure(self, subjects: Sequence[Subject], rounds: int | None) -> list[Outcome]:
        return measure_side_by_side(subjects, self.options, run=False)


class LocalEvaluator(FileEvaluator):
    """Times its builds on this machine, while nothing else of hoistcheck's trials runs on it."""

    runs = True

    def study_key(self, tolerance: float) -> str:
        """Returns a digest of all that must be the same for timings to be used again."""
        options = self.options
        workloads = asked_workloads(options)
        inputs = [[_input_digest(each) for each in workload.inputs] for workload in workloads]
        archives = [(f.scope, f.path.is_file() and file_digest(f.path)) for f in options.parameters]
        calls = [asdict(replace(workload, inputs=())) for workload in workloads]
        how = calls, options.driver, options.sample_seconds
        return self.key(self._own_flags, how, inputs, archives, tolerance, machine.identity())

    @cached_property
    def _own_flags(self) -> Flags:
        return self.workspace.with_target(self.flags)

    def time_layers(self, recipe: Recipe, rounds: bool = False) -> list[Layer]:
        builder, options = self._layer_builder(recipe, rounds=rounds), self.options
        module = self._module(recipe)
        driver = host.choose_driver(module, options.driver)
        drivers = driver, *host.other_drivers(module, driver)
        supply = find_supply(module, options.parameters, read_archive, required=False)
        how = machine.identity(), drivers, options.sample_seconds, self.timeout
        keys = [builder.key(number, how) for number in range(len(builder.layers))]
        labels = [{each.setting.timed_as for each in layer.variants} for layer in builder.layers]
        times: Times = {}
        missing = []
        for number, key in enumerate(keys):
            # A variant that did not compile is there without a time.
            cached = self.cache.fetch("layer", key, self.workspace.folder) or {}
            if labels[number] <= cached.keys():
                times |= {(number, label): Interval(*t) for label, t in cached.items() if t}
            else:
                missing.append(number)
        if modules := builder.build(missing):
            times |= self._time_modules(modules, drivers, supply.files)
            for number in missing:
                own = {label: times.get((number, label)) for label in labels[number]}
                facts = {label: found and astuple(found) for label, found in own.items()}
                self.cache.store("layer", keys[number], [], facts)
        layers = with_times(builder.layers, times)
        return self._with_errors(recipe, layers, supply.files) if rounds else layers

    def _with_errors(
        self, recipe: Recipe, layers: Sequence[Layer], archives: Sequence[ArchiveFile]
    ) -> list[Layer]:
        rounding = [each for each in layers if any(v.setting.activations for v in each.variants)]
        members = [member for layer in rounding for member in layer.members]
        key = digest(self.study_key(0), self.fingerprint(recipe), members)
        facts = self.cache.fetch("errors", key, self.workspace.folder)
        if members and not facts:
            workloads = list_workloads(self._module(recipe), self.options)
            held_out = _held_out(workloads)
            options = replace(
                self.options,
                workloads=[each for n, each in enumerate(workloads) if n not in held_out]
                if held_out
                else self.options.workloads,
                parameters=[ParameterFile(Path(each.path), each.scope) for each in archives],
            )
            with _without_progress():
                facts = {"errors": measure_errors(self, recipe.policy, members, options)}
            self.cache.store("errors", key, [], facts)
        errors = dict(zip(members, facts["errors"] if facts else (), strict=True))
        return [
            replace(each, errors=tuple(errors[member] for member in each.members))
            if each in rounding
            else each
            for each in layers
        ]

    def _time_modules(
        self, modules: Modules, drivers: Sequence[str], archives: Sequence[ArchiveFile]
    ) -> Times:
        options = self.options
        names = {str(path): [probe.entry_point for probe in each] for path, each in modules.items()}
        count = sum(map(len, names.values()))
        seconds = options.sample_seconds * len({n for each in names.values() for n in each})
        _log.info("timing %d variants of layers, in turns", count)
        try:
            with machine.turn(alone=True):
                samples = workers.call(
                    "hoistcheck.runtime.entry_points:run",
                    *(names, drivers, archives, options.rounds, seconds),
                    timeout=options.timeout * len(modules) + seconds,
                ).value
        except workers.WorkerError as error:
            raise ToolError(worker_complaint(error)) from None
        return add_up(
            (probe, samples[str(path), probe.entry_point])
            for path, probes in modules.items()
            for probe in probes
        )

    def _measure(self, subjects: Sequence[Subject], rounds: int | None) -> list[Outcome]:
        options, label = self.options, self.workspace.source.label
        if obstacle := host.why_not_runnable(read_module(subjects[0].path), options.driver):
            raise InputError(
                f"{label} cannot be timed here, because {obstacle}. "
                "`hoistcheck tune --export=DIR` prepares trials for another device."
            )
        if rounds:
            options = replace(options, rounds=min(options.rounds, rounds))
        try:
            with machine.turn(alone=True), _without_progress():
                return measure_side_by_side(
                    subjects, options, outputs=bool(rounds), keep_going=True
                )
        except InputError as error:
            raise InputError(str(error).replace(str(subjects[0].path), label)) from None


def _reading(trial: Trial, built: Built, outcome: Outcome, options: RunOptions) -> Reading:
    found = outcome.measurement
    constants = found.constants_bytes
    if constants is None and built.load_bytes is not None:
        constants = found.embedded_bytes + (found.parameter_bytes or 0) + built.load_bytes
    trial = replace(
        trial,
        status=Status.FAILED if found.failure else Status.OK,
        failure=found.failure,
        file_bytes=found.file_bytes,
        constants_bytes=constants,
        footprint_bytes=found.footprint_bytes,
        samples=found.round_seconds,
    )
    if found.samples:
        for note in found.notes:
            _log.info("note: %s", note)
    if not outcome.outputs or len(options.workloads) < 2:
        return Reading(trial, outcome.outputs)
    held_out = _held_out(list_workloads(read_module(built.module), options))
    owners = [number for number, run in enumerate(outcome.runs) for _ in run.outputs or ()]
    return Reading(trial, outcome.outputs, [n for n, own in enumerate(owners) if own in held_out])


def _held_out(workloads: Sequence[Workload]) -> set[int]:
    """Returns the positions of every second set of inputs that the user gave for a function."""
    given: dict[str | None, dict[str, int]] = defaultdict(dict)
    for number, workload in enumerate(workloads):
        if workload.inputs:
            given[workload.function].setdefault(
                digest(*map(_input_digest, workload.inputs)), number
            )
    return {number for each in given.values() for number in list(each.values())[1::2]}


def _input_digest(given: Input) -> str:
    if isinstance(given.source, Path):
        return digest(given.name, given.source.is_file() and file_digest(given.source))
    array = np.asarray(given.source)
    return digest(given.name, array.shape, array.dtype, hashlib.sha256(array.tobytes()).hexdigest())


@contextmanager
def _without_progress() -> Iterator[None]:
    """The study reports each trial itself, by its name."""
    logger = logging.getLogger(measuring.__name__)
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(level)
