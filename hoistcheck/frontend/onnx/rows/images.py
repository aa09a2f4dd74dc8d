"""Operators that read an image between its pixels."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

from hoistcheck.frontend.onnx.nodes import Node, Row
from hoistcheck.frontend.onnx.rows import layers
from hoistcheck.lowering import (
    indexing,
    maths,
    moves,
    products,
    readback,
    reductions,
    resampling,
    scalars,
    sizes,
    tensors,
)
from hoistcheck.lowering.casts import cast, round_to_even
from hoistcheck.lowering.elements import F32
from hoistcheck.lowering.errors import MisfitError
from hoistcheck.lowering.program import require_at_least, require_equal
from hoistcheck.lowering.reductions import as_scalar, converted, wide
from hoistcheck.lowering.resampling import Tap, as_index
from hoistcheck.lowering.scalars import Scalar, element_at, where
from hoistcheck.lowering.sizes import Size
from hoistcheck.lowering.structured import Reduction, elementwise, generate, generic, position
from hoistcheck.lowering.tensors import Tensor

_TRANSFORMS = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"),
    *("tf_half_pixel_for_nn", "tf_crop_and_resize"),
)
_ROUNDINGS = {
    "round_prefer_floor": lambda place: maths.ceil(place - 0.5),
    "round_prefer_ceil": lambda place: maths.floor(place + 0.5),
    "floor": maths.floor,
    "ceil": maths.ceil,
}
_EXACT_SCALES = 1024
"""A scale with at most this denominator gives sizes that need no float arithmetic."""


def _real(size: Size) -> Scalar:
    return scalars.known(sizes.resolved(size), F32)


@dataclass(frozen=True)
class _Axis:
    """One axis that is resized."""

    before: Size
    after: Size
    given_scale: Tensor | None
    transform: str
    region: tuple[Tensor, Tensor] | None

    @property
    def scale(self) -> Scalar:
        return (
            _real(self.after) / _real(self.before)
            if self.given_scale is None
            else as_scalar(self.given_scale)
        )

    @property
    def is_unchanged(self) -> bool:
        scale = None if self.given_scale is None else self.given_scale.numbers
        is_one = self.given_scale is None or (scale is not None and scale.item() == 1)
        return (
            is_one
            and sizes.resolved(self.before) == sizes.resolved(self.after)
            and self.region is None
        )

    def place(self, at: Scalar) -> Scalar:
        """Returns where in the source a position of the result lies."""
        x, before, after, scale = cast(at, F32), _real(self.before), _real(self.after), self.scale
        centred = (x + 0.5) / scale - 0.5
        match self.transform:
            case "half_pixel":
                return centred
            case "half_pixel_symmetric":
                return before / 2 * (1 - after / (scale * before)) + (x + 0.5) / scale - 0.5
            case "pytorch_half_pixel":
                return where(after > 1, centred, 0)
            case "align_corners":
                return where(after > 1, x * (before - 1) / (after - 1), 0)
            case "asymmetric":
                return x / scale
            case "tf_half_pixel_for_nn":
                return where(scale.equals(1), x, (x + 0.5) / scale)
        assert self.region
        start, end = (cast(as_scalar(each), F32) for each in self.region)
        spread = start * (before - 1) + x * (end - start) * (before - 1) / (after - 1)
        return where(after > 1, spread, (start + end) * 0.5 * (before - 1))


def _scaled(size: Size, scale: Tensor) -> Size:
    readback.require_each(lambda each: each > 0, scale, cause="a scale is not positive")
    if scale.numbers is not None and not isinstance(size, int):
        ratio = Fraction(float(scale.numbers.item()))
        if ratio.denominator <= _EXACT_SCALES:
            return size * ratio.numerator // ratio.denominator
    return readback.read_one(elementwise(lambda each: maths.floor(each * size), scale), "size")


def _resized_axes(node: Node, x: Tensor, transform: str) -> dict[int, _Axis]:
    is_early = node.opset < 11 or node.source.op_type == "Upsample"
    region, scales, wanted = (node.optional(n) for n in ((9, 1, 9) if is_early else (1, 2, 3)))
    if (listed := node.get("scales")) is not None:
        scales = tensors.constant(listed, F32)
    axes = [x.axis(axis) for axis in node.get("axes") or range(x.rank)]
    policy = node.choice(
        "keep_aspect_ratio_policy", ("stretch", "not_larger", "not_smaller"), "stretch"
    )
    before = [x.shape[axis] for axis in axes]
    given: Sequence[Tensor | None]
    if scales is not None and not scales.is_empty:
        given = parts = moves.split(
            moves.with_shape(converted(scales, F32), [len(axes)]), 0, [1] * len(axes)
        )
        after = list(map(_scaled, before, parts))
    elif wanted is not None:
        given, after = (
            [None] * len(axes),
            readback.read(moves.with_shape(wanted, [len(axes)]), "sizes"),
        )
        if policy != "stretch":
            ratios = elementwise(
                lambda a, b: cast(a, F32) / cast(b, F32), *map(tensors.from_sizes, (after, before))
            )
            scale = reductions.extreme(ratios, [0], largest=policy == "not_smaller")
            rounded = elementwise(
                lambda by, size: maths.round_away(by * cast(size, F32)),
                scale,
                tensors.from_sizes(before),
            )
            given, after = [scale] * len(axes), readback.read(rounded, "sizes")
    else:
        raise MisfitError("it has neither scales nor sizes")
    ends: Sequence[tuple[Tensor, Tensor] | None] = [None] * len(axes)
    if transform == "tf_crop_and_resize":
        if region is None:
            raise MisfitError("it has no region")
        bounds = moves.split(moves.with_shape(region, [2 * len(axes)]), 0, [1] * 2 * len(axes))
        ends = list(zip(bounds[: len(axes)], bounds[len(axes) :], strict=True))
    found = dict(
        zip(axes, map(_Axis, before, after, given, [transform] * len(axes), ends), strict=True)
    )
    return {axis: each for axis, each in found.items() if not each.is_unchanged}


def _resize(node: Node) -> Tensor:
    x, is_early = node[0], node.opset < 11 or node.source.op_type == "Upsample"
    mode = node.choice("mode", ("nearest", "linear", "bilinear", "cubic"), "nearest")
    transform = node.choice(
        "coordinate_transformation_mode", _TRANSFORMS, "asymmetric" if is_early else "half_pixel"
    )
    rounding = node.choice("nearest_mode", _ROUNDINGS, "round_prefer_floor")
    outside = node.get("extrapolation_value", 0.0)
    node.ignore("cubic_coeff_a", "exclude_outside", "antialias")
    axes = _resized_axes(node, x, transform)
    if mode == "nearest":

        def nearest(axis: _Axis) -> resampling.Place:
            if is_early:
                return lambda at: where(
                    axis.scale < 1, maths.ceil(axis.place(at)), maths.floor(axis.place(at))
                )
            return lambda at: rounding(axis.place(at))

        found = (
            resampling.picked(x, {n: (axis.after, nearest(axis)) for n, axis in axes.items()})
            if axes
            else x
        )
    else:
        found = wide(x) if x.element.is_float else converted(x, F32)
        for number in sorted(axes, reverse=True):
            found = _interpolated(node, found, number, axes[number], is_cubic=mode == "cubic")
        if not x.element.is_float and axes:
            low, high = x.element.limits
            whole = round_to_even if node.get("antialias") or mode == "cubic" else lambda each: each
            found = elementwise(lambda each: whole(each).clamp(low, high), found)
        found = converted(found, x.element) if axes else x
    if transform != "tf_crop_and_resize":
        return found

    def extrapolated(each: Scalar) -> Scalar:
        for number, axis in axes.items():
            place = axis.place(position(number))
            each = where((place < 0) | (place > _real(axis.before) - 1), outside, each)
        return each

    return generic(found.shape, [(found, range(x.rank))], extrapolated)


def _interpolated(node: Node, x: Tensor, number: int, axis: _Axis, *, is_cubic: bool) -> Tensor:
    sharpness, inside_only = node.get("cubic_coeff_a", -0.75), node.get("exclude_outside", 0)
    if not node.get("antialias"):

        def taps(at: Scalar) -> list[Tap]:
            if is_cubic:
                return resampling.cubic_taps(axis.place(at), sharpness)
            return resampling.linear_taps(axis.place(at).clamp(0, _real(axis.before) - 1))

        return resampling.interpolated(
            x, number, axis.after, taps, inside_only=inside_only and is_cubic
        )
    # Shrinking widens the filter by the same factor.
    radius = 2 if is_cubic else 1
    reach = radius * sizes.rounded_up(axis.before, sizes.maximum(axis.after, 1)) + 1

    def tap(at: Scalar, step: Scalar) -> Tap:
        place = axis.place(at)
        whole = as_index(maths.floor(place)) + step - reach
        distance = abs(cast(whole, F32) - place) * axis.scale.min(1)
        weight = resampling.cubic_weight(distance, sharpness) if is_cubic else (1 - distance).max(0)
        return whole, where(
            (whole >= 0) & (whole < axis.before), weight, 0
        ) if inside_only else weight

    return resampling.filtered(x, number, axis.after, 2 * reach + 1, tap)


def _grid_sample(node: Node) -> Tensor:
    x, grid = node[0], node[1].require_rank(node[0].rank)
    modes = {
        "linear": "linear",
        "bilinear": "linear",
        "cubic": "cubic",
        "bicubic": "cubic",
        "nearest": "nearest",
    }
    mode, outside = (
        node.choice("mode", modes, "linear"),
        node.choice("padding_mode", ("zeros", "border", "reflection"), "zeros"),
    )
    moves.with_shape(grid, (x.shape[0], *grid.shape[1:-1], x.rank - 2))
    real = wide(x) if x.element.is_float else converted(x, F32)
    grid = converted(grid, real.element)
    found = resampling.grid_sample(
        real, grid, mode, outside, corners_aligned=node.get("align_corners", 0)
    )
    return converted(found, x.element)


def _affine_grid(node: Node) -> Tensor:
    theta, (batch, _, *space) = node[0], readback.read(node[1], "size")
    moves.with_shape(theta, (batch, len(space), len(space) + 1))
    is_aligned = node.get("align_corners", 0)

    def element(entry: Scalar, *at: Scalar) -> Scalar:
        *places, row = at
        total = cast(
            element_at(theta, [entry, row, len(space)]),
            F32 if theta.element.bits < 64 else theta.element,
        )
        for column, (place, size) in enumerate(zip(places[::-1], space[::-1], strict=True)):
            twice, length = cast(place, total.element) * 2, total.like(size)
            relative = twice / (length - 1).max(1) - 1 if is_aligned else (twice + 1) / length - 1
            total = total + relative * cast(element_at(theta, [entry, row, column]), total.element)
        return cast(total, theta.element)

    return generate((batch, *space, len(space)), element)


def _roi_align(node: Node) -> Tensor:
    x, regions = wide(node[0].require_rank(4)), wide(node[1].require_rank(2))
    entries = moves.with_shape(node[2], moves.with_shape(regions, (regions.shape[0], 4)).shape[:1])
    indexing.require_inside(entries, x.shape[0], wraps=False)
    bins, scale = (
        (node.get("output_height", 1), node.get("output_width", 1)),
        node.get("spatial_scale", 1.0),
    )
    shifts = {"half_pixel": 0.5, "output_half_pixel": 0.0}
    shift = node.choice(
        "coordinate_transformation_mode",
        shifts,
        "half_pixel" if node.opset >= 16 else "output_half_pixel",
    )
    is_mean, ratio = (
        node.choice("mode", {"avg": True, "max": False}, "avg"),
        node.get("sampling_ratio", 0),
    )
    shape = (regions.shape[0], x.shape[1], *bins)
    resampling.require_pixels(x, (2, 3), shape)

    def extent(region: Scalar, axis: int) -> tuple[Scalar, Scalar, Scalar]:
        """Returns where a region starts, the size of a bin, and the samples in a bin."""
        start, end = (element_at(regions, [region, 1 - axis + n]) * scale - shift for n in (0, 2))
        size = (end - start if shift else (end - start).max(1)) / bins[axis]
        return start, size, size.like(ratio) if ratio > 0 else maths.ceil(size)

    def most(axis: int) -> Size:
        if ratio > 0:
            return int(ratio)
        counts = generate(entries.shape, lambda region: extent(region, axis)[2].clamp(0, 2.0**20))
        return sizes.maximum(
            readback.read_one(reductions.extreme(counts, [0], largest=True), "samples"), 1
        )

    def sample() -> Scalar:
        region, taps, counts, is_taken, is_inside = position(0), [], [], [], []
        for axis in (0, 1):
            (start, size, count), length = extent(region, axis), x.shape[2 + axis]
            step = cast(position(4 + axis), x.element)
            place = start + cast(position(2 + axis), x.element) * size + (step + 0.5) * size / count
            is_taken.append(step < count)
            is_inside.append((place >= -1) & (place <= length))
            taps.append(resampling.linear_taps(place.clamp(0, place.like(length) - 1)))
            counts.append(count)
        leading = [indexing.inside(element_at(entries, [region]), x.shape[0]), position(1)]
        terms = [
            resampling.weighted_sum(x, leading, [[a], [b]], zeros_outside=False)
            for a in taps[0]
            for b in taps[1]
        ]
        found = (
            sum(terms[1:], terms[0]) / (counts[0] * counts[1]).max(1)
            if is_mean
            else terms[0].max(terms[1]).max(terms[2].max(terms[3]))
        )
        found = where(is_inside[0] & is_inside[1], found, 0)
        is_none = (counts[0] < 1) | (counts[1] < 1)
        return where(
            is_taken[0] & is_taken[1],
            found,
            0 if is_mean else where(is_none, 0, found.like(-float("inf"))),
        )

    samples = Reduction(
        [most(0), most(1)],
        Scalar.__add__ if is_mean else Scalar.max,
        0 if is_mean else -float("inf"),
    )
    return converted(generic(shape, [], sample, samples), node[0].element)


def _deformed_convolution(node: Node) -> Tensor:
    x, filters, offsets = (wide(node[n].require_rank(4)) for n in range(3))
    slides = layers.slides_of(node, x.shape[2:], filters.shape[2:])
    groups, shared, taps = node.get("group", 1), node.get("offset_group", 1), filters.shape[2:]
    require_at_least(min(groups, shared), 1)
    batch, depth = x.shape[0], require_equal(x.shape[1], filters.shape[1] * groups)
    outputs = [slide.outputs(size) for slide, size in zip(slides, x.shape[2:], strict=True)]
    moves.with_shape(offsets, (batch, shared * sizes.product(taps) * 2, *outputs))
    offsets = moves.reshape(offsets, (batch, shared, *taps, 2, *outputs))
    images = moves.reshape(x, (batch, shared, depth // shared, *x.shape[2:]))
    resampling.require_pixels(x, (2, 3), outputs)

    def sample(entry: Scalar, group: Scalar, channel: Scalar, *at: Scalar) -> Scalar:
        every = []
        for axis, slide in enumerate(slides):
            whole = at[2 + axis] * slide.stride + at[axis] * slide.dilation - slide.before
            offset = element_at(offsets, [entry, group, *at[:2], axis, *at[2:]])
            every.append(resampling.linear_taps(cast(whole, x.element) + offset))
        return resampling.weighted_sum(images, [entry, group, channel], every, zeros_outside=True)

    patches = generate((*images.shape[:3], *taps, *outputs), sample)
    if (mask := node.optional(4)) is not None:
        mask = moves.reshape(wide(mask), (batch, shared, 1, *taps, *outputs))
        patches = elementwise(Scalar.__mul__, patches, mask)
    inner = depth // groups * sizes.product(taps)
    sums = products.matmul(
        moves.reshape(filters, (groups, filters.shape[0] // groups, inner)),
        moves.reshape(patches, (batch, groups, inner, sizes.product(outputs))),
    )
    sums, bias = moves.reshape(sums, (batch, filters.shape[0], *outputs)), node.optional(3)
    return layers.with_bias(sums, bias and layers.by_channel(bias, sums), node[0].element)


ROWS = {
    "AffineGrid": Row(_affine_grid),
    "DeformConv": Row(_deformed_convolution, "other than two spatial axes"),
    "GridSample": Row(_grid_sample),
    "Resize": Row(_resize),
    "RoiAlign": Row(_roi_align),
    "Upsample": Row(_resize),
    "com.microsoft.GridSample": Row(_grid_sample),
}
