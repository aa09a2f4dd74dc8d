"""Language models and dynamic sizes, beside onnxruntime on one thread.

    python -m bench.language [PART...] [--reuse] [--layers N] [--gigabytes X]

The parts are decode, context, architectures, exports, minilm and large. It prints a Markdown table,
and exits 1 if a figure is over its limit. A time is the median CPU time of calls made in turns.
"""

import argparse
import json
import multiprocessing
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import psutil
from numpy.typing import NDArray

import hoistcheck
from bench import language_models as models

Array = NDArray[Any]

TOKENS = np.random.default_rng(0).integers(3, 1000, 1024).tolist()
PROMPT, FURTHER, CONTEXT, CACHE_LENGTH = 16, 24, 1000, 1024
ONE_SEQUENCE = "--dim=batch_size=1"


@dataclass(frozen=True)
class Row:
    model: str
    what: str
    figure: float
    limit: float | None
    detail: str = ""

    @property
    def is_met(self) -> bool:
        return self.limit is None or self.figure <= self.limit

    def __str__(self) -> str:
        limit = "" if self.limit is None else f"{self.limit:g}{'' if self.is_met else ', MISSED'}"
        return f"| {self.model} | {self.what} | {self.figure:.3g} | {limit} | {self.detail} |"


def print_rows(rows: Iterable[Row]) -> int:
    """Prints a table as its rows come, and returns the exit status."""
    print("| model | what | figure | limit | from |\n|---|---|--:|--:|---|")
    missed = False
    for row in rows:
        print(row, flush=True)
        missed |= not row.is_met
    return int(missed)


@dataclass(frozen=True)
class Built:
    module: Path
    seconds: float
    peak_bytes: int
    """The most resident memory that the command and its child processes had together."""


def build(model: Path, label: str, reuse: bool, *arguments: str, watch: bool = False) -> Built:
    """Runs `hoistcheck compile`. Its memory is measured only with `watch`."""
    module, record = model.with_name(f"{label}.vmfb"), model.with_name(f"{label}.json")
    if not (reuse and module.exists() and record.exists()):
        command = [sys.executable, "-m", "hoistcheck", "compile", model, "-o", module, *arguments]
        start, peak = time.perf_counter(), 0
        process = psutil.Popen(command, stdout=subprocess.DEVNULL)
        # Looking for child processes takes enough time to slow the compiler down.
        while watch and process.poll() is None:
            with suppress(psutil.Error):
                family = process, *process.children(recursive=True)
                peak = max(peak, sum(each.memory_info().rss for each in family))
            time.sleep(0.1)
        if process.wait():
            raise SystemExit(f"{model} did not compile.")
        record.write_text(json.dumps([time.perf_counter() - start, peak]))
    return Built(module, *json.loads(record.read_text()))


def session(model: Path, *, exact: bool = False) -> Any:
    """With `exact`, MatMulNBits does not round its input to 8 bits."""
    if exact:
        proto = onnx.load(model, load_external_data=False)
        for node in proto.graph.node:
            for attribute in node.attribute:
                if attribute.name == "accuracy_level":
                    attribute.i = 0
        onnx.save(proto, model := model.with_name("exact.onnx"))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(model, options)


class Reference:
    """As `Sequence.feed`, under onnxruntime."""

    def __init__(self, running: Any, empty: Array, windows: dict[str, int] | None = None) -> None:
        self._session, self._length = running, 0
        self._names = [each.name for each in running.get_inputs()]
        self._cache = {name: empty for name in self._names if name.startswith("past")}
        for name, length in (windows or {}).items():
            self._cache[name] = np.zeros((*empty.shape[:2], length, empty.shape[3]), empty.dtype)

    def __call__(self, tokens: list[int]) -> Array:
        end = self._length + len(tokens)
        given = {"input_ids": tokens, "attention_mask": [1] * end}
        given["position_ids"] = list(range(self._length, end))
        feed = {name: np.array([row]) for name, row in given.items() if name in self._names}
        logits, *cache = self._session.run(None, feed | self._cache)
        self._cache, self._length = dict(zip(self._cache, cache, strict=True)), end
        return np.asarray(logits[0, -1])


def ports(model: Path, length: int = 0) -> tuple[list[str], Array]:
    """Returns a decoder's input names, and an empty tensor of its cache."""
    inputs = onnx.load(model, load_external_data=False).graph.input
    _, heads, _, size = (each.dim_value for each in inputs[-1].type.tensor_type.shape.dim)
    if not size:
        config = json.loads(model.with_name("genai_config.json").read_bytes())
        size = config["model"]["decoder"]["head_size"]
    return [each.name for each in inputs], np.zeros((1, heads, length, size), np.float32)


