"""Lists the values that IREE could hoist, with what stock IREE and a policy do with each."""

import argparse
import json
from pathlib import Path

from hoistcheck.cli.arguments import add_model_arguments, add_policy_argument, workspace_for
from hoistcheck.cli.report_arguments import claim_outputs, write_outputs
from hoistcheck.support.files import STDOUT

TAKES_COMPILER_FLAGS = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_policy_argument(parser)
    parser.add_argument("--json", action="store_true", help="print JSON, with every candidate")
    parser.add_argument("--all", action="store_true", help="list every candidate in the table")
    parser.add_argument(
        "--dot", type=Path, metavar="FILE", help="write the graph for Graphviz; - for stdout"
    )
    parser.add_argument(
        "--as-is",
        action="store_true",
        help="judge the IR as given, against one run of IREE's hoisting pass",
    )


def run(args: argparse.Namespace) -> int:
    from hoistcheck.pipeline.planning import plan_model
    from hoistcheck.policy.loading import load_policy
    from hoistcheck.reporting.render.dot import render_dot

    claim_outputs(args, "dot")
    policy = load_policy(args.policy)
    with workspace_for(args) as workspace:
        plan = plan_model(workspace, policy, as_is=args.as_is)
    write_outputs([(args.dot, lambda: render_dot(plan))])
    if args.json:
        print(json.dumps(plan.to_json(), indent=2))
    elif args.dot != STDOUT:
        from hoistcheck.reporting.render.plans import print_plan

        print_plan(plan, everything=args.all)
    return 0
