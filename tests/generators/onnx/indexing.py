"""Generators of the operators that read or write at indices, or that find indices."""

import numpy as np

from tests.frontend.onnx.support import TYPES
from tests.generators.onnx.drawing import ANY, FLOATS, NUMBERS, generates
from tests.generators.onnx.moves import data


def indices_into(draw, sizes, shape, kind="s64", *, wraps=True):
    """Returns indices into some axes, often at their ends. Now and then, one lies outside."""
    sizes = np.asarray(sizes)
    low = -sizes * wraps
    inside, ends = (
        draw.rng.integers(low, sizes, shape),
        np.where(draw.rng.random(shape) < 0.5, low, sizes - 1),
    )
    return spoilt(
        draw, np.where(draw.rng.random(shape) < 0.3, ends, inside).astype(TYPES[kind]), sizes
    )


def spoilt(draw, indices, sizes):
    if indices.size and draw.chance(0.12):
        size, limits = int(np.ravel(sizes)[-1]), np.iinfo(indices.dtype)
        indices.reshape(-1)[-1] = draw.pick(
            size, -size - 1, limits.max, limits.min, limits.max // 2 + 1
        )
        draw.must_fail = True
    return indices


@generates("Gather")
def gather(draw):
    shape = draw.shape(1, least=1)
    axis = draw.axis(len(shape))
    indices = indices_into(draw, shape[axis], draw.shape(0, 2), draw.pick("s32", "s64"))
    draw.emit(data(draw, shape, constant=0.4), draw.given(indices, 0.3), axis=axis)


@generates("GatherElements")
def gather_elements(draw):
    shape = draw.shape(1, least=1)
    axis, own = draw.axis(len(shape)), [draw.between(1, size) for size in shape]
    own[axis] = draw.size()
    indices = indices_into(draw, shape[axis], own, draw.pick("s32", "s64"))
    draw.emit(data(draw, shape, constant=0.3), draw.given(indices, 0.3), axis=axis)


@generates("GatherND")
def gather_nd(draw):
    shape = draw.shape(1, least=1)
    batch = draw.between(0, len(shape) - 1) if draw.opset >= 12 and draw.chance(0.4) else 0
    depth = draw.between(1, len(shape) - batch)
    indices = indices_into(
        draw, shape[batch : batch + depth], [*shape[:batch], *draw.shape(0, 2), depth]
    )
    draw.emit(
        data(draw, shape, constant=0.3),
        draw.given(indices, 0.3, fixed=[-1]),
        batch_dims=batch or None,
    )


def _reduction(draw):
    names = ("none", "add", "mul", "max", "min")[
        : 1 + 2 * (draw.opset >= 16) + 2 * (draw.opset >= 18)
    ]
    name = draw.pick(*names)
    draw.tolerance.absolute = 3 * (name == "add")
    return (
        (None, ANY, draw.hostile)
        if name == "none"
        else (name, ("f32", "f64", "s32", "s64"), draw.tame)
    )


@generates("Scatter", "ScatterElements")
def scatter_elements(draw):
    draw.opsets(9, 10) if draw.op_type == "Scatter" else None
    reduction, kinds, make = _reduction(draw)
    shape, kind = draw.shape(1, least=1), draw.kind(kinds)
    axis, own = draw.axis(len(shape)), [draw.between(1, size) for size in shape]
    indices = indices_into(draw, shape[axis], own, draw.pick("s32", "s64"))
    draw.emit(
        draw.given(make(kind, shape), 0.3),
        draw.given(indices, 0.3),
        draw.given(make(kind, own)),
        axis=axis,
        reduction=reduction,
    )


@generates("ScatterND")
def scatter_nd(draw):
    reduction, kinds, make = _reduction(draw)
    shape, kind, own = draw.shape(1, least=1), draw.kind(kinds), draw.shape(0, 2)
    depth = draw.between(1, len(shape))
    indices = draw.given(indices_into(draw, shape[:depth], [*own, depth]), 0.3, fixed=[-1])
    draw.emit(
        draw.given(make(kind, shape), 0.3),
        indices,
        draw.given(make(kind, own + shape[depth:])),
        reduction=reduction,
    )


