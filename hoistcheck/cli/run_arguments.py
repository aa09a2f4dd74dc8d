"""The options of every command that runs a module."""

import argparse
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hoistcheck.cli.arguments import named_size
from hoistcheck.runtime.options import Input, ParameterFile, RunOptions, Workload, claim_inputs
from hoistcheck.support.errors import InputError


def add_run_arguments(
    parser: argparse.ArgumentParser, defaults: RunOptions | None = None, *, dims: bool = False
) -> None:
    """Adds the options that `run_options` reads. `dims` is for a command that compiles nothing."""
    defaults = defaults or RunOptions()
    add = parser.add_argument_group("running a module").add_argument
    add_call_arguments(
        add,
        function="each entry point",
        driver="local-sync (the default on a CPU), local-task, cuda, hip, vulkan, or a device URI",
        missing="The rest are generated",
    )
    add(
        "--workload",
        action="append",
        default=[],
        type=_workload,
        metavar="KEY=VALUE,...",
        help="one call to measure, such as prompt=128, decode=1000 or function=encode,batch=2. "
        "Repeatable",
    )
    if dims:
        add(
            "--dim",
            action="append",
            default=[],
            type=named_size,
            metavar="NAME=N",
            help="the size of a named dimension",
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


def add_call_arguments(
    add: Callable[..., object], *, function: str, driver: str, missing: str
) -> None:
    """Adds what any call needs. The keywords are the parts of their help that differ by command."""
    add("--function", metavar="NAME", help=f"the function to call (default: {function})")
    add(
        "--driver",
        metavar="NAME",
        help=driver,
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
        help=f"a .npy file for one input, or a .npz for several. {missing}",
    )


def run_options(args: argparse.Namespace, *, dims: bool = False) -> RunOptions:
    """Returns the options that `add_run_arguments` added.

    With `dims`, --dim sizes the call. Otherwise it is left to the import, which fixes the sizes.
    """
    options = RunOptions(
        function=args.function,
        driver=args.driver,
        parameters=tuple(args.parameters),
        inputs=tuple(args.input),
        shapes=dict(args.shape),
        dims=dict(args.dim) if dims else {},
        workloads=tuple(args.workload),
        dynamic_size=args.dynamic_size,
        seed=args.seed,
        rounds=args.rounds,
        sample_seconds=args.sample_time,
        timeout=args.timeout,
    )
    claim_inputs(options)
    return options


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


def _workload(text: str) -> Workload:
    """Parses `KEY=VALUE,...`. A key that is not one of ours names a dimension."""
    own: dict[str, Any] = {"inputs": [], "shapes": {}, "dims": {}}
    for part in text.split(","):
        key, equals, value = (word.strip() for word in part.partition("="))
        field = key.lower().replace("-", "_")
        if not (key and equals and value):
            raise argparse.ArgumentTypeError(f"{part!r} is not KEY=VALUE, such as prompt=128")
        if field in own.keys() - {"inputs", "shapes", "dims"} or key in own["dims"]:
            raise argparse.ArgumentTypeError(
                f"{text!r} has {key} twice. Give a --workload for each"
            )
        if field in ("name", "function"):
            own[field] = value
        elif field == "input":
            own["inputs"].append(_input(value))
        elif field == "shape":
            own["shapes"].update([_shape(value)])
        elif not re.fullmatch(r"[0-9]{1,18}", value):
            raise argparse.ArgumentTypeError(f"{key} is {value!r}, which is not a whole number")
        elif field in ("prompt", "decode", "dynamic_size"):
            own[field] = int(value)
        else:
            own["dims"][key] = int(value)
    try:
        return Workload(name=own.pop("name", text), **own)
    except InputError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
