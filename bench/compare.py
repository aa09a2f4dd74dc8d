"""Stock IREE, its best flags and hoistcheck, side by side on real models.

    python -m bench.compare [CASE...] [--driver NAME] [--reuse] [--docs]

A case is a model of `bench.models`, with `+tiled` for data tiling and im2col. It exits 1 if
hoistcheck misses a limit or its outputs differ.
"""

import argparse
import json
import subprocess
import sys
import time
from dataclasses import asdict
from pathlib import Path

from bench import tables
from bench.models import HEADLINE, BenchModel, get
from bench.reference import time_onnxruntime
from hoistcheck.runtime.measuring import Subject, measure_side_by_side
from hoistcheck.runtime.options import Input, RunOptions
from hoistcheck.runtime.statistics import median_interval, paired_ratio
from hoistcheck.support.errors import ToolError
from hoistcheck.support.files import write_text
from hoistcheck.verify.outputs import compare_outputs
from hoistcheck.version import tool_versions

ZERO = "--iree-opt-const-expr-max-size-increase-threshold=0"
FUSE = "--iree-dispatch-creation-block-matmul-producer-fusion=false"
TILED = ("--iree-opt-data-tiling", "--iree-global-opt-use-im2col-for-convs")
FLAG_SETS = {
    "hoisting off": ("--iree-opt-const-expr-hoisting=false",),
    "threshold 0": (ZERO,),
    "threshold 0, fused": (ZERO, FUSE),
}
CASES = (*HEADLINE, "resnet50_w8+tiled")
DRIVERS = ("local-sync", "local-task")

MAX_CONSTANTS, MAX_FOOTPRINT, MAX_OVER_STOCK, MAX_OVER_FLAGS = 1.02, 1.25, 1.05, 1.10
TOLERANCE = 1e-4
BATCH, MOST_ROUNDS = 6, 36


def contenders(tiled: bool) -> dict[str, tuple[str, ...]]:
    """Returns the arguments of `hoistcheck compile` for each build."""
    if tiled:
        return {"stock": ("--policy=stock", *TILED), "hoistcheck": ("--policy=compact", *TILED)}
    flagged = {name: ("--policy=stock", *flags) for name, flags in FLAG_SETS.items()}
    return {"stock": ("--policy=stock",), **flagged, "hoistcheck": ("--policy=compact",)}


