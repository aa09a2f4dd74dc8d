"""What `report`, `diff` and `check` share: the view, the outputs, and making a report."""

import argparse
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hoistcheck.cli.arguments import onnx_options, workspace_for
from hoistcheck.cli.run_arguments import run_options
from hoistcheck.reporting.model.settings import TOP, By, View
from hoistcheck.support import claims
from hoistcheck.support.errors import InputError
from hoistcheck.support.files import STDOUT, write_text
from hoistcheck.support.text import encode

if TYPE_CHECKING:
    from hoistcheck.reporting.model.records import Report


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


def claim_outputs(args: argparse.Namespace, *options: str) -> None:
    """Claims the file that each of these options names, and stdout if there is `--json`."""
    if getattr(args, "json", False):
        claims.writes(STDOUT, "--json")
    for option in options:
        claims.writes(getattr(args, option), "-o" if option == "output" else f"--{option}")


def write_outputs(outputs: Iterable[tuple[Path | None, Callable[[], str]]]) -> None:
    """Renders the outputs that were asked for. Files go before stdout, whose reader may leave."""
    texts = [(path, render()) for path, render in outputs if path]
    for path, text in sorted(texts, key=lambda output: output[0] == STDOUT):
        if path == STDOUT:
            sys.stdout.flush()
            sys.stdout.buffer.write(encode(text))
        else:
            write_text(path, text)


def report_on_model(args: argparse.Namespace, policies: Sequence[str], **choices: Any) -> "Report":
    """Makes a report on the model that `add_model_arguments` added."""
    from hoistcheck.policy.loading import load_policy
    from hoistcheck.reporting.model.build_report import make_report

    loaded, options = [load_policy(policy) for policy in policies], run_options(args)
    arguments = onnx_options(args).as_arguments()
    if args.iree_compile:
        arguments.append(f"--iree-compile={args.iree_compile}")
    with workspace_for(args, several_cpus=True) as workspace:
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
    others = {
        "--cpu": args.cpu,
        "--iree-compile": args.iree_compile,
        "--save-temps": args.save_temps,
    }
    return dict.fromkeys(words, True) | others


def _at_least(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of {least} or more")
        return int(text)

    return parse
