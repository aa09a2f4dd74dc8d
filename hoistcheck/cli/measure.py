"""Measures the file, memory and latency of a compiled module, in fresh processes."""

import argparse
import json
from dataclasses import asdict, replace
from pathlib import Path

from hoistcheck.cli.run_arguments import add_run_arguments, run_options
from hoistcheck.version import tool_versions

_BARE_MODULE = (
    "A .vmfb does not tell which weight a byte belongs to, how large its source was, or why it is "
    "there. `hoistcheck report MODEL` does."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("module", type=Path, metavar="MODULE.vmfb")
    parser.add_argument("--json", action="store_true", help="print JSON, with the raw samples")
    parser.add_argument("--no-run", action="store_true", help="give only what the files tell")
    add_run_arguments(parser, dims=True)


def run(args: argparse.Namespace) -> int:
    from hoistcheck.reporting.render.measurement import print_measurement
    from hoistcheck.runtime.measuring import measure_module
    from hoistcheck.runtime.records import SCHEMA

    measurement = measure_module(args.module, run_options(args, dims=True), run=not args.no_run)
    measurement = replace(measurement, notes=(*measurement.notes, _BARE_MODULE))
    if args.json:
        document = {"schema": SCHEMA, "versions": tool_versions()} | asdict(measurement)
        print(json.dumps(document, indent=2))
    else:
        print_measurement(measurement)
    return 0
