"""Shows what changed between two saved reports or compiled modules."""

import argparse
from pathlib import Path

from hoistcheck.cli import report_arguments as shared
from hoistcheck.cli.run_arguments import add_run_arguments, run_options
from hoistcheck.support.files import STDOUT
from hoistcheck.version import tool_versions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("before", type=Path, metavar="A", help="a saved report or a .vmfb")
    parser.add_argument("after", type=Path, metavar="B", help="a later one")
    parser.add_argument(
        "--policy",
        action="append",
        default=[],
        help="the build to take from both reports or, given twice, from each "
        "(default: every policy that they share, or else the last of each)",
    )
    parser.add_argument("--no-run", action="store_true", help="compare modules as files only")
    parser.add_argument("--json", action="store_true", help="print JSON, with every changed row")
    parser.add_argument(
        "--markdown", type=Path, metavar="FILE", help="write Markdown; - for stdout"
    )
    shared.add_view_arguments(parser)
    add_run_arguments(parser, dims=True)


def run(args: argparse.Namespace) -> int:
    from hoistcheck.reporting.model import differences, documents
    from hoistcheck.reporting.model.modules import open_reports
    from hoistcheck.reporting.render import markdown
    from hoistcheck.reporting.render.console import print_differences

    view, paths = shared.view_of(args), (args.before, args.after)
    printed = STDOUT if args.json else None
    shared.claim_outputs(args, "markdown")
    reports = open_reports(paths, run_options(args, dims=True), run=not args.no_run)
    bare = all(report.builds[0].weight_bytes is None for report in reports)
    shared.refuse_options(args.after, "compiled module", {"--policy": bare and args.policy})
    pairs = differences.pair_builds([*map(str, paths)], reports, args.policy)
    together = bare or reports[0] == reports[1]
    found = [differences.compare(*pair, side_by_side=together) for pair in pairs]
    document = {"schema": differences.SCHEMA, "versions": tool_versions()}
    shared.write_outputs(
        [
            (
                printed,
                lambda: documents.to_text(document | {"diffs": [d.to_json() for d in found]}),
            ),
            (args.markdown, lambda: markdown.render_differences(found, view)),
        ]
    )
    if STDOUT not in (printed, args.markdown):
        print_differences(found, view)
    return 0
