"""The external parameters that a module asks for, read from its calls to `io_parameters`."""

import struct
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from hoistcheck.artifacts.bytecode import Call, Data, Null, Value
from hoistcheck.artifacts.records import ParameterRead

# Where each call takes its scope. Its last three arguments are the key table, keys and spans.
_SCOPE_ARGUMENT = {"io_parameters.load": 4, "io_parameters.gather": 4}


@dataclass(frozen=True)
class ParameterUse:
    """A range of one parameter that the module reads."""

    scope: str
    key: str
    offset: int
    length: int
    copied: bool
    """Whether the module reads it into a buffer of its own, rather than mapping it if it can."""


def read_uses(
    calls: Iterable[Call], segment: Callable[[int], bytes]
) -> tuple[ParameterUse, ...] | None:
    """Returns the parameters that `calls` read, or None if a key is made at run time."""

    def contents(value: Value) -> bytes:
        if not isinstance(value, Data | Null):
            raise ValueError("not a constant")
        return segment(value.index) if isinstance(value, Data) else b""

    try:
        return tuple(
            use for call in calls if call.callee in _SCOPE_ARGUMENT for use in _uses(call, contents)
        )
    except (ValueError, IndexError, struct.error):
        return None


def used_bytes(uses: Iterable[ParameterUse]) -> int:
    """Returns the bytes that `uses` cover, counting each once."""
    total = 0
    reached: dict[tuple[str, str], int] = {}
    for use in sorted(uses, key=lambda use: use.offset):
        start = max(use.offset, reached.get((use.scope, use.key), 0))
        end = max(use.offset + use.length, start)
        reached[use.scope, use.key] = end
        total += end - start
    return total


def by_parameter(uses: Iterable[ParameterUse]) -> tuple[ParameterRead, ...]:
    """Returns the bytes that `uses` cover of each parameter, largest first."""
    ranges: dict[tuple[str, str], list[ParameterUse]] = {}
    for use in uses:
        ranges.setdefault((use.scope, use.key), []).append(use)
    found = (ParameterRead(*name, used_bytes(each)) for name, each in ranges.items())
    return tuple(sorted(found, key=lambda each: -each.bytes))


def _uses(call: Call, contents: Callable[[Value], bytes]) -> Iterator[ParameterUse]:
    scope = contents(call.argument(_SCOPE_ARGUMENT[call.callee])).decode(errors="replace")
    table, keys, spans = map(contents, call.arguments[-3:])
    rows = zip(struct.iter_unpack("<II", table), struct.iter_unpack("<QQQ", spans), strict=True)
    for (start, size), (offset, _, length) in rows:
        key = keys[start : start + size].decode(errors="replace")
        yield ParameterUse(scope, key, offset, length, copied=call.callee.endswith("gather"))
