"""What `hoistcheck.load` adds to a call, and what a module for two CPUs costs.

    python -m bench.calling [MODEL...]

The models are those of `bench.models`, for the second part. It prints a Markdown table, and exits 1
if a figure is over its limit. A time is the median CPU time of calls made in turns, on one thread.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil

import hoistcheck
from bench.language import Row, in_turns, print_rows, ratio
from bench.models import get

CPUS = ("x86-64-v3", "x86-64-v4")
_BATCH = 1000
_SMALL = """
func.func @main(%x: tensor<?x64xf32>, %y: tensor<?x64xf32>) -> tensor<?x64xf32> {
  %z = arith.mulf %x, %y : tensor<?x64xf32>
  return %z : tensor<?x64xf32>
}"""


def overhead(folder: Path) -> Iterator[Row]:
    """Holds `run` against a call whose inputs and results stay on the device."""
    (folder / "small.mlir").write_text(_SMALL)
    module = hoistcheck.load(
        hoistcheck.compile(folder / "small.mlir", folder / "small.vmfb").output
    )
    entry, feed = module.function(), {i.name: np.ones((2, 64), np.float32) for i in module.inputs}
    arguments = [entry.upload(index, array) for index, array in enumerate(feed.values())]

    def whole(_: int) -> None:
        for _ in range(_BATCH):
            module.run(feed)

    def bare(_: int) -> None:
        for _ in range(_BATCH):
            entry.call(arguments)

    ours, least = (seconds / _BATCH * 1e6 for seconds in in_turns(31, whole, bare))
    yield Row("small", "us that `run` adds", ours - least, 20, f"{ours:.1f} us - {least:.1f} us")
    before = psutil.Process().memory_info().rss
    in_turns(10, whole)
    yield Row(
        "small", "bytes of RSS after 10,000 calls", psutil.Process().memory_info().rss - before, 0
    )


def two_cpus(name: str, folder: Path) -> Iterator[Row]:
    """This machine must have AVX-512. The older CPU's code is run by a copy that cannot find it."""
    model = get(name)
    options = hoistcheck.OnnxOptions(model.dims)
    paths = [
        hoistcheck.compile(model.path, folder / f"{number}.vmfb", cpus=cpus, onnx=options).output
        for number, cpus in enumerate([CPUS[:1], CPUS[1:], CPUS])
    ]
    sizes = [path.stat().st_size for path in paths]
    detail = f"{sizes[2]:,} B / {min(sizes[:2]):,} B"
    yield Row(name, "size for both, over one", sizes[2] / min(sizes[:2]), 1.05, detail)
    paths.append(folder / "blind.vmfb")
    paths[3].write_bytes(paths[2].read_bytes().replace(b"avx512vl", b"avx512??"))
    feed = dict(np.load(model.inputs))
    modules = [hoistcheck.load(path, threads=1) for path in paths]
    older, newer, as_newer, as_older = in_turns(
        31, *(lambda _, module=module: module.run(feed) for module in modules)
    )
    yield ratio(name, f"time on {CPUS[0]}, over its own build", as_older, older, 1.1)
    yield ratio(name, f"time on {CPUS[1]}, over its own build", as_newer, newer, 1.1)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=["minilm_w8", "resnet50_qdq"])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        parts = overhead(Path(name)), *(two_cpus(each, Path(name)) for each in args.models)
        return print_rows(row for part in parts for row in part)


if __name__ == "__main__":
    sys.exit(main())
