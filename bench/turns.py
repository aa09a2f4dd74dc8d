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

ONNXRUNTIME = "onnxruntime"

_TURN_SECONDS = 0.12
# A pool's threads spin for a while after their last task.
_PAUSE_SECONDS = 0.05
_SLOW_SECONDS, _SLOW_TURNS = 0.5, 3


def time_in_turns(
    model: BenchModel, modules: dict[str, Path], threads: int, turns: int
) -> dict[str, list[float]]:
    """Returns each contender's seconds for a call, in each turn. A very slow one sits most out."""
    feed = dict(np.load(model.inputs))
    calls = {name: _module_call(path, feed, threads) for name, path in modules.items()}
    calls[ONNXRUNTIME] = partial(_session(model, threads).run, None, feed)
    slow = {name for name, call in calls.items() if _timed(call) > _SLOW_SECONDS}
    slow -= {"hoistcheck", ONNXRUNTIME}
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for turn in range(turns):
        for name in list(calls)[:: 1 if turn % 2 else -1]:
            if name not in slow or turn < _SLOW_TURNS:
                time.sleep(_PAUSE_SECONDS if threads > 1 else 0)
                samples[name].append(_turn(calls[name]))
    return samples


def outputs(model: BenchModel, module: Path) -> tuple[list, list]:
    """Returns a module's outputs, and onnxruntime's with its optimizations off."""
    feed = dict(np.load(model.inputs))
    results = _module_call(module, feed, 1)()
    results = results if isinstance(results, tuple) else (results,)
    expected = _session(model, 1, optimized=False).run(None, feed)
    return [np.array(each.to_host()) for each in results], expected


def _turn(call: Callable[[], object]) -> float:
    """The first call of a short turn only fills the caches."""
    times = [_timed(call)]
    while sum(times) < _TURN_SECONDS:
        times.append(_timed(call))
    return statistics.median(times[1:] or times)


def _timed(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _session(model: BenchModel, threads: int, *, optimized: bool = True):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    if not optimized:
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
