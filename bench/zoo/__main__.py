"""Compiles each model of the zoo with no flag, and runs it beside its own runtime.

python -m bench.zoo [PATTERN] [--reuse] [--docs]
"""

import argparse
import json
import math
import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import hoistcheck
from bench.zoo import peers
from bench.zoo.catalog import MODELS, Call, Model
from bench.zoo.sources import FOLDER
from hoistcheck.artifacts.module import read_module
from hoistcheck.runtime.inputs import prepare_call
from hoistcheck.verify.outputs import compare_outputs

PAGE = Path(__file__).parents[2] / "docs" / "zoo.md"

_TOLERANCE = 1e-3
_TIMES_NOISE = 3
_SECONDS, _LEAST_TURNS = 2, 3
_COMPILE = """
import hoistcheck, json, re, resource, sys
try:
    built = hoistcheck.compile(*sys.argv[1:])
except hoistcheck.HoistcheckError as error:
    found = {"failure": str(error)}
else:
    constants = sum(each.bytes for each in built.stored)
    found = {"constants": constants, "verification": built.verification.summary}
own = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
children = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(json.dumps(found | {"memory": 1024 * (own + children)}))
"""
"""The memory is the peak of this process and that of its largest child, added."""


def _compile(source: Path, module: Path) -> dict:
    start = time.perf_counter()
    child = subprocess.Popen(
        [sys.executable, "-c", _COMPILE, source, module], stdout=subprocess.PIPE
    )
    answer, (_, _, usage) = child.stdout.read(), os.wait4(child.pid, 0)
    costs = {"seconds": time.perf_counter() - start, "cpu_seconds": usage.ru_utime + usage.ru_stime}
    return json.loads(answer or '{"failure": "it crashed"}') | costs


def inputs_of(module: Path, call: Call) -> list[np.ndarray]:
    """What a call does not give is generated. Bytes take all their values."""
    settings = {key: call[key] for key in ("dims", "prompt", "decode", "seed") if key in call}
    given = {key: value for key, value in call.items() if key not in settings}
    workload = hoistcheck.Workload(
        inputs=[hoistcheck.Input(x, key) for key, x in given.items() if isinstance(x, np.ndarray)],
        shapes={key: shape for key, shape in given.items() if isinstance(shape, tuple)},
        **settings,
    )
    arrays, random = (
        prepare_call(read_module(module), workload).arrays,
        np.random.default_rng(workload.seed),
    )
    return [
        random.integers(0, 256, x.shape).astype(info.dtype)
        if info.dtype in ("i1", "u1")
        else x.astype(info.dtype)
        for x, info in zip(arrays, hoistcheck.load(module).inputs, strict=True)
    ]


def _distance(outputs: list, others: list) -> float:
    error = compare_outputs(outputs, others, 0).error
    return math.inf if error is None else error


def _run(model: Model, source: Path, path: Path) -> dict:
    """Each runtime gets the calls in one order, as a model may have state."""
    module = hoistcheck.load(path, threads=1)
    plain, fast = (peers.open_peer(source, optimized=each) for each in (False, True))
    shaken = peers.open_shaken(source)
    errors, noises = [], []
    for call in model.calls:
        arrays = inputs_of(path, call)
        expected = plain(arrays)
        errors.append(_distance(module.run(arrays), expected))
        noises += (_distance(each, expected) for each in (fast(arrays), shaken(arrays)))
    times: tuple[list[float], list[float]] = [], []
    while len(times[0]) < _LEAST_TURNS or sum(map(sum, times)) < _SECONDS:
        for run, found in zip((module.run, fast), times, strict=True):
            for _ in range(1 if found and found[-1] > 0.02 else 3):
                start = time.thread_time()
                run(arrays)
            found.append(time.thread_time() - start)
    return {
        "error": max(errors),
        "noise": max(noises),
        "time": statistics.median(times[0]),
        "peer_time": statistics.median(times[1]),
        "ratio": statistics.median(ours / theirs for ours, theirs in zip(*times, strict=True)),
    }


def _try(name: str, *, reuse: bool) -> dict:
    source, module = MODELS[name].source.fetch(), FOLDER / f"{name}.vmfb"
    record = module.with_suffix(".json")
    if not (reuse and record.exists()):
        record.write_text(json.dumps(_compile(source, module)))
    result = json.loads(record.read_text()) | {"name": name, "format": source.suffix[1:]}
    if "failure" not in result:
        result["failure"] = None
        try:
            result |= _run(MODELS[name], source, module) | {"weights": peers.weight_bytes(source)}
        except hoistcheck.HoistcheckError as error:
            result["failure"] = str(error)
    result["failure"] = result["failure"] and result["failure"].replace(str(source), source.name)
    return result


def _verdict(result: dict) -> str:
    if result["failure"]:
        return "no module"
    if result["error"] <= _TOLERANCE:
        return "yes"
    if result["noise"] > 0.25:
        return "cannot tell"
    return "within noise" if result["error"] <= _TIMES_NOISE * result["noise"] else "**no**"


def _row(result: dict) -> str:
    model = MODELS[result["name"]]
    cells = [
        f"{result['name']}",
        f"{model.task}, {result['format']}",
        model.source.description,
        _verdict(result),
    ]
    if not result["failure"]:
        cells += [
            f"{result['error']:.0e} ({result['noise']:.0e})",
            f"{result['weights'] / 1e6:.2f}",
            f"{result['constants'] / result['weights']:.2f}",
            f"{result['time'] * 1000:.3g}"
            if result["time"] < 1
            else f"{result['time'] * 1000:.0f}",
            f"{result['ratio']:.2f}",
            f"{result['cpu_seconds']:.0f}",
            f"{result['memory'] / 1e9:.1f}",
        ]
    return f"| {' | '.join(cells)} |"


def _table(results: list[dict]) -> str:
    head = (
        "| model | is | from | right | error (noise) | weights, MB | constants over weights | ms "
    )
    head += "| over its runtime | compile, s | compile, GB |\n|---|---|---|---" + "|--:" * 7 + "|"
    ratios = [each["ratio"] for each in results if not each["failure"]] or [math.nan]
    share = statistics.geometric_mean(ratios)
    mean = f"The geometric mean of the times is {share:.2f} of their runtimes'."
    failures = (
        f"- {each['name']}: `{each['failure'].splitlines()[0]}`"
        for each in results
        if each["failure"]
    )
    return "\n".join([head, *map(_row, results), "", mean, "", *failures]).rstrip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--reuse", action="store_true", help="take the last run's modules")
    parser.add_argument("--docs", action="store_true", help=f"write the table into {PAGE.name}")
    args, results = parser.parse_args(), []
    FOLDER.mkdir(parents=True, exist_ok=True)
    for name in (name for name in MODELS if re.search(args.pattern, name)):
        results.append(result := _try(name, reuse=args.reuse))
        said = result["failure"] or result["verification"]
        print(
            _row(result), f"{result['cpu_seconds']:.0f} CPU s;", said, file=sys.stderr, flush=True
        )
    print(_table(results))
    if args.docs:
        between = re.compile(r"(?<=<!-- bench.zoo -->\n).*?(?=<!-- end -->)", re.DOTALL)
        PAGE.write_text(between.sub(lambda _: f"\n{_table(results)}\n\n", PAGE.read_text()))


if __name__ == "__main__":
    main()
