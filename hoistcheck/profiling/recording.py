"""Times each dispatch of an unchanged module, with the profiler in IREE's runtime.

The Python bindings cannot turn that profiler on, so the calls are made by iree-benchmark-module,
and iree-profile decodes what it wrote.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from hoistcheck.artifacts import elements
from hoistcheck.artifacts.runtime_tools import complaint, find_tool
from hoistcheck.runtime.requests import RunModule, Tensor
from hoistcheck.support import processes
from hoistcheck.support.errors import ToolError
from hoistcheck.support.files import temporary_folder

_WORK = frozenset({"execute", "dispatch", "copy", "fill", "update"})
"""The events in which a queue runs a model's commands, and does not just allocate or wait."""


@dataclass(frozen=True)
class Span:
    """When one export ran, in seconds."""

    export: str
    start: float
    end: float


@dataclass(frozen=True)
class Submission:
    """One run of a command buffer."""

    start: float
    end: float
    dispatches: tuple[Span, ...]
    """In the order of their commands."""


@dataclass(frozen=True)
class Call:
    """One call from end to end, and what it submitted."""

    seconds: float
    submissions: Sequence[Submission]


def record_calls(job: RunModule, count: int, timeout: float) -> list[Call]:
    """Makes a first call and `count` more in a fresh process, and returns the latter."""
    with temporary_folder() as folder:
        profile, times = folder / "calls.ireeprof", folder / "calls.json"
        _run(
            "iree-benchmark-module",
            *_call_flags(job, folder),
            "--benchmark_min_time=1x",
            f"--benchmark_repetitions={count + 1}",
            f"--benchmark_out={times}",
            "--time_unit=ns",
            "--device_profiling_mode=host-execution,executable-metadata",
            f"--device_profiling_output={profile}",
            timeout=timeout,
        )
        # Its description of the machine need not be UTF-8.
        runs = json.loads(times.read_text(encoding="latin-1"))["benchmarks"]
        events = _run("iree-profile", "export", "--format=ireeperf-jsonl", profile, timeout=timeout)
    seconds = [run["real_time"] / 1e9 for run in runs if run["run_type"] == "iteration"]
    submissions = _submissions(events)
    bounds = [number * len(submissions) // len(seconds) for number in range(len(seconds) + 1)]
    return [Call(seconds[n], submissions[bounds[n] : bounds[n + 1]]) for n in range(1, count + 1)]


def _run(tool: str, *words: str | Path, timeout: float) -> bytes:
    ended = processes.run([find_tool(tool), *words], timeout)
    if ended.status != 0:
        raise ToolError(f"{tool} {ended.ending} ({complaint(ended.last_words)})")
    return ended.stdout


def _call_flags(job: RunModule, folder: Path) -> Iterator[str]:
    yield from (f"--module={job.path}", "--module_mode=mmap")
    yield from (f"--device={driver}" for driver in (job.driver, *job.other_drivers))
    # The tool gives fences only to a function that asks for them, which a torch function does not.
    yield f"--function={job.function.removesuffix('$async')}"
    for number, operand in enumerate(job.inputs):
        if not isinstance(operand, Tensor):
            yield f"--input={operand!r}"
            continue
        path = folder / f"input-{number}.bin"
        path.write_bytes(operand.data)
        type_ = "x".join((*map(str, operand.shape), elements.from_code(operand.code)))
        yield f"--input={type_}=@{path}" if operand.data else f"--input={type_}"
    for number, archive in enumerate(job.archives):
        # The tool tells an archive's format by its suffix, and splits the flag at the first `=`.
        link = folder / f"archive-{number}.{archive.format}"
        link.symlink_to(Path(archive.path).resolve())
        yield f"--parameters={archive.scope}={link}" if archive.scope else f"--parameters={link}"


def _submissions(exported: bytes) -> list[Submission]:
    grouped = defaultdict(list)
    for line in exported.splitlines():
        if b'"record_type":"host_execution_event"' in line:
            event = json.loads(line.decode(errors="replace"))
            if event["op"] in _WORK:
                grouped[event["submission_id"]].append(event)
    submissions = []
    for _, events in sorted(grouped.items()):
        events.sort(key=lambda event: event["command_index"])
        spans = [
            Span(event["key"], event["start_host_time_ns"] / 1e9, event["end_host_time_ns"] / 1e9)
            for event in events
        ]
        dispatches = (span for span, e in zip(spans, events, strict=True) if e["op"] == "dispatch")
        start, end = min(span.start for span in spans), max(span.end for span in spans)
        submissions.append(Submission(start, end, tuple(dispatches)))
    return submissions
