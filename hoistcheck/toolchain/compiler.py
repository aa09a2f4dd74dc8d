"""Runs iree-compile."""

import importlib.util
import logging
import os
import re
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO, Any

from hoistcheck.support import claims, processes
from hoistcheck.support.compiler_messages import clip_lines, shorten
from hoistcheck.support.errors import InputError, ToolError
from hoistcheck.support.files import full_disk, temporary_folder
from hoistcheck.support.limits import ProcessLimits, limits_for
from hoistcheck.toolchain.flags import PHASES, PRINTS_IR, Flags
from hoistcheck.toolchain.side_files import DUMP_FOLDERS, DUMPS, input_files

TESTED = ("3.13", "3.14")

_log = logging.getLogger(__name__)
_VERSION = re.compile(r"IREE compiler version (\d+\.\d+)\S*")
_OPTION = re.compile(r"^ +--?([\w.+-]+)(=<| <)?", re.MULTILINE)


class CompilerError(ToolError):
    """iree-compile failed."""

    def __init__(self, message: str, ended: processes.Finished) -> None:
        super().__init__(message)
        self.ended = ended
        self.status = InputError.status if self.rejected else ToolError.status

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.ended), {"status": self.status}

    @property
    def rejected(self) -> bool:
        """Whether it refused its input or flags, as opposed to crashing."""
        return 0 < self.ended.status < 128


@dataclass(frozen=True)
class Compiler:
    """One iree-compile executable."""

    path: Path

    @classmethod
    def find(cls, choice: str | os.PathLike[str] | None = None) -> "Compiler":
        """Returns the chosen executable, else $HOISTCHECK_IREE_COMPILE, else the wheel's."""
        choice = choice or os.environ.get("HOISTCHECK_IREE_COMPILE")
        if choice and not (found := shutil.which(choice)):
            raise InputError(f"{os.fspath(choice)} is not an executable. Give iree-compile's path.")
        path = Path(found).absolute() if choice and found else _wheel_binary()
        claims.reads(path, "compiler")
        return cls(path)

    def run(
        self,
        words: Sequence[str],
        subject: str,
        *,
        show: bool = True,
        stdin: IO[bytes] | None = None,
    ) -> None:
        """Runs the compiler on `subject`. With `show`, its warnings and dumps go to stderr.

        `words` start with the input, and end with the output.
        """
        self._claim_dumps(words, stdin)
        ended = self.attempt(words, stdin)
        if ended.disk_was_full:
            raise full_disk(Path(words[-1]).parent)
        if excess := _limits(words).excess(ended):
            message = f"iree-compile was stopped on {subject} {_stage(words)}, as {excess}."
            raise CompilerError(message, ended)
        text = ended.stderr.decode(errors="replace")
        wants_ir = any(word.lstrip("-").startswith(PRINTS_IR) for word in words)
        if text and show and (ended.status == 0 or wants_ir):
            sys.stderr.write(text if wants_ir else "\n".join(clip_lines(text)) + "\n")
        if ended.status:
            verb = "rejected" if 0 < ended.status < 128 else f"{ended.ending} while compiling"
            cause = f":\n{shorten(text)}" if text.strip() else ". Memory may have run out."
            if "undefined symbol: __truncsfbf2" in text:
                cause = ": it cannot round to bf16 on this target. IREE 3.14 and later can."
            raise CompilerError(f"iree-compile {verb} {subject}{cause}", ended)

    def attempt(
        self,
        words: Sequence[str],
        stdin: IO[bytes] | None = None,
        *,
        capture_stdout: bool = False,
        seconds: float | None = None,
    ) -> processes.Finished:
        """Runs the compiler within the limits for its input, which is the first of `words`."""
        limits = _limits(words)
        return processes.run(
            [self.path, *words],
            seconds or limits.seconds,
            memory=limits.memory_bytes,
            stdin=stdin,
            capture_stdout=capture_stdout,
        )

    def _claim_dumps(self, words: Sequence[str], stdin: IO[bytes] | None) -> None:
        """Where a dump could replace an input or an output, a rehearsal finds the dumps' names.

        Its files cannot serve as the real ones, since a module's locations hold their paths.
        """
        flags = Flags(tuple(words))
        folders = {name: Path(flags.value(name)) for name in DUMP_FOLDERS if flags.value(name)}
        if not any(map(claims.any_in, folders.values())):
            return
        with temporary_folder() as drafts:
            redirected = flags.plus(*(f"--{name}={drafts / name}" for name in folders))
            self.attempt(redirected.words, stdin, capture_stdout=True)
            for name, folder in folders.items():
                for draft in filter(Path.is_file, (drafts / name).rglob("*")):
                    claims.may_write(folder / draft.relative_to(drafts / name), DUMPS)
        if stdin:
            stdin.seek(0)

    def ask(self, flag: str) -> str:
        """Returns what the compiler prints for a flag such as `--version`."""
        return _ask(self.path, flag)

    @property
    def version(self) -> str:
        match = _VERSION.search(self.ask("--version"))
        return match[0].split()[-1] if match else "unknown"

    def options(self) -> dict[str, bool]:
        """Returns the name of each flag that it lists, and whether the flag needs a value."""
        return _options(self.path)

    def takes_value(self, name: str) -> bool:
        return self.options().get(name, False)

    def warn_if_untested(self) -> None:
        match = _VERSION.search(self.ask("--version"))
        if not match or match[1] not in TESTED:
            _log.warning(
                "hoistcheck is tested with IREE %s, and this iree-compile's version is %s. "
                "The audit will show whether the policy holds.",
                *(" and ".join(TESTED), self.version),
            )


def _limits(words: Sequence[str]) -> ProcessLimits:
    return limits_for([Path(words[0]), *(path for _, path in input_files(Flags(tuple(words))))])


def _stage(words: Sequence[str]) -> str:
    """Returns a phrase for the phases that a run covers."""
    flags = Flags(tuple(words))
    first, last = flags.phase("compile-from", "start") + 1, flags.phase("compile-to", "end")
    if first >= last:
        return f"in the phase {PHASES[last]}"
    return f"in the phases from {PHASES[first]} to {PHASES[min(last, len(PHASES) - 2)]}"


@cache
def _ask(path: Path, flag: str) -> str:
    return processes.run([path, flag], timeout=60).text


@cache
def _options(path: Path) -> dict[str, bool]:
    return {name: bool(value) for name, value in _OPTION.findall(_ask(path, "--help-hidden"))}


def _wheel_binary() -> Path:
    """The `iree-compile` on PATH is a Python launcher, and so is importing `iree.compiler`."""
    package = importlib.util.find_spec("iree")
    for folder in (package.submodule_search_locations or ()) if package else ():
        if found := shutil.which("iree-compile", path=str(Path(folder, "compiler", "_mlir_libs"))):
            return Path(found)
    raise ToolError("iree-compile is missing. Run `pip install iree-base-compiler`.")
