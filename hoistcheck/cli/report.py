"""Compiles, verifies and measures policies side by side, and accounts for every byte."""

import argparse
import json

from hoistcheck.cli.arguments import add_model_arguments, onnx_options, workspace_for
from hoistcheck.cli.run_arguments import add_run_arguments, run_options
from hoistcheck.reporting.settings import DEFAULT_POLICIES, DEFAULT_TOLERANCE, View

TAKES_COMPILER_FLAGS = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--policy", action="append", default=[], metavar="POLICY")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--no-run", action="store_true")
    parser.add_argument("--onnxruntime", action="store_true")
    parser.add_argument("--tolerance", type=float, default=DEFAULT_TOLERANCE)
    add_run_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from hoistcheck.policy.loading import load_policy
    from hoistcheck.reporting.console import print_report
    from hoistcheck.reporting.making import make_report

    policies = [load_policy(policy) for policy in args.policy or DEFAULT_POLICIES]
    options = run_options(args)
    with workspace_for(args) as workspace:
        report = make_report(
            workspace,
            policies,
            options,
            arguments=onnx_options(args).as_arguments(),
            tolerance=args.tolerance,
            onnxruntime=args.onnxruntime,
            run=not args.no_run,
        )
    if args.json:
        print(json.dumps(report.to_json(), indent=2))
    else:
        print_report(report, View())
    return 0 if report.passed else 1
