"""Recognises attention that is spelled out: a matmul, a softmax along its columns, and a matmul."""

from collections.abc import Mapping
from dataclasses import dataclass

from hoistcheck.codegen.attention import DOT
from hoistcheck.expr.errors import UnsupportedError
from hoistcheck.expr.indices import Axes, Index, Indices, extent, flatten
from hoistcheck.expr.terms import (
    Apply,
    Constant,
    Load,
    Reduce,
    Term,
    arith,
    compare,
    free_axes,
    is_same_along,
    substitute,
    subterms,
)
from hoistcheck.fusion.grouping import MOST_OPS, Group, is_elementwise, is_reduction, readers
from hoistcheck.fusion.launches import Kernels
from hoistcheck.ir.graph import Op
from hoistcheck.lifting.contractions import as_contraction
from hoistcheck.lifting.gemm_view import GemmView, Loop, as_gemm, axes_along
from hoistcheck.lifting.reading import Reader
from hoistcheck.lifting.tensors import Tensors
from hoistcheck.lifting.views import is_view

_MAXIMA = ("arith.maximumf", "arith.maxnumf")


@dataclass(frozen=True)
class Scores:
    """A matmul and the ops that follow it, which hold a reduction. `readers` read their results."""

    ops: tuple[Op, ...]
    readers: tuple[Op, ...]


@dataclass(frozen=True)
class Softmax:
    """The input of attention's second matmul."""

    scoring: GemmView
    """The first matmul, with the keys as its weight."""
    along: Mapping[Loop, Index]
    score: Term
    hides_nan: bool
    """Whether a row of NaN, as from a query that sees no key, becomes zeros."""


def scores_from(tensors: Tensors, scoring: Op) -> Scores | None:
    ops, ends = [scoring], list[Op]()
    for op in ops:
        for reader in (each for each in readers(op.results[0]) if each not in ops + ends):
            computes = is_elementwise(tensors, reader) or is_reduction(tensors, reader)
            fits = reader.handle.block == scoring.handle.block and len(ops) < MOST_OPS
            (ops if fits and (computes or is_view(reader)) else ends).append(reader)
    if not any(is_reduction(tensors, op) for op in ops):
        return None
    return Scores(tuple(sorted(ops, key=lambda op: op.position)), tuple(ends))


def as_mixing(tensors: Tensors, scores: Scores, op: Op) -> GemmView:
    """Returns attention's second matmul, with the values as its weight."""
    reads = [each.op in scores.ops for each in op.operands]
    if scores.readers != (op,) or sum(reads) > 1 or op.handle.block != scores.ops[0].handle.block:
        raise UnsupportedError("something else reads its scores")
    return as_gemm(tensors, as_contraction(op, 1 if reads[0] else 0))


def read_softmax(
    kernels: Kernels, scores: Scores, mixing: GemmView, along: Mapping[Loop, Index]
) -> Softmax:
    """Raises UnsupportedError unless one kernel can do the scores and both matmuls."""
    tensors, first = kernels.tensors, scores.ops[0]
    positions: dict[Term, Indices] = {}

    def dot_at(position: Indices) -> Term:
        node = first.results[0]
        load = Load(tensors.buffer(node), flatten(position, tensors.shapes.of(node)))
        positions[load] = position
        start = reader.element(first.operands[-1], position)
        return load if _is_zero(start) else arith("addf", load, start)

    group = Group(scores.ops[1:])
    reader = group.reader(kernels, (), {first.results[0]: dot_at}, inlines=False)
    weight = mixing.input_term(reader, reader.element(mixing.input, mixing.input_indices(along)))
    shown = _without_guard(group.checked(tensors, weight))
    keys, rows = axes_along(along, mixing.channels), axes_along(along, mixing.rows)
    score = _argument_of_softmax(shown, keys)
    dots = [part for part in subterms(score) if part in positions]
    if len(dots) != 1 or any(isinstance(part, Reduce) for part in subterms(score)):
        raise UnsupportedError("a score depends on more than its own query and key")
    for operand in (1, 0):
        scoring = as_gemm(tensors, as_contraction(first, operand))
        at = scoring.positions_of(positions[dots[0]])
        key = group.checked(tensors, scoring.weight_term(Reader.of_operands(tensors), at))
        query_axes = {axis for index in scoring.input_indices(at) for axis in index.strides}
        if free_axes(key).isdisjoint(rows) and query_axes.isdisjoint(keys):
            break
    else:
        raise UnsupportedError("its first matmul does not pair each query with each key")
    group.checked(tensors, mixing.weight_term(Reader.of_operands(tensors), along))
    if any(view.is_integer or view.windows for view in (scoring, mixing)):
        raise UnsupportedError("its matmuls are not both in f32")
    if not extent(axes_along(along, mixing.columns)).static:
        raise UnsupportedError("its values have a dynamic number of channels")
    return Softmax(scoring, at, substitute(score, {dots[0]: DOT}), shown is not weight)


def _is_zero(term: Term) -> bool:
    return isinstance(term, Constant) and term.number == 0


def _reduces(total: Reduce, term: Term, axes: Axes) -> bool:
    return is_same_along(total.body, total.axes, term, axes)


def _without_guard(term: Term) -> Term:
    """Returns `x` of `0 if x is NaN else x`."""
    match term:
        case Apply("arith.select", (Apply("arith.cmpf", (a, b)) as test, zero, x)):
            is_nan = test.attributes in (compare(each, a, b).attributes for each in ("une", "uno"))
            return x if is_nan and a is b is x and _is_zero(zero) else term
    return term


def _argument_of_softmax(term: Term, keys: Axes) -> Term:
    """Returns `s` of `exp(s - max(s)) / sum(exp(s - max(s)))`."""
    match term:
        case Apply("arith.divf", (power, Reduce("arith.addf") as total), "f32"):
            is_sum = _is_zero(total.start) and _reduces(total, power, keys)
            match power:
                case Apply("math.exp", (Apply("arith.subf", (score, Reduce() as largest)),)):
                    if is_sum and largest.combine in _MAXIMA and _reduces(largest, score, keys):
                        return score
    raise UnsupportedError("what lies between its matmuls does not end in a softmax in f32")
