"""What a front end knows of a model's ports, and a compiled module would otherwise lose.

It travels as JSON in one reflection attribute of the entry function, which IREE keeps in the .vmfb.
"""

import json
from dataclasses import asdict, dataclass

from hoistcheck.support.files import check_version

ATTRIBUTE = "hoistcheck.interface"
"""The key in the function's `iree.reflection` dictionary."""
VERSION = 1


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


@dataclass(frozen=True)
class Interface:
    """A function's ports, in its own order."""

    inputs: tuple[PortInfo, ...]
    outputs: tuple[PortInfo, ...]
    max_context: int | None = None
    """The fixed length of a key/value cache that is updated in place."""

    def to_text(self) -> str:
        """Returns the attribute's value."""
        document = asdict(
            self, dict_factory=lambda items: {k: v for k, v in items if v is not None}
        )
        return json.dumps({"version": VERSION} | document, separators=(",", ":"))


def read_interface(text: str, label: str) -> Interface | None:
    """Returns what `to_text` wrote, or None for any other text. `label` is the module's name."""
    from pydantic import TypeAdapter

    try:
        document = dict(json.loads(text))
        check_version(label, document.get("version"), VERSION)
        return TypeAdapter(Interface).validate_python(document)
    except (ValueError, TypeError, RecursionError):
        return None
