"""The options that `tune` and `experiment` share."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from hoistcheck.support import claims
from hoistcheck.support.files import write_text
from hoistcheck.support.units import parse_duration
from hoistcheck.tuning.options import TuneOptions

if TYPE_CHECKING:
    from hoistcheck.tuning.records import Tuning

_Value = TypeVar("_Value")


def checked(parse: Callable[[str], _Value]) -> Callable[[str], _Value]:
    """Has argparse show a parser's own complaint."""

    def convert(text: str) -> _Value:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def add_trial_arguments(parser: argparse.ArgumentParser, log: str) -> None:
    """Adds the options that `tune_options` and `write_views` read. `log` tells the default log."""
    defaults, seconds = TuneOptions(), checked(lambda text: parse_duration(text, "s"))
    add = parser.add_argument_group("trials").add_argument
    add("--time-limit", type=seconds, metavar="TIME", help="start no trial after this, as in 10min")
    add(
        "--tolerance",
        type=float,
        metavar="X",
        help="how far outputs may differ, as a part of the largest value "
        "(default: by the model's types). Given one, tune may round activations to 8 bits",
    )
    add("--log", type=Path, metavar="FILE", help=f"the log to resume from (default: {log})")
    add("--jobs", type=int, metavar="N", help="compilations at a time (default: cores, up to 4)")
    add("--scheduler", metavar="ADDRESS", help="compile on this dask.distributed cluster")
    add(
        "--compile-timeout",
        type=seconds,
        default=defaults.compile_timeout,
        metavar="TIME",
        help=f"after which a compilation counts as hung (default: {defaults.compile_timeout} s)",
    )
    add = parser.add_argument_group("results").add_argument
    add("--json", action="store_true", help="print JSON instead of the table")
    add("--csv", type=Path, metavar="FILE", help="write a row for each trial")
    add("--html", type=Path, metavar="FILE", help="write a plot of memory against latency")


def tune_options(args: argparse.Namespace, log: Path | None) -> TuneOptions:
    """Returns the options that `add_trial_arguments` added. `log` is the default log."""
    claims.writes(args.log or log, "the trial log")
    return TuneOptions(
        trials=getattr(args, "trials", TuneOptions.trials),
        time_limit=args.time_limit,
        tolerance=args.tolerance,
        log=args.log or log,
        jobs=args.jobs,
        scheduler=args.scheduler,
        compile_timeout=args.compile_timeout,
    )


def write_views(
    args: argparse.Namespace, tunings: "Sequence[Tuning]", title: str, *, verdicts: bool
) -> None:
    """Writes the files that `--csv` and `--html` name."""
    from hoistcheck.tuning.views.plot import to_html
    from hoistcheck.tuning.views.spreadsheet import to_csv

    if args.csv:
        write_text(args.csv, to_csv(tunings))
    if args.html:
        write_text(args.html, to_html(tunings, title, verdicts=verdicts))


def log_beside(path: Path) -> Path | None:
    """Returns the default trial log that goes with a file. A device or a pipe has none."""
    if not path.name or path.is_relative_to("/dev") or (path.exists() and not path.is_file()):
        return None
    return path.with_name(f"{path.stem.lstrip('-') or 'stdin'}.trials.jsonl")
