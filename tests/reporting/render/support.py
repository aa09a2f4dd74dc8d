"""Reports with a profile, written by hand."""

from dataclasses import replace

from hoistcheck.profiling.records import Moment, Peak, ScratchRow, TimeRow
from tests.reporting.support import widening


def profiled(*names):
    """The layers take 1, 2, ... ms, and make buffers of 100, 200, ... bytes."""
    layers = list(enumerate(names, 1))
    times = [
        TimeRow(
            name=name,
            seconds=n / 1000,
            weight=f"{name}.w",
            method="fused",
            flops=n * 20_000_000,
            moved_bytes=n * 1_000_000,
        )
        for n, name in layers
    ]
    scratch = [ScratchRow(name=name, bytes=100 * n) for n, name in layers]
    total = 700 + sum(row.bytes for row in scratch)
    profile = {
        "time_rows": (*times, TimeRow(name="[runtime]", seconds=0.001, made_up=True)),
        "scratch_rows": (*scratch, ScratchRow(name="[gaps]", bytes=700, made_up=True)),
        "timeline": tuple(
            Moment(name=name, seconds=n / 1000, live_bytes=100 * n, allocated_bytes=total)
            for n, name in layers
        ),
        "peak": Peak(100e9, 10e9),
    }
    made = widening("w")
    return replace(made, builds=tuple(replace(build, **profile) for build in made.builds))
