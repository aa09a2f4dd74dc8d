"""Generators of the operators on images and signals."""

import numpy as np

from tests.frontend.onnx.support import onnx_type
from tests.generators.onnx.drawing import generates
from tests.generators.onnx.indexing import indices_into
from tests.generators.onnx.layers import sums_of, window

_TRANSFORMS = (
    "half_pixel",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_crop_and_resize",
)


@generates("Upsample")
def upsample(draw):
    draw.opsets(7, 9)
    scales, mode = (
        [1.0, 1.0, draw.pick(1.0, 2.0, 1.5), draw.pick(2.0, 3.0, 2.7)],
        draw.pick("nearest", "linear"),
    )
    x = draw.given(draw.tame("f32", draw.shape(4, 4, least=1)))
    sums_of(draw, 30)
    draw.emit(x, scales=scales, mode=mode) if draw.opset < 9 else draw.emit(
        x, draw.setting(scales, "f32"), mode=mode
    )


@generates("Resize")
def resize(draw):
    mode = draw.pick("nearest", "linear", "cubic" if draw.opset >= 11 else "linear")
    rank = 2 if mode == "cubic" else draw.pick(1, 2, 2, 3)
    shape = [
        draw.between(1, 2),
        draw.between(1, 3),
        *(draw.pick(1, 2, 3, 5, 8, 13) for _ in range(rank)),
    ]
    scales = [
        1,
        1,
        *(max(draw.pick(0.3, 0.5, 0.6, 1, 1.5, 2, 2, 2.6, 3), 1.01 / size) for size in shape[2:]),
    ]
    kind = (
        draw.pick("f32", "f32", "f32", "u8", "s32")
        if mode == "nearest"
        else draw.pick("f32", "f32", "f32", "u8" if rank == 2 and mode == "linear" else "f32")
    )
    x = draw.given(draw.tame(kind, shape) if kind == "f32" else draw.hostile(kind, shape))
    draw.tolerance.steps, draw.tolerance.share = int(mode != "nearest"), 0.5
    sums_of(draw, 30)
    if draw.opset < 11:
        draw.emit(x, draw.setting(scales, "f32"), mode=mode)
        return
    transform = draw.pick(
        *_TRANSFORMS, "half_pixel_symmetric" if draw.opset >= 19 else "half_pixel"
    )
    attributes = {"mode": mode, "coordinate_transformation_mode": transform}
    attributes |= draw.sometimes(
        nearest_mode=draw.pick("floor", "ceil", "round_prefer_ceil"), extrapolation_value=7.0
    )
    if mode == "cubic":
        attributes |= draw.sometimes(cubic_coeff_a=-0.5, exclude_outside=1)
    axes = list(range(len(shape)))
    if draw.opset >= 18 and draw.chance():
        axes = attributes["axes"] = axes[2:][:: draw.pick(1, -1)]
    if (
        draw.opset >= 18
        and mode != "nearest"
        and rank == 2
        and kind == "f32"
        and transform in _TRANSFORMS[:2]
    ):
        attributes |= draw.sometimes(antialias=1)
    region = [
        [0 if n < 2 else draw.rng.uniform(-0.2, 0.4) for n in axes],
        [1 if n < 2 else draw.rng.uniform(0.6, 1.2) for n in axes],
    ]
    region = draw.setting(np.ravel(region) if transform == "tf_crop_and_resize" else [], "f32")
    # Unless a size changes, onnxruntime copies the input, whatever the scale or the region.
    scales = [
        scale if int(size * scale) != size or n < 2 else 2
        for n, (size, scale) in enumerate(zip(shape, scales, strict=True))
    ]
    if draw.chance():
        draw.emit(x, region, draw.setting([scales[n] for n in axes], "f32"), **attributes)
        return
    if "axes" in attributes and transform != "tf_crop_and_resize" and draw.chance(0.3):
        attributes["keep_aspect_ratio_policy"] = "not_smaller"
    sizes = draw.setting([int(shape[n] * scales[n]) for n in axes])
    draw.emit(x, region, draw.const([], "f32") if draw.opset < 13 else None, sizes, **attributes)


@generates("GridSample", "com.microsoft.GridSample")
def grid_sample(draw):
    is_late = draw.row == "GridSample" and draw.opset >= 20
    mode = draw.pick("nearest", *(("linear", "cubic") if is_late else ("bilinear", "bicubic")))
    rank = draw.pick(2, 2, 3) if is_late and mode != "cubic" else 2
    shape = [
        draw.between(1, 2),
        draw.between(1, 3),
        *(draw.pick(1, 2, 3, 4, 9) for _ in range(rank)),
    ]
    grid = draw.rng.uniform(
        -1, 1, [shape[0], *(draw.size(1) for _ in range(rank)), rank]
    ) * draw.pick(1, 1.3, 4)
    grid = (np.round(grid * 4) / 4 if draw.chance(0.4) else grid).astype(np.float32)
    outside, aligned = draw.pick("zeros", "border", "reflection"), draw.between(0, 1)
    sums_of(draw, 100)
    draw.emit(
        draw.given(draw.tame("f32", shape)),
        draw.given(grid, 0.3),
        mode=mode,
        padding_mode=outside,
        align_corners=aligned,
    )


