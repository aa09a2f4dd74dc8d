"""Checks the report's accounting on the benchmark models, and prints a table.

    python -m bench.accounting [--keep DIR] [MODEL]...

The independent count shares no code with hoistcheck: it is the data segments that iree-dump-module
lists, less the executables, plus what the allocator holds once iree.runtime has loaded the module.
"""

import argparse
import gc
import logging
import re
import subprocess
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path

import iree.runtime as rt

from bench.models import HEADLINE, MODELS, get
from hoistcheck import Input, OnnxOptions, RunOptions, load_policy
from hoistcheck.artifacts.runtime_tools import find_tool
from hoistcheck.pipeline.workspace import open_workspace
from hoistcheck.reporting.model.build_report import compile_all, measure_all
from hoistcheck.reporting.model.documents import to_text
from hoistcheck.reporting.model.estimating import with_estimates
from hoistcheck.reporting.model.records import UNATTRIBUTED
from hoistcheck.reporting.model.settings import DEFAULT_POLICIES, View
from hoistcheck.reporting.render.page import render_html
from hoistcheck.support.files import write_text

_HEAD = (
    "model",
    "policy",
    "unattributed",
    "in weights' rows",
    "independent count",
    "made at load (weights)",
    "footprint",
    "its estimate",
    "HTML",
)


def independent_count(path: Path) -> int:
    """Returns a module's constants, by IREE's own tools."""
    command = [find_tool("iree-dump-module"), "--output=metadata", path]
    listing = subprocess.run(command, capture_output=True, check=True, text=True).stdout
    segments = sum(map(int, re.findall(r"\.rodata\[ *\d+\] external +(\d+) bytes", listing)))
    with zipfile.ZipFile(path) as archive:
        code = sum(each.file_size for each in archive.infolist() if each.filename.endswith(".so"))
    instance = rt.VmInstance()
    device = rt.get_driver("local-sync").create_default_device()
    before = _held(device)
    modules = [rt.create_hal_module(instance, device), rt.VmModule.mmap(instance, str(path))]
    context = rt.VmContext(instance, modules)
    held = _held(device) - before
    del context
    gc.collect()
    return segments - code + held


def _held(device: rt.HalDevice) -> int:
    counts = device.allocator.statistics
    kinds = ("host", "device")
    return sum(counts[f"{k}_bytes_allocated"] - counts[f"{k}_bytes_freed"] for k in kinds)


def account(name: str, keep: Path | None) -> Iterator[tuple[list[str], list[str]]]:
    """Yields each build's line of the table, and the targets that it misses."""
    model = get(name)
    options = RunOptions(rounds=1, sample_seconds=0, inputs=[Input(model.inputs)])
    with open_workspace(model.path, onnx=OnnxOptions(model.dims), keep=keep) as workspace:
        compiled = compile_all(workspace, [*map(load_policy, DEFAULT_POLICIES)], options)
        report = measure_all(workspace, compiled, options, reference=True)
        estimates = [
            with_estimates(workspace, each.build, each.module, build, options)
            for each, build in zip(compiled, report.builds, strict=True)
        ]
        counts = [independent_count(each.build.output) for each in compiled]
    if keep:
        write_text(keep / f"{name}.json", to_text(report.to_json()))
    page = len(render_html(report, View()).encode())
    for build, found, count in zip(report.builds, estimates, counts, strict=True):
        rest = sum(row.memory_bytes for row in build.rows if row.id == UNATTRIBUTED)
        named = sum(row.memory_bytes for row in build.rows if not row.made_up)
        loaded = [row.load_bytes for row in build.rows if row.load_bytes and not row.made_up]
        static = found.footprint_bytes
        targets = {
            "rows add up": sum(row.file_bytes for row in build.rows) == build.file_bytes,
            "under 1% unattributed": rest < 0.01 * build.file_bytes,
            "constants within 1%": abs(build.constants_bytes / count - 1) <= 0.01,
            "weights' rows within 1%": abs(named / count - 1) <= 0.01,
            "estimate within 10%": abs(static / build.footprint_bytes - 1) <= 0.1,
            "HTML under 1 MB": page < 1_000_000,
            "outputs agree": build.passed,
        }
        cells = [name, build.policy, f"{rest:,}", f"{named:,}", f"{count:,}"]
        cells += [f"{sum(loaded):,} ({len(loaded)})" if loaded else "0"]
        cells += [f"{build.footprint_bytes:,}", f"{static:,}", f"{page:,}"]
        yield cells, [f"{name} under {build.policy}: {t}" for t, met in targets.items() if not met]


def main() -> int:
    """Prints the table, and exits 1 if a target is missed."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--keep", type=Path, metavar="DIR", help="for the reports and the stages")
    args = parser.parse_args()
    logging.basicConfig(format="%(message)s", level=logging.INFO)
    print(f"| {' | '.join(_HEAD)} |\n|---|---|{'--:|' * (len(_HEAD) - 2)}")
    missed = []
    for name in args.models or HEADLINE:
        for cells, misses in account(name, args.keep):
            print(f"| {' | '.join(cells)} |", flush=True)
            missed += misses
    for miss in missed:
        print(f"missed: {miss}", file=sys.stderr)
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
