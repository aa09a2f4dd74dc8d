"""Holds a model, a saved report or a .vmfb to size budgets, and exits 1 if one is exceeded."""

import argparse
import os
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from hoistcheck.cli import report_arguments as shared
from hoistcheck.cli.arguments import add_model_arguments
from hoistcheck.cli.run_arguments import add_run_arguments, run_options
from hoistcheck.runtime.options import RunOptions
from hoistcheck.support.errors import InputError
from hoistcheck.support.units import parse_size
from hoistcheck.version import tool_versions

if TYPE_CHECKING:
    from hoistcheck.reporting.model.budgets import Budgets
    from hoistcheck.reporting.model.differences import Side
    from hoistcheck.reporting.model.records import Report

TAKES_COMPILER_FLAGS = True

_SIZES = {
    "max_file": "the .vmfb",
    "max_constants": "embedded, parameter and load-time bytes",
    "max_footprint": "the constants and the scratch of one call",
    "max_state": "what is kept between calls, such as a key/value cache",
}
_ALLOWANCES = {
    "max_growth": "the constants over the source weights",
    "max_increase": "the file, the constants and the footprint, each over the baseline's",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument(
        "--policy",
        action="append",
        default=[],
        help="the build to check. Repeatable (default: for a model, $HOISTCHECK_POLICY or compact; "
        "for a report, every build but stock)",
    )
    parser.add_argument("--no-run", action="store_true", help="estimate memory from the IR")
    parser.add_argument("--json", action="store_true", help="print JSON")
    add = parser.add_argument_group("budgets, with units such as MB or MiB").add_argument
    add("--budgets", type=Path, metavar="FILE", help="a TOML file of these; flags take precedence")
    for name, summary in (_SIZES | _ALLOWANCES).items():
        metavar = "SIZE" if name in _SIZES else "SIZE|PERCENT"
        add(f"--{name.replace('_', '-')}", metavar=metavar, help=summary)
    add("--baseline", type=Path, metavar="FILE", help="a saved report or a .vmfb")
    add_run_arguments(parser, RunOptions(rounds=1, sample_seconds=0))


def run(args: argparse.Namespace) -> int:
    from hoistcheck.reporting.model import budgets, documents
    from hoistcheck.reporting.model.modules import is_module, open_reports
    from hoistcheck.reporting.render.console import print_checks

    shared.claim_outputs(args)
    limits, baseline = _budgets(args), None
    if limits.baseline:
        options = run_options(args, dims=is_module(args.model))
        [baseline] = open_reports([limits.baseline], options, run=not args.no_run)
    results = []
    for side in _sides(args):
        earlier = _counterpart(str(limits.baseline), baseline, side) if baseline else None
        results += budgets.check_build(side, limits, earlier)
    passed = not any(each.excess_bytes for each in results)
    if args.json:
        document = {"schema": budgets.SCHEMA, "versions": tool_versions(), "passed": passed}
        print(documents.to_text(document | {"checks": [*map(asdict, results)]}), end="")
    else:
        print_checks(results)
    return 0 if passed else 1


def _budgets(args: argparse.Namespace) -> "Budgets":
    from hoistcheck.reporting.model.budgets import (
        Budgets,
        parse_allowance,
        read_budgets,
        require_limits,
    )

    given: dict[str, object] = {"baseline": args.baseline} if args.baseline else {}
    for name in _SIZES | _ALLOWANCES:
        if (text := getattr(args, name)) is not None:
            try:
                given[name] = parse_size(text) if name in _SIZES else parse_allowance(text)
            except ValueError as error:
                raise InputError(f"--{name.replace('_', '-')}: {error}.") from None
    limits = read_budgets(args.budgets) if args.budgets else Budgets(version=1)
    limits = limits.model_copy(update=given)
    require_limits(limits)
    return limits


def _sides(args: argparse.Namespace) -> list["Side"]:
    from hoistcheck.reporting.model.differences import choose_build, side_of
    from hoistcheck.reporting.model.documents import is_report
    from hoistcheck.reporting.model.modules import is_module, open_reports
    from hoistcheck.reporting.model.workloads import narrowed

    path, bare = args.model, is_module(args.model)
    if not bare and not is_report(path):
        policies = args.policy or [os.environ.get("HOISTCHECK_POLICY") or "compact"]
        report = shared.report_on_model(args, policies)
        return [side_of(report.model, report, build) for build in report.builds]
    idle = shared.compiling_options(args) | {"--policy": bare and args.policy}
    idle = {flag: given for flag, given in idle.items() if not flag.startswith("--dim=")}
    shared.refuse_options(path, "compiled module" if bare else "saved report", idle)
    options = run_options(args, dims=True)
    [report] = open_reports([path], options, run=not args.no_run)
    # Beside other policies, stock is there to be compared with, and is not what ships.
    others = [build.policy for build in report.builds if build.policy != "stock"]
    sides = [choose_build(str(path), report, name) for name in args.policy or others or ["stock"]]
    return sides if bare else [narrowed(side, options) for side in sides]


def _counterpart(label: str, baseline: "Report", side: "Side") -> "Side":
    """Returns the baseline's only build, or else the one under the same policy."""
    from hoistcheck.reporting.model.differences import choose_build

    any_will_do = len(baseline.builds) == 1 or side.build.weight_bytes is None
    policy = baseline.builds[-1].policy if any_will_do else side.build.policy
    return choose_build(label, baseline, policy)
