"""One layer's causal attention over its cache: by the CPU's kernel, or else spelled out."""

import math
from dataclasses import dataclass

from hoistcheck.frontend.gguf.settings import Settings
from hoistcheck.lowering import group_query, moves, products, reductions, tensors
from hoistcheck.lowering.casts import cast
from hoistcheck.lowering.elements import I8, I32
from hoistcheck.lowering.products import Factor
from hoistcheck.lowering.program import current
from hoistcheck.lowering.reductions import converted
from hoistcheck.lowering.scalars import Scalar, element_at, where
from hoistcheck.lowering.sizes import Size
from hoistcheck.lowering.structured import generate, generic, position, view
from hoistcheck.lowering.tensors import Tensor
from hoistcheck.toolchain.targets import Target


@dataclass(frozen=True)
class Attention:
    """What all layers of a call share. Its new tokens follow `start` earlier ones."""

    settings: Settings
    target: Target
    start: Size
    length: Size
    in_place: bool
    """Whether a cache has a fixed length, and is written where it lies."""

    def attend(
        self,
        projections: list[Tensor],
        cache: list[Tensor],
        angles: tuple[Tensor, Tensor],
        window: int,
    ) -> list[Tensor]:
        """Returns the result, and the cache's keys and values with the new tokens' own.

        `projections` are the queries, keys and values, or all three in one tensor.
        """
        if self.target.is_cpu and group_query.takes_heads_of(self.settings.head_size):
            return self._by_kernel(projections, cache, angles, window)
        return self._spelled_out(self.separate(projections), cache, angles, window)

    def separate(self, projections: list[Tensor]) -> list[Tensor]:
        """Returns the queries, the keys and the values, each by itself."""
        if len(projections) > 1:
            return projections
        settings = self.settings
        counts = settings.heads, settings.key_heads, settings.key_heads
        return moves.split(projections[0], -1, [count * settings.head_size for count in counts])

    def _by_kernel(
        self,
        projections: list[Tensor],
        cache: list[Tensor],
        angles: tuple[Tensor, Tensor],
        window: int,
    ) -> list[Tensor]:
        settings, total = self.settings, self.start + self.length
        inputs = dict(zip(("query", "key", "value"), projections, strict=False))
        inputs |= dict(
            zip(("past_keys", "past_values", "cos", "sin"), (*cache, *angles), strict=True)
        )
        inputs |= current().once("places", self._places)
        return group_query.attend(
            inputs,
            cache[0].shape[2] if self.in_place else total,
            self.target,
            query_heads=settings.heads,
            key_heads=settings.key_heads,
            head_size=settings.head_size,
            scale=settings.score_scale,
            window=window,
            interleaved=settings.architecture.interleaved,
            in_place=self.in_place,
        )

    def _places(self) -> dict[str, Tensor]:
        """The angles are those of the new tokens alone, so their rows count from 0."""
        total = self.start + self.length
        return {
            "lasts": tensors.from_sizes([total - 1], I32),
            "positions": generate((1, self.length), lambda _, token: cast(token, I32)),
            "context": tensors.empty([total], I8),
        }

    def _spelled_out(
        self,
        projections: list[Tensor],
        cache: list[Tensor],
        angles: tuple[Tensor, Tensor],
        window: int,
    ) -> list[Tensor]:
        settings, length, size = self.settings, self.length, self.settings.head_size
        queries, keys, values = (view(x, (length, x.shape[-1] // size, size)) for x in projections)
        cache = [*map(self._appended, cache, (self._rotated(keys, *angles), values))]
        keys, values = (
            moves.squeeze(moves.part(each, 2, 0, self.start + length), 0) for each in cache
        )
        grouped = length, settings.key_heads, settings.heads // settings.key_heads, size
        queries = view(self._rotated(queries, *angles), grouped)
        # A token, a head of keys, a member of its group, a channel, and a key.
        scores = products.contract(Factor(queries), "thmc", Factor(keys), "hkc", "thmk")

        def masked(score: Scalar) -> Scalar:
            distance = position(0) + self.start - position(3)
            is_seen = (distance >= 0) & (distance < window) if window else distance >= 0
            return where(is_seen, score * settings.score_scale, -math.inf)

        shares = reductions.softmax(generic(scores.shape, [(scores, range(4))], masked), -1)
        mixed = products.contract(Factor(shares), "thmk", Factor(values), "hkc", "thmc")
        return [view(mixed, (1, length, settings.heads * size)), *cache]

    def _appended(self, past: Tensor, new: Tensor) -> Tensor:
        rows = moves.unsqueeze(converted(moves.transpose(new, [1, 0, 2]), past.element), 0)
        if self.in_place:
            return moves.put(past, rows, (0, 0, self.start, 0))
        return moves.concatenate([past, rows], 2)

    def _rotated(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        pairs, interleaved = cos.shape[1], self.settings.architecture.interleaved

        def element(token: Scalar, head: Scalar, channel: Scalar) -> Scalar:
            inside = channel.min(2 * pairs - 1)
            pair, second = (
                (inside / 2, inside % 2) if interleaved else (inside % pairs, inside / pairs)
            )
            partner = inside + (1 - second * 2) * (1 if interleaved else pairs)
            own, other = (element_at(x, [token, head, at]) for at in (channel, partner))
            along, across = (
                own * element_at(cos, [token, pair]),
                other * element_at(sin, [token, pair]),
            )
            turned = where(second.equals(0), along - across, along + across)
            return where(channel < 2 * pairs, turned, own)

        return generate(x.shape, element)
