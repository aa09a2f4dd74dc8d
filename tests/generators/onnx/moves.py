"""Generators of the operators that move elements, or make them from sizes."""

import numpy as np
from onnx import numpy_helper

from tests.frontend.onnx.support import onnx_type
from tests.generators.onnx.drawing import ANY, FLOATS, generates

_ENDS = (2**63 - 1, -(2**63), -(2**63) + 1, 10**6, -(10**6))


def data(draw, shape, kinds=ANY, **options):
    """Adds an operand whose elements must arrive unchanged."""
    draw.tolerance.exact = True
    return draw.given(draw.hostile(draw.kind(kinds), shape), **options)


def listed(draw, name, numbers, since):
    """Returns numbers as an attribute before some opset, and as an input from then on."""
    if numbers is None or draw.opset < since:
        return [], {name: numbers}
    return [draw.setting(numbers)], {}


@generates("Identity", "Size")
def unchanged(draw):
    draw.emit(data(draw, draw.shape()))


@generates("Shape")
def shape_of(draw):
    ends = (
        draw.sometimes(start=draw.between(-5, 5), end=draw.between(-5, 5))
        if draw.opset >= 15
        else {}
    )
    draw.emit(data(draw, draw.shape()), **ends)


@generates("Constant")
def constant(draw):
    draw.opsets(12)
    tensor = numpy_helper.from_array(draw.hostile(draw.pick(*ANY), draw.shape()))
    forms = {
        "value": tensor,
        "value_float": 1.5,
        "value_floats": [1.0, -2.5],
        "value_int": -3,
        "value_ints": [4, 5],
    }
    name = draw.pick("value", *forms)
    draw.emit(**{name: forms[name]})


@generates("ConstantOfShape")
def constant_of_shape(draw):
    value = numpy_helper.from_array(draw.hostile(draw.pick(*ANY), [1]))
    shape = (
        draw.op("Shape", draw.given(draw.tame("f32", draw.shape())))
        if draw.chance()
        else draw.setting(draw.shape())
    )
    draw.emit(shape, **draw.sometimes(value=value))


@generates("Concat")
def concat(draw):
    shape, kind = draw.shape(1), draw.kind(ANY)
    axis, parts = draw.axis(len(shape)), []
    for _ in range(draw.between(1, 4)):
        shape[axis] = draw.size()
        parts.append(data(draw, shape, [kind], constant=0.3))
    draw.emit(*parts, axis=axis)


@generates("Reshape")
def reshape(draw):
    parts = draw.shape(0, 5)

    def grouped(sizes):
        cuts = sorted(draw.rng.integers(0, len(sizes) + 1, draw.between(0, 3)))
        return [int(np.prod(each)) for each in np.split(np.array(sizes, int), cuts)]

    before, after = (
        grouped(parts),
        grouped(list(draw.rng.permutation(parts)) if draw.chance(0.3) else parts),
    )
    keeps_zero = 0 in after and draw.opsets(14) > 0
    if not keeps_zero:
        after = [
            0 if before[n : n + 1] == [size] and draw.chance(0.4) else size
            for n, size in enumerate(after)
        ]
        if draw.chance():
            after[draw.between(0, len(after) - 1)] = -1
    draw.emit(data(draw, before), draw.setting(after), allowzero=1 if keeps_zero else None)


@generates("Squeeze")
def squeeze(draw):
    shape = [1 if draw.chance() else size for size in draw.shape(1, 5)]
    axes = [axis for axis in draw.axes(len(shape)) if shape[axis] == 1] or None
    inputs, attributes = listed(draw, "axes", axes, 13)
    x = data(draw, shape, fixed=() if axes else [n for n, size in enumerate(shape) if size == 1])
    draw.emit(x, *inputs, **attributes)


@generates("Unsqueeze")
def unsqueeze(draw):
    shape, count = draw.shape(0, 3), draw.between(1, 2)
    inputs, attributes = listed(draw, "axes", draw.axes(len(shape) + count, count)[:count], 13)
    draw.emit(data(draw, shape), *inputs, **attributes)


@generates("Flatten")
def flatten(draw):
    shape = draw.shape(1)
    draw.emit(
        data(draw, shape), axis=draw.pick(len(shape), draw.axis(len(shape)), draw.axis(len(shape)))
    )


@generates("Transpose")
def transpose(draw):
    shape = draw.shape(1, 5)
    draw.emit(data(draw, shape), **draw.sometimes(perm=draw.rng.permutation(len(shape)).tolist()))


@generates("Expand")
def expand(draw):
    shape = draw.shape()
    draw.emit(data(draw, draw.broadcast_from(shape)), draw.setting(draw.broadcast_from(shape)))


@generates("Tile")
def tile(draw):
    shape = draw.shape(1, 3)
    draw.emit(
        data(draw, shape), draw.setting([draw.between(1 - draw.may_be_empty, 3) for _ in shape])
    )


