"""Checks the profile on the benchmark models, and shows how near each kernel is to the peak.

    python -m bench.profiles [--policy P]... [--keep DIR] [MODEL]...

The time rows come from profiled calls, and the latency from plain calls in other processes. The
scratch rows come from the compiler's IR, and the scratch from the runtime's allocator. A row
counts as named only if the ONNX file has a node of that name. The second table has each kind of
layer that takes 3% of a call or more under `compact`.
"""

import argparse
import sys
from collections.abc import Container, Iterator, Sequence
from pathlib import Path

import onnx_ir

import hoistcheck
from bench.models import HEADLINE, MODELS, get
from hoistcheck import Input, OnnxOptions, RunOptions
from hoistcheck.profiling.records import GAPS, UNATTRIBUTED
from hoistcheck.reporting.model.documents import to_text
from hoistcheck.reporting.model.profile_rows import shown_times
from hoistcheck.reporting.model.records import BuildReport
from hoistcheck.reporting.model.settings import DEFAULT_POLICIES, By, View
from hoistcheck.reporting.render.profiles import rate_cells
from hoistcheck.support.files import write_text

_LEAST_SHARE = 0.03
_HEAD = (
    "model",
    "policy",
    "time rows / plain call",
    "time under a layer's name",
    "scratch rows / scratch",
    "scratch in gaps",
)


def judge(build: BuildReport, layers: Container[str]) -> tuple[list[str], list[str]]:
    """Returns a build's cells, and the targets that it misses."""
    assert build.latency_seconds and build.scratch_bytes
    seconds = sum(row.seconds for row in build.time_rows)
    ratio = seconds / build.latency_seconds.median
    named = sum(row.seconds for row in build.time_rows if row.name in layers) / (seconds or 1)
    # [unattributed] is what the IR lacks of the measurement, so it must not count.
    scratch = {row.name: row.bytes / build.scratch_bytes for row in build.scratch_rows}
    traced = sum(scratch.values()) - scratch.get(UNATTRIBUTED, 0)
    met = {
        "time rows are 0.8 to 1.25 of a call": 0.8 <= ratio <= 1.25,
        "80% of the time is named": named >= 0.8,
        "scratch rows are within 2%": abs(traced - 1) <= 0.02,
    }
    cells = [f"{ratio:.2f}", f"{named:.1%}", f"{traced:.4f}", f"{scratch.get(GAPS, 0):.1%}"]
    return cells, [target for target, passed in met.items() if not passed]


def kernel_rows(model: str, build: BuildReport) -> Iterator[str]:
    """Yields the lines of a table, with the repeats of a layer added up."""
    call = sum(row.seconds for row in build.time_rows)
    for row in shown_times(build.time_rows, View(By.TYPE, top=0)):
        if not row.made_up and row.seconds >= _LEAST_SHARE * call:
            cells = model, row.name, f"{row.seconds / call:.0%}", *rate_cells(row, build.peak)
            yield f"| {' | '.join(cells)} |"


def main(words: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=(__doc__ or "").partition("\n")[0])
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {', '.join(MODELS)}")
    parser.add_argument("--policy", action="append", help="(default: stock and compact)")
    parser.add_argument("--rounds", type=int, default=RunOptions.rounds)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="save each report here")
    args = parser.parse_args(words)
    print(f"| {' | '.join(_HEAD)} |\n|---|---|--:|--:|--:|--:|")
    missed, kernels = False, []
    for name in args.models or HEADLINE:
        model = get(name)
        report = hoistcheck.report(
            model.path,
            args.policy or DEFAULT_POLICIES,
            onnx=OnnxOptions(model.dims),
            options=RunOptions(inputs=[Input(model.inputs)], rounds=args.rounds),
            profile=True,
        )
        if args.keep:
            args.keep.mkdir(parents=True, exist_ok=True)
            write_text(args.keep / f"{name}.json", to_text(report.to_json()))
        layers = {str(node.name) for node in onnx_ir.load(model.path).graph.all_nodes()}
        for build in report.builds:
            cells, misses = judge(build, layers)
            print(f"| {' | '.join((name, build.policy, *cells))} |", flush=True)
            if build.policy == "compact":
                kernels += kernel_rows(name, build)
            for miss in misses:
                missed = True
                print(f"{name} under {build.policy} misses: {miss}", file=sys.stderr)
    print("\n| model | layer | of a call | GFLOP/s | GB/s | of peak |\n|---|---|--:|--:|--:|--:|")
    print("\n".join(kernels))
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
