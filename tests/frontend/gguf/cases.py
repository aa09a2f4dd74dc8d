"""Small models of each architecture, and the calls on which they are held to llama.cpp.

`python -m bench.gguf record` writes llama.cpp's logits for them, from their values in f32.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tests.frontend.gguf import files
from tests.frontend.gguf.files import Tiny

RECORDED = Path(__file__).with_name("llama_cpp_logits.npz")
CONTEXT = 256
"""The least that llama.cpp allots."""

_TOKENS = files.generator("tokens").randint(0, Tiny.vocabulary, 82).tolist()
CALLS = [_TOKENS[:9], _TOKENS[9:10], _TOKENS[10:80], _TOKENS[80:81], _TOKENS[81:]]


@dataclass(frozen=True)
class Case:
    make: Callable[[], Tiny]
    cache_length: int | None = CONTEXT


def logits(feed):
    return np.stack([feed(tokens) for tokens in CALLS])


def llama3(**settings):
    keys = {"rope.freq_base": 500000.0}
    model = Tiny("llama", ("Q8_0",), layers=2, tied=True, keys=keys, **settings)
    model.add_vector("rope_freqs.weight", model.head_size // 2, 1, 8)
    model.add_vector("blk.0.attn_output.bias", model.width, -0.5, 0.5)
    return model


def qwen2():
    keys = {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 4.0,
        "rope.scaling.original_context_length": 1024,
    }
    return Tiny("qwen2", keys=keys)


def gemma3(layers=2, pattern=2, **settings):
    keys = {
        "attention.sliding_window": 7,
        "final_logit_softcapping": 3.0,
        "rope.freq_base": 1e6,
        "rope.scaling.type": "linear",
        "rope.scaling.factor": 8.0,
    } | ({"attention.sliding_window_pattern": pattern} if pattern else {})
    return Tiny("gemma3", layers=layers, tied=True, keys=keys, **{"head_size": 32} | settings)


def phi3(original=128, **settings):
    keys = {
        "attention.sliding_window": 7,
        "rope.dimension_count": 8,
        "rope.scaling.attn_factor": 1.2,
        "rope.scaling.original_context_length": original,
    }
    model = Tiny("phi3", keys=keys, **settings)
    for name in ("rope_factors_long.weight", "rope_factors_short.weight"):
        model.add_vector(name, 4, 1, 8)
    return model


CASES = {
    "llama": Case(llama3, cache_length=None),
    "qwen2": Case(qwen2),
    "qwen3": Case(lambda: Tiny("qwen3", head_size=32, keys={"rope.freq_base": 1e6})),
    "gemma3": Case(gemma3),
    "phi3": Case(phi3),
    # The attention kernel takes heads in steps of 8.
    "gemma3, spelled out": Case(lambda: gemma3(layers=1, head_size=12)),
    "phi3, spelled out": Case(lambda: phi3(512, width=48, head_size=12), cache_length=None),
}
"""The tests run these."""

FURTHER_CASES = {
    "llama, in place": Case(llama3),
    "llama, spelled out": Case(lambda: llama3(heads=8, head_size=12)),
    "llama, one head of keys": Case(lambda: Tiny(key_heads=1, head_size=128)),
    "llama, every format": Case(lambda: files.of_blocks(*files.FORMATS, layers=2)),
    "gemma3, usual pattern": Case(lambda: gemma3(7, None, head_size=256), cache_length=None),
    "gemma3, listed pattern": Case(lambda: gemma3(3, [False, True, True])),
    "gemma3, 62 layers": Case(lambda: gemma3(62, None)),
    "phi3, short factors": Case(lambda: phi3(512, key_heads=4)),
    **{
        f"llama, tied {kind}": Case(lambda kind=kind: files.of_blocks(kind, tied=True))
        for kind in files.FORMATS
    },
}
"""The benchmark runs these too."""
