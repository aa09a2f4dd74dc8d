"""Generators of the operators that move elements, or read and write them at indices."""

import numpy as np

from tests.generators.tflite.drawing import generates
from tests.generators.tflite.pointwise import BYTES, FLOAT, INTEGERS

_RARELY = 0.75
"""The odds that a shape or a bound is a constant."""


def data(draw, shape, forms=(*BYTES, *INTEGERS), constant=0.1):
    """Picks a form, and adds an operand whose elements must arrive unchanged."""
    draw.forms(*forms)
    draw.tolerance.exact, draw.tolerance.steps = True, 0
    return draw.given(draw.values(shape), constant)


@generates("RESHAPE")
def reshape(draw):
    parts = draw.shape(0, 5)
    after = [
        int(np.prod(each))
        for each in np.split(
            np.array(parts, int), sorted(draw.random.integers(0, len(parts) + 1, 2))
        )
    ]
    if draw.chance():
        after[draw.between(0, 2)] = -1
    x = data(draw, parts)
    draw.emit([x, draw.setting(after, constant=_RARELY)]) if draw.chance(0.8) else draw.emit(
        [x], None, "Reshape", newShape=after
    )


@generates("EXPAND_DIMS")
def expand_dims(draw):
    shape = draw.shape(0)
    draw.emit([data(draw, shape), draw.setting(draw.axis(len(shape) + 1))])


@generates("SQUEEZE")
def squeeze(draw):
    shape = [1 if draw.chance() else size for size in draw.shape()]
    axes = [
        axis - len(shape) * draw.chance()
        for axis, size in enumerate(shape)
        if size == 1 and draw.chance()
    ]
    draw.may_be_dynamic = bool(axes)  # Or else the sizes would decide the rank.
    draw.emit([data(draw, shape)], None, "Squeeze", squeezeDims=axes)


@generates("SHAPE", "RANK")
def shape_of(draw):
    kind = draw.pick("int32", "int64") if draw.kind == "SHAPE" else "int32"
    options = (
        {"options": "Shape", "outType": 2 if kind == "int32" else 4} if draw.kind == "SHAPE" else {}
    )
    draw.emit([data(draw, draw.shape())], draw.tensor(kind), **options)


@generates("TRANSPOSE")
def transpose(draw):
    shape = draw.shape(1, 5)
    draw.emit([data(draw, shape), draw.setting(draw.random.permutation(len(shape)))])


@generates("CONCATENATION", "PACK")
def join(draw):
    shape, is_pack = draw.shape(1, 3), draw.kind == "PACK"
    axis, parts = draw.axis(len(shape) + is_pack), [data(draw, shape)]
    for _ in range(draw.between(0, 3)):
        if not is_pack:
            shape[axis] = draw.size()
        parts.append(draw.given(draw.values(shape), 0.3))
    draw.emit(
        parts,
        None,
        draw.kind.title(),
        axis=axis,
        **({"valuesCount": len(parts)} if is_pack else {}),
    )


@generates("SPLIT", "SPLIT_V", "UNPACK")
def split(draw):
    shape, count = draw.shape(), draw.between(1, 3)
    axis = draw.axis(len(shape))
    lengths = {"SPLIT": [draw.size()] * count, "UNPACK": [1] * count}.get(draw.kind) or [
        draw.size() for _ in range(count)
    ]
    shape[axis] = sum(lengths)
    x, results = data(draw, shape, (*BYTES, "plain int32")), [draw.activation() for _ in lengths]
    if draw.kind == "SPLIT":
        draw.emit([draw.setting(axis), x], results, "Split", numSplits=count)
    elif draw.kind == "UNPACK":
        draw.emit([x], results, "Unpack", num=count, axis=axis)
    else:
        lengths[-1] = draw.pick(-1, lengths[-1])
        draw.emit(
            [x, draw.setting(lengths, constant=_RARELY), draw.setting(axis)],
            results,
            "SplitV",
            numSplits=count,
        )


@generates("SLICE")
def slice_(draw):
    shape, kind = draw.shape(), draw.pick("int32", "int64")
    starts = [draw.between(0, size - 1) for size in shape]
    lengths = [
        draw.pick(-1, draw.between(1, size - start))
        for size, start in zip(shape, starts, strict=True)
    ]
    if draw.chance(0.1):
        lengths[0], draw.must_fail = shape[0] - starts[0] + 1, True
    draw.emit(
        [data(draw, shape), *(draw.setting(each, kind, _RARELY) for each in (starts, lengths))]
    )


