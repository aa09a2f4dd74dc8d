"""Operators that read or write at indices, or that find indices."""

import numpy as np

from hoistcheck.frontend.onnx.nodes import Node, Row
from hoistcheck.lowering import (
    building,
    indexing,
    moves,
    readback,
    scalars,
    sizes,
    sorting,
    tensors,
)
from hoistcheck.lowering.casts import cast, widened
from hoistcheck.lowering.elements import F32, I32, I64, INDEX
from hoistcheck.lowering.errors import UnsupportedError
from hoistcheck.lowering.program import require, require_at_least
from hoistcheck.lowering.reductions import converted
from hoistcheck.lowering.scalars import Scalar, element_at, where
from hoistcheck.lowering.structured import Reduction, elementwise, full, generate, generic, position
from hoistcheck.lowering.tensors import Tensor

_COMBINERS = {
    "none": None,
    "add": Scalar.__add__,
    "mean": Scalar.__add__,
    "mul": Scalar.__mul__,
    "max": Scalar.max,
    "min": Scalar.min,
}


def _scatter(node: Node) -> Tensor:
    x, indices, updates = node[0], node[1], node[2]
    combine = node.choice("reduction", _COMBINERS, "none")

    def scattered(start: Tensor, given: Tensor) -> Tensor:
        def rounded(old: Scalar, new: Scalar) -> Scalar:
            return cast(combine(widened(old), widened(new)), old.element)

        if node.source.op_type == "ScatterND":
            return indexing.scatter_nd(start, indices, given, combine and rounded)
        return indexing.scatter_elements(
            start, indices, given, node.get("axis", 0), combine and rounded
        )

    if node.get("reduction") != "mean":
        return scattered(x, updates)
    if not x.element.is_float:
        raise UnsupportedError("it takes a mean of integers")
    sums = scattered(*(elementwise(widened, each) for each in (x, updates)))
    counts = scattered(full(x.shape, 1, sums.element), full(updates.shape, 1, sums.element))
    return elementwise(lambda total, count: cast(total / count, x.element), sums, counts)


def _tensor_scatter(node: Node) -> Tensor:
    cache, update, axis = node[0], node[1], node[0].axis(node.get("axis", -2))
    is_circular = node.choice("mode", {"linear": False, "circular": True}, "linear")
    room, length = cache.shape[axis], update.require_rank(cache.rank).shape[axis]
    moves.with_shape(update, (*cache.shape[:axis], length, *cache.shape[axis + 1 :]))
    starts = moves.with_shape(node.optional(2) or full(cache.shape[:1], 0, I64), cache.shape[:1])
    readback.require_each(
        lambda start: start >= 0 if is_circular else (start >= 0) & (start <= room - length),
        starts,
        cause="a write index lies outside the cache",
    )

    def corner(*at: Scalar) -> list[Scalar]:
        start = cast(element_at(starts, at[:1]), INDEX)
        if is_circular:
            start = start.max(0) % sizes.maximum(room, 1)
            start = where(at[axis] < start, start - room, start)
        return [start if n == axis else scalars.index(0) for n in range(cache.rank)]

    return indexing.overwrite(cache, update, corner)


def _one_hot(node: Node) -> Tensor:
    depth, values = readback.read_one(node[1], "depth"), moves.reshape(node[2], [2])
    require_at_least(depth, 1)
    off, on = moves.split(values, 0, [1, 1])
    return building.one_hot(node[0], depth, node.get("axis", -1), off, on, wraps=True)


def _non_zero(node: Node) -> Tensor:
    places = sorting.true_positions(node[0])
    if node[0].rank <= 1:
        return moves.unsqueeze(places, 0)
    return moves.transpose(sorting.coordinates(places, node[0].shape), [1, 0])


def _compress(node: Node) -> Tensor:
    axis = node.get("axis")
    x, axis = (moves.reshape(node[0], [node[0].count]), 0) if axis is None else (node[0], axis)
    wanted = moves.reshape(node[1], [node[1].count])
    wanted = moves.part(wanted, 0, 0, sizes.minimum(wanted.count, x.shape[x.axis(axis)]))
    return indexing.gather(x, sorting.true_positions(wanted), axis)


def _top_k(node: Node) -> list[Tensor]:
    node.ignore("sorted")
    count = node.sizes("k", 1) or []
    require(int(len(count) == 1), "its k must be one number")
    return list(
        sorting.top_k(node[0], count[0], node.get("axis", -1), largest=node.get("largest", 1))
    )


