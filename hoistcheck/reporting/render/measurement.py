"""One measurement, for the terminal."""

from collections.abc import Iterator

from hoistcheck.reporting.render import calls
from hoistcheck.runtime.records import Interval, Measurement
from hoistcheck.support.terminal import Screen
from hoistcheck.support.text import printable
from hoistcheck.support.units import format_seconds, format_size

_MOST_PARAMETERS = 10

_Figure = tuple[str, str, str]
"""A label, a value and a remark."""


def print_measurement(m: Measurement) -> None:
    """Prints the figures that a measurement has, and its notes."""
    screen = Screen()
    screen.paragraph(f"{m.module} ({', '.join(m.formats) or 'no executables'})")
    screen.paragraph(describe_call(m) if m.function else "")
    for section in (_file, _memory, _parameters, _resident, _times):
        if figures := list(section(m)):
            screen.line()
        for label, value, remark in figures:
            if remark:
                screen.paragraph(remark, indent=f"{label:<18}{value:>10}  ", hang=" " * 30)
            else:
                screen.line(f"{label:<18}{value:>10}")
    screen.line()
    for note in m.notes:
        screen.paragraph(f"note: {note}", hang="      ")


def describe_call(m: Measurement) -> str:
    """Returns the call that was measured, and where it ran."""
    if len(m.workloads) > 1:
        return f"{len(m.workloads)} workloads on {m.driver}, {m.machine.cpu}"
    inputs = ", ".join(m.inputs[:6]) + (", ..." if len(m.inputs) > 6 else "")
    return f"{m.function}({inputs}) on {m.driver}, {m.machine.cpu}"


def _size(label: str, size: int | None, remark: str = "") -> _Figure:
    return label, "unknown" if size is None else format_size(size), remark


def _file(m: Measurement) -> Iterator[_Figure]:
    yield _size("file", m.file_bytes)
    for row in m.rows:
        count = len(m.segments)
        data = f"constant data, in {count} segment{'' if count == 1 else 's'}"
        remark = data if row.name == "[unattributed]" else ""
        yield _size(f"  {row.name}", row.file_bytes, remark)
    for archive in m.archives:
        used, overhead = format_size(archive.used_bytes), format_size(archive.overhead_bytes)
        remark = f"{used} used, {overhead} of index and padding, in {archive.path}"
        yield _size("archive", archive.file_bytes, remark)


def _memory(m: Measurement) -> Iterator[_Figure]:
    yield _size("footprint", m.footprint_bytes)
    yield _size("  constants", m.constants_bytes)
    yield _size("    embedded", m.embedded_bytes)
    yield _size("    parameters", m.parameter_bytes)
    yield _size("    made at load", m.load_bytes)
    yield _size("  scratch", m.scratch_bytes, "the peak of one call, with its results")
    if m.state_bytes:
        yield _size("state", m.state_bytes, "what is kept between calls")


def _parameters(m: Measurement) -> Iterator[_Figure]:
    for each in m.parameters[:_MOST_PARAMETERS]:
        name = f"{each.scope}::{each.key}" if each.scope else each.key
        yield _size("parameter", each.bytes, name)
    if rest := m.parameters[_MOST_PARAMETERS:]:
        yield _size("parameters", sum(each.bytes for each in rest), f"[{len(rest):,} others]")


def _resident(m: Measurement) -> Iterator[_Figure]:
    if m.rss:
        whole = format_size(m.rss.process_peak_bytes)
        yield _size("peak RSS growth", m.rss.peak_bytes, f"the whole process peaks at {whole}")
        yield _size("  during load", m.rss.load_peak_bytes)
        yield _size("  mapped", m.rss.mapped_bytes, "after the last call")
        yield _size("  anonymous", m.rss.anonymous_bytes, "after the last call")


def _times(m: Measurement) -> Iterator[_Figure]:
    for call in calls.side_by_side([m]):
        run, indent = call.runs[0], "  " if call.name else ""
        assert run
        if call.name:
            yield printable(call.name), "", ""
            yield _size("  scratch", run.scratch_bytes)
            if run.state_bytes:
                yield _size("  state", run.state_bytes)
        if interval := run.latency_seconds:
            yield _time(indent + call.label, interval, len(run.samples))
    if m.load_seconds:
        yield _time("load time", m.load_seconds, len(m.samples))


def _time(label: str, interval: Interval, count: int) -> _Figure:
    return label, format_seconds(interval.median), _range(interval, count)


def _range(interval: Interval, count: int) -> str:
    if count == 1:
        return "one process, so no interval"
    low, high = format_seconds(interval.low), format_seconds(interval.high)
    return f"{low} to {high} ({interval.confidence:.0%}, {count} processes)"
