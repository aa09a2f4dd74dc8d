"""Shows one weight's chain, what stock IREE does with it, and each rule's verdict."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from hoistcheck.cli.arguments import add_model_arguments, add_policy_argument, workspace_for
from hoistcheck.cli.report_arguments import claim_outputs, write_outputs
from hoistcheck.support.files import STDOUT

if TYPE_CHECKING:
    from hoistcheck.analysis.records import Candidate
    from hoistcheck.pipeline.workspace import Workspace
    from hoistcheck.policy.model import Policy

TAKES_COMPILER_FLAGS = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument(
        "name",
        metavar="NAME",
        help="a weight's or a layer's name, a part or pattern of it, or a candidate's id",
    )
    add_policy_argument(parser)
    parser.add_argument(
        "--reproducer",
        type=Path,
        metavar="FILE",
        help="write a small module with made-up data, in which plain iree-compile grows the weight "
        "in the same way; - for stdout",
    )


def run(args: argparse.Namespace) -> int:
    from hoistcheck.pipeline.planning import plan_model
    from hoistcheck.policy.loading import load_policy
    from hoistcheck.reporting.render.explanations import find_entries, print_explanation

    claim_outputs(args, "reproducer")
    policy = load_policy(args.policy)
    with workspace_for(args) as workspace:
        plan = plan_model(workspace, policy)
        if args.reproducer != STDOUT:
            print_explanation(plan, args.name)
        if args.reproducer:
            candidates = [entry.candidate for entry in find_entries(plan, args.name)]
            _reproduce(workspace, policy, candidates, args.reproducer)
    return 0


def _reproduce(
    workspace: "Workspace", policy: "Policy", candidates: "list[Candidate]", path: Path
) -> None:
    from hoistcheck.reporting.model.reproducer import make_reproducer
    from hoistcheck.reporting.render.reproducers import print_reproducer, render_reproducer

    reproducer = make_reproducer(workspace, policy, candidates)
    named = Path("reproducer.mlir") if path == STDOUT else path
    write_outputs([(path, lambda: render_reproducer(reproducer, named))])
    if path != STDOUT:
        print_reproducer(reproducer, path)
