"""Measures the cost model's constants on this machine, and prints them as a policy's table.

    python -m bench.calibrate

Each constant is the time that one way of widening adds to a stack of layers, over the same layers
with their weights folded. A difference below zero, where narrow data saves more in cache misses
than its conversion costs, counts as zero.
"""

import statistics
import tempfile
from pathlib import Path

import hoistcheck
from hoistcheck.policy.loading import policy_from_table
from hoistcheck.runtime.measuring import Subject, measure_side_by_side
from tests.programs import Program

LAYERS = 4


def stack(folder: Path, kind: str, size: int, rows: int) -> Path:
    p = Program()
    shapes = {"left": (size, rows), "conv": (1, size, rows, rows)}
    x = p.argument(shapes.get(kind, (rows, size)))
    for _ in range(LAYERS):
        if kind == "conv":
            x = p.conv_nchw(x, p.dequantized(p.weight(size, size, 3, 3), axis=0))
        elif kind == "left":
            x = p.matmul(p.dequantized(p.weight(size, size), axis=0), x)
        else:
            x = p.matmul(x, p.dequantized(p.weight(size, size)))
    # A result that is quantized again has the weights widened tile by tile.
    return p.save(folder, p.cast(x, "fptosi", "i8") if kind == "quantized" else x)


def added_ns(model: Path, widen: str) -> tuple[float, int, int]:
    """Returns the time that a method adds, and the model's weight elements and products."""
    table = {"version": 1, "extends": "compact", "widen": widen, "scratch-limit": "1 GB"}
    modules = [model.with_suffix(".inline"), model.with_suffix(".folded")]
    plan = hoistcheck.compile(model, modules[0], policy_from_table(table, widen)).plan
    hoistcheck.compile(model, modules[1], "unpacked")
    options = hoistcheck.RunOptions(rounds=9, sample_seconds=0.1)
    inline, folded = (
        o.measurement for o in measure_side_by_side([*map(Subject, modules)], options)
    )
    pairs = zip(inline.samples, folded.samples, strict=True)
    added = statistics.median(a.latency_seconds - b.latency_seconds for a, b in pairs)
    weights = [entry.candidate for entry in plan.entries]
    products = sum(weight.elements * weight.uses[0].reuse for weight in weights)
    return max(added, 0) * 1e9, sum(weight.elements for weight in weights), products


def main() -> None:
    print("[costs]")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        added, elements, _ = added_ns(stack(folder, "right", 384, 8), "just-in-time")
        print(f"scratch-ns = {added / elements:.3f}")
        added, _, _ = added_ns(stack(folder, "right", 16, 1), "just-in-time")
        print(f"dispatch-ns = {added / LAYERS:.0f}")
        for key, kind, size, rows in (
            ("fused-ns", "right", 384, 128),
            ("fused-tile-ns", "quantized", 384, 128),
            ("fused-scalar-ns", "left", 384, 128),
            ("fused-conv-ns", "conv", 64, 24),
        ):
            added, _, products = added_ns(stack(folder, kind, size, rows), "fused")
            print(f"{key} = {added / products:.4f}", flush=True)


if __name__ == "__main__":
    main()
