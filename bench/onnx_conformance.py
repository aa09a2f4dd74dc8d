"""Runs all of ONNX's node tests through hoistcheck and through stock IREE, and counts the outcomes.

    python -m bench.onnx_conformance [PATTERN] [--alone] [--weights] [--list] [--cache FOLDER]

Most of a small compilation is fixed cost. So each test is imported by itself, and the imported
functions are compiled as one module, many at a time. A test that fails or is wrong is compiled
alone, from its ONNX file, and that decides its outcome. `--alone` does this for every test.
"""

import argparse
import contextlib
import hashlib
import io
import os
import pickle
import re
import resource
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from iree.compiler.tools.import_onnx import __main__ as import_onnx

import hoistcheck
from bench.node_cases import (
    FUNCTION,
    Buffer,
    Case,
    Outlook,
    call,
    code_of,
    collect,
    difference,
    merge,
    outlook_of,
)
from hoistcheck import cli
from hoistcheck.frontend.onnx.child_process import import_file
from hoistcheck.toolchain.compiler import Compiler, CompilerError

_FLAGS = (
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",
    "--mlir-disable-threading",
)
_BATCH_CASES = 40
_BATCH_NODES = 600
_COMPILE_SECONDS = 120
_RUN_SECONDS = 5
_BLAMED = re.compile(rb"\bbatched_(\d+)\"?:\d+:\d+\)?: error|error: loc\(\D*batched_(\d+)")
_RANDOM = re.compile(r"bernoulli|training_dropout(?!_zero_ratio)")
"""These expect the very numbers that NumPy's generator gives."""


class Outcome(StrEnum):
    RIGHT = "right"
    REFUSED = "refused"
    RANDOM = "random, so not compared"
    COMPILER_CRASH = "crashes the compiler"
    RUN_FAILURE = "fails when it runs"
    WRONG = "silently wrong"


@dataclass(frozen=True)
class Ended:
    """An outcome, and what was seen."""

    outcome: Outcome
    detail: str = ""


Result = Ended | list[Buffer]
"""What a case gave, or why it gave nothing."""


class Hoistcheck:
    """`hoistcheck compile`, with its default policy."""

    name = "hoistcheck"

    def to_mlir(self, model: Path, output: Path) -> tuple[str, ...]:
        return import_file(model, hoistcheck.OnnxOptions(), output).flags

    def compile_batch(self, source: Path, module: Path, flags: Sequence[str]) -> bytes | None:
        """Returns the compiler's messages if it fails."""
        try:
            hoistcheck.compile(source, module, flags=[*_FLAGS, *flags])
        except CompilerError as error:
            return error.ended.stderr
        return None

    def compile_alone(self, model: Path, module: Path) -> Ended | None:
        """A refusal counts only if it names a node or a tensor of the model."""
        with contextlib.redirect_stderr(io.StringIO()) as messages:
            status = cli.main(["compile", str(model), *_FLAGS, "-o", str(module)])
        if not status:
            return None
        message = messages.getvalue().partition("error: ")[2].partition("\nTo reproduce")[0]
        is_clear = re.search(r"\b(node|tensor|input|output) '", message)
        return Ended(Outcome.REFUSED if is_clear else Outcome.COMPILER_CRASH, message.strip())


class Stock:
    """iree-import-onnx and iree-compile."""

    name = "stock"

    def to_mlir(self, model: Path, output: Path) -> tuple[str, ...]:
        import_onnx.main(import_onnx.parse_arguments([str(model), "-o", str(output)]))
        return ()

    def compile_batch(self, source: Path, module: Path, flags: Sequence[str]) -> bytes | None:
        ended = self._compile(source, module)
        return ended.stderr if ended.returncode else None

    def compile_alone(self, model: Path, module: Path) -> Ended | None:
        """Any error message counts as a refusal."""
        source = model.with_suffix(".mlir")
        try:
            self.to_mlir(model, source)
        except Exception as error:
            return Ended(Outcome.REFUSED, str(error)[:300])
        ended = self._compile(source, module)
        if not ended.returncode:
            return None
        outcome = Outcome.REFUSED if 0 < ended.returncode < 128 else Outcome.COMPILER_CRASH
        return Ended(outcome, ended.stderr.decode(errors="replace")[:300])

    def _compile(self, source: Path, module: Path) -> subprocess.CompletedProcess[bytes]:
        command = [Compiler.find().path, source, *_FLAGS, "-o", module]
        return subprocess.run(command, capture_output=True)


Tool = Hoistcheck | Stock


