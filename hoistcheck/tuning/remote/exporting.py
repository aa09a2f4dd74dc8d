"""Trials for another device: a folder of modules, with a script that times them there.

The script needs a POSIX shell and iree-benchmark-module. It runs the modules in turns, and leaves
their timings, memory statistics and outputs in `results`.
"""

import json
import secrets
import shlex
import shutil
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from hoistcheck.artifacts import elements
from hoistcheck.artifacts.archives import read_archive
from hoistcheck.artifacts.module import CompiledModule, read_module
from hoistcheck.pipeline.workspace import Workspace
from hoistcheck.runtime import host, operands
from hoistcheck.runtime.inputs import Invocation, prepare_call
from hoistcheck.runtime.options import RunOptions
from hoistcheck.runtime.parameter_binding import find_supply
from hoistcheck.support.errors import InputError
from hoistcheck.tuning.executors.builder import Built
from hoistcheck.tuning.executors.evaluators import FileEvaluator
from hoistcheck.tuning.options import Limits, TuneOptions
from hoistcheck.tuning.records import Tuning
from hoistcheck.tuning.search.study import Study
from hoistcheck.tuning.search.trial_log import TrialLog
from hoistcheck.tuning.tuner import check_something_ran, describe, executor_for
from hoistcheck.version import tool_versions

SCHEMA = 1
MANIFEST = "trials.json"

_SCRIPT = """\
#!/bin/sh
# Times these modules in turns. Run it on the idle device, copy `results` back into this folder
# on the host, and give the folder to `hoistcheck tune --results`.
# IREE_BENCHMARK_MODULE is the tool's path. Arguments go to the tool.
tool=${{IREE_BENCHMARK_MODULE:-iree-benchmark-module}}
case $tool in /*) ;; */*) tool=$PWD/$tool ;; esac
if ! command -v "$tool" >/dev/null; then
  echo "error: $tool was not found. Set IREE_BENCHMARK_MODULE to its path." >&2
  exit 2
fi
case $0 in */*) cd "${{0%/*}}" || exit 2 ;; esac
rm -rf results
mkdir results || exit 2
limit=
if timeout 10 sh -c : 2>/dev/null; then limit="timeout -s KILL {timeout}"; fi
trap 'exit 130' INT

run() {{
  name=$1 round=$2
  shift 2
  [ -e "results/$name.failed" ] && return
  echo "round $round of {rounds}: $name" >&2
  $limit "$tool" "--module=$name.vmfb" --module_mode=mmap \\
    {call} \\
    --benchmark_min_time={seconds} --benchmark_min_warmup_time=0.000001 --print_statistics \\
    "--benchmark_out=results/$name.$round.json" --benchmark_out_format=json \\
    "$@" >"results/$name.$round.txt" 2>&1 || echo "$round $?" >"results/$name.failed"
}}

{runs}
echo {stamp} >results/done
"""


@dataclass(frozen=True)
class Module:
    """One trial's files."""

    stem: str
    fingerprint: str
    embedded_bytes: int
    """These are mapped, so the device's allocator does not count them. Parameters are read in."""


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """What it takes to read the results."""

    stamp: str
    """Tells this export's results from another's."""
    tuning: Tuning
    modules: tuple[Module, ...]
    rounds: int
    input_bytes: int
    outputs: tuple[str | None, ...]
    """The element type of each output that is saved raw. The others are saved as .npy."""
    counts_memory: bool


def output_name(stem: str, index: int, element: str | None) -> str:
    return f"{stem}.output{index}.{'bin' if element else 'npy'}"


