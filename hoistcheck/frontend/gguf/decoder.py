"""The one decoder that every architecture is. Each op is located by the tensor that it applies."""

import math
from dataclasses import dataclass

from hoistcheck.frontend.gguf.attention import Attention
from hoistcheck.frontend.gguf.rotary import Rotary
from hoistcheck.frontend.gguf.settings import EMBEDDING, OUTPUT, Layer, Settings
from hoistcheck.frontend.gguf.weights import Weights
from hoistcheck.lowering import indexing, maths, moves, products, reductions
from hoistcheck.lowering.program import current
from hoistcheck.lowering.scalars import Scalar
from hoistcheck.lowering.structured import elementwise, view
from hoistcheck.lowering.tensors import Tensor


@dataclass(frozen=True)
class Decoder:
    """One call. An activation is [1, tokens, channels]."""

    settings: Settings
    weights: Weights
    attention: Attention

    def run(self, tokens: Tensor, caches: list[Tensor]) -> list[Tensor]:
        """Returns the last token's logits, and each layer's keys and values in turn."""
        settings, updated = self.settings, []
        x = self._embedded(tokens)
        for number, layer in enumerate(settings.layers):
            name, cache = f"blk.{number}", caches[2 * number : 2 * number + 2]
            mixed, *cache = self._attended(x, name, layer, cache)
            updated += cache
            if number == len(settings.layers) - 1:
                # The other tokens are in the cache, and nothing more is wanted of them.
                x, mixed = (moves.part(each, 1, tokens.shape[1] - 1, 1) for each in (x, mixed))
            mixed = self._projected(mixed, f"{name}.attn_output")
            x = self._added(x, mixed, f"{name}.post_attention_norm")
            x = self._added(x, self._fed_forward(x, name), f"{name}.post_ffw_norm")
        logits = self._projected(self._normalized(x, "output_norm"), "output")
        if cap := settings.logit_cap:
            logits = elementwise(lambda each: maths.tanh(each / cap) * cap, logits)
        return [logits, *updated]

    def _embedded(self, tokens: Tensor) -> Tensor:
        """A tied embedding is written as the output layer reads it, so that it gets one layout."""
        _enter("token_embd")
        if OUTPUT in self.weights:
            x = self.weights.rows(EMBEDDING, tokens)
        else:
            x = indexing.gather(self.weights.values(EMBEDDING), tokens, 0, wraps=False)
        if self.settings.architecture.scales_embedding:
            return elementwise(lambda each: each * math.sqrt(self.settings.width), x)
        return x

    def _attended(self, x: Tensor, name: str, layer: Layer, cache: list[Tensor]) -> list[Tensor]:
        x = self._normalized(x, f"{name}.attn_norm")
        parts = ["qkv"] if f"{name}.attn_qkv.weight" in self.weights else ["q", "k", "v"]
        projections = [self._projected(x, f"{name}.attn_{part}") for part in parts]
        if self.settings.architecture.normalizes_heads:
            queries, keys, values = self.attention.separate(projections)
            queries = self._normalized_heads(queries, f"{name}.attn_q_norm")
            projections = [queries, self._normalized_heads(keys, f"{name}.attn_k_norm"), values]
        angles = current().once(layer.rotary, lambda: self._angles(layer.rotary))
        _enter(f"{name}.attention")
        return self.attention.attend(projections, cache, angles, layer.window)

    def _angles(self, rotary: Rotary) -> tuple[Tensor, Tensor]:
        _enter("rotary")
        divisors = self.weights.numbers(rotary.divisors) if rotary.divisors else 1
        return rotary.angles(divisors, self.attention.start, self.attention.length)

    def _fed_forward(self, x: Tensor, name: str) -> Tensor:
        architecture = self.settings.architecture
        x = self._normalized(x, f"{name}.ffn_norm")
        if architecture.fuses_gate:
            both = self._projected(x, f"{name}.ffn_up")
            gate, up = moves.split(both, -1, [self.settings.hidden_width] * 2)
        else:
            gate, up = (self._projected(x, f"{name}.ffn_{part}") for part in ("gate", "up"))
        hidden = elementwise(lambda a, b: architecture.activation(a) * b, gate, up)
        return self._projected(hidden, f"{name}.ffn_down")

    def _added(self, x: Tensor, change: Tensor, norm: str) -> Tensor:
        if self.settings.architecture.normalizes_results:
            change = self._normalized(change, norm)
        return elementwise(Scalar.__add__, x, change)

    def _projected(self, x: Tensor, name: str) -> Tensor:
        """Only the output layer can lack a weight, and it then shares the embedding."""
        _enter(name)
        weight, bias = f"{name}.weight", f"{name}.bias"
        matrix = self.weights.values(weight if weight in self.weights else EMBEDDING)
        y = products.matmul(x, matrix, right_transposed=True)
        if bias in self.weights:
            return elementwise(Scalar.__add__, y, self.weights.values(bias))
        return y

    def _normalized(self, x: Tensor, name: str) -> Tensor:
        _enter(name)
        unit, _, _ = reductions.standardized(x, [x.rank - 1], self.settings.epsilon, centred=False)
        return elementwise(Scalar.__mul__, unit, self.weights.values(f"{name}.weight"))

    def _normalized_heads(self, x: Tensor, name: str) -> Tensor:
        size = self.settings.head_size
        heads = view(x, (*x.shape[:-1], x.shape[-1] // size, size))
        return view(self._normalized(heads, name), x.shape)


def _enter(name: str) -> None:
    program = current()
    program.layer, program.subject = name, f"layer {name!r}"