@generates("STRIDED_SLICE")
def strided_slice(draw):
    shape, entries = draw.shape(), []
    # LiteRT takes an ellipsis for at least one axis.
    skipped = sorted(draw.random.permutation(len(shape) + 1)[:2]) if draw.chance(0.3) else None
    for axis, size in enumerate([*shape, None]):
        if skipped and axis == skipped[0]:
            entries.append((0, 0, 1, ["ellipsis"]))
        if size is None or (skipped and skipped[0] <= axis < skipped[1]):
            continue
        if len(shape) < 4 and len(entries) < 2 and draw.chance(0.15):
            entries.append((0, 0, 1, ["newAxis"]))
        start, end, step = (
            draw.between(-size - 1, size + 1),
            draw.between(-size - 1, size + 1),
            draw.pick(1, 1, 2, -1, -3),
        )
        if draw.chance(0.2):
            entries.append((start := draw.between(-size, size - 1), start + 1, 1, ["shrinkAxis"]))
            continue
        start, end = (start, end) if range(size)[start:end:step] else (end, start)
        masks = [
            name
            for name in ("begin", "end")
            if draw.chance(0.25) or not range(size)[start:end:step]
        ]
        entries.append((start, end, step, masks))
    *bounds, masks = zip(*entries, strict=True)
    names = ("begin", "end", "ellipsis", "newAxis", "shrinkAxis")
    fields = {
        f"{name}Mask": sum((name in each) << n for n, each in enumerate(masks)) for name in names
    }
    draw.emit(
        [data(draw, shape), *(draw.setting(each, constant=0.85) for each in bounds)],
        None,
        "StridedSlice",
        **fields,
    )


@generates("PAD", "PADV2", "MIRROR_PAD")
def pad(draw):
    shape, mode = draw.shape(), draw.between(0, 1)
    most = [min(size - 1 + mode, 3) if draw.kind == "MIRROR_PAD" else 3 for size in shape]
    pads = [[draw.between(0, each) for _ in range(2)] for each in most]
    inputs = [data(draw, shape), draw.setting(pads, draw.pick("int32", "int64"), _RARELY)]
    if draw.kind == "MIRROR_PAD":
        draw.emit(inputs, None, "MirrorPad", mode=mode)
    else:
        draw.emit(
            [*inputs, draw.given(draw.values([], tame=True), 0.7)]
            if draw.kind == "PADV2"
            else inputs
        )


@generates("TILE")
def tile(draw):
    shape = draw.shape(1, 3)
    draw.emit(
        [
            data(draw, shape),
            draw.setting([draw.between(1, 3) for _ in shape], draw.pick("int32", "int64"), _RARELY),
        ]
    )


@generates("BROADCAST_TO", "FILL", "BROADCAST_ARGS")
def broadcast(draw):
    shape, kind = draw.shape(), draw.pick("int32", "int64")
    if draw.kind == "BROADCAST_ARGS":
        draw.emit(
            [draw.setting(each, kind, 0.5) for each in (draw.broadcast_from(shape) or [1], shape)],
            draw.tensor(kind),
        )
    elif draw.kind == "FILL":
        draw.emit(
            [draw.setting(shape, kind, _RARELY), data(draw, [], (*FLOAT, "int8", *INTEGERS), 0.5)]
        )
    else:
        draw.emit([data(draw, draw.broadcast_from(shape)), draw.setting(shape, kind, _RARELY)])


@generates("RANGE")
def range_(draw):
    draw.forms("float", *INTEGERS)
    step, start = (
        draw.pick(1, 2, -1, -3) * (0.25 if draw.form == "float" else 1),
        draw.between(-9, 9),
    )
    bounds = start, start + draw.between(1, 40) * np.sign(step), step
    draw.emit([draw.given(np.asarray(each, draw.dtype), 0.7) for each in bounds])


@generates("REVERSE_V2")
def reverse(draw):
    shape = draw.shape()
    first = draw.between(0, len(shape) - 1)
    draw.emit([data(draw, shape), draw.setting(range(first, draw.between(first + 1, len(shape))))])


@generates("REVERSE_SEQUENCE")
def reverse_sequence(draw):
    shape = draw.shape(2)
    batch, time = draw.random.permutation(len(shape))[:2]
    lengths = draw.setting(
        draw.random.integers(0, shape[time] + 1, shape[batch]), draw.pick("int32", "int64"), 0.3
    )
    draw.emit(
        [data(draw, shape, FLOAT + INTEGERS), lengths],
        None,
        "ReverseSequence",
        seqDim=time,
        batchDim=batch,
    )


@generates("DEPTH_TO_SPACE", "SPACE_TO_DEPTH")
def blocks(draw):
    block, shape = draw.between(1, 3), [draw.between(1, 3) for _ in range(4)]
    shape = np.multiply(
        shape, (1, 1, 1, block**2) if draw.kind == "DEPTH_TO_SPACE" else (1, block, block, 1)
    )
    draw.emit([data(draw, shape)], None, draw.kind.title().replace("_", ""), blockSize=block)


@generates("SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND")
def batches(draw):
    blocks_ = [draw.between(1, 3) for _ in range(draw.between(1, 2))]
    ends, counts = (
        [[draw.between(0, 1) for _ in range(2)] for _ in blocks_],
        [draw.between(3, 5) for _ in blocks_],
    )
    shape = [draw.between(1, 2), *(np.multiply(counts, blocks_) - np.sum(ends, 1)), draw.size()]
    if draw.kind == "BATCH_TO_SPACE_ND":
        shape = [shape[0] * np.prod(blocks_), *counts, shape[-1]]
    draw.emit([data(draw, shape), draw.setting(blocks_), draw.setting(ends, constant=0.85)])


