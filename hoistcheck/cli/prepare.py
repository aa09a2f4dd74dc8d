"""Repairs an ONNX model for IREE, without compiling it, and lists what changed."""

import argparse
from pathlib import Path

from hoistcheck.cli.arguments import add_onnx_arguments, onnx_options
from hoistcheck.frontend.onnx import data_files, prepare_model
from hoistcheck.support import claims
from hoistcheck.support.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds this command's arguments."""
    parser.add_argument("model", type=Path, metavar="MODEL.onnx", help="the model to repair")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        required=True,
        metavar="OUT.onnx",
        help="where to save it; external data goes to OUT.onnx.data",
    )
    add_onnx_arguments(parser, can_skip=False)


def run(args: argparse.Namespace) -> int:
    """Saves the repaired model and prints a line for each change."""
    claims.writes(args.output, "-o")
    if data_files(args.model):
        claims.may_write(args.output.with_name(f"{args.output.name}.data"), "-o")
    changes = prepare_model(args.model, onnx_options(args), args.output).changes
    width = max((len(change.repair) for change in changes), default=0)
    for change in changes:
        print(printable(f"{change.repair:<{width}}  {change.subject}: {change.detail}"))
    count = {0: "no changes", 1: "1 change"}.get(len(changes), f"{len(changes)} changes")
    print(printable(f"wrote {args.output} with {count}"))
    return 0
