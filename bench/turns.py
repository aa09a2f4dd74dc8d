"""Times compiled modules and onnxruntime in one process, in turns, so that all meet one machine."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import iree.runtime
import numpy as np
import onnxruntime

from bench.models import BenchModel

DEFAULTS, WIDENED = SESSIONS = "onnxruntime", "onnxruntime, widened at load"
"""With the second, it widens and packs a quantized weight once, in place of in each call."""

_TURN_SECONDS = 0.12
# A pool's threads spin for a while after their last task.
_PAUSE_SECONDS = 0.05
_SLOW_SECONDS, _SLOW_TURNS = 0.5, 3


def time_in_turns(
    model: BenchModel, modules: dict[str, Path], threads: int, turns: int
) -> dict[str, list[float]]:
    """Returns each contender's seconds for a call, in each turn.

    They are CPU time on one thread, and wall time on more. A slow stock build sits most turns out.
    """
    feed = dict(np.load(model.inputs))
    calls = {name: _module_call(path, feed, threads) for name, path in modules.items()}
    calls |= {name: partial(_session(model, threads, name).run, None, feed) for name in SESSIONS}
    clock = time.process_time if threads == 1 else time.perf_counter
    slow = {name for name, call in calls.items() if _timed(call, clock) > _SLOW_SECONDS}
    slow &= {"stock"}
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for turn in range(turns):
        for name in list(calls)[:: 1 if turn % 2 else -1]:
            if name not in slow or turn < _SLOW_TURNS:
                time.sleep(_PAUSE_SECONDS if threads > 1 else 0)
                samples[name].append(_turn(calls[name], clock))
    return samples


def outputs(model: BenchModel, module: Path) -> tuple[list, list]:
    """Returns a module's outputs, and onnxruntime's with its optimizations off."""
    feed = dict(np.load(model.inputs))
    results = _module_call(module, feed, 1)()
    results = results if isinstance(results, tuple) else (results,)
    expected = _session(model, 1, None).run(None, feed)
    return [np.array(each.to_host()) for each in results], expected


def memory_growth(model: BenchModel, session: str) -> int:
    """Returns how far a session and its calls raise the peak RSS of a fresh process."""

    def status(key: str) -> int:
        lines = Path("/proc/self/status").read_text().splitlines()
        return int(dict(line.split(":", 1) for line in lines)[key].split()[0]) * 1024

    feed = dict(np.load(model.inputs))
    Path("/proc/self/clear_refs").write_text("5")
    before, call = status("VmRSS"), _session(model, 1, session).run
    for _ in range(2):
        call(None, feed)
    return status("VmHWM") - before


def _turn(call: Callable[[], object], clock: Callable[[], float]) -> float:
    """The first call of a short turn only fills the caches."""
    times = [_timed(call, clock)]
    while sum(times) < _TURN_SECONDS:
        times.append(_timed(call, clock))
    return statistics.median(times[1:] or times)


def _timed(call: Callable[[], object], clock: Callable[[], float]) -> float:
    start = clock()
    call()
    return clock() - start


def _session(model: BenchModel, threads: int, name: str | None):
    """Without a name, its optimizations are off."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    if name == WIDENED:
        options.add_session_config_entry("session.disable_quant_qdq", "1")
    if not name:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.path, options)


def _module_call(path: Path, feed: dict, threads: int) -> Callable[[], object]:
    if threads > 1:
        iree.runtime.flags.parse_flags(f"--task_topology_group_count={threads}")
    config = iree.runtime.Config("local-sync" if threads == 1 else "local-task")
    context = iree.runtime.SystemContext(config=config)
    module = iree.runtime.VmModule.mmap(context.instance, str(path))
    context.add_vm_module(module)
    name = next(each for each in module.function_names if "$" not in each and each[:2] != "__")
    inputs = [iree.runtime.asdevicearray(config.device, each) for each in feed.values()]
    return partial(context.modules[module.name][name], *inputs)
