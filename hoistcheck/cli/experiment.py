"""Builds, verifies and measures a grid of models, policies, options and flags."""

import argparse
import json
from pathlib import Path

from hoistcheck.cli.report_arguments import claim_outputs
from hoistcheck.cli.run_arguments import add_run_arguments, run_options
from hoistcheck.cli.trial_arguments import (
    add_trial_arguments,
    log_beside,
    tune_options,
    write_views,
)
from hoistcheck.version import tool_versions

TAKES_COMPILER_FLAGS = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("experiment", type=Path, metavar="EXPERIMENT.toml")
    parser.add_argument(
        "--models",
        type=Path,
        metavar="DIR",
        help="where the paths of models, inputs and parameters start (default: beside the file)",
    )
    add_trial_arguments(parser, "EXPERIMENT.trials.jsonl in this folder")
    add_run_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from hoistcheck.support.terminal import Screen
    from hoistcheck.tuning.experiment_file import read_grid
    from hoistcheck.tuning.experiments import run_experiment
    from hoistcheck.tuning.records import SCHEMA
    from hoistcheck.tuning.views.terminal import print_trials

    grid, folder = read_grid(args.experiment), args.models or args.experiment.parent
    options = tune_options(args, log_beside(Path(args.experiment.name)))
    claim_outputs(args, "csv", "html")
    tunings = run_experiment(grid, folder, args.flags, options, run_options(args))
    write_views(args, tunings, grid.title, verdicts=False)
    if args.json:
        document = {"schema": SCHEMA, "versions": tool_versions(), "title": grid.title}
        print(json.dumps(document | {"models": [each.as_table() for each in tunings]}, indent=2))
    else:
        screen = Screen()
        screen.paragraph(grid.title, "bold")
        for tuning in tunings:
            screen.line()
            print_trials(screen, tuning)
    return 0 if all(trial.ok for tuning in tunings for trial in tuning.trials) else 1
