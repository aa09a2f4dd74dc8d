"""Ops that spread each pixel over a window: transposed convolutions, and sums of patches."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import product

from hoistcheck.lowering import moves, products, scalars, sizes, tensors
from hoistcheck.lowering.elements import BOOL
from hoistcheck.lowering.errors import MisfitError
from hoistcheck.lowering.products import Factor
from hoistcheck.lowering.program import require_at_least, require_equal
from hoistcheck.lowering.scalars import Scalar, element_at, where
from hoistcheck.lowering.structured import (
    Reduction,
    generate,
    generic,
    position,
)
from hoistcheck.lowering.tensors import Shape, Tensor
from hoistcheck.lowering.windows import Image, Slide

_MOST_UNROLLED = 16


def overlap_add(patches: Tensor, slides: Sequence[Slide], shape: Shape, image: Image) -> Tensor:
    """Adds up patches that lie a stride apart, giving an image whose spatial sizes are `shape`.

    `patches` is [batch, *positions, *taps, channels]. A slide's `before` is how much of the first
    patch lies outside.
    """
    count = len(slides)
    places = patches.shape[1 : 1 + count]
    whole = image.ordered(patches.shape[0], [patches.shape[-1]], shape)
    for size, slide in zip(places, slides, strict=True):
        require_at_least(size * slide.taps, 1)
    if all(slide.taps == slide.stride == slide.reach for slide in slides):
        return _side_by_side(patches, slides, shape, image)
    # Without a dilation, only every stride-th tap can land on one output.
    tries = [s.taps if s.dilation > 1 else sizes.rounded_up(s.taps, s.stride) for s in slides]

    def term(at: Sequence[Scalar], attempts: Sequence[Scalar]) -> Scalar:
        taps, sources, lands = [], [], scalars.known(True, BOOL)
        for axis, slide, size, attempt in zip(image.space, slides, places, attempts, strict=True):
            shifted = at[axis] + slide.before
            if slide.dilation > 1:
                tap, behind = attempt, shifted - attempt * slide.dilation
                lands, source = (
                    lands & (behind >= 0) & (behind % slide.stride).equals(0),
                    behind / slide.stride,
                )
            else:
                tap, source = (
                    shifted % slide.stride + attempt * slide.stride,
                    shifted / slide.stride - attempt,
                )
                lands = lands & (shifted >= 0) & (source >= 0) & (tap < slide.taps)
            lands = lands & (source < size)
            taps.append(tap.clamp(0, slide.taps - 1))
            sources.append(source.clamp(0, size - 1))
        return where(lands, element_at(patches, [at[0], *sources, *taps, at[image.channels]]), 0)

    if not tensors.is_fixed(tries) or math.prod(tensors.fixed(tries)) > _MOST_UNROLLED:

        def each() -> Scalar:
            loops = [position(n) for n in range(image.rank + count)]
            return term(loops[: image.rank], loops[image.rank :])

        return generic(whole, [], each, Reduction(tries, Scalar.__add__, 0))

    def total(*at: Scalar) -> Scalar:
        attempts = product(*map(range, tensors.fixed(tries)))
        first, *others = (term(at, list(map(scalars.index, each))) for each in attempts)
        return sum(others, first)

    return generate(whole, total)


def _side_by_side(patches: Tensor, slides: Sequence[Slide], shape: Shape, image: Image) -> Tensor:
    """Patches that neither overlap nor leave gaps only have to be put in order."""
    count, (batch, *places, channels) = len(slides), patches.shape
    space = [axis for n in range(1, 1 + count) for axis in (n, n + count)]
    lengths = [size * slide.stride for size, slide in zip(places, slides, strict=False)]
    ordered = moves.transpose(patches, image.ordered(0, [patches.rank - 1], space))
    pads = [
        (-s.before, wanted - size + s.before)
        for s, size, wanted in zip(slides, lengths, shape, strict=True)
    ]
    whole = moves.reshape(ordered, image.ordered(batch, [channels], lengths))
    return moves.pad(whole, image.ordered((0, 0), [(0, 0)], pads))


def transposed_convolution(
    x: Tensor, filters: Tensor, slides: Sequence[Slide], groups: int, shape: Shape
) -> Tensor:
    """Spreads [batch, channels, ...] by [inputs, outputs, ...], in integers if both came so."""
    if x.element != filters.element:
        raise MisfitError(f"its inputs are {x.element} and {filters.element}")
    (batch, depth, *space), (_, width, *taps) = x.shape, filters.shape
    depth = require_equal(depth, filters.shape[0]) // groups
    places, window = ([(name, n) for n in range(len(slides))] for name in ("place", "tap"))

    def multiply(a: Factor, b: Factor) -> Tensor:
        a = replace(a, tensor=moves.reshape(a.tensor, (batch, groups, depth, *space)))
        b = replace(b, tensor=moves.reshape(b.tensor, (groups, depth, width, *taps)))
        kept = ["n", *places, *window, "g", "f"]
        patches = products.contract(a, [*"ngc", *places], b, [*"gcf", *window], kept)
        patches = moves.reshape(patches, (batch, *space, *taps, groups * width))
        return overlap_add(patches, slides, shape, Image(x.rank))

    def scale_of(scale: Tensor, rank: int) -> Tensor | None:
        is_per_output = groups == 1 and scale.shape[1] == scale.count
        return moves.along(scale, 1, rank) if is_per_output else None

    found = products.in_integers(
        x, filters, depth * sizes.product(taps), x.rank, multiply, scale_of
    )
    return found or multiply(Factor(x), Factor(filters))