def _unique(node: Node) -> list[Tensor]:
    axis = node.get("axis")
    x, axis = (moves.reshape(node[0], [node[0].count]), 0) if axis is None else (node[0], axis)
    rows = moves.flatten(moves.move_axis(x, axis, 0), 1)
    found = sorting.distinct(rows, in_order=node.get("sorted", 1))
    return [indexing.gather(x, found.firsts, axis), found.firsts, found.inverse, found.counts]


def _suppression(node: Node) -> Tensor:
    boxes, is_centred = node[0].require_rank(3), node.get("center_point_box", 0)
    moves.with_shape(boxes, (*boxes.shape[:2], 4))
    most = 0 if node.optional(2) is None else readback.read_one(node[2], "most boxes")

    def corner(batch: Scalar, box: Scalar, number: Scalar) -> Scalar:
        a, b = (element_at(boxes, [batch, box, number % 2 + offset]) for offset in (0, 2))
        a, b = (a - b / 2, a + b / 2) if is_centred else (a.min(b), a.max(b))
        return where(number < 2, a, b)

    overlap = moves.reshape(node.optional(3) or tensors.constant(0, F32), [1])
    readback.require_each(
        lambda x: (x >= 0) & (x <= 1), overlap, cause="its iou_threshold lies outside 0 to 1"
    )
    least = node.optional(4)
    least = least and moves.reshape(least, [1])
    return sorting.suppress_overlaps(generate(boxes.shape, corner), node[1], most, overlap, least)


def _count_grams(node: Node) -> Tensor:
    if node.get("pool_strings"):
        raise UnsupportedError("IREE lacks the type string")
    x = converted(node[0].require_rank(1, 2), I64)
    rows = x if x.rank == 2 else moves.unsqueeze(x, 0)
    pool, targets = node.required("pool_int64s"), np.array(node.required("ngram_indexes"))
    mode = node.choice("mode", ("TF", "IDF", "TFIDF"), None)
    lengths = range(node.required("min_gram_length"), node.required("max_gram_length") + 1)
    starts, skips = [*node.required("ngram_counts"), len(pool)], node.required("max_skip_count") + 1
    counts, first = full((rows.shape[0], int(targets.max()) + 1), 0, I32), 0
    for length in range(1, len(starts)):
        grams = np.reshape(pool[starts[length - 1] : starts[length]], (-1, length)).astype(np.int64)
        if length in lengths and len(grams):
            found = _occurrences(rows, tensors.constant(grams), 1 if length == 1 else skips)
            places = moves.expand(
                tensors.constant(targets[first : first + len(grams)]), found.shape
            )
            counts = indexing.scatter_elements(counts, places, found, 1, Scalar.__add__)
        first += len(grams)
    listed, by_column = node.get("weights"), np.ones(targets.max() + 1, np.float32)
    if listed and mode != "TF":
        by_column[targets] = listed[: len(targets)]
    weights = tensors.constant(by_column)
    found = elementwise(
        lambda n, by: cast(n.min(1) if mode == "IDF" else n, F32) * by, counts, weights
    )
    return found if x.rank == 2 else moves.squeeze(found, 0)


def _occurrences(rows: Tensor, grams: Tensor, skips: int) -> Tensor:
    (count, length), size = tensors.fixed(grams.shape), rows.shape[1]

    def matches() -> Scalar:
        row, gram, step, start = position(0), position(1), position(2) + 1, position(3)
        found = start + step * (length - 1) < size
        for n in range(length):
            token = element_at(rows, [row, (start + step * n).min(size - 1)])
            found = found & token.equals(element_at(grams, [gram, n]))
        return cast(found, I32)

    return generic((rows.shape[0], count), [], matches, Reduction((skips, size), Scalar.__add__, 0))


ROWS = {
    "Compress": Row(_compress),
    "Gather": Row(lambda node: indexing.gather(node[0], node[1], node.get("axis", 0))),
    "GatherElements": Row(
        lambda node: indexing.gather_elements(node[0], node[1], node.get("axis", 0))
    ),
    "GatherND": Row(lambda node: indexing.gather_nd(node[0], node[1], node.get("batch_dims", 0))),
    "NonMaxSuppression": Row(_suppression),
    "NonZero": Row(_non_zero),
    "OneHot": Row(_one_hot),
    "Scatter": Row(_scatter),
    "ScatterElements": Row(_scatter, "a mean of integers"),
    "ScatterND": Row(_scatter, "a mean of integers"),
    "TensorScatter": Row(_tensor_scatter),
    "TfIdfVectorizer": Row(_count_grams, "strings"),
    "TopK": Row(_top_k),
    "Unique": Row(_unique),
}
