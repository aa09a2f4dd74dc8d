"""One measurement, as text for a terminal of 80 columns."""

import textwrap
from collections.abc import Iterator

from rich.cells import chop_cells

from hoistcheck.runtime.records import Interval, Measurement
from hoistcheck.support.text import printable
from hoistcheck.support.units import format_size

_WIDTH = 80
_MOST_PARAMETERS = 10


def format_seconds(seconds: float) -> str:
    """Returns `4.20 us`, `12.3 ms` or `1.50 s`."""
    for unit, scale in (("us", 1e6), ("ms", 1e3), ("s", 1)):
        value = seconds * scale
        if value < 999.5 or unit == "s":
            break
    return f"{value:.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f} {unit}"


def render_measurement(measurement: Measurement) -> str:
    """Returns the figures that a measurement has, and its notes."""
    sections = (_heading, _file, _memory, _parameters, _resident, _times, _notes)
    return "\n\n".join(filter(None, ("\n".join(section(measurement)) for section in sections)))


def _wrapped(text: str, indent: str = "") -> Iterator[str]:
    lines = textwrap.wrap(printable(text), _WIDTH, subsequent_indent=indent, break_on_hyphens=False)
    for line in lines:
        yield from chop_cells(line, _WIDTH)  # Some characters take two columns.


def _line(label: str, value: str, remark: str = "") -> str:
    return f"{label:<18}{value:>10}  {remark}".rstrip()


def _size(label: str, size: int | None, remark: str = "") -> str:
    return _line(label, "unknown" if size is None else format_size(size), remark)


def _heading(m: Measurement) -> Iterator[str]:
    yield from _wrapped(f"{m.module} ({', '.join(m.formats) or 'no executables'})")
    if m.function:
        inputs = ", ".join(m.inputs[:6]) + (", ..." if len(m.inputs) > 6 else "")
        yield from _wrapped(f"{m.function}({inputs}) on {m.driver}, {m.machine.cpu}")


def _file(m: Measurement) -> Iterator[str]:
    yield _size("file", m.file_bytes)
    for row in m.rows:
        count = len(m.segments)
        data = f"constant data, in {count} segment{'s' * (count != 1)}"
        remark = data if row.name == "[unattributed]" else ""
        yield _size(f"  {row.name}", row.file_bytes, remark)
    for archive in m.archives:
        used, overhead = format_size(archive.used_bytes), format_size(archive.overhead_bytes)
        yield _size("archive", archive.file_bytes, f"{used} used, {overhead} of index and padding")
        yield from _wrapped(f"  {archive.path}", "  ")


def _memory(m: Measurement) -> Iterator[str]:
    yield _size("footprint", m.footprint_bytes)
    yield _size("  constants", m.constants_bytes)
    yield _size("    embedded", m.embedded_bytes)
    yield _size("    parameters", m.parameter_bytes)
    yield _size("    made at load", m.load_bytes)
    yield _size("  scratch", m.scratch_bytes, "the peak of one call, with its results")


def _parameters(m: Measurement) -> Iterator[str]:
    for each in m.parameters[:_MOST_PARAMETERS]:
        name = f"{each.scope}::{each.key}" if each.scope else each.key
        yield from _wrapped(_size("parameter", each.bytes, name), " " * 30)
    if rest := m.parameters[_MOST_PARAMETERS:]:
        yield _size("parameters", sum(each.bytes for each in rest), f"[{len(rest):,} others]")


def _resident(m: Measurement) -> Iterator[str]:
    if m.rss:
        whole = format_size(m.rss.process_peak_bytes)
        yield _size("peak RSS growth", m.rss.peak_bytes, f"the whole process peaks at {whole}")
        yield _size("  during load", m.rss.load_peak_bytes)
        yield _size("  mapped", m.rss.mapped_bytes, "after the last call")
        yield _size("  anonymous", m.rss.anonymous_bytes, "after the last call")


def _times(m: Measurement) -> Iterator[str]:
    for label, interval in (("latency", m.latency_seconds), ("load time", m.load_seconds)):
        if interval:
            yield _line(label, format_seconds(interval.median), _range(interval, len(m.samples)))


def _range(interval: Interval, count: int) -> str:
    if count == 1:
        return "one process, so no interval"
    low, high = format_seconds(interval.low), format_seconds(interval.high)
    return f"{low} to {high} ({interval.confidence:.0%}, {count} processes)"


def _notes(m: Measurement) -> Iterator[str]:
    for note in m.notes:
        yield from _wrapped(f"note: {note}", "      ")