@generates("TensorScatter")
def tensor_scatter(draw):
    shape, kind, mode = (
        draw.shape(2, least=1),
        draw.pick("f32", "f16", "s8"),
        draw.pick("linear", "circular"),
    )
    axis = draw.between(1, len(shape) - 1)
    own = [
        draw.between(1 - draw.may_be_empty, size) if n == axis else size
        for n, size in enumerate(shape)
    ]
    starts = draw.rng.integers(
        0, shape[axis] * 3 if mode == "circular" else shape[axis] - own[axis] + 1, shape[0]
    )
    if mode == "linear" and own[axis] and draw.chance(0.15):
        starts[-1], draw.must_fail = draw.pick(-1, shape[axis] - own[axis] + 1, 2**62), True
    given = draw.given(starts, 0.2) if draw.must_fail or draw.chance(0.8) else None
    draw.emit(
        data(draw, shape, [kind]),
        data(draw, own, [kind]),
        given,
        axis=axis - len(shape) * draw.chance(),
        mode=mode,
    )


@generates("OneHot")
def one_hot(draw):
    draw.opsets(11)
    shape, depth = draw.shape(1, 3), draw.size(1)
    kind, depth_kind, value_kind = draw.pick(
        ("s64", "s64", "s64"), ("s64", "s64", "f32"), ("s32", "f32", "f32"), ("f32", "f32", "f32")
    )
    indices = draw.rng.integers(-depth - 2, depth + 2, shape).astype(TYPES[kind])
    values = draw.setting(draw.tame(value_kind, 2), value_kind)
    draw.emit(
        draw.given(indices),
        draw.setting(depth, depth_kind),
        values,
        **draw.sometimes(axis=draw.axis(len(shape) + 1)),
    )


def sparse(draw, kind, shape):
    return np.where(
        draw.rng.random(shape) < draw.pick(0, 0.5, 0.5, 1), draw.hostile(kind, shape), 0
    ).astype(TYPES[kind])


@generates("NonZero")
def non_zero(draw):
    draw.emit(draw.given(sparse(draw, draw.pick("f32", "bool", "s32", "s64", "u8"), draw.shape(1))))


@generates("Compress")
def compress(draw):
    shape = draw.shape(1)
    axis = draw.axis(len(shape)) if draw.chance(0.7) else None
    length = draw.between(0, int(np.prod(shape)) if axis is None else shape[axis])
    draw.emit(data(draw, shape), draw.given(sparse(draw, "bool", [length]), 0.3), axis=axis)


@generates("TopK")
def top_k(draw):
    shape, kind = draw.shape(1, least=1), draw.kind((*FLOATS, "s32", "s64"))
    axis = draw.axis(len(shape))
    x, count = (
        draw.given(draw.hostile(kind, shape, specials=False)),
        draw.between(1 - draw.may_be_empty, shape[axis]),
    )
    if draw.opset < 10:
        draw.emit(x, count=2, k=max(count, 1), axis=axis)
        return
    draw.emit(
        x,
        draw.setting([count]),
        count=2,
        axis=axis,
        largest=draw.between(0, 1) if draw.opset >= 11 else None,
    )


@generates("Unique")
def unique(draw):
    shape, kind = draw.shape(1, 3, least=1), draw.pick("f32", "f64", "s64", "s8")
    x = draw.rng.integers(-1, draw.pick(1, 2, 9), shape).astype(TYPES[kind])
    draw.emit(
        draw.given(x),
        count=4,
        **draw.sometimes(axis=draw.axis(len(shape)), sorted=draw.between(0, 1)),
    )


@generates("NonMaxSuppression")
def suppression(draw):
    batch, classes, count = draw.between(1, 2), draw.between(1, 3), draw.pick(1, 5, 30)
    boxes, scores = (
        draw.rng.random((batch, count, 4), np.float32),
        draw.rng.random((batch, classes, count), np.float32),
    )
    most = draw.setting([draw.pick(0, 1, 3, 2**63 - 1)])
    least = draw.setting([draw.rng.random()], "f32") if draw.chance() else None
    overlap = draw.setting([draw.pick(0, 0.2, 0.5)], "f32")
    draw.emit(
        draw.given(boxes, fixed=[2]),
        draw.given(scores.round(draw.pick(1, 6))),
        most,
        overlap,
        least,
        **draw.sometimes(center_point_box=draw.between(0, 1)),
    )


@generates("TfIdfVectorizer")
def count_grams(draw):
    singles, pairs = (
        draw.rng.permutation(5)[:3],
        np.stack(divmod(draw.rng.permutation(25)[:4], 5), 1),
    )
    shortest = draw.between(1, 2)
    draw.emit(
        draw.given(
            draw.rng.integers(0, 5, [*draw.shape(0, 1, least=1), draw.size(1)]).astype(
                draw.pick("i4", "i8")
            )
        ),
        mode=draw.pick("TF", "IDF", "TFIDF"),
        min_gram_length=shortest,
        max_gram_length=draw.between(shortest, 2),
        max_skip_count=draw.between(0, 3),
        ngram_counts=[0, 3],
        ngram_indexes=draw.rng.permutation(7).tolist(),
        pool_int64s=[*singles.tolist(), *pairs.ravel().tolist()],
        **draw.sometimes(weights=draw.rng.random(7).tolist()),
    )