@generates("AffineGrid")
def affine_grid(draw):
    rank, batch = draw.between(2, 3), draw.between(1, 3)
    size = draw.setting([batch, 2, *(draw.size(2) for _ in range(rank))])
    sums_of(draw, 4)
    draw.emit(
        draw.given(draw.tame("f32", [batch, rank, rank + 1])),
        size,
        **draw.sometimes(align_corners=1),
    )


@generates("RoiAlign")
def roi_align(draw):
    shape, count = (
        [draw.between(1, 2), draw.between(1, 3), draw.size(2), draw.size(2)],
        draw.size(1),
    )
    corners = (
        np.sort(draw.rng.uniform(-2, max(shape[2:]) + 2, (count, 2, 2)), axis=1)
        .reshape(count, 4)
        .astype(np.float32)
    )
    entries = indices_into(draw, shape[0], [count], wraps=False)
    attributes = draw.sometimes(
        mode="max", output_height=2, output_width=3, sampling_ratio=2, spatial_scale=0.5
    )
    if draw.opset >= 16:
        attributes |= draw.sometimes(coordinate_transformation_mode="output_half_pixel")
    sums_of(draw, 100)
    draw.emit(
        draw.given(draw.tame("f32", shape)),
        draw.given(corners, 0.2),
        draw.given(entries, 0.3),
        **attributes,
    )


@generates("DeformConv")
def deformed_convolution(draw):
    space, taps, attributes = window(draw, rank=2)
    attributes.pop("auto_pad", None)
    padded = np.add(space, np.reshape(attributes.get("pads", [0] * 4), (2, -1)).sum(0))
    places = (padded - (np.array(taps) - 1) * attributes["dilations"] - 1) // attributes[
        "strides"
    ] + 1
    batch, groups, shared = (draw.between(1, 2) for _ in range(3))
    shapes = (
        [batch, 4, *space],
        [4, 4 // groups, *taps],
        [batch, shared * np.prod(taps) * 2, *places],
    )
    optional = [4], [batch, shared * np.prod(taps), *places]
    inputs = [draw.given(draw.tame("f32", shape), 0.3) for shape in shapes]
    inputs += [
        draw.given(draw.tame("f32", shape), 0.3) if draw.chance() else None for shape in optional
    ]
    sums_of(draw, 40 * np.prod(taps))
    draw.emit(*inputs, group=groups, offset_group=shared, **attributes)


@generates("DFT")
def transform(draw):
    shape = [*draw.shape(2, 3, least=2), draw.between(1, 2)]
    axis, is_inverse = draw.between(1, len(shape) - 2), draw.chance(0.4)
    is_half = draw.chance(0.4) and shape[-1] == 1 + is_inverse
    length = draw.setting(draw.between(2, 20)) if draw.chance(0.4) else None
    if draw.seed % 5 == 4:
        shape[axis] = (128, 131, 200, 129)[draw.seed // 5 % 4]
    x = draw.given(draw.tame(kind := draw.pick("f32", "f64"), shape))
    # onnxruntime's own transform loses more digits, and has only float32's for most lengths.
    draw.tolerance.absolute, draw.tolerance.looser = 10, 10
    # It also takes the last bin that it is given for the highest, where the rest should be zeros.
    if kind == "f64" or shape[axis] > 256 or (is_inverse and is_half and length):
        draw.by_definition()
    attributes = {"inverse": int(is_inverse), "onesided": int(is_half)}
    draw.emit(x, length, axis=axis, **attributes) if draw.opset < 20 else draw.emit(
        x, length, draw.setting(axis), **attributes
    )


@generates("STFT")
def short_time(draw):
    length, step, parts = draw.pick(4, 7, 16, 20), draw.between(1, 6), draw.pick(1, 1, 2)
    length *= 32 if draw.seed % 5 == 4 and length < 10 else 1
    x = draw.given(draw.tame("f32", [draw.between(1, 2), length + draw.between(0, 30), parts]))
    window_ = (
        draw.given(draw.tame("f32", [length]), 0.7) if parts == 1 and draw.chance(0.7) else None
    )
    draw.tolerance.absolute, draw.tolerance.looser = 10, 10
    if length > 20:
        draw.by_definition()
    given = draw.setting(length) if not window_ or draw.chance() else None
    draw.emit(x, draw.setting(step), window_, given, onesided=int(parts == 1 and draw.chance(0.7)))


@generates("BlackmanWindow", "HammingWindow", "HannWindow")
def cosine_window(draw):
    sums_of(draw, 1)
    draw.emit(
        draw.setting(draw.between(2, 70), draw.pick("s32", "s64"), 0.5),
        **draw.sometimes(periodic=0, output_datatype=onnx_type("f32")),
    )


@generates("MelWeightMatrix")
def mel_weights(draw):
    sizes = draw.between(2, 20), draw.pick(16, 64, 400), draw.pick(8000, 16000)
    edges = draw.rng.uniform(1, 300), draw.rng.uniform(2000, 3900)
    draw.emit(*map(draw.setting, sizes), *(draw.setting(each, "f32") for each in edges))
