"""Operators that read or write at indices, or that find indices."""

from hoistcheck.frontend.tflite.calls import Call, Row
from hoistcheck.lowering import building, indexing, moves, readback, scalars, sorting
from hoistcheck.lowering.casts import cast
from hoistcheck.lowering.elements import BOOL, I64, INDEX, element_of
from hoistcheck.lowering.reductions import converted
from hoistcheck.lowering.scalars import Scalar
from hoistcheck.lowering.structured import full
from hoistcheck.lowering.tensors import Tensor


def _gather(call: Call) -> list[Tensor]:
    batch = call.option("batchDims")
    batch += call[1].rank * (batch < 0)
    return call.moved(
        lambda x: indexing.gather(x, call[1], call.option("axis"), batch, wraps=False), 0
    )


def _scatter(call: Call) -> Tensor:
    """Updates at the same place are added up."""
    zeros = full(call.sizes(2, "shape"), 0, call.real(1).element)
    combine = Scalar.__or__ if zeros.element == BOOL else Scalar.__add__
    return call.result(indexing.scatter_nd(zeros, call[0], call.real(1), combine, wraps=False))


def _update_slice(call: Call) -> list[Tensor]:
    """A start is moved as far as it takes for the update to fit."""

    def update(x: Tensor, new: Tensor) -> Tensor:
        starts = moves.with_shape(call[2], [x.rank])
        rooms = [
            whole - size
            for whole, size in zip(x.shape, new.require_rank(x.rank).shape, strict=True)
        ]

        def corner(*_: Scalar) -> list[Scalar]:
            given = (cast(scalars.element_at(starts, [axis]), I64) for axis in range(x.rank))
            return [
                cast(start.clamp(0, room), INDEX) if room != 0 else scalars.index(0)
                for start, room in zip(given, rooms, strict=True)
            ]

        return indexing.overwrite(x, new, corner)

    return call.moved(update, 0, 1)


def _one_hot(call: Call) -> list[Tensor]:
    depth = readback.read_one(call[1], "depth")
    return call.moved(
        lambda on, off: building.one_hot(call[0], depth, call.option("axis"), off, on, wraps=False),
        2,
        3,
    )


def _top_k(call: Call) -> list[Tensor]:
    values, places = sorting.top_k(call[0], readback.read_one(call[1], "k"), -1, largest=True)
    return [values, converted(places, element_of(call.operator.outputs[-1].dtype))]


def _unique(call: Call) -> list[Tensor]:
    found = sorting.distinct(moves.unsqueeze(call[0].require_rank(1), 1), in_order=False)
    return [
        indexing.gather(call[0], found.firsts, 0),
        converted(found.inverse, element_of(call.operator.outputs[-1].dtype)),
    ]


ROWS = {
    "DYNAMIC_UPDATE_SLICE": Row(_update_slice),
    "EMBEDDING_LOOKUP": Row(
        lambda call: call.moved(lambda x: indexing.gather(x, call[0], 0, wraps=False), 1)
    ),
    "GATHER": Row(_gather),
    "GATHER_ND": Row(
        lambda call: call.moved(lambda x: indexing.gather_nd(x, call[1], wraps=False), 0)
    ),
    "ONE_HOT": Row(_one_hot),
    "SCATTER_ND": Row(_scatter),
    "TOPK_V2": Row(_top_k),
    "UNIQUE": Row(_unique),
    "WHERE": Row(lambda call: sorting.coordinates(sorting.true_positions(call[0]), call[0].shape)),
}
