"""GGUF models, beside llama.cpp built for this CPU.

    pip install llama-cpp-python  # It builds llama.cpp, which takes some minutes.
    python -m bench.gguf [PART...] [--reuse] [--kinds KIND...] [--policies POLICY...]

The parts are architectures, formats, smollm2, large and text. It prints a Markdown table, and exits
1 if a figure is over its limit. `record` instead writes the logits that tests take from llama.cpp.

A time is the median of calls made in turns: CPU time on one thread, and wall time on two.
llama.cpp has its default cache of f16, and counts with or without flash attention, whichever is
faster. For memory, its cache has the type of ours.
"""

import argparse
import multiprocessing
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import hoistcheck
from bench import gguf_models as models
from bench import gguf_peer
from bench.gguf_peer import Peer
from bench.language import Array, Built, Row, build, error, print_rows, ratio
from tests.frontend.gguf import cases, files
from tests.frontend.gguf.products import kernel_errors

TOKENS = np.random.default_rng(0).integers(3, 30000, 2304).tolist()
CACHE_LENGTH, CONTEXT, LONG_CONTEXT, FURTHER = len(TOKENS), 512, 2048, 24
MOST_ERROR, MOST_OVER_PEERS_ERROR = 2e-3, 1.5
TOKEN_LIMITS, PROMPT_LIMITS = {"compact": 1.0, "fast": 0.85}, {"fast": 0.8}

_PAUSE_SECONDS = 0.05
"""A pool's threads spin for a while after their last task."""

Feed = Callable[[list[int]], Array]


@dataclass(frozen=True)
class Contender:
    """One policy's module of a model."""

    model: Path
    policy: str
    built: Built
    archives: tuple[Path, ...]

    @property
    def name(self) -> str:
        return f"{self.model.stem}, {self.policy}"

    def load(self, threads: int = 1) -> hoistcheck.Module:
        return hoistcheck.load(self.built.module, threads, parameters=self.archives)


def _contenders(model: Path, args: argparse.Namespace, *, exports: bool) -> list[Contender]:
    found = []
    for policy in args.policies:
        label = f"{model.stem}-{policy}-{args.cache_type}"
        archives = (model.with_name(f"{label}.irpa"),) if exports else ()
        words = [f"--policy={policy}", f"--cache-length={CACHE_LENGTH}"]
        words += [f"--cache-type={args.cache_type}"]
        words += [f"--iree-parameter-export=model={each}" for each in archives]
        built = build(model, label, args.reuse, *words, watch=exports)
        found.append(Contender(model, policy, built, archives))
    return found


def _logits(feed: Feed) -> Array:
    calls = [TOKENS[:64], *([token] for token in TOKENS[64 : 64 + FURTHER])]
    return np.stack([feed(tokens) for tokens in calls])


def _worst(actual: Array, expected: Array) -> float:
    return float(np.max(list(map(error, actual, expected))))


def _error_rows(model: Path, contenders: Sequence[Contender]) -> Iterator[Row]:
    with tempfile.TemporaryDirectory(dir=model.parent) as folder:
        gguf_peer.quantize(model, wide := Path(folder, "f32.gguf"), "F32")
        expected = _logits(Peer.exact(wide, CONTEXT).feed)
    theirs = _worst(_logits(Peer(model, CONTEXT).feed), expected)
    for each in contenders:
        ours = _worst(_logits(each.load().sequence().feed), expected)
        detail = f"{ours:.1e} / {theirs:.1e}"
        if each.policy == "fast":
            what = "error in logits, over llama.cpp's"
            yield Row(each.name, what, ours / theirs, MOST_OVER_PEERS_ERROR, detail)
        else:
            detail = f"llama.cpp's is {theirs:.1e}"
            yield Row(each.name, "error in logits, over the largest", ours, MOST_ERROR, detail)


