"""Reads what an export's script measured on a device, and chooses the winner."""

import json
import math
import re
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hoistcheck.artifacts import elements
from hoistcheck.artifacts.runtime_tools import complaint
from hoistcheck.support import claims
from hoistcheck.support.errors import InputError
from hoistcheck.support.files import read_text
from hoistcheck.tuning.options import Limits
from hoistcheck.tuning.records import Status, Trial, Tuning
from hoistcheck.tuning.remote.manifest import Manifest, Module, output_name
from hoistcheck.tuning.search import ranking
from hoistcheck.tuning.search.evaluator import Reading
from hoistcheck.tuning.search.study import verified
from hoistcheck.tuning.search.variants import Times, add_up, with_times
from hoistcheck.tuning.tuner import check_something_ran

_UNITS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1}
_PEAK = re.compile(r"_LOCAL: +(\d+)B peak")
_AGAIN = "Run run.sh on the device again, and copy all of its results folder back."


def read_results(folder: Path, limits: Limits | None, tolerance: float | None) -> Tuning:
    """Returns an export's result, by default under its own limits and tolerance."""
    manifest = Manifest.read(folder)
    tuning, results = manifest.tuning, folder / "results"
    tuning = replace(tuning, limits=limits or tuning.limits)
    tuning = tuning if tolerance is None else replace(tuning, tolerance=tolerance)
    if not (results / "done").is_file():
        raise InputError(f"{results} is missing or unfinished. {_AGAIN}")
    if read_text(results / "done", "result").strip() != manifest.stamp:
        raise InputError(f"{results} comes from another export. {_AGAIN}")
    for path in results.iterdir():
        claims.reads(path, "result")
    modules = {module.fingerprint: module for module in manifest.modules}
    machines: set[str] = set()
    readings = [
        _read_trial(trial, modules[trial.fingerprint], manifest, results, machines)
        if trial.fingerprint in modules
        else Reading(trial)
        for trial in tuning.trials
    ]
    if len(machines) > 1:
        raise InputError(f"{results} mixes timings of {' and '.join(sorted(machines))}. {_AGAIN}")
    reference = next((reading for reading in readings if reading.trial.ok), readings[0])
    trials = tuple(verified(reading, reference, tuning.tolerance) for reading in readings)
    tuning = replace(tuning, trials=trials, reference=reference.trial.name)
    check_something_ran(tuning)
    if tuning.limits.footprint_bytes is not None and reference.trial.footprint_bytes is None:
        raise InputError(
            f"{results} has no memory statistics, which take the local-sync driver and a runtime "
            "that was built with them. Use --max-constants instead of --max-footprint."
        )
    finals = [trial for trial in trials if trial.ok]
    layers = tuple(with_times(tuning.layers, _layer_times(manifest, results)))
    return ranking.conclude(replace(tuning, machine=machines.pop(), layers=layers), finals)


def _layer_times(manifest: Manifest, results: Path) -> Times:
    """A module of layers that failed on the device leaves its variants untimed."""
    timed = []
    for module in manifest.layer_modules:
        if _failure(results, module.stem):
            continue
        for probe in module.probes:
            paths = (results / f"{module.stem}.{n + 1}.json" for n in range(manifest.rounds))
            timed.append((probe, [_read_timing(path, probe.entry_point)[0] for path in paths]))
    return add_up(timed)


def _read_trial(
    trial: Trial, module: Module, manifest: Manifest, results: Path, machines: set[str]
) -> Reading:
    rounds = range(1, manifest.rounds + 1)
    samples, outputs, footprints = [0.0 for _ in rounds], [], []
    for stem, call in manifest.runs(module).items():
        if failure := _failure(results, stem):
            return Reading(replace(trial, status=Status.FAILED, failure=failure))
        for number in rounds:
            seconds, machine = _read_timing(results / f"{stem}.{number}.json")
            samples[number - 1] += seconds
            machines.add(machine)
        for index, element in enumerate(call.outputs):
            outputs.append(_read_output(results / output_name(stem, index, element), element))
        if peaks := _PEAK.findall(_text(results / f"{stem}.{manifest.rounds}.txt")):
            footprints.append(module.embedded_bytes + sum(map(int, peaks)) - call.input_bytes)
    trial = replace(trial, samples=tuple(samples), latency_seconds=median(samples))
    if footprints and manifest.counts_memory:
        trial = replace(trial, footprint_bytes=max(*footprints, trial.constants_bytes or 0))
    return Reading(trial, tuple(outputs))


def _failure(results: Path, stem: str) -> str | None:
    if not (results / f"{stem}.failed").exists():
        return None
    last, _, status = _text(results / f"{stem}.failed").strip().partition(" ")
    if status == "137":
        return "iree-benchmark-module was killed, by its time limit or for lack of memory"
    said = complaint(_text(results / f"{stem}.{Path(last).name}.txt"))
    return f"iree-benchmark-module exited with status {status}: {said}"


def _read_timing(path: Path, function: str | None = None) -> tuple[float, str]:
    """Returns the time of a call, and the machine's name."""
    try:
        document = json.loads(path.read_bytes())
        runs = [run for run in document["benchmarks"] if run["run_type"] == "iteration"]
        runs = [run for run in runs if not function or run["name"].startswith(f"BM_{function}/")]
        seconds = median(run["real_time"] * _UNITS[run["time_unit"]] for run in runs)
        context = document["context"]
        if not 0 < seconds < math.inf:
            raise ValueError
        return seconds, f"{context.get('host_name') or 'the device'} ({context['num_cpus']} CPUs)"
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(f"{path} is missing, or holds no timing. {_AGAIN}") from None


def _read_output(path: Path, element: str | None) -> NDArray[Any]:
    try:
        if element:
            return np.frombuffer(path.read_bytes(), elements.to_dtype(element))
        return np.asarray(np.load(path, allow_pickle=False))
    except (OSError, ValueError, EOFError):
        raise InputError(f"{path} is missing, or holds no output. {_AGAIN}") from None


def _text(path: Path) -> str:
    return path.read_text(errors="replace") if path.is_file() else ""
