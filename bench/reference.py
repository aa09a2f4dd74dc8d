"""onnxruntime on a benchmark model, for scale: default optimizations, a fresh process a sample."""

import multiprocessing
import statistics
import time
from dataclasses import asdict
from pathlib import Path

import numpy as np

from bench.models import BenchModel
from hoistcheck.runtime.options import RunOptions
from hoistcheck.runtime.statistics import median_interval


def time_onnxruntime(model: BenchModel, options: RunOptions) -> tuple[dict, list]:
    """Returns its figures, and its outputs with optimizations off, which follow the ONNX spec."""
    threads = 1 if options.driver == "local-sync" else 0
    job = (model.path, model.inputs, threads, options.sample_seconds)
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        samples = [pool.apply(_sample, job) for _ in range(options.rounds)]
        outputs = pool.apply(_outputs, job[:2])
    latencies, loads, peaks = zip(*samples, strict=True)
    figures = {
        "latency_seconds": asdict(median_interval(latencies)),
        "load_seconds": statistics.median(loads),
        "rss_bytes": statistics.median_low(peaks),
    }
    return figures, outputs


def status_bytes(field: str, process: int | str = "self") -> int:
    """Returns a size from Linux's account of a process, such as `VmHWM`."""
    lines = Path(f"/proc/{process}/status").read_text().splitlines()
    return next((int(line.split()[1]) * 1024 for line in lines if line.startswith(field)), 0)


def _sample(path: Path, inputs: Path, threads: int, seconds: float) -> tuple[float, float, int]:
    import onnxruntime

    feeds, settings = dict(np.load(inputs)), onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    before, start = status_bytes("VmRSS"), time.perf_counter()
    session = onnxruntime.InferenceSession(path, settings)
    load = time.perf_counter() - start
    session.run(None, feeds)
    calls, end = [], time.perf_counter() + seconds
    while not calls or time.perf_counter() < end:
        start = time.perf_counter()
        session.run(None, feeds)
        calls.append(time.perf_counter() - start)
    return statistics.median(calls), load, status_bytes("VmHWM") - before


def _outputs(path: Path, inputs: Path) -> list:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, settings).run(None, dict(np.load(inputs)))
