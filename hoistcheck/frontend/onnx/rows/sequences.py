"""Sequences and optional values, which exist only at compile time: as a tuple, and as None."""

from hoistcheck.frontend.onnx.nodes import Node, Row, Value
from hoistcheck.lowering import moves, readback, sizes, tensors
from hoistcheck.lowering.errors import MisfitError, UnsupportedError
from hoistcheck.lowering.tensors import Tensor

_LONGEST = 4096
_VARYING = "a length or a position that only a call can tell"


def _sequence(node: Node, index: int = 0) -> tuple[Tensor, ...]:
    found = node.value(index)
    if not isinstance(found, tuple):
        raise MisfitError(f"its input {index} is no sequence")
    return found


def _position(node: Node, index: int, default: int, *, spare: int = 0) -> int:
    length = len(_sequence(node))
    place = default if node.optional(index) is None else readback.read_one(node[index], "position")
    if not isinstance(place, int):
        raise UnsupportedError(f"it has {_VARYING}")
    if not -length <= place < length + spare:
        raise MisfitError(f"position {place} is outside a sequence of {length}")
    return place + length if place < 0 else place


def _insert(node: Node) -> list[Value]:
    parts = _sequence(node)
    place = _position(node, 2, len(parts), spare=1)
    return [(*parts[:place], node[1], *parts[place:])]


def _erase(node: Node) -> list[Value]:
    parts, place = _sequence(node), _position(node, 1, -1)
    return [parts[:place] + parts[place + 1 :]]


def _split(node: Node) -> list[Value]:
    x, axis, given, keeps = (
        node[0],
        node[0].axis(node.get("axis", 0)),
        node.optional(1),
        node.get("keepdims", 1),
    )
    lengths = [1] if given is None else readback.read(given, "lengths")
    if given is None or given.rank == 0:
        (each,), size = lengths, x.shape[axis]
        if not isinstance(each, int) or not isinstance(size, int) or size > _LONGEST * max(each, 1):
            raise UnsupportedError(f"it has {_VARYING}")
        if each < 1:
            raise MisfitError(f"it splits into parts of {each}")
        lengths = [sizes.minimum(each, size - start) for start in range(0, size, each)]
    parts = moves.split(x, axis, lengths)
    return [
        tuple(
            parts if keeps or given is not None else (moves.squeeze(each, axis) for each in parts)
        )
    ]


def _join(node: Node) -> Tensor:
    if not (parts := _sequence(node)):
        raise MisfitError("its sequence is empty")
    return (moves.stack if node.get("new_axis", 0) else moves.concatenate)(
        parts, node.required("axis")
    )


def _map(node: Node) -> list[Value]:
    body, length = node.required("body"), len(_sequence(node))
    given = [node.value(index) for index in range(len(node.values))]
    if any(isinstance(each, tuple) and len(each) != length for each in given):
        raise MisfitError("its sequences differ in length")
    runs = [
        node.scope.run(body, [e[n] if isinstance(e, tuple) else e for e in given])
        for n in range(length)
    ]
    return [
        tuple(x for run in runs if isinstance(x := run[n], Tensor))
        for n in range(len(body.outputs))
    ]


def _empty(node: Node) -> list[Value]:
    node.ignore("dtype")
    return [()]


def _optional(node: Node) -> list[Value]:
    node.ignore("type")
    return [node.value(0)]


def _contents(node: Node) -> list[Value]:
    if node.value(0) is None:
        raise MisfitError("its input is empty")
    return [node.value(0)]


ROWS = {
    "ConcatFromSequence": Row(_join),
    "Optional": Row(_optional),
    "OptionalGetElement": Row(_contents),
    "OptionalHasElement": Row(lambda node: tensors.constant(node.value(0) is not None)),
    "SequenceAt": Row(lambda node: _sequence(node)[_position(node, 1, 0)], _VARYING),
    "SequenceConstruct": Row(lambda node: [tuple(node.inputs)]),
    "SequenceEmpty": Row(_empty),
    "SequenceErase": Row(_erase, _VARYING),
    "SequenceInsert": Row(_insert, _VARYING),
    "SequenceLength": Row(lambda node: tensors.constant(len(_sequence(node)))),
    "SequenceMap": Row(_map),
    "SplitToSequence": Row(_split, _VARYING),
}
