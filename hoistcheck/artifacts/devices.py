"""The devices that a module asks for when it is loaded.

For each one, the module holds a message for when it is not found, which spells out its targets.
"""

import re
from dataclasses import dataclass

_MESSAGE = re.compile(r"HAL device `[^`]*` not found or unavailable: ([ -~]*)")
_TARGET = re.compile(r'#hal\.device\.target<"([^"]+)"(?:, \{[^}]*?\bordinal = (\d{1,3})\b)?')


@dataclass(frozen=True)
class DeviceChoice:
    """A kind of device, such as `local` or `cuda`, and which of several of that kind."""

    kind: str
    ordinal: int = 0


Need = tuple[DeviceChoice, ...]
"""The choices for one device. Any of them will do."""


def read_needs(bytecode: str) -> tuple[Need, ...]:
    """Returns what each of a module's devices may be."""
    needs = (
        tuple(DeviceChoice(kind, int(ordinal or 0)) for kind, ordinal in _TARGET.findall(targets))
        for targets in _MESSAGE.findall(bytecode)
    )
    return tuple(dict.fromkeys(filter(None, needs)))
