"""Rotary positions. A call computes the angles of its own tokens, so no table is stored."""

import math
from dataclasses import dataclass, replace

import numpy as np

from hoistcheck.frontend.gguf.metadata import Metadata
from hoistcheck.frontend.gguf.reading import Model
from hoistcheck.lowering import maths, tensors
from hoistcheck.lowering.casts import cast
from hoistcheck.lowering.elements import F32, Array
from hoistcheck.lowering.sizes import Size
from hoistcheck.lowering.structured import elementwise, generic, position
from hoistcheck.lowering.tensors import Tensor

FACTORS = "rope_freqs.weight"
SHORT_FACTORS, LONG_FACTORS = "rope_factors_short.weight", "rope_factors_long.weight"

_BASE = 10000.0
_YARN_TURNS = 32, 1
"""YaRN leaves alone a pair that turns over 32 times in the original context, and slows in full one
that turns less than once."""


@dataclass(frozen=True)
class Rotary:
    """How fast each pair of a head turns from one position to the next."""

    pairs: int
    base: float
    stretch: float = 1
    """What positions are divided by."""
    magnitude: float = 1
    """What a rotated pair is multiplied by."""
    yarn_context: int = 0
    """With YaRN, the context that the model was first trained for."""
    divisors: str | None = None
    """The tensor that slows each pair by a factor of its own."""
    longest: int | None = None
    """The longest context that those factors serve, if the model has others for a longer one."""

    def frequencies(self, divisors: Array | float) -> Array:
        pair = np.arange(self.pairs)
        slowed = np.ones(self.pairs)
        if self.yarn_context:
            first, last = (
                self.pairs * math.log(self.yarn_context / (2 * math.pi * turns), self.base)
                for turns in _YARN_TURNS
            )
            first, last = max(math.floor(first), 0), min(math.ceil(last), 2 * self.pairs - 1)
            slowed = np.clip((pair - first) / max(last - first, 0.001), 0, 1)
        plain = self.base ** (-pair / self.pairs) / divisors
        return np.asarray(plain * (1 - slowed + slowed / self.stretch), np.float32)

    def angles(self, divisors: Array | float, start: Size, length: Size) -> tuple[Tensor, Tensor]:
        """Returns the cosines and the sines of some positions, each as [length, pairs]."""
        frequencies = tensors.constant(self.frequencies(divisors), F32, "rotary_frequencies")
        angles = generic(
            (length, self.pairs),
            [(frequencies, [1])],
            lambda frequency: cast(position(0) + start, F32) * frequency,
        )
        cos = elementwise(lambda angle: maths.cos(angle) * self.magnitude, angles)
        return cos, elementwise(lambda angle: maths.sin(angle) * self.magnitude, angles)


def read_rotary(model: Model, keys: Metadata, head_size: int, cache_length: int | None) -> Rotary:
    """As in llama.cpp, the length of the cache chooses between short and long factors."""
    rotated = keys.count("rope.dimension_count", head_size)
    if not keys.faults and (rotated % 2 or rotated > head_size):
        keys.refuse("rope.dimension_count", f"it must be even, and at most a head's {head_size}")
    kind = keys.choice("rope.scaling.type", ("none", "linear", "yarn", "longrope"), "linear")
    stretch = keys.real("rope.scaling.factor", keys.real("rope.scale_linear", 0)) or 1
    found = Rotary(
        pairs=rotated // 2,
        base=_read_base(keys, "rope.freq_base"),
        stretch=1 if kind == "none" else stretch,
        magnitude=keys.real("rope.scaling.attn_factor", 1),
    )
    if kind == "yarn":
        magnitude = found.magnitude * (1 + 0.1 * math.log(max(stretch, 1)))
        found = replace(found, magnitude=magnitude, yarn_context=_original_context(keys))
    if FACTORS in model.tensors:
        return replace(found, divisors=FACTORS)
    if SHORT_FACTORS in model.tensors or LONG_FACTORS in model.tensors:
        if (cache_length or 0) > (original := _original_context(keys)):
            return replace(found, divisors=LONG_FACTORS)
        return replace(found, divisors=SHORT_FACTORS, longest=original)
    return found


def read_window_rotary(keys: Metadata, whole: Rotary) -> Rotary:
    """A layer with a sliding window has a base of its own, and its positions are not stretched."""
    magnitude = keys.real("rope.scaling.attn_factor", 1)
    return Rotary(whole.pairs, _read_base(keys, "rope.freq_base_swa"), magnitude=magnitude)


def _read_base(keys: Metadata, name: str) -> float:
    faults, base = len(keys.faults), keys.real(name, _BASE)
    if base <= 1 and len(keys.faults) == faults:
        keys.refuse(name, "it must be over 1")
    return base


def _original_context(keys: Metadata) -> int:
    original = keys.count("rope.scaling.original_context_length", 0, least=0)
    return original or keys.count("context_length")
