"""What `report`, `diff` and `check` share: the view, the outputs, and making a report."""

import argparse
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hoistcheck.cli.arguments import onnx_options, workspace_for
from hoistcheck.cli.run_arguments import run_options
from hoistcheck.reporting.model.settings import TOP, By, View
from hoistcheck.support.errors import InputError
from hoistcheck.support.files import write_text

if TYPE_CHECKING:
    from hoistcheck.reporting.model.records import Report

STDOUT = Path("-")


def add_view_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the options that `view_of` reads."""
    add = parser.add_argument_group("the table of bytes").add_argument
    add("--by", choices=[*map(str, By)], default=By.WEIGHT, help="what a row is (default: weight)")
    add(
        "--top",
        type=_at_least(0),
        metavar="N",
        help=f'the rows before an "others" row, or 0 for all (default: {TOP}; in CSV, all)',
    )
    add(
        "--depth",
        type=_at_least(1),
        metavar="N",
        help="the parts of a name that make its layer (default: up to its first number)",
    )


def view_of(args: argparse.Namespace) -> View:
    """Returns the view that `add_view_arguments` added."""
    if args.depth and args.by != By.LAYER:
        raise InputError("--depth is the length of a layer's name. Add --by=layer.")
    return View(By(args.by), args.top, args.depth)


def require_writable(outputs: Iterable[Path | None], inputs: Iterable[Path | None]) -> None:
    """Refuses, before any long step, an output that cannot be written or that is in use."""
    taken = {os.path.realpath(path) for path in inputs if path and path != STDOUT}
    for path in filter(None, outputs):
        place = "-" if path == STDOUT else os.path.realpath(path)
        if place in taken:
            name = "stdout" if path == STDOUT else path
            raise InputError(f"{name} is already an input or an output. Name another file.")
        taken.add(place)
        if path.is_dir():
            raise InputError(f"{path} is a folder. Name a file to write.")
        folder = Path(place).parent
        is_special = path == STDOUT or (path.exists() and not path.is_file())
        if not is_special and not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise InputError(f"cannot write {path}. Name a file in a writable folder.")


def write_outputs(outputs: Iterable[tuple[Path | None, Callable[[], str]]]) -> None:
    """Renders the outputs that were asked for. Files go before stdout, whose reader may leave."""
    texts = [(path, render()) for path, render in outputs if path]
    for path, text in sorted(texts, key=lambda output: output[0] == STDOUT):
        if path == STDOUT:
            sys.stdout.flush()
            sys.stdout.buffer.write(text.encode())
        else:
            write_text(path, text)


def report_on_model(args: argparse.Namespace, policies: Sequence[str], **choices: Any) -> "Report":
    """Makes a report on the model that `add_model_arguments` added."""
    from hoistcheck.policy.loading import load_policy
    from hoistcheck.reporting.model.build_report import make_report

    loaded, options = [load_policy(policy) for policy in policies], run_options(args)
    arguments = onnx_options(args).as_arguments()
    arguments += [f"--iree-compile={args.iree_compile}"] * bool(args.iree_compile)
    with workspace_for(args) as workspace:
        return make_report(
            workspace, loaded, options, arguments=arguments, run=not args.no_run, **choices
        )


def refuse_options(path: Path, kind: str, given: Mapping[str, object]) -> None:
    """Refuses options that would have no effect on a file of this kind."""
    for name, value in given.items():
        if value:
            raise InputError(f"{path} is a {kind}, so {name} would have no effect. Remove it.")


def compiling_options(args: argparse.Namespace) -> dict[str, object]:
    """Returns, by flag, the options that only a model can take."""
    words = (*args.flags, *onnx_options(args).as_arguments())
    others = {"--iree-compile": args.iree_compile, "--save-temps": args.save_temps}
    return dict.fromkeys(words, True) | others


def _at_least(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of {least} or more")
        return int(text)

    return parse