def build(model: BenchModel, arguments: tuple[str, ...], output: Path, reuse: bool) -> float:
    """Compiles from the .onnx file, and returns the seconds that it took."""
    timing = output.with_suffix(".seconds")
    if not (reuse and output.exists() and timing.exists()):
        dims = [f"--dim={name}={size}" for name, size in model.dims.items()]
        command = [sys.executable, "-m", "hoistcheck", "compile", model.path, "-o", output]
        start = time.perf_counter()
        done = subprocess.run([*command, *dims, *arguments], capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        write_text(timing, str(time.perf_counter() - start))
    return float(timing.read_text())


def compare(model: BenchModel, modules: dict[str, Path], driver: str) -> dict:
    """Measures in batches of rounds, until each limit on latency is outside its interval."""
    options = RunOptions(driver=driver, inputs=[Input(model.inputs)], rounds=BATCH, timeout=40)
    subjects = {name: Subject(path) for name, path in modules.items()}
    outcomes = _batch(list(subjects.values()), options)
    first = dict(zip(subjects, outcomes, strict=True))
    times = {name: _times(outcome) for name, outcome in first.items()}
    limits = {n: MAX_OVER_FLAGS if n in FLAG_SETS else MAX_OVER_STOCK for n in modules}
    del limits["hoistcheck"]

    def ratio(name: str, baseline: str):
        count = min(len(times[name]), len(times[baseline]))
        return paired_ratio(times[name][:count], times[baseline][:count]).interval

    rivals = list(limits)
    while len(times["hoistcheck"]) < MOST_ROUNDS:
        intervals = {name: ratio("hoistcheck", name) for name in rivals}
        if not (rivals := [n for n, i in intervals.items() if i.low <= limits[n] < i.high]):
            break
        names = [*rivals, "hoistcheck"]
        again = _batch([subjects[name] for name in names], options)
        for name, outcome in zip(names, again, strict=True):
            times[name] += _times(outcome)

    reference, outputs = time_onnxruntime(model, options)
    builds = {}
    for name, outcome in first.items():
        measured = outcome.measurement
        builds[name] = {
            "constants_bytes": measured.constants_bytes,
            "footprint_bytes": measured.footprint_bytes,
            "rss_bytes": measured.rss and measured.rss.peak_bytes,
            "load_seconds": measured.load_seconds.median,
            "latency_seconds": asdict(median_interval(times[name])),
            "samples": times[name],
            "over_stock": asdict(ratio(name, "stock")),
            "hoistcheck_over_this": asdict(ratio("hoistcheck", name)),
            "error": compare_outputs(outcome.outputs, first["stock"].outputs, TOLERANCE).error,
            "onnxruntime_error": compare_outputs(outcome.outputs, outputs, TOLERANCE).error,
        }
    machine = asdict(first["stock"].measurement.machine)
    return {"builds": builds, "onnxruntime": reference, "machine": machine}


def _batch(subjects: list[Subject], options: RunOptions) -> list:
    """A call under local-task hangs on rare occasions, with a stock module too."""
    try:
        return measure_side_by_side(subjects, options, outputs=True)
    except ToolError as error:
        print(f"{error} Starting this batch again.", file=sys.stderr)
        return measure_side_by_side(subjects, options, outputs=True)


def _times(outcome) -> list[float]:
    return [sample.latency_seconds for sample in outcome.measurement.samples]


def misses(result: dict) -> list[str]:
    """A latency limit is met only if the whole interval is within it."""
    builds = result["builds"]
    ours = builds["hoistcheck"]
    flagged = [name for name in builds if name in FLAG_SETS]
    checks = [
        ("constants", ours["constants_bytes"] / result["weight_bytes"], MAX_CONSTANTS),
        ("latency over stock", ours["over_stock"]["high"], MAX_OVER_STOCK),
        ("output error", float("inf") if ours["error"] is None else ours["error"], TOLERANCE),
    ]
    for name in flagged:
        theirs = builds[name]
        footprint = ours["footprint_bytes"] / theirs["footprint_bytes"]
        checks.append((f"footprint over {name}", footprint, MAX_FOOTPRINT))
        checks.append(
            (f"latency over {name}", theirs["hoistcheck_over_this"]["high"], MAX_OVER_FLAGS)
        )
    return [
        f"{what} is {value:.3g}, over {limit:g}" for what, value, limit in checks if value > limit
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", default=CASES, metavar="CASE")
    parser.add_argument("--driver", action="append", choices=DRIVERS)
    parser.add_argument("--reuse", action="store_true", help="keep the modules of the last run")
    parser.add_argument("--docs", action="store_true", help="only write the last results to docs/")
    args = parser.parse_args()
    results = []
    for case in args.cases:
        model = get(case.removesuffix("+tiled"))
        folder = model.path.parent / "compare" / case
        folder.mkdir(parents=True, exist_ok=True)
        if not args.docs:
            _run(case, model, folder, args.driver or DRIVERS, args.reuse)
        paths = (folder / f"{driver}.json" for driver in args.driver or DRIVERS)
        results += [json.loads(path.read_text()) for path in paths if path.exists()]
    print(tables.details(results))
    if args.docs:
        tables.write_docs(results)
    missed = [f"{r['case']}, {r['driver']}: {miss}" for r in results for miss in misses(r)]
    print("\n".join(["", *missed]) if missed else "\nhoistcheck is within every limit.")
    return bool(missed)


def _run(case: str, model: BenchModel, folder: Path, drivers, reuse: bool) -> None:
    modules, seconds = {}, {}
    for name, arguments in contenders(case.endswith("+tiled")).items():
        print(f"{case}: compiling {name}", file=sys.stderr)
        modules[name] = folder / f"{name.replace(' ', '-').replace(',', '')}.vmfb"
        seconds[name] = build(model, arguments, modules[name], reuse)
    for driver in drivers:
        print(f"{case}: measuring under {driver}", file=sys.stderr)
        result = compare(model, modules, driver)
        for name, taken in seconds.items():
            result["builds"][name]["compile_seconds"] = taken
        facts = {"case": case, "driver": driver, "weight_bytes": model.weight_bytes}
        document = facts | result | {"versions": tool_versions()}
        write_text(folder / f"{driver}.json", json.dumps(document, indent=2))


if __name__ == "__main__":
    sys.exit(main())