@generates("Slice")
def slice_(draw):
    shape = draw.shape(1)
    axes = draw.axes(len(shape))

    def bounds():
        return [
            draw.pick(*_ENDS) if draw.chance(0.2) else draw.between(-shape[a] - 1, shape[a] + 1)
            for a in axes
        ]

    x, starts, ends = data(draw, shape), bounds(), bounds()
    steps = [draw.pick(1, 1, 1, 2, 3, -1, -1, -2) if draw.opset >= 10 else 1 for _ in axes]
    for n, (axis, step) in enumerate(zip(axes, steps, strict=True)):
        if not range(shape[axis])[starts[n] : ends[n] : step] and draw.chance(0.85):
            starts[n], ends[n] = ends[n], starts[n]
        # Going backwards, onnxruntime takes the greatest end for the least.
        ends[n] = min(ends[n], 10**6) if step < 0 else ends[n]
    if draw.opset < 10:
        draw.emit(x, starts=starts, ends=ends, axes=axes)
        return
    draw.emit(
        x,
        *map(draw.setting, (starts, ends)),
        *(draw.setting(each, constant=0.85) for each in (axes, steps)),
    )


@generates("Split")
def split(draw):
    shape, count = draw.shape(1), draw.between(1, 3)
    axis, is_even = draw.axis(len(shape)), draw.chance(0.4)
    lengths = [draw.size(2)] * count if is_even else [draw.size() for _ in range(count)]
    shape[axis] = sum(lengths) - (is_even and draw.opset >= 18 and draw.chance())
    inputs, attributes = listed(draw, "split", None if is_even else lengths, 13)
    outputs = count if is_even and draw.opset >= 18 else None
    draw.emit(data(draw, shape), *inputs, count=count, axis=axis, num_outputs=outputs, **attributes)


@generates("Pad")
def pad(draw):
    mode = draw.pick(
        "constant", "constant", "edge", "reflect", "wrap" if draw.opset >= 19 else "edge"
    )
    shape, kind = draw.shape(1, least=int(mode != "constant")), draw.kind(ANY)
    axes = draw.axes(len(shape)) if draw.opset >= 18 and draw.chance(0.4) else None
    pairs = []
    for size in (shape[axis] for axis in axes or range(len(shape))):
        pair = [
            draw.pick(0, draw.between(0, 4), -draw.between(0, max(size - 1, 0) // 2))
            for _ in range(2)
        ]
        kept = size + sum(min(each, 0) for each in pair)
        pairs.append([min(each, kept - 1) if mode == "reflect" else each for each in pair])
    x, pads, filler = (
        data(draw, shape, [kind]),
        np.transpose(pairs).ravel().tolist(),
        draw.tame(kind, ()),
    )
    if draw.opset < 11:
        draw.emit(x, pads=pads, mode=mode, value=float(filler))
        return
    draw.emit(
        x,
        draw.setting(pads),
        draw.given(filler, 0.6) if draw.chance() else None,
        axes and draw.setting(axes),
        mode=mode,
    )


@generates("CenterCropPad")
def center_crop_pad(draw):
    shape = draw.shape(1, least=1)
    axes = draw.axes(len(shape)) if draw.chance() else None
    draw.emit(
        data(draw, shape, ("f32", "s32", "u8")),
        draw.setting([draw.size(1) for _ in axes or shape]),
        axes=axes,
    )


@generates("DepthToSpace", "SpaceToDepth")
def blocks(draw):
    block, shape = draw.between(1, 3), [draw.between(1, 3) for _ in range(4)]
    is_to_space = draw.op_type == "DepthToSpace"
    shape = np.multiply(shape, (1, block**2, 1, 1) if is_to_space else (1, 1, block, block))
    has_mode = draw.opset >= 11 if is_to_space else draw.chance(0.3) and draw.opsets(28, 28)
    draw.emit(
        data(draw, shape), blocksize=block, mode=draw.pick("DCR", "CRD") if has_mode else None
    )


@generates("Range", "com.microsoft.Range")
def range_(draw):
    kind = draw.pick("f32", "f64", "s16", "s32", "s64")
    step = draw.pick(1, 1, 2, 3, -1, -3) * (draw.pick(1, 0.25, 0.3) if kind in FLOATS else 1)
    start = draw.between(-9, 9)
    limit = draw.setting(start + draw.between(-3, 40) * np.sign(step), kind, 0.4)
    if kind == "s64" and draw.chance():
        limit = draw.op("Size", draw.given(draw.tame("f32", draw.shape(1, 1))))
    draw.tolerance.absolute = 10
    draw.emit(draw.setting(start, kind), limit, draw.setting(step, kind))


@generates("EyeLike")
def eye_like(draw):
    kinds = ("f32", "f64", "s32", "s64", "u64")
    draw.emit(
        data(draw, draw.shape(2, 2), kinds),
        **draw.sometimes(k=draw.between(-4, 4), dtype=onnx_type(draw.pick(*kinds))),
    )


@generates("Trilu", "com.microsoft.Trilu")
def triangle(draw):
    shift = draw.setting(draw.between(-5, 5)) if draw.chance(0.7) else None
    draw.emit(
        data(draw, draw.shape(2), ("f32", "f64", "s64")),
        shift,
        **draw.sometimes(upper=draw.between(0, 1)),
    )


@generates("ReverseSequence")
def reverse_sequence(draw):
    shape, batch = draw.shape(2, least=1), draw.between(0, 1)
    lengths = draw.rng.integers(1, shape[1 - batch] + 1, shape[batch])
    if draw.chance(0.1):
        lengths[0], draw.must_fail = shape[1 - batch] + 1, True
    draw.emit(data(draw, shape), draw.given(lengths, 0.3), batch_axis=batch, time_axis=1 - batch)
