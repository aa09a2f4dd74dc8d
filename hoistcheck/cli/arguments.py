"""Arguments that several commands share, and the split between ours and iree-compile's."""

import argparse
from collections.abc import Sequence
from types import ModuleType

from hoistcheck.frontend.options import OnnxOptions


def parse_command(command: ModuleType, prog: str, words: Sequence[str]) -> argparse.Namespace:
    """Parses a command's arguments."""
    parser = argparse.ArgumentParser(prog=prog, description=command.__doc__, allow_abbrev=False)
    command.add_arguments(parser)
    return parser.parse_args(words)


def add_onnx_arguments(parser: argparse.ArgumentParser, *, can_skip: bool = True) -> None:
    """Adds the options that `onnx_options` reads."""
    group = parser.add_argument_group("ONNX models")
    group.add_argument(
        "--dim",
        action="append",
        default=[],
        type=named_size,
        metavar="NAME=N",
        help="fix a named dimension",
    )
    group.add_argument("--lossy", action="store_true", help="allow rewrites that change results")
    group.add_argument("--strict", action="store_true", help="refuse a model with stale shapes")
    parser.set_defaults(prepare=True)
    if can_skip:
        group.add_argument(
            "--no-prepare", dest="prepare", action="store_false", help="import the model as it is"
        )


def onnx_options(args: argparse.Namespace) -> OnnxOptions:
    """Returns the options that `add_onnx_arguments` added."""
    return OnnxOptions(dict(args.dim), args.prepare, args.lossy, args.strict)


def named_size(text: str) -> tuple[str, int]:
    """Parses `NAME=N`."""
    name, _, size = text.rpartition("=")
    if not name or not size.strip().isdecimal() or int(size) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=N with N at least 1")
    return name.strip(), int(size)
