"""The real evaluators: one runs its builds on this machine, and one only reads their files."""

import hashlib
import logging
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from hoistcheck.artifacts.module import read_module
from hoistcheck.pipeline.workspace import Workspace
from hoistcheck.runtime import host, measuring
from hoistcheck.runtime.measuring import Outcome, Subject, measure_side_by_side
from hoistcheck.runtime.options import RunOptions
from hoistcheck.support.errors import HoistcheckError, InputError
from hoistcheck.toolchain.flags import Flags
from hoistcheck.tuning.executors import machine
from hoistcheck.tuning.executors.builder import Builder, Built
from hoistcheck.tuning.executors.cache import Cache, digest, file_digest
from hoistcheck.tuning.executors.pool import Executor
from hoistcheck.tuning.records import Recipe, Status, Trial
from hoistcheck.tuning.search.evaluator import Reading

_log = logging.getLogger(__name__)
_SEARCH_ROUNDS = 3


class FileEvaluator(Builder):
    """Tells what the files and the compiler's IR do, for modules that will run elsewhere."""

    runs = False

    def __init__(
        self, workspace: Workspace, executor: Executor, timeout: float, options: RunOptions
    ) -> None:
        super().__init__(workspace, executor, Cache.from_environment(), timeout)
        names = options.input_names or workspace.source.input_names
        self.options = replace(options, input_names=names)

    @property
    def width(self) -> int:
        return self.executor.width

    @property
    def flags(self) -> Flags:
        return self.workspace.flags

    @property
    def known_flags(self) -> Collection[str]:
        return self.workspace.compiler.options()

    def measure(self, recipes: Sequence[Recipe], *, final: bool) -> list[Reading]:
        builds = [self.built(recipe) for recipe in recipes]
        subjects = [
            Subject(built.module, built.archives, recipe.name)
            for recipe, built in zip(recipes, builds, strict=True)
            if isinstance(built, Built)
        ]
        # A trial that did not compile leaves nothing for its pacemaker to be compared with.
        if not final and not isinstance(builds[0], Built):
            recipes, builds, subjects = recipes[:1], builds[:1], []
        outcomes = iter(self._measure(subjects, final) if subjects else ())
        readings = []
        for recipe, built in zip(recipes, builds, strict=True):
            trial = Trial(recipe=recipe, fingerprint=self.fingerprint(recipe))
            if isinstance(built, HoistcheckError):
                readings.append(Reading(replace(trial, status=Status.FAILED, failure=str(built))))
            else:
                readings.append(_reading(trial, built, next(outcomes)))
        return readings

    def _measure(self, subjects: Sequence[Subject], final: bool) -> list[Outcome]:
        return measure_side_by_side(subjects, self.options, run=False)


class LocalEvaluator(FileEvaluator):
    """Times its builds on this machine, while nothing else of hoistcheck's trials runs on it."""

    runs = True

    def study_key(self, tolerance: float) -> str:
        """Returns a digest of all that must be the same for timings to be used again."""
        options = self.options
        inputs = [
            (file_digest(each.source), each.name)
            if isinstance(each.source, Path) and each.source.is_file()
            else (_array_digest(each.source), each.name)
            for each in options.inputs
        ]
        archives = [(f.scope, f.path.is_file() and file_digest(f.path)) for f in options.parameters]
        call = asdict(replace(options, inputs=(), parameters=(), rounds=1, timeout=0))
        flags = self.workspace.with_target(self.flags)
        return self.key(flags, call, inputs, archives, tolerance, machine.identity())

    def _measure(self, subjects: Sequence[Subject], final: bool) -> list[Outcome]:
        options, label = self.options, self.workspace.source.label
        if obstacle := host.why_not_runnable(read_module(subjects[0].path), options.driver):
            raise InputError(
                f"{label} cannot be timed here, because {obstacle}. "
                "`hoistcheck tune --export=DIR` prepares trials for another device."
            )
        if not final:
            options = replace(options, rounds=min(options.rounds, _SEARCH_ROUNDS))
        try:
            with machine.turn(alone=True), _without_progress():
                return measure_side_by_side(subjects, options, outputs=not final, keep_going=True)
        except InputError as error:
            raise InputError(str(error).replace(str(subjects[0].path), label)) from None


def _reading(trial: Trial, built: Built, outcome: Outcome) -> Reading:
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
        samples=tuple(sample.latency_seconds for sample in found.samples),
    )
    if found.samples:
        for note in found.notes:
            _log.info("note: %s", note)
    return Reading(trial, outcome.outputs)


def _array_digest(source: object) -> str:
    array = np.asarray(str(source) if isinstance(source, Path) else source)
    return digest(array.shape, array.dtype, hashlib.sha256(array.tobytes()).hexdigest())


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
