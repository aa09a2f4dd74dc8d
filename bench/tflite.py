"""TFLite files under hoistcheck, beside LiteRT with its default delegate, on one thread.

    python -m bench.tflite MODEL.tflite... [--policy POLICY] [--arm CPU]

Both run in this process, in turns, timed by the thread's CPU time. It exits 1 if a model misses a
limit. With --arm, each model is also compiled for that CPU and run under qemu-user.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import iree.runtime as rt
import numpy as np
from ai_edge_litert.interpreter import Interpreter

from tools import aarch64

MAX_DIFFERENCE, MAX_CONSTANTS = 0.02, 1.03
MAX_OVER_LITERT, SPARE_SECONDS = 2, 0.25e-3
SAMPLES, ROUNDS, ROUND_SECONDS = 8, 15, 0.03


class Compiled:
    """A module's `main`, under the driver that uses only the calling thread."""

    def __init__(self, path: Path) -> None:
        config = rt.Config("local-sync")
        module = rt.VmModule.copy_buffer(config.vm_instance, path.read_bytes())
        self._device, self._function = config.device, module.lookup_function("main")
        self._context = rt.VmContext(config.vm_instance, [*config.default_vm_modules, module])

    def bind(self, inputs: Sequence[np.ndarray]) -> None:
        self._arguments = rt.VmVariantList(len(inputs))
        for array in inputs:
            self._arguments.push_ref(rt.asdevicearray(self._device, array)._buffer_view)

    def invoke(self) -> rt.VmVariantList:
        results = rt.VmVariantList(1)
        self._context.invoke(self._function, self._arguments, results)
        return results

    def outputs(self) -> list[np.ndarray]:
        results = self.invoke()
        views = (results.get_as_object(n, rt.HalBufferView) for n in range(len(results)))
        return [rt.DeviceArray(self._device, view).to_host().copy() for view in views]


def compile_and_report(model: Path, folder: Path, flags: Sequence[str]) -> tuple[Path, dict]:
    """Returns the module, and the report of its build."""
    command = [sys.executable, "-m", "hoistcheck", "report", model, "--json", *flags]
    options = [f"--save-temps={folder}", "--rounds=1", "--sample-time=0"]
    done = subprocess.run([*command, *options], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return next(folder.rglob("module.vmfb")), json.loads(done.stdout)["builds"][0]


def random_input(port: dict, random: np.random.Generator) -> np.ndarray:
    if np.issubdtype(port["dtype"], np.floating):
        return random.standard_normal(port["shape"]).astype(port["dtype"])
    if not port["quantization"][0]:
        return random.integers(0, 2, port["shape"]).astype(port["dtype"])
    limits = np.iinfo(port["dtype"])
    return random.integers(limits.min, limits.max, port["shape"], port["dtype"], endpoint=True)


def difference(ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]) -> float:
    """Returns the mean difference over the range of `theirs`, for the output where it is most."""
    shares = []
    for actual, expected in zip(ours, theirs, strict=True):
        actual, expected = actual.view(expected.dtype).astype(float), expected.astype(float)
        shares.append(np.abs(actual - expected).mean() / (np.ptp(expected) or 1))
    return max(shares)


def time_in_turns(*calls: Callable[[], object]) -> list[float]:
    """Returns the median seconds of each call."""
    samples = [[] for _ in calls]
    for _ in range(ROUNDS):
        for call, seconds in zip(calls, samples, strict=True):
            call()
            count, start = 0, time.thread_time()
            while (spent := time.thread_time() - start) < ROUND_SECONDS or not count:
                call()
                count += 1
            seconds.append(spent / count)
    return [statistics.median(seconds) for seconds in samples]


def measure(model: Path, folder: Path, policy: str, arm: str | None) -> dict:
    module, build = compile_and_report(model, folder / "host", [f"--policy={policy}"])
    compiled, interpreter = Compiled(module), Interpreter(str(model), num_threads=1)
    interpreter.allocate_tensors()
    random, differences, first = np.random.default_rng(0), [], None
    for _ in range(SAMPLES):
        inputs = [random_input(port, random) for port in interpreter.get_input_details()]
        for port, array in zip(interpreter.get_input_details(), inputs, strict=True):
            interpreter.set_tensor(port["index"], array)
        interpreter.invoke()
        theirs = [interpreter.get_tensor(p["index"]) for p in interpreter.get_output_details()]
        compiled.bind(inputs)
        ours = compiled.outputs()
        differences.append(difference(ours, theirs))
        first = first or (inputs, ours)
    seconds, litert_seconds = time_in_turns(compiled.invoke, interpreter.invoke)
    names = {tensor["name"] for tensor in interpreter.get_tensor_details()}
    rows = [row for row in build["rows"] if not row["made_up"]]
    result = {
        "model": model.stem,
        "seconds": seconds,
        "litert_seconds": litert_seconds,
        "difference": max(differences),
        "constants": build["constants_bytes"] / model.stat().st_size,
        "weights": len(rows),
        # A weight's scales are called WEIGHT/scale.
        "named": sum(bool({r["name"], r["name"].rpartition("/")[0]} & names) for r in rows),
        "unattributed": any(
            r["name"] == "[unattributed]" and r["file_bytes"] for r in build["rows"]
        ),
    }
    if arm:
        flags = [f"--policy={policy}", *aarch64.target_flags(arm)]
        module, _ = compile_and_report(model, folder / "arm", flags)
        inputs, ours = first
        result["arm"] = difference(aarch64.run(module, inputs, len(ours), cpu=arm), ours)
    return result


def misses(result: dict) -> list[str]:
    limit = MAX_OVER_LITERT * result["litert_seconds"] + SPARE_SECONDS
    checks = {
        "is too slow": result["seconds"] > limit,
        "differs from LiteRT": not result["difference"] <= MAX_DIFFERENCE,
        "has too many constants": result["constants"] > MAX_CONSTANTS,
        "has weights with no name": result["named"] < result["weights"] or result["unattributed"],
        "differs on Arm": not result.get("arm", 0) <= MAX_DIFFERENCE,
    }
    return [f"{result['model']} {what}" for what, missed in checks.items() if missed]


def table(results: list[dict], arm: str | None) -> str:
    head = ["model", "ms", "LiteRT, ms", "over LiteRT", "mean difference over the range"]
    head += ["constants over the file", "weights named"]
    if arm:
        head.append(f"{arm} against this CPU")
    rows = [head, ["---"] + ["--:"] * (len(head) - 1)]
    for result in results:
        ours, theirs = result["seconds"], result["litert_seconds"]
        row = [result["model"], f"{ours * 1e3:.3f}", f"{theirs * 1e3:.3f}", f"{ours / theirs:.2f}"]
        row += [f"{result['difference']:.3%}", f"{result['constants']:.2f}"]
        row.append(f"{result['named']} of {result['weights']}")
        if arm:
            row.append(f"{result['arm']:.1e}" if result["arm"] else "identical")
        rows.append(row)
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL.tflite")
    parser.add_argument("--policy", default="compact")
    parser.add_argument("--arm", metavar="CPU", help="such as cortex-a53")
    args = parser.parse_args()
    results = []
    for model in args.models:
        print(f"{model.name}: compiling and measuring", file=sys.stderr)
        with tempfile.TemporaryDirectory() as folder:
            results.append(measure(model, Path(folder), args.policy, args.arm))
    print(table(results, args.arm))
    missed = [miss for result in results for miss in misses(result)]
    print("\n".join(["", *missed]) if missed else "\nhoistcheck is within every limit.")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
