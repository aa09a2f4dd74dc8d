"""hoistcheck beside onnxruntime at its fastest and stock IREE, on real models.

    python -m bench.compare [MODEL...] [--reuse] [--only compile|tables] [--docs]

It exits 1 if hoistcheck misses a limit or its outputs differ from onnxruntime's.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import time
from dataclasses import asdict
from pathlib import Path

import hoistcheck
from bench import tables, turns
from bench.models import HEADLINE, BenchModel, get
from hoistcheck.runtime.statistics import paired_ratio
from hoistcheck.support.files import write_text
from hoistcheck.verify.outputs import compare_outputs
from hoistcheck.version import tool_versions

# The most latency on one thread, as a share of onnxruntime's.
LIMITS = {
    "minilm_w8": 0.65,
    "minilm_f16": 0.9,
    "minilm_qdq": 0.9,
    "minilm_q4": 0.7,
    "minilm_dynamic": 1.4,
    "resnet50_w8": 1.0,
    "smollm2_w8": 0.5,
    "mobilenet_v2_w8": 1.5,
    "resnet50_qdq": 1.5,
    "dinov2_1370_w8": 0.85,
}
# The same under `fast`, on a CPU with VNNI. No other model is built under that policy.
FAST_LIMITS = {
    "minilm_w8": 0.35,
    "minilm_q4": 0.4,
    "smollm2_w8": 0.3,
    "resnet50_w8": 0.55,
    "dinov2_1370_w8": 0.65,
}
MAX_CONSTANTS, MAX_COMPILE = 1.03, 1.25
# Where activations are quantized, a last bit of a sum can move an output by a few of 255 steps.
TOLERANCE, QUANTIZED_TOLERANCE, FAST_TOLERANCE = 1e-4, 0.03, 0.08
TURNS = 12


def build(model: BenchModel, policy: str, output: Path, reuse: bool) -> dict:
    """Compiles from the .onnx file. Returns the seconds that it took, by the clock and of CPU."""
    record = output.with_suffix(".json")
    if not (reuse and output.exists() and record.exists()):
        dims = [f"--dim={name}={size}" for name, size in model.dims.items()]
        command = [sys.executable, "-m", "hoistcheck", "compile", model.path, "-o", output]
        start, before = time.perf_counter(), os.times()
        done = subprocess.run(
            [*command, *dims, f"--policy={policy}", "--no-verify"], capture_output=True, text=True
        )
        if done.returncode:
            sys.exit(done.stderr)
        cpu = sum(os.times()[2:4]) - sum(before[2:4])
        seconds = {"compile_seconds": time.perf_counter() - start, "compile_cpu_seconds": cpu}
        write_text(record, json.dumps(seconds))
    return json.loads(record.read_text())


def measure(model: BenchModel, modules: dict[str, Path], builds: dict[str, dict]) -> dict:
    options = hoistcheck.RunOptions(
        inputs=[hoistcheck.Input(model.inputs)], rounds=1, sample_seconds=0
    )
    for name, module in modules.items():
        found = hoistcheck.measure(module, options)
        builds[name] |= {
            "constants_bytes": found.constants_bytes,
            "load_bytes": found.load_bytes,
            "footprint_bytes": found.footprint_bytes,
            "rss_bytes": found.rss.peak_bytes,
        }
    latency, ours = {}, {name: path for name, path in modules.items() if name != "stock"}
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as fresh:
        for name, module in ours.items():
            outputs = fresh.apply(turns.outputs, (model, module))
            builds[name]["error"] = compare_outputs(*outputs, TOLERANCE).error
        for threads, timed in ((1, modules), (2, ours)):
            samples = fresh.apply(turns.time_in_turns, (model, timed, threads, TURNS))
            seconds = {name: statistics.median(each) for name, each in samples.items()}
            peer = min(turns.SESSIONS, key=seconds.get)
            latency[str(threads)] = {
                "seconds": seconds | {"peer": seconds[peer]},
                "peer": peer,
                "over_peer": {
                    name: asdict(paired_ratio(samples[name], samples[peer]).interval)
                    for name in ours
                },
                "samples": samples,
            }
        peer_bytes = fresh.apply(turns.memory_growth, (model, latency["1"]["peer"]))
    return {
        "model": model.name,
        "weight_bytes": model.weight_bytes,
        "builds": builds,
        "latency": latency,
        "peer_rss_bytes": peer_bytes,
        "machine": asdict(found.machine),
        "versions": tool_versions(),
    }


def misses(result: dict, policy: str) -> list[str]:
    """A latency limit is met only if the whole interval is within it."""
    name, ours, stock = result["model"], result["builds"][policy], result["builds"]["stock"]
    tolerance = QUANTIZED_TOLERANCE if name.endswith(("_qdq", "_dynamic")) else TOLERANCE
    checks = [
        ("constants over weights", ours["constants_bytes"] / result["weight_bytes"], MAX_CONSTANTS),
        ("bytes made at load", ours["load_bytes"], 0),
        (
            "compile time over stock's",
            ours["compile_cpu_seconds"] / stock["compile_cpu_seconds"],
            MAX_COMPILE,
        ),
        ("output error", ours["error"], FAST_TOLERANCE if policy == "fast" else tolerance),
        (
            "latency over onnxruntime's",
            result["latency"]["1"]["over_peer"][policy]["high"],
            FAST_LIMITS[name] if policy == "fast" else LIMITS.get(name, 1.5),
        ),
    ]
    return [
        f"{name}, {policy}: {what} is {'unknown' if value is None else f'{value:.3g}'}, "
        f"over {limit:g}"
        for what, value, limit in checks
        if value is None or value > limit
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=HEADLINE, metavar="MODEL")
    parser.add_argument(
        "--reuse",
        nargs="?",
        const="all",
        choices=("all", "stock"),
        help="keep the modules of the last run",
    )
    parser.add_argument("--only", choices=("compile", "tables"), help="measure nothing")
    parser.add_argument("--docs", action="store_true", help="write the tables into the manual")
    args = parser.parse_args()
    results = []
    for model in map(get, args.models):
        folder = model.path.parent / "compare" / model.name
        folder.mkdir(parents=True, exist_ok=True)
        saved = folder / "result.json"
        if args.only != "tables":
            print(f"{model.name}: compiling", file=sys.stderr)
            policies = ["stock", "compact", *(["fast"] if model.name in FAST_LIMITS else [])]
            modules = {policy: folder / f"{policy}.vmfb" for policy in policies}
            builds = {
                policy: build(model, policy, module, args.reuse in ("all", policy))
                for policy, module in modules.items()
            }
            if args.only == "compile":
                continue
            print(f"{model.name}: measuring", file=sys.stderr)
            write_text(saved, json.dumps(measure(model, modules, builds), indent=2))
        results.append(json.loads(saved.read_text()))
    if not results:
        return 0
    on_two = "On two threads:", tables.latency(results, "2")
    print(tables.latency(results), *on_two, tables.memory(results), sep="\n\n")
    if args.docs:
        tables.write_docs(results)
    built = [(each, policy) for each in results for policy in each["builds"] if policy != "stock"]
    missed = [miss for each in built for miss in misses(*each)]
    print("\n".join(["", *missed]) if missed else "\nhoistcheck is within every limit.")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
