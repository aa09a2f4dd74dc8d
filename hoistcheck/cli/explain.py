"""Shows one weight's chain, what stock IREE does with it, and each rule's verdict."""

import argparse

from hoistcheck.cli.arguments import add_model_arguments, add_policy_argument, workspace_for

TAKES_COMPILER_FLAGS = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument(
        "name", metavar="NAME", help="a weight's name, a part or pattern of it, or a candidate's id"
    )
    add_policy_argument(parser)


def run(args: argparse.Namespace) -> int:
    from hoistcheck.pipeline.planning import plan_model
    from hoistcheck.policy.loading import load_policy
    from hoistcheck.reporting.render.explanations import print_explanation

    policy = load_policy(args.policy)
    with workspace_for(args) as workspace:
        plan = plan_model(workspace, policy)
    print_explanation(plan, args.name)
    return 0
