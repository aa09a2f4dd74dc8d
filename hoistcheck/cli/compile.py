"""Compiles a model with stock iree-compile, under a policy, and audits the result."""

import argparse
import logging
from pathlib import Path

from hoistcheck.cli.arguments import add_model_arguments, add_policy_argument, workspace_for
from hoistcheck.support import claims
from hoistcheck.support.errors import InputError
from hoistcheck.toolchain.command_line import name_of
from hoistcheck.toolchain.compiler import Compiler, CompilerError
from hoistcheck.version import __version__

TAKES_COMPILER_FLAGS = True

_log = logging.getLogger(__name__)
_QUESTIONS = (
    "help-hidden",
    "help-list",
    "help-list-hidden",
    "iree-hal-list-target-backends",
    "iree-list-plugins",
    "iree-llvmcpu-list-targets",
    "version",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, optional=True)
    add_policy_argument(parser)
    parser.add_argument(
        "-o", dest="output", type=Path, metavar="OUT", help="the output (default: stdout)"
    )
    parser.add_argument(
        "--no-verify",
        action="store_true",
        help="do not run an ONNX or TFLite module beside its source before it is written",
    )


def run(args: argparse.Namespace, *, drop_in: bool = False) -> int:
    if question := next((flag for flag in args.flags if name_of(flag) in _QUESTIONS), None):
        print(Compiler.find(args.iree_compile).ask(question), end="")
        if name_of(question) == "version":
            print(f"hoistcheck {__version__}")
        return 0
    if args.model is None:
        raise InputError(
            "no model was given. Name an MLIR, ONNX, TFLite or GGUF file, or - for stdin."
        )

    from hoistcheck.pipeline.building import build
    from hoistcheck.policy.loading import load_policy
    from hoistcheck.support.files import STDOUT
    from hoistcheck.support.units import format_size

    claims.writes(args.output or STDOUT, "-o")
    policy, verify = load_policy(args.policy), not (drop_in or args.no_verify)
    with workspace_for(args, adds_target=not drop_in, several_cpus=True) as workspace:
        try:
            result = build(workspace, policy, args.output or STDOUT, verify=verify)
        except CompilerError as error:
            # Only MLIR is a file that iree-compile itself could have been given.
            if error.rejected and not workspace.source.imported:
                error.status = error.ended.status
            raise
    if result.plan and result.stored is not None:
        kept = format_size(sum(stored.bytes for stored in result.stored))
        weights = format_size(result.plan.weight_bytes)
        held = "the plan held only in part" if result.plan.fallbacks else "the plan held"
        _log.info("for memory, %s: %s of constants for %s of weights", held, kept, weights)
    _log.info(
        "%s", result.verification.summary if result.verification else "not verified, as asked"
    )
    return 0
