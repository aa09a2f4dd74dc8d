"""Indices against NumPy's own reshapes and strides."""

from itertools import pairwise, product

import numpy as np
import pytest

from hoistcheck.expr.errors import UnsupportedError
from hoistcheck.expr.evaluation import evaluate
from hoistcheck.expr.indices import (
    ONE,
    ZERO,
    Axis,
    Index,
    Size,
    Symbol,
    flatten,
    logical_order,
    new_indices,
    unflatten,
)
from hoistcheck.expr.terms import Position

N, M = (Size(1, (Symbol(),)) for _ in range(2))
SHAPES = [(24,), (2, 12), (6, 4), (2, 3, 4), (4, 1, 6), (8, 3), (2, 2, 2, 3)]


def sizes(shape):
    return [Size(size) for size in shape]


def values(index, axes):
    return evaluate(Position(index), axes, None).reshape(-1).tolist()


def test_sizes_multiply_and_divide_whatever_their_symbols_are():
    assert len({N * 6 * M, M * N * Size(6)}) == 1
    assert (N * 6).over(N * 2) == Size(3)
    assert [(N * 6).over(each) for each in (Size(4), M, ZERO)] == [None] * 3
    assert (N * 0, (N * 2).static, Size(2).static) == (ZERO, None, 2)


@pytest.mark.parametrize(("after", "before"), list(product(SHAPES, SHAPES)))
def test_a_reshape_is_followed_exactly_if_its_strides_divide_each_other(after, before):
    indices = new_indices(sizes(after))
    found = unflatten(flatten(indices, sizes(after)), sizes(before))
    cuts = sorted({int(np.prod(shape[n:])) for shape in (after, before) for n in range(len(shape))})
    assert (found is not None) == all(b % a == 0 for a, b in pairwise(cuts))
    if found:
        expected = np.unravel_index(np.arange(24), before)
        for index, right in zip(found, expected, strict=True):
            assert values(index, logical_order(indices)) == right.tolist()


def test_what_was_said_of_an_axis_holds_for_its_parts():
    (index,) = new_indices([Size(12)])
    earlier = index * 5 + 1
    unflatten(index, sizes((3, 4)))
    assert [(axis.size.factor, stride.factor) for axis, stride in earlier.strides.items()] == [
        (4, 5),
        (3, 20),
    ]
    assert values(earlier, logical_order((index,))) == list(range(1, 61, 5))


def test_a_dynamic_axis_splits_by_a_static_size():
    (index,) = new_indices([N * 8])
    outer, inner = unflatten(index, [N, Size(8)])
    assert [[axis.size for axis in each.strides] for each in (outer, inner)] == [[N], [Size(8)]]


@pytest.mark.parametrize("shape", [[N, Size(8)], [Size(8), N], [N, N]])
def test_a_dynamic_axis_does_not_split_by_sizes_that_are_spelled_otherwise(shape):
    assert unflatten(new_indices([M])[0], shape) is None


def test_density_and_order():
    a, b, c = (Axis(Size(size)) for size in (2, 3, 4))
    index = Index.over([a, b, c])
    assert index.as_axes() == (a, b, c)
    assert [index.is_dense_over(axes) for axes in ([b, c], [c], [b], [c, b])] == [
        True,
        True,
        False,
        False,
    ]
    assert ((index + 1).as_axes(), (index * 2).as_axes()) == (None, None)


def test_a_diagonal_has_both_strides():
    axis = Axis(Size(5))
    diagonal = flatten([Index.over([axis])] * 2, sizes((5, 5)))
    assert values(diagonal, (axis,)) == np.arange(25).reshape(5, 5).diagonal().tolist()


def test_a_diagonal_of_dynamic_size_is_refused():
    with pytest.raises(UnsupportedError, match="diagonal"):
        flatten([Index.over([Axis(N)])] * 2, [N, N])
    assert flatten([Index.over([Axis(N)]), Index()], [N, ONE]).as_axes()
