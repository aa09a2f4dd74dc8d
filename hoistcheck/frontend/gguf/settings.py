"""A decoder's sizes and numbers, from a file's metadata, and the tensors that it must have."""

from dataclasses import dataclass

from hoistcheck.frontend.gguf import rotary
from hoistcheck.frontend.gguf.architectures import Architecture
from hoistcheck.frontend.gguf.metadata import Metadata
from hoistcheck.frontend.gguf.reading import Model
from hoistcheck.frontend.gguf.rotary import Rotary

EMBEDDING, OUTPUT = "token_embd.weight", "output.weight"

_WINDOW = "attention.sliding_window"

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Layer:
    """What differs from layer to layer."""

    rotary: Rotary
    window: int = 0
    """How many keys a query sees, if not all the earlier ones."""


@dataclass(frozen=True)
class Settings:
    """One model of an architecture."""

    architecture: Architecture
    vocabulary: int
    width: int
    hidden_width: int
    heads: int
    key_heads: int
    head_size: int
    score_scale: float
    epsilon: float
    logit_cap: float
    layers: tuple[Layer, ...]
    warnings: tuple[str, ...]


def read_settings(
    model: Model, architecture: Architecture, keys: Metadata, cache_length: int | None
) -> Settings:
    """The result means nothing if `keys` then has faults."""
    width, heads = keys.count("embedding_length"), keys.count("attention.head_count")
    key_heads = keys.count("attention.head_count_kv", heads)
    head_size = keys.count("attention.key_length", width // heads or 1)
    value_size = keys.count("attention.value_length", width // heads or 1)
    if not keys.faults and heads % key_heads:
        keys.refuse("attention.head_count_kv", f"it must divide the {heads} heads")
    if not keys.faults and value_size != head_size:
        keys.refuse("attention.value_length", f"it must be a key's length, {head_size}")
    plain = Layer(rotary.read_rotary(model, keys, head_size, cache_length))
    depth = keys.count("block_count")
    if depth > max(len(model.tensors), 1):
        keys.refuse("block_count", f"the file has only {len(model.tensors)} tensors")
        depth = 1
    layers, warnings = _read_layers(keys, architecture, plain, depth, cache_length)
    scaled_size = width // heads if depth == architecture.scales_by_width_at else head_size
    embedding = model.tensors.get(EMBEDDING)
    return Settings(
        architecture,
        vocabulary=max(embedding.shape[:-1] if embedding else (), default=0) or 1,
        width=width,
        hidden_width=keys.count("feed_forward_length"),
        heads=heads,
        key_heads=key_heads,
        head_size=head_size,
        score_scale=max(scaled_size, 1) ** -0.5,
        epsilon=keys.real("attention.layer_norm_rms_epsilon"),
        logit_cap=keys.real("final_logit_softcapping", 0) if architecture.caps_logits else 0,
        layers=layers,
        warnings=warnings,
    )


def _read_layers(
    keys: Metadata, architecture: Architecture, plain: Layer, depth: int, cache_length: int | None
) -> tuple[tuple[Layer, ...], tuple[str, ...]]:
    """Returns the layers, and what to warn of."""
    window, trained = keys.count(_WINDOW, 0, least=0), keys.count("context_length", 0, least=0)
    warnings = []
    if 0 < trained < (cache_length or 0):
        warnings.append(f"it was trained for {trained:,} positions, fewer than --cache-length.")
    if window and architecture.window_period:
        sliding = Layer(rotary.read_window_rotary(keys, plain.rotary), window)
        slides = _read_pattern(keys, architecture.window_period, depth)
        return tuple(sliding if each else plain for each in slides), tuple(warnings)
    if 0 < window < (cache_length or trained or window + 1):
        if architecture.ignores_window:
            warnings.append(f"as in llama.cpp, its sliding window of {window:,} is not applied.")
        else:
            keys.refuse(
                _WINDOW, f"this architecture has none. Give --cache-length {window} or less"
            )
    return (plain,) * depth, tuple(warnings)


def _read_pattern(keys: Metadata, period: int, depth: int) -> list[bool]:
    """Returns whether each layer has the window."""
    name = f"{_WINDOW}_pattern"
    if isinstance(pattern := keys.get(name), tuple):
        if len(pattern) != depth:
            keys.refuse(name, f"it must have a value for each of {depth} layers")
        return list(map(bool, pattern))
    period = keys.count(name, period, least=0)
    return [not period or (number + 1) % period != 0 for number in range(depth)]


def tensor_shapes(model: Model, settings: Settings) -> Shapes:
    """Returns the shape of each tensor that the decoder reads. The file decides optional ones."""
    architecture, width, hidden = settings.architecture, settings.width, settings.hidden_width
    queries, keys = (count * settings.head_size for count in (settings.heads, settings.key_heads))
    matrices: Shapes = {"output": (settings.vocabulary, width)}
    norms = {"output_norm": width}
    for layer in (f"blk.{number}" for number in range(len(settings.layers))):
        own: Shapes = {"attn_output": (width, queries), "ffn_down": (width, hidden)}
        if f"{layer}.attn_qkv.weight" in model.tensors:
            own["attn_qkv"] = (queries + 2 * keys, width)
        else:
            own |= {"attn_q": (queries, width), "attn_k": (keys, width), "attn_v": (keys, width)}
        if architecture.fuses_gate:
            own["ffn_up"] = (2 * hidden, width)
        else:
            own |= dict.fromkeys(("ffn_gate", "ffn_up"), (hidden, width))
        lengths = dict.fromkeys(("attn_norm", "ffn_norm"), width)
        if architecture.normalizes_heads:
            lengths |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), settings.head_size)
        if architecture.normalizes_results:
            lengths |= dict.fromkeys(("post_attention_norm", "post_ffw_norm"), width)
        matrices |= {f"{layer}.{name}": shape for name, shape in own.items()}
        norms |= {f"{layer}.{name}": length for name, length in lengths.items()}
    shapes: Shapes = {EMBEDDING: matrices["output"]}
    shapes |= {f"{name}.weight": shape for name, shape in matrices.items()}
    shapes |= {f"{name}.weight": (length,) for name, length in norms.items()}
    biases = {f"{name}.bias": shape[:1] for name, shape in matrices.items()}
    shapes |= {name: shape for name, shape in biases.items() if name in model.tensors}
    if OUTPUT not in model.tensors:
        del shapes[OUTPUT]
    for each in {layer.rotary for layer in settings.layers}:
        if each.divisors:
            both = rotary.SHORT_FACTORS, rotary.LONG_FACTORS
            shapes |= dict.fromkeys(
                both if each.divisors in both else [each.divisors], (each.pairs,)
            )
    return shapes
