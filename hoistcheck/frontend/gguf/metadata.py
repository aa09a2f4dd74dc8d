"""An architecture's keys in a file's metadata. One that nothing reads may change the arithmetic."""

import math
from collections.abc import Collection, Mapping

from hoistcheck.support.text import printable

_LARGEST = 2**31 - 1
_LONGEST_SHOWN = 60

_NEUTRAL = {
    "attention.causal": True,
    "attention.clamp_kqv": 0,
    "attention.max_alibi_bias": 0,
    "attn_logit_softcapping": 0,
    "expert_count": 0,
    "expert_used_count": 0,
    "final_logit_softcapping": 0,
    "pooling_type": 0,
    "rope.scaling.yarn_attn_factor": 1,
    "rope.scaling.yarn_beta_fast": 32,
    "rope.scaling.yarn_beta_slow": 1,
}
"""The value at which each of these changes nothing."""
_IDLE = (
    *("attention.layer_norm_epsilon", "attention.sliding_window_pattern", "rope.freq_base_swa"),
    *("rope.scaling.finetuned", "rope.scaling.original_context_length", "rope.scale_linear"),
    *("mm.", "vision.", "vocab_size"),
)
"""The starts of keys that do nothing where they are not read."""
_TRANSFORMS = ("adapter.", "prism.")
"""Other namespaces only describe a model, but these say that its weights mean something else."""


class Metadata:
    """Reads keys by their names after the architecture's.

    A wrong or missing value adds to `faults` and gives a stand-in, so that all are named at once.
    """

    def __init__(self, values: Mapping[str, object], architecture: str) -> None:
        self._prefix = f"{architecture}."
        self._values, self._read = values, set[str]()
        self.faults: list[str] = []

    def get(self, name: str) -> object:
        self._read.add(name)
        return self._values.get(self._prefix + name)

    def count(self, name: str, default: int | None = None, *, least: int = 1) -> int:
        """A list with the same number for each layer counts as that number."""
        value = self._given(name, default)
        if isinstance(value, tuple) and len(set(value)) == 1:
            value = value[0]
        if isinstance(value, int) and least <= value <= _LARGEST:
            return value
        self.refuse(name, f"it must be one whole number from {least} to {_LARGEST:,}")
        return 1

    def real(self, name: str, default: float | None = None) -> float:
        value = self._given(name, default)
        if isinstance(value, int | float) and 0 <= value < math.inf:
            return float(value)
        self.refuse(name, "it must be a finite number that is not negative")
        return 1.0

    def choice(self, name: str, choices: Collection[str], default: str) -> str:
        value = self._given(name, default)
        if isinstance(value, str) and value in choices:
            return value
        self.refuse(name, f"it must be one of {', '.join(choices)}")
        return default

    def refuse(self, name: str, cause: str) -> None:
        key = self._prefix + name
        given = key in self._values
        self.faults.append(f"{self._shown(key)}: {cause}" if given else f"{key} is missing")

    def unread(self) -> list[str]:
        """Returns each key that may change the arithmetic and was not asked for, with its value."""
        return [self._shown(key) for key in self._values if self._matters(key)]

    def _matters(self, key: str) -> bool:
        name = key.removeprefix(self._prefix)
        if name == key:
            return key.startswith(_TRANSFORMS)
        is_neutral = name in _NEUTRAL and self._values[key] == _NEUTRAL[name]
        return not (name in self._read or name.startswith(_IDLE) or is_neutral)

    def _given(self, name: str, default: object) -> object:
        value = self.get(name)
        return value if self._prefix + name in self._values else default

    def _shown(self, key: str) -> str:
        value = self._values[key]
        text = f"{value:g}" if isinstance(value, float) else "…" if value is None else repr(value)
        text = text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}…"
        return f"{printable(key[:_LONGEST_SHOWN])} = {text}"