def _windows(model: Path) -> dict[str, int]:
    """Returns the cache inputs that hold only a sliding window, each with the window's length."""
    windows = {}
    for node in onnx.load(model, load_external_data=False).graph.node:
        numbers = {attribute.name: attribute.i for attribute in node.attribute}
        if numbers.get("sliding_window_cache"):
            windows |= dict.fromkeys(node.input[3:5], numbers["local_window_size"])
    return windows


def started(module: Path, *archives: Path) -> hoistcheck.Sequence:
    return hoistcheck.load(module, threads=1, parameters=archives).sequence()


def weight_bytes(model: Path) -> int:
    tensors = onnx.load(model, load_external_data=False).graph.initializer
    sizes = (onnx.helper.tensor_dtype_to_np_dtype(each.data_type).itemsize for each in tensors)
    return sum(int(np.prod(each.dims)) * size for each, size in zip(tensors, sizes, strict=True))


def error(actual: Array, expected: Array) -> float:
    return float(np.abs(actual - expected).max() / np.abs(expected).max())


def in_turns(count: int, *calls: Callable[[int], object]) -> list[float]:
    """Returns each call's median seconds. A call is given the number of its turn."""
    samples: list[list[float]] = [[] for _ in calls]
    for turn in range(count):
        for call, seconds in zip(calls, samples, strict=True):
            start = time.process_time()
            call(turn)
            seconds.append(time.process_time() - start)
    return list(map(statistics.median, samples))


def ratio(name: str, what: str, ours: float, theirs: float, limit: float | None) -> Row:
    return Row(name, what, ours / theirs, limit, f"{ours * 1e3:.1f} ms / {theirs * 1e3:.1f} ms")


def logits_row(model: Path, sequence: hoistcheck.Sequence, further: int = FURTHER) -> Row:
    reference = Reference(session(model, exact=True), ports(model)[1], _windows(model))
    calls = [TOKENS[:PROMPT], *([token] for token in TOKENS[PROMPT : PROMPT + further])]
    worst = max(error(sequence.feed(tokens), reference(tokens)) for tokens in calls)
    return Row(model.parent.name, "error in logits, over the largest", worst, 1e-3)


def token_row(model: Path, module: Path, limit: float | None) -> Row:
    ours, theirs = started(module).feed, Reference(session(model), ports(model)[1])
    ours(TOKENS[:PROMPT]), theirs(TOKENS[:PROMPT])
    times = in_turns(FURTHER, lambda n: ours([TOKENS[n]]), lambda n: theirs([TOKENS[n]]))
    return ratio(model.parent.name, "a token, over onnxruntime", times[0], times[1], limit)


def decode(args: argparse.Namespace) -> Iterator[Row]:
    model = models.smollm2_genai()
    name, built = model.parent.name, build(model, "growing", args.reuse, ONE_SEQUENCE)
    yield logits_row(model, started(built.module))
    yield token_row(model, built.module, 1.0)
    size, weights = built.module.stat().st_size, weight_bytes(model)
    yield Row(name, ".vmfb over weights", size / weights, 1.05, f"{size:,} B / {weights:,} B")
    yield Row(name, "seconds to compile", built.seconds, 120)


def context(args: argparse.Namespace) -> Iterator[Row]:
    import onnxruntime_genai as genai

    model = models.smollm2_genai()
    built = build(
        model,
        "in_place",
        args.reuse,
        ONE_SEQUENCE,
        f"--cache-length={CACHE_LENGTH}",
        "--last-token",
    )
    name, (names, cache) = f"{model.parent.name}, in place", ports(model, CACHE_LENGTH)
    yield Row(**asdict(logits_row(model, started(built.module))) | {"model": name})

    config = genai.Config(str(model.parent))
    threads = {"session_options": {"intra_op_num_threads": 1}}
    config.overlay(json.dumps({"model": {"decoder": threads}}))
    loaded = genai.Model(config)
    settings = genai.GeneratorParams(loaded)
    settings.set_search_options(max_length=CACHE_LENGTH + 1, min_length=CACHE_LENGTH)
    theirs, ours = genai.Generator(loaded, settings), started(built.module)
    theirs.append_tokens(TOKENS[:CONTEXT])
    theirs.generate_next_token()
    ours.feed(TOKENS[:CONTEXT])
    times = in_turns(
        20, lambda n: ours.feed([TOKENS[n]]).argmax(), lambda _: theirs.generate_next_token()
    )
    yield ratio(name, f"a token at {CONTEXT:,}, over onnxruntime-genai", times[0], times[1], 1.0)

    with multiprocessing.get_context("spawn").Pool(1) as pool:
        growth = pool.apply(_memory_growth, (built.module,))
    held = weight_bytes(model) + cache.nbytes * (len(names) - 2)
    detail = f"{growth / 1e6:.1f} MB, for {held / 1e6:.1f} MB of weights and cache"
    yield Row(
        name, "RSS growth, over 1.1 x those + 20 MB", growth / (1.1 * held + 2e7), 1.0, detail
    )

    exact, prompt = session(model, exact=True), TOKENS[:128]

    module = hoistcheck.load(built.module, threads=1)
    fresh = [module.sequence() for _ in range(7)]

    times = in_turns(
        7, lambda n: fresh[n].feed(prompt), lambda _: Reference(exact, cache[:, :, :0])(prompt)
    )
    yield ratio(name, "a prompt of 128, over exact onnxruntime", times[0], times[1], 1.0)


