"""What tells the architectures apart. Each is the one decoder, as llama.cpp runs it."""

from collections.abc import Callable
from dataclasses import dataclass

from hoistcheck.lowering import maths
from hoistcheck.lowering.scalars import Scalar


def _silu(x: Scalar) -> Scalar:
    return x * maths.sigmoid(x)


@dataclass(frozen=True)
class Architecture:
    """What a file's metadata and tensors do not say."""

    activation: Callable[[Scalar], Scalar] = _silu
    interleaved: bool = False
    """Whether a rotated pair is two neighbours, rather than one of each half of a head."""
    normalizes_heads: bool = False
    """Whether each head's query and key are normalized before they are rotated."""
    normalizes_results: bool = False
    """Whether attention's and the feed-forward's results are normalized before they are added."""
    scales_embedding: bool = False
    """Whether a token's embedding is multiplied by the root of its length."""
    caps_logits: bool = False
    """Whether the file may give a soft cap for the logits."""
    fuses_gate: bool = False
    """Whether `ffn_up` holds the gate's rows, and then its own."""
    window_period: int = 0
    """If layers have a sliding window, the last of every so many has none."""
    ignores_window: bool = False
    """Whether its files name a sliding window that llama.cpp does not apply."""
    scales_by_width_at: int = 0
    """With this many layers, scores are scaled by the width per head and not by a head's size."""


ARCHITECTURES = {
    "gemma3": Architecture(
        maths.gelu_tanh,
        normalizes_heads=True,
        normalizes_results=True,
        scales_embedding=True,
        caps_logits=True,
        window_period=6,
        # No key says so. llama.cpp too knows the 27B model by its depth.
        scales_by_width_at=62,
    ),
    "llama": Architecture(interleaved=True),
    "phi3": Architecture(fuses_gate=True, ignores_window=True),
    "qwen2": Architecture(),
    "qwen3": Architecture(normalizes_heads=True),
}
