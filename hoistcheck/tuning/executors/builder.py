"""Makes the modules of one model's trials, through the cache.

The model is converted once, and lowered and analysed once for each set of flags. Every policy under
those flags starts from that IR, and policies with the same plan share a module. Only `stock` starts
from the model, as `hoistcheck compile` has it do.
"""

import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from hoistcheck.pipeline.configuration import Configuration, configure
from hoistcheck.pipeline.workspace import Workspace
from hoistcheck.policy.loading import load_policy
from hoistcheck.policy.model import Policy
from hoistcheck.policy.planning import decide
from hoistcheck.runtime.options import ParameterFile
from hoistcheck.support.errors import HoistcheckError, InputError
from hoistcheck.toolchain.flags import ARCHIVE_EXPORTS, Flags, Stage, scoped_path
from hoistcheck.toolchain.targets import TargetKind
from hoistcheck.tuning.executors import jobs, machine
from hoistcheck.tuning.executors.cache import Cache, digest, file_digest
from hoistcheck.tuning.executors.jobs import Analyse, Answer, Compile, Job, Lower
from hoistcheck.tuning.executors.pool import Executor, Pool
from hoistcheck.tuning.records import Recipe
from hoistcheck.tuning.search.contenders import Survey
from hoistcheck.tuning.search.evaluator import OutOfTimeError
from hoistcheck.tuning.search.plan_sizes import plan_effects

_log = logging.getLogger(__name__)
_NO_MODULE = ("compile-to", "compile-mode", "split-input-file")


@dataclass(frozen=True)
class Built:
    """A compiled module."""

    module: Path
    archives: tuple[ParameterFile, ...]
    """The parameters that its compilation exported."""
    load_bytes: int | None
    """What the compiler's IR shows to be made at load, if it was looked at."""


