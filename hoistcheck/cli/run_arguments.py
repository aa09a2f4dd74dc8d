"""The options of every command that runs a module."""

import argparse
import re
from pathlib import Path

from hoistcheck.runtime.options import Input, ParameterFile, RunOptions


def add_run_arguments(parser: argparse.ArgumentParser, defaults: RunOptions | None = None) -> None:
    """Adds the options that `run_options` reads."""
    defaults = defaults or RunOptions()
    add = parser.add_argument_group("running a module").add_argument
    add("--function", metavar="NAME", help="the function to call (default: the only one, or main)")
    add(
        "--driver",
        metavar="NAME",
        help="local-sync (the default on a CPU), local-task, cuda, hip, vulkan, or a device URI",
    )
    add(
        "--parameters",
        action="append",
        default=[],
        type=_parameter_file,
        metavar="[SCOPE=]FILE",
        help="a .irpa, safetensors or GGUF archive",
    )
    add(
        "--input",
        action="append",
        default=[],
        type=_input,
        metavar="[NAME=]FILE",
        help="a .npy file for one input, or a .npz for several (default: generated)",
    )
    add(
        "--shape",
        action="append",
        default=[],
        type=_shape,
        metavar="NAME=1x32",
        help="the shape of a generated input, by its name or its position from 0",
    )
    add(
        "--dynamic-size",
        type=int,
        metavar="N",
        help="the size of every other dynamic dimension (default: 1)",
    )
    for flag, kind, default, metavar, summary in (
        ("--seed", int, defaults.seed, "N", "for generated inputs"),
        ("--rounds", int, defaults.rounds, "N", "fresh processes for each module"),
        ("--sample-time", float, defaults.sample_seconds, "SECONDS", "of calls in each process"),
        ("--timeout", float, defaults.timeout, "SECONDS", "after which a process counts as hung"),
    ):
        add(
            flag,
            type=kind,
            default=default,
            metavar=metavar,
            help=f"{summary} (default: {default})",
        )


def run_options(args: argparse.Namespace) -> RunOptions:
    """Returns the options that `add_run_arguments` added."""
    return RunOptions(
        function=args.function,
        driver=args.driver,
        parameters=tuple(args.parameters),
        inputs=tuple(args.input),
        shapes=dict(args.shape),
        dynamic_size=args.dynamic_size,
        seed=args.seed,
        rounds=args.rounds,
        sample_seconds=args.sample_time,
        timeout=args.timeout,
    )


def _named_path(text: str) -> tuple[str, Path]:
    """Parses `[NAME=]FILE`. A file that exists may have `=` in its own name."""
    name, equals, path = text.partition("=")
    if not equals or Path(text).exists():
        name, path = "", text
    # The shell leaves a `~` after `=` alone.
    return name, Path(path).expanduser() if path.startswith("~/") else Path(path)


def _parameter_file(text: str) -> ParameterFile:
    scope, path = _named_path(text)
    return ParameterFile(path, scope)


def _input(text: str) -> Input:
    # iree-run-module marks a file with `@`, and also takes literal values.
    if re.match(r"([0-9]+x)+[a-z]+[0-9]+(=|$)", text) and not Path(text).exists():
        raise argparse.ArgumentTypeError(f"{text!r} is not a file. Use a .npy file, or --shape")
    name, path = _named_path(text if Path(text).exists() else text.removeprefix("@"))
    return Input(path, name or None)


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, sizes = text.rpartition("=")
    if not name or not re.fullmatch(r"[0-9]{1,18}([xX,][0-9]{1,18})*", sizes):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=SHAPE, such as 0=1x32")
    return name, tuple(map(int, re.split("[xX,]", sizes)))
