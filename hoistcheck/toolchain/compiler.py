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

from hoistcheck.support import processes
from hoistcheck.support.compiler_messages import clip_lines, shorten
from hoistcheck.support.errors import InputError, ToolError
from hoistcheck.toolchain.flags import PRINTS_IR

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
        return cls(Path(found).absolute() if choice and found else _wheel_binary())

    def run(
        self,
        words: Sequence[str],
        subject: str,
        *,
        show: bool = True,
        stdin: IO[bytes] | None = None,
    ) -> None:
        """Runs the compiler on `subject`. With `show`, its warnings and dumps go to stderr."""
        ended = processes.run([self.path, *words], stdin=stdin, capture_stdout=False)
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


@cache
def _ask(path: Path, flag: str) -> str:
    return processes.run([path, flag], timeout=60).stdout.decode(errors="replace")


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
