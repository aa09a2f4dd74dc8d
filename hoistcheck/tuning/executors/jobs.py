"""The work of a trial that can crash, hang or exhaust memory, and the fresh process that does it.

A job names every file that it reads and writes only into its own folder, so it can be done on
another machine.
"""

import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hoistcheck.analysis.records import Storage
from hoistcheck.frontend.base import Source
from hoistcheck.pipeline.building import build
from hoistcheck.pipeline.configuration import Configuration
from hoistcheck.pipeline.workspace import Workspace
from hoistcheck.policy.model import Policy
from hoistcheck.support import workers
from hoistcheck.support.errors import HoistcheckError, ToolError
from hoistcheck.toolchain.command_line import name_of
from hoistcheck.toolchain.compiler import Compiler
from hoistcheck.toolchain.flags import ARCHIVE_EXPORTS, ARCHIVE_OUTPUTS, Flags, scoped_path
from hoistcheck.tuning.executors import machine
from hoistcheck.tuning.search.contenders import Survey

MODULE = "module.vmfb"
ARCHIVE = "parameters.irpa"
STAGE = "stage.mlirbc"


@dataclass(frozen=True, kw_only=True)
class Job:
    source: Source
    flags: Flags
    """All of them, with the target and the policy's own."""
    compiler: Compiler
    converted: Path | None = None
    lowered: Path | None = None

    def do(self, folder: Path) -> Any:
        raise NotImplementedError

    def moved(self, place: Callable[[Path], Path]) -> "Job":
        """Returns the job with each file that it reads in a new `place`."""
        files = named_files(self.flags)
        words = (
            word.removesuffix(text) + str(place(Path(text))) if (text := files.get(word)) else word
            for word in self.flags
        )
        return replace(
            self,
            source=replace(self.source, path=place(self.source.path)),
            flags=Flags(tuple(words)),
            converted=self.converted and place(self.converted),
            lowered=self.lowered and place(self.lowered),
        )

    @contextmanager
    def workspace(self, folder: Path, flags: Flags) -> Iterator[Workspace]:
        """Yields a workspace that starts from the job's stages, and whose own do not last."""
        with tempfile.TemporaryDirectory(dir=folder) as stages:
            source, compiler = self.source, self.compiler
            yield _Staged(source, flags, compiler, Path(stages), adds_target=False, job=self)


@dataclass(frozen=True)
class _Staged(Workspace):
    """A workspace whose first stages were made elsewhere."""

    job: Job | None = None

    def converted(self, flags: Flags) -> Path:
        return (self.guards and self.job and self.job.converted) or super().converted(flags)

    def lowered(self, flags: Flags) -> Path:
        return (self.guards and self.job and self.job.lowered) or super().lowered(flags)


class Lower(Job):
    """Makes the first stage that the job does not have."""

    def do(self, folder: Path) -> None:
        with self.workspace(folder, self.flags) as workspace:
            stage = workspace.lowered if self.converted else workspace.converted
            stage(self.flags).rename(folder / STAGE)


@dataclass(frozen=True, kw_only=True)
class Analyse(Job):
    """Answers a Survey of the lowered IR."""

    policy: Policy

    def do(self, folder: Path) -> Any:
        from hoistcheck.pipeline.layers import convolves
        from hoistcheck.pipeline.planning import make_plan

        with self.workspace(folder, self.flags) as workspace:
            plan = make_plan(workspace, self.policy, Configuration(self.flags, self.flags))
            return Survey(plan.analysis, convolves(workspace.converted(self.flags)))


@dataclass(frozen=True, kw_only=True)
class Compile(Job):
    """Writes MODULE, and ARCHIVE if parameters are exported. Answers the bytes made at load."""

    policy: Policy
    count_load: bool = False
    """Whether to find those for stock too, which takes another run of the compiler."""

    def do(self, folder: Path) -> int | None:
        flags = self.flags.without(*ARCHIVE_OUTPUTS)
        for name in ARCHIVE_EXPORTS:
            if name in self.flags:
                scope = scoped_path(self.flags.value(name))[0]
                path = f"{scope}={folder / ARCHIVE}" if scope else folder / ARCHIVE
                flags = flags.plus(f"--{name}={path}")
        policy, observe = replace(self.policy, flags=()), self.count_load and self.policy.is_stock
        with self.workspace(folder, flags) as workspace:
            stored = build(workspace, policy, folder / MODULE, observe=observe).stored
        if stored is None:
            return None
        return sum(tensor.bytes for tensor in stored if tensor.storage is Storage.LOAD)


@dataclass(frozen=True)
class Answer:
    value: Any = None
    error: HoistcheckError | None = None


def named_files(flags: Flags) -> dict[str, str]:
    """Returns the flags that name a file to read, each with the path as it stands at its end."""
    files = {}
    for word in flags:
        value = word.partition("=")[2]
        for text in (value, value.partition("=")[2]):
            is_output = name_of(word) in ARCHIVE_OUTPUTS or "output" in name_of(word)
            if not is_output and os.path.isfile(text):  # noqa: PTH113 (any text is safe here)
                files[word] = text
    return files


def perform(
    job: Job, folder: Path, timeout: float, stop: threading.Event | None = None, cwd: Path = Path()
) -> Answer:
    """Has a fresh process do a job, from within `cwd`. Setting `stop` ends it."""
    folder = folder.absolute()
    folder.mkdir(exist_ok=True)
    try:
        with machine.turn(alone=False):
            call = f"{__name__}:_do", job, folder, cwd
            env = {"TMPDIR": str(folder)}
            return Answer(workers.call(*call, timeout=timeout, env=env, stop=stop).value)
    except HoistcheckError as error:
        # The command that would reproduce it names files that are about to go.
        error.args = (str(error).partition("\nTo reproduce:")[0],)
        return Answer(error=error)
    except workers.WorkerError as error:
        ended, raised = error.ended, error.raised
    if ended.timed_out:
        cause = f"was still running after {timeout:g} s. If it is slow, raise --compile-timeout."
    elif ended.killed:
        cause = f"{ended.ending}. The system may have run out of memory."
    else:
        cause = f"failed: {raised[:200]}" if raised else f"{ended.ending}: {ended.last_words[:200]}"
    failure = ToolError(f"the compilation of {job.source.label} {cause}")
    return Answer(error=failure)


def _do(job: Job, folder: Path, cwd: Path) -> Any:
    os.chdir(cwd)
    return job.do(folder)
