"""Operators that combine the elements along axes."""

from collections.abc import Callable, Sequence
from functools import partial

from hoistcheck.frontend.onnx.nodes import Node, Row
from hoistcheck.frontend.onnx.rows import axes as named_axes
from hoistcheck.lowering import maths, moves, readback, reductions, sizes, sorting, tensors
from hoistcheck.lowering.casts import cast
from hoistcheck.lowering.elements import F64, I64
from hoistcheck.lowering.reductions import converted, wide
from hoistcheck.lowering.scalars import Scalar, where
from hoistcheck.lowering.structured import Formula, elementwise, generic, position
from hoistcheck.lowering.tensors import Tensor

Reduce = Callable[[Tensor, Sequence[int]], Tensor]
"""It keeps the axes, with a size of 1."""


def _reduction(reduce: Reduce) -> Row:
    def lower(node: Node) -> Tensor:
        x, axes = node[0], node.sizes("axes", 1)
        if not node.get("noop_with_empty_axes"):
            axes = axes or list(range(x.rank))
        marks = named_axes.marks(axes or [], x.rank, distinct=not tensors.is_fixed(axes or []))
        kept = [
            sizes.select(is_reduced, 1, size)
            for is_reduced, size in zip(marks, x.shape, strict=True)
        ]
        if tensors.is_fixed(marks):
            count, found = (
                sum(tensors.fixed(marks)),
                reduce(x, [n for n in range(x.rank) if marks[n] == 1]),
            )
        else:
            # Each axis becomes two, of which the second is reduced, and one has a size of 1.
            gone = [
                sizes.select(is_reduced, size, 1)
                for is_reduced, size in zip(marks, x.shape, strict=True)
            ]
            doubled = moves.reshape(
                x, [size for pair in zip(kept, gone, strict=True) for size in pair]
            )
            count, found = len(axes or []), reduce(doubled, range(1, doubled.rank, 2))
        found = converted(found, x.element)
        return moves.reshape(
            found, kept if node.get("keepdims", 1) else named_axes.without(kept, marks, count)
        )

    return Row(lower)


def _real(x: Tensor) -> Tensor:
    return wide(x) if x.element.is_float else converted(x, F64)


def _sum_of(before: Formula, after: Formula | None = None) -> Row:
    def reduce(x: Tensor, axes: Sequence[int]) -> Tensor:
        total = reductions.total(elementwise(before, wide(x) if after is None else _real(x)), axes)
        return total if after is None else elementwise(after, total)

    return _reduction(reduce)


def _position(node: Node, *, largest: bool) -> Tensor:
    axis, last = node[0].axis(node.get("axis", 0)), node.get("select_last_index", 0)
    found = reductions.position_of_extreme(node[0], axis, largest=largest, last=last)
    return moves.unsqueeze(found, axis) if node.get("keepdims", 1) else found


def _along_rows(function: Callable[[Tensor, int], Tensor]) -> Row:
    """Before opset 13, these ran over all the axes from `axis` on."""

    def lower(node: Node) -> Tensor:
        x = node[0]
        axis = x.axis(node.get("axis", -1 if node.opset >= 13 else min(1, x.rank - 1)))
        if node.opset >= 13 or axis == x.rank - 1:
            return function(x, axis)
        return moves.reshape(function(moves.flatten(x, axis), 1), x.shape)

    return Row(lower)


def _hard_max(x: Tensor, axis: int) -> Tensor:
    if x.is_empty:
        return x
    places = reductions.position_of_extreme(x, axis, largest=True)
    others = [loop for loop in range(x.rank) if loop != axis]
    return generic(
        x.shape,
        [(places, others)],
        lambda at: cast(at.equals(cast(position(axis), I64)), x.element),
    )


def _running(combine: Callable[[Scalar, Scalar], Scalar], start: float) -> Row:
    def lower(node: Node) -> Tensor:
        x, axis = node[0], readback.read_one(node[1], "axis")
        source, axis = (x, axis) if isinstance(axis, int) else (named_axes.around(x, axis), 1)
        settings = {"exclusive": node.get("exclusive", 0), "backwards": node.get("reverse", 0)}
        return moves.reshape(sorting.scan(source, axis, combine, start, **settings), x.shape)

    return Row(lower)


def _log_add_exp(a: Scalar, b: Scalar) -> Scalar:
    distance = where(a.equals(b), 0, abs(a - b))
    return a.max(b) + maths.log1p(maths.exp(-distance))


ROWS = {
    "ArgMax": Row(partial(_position, largest=True)),
    "ArgMin": Row(partial(_position, largest=False)),
    "CumProd": _running(Scalar.__mul__, 1),
    "CumSum": _running(Scalar.__add__, 0),
    "Det": Row(lambda node: sorting.determinant(node[0])),
    "Hardmax": _along_rows(_hard_max),
    "LogCumSumExp": Row(lambda node: sorting.scan(node[0], node.get("axis", -1), _log_add_exp, 0)),
    "LogSoftmax": _along_rows(reductions.log_softmax),
    "ReduceL1": _sum_of(abs),
    "ReduceL2": _sum_of(lambda x: x * x, maths.sqrt),
    "ReduceLogSum": _sum_of(lambda x: x, maths.log),
    "ReduceLogSumExp": _reduction(lambda x, axes: reductions.log_sum_exp(_real(x), axes)),
    "ReduceMax": _reduction(partial(reductions.extreme, largest=True)),
    "ReduceMean": _reduction(reductions.mean),
    "ReduceMin": _reduction(partial(reductions.extreme, largest=False)),
    "ReduceProd": _reduction(reductions.product),
    "ReduceSum": _reduction(reductions.total),
    "ReduceSumSquare": _sum_of(lambda x: x * x),
    "Softmax": _along_rows(reductions.softmax),
}