class Builder:
    """Compiles on an executor. Lowering is done here, as the search needs the analysis."""

    runs: ClassVar[bool] = True
    """Whether the modules are run here, which tells what they make at load."""

    def __init__(
        self, workspace: Workspace, executor: Executor, cache: Cache, timeout: float
    ) -> None:
        if name := next((name for name in _NO_MODULE if name in workspace.flags), None):
            raise InputError(f"trials need whole modules to measure. Remove --{name}.")
        self.workspace, self.executor = workspace, executor
        self.deadline: float | None = None
        self.cache, self.timeout = cache, timeout
        self._surveys: dict[Flags, Survey | HoistcheckError] = {}
        self._built: dict[str, Built | HoistcheckError] = {}
        self._configurations: dict[tuple[str, ...], Configuration] = {}
        self._digests: dict[str, str] = {}
        self._fingerprints: dict[str, str] = {}

    @property
    def is_for_gpu(self) -> bool:
        return self.survey(()).analysis.target is TargetKind.GPU

    def key(self, flags: Flags, *more: object) -> str:
        """Returns a digest of the model, and of all that `flags_key` covers."""
        return digest(self._model, self.flags_key(flags, *more))

    def flags_key(self, flags: Flags, *more: object) -> str:
        """Returns a digest of the tools, some flags and the files that they name."""
        for text in (named := jobs.named_files(flags)).values():
            if text not in self._digests:
                self._digests[text] = file_digest(Path(text))
        files = [self._digests[text] for text in named.values()]
        names_host = any(word.endswith("=host") for word in flags)
        cpu = machine.host_cpu(self.workspace.compiler) if names_host else None
        return digest(self._tools, flags.words, files, cpu, more)

    def survey(self, flags: tuple[str, ...]) -> Survey:
        return self._survey(self._flags(replace(load_policy("compact"), flags=flags)))

    def fingerprint(self, recipe: Recipe) -> str:
        if (table := digest(recipe.table)) not in self._fingerprints:
            self._fingerprints[table] = self._plan_key(recipe.policy)
        return self._fingerprints[table]

    def built(self, recipe: Recipe) -> Built | HoistcheckError:
        """Returns what `build` made of a recipe."""
        return self._built[self.fingerprint(recipe)]

    def lowered(self, policy: Policy) -> Lower:
        """Returns a job that has the model as it is lowered under a policy's flags."""
        return self._lowered(self._flags(policy))

    def run(self, work: Sequence[tuple[Job, Path]]) -> Iterator[tuple[int, Answer]]:
        return self.executor.run(work, self.timeout, self.deadline)

    def check_deadline(self) -> None:
        if self.deadline is not None and time.monotonic() >= self.deadline:
            raise OutOfTimeError

    def build(self, recipes: Sequence[Recipe]) -> None:
        wanted = {self.fingerprint(recipe): recipe for recipe in recipes}
        missing: dict[str, Compile] = {}
        for key, recipe in wanted.items():
            if key not in self._built and not self._fetch(key):
                try:
                    missing[key] = self._job(recipe.policy)
                except HoistcheckError as error:
                    self._built[key] = error
        if not missing:
            return
        keys = list(missing)
        _log.info("compiling %s", "; ".join(wanted[key].name for key in keys))
        work = [(missing[key], self.folder(key)) for key in keys]
        for index, answer in self.run(work):
            self._keep(keys[index], answer)

    @cached_property
    def _model(self) -> str:
        """An imported model holds its external data. MLIR's locations hold the file's name."""
        source = self.workspace.source
        name = None if source.imported else source.path.name
        return digest(file_digest(source.path), name)

    @cached_property
    def _tools(self) -> dict[str, str]:
        return machine.tools(self.workspace.compiler)

    def _plan_key(self, policy: Policy) -> str:
        flags = self._flags(policy)
        if policy.is_stock:
            return self.key(flags, "stock")
        try:
            effects = plan_effects(self._survey(flags).analysis, policy)
        except HoistcheckError:
            return self.key(flags, "failed", repr(policy))
        return self.key(flags, effects)

    def _flags(self, policy: Policy) -> Flags:
        if policy.flags not in self._configurations:
            self._configurations[policy.flags] = configure(self.workspace, policy).without_dumps()
        configuration = self._configurations[policy.flags]
        return configuration.stock if policy.is_stock else configuration.ours

    def _survey(self, flags: Flags) -> Survey:
        if flags not in self._surveys:
            try:
                job = Analyse(**vars(self._lowered(flags)), policy=load_policy("compact"))
                self._surveys[flags] = self.do_here(job, self.folder(self.key(flags))).value
            except HoistcheckError as error:
                self._surveys[flags] = error
        if isinstance(survey := self._surveys[flags], HoistcheckError):
            raise survey
        return survey

    def _lowered(self, flags: Flags) -> Lower:
        """Returns a job that has both stages."""
        job = Lower(source=self.workspace.source, flags=flags, compiler=self.workspace.compiler)
        start = flags.value("compile-from")
        key = self.key(flags.for_stage(Stage.CONVERT), "converted", start)
        job = replace(job, converted=self._stage(job, key, "converting"))
        key = self.key(flags.for_stage(Stage.LOWER), "lowered", start)
        return replace(job, lowered=self._stage(job, key, "lowering"))

    def _stage(self, job: Lower, key: str, doing: str) -> Path:
        folder = self.folder(key)
        if not (folder / jobs.STAGE).exists() and self.cache.fetch("ir", key, folder) is None:
            own = self._flags(Policy(name="stock")).words
            added = [word for word in job.flags if word not in own]
            with_flags = f" with {' '.join(added)}" if added and job.converted else ""
            _log.info("%s %s%s", doing, job.source.label, with_flags)
            self.do_here(job, folder)
            self.cache.store("ir", key, [folder / jobs.STAGE], {})
        return folder / jobs.STAGE

    def do_here(self, job: Job, folder: Path) -> Answer:
        [(_, answer)] = Pool(1).run([(job, folder)], self.timeout, self.deadline)
        if answer.error:
            raise answer.error
        return answer

    @property
    def _counts_load(self) -> bool:
        """Only the CPU's drivers count their memory."""
        return not self.runs or self.is_for_gpu

    def _job(self, policy: Policy) -> Compile:
        flags, workspace = self._flags(policy), self.workspace
        if policy.is_stock:
            job = Compile(
                source=workspace.source, flags=flags, compiler=workspace.compiler, policy=policy
            )
            if not self._counts_load:
                return job
            stages = self._lowered(self._configurations[policy.flags].ours)
            return replace(job, count_load=True, converted=stages.converted, lowered=stages.lowered)
        decide(self._survey(flags).analysis, policy)
        return Compile(**vars(self._lowered(flags)), policy=policy)

    def _fetch(self, key: str) -> bool:
        facts = self.cache.fetch("module", key, self.folder(key))
        if facts is None or (facts["load_bytes"] is None and self._counts_load):
            return False
        self._built[key] = self._describe(key, facts["load_bytes"])
        return True

    def _keep(self, key: str, answer: Answer) -> None:
        if answer.error:
            self._built[key] = answer.error
            return
        self._built[key] = built = self._describe(key, answer.value)
        files = [built.module, *(archive.path for archive in built.archives)]
        self.cache.store("module", key, files, {"load_bytes": answer.value})

    def _describe(self, key: str, load_bytes: int | None) -> Built:
        folder, flags = self.folder(key), self.workspace.flags
        scopes = [scoped_path(value)[0] for name in ARCHIVE_EXPORTS for value in flags.values(name)]
        archive = folder / jobs.ARCHIVE
        archives = (ParameterFile(archive, *scopes[-1:]),) if archive.exists() else ()
        return Built(folder / jobs.MODULE, archives, load_bytes)

    def folder(self, key: str) -> Path:
        folder = (self.workspace.folder / key).absolute()
        folder.mkdir(exist_ok=True)
        return folder
