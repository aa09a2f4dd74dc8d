"""Finds the fastest policy that fits some limits, by measuring. With none, the Pareto front."""

import argparse
import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from hoistcheck.cli.arguments import add_model_arguments, onnx_options, workspace_for
from hoistcheck.cli.report_arguments import claim_outputs
from hoistcheck.cli.run_arguments import add_run_arguments, run_options
from hoistcheck.cli.trial_arguments import (
    add_trial_arguments,
    checked,
    log_beside,
    tune_options,
    write_views,
)
from hoistcheck.support.errors import InputError
from hoistcheck.support.units import parse_duration, parse_size
from hoistcheck.tuning.options import Limits, TuneOptions

if TYPE_CHECKING:
    from hoistcheck.tuning.records import Tuning

TAKES_COMPILER_FLAGS = True

_log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, optional=True)
    add = parser.add_argument
    add("-o", dest="output", type=Path, metavar="POLICY.toml", help="write the winner's policy")
    add("--policy", metavar="NAME|FILE", help="the policy to start from (default: compact)")
    add(
        "--trials",
        type=int,
        default=TuneOptions.trials,
        metavar="N",
        help=f"the most builds of the whole model (default: {TuneOptions.trials})",
    )
    add = parser.add_argument_group("limits").add_argument
    size = checked(parse_size)
    add("--max-constants", type=size, metavar="SIZE", help="bytes, or with a unit, as in 24MB")
    add("--max-file", type=size, metavar="SIZE", help="of the .vmfb")
    add("--max-footprint", type=size, metavar="SIZE", help="constants and scratch")
    add(
        "--max-latency",
        type=checked(parse_duration),
        metavar="TIME",
        help="as in 20ms. If it is the only limit, the smallest build that meets it wins",
    )
    add_trial_arguments(parser, "POLICY.trials.jsonl, or without -o MODEL.trials.jsonl here")
    add = parser.add_argument_group("another device").add_argument
    add("--export", type=Path, metavar="DIR", help="write the trials and a script that times them")
    add(
        "--results",
        type=Path,
        metavar="DIR",
        help="choose from what that script measured. With --export, write the plans that follow",
    )
    add_run_arguments(parser)


def run(args: argparse.Namespace) -> int:
    limits = Limits(
        constants_bytes=args.max_constants,
        file_bytes=args.max_file,
        footprint_bytes=args.max_footprint,
        latency_seconds=args.max_latency,
    )
    if args.model is None and (args.export or not args.results):
        raise InputError("no model was given. Name an MLIR, ONNX, TFLite or GGUF file.")
    is_timed_here = not args.export and not args.results
    log = log_beside(args.output or Path(args.model.name)) if is_timed_here else None
    options = tune_options(args, log)
    claim_outputs(args, "output", "csv", "html")
    if args.export:
        return _export(args, limits, options)
    if args.results:
        from hoistcheck.tuning.remote.results import read_results

        tuning = read_results(args.results, limits if limits.given else None, args.tolerance)
    else:
        from hoistcheck.tuning.tuner import tune_model

        how = run_options(args)
        with workspace_for(args) as workspace:
            tuning = tune_model(workspace, limits, options, how, _arguments(args), args.policy)
    _present(args, tuning)
    return 0 if tuning.winner else 1


def _arguments(args: argparse.Namespace) -> list[str]:
    compiler = [f"--iree-compile={args.iree_compile}"] if args.iree_compile else []
    return onnx_options(args).as_arguments() + compiler


def _export(args: argparse.Namespace, limits: Limits, options: TuneOptions) -> int:
    from hoistcheck.support.terminal import Screen
    from hoistcheck.tuning.remote.exporting import export_trials
    from hoistcheck.tuning.remote.results import read_results
    from hoistcheck.tuning.search.contenders import recipe_for

    if args.output or args.csv or args.html or args.json or args.log:
        raise InputError(
            "--export times nothing, so it has no result or log to write. "
            "Give -o, --json, --csv and --html to `hoistcheck tune --results=DIR` afterwards."
        )
    how, earlier = run_options(args), None
    start = recipe_for(args.policy) if args.policy else None
    if args.results:
        earlier = read_results(args.results, limits if limits.given else None, args.tolerance)
        limits, options = earlier.limits, replace(options, tolerance=earlier.tolerance)
    with workspace_for(args) as workspace:
        manifest = export_trials(
            workspace, limits, options, how, args.export, _arguments(args), start, earlier
        )
    screen = Screen()
    screen.paragraph(
        f"{args.export} has {len(manifest.modules)} modules. Copy it to the device, run "
        "`sh run.sh` there, and copy its results folder back. Then choose the winner:"
    )
    screen.command(["hoistcheck", "tune", f"--results={args.export}", "-o", "tuned.toml"])
    return 0


def _present(args: argparse.Namespace, tuning: "Tuning") -> None:
    from hoistcheck.support.terminal import Screen
    from hoistcheck.tuning.views import terminal, wording
    from hoistcheck.tuning.views.policy_file import compile_command, write_policy

    if args.output and tuning.winner:
        write_policy(tuning, args.output)
    write_views(args, [tuning], "Tuning by measurement", verdicts=True)
    if args.json:
        print(json.dumps(tuning.to_json(), indent=2))
        _log.info("%s", wording.verdict(tuning))
        return
    screen = Screen()
    terminal.print_trials(screen, tuning)
    terminal.print_layers(screen, tuning)
    terminal.print_verdict(screen, tuning)
    if tuning.winner:
        screen.line()
        screen.line("To build it:" if args.output else "-o POLICY.toml writes its policy.")
        if args.output:
            screen.command(compile_command(tuning, args.output))
    if args.results and (advice := wording.second_export(tuning)):
        screen.line()
        screen.paragraph(advice)
