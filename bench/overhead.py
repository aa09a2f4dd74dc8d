"""What the wrapper itself costs, in time and memory, and how that scales. Linux only.

    python -m bench.overhead [wrapper] [verifying] [start] [scale] [depth] [parameters]

It exits 1 if a figure is over its limit.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import psutil

import hoistcheck
from bench.models import HEADLINE, get
from hoistcheck.pipeline import verifying as verifier
from tests.programs import HOST, Program

BIN = Path(sys.executable).parent
ROUNDS = 3


def run(*command: object) -> tuple[float, int]:
    """Returns the seconds, and the peak of the RSS summed over all the processes at one time."""
    start, peak = time.perf_counter(), 0
    environment = os.environ | {"HOISTCHECK_NO_CACHE": "1"}
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([str(word) for word in command], env=environment, **quiet) as process:
        while True:
            try:
                process.wait(0.02)
                break
            except subprocess.TimeoutExpired:
                peak = max(peak, _tree_rss(process.pid))
    if process.returncode:
        sys.exit(f"failed: {command}")
    return time.perf_counter() - start, peak


def _tree_rss(root: int) -> int:
    with suppress(psutil.Error):
        family = [psutil.Process(root), *psutil.Process(root).children(recursive=True)]
        return sum(each.memory_info().rss for each in family)
    return 0


def wrapper(folder: Path) -> list[tuple[str, float, float]]:
    """Both programs get the same MLIR, as iree-import-onnx writes it."""
    model, output = folder / "model.mlir", folder / "model.vmfb"
    run(BIN / "iree-import-onnx", get("minilm_w8").path, "-o", model)
    commands = {
        "plain": (BIN / "iree-compile", model, *HOST, "-o", output),
        "compile": (BIN / "hoistcheck", "compile", model, *HOST, "-o", output),
        "analyze": (BIN / "hoistcheck", "analyze", model, *HOST),
    }
    rounds = [{name: run(*words) for name, words in commands.items()} for _ in range(ROUNDS)]
    seconds, peak = (statistics.median(r["plain"][i] for r in rounds) for i in (0, 1))
    print(f"iree-compile takes {seconds:.1f} s and {peak / 1e6:.0f} MB")

    def ratio(name: str, figure: int) -> float:
        return statistics.median(r[name][figure] / r["plain"][figure] for r in rounds)

    return [
        ("compile's time over iree-compile's", ratio("compile", 0), 1.25),
        ("compile's peak memory over iree-compile's", ratio("compile", 1), 1.25),
        ("analyze's time over iree-compile's", ratio("analyze", 0), 0.7),
    ]


def verifying(folder: Path) -> list[tuple[str, float, float]]:
    """A model that is stopped or left unverified ends the run."""
    shares, verify = [], verifier.verify

    def timed(built, compile):
        began = time.perf_counter()
        found = verify(built, compile)
        shares.append((time.perf_counter() - began) / built.seconds)
        return found

    with mock.patch.object(verifier, "verify", timed):
        for name in HEADLINE:
            found = hoistcheck.compile(get(name).path, folder / "model.vmfb").verification
            if not found.verified:
                sys.exit(f"{name}: {found.summary}")
    pairs = zip(HEADLINE, shares, strict=True)
    return [(f"verifying {name}, over compiling it", share, 0.2) for name, share in pairs]


def start(folder: Path) -> list[tuple[str, float, float]]:
    """The median time of `--help`, with Python's bytecode cached, as pip installs it."""
    cached = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(folder)}
    found = []
    for program in ("hoistcheck", "hoistcheck-compile"):
        call = partial(
            subprocess.run, [BIN / program, "--help"], capture_output=True, check=True, env=cached
        )
        seconds = statistics.median(timeit.repeat(call, number=1, repeat=15))
        found.append((f"{program} --help, seconds", seconds, 0.2))
    return found


# Times the Python side of a compilation on IR that needs no lowering.
_OWN_CODE = """
import sys, time
from pathlib import Path
from unittest import mock
from hoistcheck.pipeline.configuration import configure
from hoistcheck.pipeline.planning import make_plan
from hoistcheck.pipeline.workspace import open_workspace
from hoistcheck.policy.loading import load_policy
policy = load_policy("compact")
with open_workspace(sys.argv[1]) as workspace:
    configuration, start = configure(workspace, policy), time.process_time()
    output = workspace.folder / "rewritten"
    plan = make_plan(workspace, policy, configuration, as_is=True, rewritten=output)
    print(time.process_time() - start, len(plan.entries))
"""


def scale(folder: Path) -> list[tuple[str, float, float]]:
    """The process's CPU time to analyse, decide and rewrite."""
    paths = {}
    for count in (2_000, 20_000):
        p = Program()
        x = p.argument((2, 8))
        for _ in range(count):
            x = p.matmul(x, p.dequantized(p.weight(8, 8)))
        paths[count] = p.save(folder, x, name=f"{count}.mlir")
    # The small model runs again and again beside the large one, so that both see the same machine.
    commands = {count: [sys.executable, "-c", _OWN_CODE, path] for count, path in paths.items()}
    small = []
    with subprocess.Popen(commands[20_000], stdout=subprocess.PIPE) as process:
        while process.poll() is None:
            small.append(_own_seconds(subprocess.check_output(commands[2_000]), 2_000))
        large = _own_seconds(process.communicate()[0], 20_000)
    print(f"2,000 weights: {statistics.mean(small):.1f} s, 20,000 weights: {large:.1f} s")
    return [("time for 20,000 weights over 2,000", large / statistics.mean(small), 12)]


def _own_seconds(output: bytes, count: int) -> float:
    seconds, candidates = output.split()
    assert int(candidates) >= count
    return float(seconds)


def depth(folder: Path) -> list[tuple[str, float, float]]:
    """One chain of 10,000 ops, which has only to work."""
    p = Program()
    value, other = p.cast(p.weight(8, 8), "sitofp", "f32"), p.weight(8, 8, dtype=np.float32)
    for _ in range(10_000):
        value = p.op(f"arith.addf {value.name}, {other.name} : $T", (8, 8), "f32")
    deep = p.save(folder, p.matmul(p.argument((2, 8)), value), name="deep.mlir")
    print(
        f"a chain of 10,000 ops is analysed in {run(BIN / 'hoistcheck', 'analyze', deep)[0]:.1f} s"
    )
    return []


def parameters(folder: Path) -> list[tuple[str, float, float]]:
    """256 parameters of 4096 x 4096 i8 each."""
    p = Program()
    x = p.argument((1, 4096))
    for layer in range(256):
        x = p.matmul(x, p.dequantized(p.parameter(f"layer{layer}", (4096, 4096))))
    peak = run(BIN / "hoistcheck", "analyze", p.save(folder, x, name="parameters.mlir"))[1]
    return [("analyze on 4.3 GB of parameters, GB", peak / 1e9, 1)]


def main() -> int:
    parts = {part.__name__: part for part in (wrapper, verifying, start, scale, depth, parameters)}
    over = False
    with tempfile.TemporaryDirectory() as folder:
        for name in sys.argv[1:] or parts:
            for what, value, limit in parts[name](Path(folder)):
                print(f"{what}: {value:.2f} (limit {limit:g})", flush=True)
                over |= value > limit
    return over


if __name__ == "__main__":
    sys.exit(main())