def _size_rows(each: Contender) -> Iterator[Row]:
    size = each.model.stat().st_size
    stored = sum(path.stat().st_size for path in (each.built.module, *each.archives))
    what = ".vmfb and archive" if each.archives else ".vmfb"
    yield Row(each.name, f"{what} over the file", stored / size, 1.03, f"{stored:,} B / {size:,} B")
    options = hoistcheck.RunOptions(
        parameters=[hoistcheck.ParameterFile(path) for path in each.archives],
        rounds=1,
        sample_seconds=0,
    )
    made = hoistcheck.measure(each.built.module, options).load_bytes
    yield Row(each.name, "bytes made at load", np.nan if made is None else made, 0)
    yield Row(each.name, "seconds to compile", each.built.seconds, 180 if each.archives else None)
    if peak := each.built.peak_bytes:
        detail = f"{peak / 1e6:.0f} MB / {size / 1e6:.0f} MB"
        yield Row(each.name, "peak RSS while compiling, over the file", peak / size, 1.5, detail)


def _memory_rows(model: Path, contenders: Sequence[Contender], cache: str) -> Iterator[Row]:
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as fresh:
        theirs = fresh.apply(_memory_growth, (model, cache))
        for each in contenders:
            ours = fresh.apply(_memory_growth, (each, cache))
            detail = f"{ours / 1e6:.0f} MB / {theirs / 1e6:.0f} MB, with a cache of {cache}"
            yield Row(each.name, "RSS growth, over llama.cpp's", ours / theirs, 1.0, detail)


def _memory_growth(subject: Contender | Path, cache: str) -> int:
    """From before the model is loaded to the peak, over a prompt and some tokens."""
    import hoistcheck.calling.module  # noqa: F401  (llama.cpp's library is loaded by now too.)

    def status(key: str) -> int:
        lines = Path("/proc/self/status").read_text().splitlines()
        return int(dict(line.split(":", 1) for line in lines)[key].split()[0]) * 1024

    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    is_peer = isinstance(subject, Path)
    sequence = Peer(subject, CACHE_LENGTH, cache=cache) if is_peer else subject.load().sequence()
    sequence.feed(TOKENS[:CONTEXT])
    for token in TOKENS[CONTEXT : CONTEXT + FURTHER]:
        sequence.feed([token])
    return status("VmHWM") - before


def _timed(sequence: Any, tokens: list[int], threads: int) -> float:
    clock = time.process_time if threads == 1 else time.perf_counter
    time.sleep(_PAUSE_SECONDS if threads > 1 and len(tokens) > 1 else 0)
    start = clock()
    sequence.feed(tokens)
    return clock() - start


def _time_rows(
    model: Path, contenders: Sequence[Contender], context: int, threads: int, turns: int
) -> Iterator[Row]:
    """Only a context of 512 on one thread has limits."""
    peers = [Peer(model, CACHE_LENGTH, threads=threads, flash=flash) for flash in (True, False)]
    starts = [*(each.load(threads).sequence for each in contenders), *(p.restart for p in peers)]
    for start in starts:
        start().feed(TOKENS[:2])  # Reads the weights in.
    prompts, tokens = [], []
    for _ in range(turns):
        sequences = [start() for start in starts]
        prompts.append([_timed(each, TOKENS[:context], threads) for each in sequences])
    # A turn is a few tokens long, so that the last contender's threads have gone to sleep.
    for first in range(context, context + FURTHER, 4):
        turn = []
        for each in sequences:
            time.sleep(_PAUSE_SECONDS if threads > 1 else 0)
            turn.append([_timed(each, [token], threads) for token in TOKENS[first : first + 4]])
        tokens += zip(*turn, strict=True)
    where = f"{context:,}" + (f" on {threads} threads" if threads > 1 else "")
    for what, samples, limits in (
        (f"a token at {where}", tokens, TOKEN_LIMITS),
        (f"a prompt of {where}", prompts, PROMPT_LIMITS),
    ):
        *ours, flash, plain = map(statistics.median, zip(*samples, strict=True))
        for each, seconds in zip(contenders, ours, strict=True):
            limit = limits.get(each.policy) if (context, threads) == (CONTEXT, 1) else None
            yield ratio(each.name, f"{what}, over llama.cpp", seconds, min(flash, plain), limit)


def _rows(model: Path, args: argparse.Namespace, *, is_large: bool = False) -> Iterator[Row]:
    contenders = _contenders(model, args, exports=is_large)
    yield from _error_rows(model, contenders)
    for each in contenders:
        yield from _size_rows(each)
    yield from _memory_rows(model, contenders, args.cache_type)
    yield from _time_rows(model, contenders, CONTEXT, 1, args.turns)
    if not is_large:
        yield from _time_rows(model, contenders, CONTEXT, 2, args.turns)
        yield from _time_rows(model, contenders, LONG_CONTEXT, 1, 1)


