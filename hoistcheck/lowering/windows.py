"""Ops that slide a window over an image: convolutions and poolings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from hoistcheck.lowering import maths, moves, products, reductions, scalars, sizes, tensors
from hoistcheck.lowering.casts import cast, widened
from hoistcheck.lowering.elements import BOOL, I64, Element
from hoistcheck.lowering.errors import MisfitError
from hoistcheck.lowering.products import Factor
from hoistcheck.lowering.program import current, require, require_at_least, require_equal
from hoistcheck.lowering.scalars import Scalar, element_at, where
from hoistcheck.lowering.sizes import Size
from hoistcheck.lowering.structured import (
    Reduction,
    elementwise,
    generate,
    generic,
    position,
    view,
)
from hoistcheck.lowering.tensors import Shape, Tensor


@dataclass(frozen=True)
class Slide:
    """How a window moves along one axis."""

    taps: Size
    stride: int = 1
    dilation: int = 1
    before: Size = 0
    after: Size = 0

    def __post_init__(self) -> None:
        if min(self.stride, self.dilation) < 1:
            raise MisfitError("its strides and dilations must be positive")

    @property
    def reach(self) -> Size:
        return (self.taps - 1) * self.dilation + 1

    def keeping(self, size: Size, *, odd_one_first: bool = False) -> "Slide":
        """Pads so that there is an output for each stride that begins inside the axis."""
        needed = (sizes.rounded_up(size, self.stride) - 1) * self.stride + self.reach
        extra = sizes.maximum(needed - size, 0)
        before = extra - extra // 2 if odd_one_first else extra // 2
        return replace(self, before=before, after=extra - before)

    def outputs(self, size: Size, *, round_up: bool = False) -> Size:
        """When rounding up, a last window still has to begin before the padding."""
        require_at_least(self.taps, 1)
        room = size + self.before + self.after - self.reach
        if not round_up:
            fits = sizes.at_least(room, 0)
            require(fits, f"an axis of {size} is shorter than the window, {self.reach}")
            return room // self.stride + 1
        count = sizes.rounded_up(room, self.stride) + 1
        require(sizes.at_least(count, 1), f"an axis of {size} is shorter than the window")
        return sizes.minimum(count, sizes.rounded_up(size + self.before, self.stride))


@dataclass(frozen=True)
class Image:
    """Where a tensor has its channels and its spatial axes. The batch comes first."""

    rank: int
    channels_last: bool = False

    def __post_init__(self) -> None:
        if self.rank < 3:
            raise MisfitError(f"an image has at least 3 dimensions, not {self.rank}")

    @property
    def channels(self) -> int:
        return self.rank - 1 if self.channels_last else 1

    @property
    def space(self) -> range:
        return range(1, self.rank - 1) if self.channels_last else range(2, self.rank)

    def ordered(self, batch: object, channels: Sequence[object], space: Sequence[object]) -> list:  # type: ignore[type-arg]
        return [batch, *space, *channels] if self.channels_last else [batch, *channels, *space]


def _padded(
    x: Tensor, image: Image, slides: Sequence[Slide], outputs: Shape, filler: float
) -> Tensor:
    """Pads as far as the last window reaches."""
    pads: list[tuple[Size, Size]] = [(0, 0)] * x.rank
    for axis, slide, count in zip(image.space, slides, outputs, strict=True):
        needed = (count - 1) * slide.stride + slide.reach - slide.before - x.shape[axis]
        covers = sizes.at_least(slide.after, needed) == 1 or count == slide.outputs(x.shape[axis])
        after = slide.after if covers else sizes.maximum(needed, 0)
        # Once IREE has dropped a loop of one output, it wants nothing left behind the window.
        pads[axis] = slide.before, needed if sizes.resolved(count) == 1 else after
        if slide.stride > 1 and not isinstance(count, int):
            current().block.unproved.append((count, 1))
    return moves.pad(x, pads, filler=filler)


def _sliding(outputs: Sequence[int], taps: Sequence[int], slides: Sequence[Slide]) -> list[str]:
    triples = zip(outputs, taps, slides, strict=True)
    return [f"d{out} * {slide.stride} + d{tap} * {slide.dilation}" for out, tap, slide in triples]


def convolve(
    x: Factor,
    filters: Factor,
    slides: Sequence[Slide],
    groups: int,
    image: Image,
    filter_axes: Sequence[int] | None = None,
) -> Tensor:
    """Returns the sums of a convolution.

    `filter_axes` says where the filters have their outputs, their inputs, and their spatial axes.
    """
    source, weight = x.tensor, filters.tensor.require_rank(image.rank)
    outs, ins, *spatial = filter_axes or range(image.rank)
    width, depth = weight.shape[outs], weight.shape[ins]
    require_equal(source.shape[image.channels], depth * groups)
    require(sizes.equal(width % groups, 0), f"{width} filters do not divide into {groups} groups")
    pairs = zip(image.space, slides, strict=True)
    outputs = tuple(slide.outputs(source.shape[axis]) for axis, slide in pairs)
    source = _padded(
        source, image, slides, outputs, (x.zero or 0) if x.padding is None else x.padding
    )
    # A group is a loop of its own, unless there is one, and so are the channels within it.
    lengths: dict[object, Size] = {
        "n": source.shape[0],
        "g": groups,
        "f": width // groups,
        "c": depth,
    }
    lengths |= dict(enumerate(outputs)) | {("tap", n): s.taps for n, s in enumerate(slides)}
    out_channels, in_channels = (
        [label] if groups == 1 else ["g"] if lengths[label] == 1 else ["g", label] for label in "fc"
    )
    taps = [("tap", n) for n in range(len(slides))]
    kept = image.ordered("n", out_channels, range(len(slides)))
    own = [label for label in in_channels if label != "g"]
    summed = [*taps, *own] if image.channels_last else [*own, *taps]
    loop = {label: number for number, label in enumerate([*kept, *summed])}
    sliding = _sliding([loop[n] for n in range(len(slides))], [loop[tap] for tap in taps], slides)
    padded = [source.shape[axis] for axis in image.space]
    source = view(
        source, tuple(image.ordered(lengths["n"], [lengths[c] for c in in_channels], padded))
    )
    by_axis = {outs: out_channels, ins: own} | {
        axis: [tap] for axis, tap in zip(spatial, taps, strict=True)
    }
    labels = [label for axis in range(weight.rank) for label in by_axis[axis]]
    sums = products.sum_products(
        [lengths[label] for label in kept],
        [lengths[label] for label in summed],
        (x, filters),
        [
            (source, image.ordered(0, [loop[label] for label in in_channels], sliding)),
            (
                view(weight, tuple(lengths[label] for label in labels)),
                [loop[label] for label in labels],
            ),
        ],
    )
    return view(sums, tuple(image.ordered(lengths["n"], [width], outputs)))


def convolution(x: Tensor, filters: Tensor, slides: Sequence[Slide], groups: int) -> Tensor:
    """Convolves [batch, channels, ...] with [outputs, inputs, ...], in integers if both came so."""
    if x.element != filters.element:
        raise MisfitError(f"its inputs are {x.element} and {filters.element}")
    image = Image(x.rank)

    def multiply(a: Factor, b: Factor) -> Tensor:
        return convolve(a, b, slides, groups, image)

    def scale_of(scale: Tensor, rank: int) -> Tensor | None:
        return moves.along(scale, 1, rank) if scale.shape[0] == scale.count else None

    depth = sizes.product(filters.shape[1:])
    found = products.in_integers(x, filters, depth, x.rank, multiply, scale_of)
    return found or multiply(Factor(x), Factor(filters))


def pool(
    x: Tensor,
    slides: Sequence[Slide],
    image: Image,
    combine: Callable[[Scalar, Scalar], Scalar],
    start: float,
    *,
    round_up: bool = False,
) -> Tensor:
    """Combines the elements in each window. The padding holds `start`."""
    pairs = zip(image.space, slides, strict=True)
    outputs = tuple(slide.outputs(x.shape[axis], round_up=round_up) for axis, slide in pairs)
    shape = image.ordered(x.shape[0], [x.shape[image.channels]], outputs)
    sliding = _sliding(image.space, range(x.rank, x.rank + len(slides)), slides)
    return generic(
        shape,
        [(_padded(x, image, slides, outputs, start), image.ordered(0, [image.channels], sliding))],
        lambda element: element,
        Reduction([slide.taps for slide in slides], combine, start),
    )


def max_pool(x: Tensor, slides: Sequence[Slide], image: Image, *, round_up: bool = False) -> Tensor:
    real = reductions.wide(x)
    found = pool(real, slides, image, Scalar.max, reductions.lowest(x.element), round_up=round_up)
    return reductions.converted(found, x.element)


def window_sizes(
    x: Tensor,
    pooled: Tensor,
    slides: Sequence[Slide],
    image: Image,
    element: Element,
    *,
    padding: bool,
) -> Tensor:
    """Returns how many elements each window holds, with or without its `padding`."""
    counts = tensors.constant(1, element)
    for axis, slide in zip(image.space, slides, strict=True):
        size, outputs = x.shape[axis], pooled.shape[axis]
        low, high = (
            (0, size + slide.before + slide.after)
            if padding
            else (slide.before, size + slide.before)
        )

        def taps(at: Scalar, slide: Slide = slide, low: Size = low, high: Size = high) -> Scalar:
            first, end = (
                ((scalars.index(bound) - at * slide.stride).max(0) + slide.dilation - 1)
                / slide.dilation
                for bound in (low, high)
            )
            return cast(end.min(slide.taps) - first.min(slide.taps), element)

        is_whole = (
            low == 0 and sizes.at_least(high, (outputs - 1) * slide.stride + slide.reach) == 1
        )
        along = moves.along(generate([1 if is_whole else outputs], taps), axis, x.rank)
        counts = elementwise(Scalar.__mul__, counts, along)
    return counts


def average_pool(
    x: Tensor,
    slides: Sequence[Slide],
    image: Image,
    *,
    round_up: bool = False,
    padding: bool = False,
) -> Tensor:
    sums = pool(reductions.wide(x), slides, image, Scalar.__add__, 0, round_up=round_up)
    counts = window_sizes(x, sums, slides, image, sums.element, padding=padding)
    return elementwise(lambda total, count: cast(total / count.max(1), x.element), sums, counts)


def positions_of_maxima(
    x: Tensor, maxima: Tensor, slides: Sequence[Slide], *, column_major: bool
) -> Tensor:
    """Returns where in `x`, which is channels first, each window's first maximum lies."""
    space, absent = x.shape[2:], 2**62

    def candidate(top: Scalar) -> Scalar:
        at = [position(n) for n in range(x.rank + len(slides))]
        places, offset, is_inside = [], scalars.index(0), scalars.known(True, BOOL)
        for n, (slide, size) in enumerate(zip(slides, space, strict=True)):
            place = at[2 + n] * slide.stride + at[x.rank + n] * slide.dilation - slide.before
            is_inside, offset = is_inside & (place >= 0) & (place < size), offset * size + place
            places.append(place.clamp(0, size - 1))
        found = element_at(x, [at[0], at[1], *places])
        return where(is_inside & ~(cast(found, top.element) < top), cast(offset, I64), absent)

    for size in space:
        require_at_least(size, 1)
    taps = Reduction([slide.taps for slide in slides], Scalar.min, absent)
    offsets = generic(maxima.shape, [(reductions.wide(maxima), range(x.rank))], candidate, taps)

    def in_whole(offset: Scalar) -> Scalar:
        if column_major:
            rest, offset = offset, offset.like(0)
            for size in reversed(space):
                offset, rest = offset * size + rest % size, rest / size
        return offset + cast(position(0) * x.shape[1] + position(1), I64) * sizes.product(space)

    return generic(maxima.shape, [(offsets, range(x.rank))], in_whole)


def local_response(
    x: Tensor, axis: int, window: Slide, bias: float, alpha: float, beta: float
) -> Tensor:
    """Divides each element by a power of the sum of its neighbours' squares along an axis."""
    outer, inner = sizes.product(x.shape[:axis]), sizes.product(x.shape[axis + 1 :])
    squares = moves.reshape(
        elementwise(lambda e: e * e, reductions.wide(x)), (outer, x.shape[axis], inner)
    )
    sums = pool(squares, [window], Image(3, channels_last=True), Scalar.__add__, 0)

    def formula(each: Scalar, total: Scalar) -> Scalar:
        return cast(widened(each) * maths.power(total * alpha + bias, -beta), x.element)

    return elementwise(formula, x, moves.reshape(sums, x.shape))
