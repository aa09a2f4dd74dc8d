"""Joins recorded calls with the schedule, and adds their time up by layer."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from statistics import median

from hoistcheck.profiling.layers import Layer
from hoistcheck.profiling.recording import Call, Span, Submission
from hoistcheck.profiling.records import RUNTIME, TimeRow
from hoistcheck.profiling.schedule import Command, Schedule

_NUMBERING = re.compile(r"^.*?dispatch_\d+_?|_\d+$")
"""What can differ between two compilations of one dispatch, and what linking adds to its name."""

Shares = Mapping[Command | str, float]
"""The seconds of each command, and of a label for any time that belongs to no known command."""


def share_time(schedule: Schedule, calls: Sequence[Call]) -> Shares:
    """Returns each command's usual time, in proportions that add up to the median call.

    The lower quartile leaves out the moments when the system ran something else. Those fall on a
    different command in each call, so they are spread over all.
    """
    alike = defaultdict(list)
    for commands in schedule.command_buffers:
        alike[_signature(command.export for command in commands)].append(commands)
    each_call = [_split_call(call, alike) for call in calls]
    keys = dict.fromkeys(key for shares in each_call for key in shares)
    quartile = len(calls) // 4
    usual = {key: sorted(shares.get(key, 0) for shares in each_call)[quartile] for key in keys}
    scale = median(call.seconds for call in calls) / (sum(usual.values()) or 1)
    return {key: seconds * scale for key, seconds in usual.items()}


def time_rows(shares: Shares, layers: Mapping[str, Layer]) -> tuple[TimeRow, ...]:
    """Returns a row for each layer, the slowest first, and then the made-up rows."""
    by_layer: dict[str, list[Command]] = defaultdict(list)
    labels: dict[str, float] = defaultdict(float)
    for key, seconds in shares.items():
        if isinstance(key, str):
            labels[key] += seconds
        elif key.layer:
            by_layer[key.layer].append(key)
        else:
            labels[_label(key.export)] += seconds
    rows = [TimeRow(name=name, seconds=seconds, made_up=True) for name, seconds in labels.items()]
    for name, commands in by_layer.items():
        layer = layers.get(name, Layer())
        rows.append(
            TimeRow(
                name=name,
                seconds=sum(shares[command] for command in commands),
                dispatches=sum(command.export is not None for command in commands),
                weight=layer.weight,
                method=layer.method,
                kernels=layer.kernels,
                flops=layer.flops,
                in_integers=layer.in_integers,
                moved_bytes=None if layer.looks_up else _moved_bytes(commands),
            )
        )
    return tuple(sorted(rows, key=lambda row: (row.made_up, -row.seconds)))


def _signature(exports: Iterable[str | None]) -> tuple[str, ...]:
    return tuple(_NUMBERING.sub("", export) for export in exports if export is not None)


def _label(export: str | None) -> str:
    return "[copies]" if export is None else f"[{_NUMBERING.sub('', export) or 'dispatch'}]"


def _split_call(call: Call, alike: Mapping[tuple[str, ...], list[list[Command]]]) -> Shares:
    """A command buffer is known by its exports. Those that are alike run in their order."""
    shares: dict[Command | str, float] = defaultdict(float)
    turns: Counter[tuple[str, ...]] = Counter()
    for submission in call.submissions:
        signature = _signature(span.export for span in submission.dispatches)
        times = _without_overlap(submission.dispatches)
        if signature not in alike:
            for span, seconds in zip(submission.dispatches, times, strict=True):
                shares[_label(span.export)] += seconds
            continue
        commands = alike[signature][turns[signature] % len(alike[signature])]
        turns[signature] += 1
        dispatches = (command for command in commands if command.export is not None)
        for command, seconds in (
            *zip(dispatches, times, strict=True),
            *_transfers(submission, commands),
        ):
            shares[command] += seconds
    shares[RUNTIME] = max(call.seconds - sum(shares.values()), 0)
    return shares


def _without_overlap(spans: Sequence[Span]) -> list[float]:
    """Dispatches that run on several threads at once share that time equally."""
    edges = sorted((time, n) for n, span in enumerate(spans) for time in (span.start, span.end))
    times, running = [0.0] * len(spans), set[int]()
    for (time, number), (later, _) in pairwise(edges):
        running ^= {number}
        for each in running:
            times[each] += (later - time) / len(running)
    return times


def _transfers(
    submission: Submission, commands: Sequence[Command]
) -> Iterator[tuple[Command, float]]:
    """The runtime does not time copies and fills. They get the time between the dispatches."""
    between: list[list[Command]] = [[]]
    for command in commands:
        if command.export is None:
            between[-1].append(command)
        else:
            between.append([])
    spans = (*submission.dispatches, Span("", submission.end, submission.end))
    idle_from = submission.start
    for transfers, span in zip(between, spans, strict=True):
        sizes = [command.writes[0].length or 1 for command in transfers]
        for command, size in zip(transfers, sizes, strict=True):
            yield command, max(span.start - idle_from, 0) * size / sum(sizes)
        idle_from = max(idle_from, span.end)


def _moved_bytes(commands: Sequence[Command]) -> int | None:
    ranges = {each for command in commands for each in (*command.reads, *command.writes)}
    if any(command.looks_up for command in commands) or any(r.length is None for r in ranges):
        return None
    return sum(each.length or 0 for each in ranges)
