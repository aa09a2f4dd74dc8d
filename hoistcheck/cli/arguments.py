"""Arguments that several commands share, and the split between ours and iree-compile's."""

import argparse
import difflib
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from hoistcheck.frontend.options import OnnxOptions
from hoistcheck.support.errors import InputError
from hoistcheck.toolchain.command_line import expand_response_files, is_flag, join_values, name_of
from hoistcheck.toolchain.compiler import Compiler
from hoistcheck.toolchain.flags import Flags

if TYPE_CHECKING:
    from hoistcheck.pipeline.workspace import Workspace


def parse_command(command: ModuleType, prog: str, words: Sequence[str]) -> argparse.Namespace:
    """Parses a command's arguments."""
    parser = argparse.ArgumentParser(prog=prog, description=command.__doc__, allow_abbrev=False)
    command.add_arguments(parser)
    # iree-run-module marks an input's file with `@`, so people do that here too.
    words = expand_response_files(join_values(words, lambda name: name == "input"))
    if not getattr(command, "TAKES_COMPILER_FLAGS", False):
        return parser.parse_args(words)
    parser.epilog = "Every other flag goes to iree-compile."
    return _parse_with_compiler_flags(parser, words)


def _parse_with_compiler_flags(
    parser: argparse.ArgumentParser, words: Sequence[str]
) -> argparse.Namespace:
    """argparse would read `-output-format=x` as `-o`, so the compiler's flags go first."""
    actions = {name_of(flag): a for a in parser._actions for flag in a.option_strings}

    def compiler() -> Compiler:
        chosen = join_values(words, lambda name: name == "iree-compile")
        return Compiler.find(Flags(tuple(filter(is_flag, chosen))).value("iree-compile"))

    def takes_value(name: str) -> bool:
        return actions[name].nargs is None if name in actions else compiler().takes_value(name)

    ours, flags = [], []
    for word in join_values(words, takes_value):
        name, equals, value = word.lstrip("-").partition("=")
        if not is_flag(word):
            ours.append(word)
        elif name in actions:
            flag = actions[name].option_strings[-1]
            if actions[name].nargs == "?" and not equals:
                equals, value = "=", actions[name].const
            ours.append(flag + equals + value)
        elif word != "--":
            flags.append(word)
    args = parser.parse_args(ours)
    args.flags = flags
    for name in map(name_of, flags):
        # A flag that the compiler does not list may be a plugin's, so only a near miss is refused.
        close = difflib.get_close_matches(name, actions, 1, cutoff=0.8)
        if close and name not in compiler().options():
            parser.error(f"unknown flag --{name}. Did you mean --{close[0]}?")
    return args


def add_model_arguments(parser: argparse.ArgumentParser, *, optional: bool = False) -> None:
    """Adds the model, and the options that `workspace_for` reads."""
    parser.add_argument(
        "model",
        type=Path,
        nargs="?" if optional else None,
        metavar="MODEL",
        help="MLIR, as text or bytecode, ONNX, TFLite or GGUF; - for stdin",
    )
    parser.add_argument(
        "--cpu",
        action="append",
        default=[],
        metavar="NAME",
        help="the target CPU, such as x86-64-v3 (default: this host's). Given several times to "
        "compile, report or check, one module for all of them, which picks at run time",
    )
    parser.add_argument(
        "--iree-compile",
        metavar="PATH",
        help="your own iree-compile (default: $HOISTCHECK_IREE_COMPILE, or the wheel's)",
    )
    parser.add_argument(
        "--save-temps",
        nargs="?",
        const="hoistcheck-temps",
        metavar="DIR",
        help="keep each stage's IR in hoistcheck-temps, or with --save-temps=DIR in DIR",
    )
    add_onnx_arguments(parser)


def add_policy_argument(parser: argparse.ArgumentParser) -> None:
    """Adds `--policy`, for a command that takes one."""
    parser.add_argument(
        "--policy",
        default=os.environ.get("HOISTCHECK_POLICY") or "compact",
        metavar="POLICY",
        help="compact, fast, stock, size-only, small-file, unpacked, or a TOML file "
        "(default: $HOISTCHECK_POLICY, or compact)",
    )


def workspace_for(
    args: argparse.Namespace, *, adds_target: bool = True, several_cpus: bool = False
) -> "AbstractContextManager[Workspace]":
    """Opens the model that `add_model_arguments` added."""
    from hoistcheck.pipeline.several_cpus import open_for_cpus

    if len(set(args.cpu)) > 1 and not several_cpus:
        raise InputError("each CPU has a plan of its own, so this command takes one --cpu.")
    policy = getattr(args, "policy", None)
    return open_for_cpus(
        args.model,
        args.cpu,
        args.flags,
        onnx_options(args),
        compiler=args.iree_compile,
        keep=args.save_temps,
        adds_target=adds_target,
        policy=policy if isinstance(policy, str) else None,
    )


def add_onnx_arguments(parser: argparse.ArgumentParser, *, can_skip: bool = True) -> None:
    """Adds the options that `onnx_options` reads."""
    parser.add_argument(
        "--dim",
        action="append",
        default=[],
        type=named_size,
        metavar="NAME=N",
        help="fix a dynamic dimension: by its name in ONNX, else batch or INPUT.AXIS",
    )
    group = parser.add_argument_group("ONNX and GGUF models")
    group.add_argument("--lossy", action="store_true", help="allow rewrites that change results")
    group.add_argument("--strict", action="store_true", help="refuse a model with stale shapes")
    parser.set_defaults(prepare=True, cache_length=None, cache_type=None, last_token=False)
    if can_skip:
        group.add_argument(
            "--cache-length",
            type=_length,
            metavar="N",
            help="give a language model's key/value cache N positions, and update it in place",
        )
        group.add_argument(
            "--cache-type",
            choices=("f32", "f16"),
            help="the type of a GGUF model's key/value cache (default: f32, which is exact)",
        )
        group.add_argument(
            "--last-token",
            action="store_true",
            help="have a language model compute the logits of only the last token of each call",
        )
        group.add_argument(
            "--no-prepare", dest="prepare", action="store_false", help="import the model as it is"
        )


def onnx_options(args: argparse.Namespace) -> OnnxOptions:
    """Returns the options that `add_onnx_arguments` added."""
    return OnnxOptions(
        dict(args.dim),
        args.prepare,
        args.lossy,
        args.strict,
        args.cache_length,
        args.last_token,
        cache_type=args.cache_type,
    )


def named_size(text: str) -> tuple[str, int]:
    """Parses `NAME=N`."""
    name, _, size = text.rpartition("=")
    if not name or not size.strip().isdecimal() or int(size) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=N with N at least 1")
    return name.strip(), int(size)


def _length(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of positions, at least 1")
    return int(text)