@generates(
    *("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMax", "ReduceMean"),
    *("ReduceMin", "ReduceProd", "ReduceSum", "ReduceSumSquare"),
)
def reduction(draw):
    name, is_extreme = draw.op_type, draw.op_type in ("ReduceMax", "ReduceMin")
    kind = draw.kind(ANY if is_extreme else FLOATS if "Log" in name else (*FLOATS, "s32", "s64"))
    shape = draw.shape(1, least=int(name == "ReduceMean" or draw.opset < 18))
    # Whether onnxruntime's extreme is NaN depends on where the NaN lies.
    x = draw.hostile(kind, shape, specials=False) if is_extreme else draw.tame(kind, shape)
    if name == "ReduceProd":
        x = np.clip(x, -1, 1) if kind not in FLOATS else (np.sign(x) + x / 50).astype(x.dtype)
    elif name == "ReduceLogSum":
        x = np.abs(x)
    elif name == "ReduceLogSumExp":
        x = x * x.dtype.type(draw.pick(1, 100))
    elif not is_extreme:
        x = draw.sprinkled(kind, shape)
    draw.tolerance.absolute, draw.tolerance.looser = 0 if is_extreme else max(x.size, 1) ** 0.5, 2
    axes, attributes = (
        draw.axes(len(shape)) if draw.chance(0.8) else None,
        draw.sometimes(keepdims=draw.between(0, 1)),
    )
    if draw.opset < (13 if name == "ReduceSum" else 18):
        draw.emit(draw.given(x), axes=axes, **attributes)
        return
    attributes |= draw.sometimes(noop_with_empty_axes=draw.between(0, 1))
    draw.emit(draw.given(x), axes and draw.setting(axes, constant=0.8), **attributes)


@generates("ArgMax", "ArgMin")
def position(draw):
    shape, kind = draw.shape(1, least=1), draw.kind(NUMBERS)
    attributes = draw.sometimes(axis=draw.axis(len(shape)), keepdims=draw.between(0, 1))
    last = draw.between(0, 1) if draw.opset >= 12 else None
    draw.emit(
        draw.given(draw.hostile(kind, shape, specials=False)), select_last_index=last, **attributes
    )


@generates("Softmax", "LogSoftmax", "Hardmax")
def softmax(draw):
    shape, kind = draw.shape(2, least=int(draw.op_type == "Hardmax")), draw.kind(FLOATS)
    x = draw.tame(kind, shape) * TYPES[kind](draw.pick(1, 1, 10, 1000))
    if draw.op_type == "Softmax" and draw.chance(0.3):
        x = np.where(draw.rng.random(shape) < 0.2, -1e4, x).astype(x.dtype)
    draw.tolerance.absolute, draw.tolerance.looser = 1 if draw.op_type == "LogSoftmax" else 1e-25, 3
    x, attributes = draw.given(x), draw.sometimes(axis=draw.axis(len(shape)))
    if draw.op_type == "Hardmax" and kind == "f64" and draw.opset < 13:
        # onnxruntime lacks this type, and the evaluator does not know the early meaning of `axis`.
        draw.instead(
            lambda: draw.op(
                "Cast", draw.op("Hardmax", draw.op("Cast", x, to=1), **attributes), to=11
            )
        )
    draw.emit(x, **attributes)


@generates("CumSum", "CumProd", "LogCumSumExp")
def running(draw):
    shape, kind = draw.shape(1), draw.kind(("f32", "f32", "f64", "s32", "s64"))
    x, axis = draw.given(draw.sprinkled(kind, shape)), draw.axis(len(shape))
    draw.tolerance.absolute = 3
    if draw.op_type == "LogCumSumExp":
        draw.emit(x, axis=axis)
        return
    flags = draw.sometimes(exclusive=draw.between(0, 1), reverse=draw.between(0, 1))
    draw.emit(x, draw.setting(axis, draw.pick("s32", "s64")), **flags)


@generates("Det")
def determinant(draw):
    size = draw.between(1, 5)
    x = draw.tame(draw.pick("f32", "f64"), [*draw.shape(0, 2, least=1), size, size])
    draw.tolerance.absolute = 2**size
    draw.emit(draw.given(np.where(draw.rng.random(x.shape) < 0.3, 0, x).astype(x.dtype)))