def smollm2(args: argparse.Namespace) -> Iterator[Row]:
    for kind in args.kinds:
        yield from _rows(models.smollm2(kind), args)


def large(args: argparse.Namespace) -> Iterator[Row]:
    yield from _rows(models.large(), args, is_large=True)


def _expected(case: cases.Case, folder: Path) -> Array:
    wide = case.make().widened().write(folder / "f32.gguf")
    return cases.logits(Peer.exact(wide, cases.CONTEXT).feed)


def architectures(args: argparse.Namespace) -> Iterator[Row]:
    for name, case in (cases.CASES | cases.FURTHER_CASES).items():
        if not re.search(args.cases, name):
            continue
        with tempfile.TemporaryDirectory() as folder:
            model, module = case.make().write(Path(folder, "a.gguf")), Path(folder, "a.vmfb")
            options = hoistcheck.OnnxOptions(cache_length=case.cache_length)
            hoistcheck.compile(model, module, onnx=options)
            ours = cases.logits(hoistcheck.load(module).sequence().feed)
            worst = _worst(ours, _expected(case, Path(folder)))
        yield Row(name, "error in logits, over the largest", worst, MOST_ERROR)


def formats(args: argparse.Namespace) -> Iterator[Row]:
    """Under `fast`, NumPy gets the same rounded input."""
    for policy in args.policies:
        with tempfile.TemporaryDirectory() as folder:
            for kind, size, worst in kernel_errors(list(files.HALVES), policy, 120, Path(folder)):
                yield Row(f"{kind}, {policy}", "panels over the tensor", size, 1.03)
                yield Row(f"{kind}, {policy}", "error of a matmul, against NumPy", worst, 3e-6)


def text(args: argparse.Namespace) -> Iterator[Row]:
    """The example, with the file's tokenizer, beside llama.cpp with its own on the same values."""
    import llama_cpp

    model, prompt, count = models.smollm2(args.kinds[0]), "In 1889, the capital of France", 16
    example = Path(__file__).parents[1] / "examples" / "generate.py"
    command = [sys.executable, example, model, prompt, f"--tokens={count}"]
    ours = subprocess.check_output(command, text=True).removesuffix("\n")
    vocabulary = llama_cpp.Llama(str(model), vocab_only=True, verbose=False)
    tokens = vocabulary.tokenize(prompt.encode())
    with tempfile.TemporaryDirectory(dir=model.parent) as folder:
        gguf_peer.quantize(model, wide := Path(folder, "f32.gguf"), "F32")
        peer = Peer.exact(wide, CONTEXT)
        for turn in range(count):
            tokens.append(int(peer.feed(tokens[-1:] if turn else tokens).argmax()))
    theirs = vocabulary.detokenize(tokens).decode()
    yield Row(model.stem, "texts that differ from llama.cpp's", int(ours != theirs), 0, repr(ours))


def record() -> None:
    with tempfile.TemporaryDirectory() as folder:
        logits = {name: _expected(case, Path(folder)) for name, case in cases.CASES.items()}
    np.savez(cases.RECORDED, **logits)


PARTS = {part.__name__: part for part in (architectures, formats, smollm2, large, text)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help="default: all")
    parser.add_argument("--reuse", action="store_true", help="keep the modules of the last run")
    parser.add_argument("--kinds", nargs="+", default=models.KINDS, help="of SmolLM2's files")
    parser.add_argument("--cases", default="", help="a pattern for the architectures' names")
    parser.add_argument("--policies", nargs="+", default=list(TOKEN_LIMITS))
    parser.add_argument("--cache-type", choices=("f32", "f16"), default="f32", help="of ours")
    parser.add_argument("--turns", type=int, default=3, help="for each prompt of 512")
    args = parser.parse_args()
    if args.parts == ["record"]:
        record()
        return 0
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}. Choose from {', '.join(PARTS)}.")
    print(f"llama.cpp was built for {gguf_peer.features()}", file=sys.stderr)
    return print_rows(row for name in args.parts or PARTS for row in PARTS[name](args))


if __name__ == "__main__":
    sys.exit(main())
