"""What a front end knows of a model's ports, and a compiled module would otherwise lose.

It travels as JSON in one reflection attribute of the entry function, which IREE keeps in the .vmfb.
Within a version, keys are only added.
"""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from hoistcheck.support.files import check_version

ATTRIBUTE = "hoistcheck.interface"
"""The key in the function's `iree.reflection` dictionary."""
VERSION = 1

_CACHE_WORD = re.compile(r"(?:past|present)(?:_key_values?(?![a-z]))?", re.IGNORECASE)


@dataclass(frozen=True)
class PortInfo:
    """One input or output, as the source model describes it."""

    name: str
    dims: tuple[str | None, ...] = ()
    """For each axis, the name of its dimension if it has one, whether or not it was fixed."""
    updates: str | None = None
    """For an output, the input whose place it takes in the next call."""
    limit: int | None = None
    """For an integer input, the bound that its values stay below, such as the vocabulary's size."""
    dtype: str | None = None
    """NumPy's name for the source's element type, such as `uint8`. IREE's integers have no sign."""
    shape: tuple[int | None, ...] | None = None
    """The sizes as they were compiled, with None for each that is dynamic."""
    window: int | None = None
    """For a cache that keeps only the latest positions, the least length that it may be given."""


@dataclass(frozen=True)
class Interface:
    """A function's ports, in its own order."""

    inputs: tuple[PortInfo, ...]
    outputs: tuple[PortInfo, ...]
    max_context: int | None = None
    """The fixed length of a key/value cache that is updated in place."""
    last_token: bool = False
    """Whether the logits are those of the last token only, where the source gives all."""

    def to_text(self) -> str:
        """Returns the attribute's value."""
        document = asdict(self, dict_factory=_without_defaults)
        return json.dumps({"version": VERSION} | document, separators=(",", ":"))


def build_interface(
    inputs: Iterable[PortInfo],
    outputs: Iterable[PortInfo],
    max_context: int | None = None,
    *,
    last_token: bool = False,
) -> Interface:
    """Returns a function's interface, in which each `present` output updates its `past` input.

    An output that already says what it `updates` keeps that.
    """
    inputs, outputs = tuple(inputs), tuple(outputs)
    pairs = cache_pairs([port.name for port in inputs], [port.name for port in outputs])
    pasts = {present: past for past, present in pairs}
    paired = (replace(port, updates=port.updates or pasts.get(port.name)) for port in outputs)
    return Interface(inputs, tuple(paired), max_context, last_token)


def cache_pairs(inputs: Sequence[str], outputs: Sequence[str]) -> list[tuple[str, str]]:
    """Returns each input with `past` in its name, and the output with `present` there instead."""
    presents = {_CACHE_WORD.sub("", name): name for name in outputs if "present" in name.lower()}
    return [
        (name, presents[stem])
        for name in inputs
        if "past" in name.lower() and (stem := _CACHE_WORD.sub("", name)) in presents
    ]


def read_interface(text: str, label: str) -> Interface | None:
    """Returns what `to_text` wrote, or None for any other text. `label` is the module's name."""
    try:
        document = dict(json.loads(text))
        check_version(label, document.get("version"), VERSION)
        return Interface(
            tuple(map(_port, document["inputs"])),
            tuple(map(_port, document["outputs"])),
            _optional(document.get("max_context"), int),
            bool(document.get("last_token")),
        )
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return None


def _port(table: dict[str, Any]) -> PortInfo:
    shape = table.get("shape")
    return PortInfo(
        name=str(table["name"]),
        dims=tuple(_optional(name, str) for name in table.get("dims", ())),
        updates=_optional(table.get("updates"), str),
        limit=_optional(table.get("limit"), int),
        dtype=_optional(table.get("dtype"), str),
        shape=None if shape is None else tuple(_optional(size, int) for size in shape),
        window=_optional(table.get("window"), int),
    )


def _optional(value: Any, kind: type) -> Any:
    if value is not None and not isinstance(value, kind):
        raise TypeError(value)
    return value


def _without_defaults(items: list[tuple[str, Any]]) -> dict[str, Any]:
    return {key: value for key, value in items if value is not None and value is not False}