def export_trials(
    workspace: Workspace,
    limits: Limits,
    options: TuneOptions,
    run: RunOptions,
    folder: Path,
    arguments: Sequence[str] = (),
) -> Manifest:
    """Builds the trials that the analysis and the cost model favour, and writes a new `folder`."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is not an empty folder. Name a new one for the export.")
    draft = folder.resolve().with_name(f".{folder.resolve().name[:64]}.{secrets.token_hex(4)}.tmp")
    try:
        draft.mkdir(parents=True)
    except OSError as error:
        raise InputError(f"cannot write {folder}: {error.strerror}. Name another.") from None
    try:
        with executor_for(options) as executor:
            evaluator = FileEvaluator(workspace, executor, options.compile_timeout, run)
            study = Study(evaluator, _known_here(limits), options, TrialLog(), time.monotonic())
            skipped = study.search()
        tuning = describe(evaluator, limits, options, study.trials, skipped, arguments)
        check_something_ran(tuning)
        manifest = _write(draft, evaluator, tuning)
        draft.replace(folder.resolve())
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return manifest


def _known_here(limits: Limits) -> Limits:
    """Scratch and time are measured on the device. A footprint is at least its constants."""
    given = [n for n in (limits.constants_bytes, limits.footprint_bytes) if n is not None]
    return Limits(constants_bytes=min(given, default=None), file_bytes=limits.file_bytes)


def _write(folder: Path, evaluator: FileEvaluator, tuning: Tuning) -> Manifest:
    options = evaluator.options
    builds = [
        (t, b) for t in tuning.trials if t.ok and isinstance(b := evaluator.built(t.recipe), Built)
    ]
    first = read_module(builds[0][1].module)
    call, driver = prepare_call(first, options), host.choose_driver(first, options.driver)
    outputs = tuple(map(_raw_type, (port.element for port in call.function.results)))
    modules, archives = [], []
    copies: dict[str, str] = {}
    for number, (trial, built) in enumerate(builds, 1):
        module = read_module(built.module)
        stem = f"trial{number:02}"
        shutil.copyfile(built.module, folder / f"{stem}.vmfb")
        archives.append(_write_archives(folder, module, built, options, copies))
        modules.append(Module(stem, trial.fingerprint, module.embedded_bytes))
    manifest = Manifest(
        stamp=secrets.token_hex(8),
        tuning=tuning,
        modules=tuple(modules),
        rounds=options.rounds,
        input_bytes=sum(
            array.nbytes
            for array, port in zip(call.arrays, call.function.inputs, strict=True)
            if port.kind == "tensor"
        ),
        outputs=outputs,
        counts_memory=driver == "local-sync",
    )
    words = [f"--device={driver}", f"--function={call.function.name}", *_write_inputs(folder, call)]
    (folder / "run.sh").write_text(_script(manifest, words, archives, options), "utf-8")
    (folder / "run.sh").chmod(0o755)
    document = {"schema": SCHEMA, "versions": tool_versions()} | asdict(manifest)
    (folder / MANIFEST).write_text(json.dumps(document, indent=2), "utf-8")
    return manifest


def _raw_type(element: str | None) -> str | None:
    """A .npy file cannot hold bf16 or fp8."""
    dtype = elements.to_dtype(element or "")
    return element if dtype is not None and dtype.isbuiltin != 1 else None


def _write_inputs(folder: Path, call: Invocation) -> list[str]:
    words = []
    for index, (array, port) in enumerate(zip(call.arrays, call.function.inputs, strict=True)):
        if port.kind == "scalar":
            words.append(f"--input={array.item()}")
        else:
            (folder / f"input{index}.bin").write_bytes(array.tobytes())
            words.append(f"--input={operands.describe(array, port)}=@input{index}.bin")
    return words


def _write_archives(
    folder: Path, module: CompiledModule, built: Built, options: RunOptions, copies: dict[str, str]
) -> list[str]:
    """Returns a module's flags for its archives, each copied once."""
    files = [*built.archives, *options.parameters]
    supply, words = find_supply(module, files, read_archive, required=True), []
    for file in supply.files:
        if file.path not in copies:
            copies[file.path] = f"parameters{len(copies)}.{file.format}"
            shutil.copyfile(file.path, folder / copies[file.path])
        scope = f"{file.scope}=" if file.scope else ""
        words.append(f"--parameters={scope}{copies[file.path]}")
    return words


def _script(
    manifest: Manifest, call: list[str], archives: list[list[str]], options: RunOptions
) -> str:
    lines, count = [], len(manifest.modules)
    for number in range(manifest.rounds):
        for index in ((number + step) % count for step in range(count)):
            stem = manifest.modules[index].stem
            words = [stem, str(number + 1), *archives[index]]
            if number == 0:
                names = (output_name(stem, *pair) for pair in enumerate(manifest.outputs))
                words += ["--enable_output_processing", *(f"--output=@results/{n}" for n in names)]
            lines.append(f'run {shlex.join(words)} "$@"')
    seconds = options.sample_seconds
    return _SCRIPT.format(
        timeout=int(options.timeout + 3 * seconds) + 1,
        rounds=manifest.rounds,
        call=shlex.join(call),
        seconds=f"{seconds:f}s" if seconds else "1x",
        runs="\n".join(lines),
        stamp=manifest.stamp,
    )
