"""Profiles one build: records calls while it is measured, and then names what they did."""

from collections.abc import Sequence
from itertools import takewhile

from hoistcheck.ir import mlir_io
from hoistcheck.pipeline.building import Build
from hoistcheck.pipeline.workspace import Workspace
from hoistcheck.profiling.layers import read_layers
from hoistcheck.profiling.recording import Call, record_calls
from hoistcheck.profiling.records import (
    GAPS,
    UNATTRIBUTED,
    Moment,
    Profile,
    ScratchRow,
    largest_workload,
)
from hoistcheck.profiling.schedule import EXACT_RANGES, Command, Schedule, read_schedule
from hoistcheck.profiling.times import Shares, share_time, time_rows
from hoistcheck.runtime import host
from hoistcheck.runtime.records import Measurement, Sample, WorkloadReport
from hoistcheck.runtime.requests import RunModule
from hoistcheck.support.errors import ToolError
from hoistcheck.toolchain.flags import Flags, Stage

_FEWEST_CALLS, _MOST_CALLS = 2, 25


class Recorder:
    """Follows each sample of the first workload with profiled calls, so that drift hits both."""

    def __init__(self, timeout: float) -> None:
        self.calls: list[Call] = []
        self.obstacle = ""
        """Why the build could not be profiled, though it ran."""
        self._timeout = timeout

    def after_sample(self, job: RunModule, sample: Sample) -> None:
        if job.workload != 0:
            return
        if not host.is_cpu_driver(job.driver):
            self.obstacle = f"{job.driver} does not time dispatches on the host"
        if self.obstacle:
            return
        count = max(_FEWEST_CALLS, min(sample.calls, _MOST_CALLS))
        try:
            self.calls += record_calls(job, count, self._timeout + count * sample.latency_seconds)
        except (ToolError, OSError) as error:
            self.obstacle, self.calls = str(error), []


def profile_build(
    workspace: Workspace, built: Build, measured: Measurement, calls: Sequence[Call]
) -> Profile:
    """Explains the time of the first workload, if there are `calls`, and the largest scratch."""
    assert built.ir and built.plan
    first, largest = measured.workloads[0], largest_workload(measured)
    flags = Flags(built.flags).plus(EXACT_RANGES)
    stream = workspace.stage(Stage.OBSERVE, built.ir, flags, "dispatch-creation", "stream")
    shares: Shares = {}
    with mlir_io.opened(stream) as module:
        schedule = timed = read_schedule(module, largest.function, _shapes(largest))
        if calls and first is not largest:
            timed = read_schedule(module, first.function, _shapes(first))
    layers = {}
    if calls:
        shares = share_time(timed, calls)
        with mlir_io.opened(workspace.lowered(Flags(built.plan.flags))) as module:
            layers = read_layers(module, built.plan, first.function, _shapes(first))
    scratch, notes = _scratch_rows(schedule, measured.scratch_bytes)
    timeline = _timeline(schedule, shares if timed is schedule else {}) if schedule.sized else ()
    return Profile(time_rows(shares, layers), scratch, timeline, notes)


def _shapes(workload: WorkloadReport) -> list[tuple[int, ...]]:
    """Returns (1, 32) for an input of `1x32xi64`."""
    return [tuple(map(int, takewhile(str.isdecimal, each.split("x")))) for each in workload.inputs]


def _scratch_rows(
    schedule: Schedule, scratch_bytes: int | None
) -> tuple[tuple[ScratchRow, ...], tuple[str, ...]]:
    """Of the steps in which the most is allocated, takes the one in which the most is alive."""
    memory, rows, labels, notes = schedule.memory, [], {}, []
    allocated = 0
    if not schedule.sized:
        notes.append("Scratch is not broken down, as a size depends on the inputs' values.")
    elif memory.names:
        live = memory.live()
        step = max(range(len(live)), key=lambda n: (memory.allocated[n], live[n]))
        allocated, alive = memory.allocated[step], dict(memory.alive_in(step))
        labels = {GAPS: allocated - live[step], UNATTRIBUTED: alive.pop("", 0)}
        rows = [ScratchRow(name=name, bytes=size) for name, size in alive.items()]
    missing = (allocated if scratch_bytes is None else scratch_bytes) - allocated
    labels[UNATTRIBUTED] = labels.get(UNATTRIBUTED, 0) + max(missing, 0)
    if -missing > allocated / 100:
        notes.append(
            "The scratch rows add up to more than was measured: they are read from the compiler's "
            "IR, which does not tell when the runtime drops a buffer or which branch a call takes."
        )
    rows += (ScratchRow(name=n, bytes=size, made_up=True) for n, size in labels.items() if size)
    return tuple(rows), tuple(notes)


def _timeline(schedule: Schedule, shares: Shares) -> tuple[Moment, ...]:
    memory = schedule.memory
    times = [0.0] * len(memory.names)
    for command, seconds in shares.items():
        if isinstance(command, Command) and command in schedule.steps:
            times[schedule.steps[command]] += seconds
    steps = zip(memory.names, times, memory.live(), memory.allocated, strict=True)
    return tuple(
        Moment(
            name=name or UNATTRIBUTED,
            seconds=seconds if shares else None,
            live_bytes=live,
            allocated_bytes=allocated,
        )
        for name, seconds, live, allocated in steps
    )
