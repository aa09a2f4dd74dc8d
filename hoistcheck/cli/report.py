"""Compiles, verifies and measures policies side by side, and accounts for every byte.

MODEL may also be a saved report, which is shown again without compiling.
"""

import argparse
import logging
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from hoistcheck.cli import report_arguments as shared
from hoistcheck.cli.arguments import add_model_arguments
from hoistcheck.cli.run_arguments import add_run_arguments, run_options
from hoistcheck.reporting.model.settings import (
    DEFAULT_POLICIES,
    View,
)
from hoistcheck.runtime.options import RunOptions
from hoistcheck.support.files import STDOUT

if TYPE_CHECKING:
    from hoistcheck.reporting.model.records import Report

TAKES_COMPILER_FLAGS = True

_log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument(
        "--policy",
        action="append",
        default=[],
        help="a built-in policy or a TOML file. Repeatable; the first is the reference "
        f"(default: {' and '.join(DEFAULT_POLICIES)})",
    )
    parser.add_argument("--no-run", action="store_true", help="estimate memory from the IR")
    parser.add_argument("--profile", action="store_true", help="give time and scratch by layer")
    parser.add_argument(
        "--tolerance",
        type=float,
        metavar="T",
        help="for outputs, as a share of their largest value (default: by the model's types)",
    )
    parser.add_argument(
        "--reference",
        action="store_true",
        help="also compare outputs with onnxruntime's for ONNX, or LiteRT's for TFLite",
    )
    add = parser.add_argument_group("outputs, where FILE may be - for stdout").add_argument
    add("--json", action="store_true", help="print the report as JSON")
    add("-o", "--output", type=Path, metavar="FILE", help="save the report as JSON")
    add("--html", type=Path, metavar="FILE", help="write one page that works offline")
    add("--markdown", type=Path, metavar="FILE", help="write a comment for a pull request")
    add("--csv", type=Path, metavar="FILE", help="write the rows")
    shared.add_view_arguments(parser)
    add_run_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from hoistcheck.reporting.model import documents
    from hoistcheck.reporting.render import markdown, spreadsheet
    from hoistcheck.reporting.render.console import print_report

    view = shared.view_of(args)
    printed = STDOUT if args.json else None
    outputs = (printed, args.output, args.html, args.markdown, args.csv)
    shared.claim_outputs(args, "output", "html", "markdown", "csv")
    if documents.is_report(args.model):
        report = _saved(args)
    else:
        choices = {key: getattr(args, key) for key in ("tolerance", "reference", "profile")}
        policies = args.policy or DEFAULT_POLICIES
        report = shared.report_on_model(args, policies, **choices)
    shared.write_outputs(
        [
            (printed, lambda: documents.to_text(report.to_json())),
            (args.output, lambda: documents.to_text(report.to_json())),
            (args.html, lambda: _html(report, view)),
            (args.markdown, lambda: markdown.render_report(report, view)),
            (args.csv, lambda: spreadsheet.render_csv(report, view)),
        ]
    )
    if STDOUT not in outputs:
        print_report(report, view)
    for build in report.builds:
        for each in (each for each in build.outputs if not each.passed):
            _log.warning("%s does not match %s: %s.", build.policy, each.reference, each.summary)
    return 0 if report.passed else 1


def _saved(args: argparse.Namespace) -> "Report":
    from hoistcheck.reporting.model.differences import choose_build
    from hoistcheck.reporting.model.documents import read_report

    idle = shared.compiling_options(args) | {
        "--tolerance": args.tolerance is not None,
        "--reference": args.reference,
        "--profile": args.profile,
        "an option for running": run_options(args) != RunOptions(),
    }
    shared.refuse_options(args.model, "saved report", idle)
    report = read_report(args.model)
    chosen = tuple(choose_build(str(args.model), report, policy).build for policy in args.policy)
    return replace(report, builds=chosen or report.builds)


def _html(report: "Report", view: View) -> str:
    from hoistcheck.reporting.render.page import render_html

    return render_html(report, view)