@generates("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
def resize(draw):
    shape = [draw.between(1, 2), draw.size(), draw.size(), draw.size()]
    if draw.kind == "RESIZE_BILINEAR":
        draw.forms(*BYTES)
        x, draw.tolerance.absolute = draw.given(draw.values(shape, tame=True)), 10
        # Far along an axis, the delegate rounds a position otherwise than LiteRT's own kernel.
        draw.delegates = draw.is_integer or max(shape[1:3]) < 256
    else:
        x = data(draw, shape, BYTES)
    corners, centres = draw.pick((False, False), (True, False), (False, True))
    size = draw.setting(
        [draw.between(1, 20) for _ in range(2)], constant=1 if draw.is_integer else 0.85
    )
    draw.emit(
        [x, size],
        None,
        draw.kind.title().replace("_", ""),
        alignCorners=corners,
        halfPixelCenters=centres,
    )


def indices_into(draw, sizes, shape, kinds=("int32", "int64")):
    """Adds indices into some axes, often at their ends. Now and then, one lies outside."""
    kind, sizes = draw.pick(*kinds), np.asarray(sizes)
    indices = np.where(
        draw.random.random(shape) < 0.3, sizes - 1, draw.random.integers(0, sizes, shape)
    ).astype(kind)
    if draw.chance(0.12):
        indices.reshape(-1)[-1], draw.must_fail = (
            draw.pick(sizes.ravel()[-1], -1, np.iinfo(kind).max),
            True,
        )
    return draw.setting(indices, kind, 0.25)


@generates("GATHER")
def gather(draw):
    shape = draw.shape()
    axis = draw.between(0, len(shape) - 1)
    batch = draw.between(0, axis) if draw.chance(0.4) else 0
    own = shape[:batch] + draw.shape(0, 2)
    indices = indices_into(draw, shape[axis], own, ("int32", "int64", "int16"))
    batch -= len(own) * (batch < len(own) and draw.chance(0.3))
    draw.emit(
        [data(draw, shape, constant=0.4), indices],
        None,
        "Gather",
        axis=axis - len(shape) * draw.chance(),
        batchDims=batch,
    )


@generates("GATHER_ND", "SCATTER_ND")
def by_coordinates(draw):
    shape, own = draw.shape(), draw.shape(1, 2)
    depth = draw.between(1, len(shape))
    indices = indices_into(draw, shape[:depth], [*own, depth], ["int32"])
    if draw.kind == "GATHER_ND":
        draw.emit([data(draw, shape, constant=0.4), indices])
        return
    draw.forms(*FLOAT, *INTEGERS)
    draw.tolerance.absolute = 5
    draw.emit(
        [
            indices,
            draw.given(draw.values(own + shape[depth:], tame=True)),
            draw.setting(shape, constant=_RARELY),
        ]
    )


@generates("DYNAMIC_UPDATE_SLICE")
def update_slice(draw):
    shape = draw.shape()
    x = data(draw, shape, (*FLOAT, "int8", *INTEGERS, "plain bool"))
    update = draw.given(draw.values([draw.pick(size, draw.between(1, size)) for size in shape]))
    starts = [
        draw.pick(draw.between(0, size), draw.between(0, size), -5, 2**31 - 1) for size in shape
    ]
    draw.emit([x, update, draw.setting(starts, draw.pick("int32", "int64"), 0.3)])


@generates("ONE_HOT")
def one_hot(draw):
    shape, depth = draw.shape(0, 3), draw.size()
    indices = draw.setting(
        draw.random.integers(-2, depth + 2, shape), draw.pick("int32", "int64"), 0.1
    )
    on, off = data(draw, [], FLOAT + INTEGERS, 0.7), draw.given(draw.values([]), 0.7)
    draw.emit(
        [indices, draw.setting(depth, constant=_RARELY), on, off],
        None,
        "OneHot",
        axis=draw.between(-1, len(shape)),
    )


@generates("TOPK_V2")
def top_k(draw):
    draw.forms(*BYTES, *INTEGERS)
    shape, draw.tolerance.steps = draw.shape(), 0
    inputs = [
        draw.given(draw.values(shape, specials=False)),
        draw.setting(draw.between(1, shape[-1]), constant=_RARELY),
    ]
    draw.emit(inputs, [draw.activation(), draw.tensor("int32")])


@generates("UNIQUE")
def unique(draw):
    draw.forms("float", *INTEGERS)
    x = draw.given(draw.random.integers(-2, 5, draw.size()).astype(draw.dtype))
    draw.emit([x], [draw.activation(), draw.tensor("int32")], "Unique", idxOutType=2)


@generates("WHERE")
def where(draw):
    draw.forms("plain bool", "plain bool", "float", "plain int32")
    x = draw.values(draw.shape())
    x.reshape(-1)[draw.random.random(x.size) < 0.5] = 0
    x.reshape(-1)[-1] = 1
    draw.emit([draw.given(x)], draw.tensor("int64"))
