"""A sparse constant's elements in their places. The kernels read only dense weights."""

from math import prod
from typing import Any

import numpy as np
from ai_edge_litert.schema_py_generated import DimensionType
from numpy.typing import NDArray

_MOST_ELEMENTS = 2**31


def densified(
    raw: NDArray[np.uint8], dtype: np.dtype[Any], shape: list[int], sparsity: Any
) -> NDArray[Any]:
    """Raises ValueError or IndexError if the tables do not fit the shape.

    An axis may be cut into blocks, whose inner parts are further axes after the tensor's own. The
    axes are walked in `traversalOrder`, and each level is dense or in compressed rows.
    """
    order, levels = list(map(int, sparsity.traversalOrder)), sparsity.dimMetadata
    if prod(shape) > _MOST_ELEMENTS or len(order) != len(levels):
        raise ValueError
    places: dict[int, NDArray[np.int64]] = {}
    count = 1
    for axis, level in zip(order, levels, strict=True):
        if level.format == DimensionType.DENSE:
            if count * level.denseSize > prod(shape):
                raise ValueError
            children, own = (
                np.full(count, level.denseSize),
                np.tile(np.arange(level.denseSize), count),
            )
        else:
            children = np.diff(np.asarray(level.arraySegments.values, np.int64))
            own = np.asarray(level.arrayIndices.values, np.int64).ravel()
        if children.sum() != own.size:
            raise ValueError
        places = {each: np.repeat(found, children) for each, found in places.items()} | {axis: own}
        count = own.size
    blocked = () if sparsity.blockMap is None else map(int, sparsity.blockMap)
    for inner, axis in enumerate(blocked, len(shape)):
        places[axis] = places[axis] * levels[order.index(inner)].denseSize + places[inner]
    dense = np.zeros(shape, dtype)
    dense[tuple(places[axis] for axis in range(len(shape)))] = np.frombuffer(raw, dtype, count)
    return dense