def _memory_growth(module: Path) -> int:
    """From before the module is loaded to the peak, with the cache filled and then decoding."""
    Path("/proc/self/clear_refs").write_text("5")
    before = psutil.Process().memory_info().rss
    sequence = started(module)
    sequence.feed(TOKENS[:CONTEXT])
    for token in TOKENS[CONTEXT:]:
        sequence.feed([token])
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024 - int(before)


def architectures(args: argparse.Namespace) -> Iterator[Row]:
    for model in map(models.architecture, models.ARCHITECTURES):
        module = build(model, "growing", args.reuse, ONE_SEQUENCE).module
        yield logits_row(model, started(module))


def exports(args: argparse.Namespace) -> Iterator[Row]:
    for exporter in models.EXPORTERS:
        model = models.torch_export(exporter, args.layers)
        module = build(model, "growing", args.reuse, ONE_SEQUENCE).module
        yield logits_row(model, started(module))
        yield token_row(model, module, None)


def minilm(args: argparse.Namespace) -> Iterator[Row]:
    for kind in args.files:
        yield from _minilm_rows(models.minilm(kind), args.reuse)


def _minilm_rows(model: Path, reuse: bool) -> Iterator[Row]:
    tokens, mask = np.reshape(TOKENS[:128], (2, 64)) + 2000, np.ones((2, 64), np.int64)
    mask[1, 50:] = 0
    feed = {"input_ids": tokens, "attention_mask": mask, "token_type_ids": 0 * mask}
    fixed = "--dim=batch_size=2", "--dim=sequence_length=64"
    modules = build(model, "dynamic", reuse), build(model, "static", reuse, *fixed)
    calls = [
        partial(hoistcheck.load(each.module, threads=1).run, list(feed.values()))
        for each in modules
    ]
    calls.append(partial(session(model).run, None, feed))
    name = model.parent.name
    # Dynamic quantization rounds to 8 bits 24 times, and q4f16 computes in 11.
    limit = 0.1 if "quantized" in name else 0.01 if "f16" in name else 1e-4
    worst = error(calls[0]()[0], calls[2]()[0])
    yield Row(name, "error, over the largest", worst, limit)
    dynamic, static, theirs = in_turns(21, *(lambda _, call=call: call() for call in calls))  # type: ignore[misc]
    yield ratio(name, "dynamic over static, at 2 x 64", dynamic, static, 1.15)
    yield ratio(name, "dynamic over onnxruntime", dynamic, theirs, 1.5)


def large(args: argparse.Namespace) -> Iterator[Row]:
    model = models.large(args.gigabytes)
    archive, weights = model.with_name("weights.irpa"), weight_bytes(model)
    built = build(
        model,
        "large",
        args.reuse,
        ONE_SEQUENCE,
        f"--iree-parameter-export=model={archive}",
        watch=True,
    )
    detail = f"{built.peak_bytes / 1e9:.2f} GB / {weights / 1e9:.2f} GB, in {built.seconds:.0f} s"
    name, size = model.parent.name, built.module.stat().st_size
    yield Row(
        name, "peak RSS while compiling, over weights", built.peak_bytes / weights, 1.5, detail
    )
    stored = (size + archive.stat().st_size) / weights
    yield Row(name, "module and archive, over weights", stored, 1.05, f"the module has {size:,} B")
    yield logits_row(model, started(built.module, archive), further=3)


PARTS = {part.__name__: part for part in (decode, context, architectures, exports, minilm, large)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help="default: all")
    parser.add_argument("--reuse", action="store_true", help="keep the modules of the last run")
    parser.add_argument("--layers", type=int, default=30, help="of SmolLM2's, in the torch exports")
    parser.add_argument("--gigabytes", type=float, default=2, help="of codes in the large model")
    parser.add_argument("--files", nargs="+", default=models.MINILM_FILES, help="of MiniLM's")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}. Choose from {', '.join(PARTS)}.")
    return print_rows(row for name in args.parts or PARTS for row in PARTS[name](args))


if __name__ == "__main__":
    sys.exit(main())
