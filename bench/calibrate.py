"""Measures the cost model's constants on this machine, and prints them as a policy's table.

    python -m bench.calibrate

Each constant is the time that one method adds to a stack of layers, over the same layers with their
weights folded to f32. A difference below zero, where narrow data saves more in cache misses than
its conversion costs, counts as zero.
"""

import statistics
import tempfile
import time
from functools import cache
from pathlib import Path

import iree.runtime
import numpy as np

import hoistcheck
from hoistcheck.policy.loading import policy_from_table
from tests.programs import Program

LAYERS, TURNS = 4, 41
PACKED_WIDE, LOOPS_WIDE = ("unpacked", "packed"), ("unpacked", "compiler")
# The key, the layers, the build and what it is compared with, and what the time is divided by.
CONSTANTS = (
    ("scratch-ns", ("right", 384, 8), ("compact", "just-in-time"), LOOPS_WIDE, "elements"),
    ("dispatch-ns", ("right", 16, 1), ("compact", "just-in-time"), LOOPS_WIDE, "layers"),
    ("fused-ns", ("transposed", 384, 128), ("compact", "fused"), LOOPS_WIDE, "products"),
    ("fused-tile-ns", ("right", 384, 128), ("compact", "fused"), LOOPS_WIDE, "products"),
    ("fused-row-ns", ("transposed", 512, 1), ("compact", "fused"), LOOPS_WIDE, "products"),
    ("fused-scalar-ns", ("left", 384, 128), ("compact", "fused"), LOOPS_WIDE, "products"),
    ("fused-conv-ns", ("conv", 64, 24), ("compact", "fused"), LOOPS_WIDE, "products"),
    ("packed-ns", ("right", 128, 8), ("compact", "packed"), PACKED_WIDE, "elements"),
    ("loops-ns", ("right", 384, 32), LOOPS_WIDE, PACKED_WIDE, "products"),
    ("loops-conv-ns", ("conv", 64, 24), LOOPS_WIDE, PACKED_WIDE, "products"),
)


@cache
def stack(folder: Path, kind: str, size: int, rows: int) -> tuple[Path, tuple[int, ...]]:
    """Returns a model and the shape of its input."""
    p = Program()
    shape = {"left": (size, rows), "conv": (1, size, rows, rows)}.get(kind, (rows, size))
    x = p.argument(shape)
    for _ in range(LAYERS):
        if kind == "conv":
            x = p.conv_nchw(x, p.dequantized(p.weight(size, size, 3, 3), axis=0))
        elif kind == "left":
            x = p.matmul(p.dequantized(p.weight(size, size), axis=0), x)
        elif kind == "transposed":
            body = "%m = arith.mulf %a, %b : f32\n%r = arith.addf %out, %m : f32"
            x = p.generic(
                "mk,nk->mn", [x, p.dequantized(p.weight(size, size), axis=0)], "f32", body
            )
        else:
            x = p.matmul(x, p.dequantized(p.weight(size, size)))
    return p.save(folder, x, name=f"{kind}-{size}-{rows}.mlir"), shape


@cache
def built(model: Path, extends: str, widen: str):
    """Returns the compiled function, and the model's weights."""
    table = {"version": 1, "extends": extends, "widen": widen, "scratch-limit": "1 GB"}
    module = model.with_suffix(f".{extends}.{widen}")
    plan = hoistcheck.compile(model, module, policy_from_table(table, widen)).plan
    function = iree.runtime.load_vm_flatbuffer(module.read_bytes(), driver="local-sync").main
    return function, [entry.candidate for entry in plan.placed]


def added_ns(model: Path, shape: tuple[int, ...], build: tuple, baseline: tuple) -> float:
    inputs, differences = np.ones(shape, np.float32), []
    functions = [built(model, *each)[0] for each in (build, baseline)]
    for _ in range(TURNS):
        marks = [time.thread_time_ns()]
        for function in functions:
            function(inputs)
            marks.append(time.thread_time_ns())
        differences.append(2 * marks[1] - marks[0] - marks[2])
    return max(statistics.median(differences), 0)


def main() -> None:
    print("[costs]")
    with tempfile.TemporaryDirectory() as folder:
        for key, layers, build, baseline, unit in CONSTANTS:
            model, shape = stack(Path(folder), *layers)
            weights = built(model, *build)[1]
            counts = {
                "layers": LAYERS,
                "elements": sum(each.elements for each in weights),
                "products": sum(each.elements * each.uses[0].reuse for each in weights),
            }
            print(
                f"{key} = {added_ns(model, shape, build, baseline) / counts[unit]:.3g}", flush=True
            )


if __name__ == "__main__":
    main()
