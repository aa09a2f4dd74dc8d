"""Runs ONNX's node tests through hoistcheck, and counts the outcomes.

    python -m bench.onnx_conformance [PATTERN] [--weights] [--stock] [--jobs N]

Stock IREE gets the tests that hoistcheck does not get right, or with --stock all of them.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnx
from iree.compiler.tools.import_onnx import __main__ as import_onnx
from onnx.backend.test.case.node import collect_testcases

from hoistcheck.support.errors import InputError
from hoistcheck.toolchain.compiler import Compiler
from tests.frontend.onnx.support import HOST
from tests.generators import running
from tests.generators.cases import Case, Tolerance
from tests.generators.running import Failed, Outcome

_BATCH = 40
_RANDOM = re.compile(r"bernoulli|training_dropout(?!_zero_ratio)")
"""These expect the very numbers that NumPy's generator gives."""
_ROUNDED = ("float16", "bfloat16", "float32", "float64")
_CASES: list[Case] = []


def _case(test, *, weights: bool) -> Case:
    name, model = test.name.removeprefix("test_"), test.model
    inputs, outputs = ([_value(each) for each in side] for side in test.data_sets[0])
    model.graph.name = "main"
    if weights:
        inputs = _store(model, inputs)

    def check(results: list[np.ndarray]) -> str | None:
        for actual, expected in zip(results, map(running.carried, outputs), strict=True):
            if actual.shape != expected.shape:
                return f"the shape is {actual.shape}, not {expected.shape}"
            if (wrong := ~_agrees(actual, expected, test)).any():
                return f"{wrong.sum()} differ, such as {actual[wrong][0]} for {expected[wrong][0]}"
        return None

    def reference() -> list:
        if _RANDOM.match(name):
            raise ValueError("it is random")
        return outputs

    content = model.SerializeToString()
    return Case(name, ".onnx", content, inputs, reference, Tolerance(), check=check)


def _value(value):
    """A sequence is a list."""
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return value if value is None or isinstance(value, list) else np.asarray(value)


def _store(model: onnx.ModelProto, inputs: list) -> list:
    """Makes initializers of a model's tensor inputs, and returns the other inputs."""
    kept = []
    for port, value in zip(list(model.graph.input), inputs, strict=True):
        if port.type.HasField("tensor_type"):
            model.graph.initializer.append(onnx.numpy_helper.from_array(value, port.name))
            model.graph.input.remove(port)
        else:
            kept.append(value)
    model.ir_version = max(model.ir_version, 4)
    return kept


def _agrees(actual: np.ndarray, expected: np.ndarray, test) -> np.ndarray:
    if expected.dtype.kind in "biu":
        return np.asarray(actual == expected)
    rtol = atol = 0.0
    if expected.dtype.name in _ROUNDED:
        rtol, atol = max(test.rtol, 2**-6 * (expected.dtype.name == "bfloat16")), test.atol
    wide = (each.astype(np.float64) for each in (actual, expected))
    return np.asarray(np.isclose(*wide, rtol, atol, equal_nan=True))


def _ours(numbers: list[int]) -> list[tuple[Outcome, str]]:
    with tempfile.TemporaryDirectory() as folder:
        outcomes = running.run([_CASES[each] for each in numbers], Path(folder))
    is_named = re.compile(r"\b(node|tensor|input|output) '").search
    return [
        (Outcome.CRASHED if outcome is Outcome.REFUSED and not is_named(said) else outcome, said)
        for outcome, said in outcomes
    ]


def _stock(numbers: list[int]) -> list[tuple[Outcome, str]]:
    outcomes = []
    with tempfile.TemporaryDirectory() as folder:
        cases = [_CASES[each] for each in numbers]
        modules = running.isolated(lambda case: _compile(case, Path(folder)), cases, 120)
        for case, found in zip(cases, modules, strict=True):
            is_refused = isinstance(found, Failed)
            (expected,) = running.isolated(lambda case: case.reference(), [case], 5)
            if not is_refused:
                calls = [(found, "main", case.inputs)]
                (found,) = running.isolated(lambda call: running.call(*call), calls, 5)
            outcomes.append(running.judge(case, found, expected, is_refused))
    return outcomes


def _compile(case: Case, folder: Path) -> Path:
    """For stock IREE, any error message counts as a refusal."""
    model, source, module = (folder / f"{case.name}.{end}" for end in ("onnx", "mlir", "vmfb"))
    model.write_bytes(case.content)
    try:
        import_onnx.main(import_onnx.parse_arguments([str(model), "-o", str(source)]))
    except Exception as error:
        raise InputError(str(error)) from None
    ended = subprocess.run([Compiler.find().path, source, *HOST, "-o", module], capture_output=True)
    if 0 < ended.returncode < 128:
        raise InputError(ended.stderr.decode(errors="replace"))
    ended.check_returncode()
    return module


def _count(tool, numbers: list[int], jobs: int) -> dict[int, Outcome]:
    batches = [numbers[start : start + _BATCH] for start in range(0, len(numbers), _BATCH)]
    found = {}
    with ProcessPoolExecutor(jobs) as pool:
        for batch, outcomes in zip(batches, pool.map(tool, batches), strict=True):
            for number, (outcome, said) in zip(batch, outcomes, strict=True):
                found[number] = outcome
                if tool is _ours and outcome not in running.GOOD:
                    print(_CASES[number].name, outcome, *said.split(), flush=True)
    return found


def main() -> int:
    """Prints each test that hoistcheck does not get right, and a Markdown table of the counts."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run only the tests that match")
    parser.add_argument("--weights", action="store_true", help="store the inputs in the model")
    parser.add_argument("--stock", action="store_true", help="give stock IREE every test")
    parser.add_argument("--jobs", type=int, default=2)
    args = parser.parse_args()
    with warnings.catch_warnings(action="ignore"):
        tests = [test for test in collect_testcases() if re.search(args.pattern, test.name)]
    _CASES.extend(_case(test, weights=args.weights) for test in sorted(tests, key=lambda t: t.name))
    ours = _count(_ours, list(range(len(_CASES))), args.jobs)
    missed = [number for number, outcome in ours.items() if outcome not in running.GOOD]
    stock = _count(_stock, list(ours) if args.stock else missed, args.jobs)
    print(f"\n{len(ours)} tests, onnx {version('onnx')}, IREE {version('iree-base-compiler')}\n")
    print("| outcome | stock IREE | hoistcheck |\n|---|--:|--:|")
    for outcome in Outcome:
        counts = (f"{Counter(each.values())[outcome]:,}" for each in (stock, ours))
        print(f"| {outcome} | {' | '.join(counts)} |")
    behind = [_CASES[number].name for number in missed if stock[number] is Outcome.RIGHT]
    print(f"\nRight only under stock IREE: {', '.join(behind) or 'none'}")
    return int(bool(behind) or Outcome.WRONG in ours.values())


if __name__ == "__main__":
    sys.exit(main())