@dataclass(frozen=True, eq=False)
class Job:
    """A case on its way through a tool."""

    case: Case
    model: Path
    stored: Path
    """Where its result is kept. The name is a hash of the imported module and the inputs."""
    flags: tuple[str, ...] = ()
    """What the import asks of the compiler."""
    outlook: Outlook = Outlook.DOUBTFUL

    @property
    def imported(self) -> Path:
        return self.model.with_suffix(".imported")

    @property
    def operators(self) -> frozenset[str]:
        return frozenset(node.op_type for node in self.case.model.graph.node)

    @property
    def kind(self) -> tuple[tuple[str, ...], bool]:
        """What the jobs of a batch share. Empty tensors often crash the compiler, late."""
        return self.flags, any(
            not np.size(each) for each in (*self.case.inputs, *self.case.outputs)
        )

    def saved(self) -> "Job":
        self.model.with_suffix(".job").write_bytes(pickle.dumps(self))
        return self

    def finish(self, result: Result) -> None:
        draft = self.stored.with_suffix(".draft")
        draft.write_bytes(pickle.dumps(result))
        draft.replace(self.stored)


@dataclass(frozen=True)
class Died:
    """A child gave no answer."""

    cause: str


def forked(seconds: int, function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a function in a silent copy of this process, which may crash or use up its CPU time."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
            resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            try:
                answer = function(*arguments)
            except Exception as error:
                answer = Died(f"{type(error).__name__}: {str(error)[:300]}")
            with os.fdopen(writer, "wb") as pipe:
                pickle.dump(answer, pipe)
        finally:
            os._exit(0)
    os.close(writer)
    with os.fdopen(reader, "rb") as pipe:
        reply = pipe.read()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return Died(str(signal.strsignal(-status))) if status else pickle.loads(reply)


def run_cases(
    tool: Tool, cases: Sequence[Case], cache: Path, *, alone: bool
) -> Iterator[tuple[Case, Ended]]:
    """Yields each case with its outcome."""
    for batch in _batches(cases):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            while forked(_COMPILE_SECONDS, _import_each, tool, batch, folder, cache):
                pass  # It goes on after the case that crashed it.
            jobs = [pickle.loads((folder / f"{case.name}.job").read_bytes()) for case in batch]
            waiting = {job.stored: job for job in jobs if not job.stored.exists()}.values()
            good = [job for job in waiting if job.outlook is Outlook.GOOD and not alone]
            for kind in sorted({job.kind for job in good}):
                _run_batch(tool, [job for job in good if job.kind == kind])
            for job in jobs:
                # A test that writes outside its buffer can spoil another's result.
                if not job.stored.exists() or (
                    job in good and _judge(job).outcome is Outcome.WRONG
                ):
                    _run_alone(tool, job)
                yield job.case, _judge(job)


def _batches(cases: Sequence[Case]) -> Iterator[list[Case]]:
    batch: list[Case] = []
    for case in cases:
        batch.append(case)
        nodes = sum(len(each.model.graph.node) for each in batch)
        if len(batch) == _BATCH_CASES or nodes >= _BATCH_NODES or case is cases[-1]:
            yield batch
            batch = []


def _import_each(tool: Tool, cases: Sequence[Case], folder: Path, cache: Path) -> None:
    """Saves a job for each case that has none yet, and improves on it until something fails."""
    for case in cases:
        model = folder / f"{case.name}.onnx"
        if model.exists():
            continue
        job = Job(case, model, model.with_suffix(".result")).saved()
        model.write_bytes(case.model.SerializeToString())
        with contextlib.suppress(Exception):
            flags = tool.to_mlir(model, job.imported)
            inputs = [each.tobytes() for each in case.inputs if isinstance(each, np.ndarray)]
            key = hashlib.sha256(repr((flags, code_of(job.imported), inputs)).encode()).hexdigest()
            job = replace(job, stored=cache / f"{tool.name}-{key}", flags=flags).saved()
            if not job.stored.exists():
                replace(job, outlook=outlook_of(job.imported)).saved()


def _run_batch(tool: Tool, jobs: list[Job], *, joined: bool = True) -> None:
    """Finishes the jobs that compile together.

    One `joined` function compiles in half the time of many, but cannot tell whose call failed.
    """
    if len(jobs) <= 1:
        return
    module = jobs[0].model.with_name("batch.vmfb")
    failure = forked(_COMPILE_SECONDS, _compile_together, tool, jobs, joined, module)
    if failure is not None:
        for part in _regroup(jobs, b"" if isinstance(failure, Died) else failure):
            _run_batch(tool, part, joined=joined)
    elif not joined:
        for number, job in enumerate(jobs):
            job.finish(_call(module, f"case_{number}", job.case.inputs))
    else:
        results = _call(module, FUNCTION, [each for job in jobs for each in job.case.inputs])
        if isinstance(results, Ended):
            _run_batch(tool, jobs, joined=False)
            return
        for job in jobs:
            count = len(job.case.outputs)
            job.finish(results[:count])
            results = results[count:]


def _regroup(jobs: list[Job], errors: bytes) -> list[list[Job]]:
    """Returns the batches to try after a failure, without the cases that the errors point at.

    Tests of one operator tend to fail together, so they are kept away from the others.
    """
    blamed = [jobs[int(b"".join(groups))] for groups in _BLAMED.findall(errors)]
    if not blamed:
        return [jobs[: len(jobs) // 2], jobs[len(jobs) // 2 :]]
    suspects = {job.operators for job in blamed}
    rest = [job for job in jobs if job not in blamed]
    return [
        [job for job in rest if job.operators not in suspects],
        [job for job in rest if job.operators in suspects],
    ]


def _compile_together(tool: Tool, jobs: list[Job], joined: bool, module: Path) -> bytes | None:
    source = module.with_suffix(".mlirbc")
    merge([job.imported for job in jobs], source, joined=joined)
    return tool.compile_batch(source, module, jobs[0].flags)


def _run_alone(tool: Tool, job: Job) -> None:
    if job.outlook is Outlook.UNKNOWN and isinstance(tool, Stock):
        job.finish(Ended(Outcome.REFUSED, "IREE lacks the operator"))
        return
    module = job.model.with_suffix(".vmfb")
    failure = forked(_COMPILE_SECONDS, tool.compile_alone, job.model, module)
    if isinstance(failure, Died):
        failure = Ended(Outcome.COMPILER_CRASH, failure.cause)
    job.finish(failure or _call(module, FUNCTION, job.case.inputs))


def _call(module: Path, function: str, inputs: Sequence[Any]) -> Result:
    results = forked(_RUN_SECONDS, call, module, function, inputs)
    return Ended(Outcome.RUN_FAILURE, results.cause) if isinstance(results, Died) else results


def _judge(job: Job) -> Ended:
    result: Result = pickle.loads(job.stored.read_bytes())
    if isinstance(result, Ended):
        return result
    if _RANDOM.match(job.case.name):
        return Ended(Outcome.RANDOM)
    fault = difference(job.case, result)
    return Ended(Outcome.WRONG, fault) if fault else Ended(Outcome.RIGHT)


def _cases(cache: Path) -> list[Case]:
    """Making the tests takes ONNX a quarter of a minute, so they are kept too."""
    stored = cache / f"cases-{version('onnx')}"
    if not stored.exists():
        stored.write_bytes(pickle.dumps(collect()))
    return list(pickle.loads(stored.read_bytes()))


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="ONNX's node tests, beside stock IREE.")
    parser.add_argument("pattern", nargs="?", default="", help="run only the tests that match")
    parser.add_argument("--only", choices=("hoistcheck", "stock"), help="run one of the two")
    parser.add_argument("--alone", action="store_true", help="compile each test by itself")
    parser.add_argument("--weights", action="store_true", help="store the inputs in the model")
    parser.add_argument("--list", action="store_true", help="print each test that is not right")
    parser.add_argument(
        "--cache",
        type=Path,
        metavar="FOLDER",
        help="keep results by the hash of the imported module, to resume or to try an ONNX repair. "
        "Empty it after any other change",
    )
    return parser.parse_args()


def main() -> int:
    """Prints a Markdown table of the counts. Fails if hoistcheck is ever silently wrong."""
    args = _parse_arguments()
    # Loaded once here, and not in each child.
    for module in ("frontend.onnx.importing", "frontend.onnx.unsupported", "pipeline.enforcing"):
        import_module(f"hoistcheck.{module}")
    import_module("onnx.reference.ops")
    Compiler.find().options()
    onnx.defs.get_all_schemas()
    tools = [tool for tool in (Hoistcheck(), Stock()) if args.only in (None, tool.name)]
    counts = {tool.name: Counter[Outcome]() for tool in tools}
    with tempfile.TemporaryDirectory() as temporary:
        cache = args.cache or Path(temporary)
        cache.mkdir(parents=True, exist_ok=True)
        cases = [case for case in _cases(cache) if re.search(args.pattern, case.name)]
        if args.weights:
            cases = [case.as_weights() for case in cases]
        for tool in tools:
            for case, ended in run_cases(tool, cases, cache, alone=args.alone):
                counts[tool.name][ended.outcome] += 1
                if args.list and ended.outcome is not Outcome.RIGHT:
                    detail = " ".join(ended.detail.split())
                    print(tool.name, case.name, ended.outcome, detail, sep="\t", flush=True)
    print(f"\n{len(cases)} tests, onnx {version('onnx')}, IREE {version('iree-base-compiler')}\n")
    print(f"| outcome | {' | '.join(counts)} |\n{'|---' * (len(counts) + 1)}|")
    for outcome in Outcome:
        print(f"| {outcome} | {' | '.join(str(each[outcome]) for each in counts.values())} |")
    return 1 if counts.get("hoistcheck", Counter())[Outcome.WRONG] else 0


if __name__ == "__main__":
    sys.exit(main())
