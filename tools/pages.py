"""Runs the commands of some pages of the manual, each page in a fresh copy of the repository.

    python -m tools.pages docs/tutorial.md              fails if a command does
    python -m tools.pages --update docs/tutorial.md     also writes what they print into the page

An `sh` block installs what a page needs. A `console` block has commands after `$ `, each followed
by its stdout, or by its first paragraphs and `...`. A page's commands share one shell, and other
blocks are not run.
"""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[1]

_CUT = "...\n"
_BLOCK = re.compile(r"^```(sh|console)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
_COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)


@dataclass(frozen=True)
class Step:
    """A command of a `console` block, or a whole `sh` block."""

    command: str
    output: slice | None
    """Where the page shows what it prints. An installation shows nothing."""


def read_steps(text: str) -> list[Step]:
    """Returns a page's steps in order."""
    steps = []
    for block in _BLOCK.finditer(text):
        if block[1] == "sh":
            steps.append(Step(block[2], None))
            continue
        for found in _COMMAND.finditer(text, *block.span(2)):
            steps.append(Step(found[1], slice(*found.span(2))))
    return steps


def run_steps(steps: Sequence[Step], folder: Path) -> list[str]:
    """Returns the stdout of each step, or raises CalledProcessError for the first that fails."""
    with tempfile.TemporaryDirectory() as temporary:
        outputs = [Path(temporary, str(number)) for number in range(len(steps))]
        script = ["set -e -o pipefail"]
        for step, output in zip(steps, outputs, strict=True):
            script.append(f"echo {shlex.quote('$ ' + step.command)} >&2")
            script.append(f"{{ {step.command}\n}} > {shlex.quote(str(output))}")
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        environment = os.environ | {"PATH": path}
        subprocess.run(["bash", "-c", "\n".join(script)], cwd=folder, env=environment, check=True)
        return [output.read_text() for output in outputs]


def with_outputs(text: str, steps: Sequence[Step], outputs: Sequence[str]) -> str:
    """Returns a page that shows these outputs."""
    for step, output in reversed(list(zip(steps, outputs, strict=True))):
        if step.output:
            shown = shown_like(text[step.output], output)
            text = text[: step.output.start] + shown + text[step.output.stop :]
    return text


def shown_like(shown: str, output: str) -> str:
    """Returns an output as a page would show it: cut short if `shown` is."""
    whole = "".join(f"{line.rstrip()}\n" for line in output.splitlines())
    if not shown.endswith(_CUT):
        return whole
    paragraphs = whole.split("\n\n")[: len(shown.split("\n\n"))]
    return "\n\n".join(paragraphs).rstrip("\n") + f"\n{_CUT}"


def _copy_repository(folder: Path) -> None:
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pages", nargs="+", type=Path, metavar="PAGE")
    parser.add_argument("--update", action="store_true", help="write the outputs into the pages")
    parser.add_argument(
        "--installed",
        action="store_true",
        help="skip the sh blocks, and use this Python's packages",
    )
    args = parser.parse_args()
    for page in args.pages:
        text = page.read_text()
        steps = [step for step in read_steps(text) if step.output or not args.installed]
        with tempfile.TemporaryDirectory() as folder:
            _copy_repository(Path(folder))
            try:
                outputs = run_steps(steps, Path(folder))
            except subprocess.CalledProcessError as error:
                print(f"{page}: that command exited with {error.returncode}.", file=sys.stderr)
                return 1
        if args.update:
            page.write_text(with_outputs(text, steps, outputs))
        print(f"{page}: {len(steps)} steps passed.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
