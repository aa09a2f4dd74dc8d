"""Placing a candidate at `fold` or `load`: a global, and an initializer that computes it.

Const-eval folds every initializer that it can. A barrier on the sources keeps it from one.
"""

from collections.abc import Hashable, Mapping

from hoistcheck.analysis.expressions import Expressions
from hoistcheck.analysis.records import Placement
from hoistcheck.analysis.stock import hoistability
from hoistcheck.analysis.stock.attribution import global_name
from hoistcheck.ir import builder, constants, global_ops, mlir
from hoistcheck.ir.barriers import barrier
from hoistcheck.ir.graph import Node
from hoistcheck.ir.mlir import Attribute, Type, Value
from hoistcheck.ir.stand_ins import brought_back
from hoistcheck.ir.walking import attributes_of
from hoistcheck.policy.plan import Entry


def store(expressions: Expressions, entries: Mapping[Node, Entry]) -> dict[Node, Value]:
    """Makes a global for each of `entries`, one for all twins. Returns a load of each, unused."""
    symbols: dict[Node, str] = {}
    folded: dict[Node, str] = {}
    shared: dict[Hashable, str] = {}
    loads = {}
    for node, entry in entries.items():
        assert node.op
        candidate, placement = entry.candidate, entry.decision.placement
        own = global_name(candidate.id)
        symbol = shared.setdefault((candidate.twin_of or candidate.id, placement), own)
        with node.op.handle.location:
            if symbol == own:
                usable = folded if placement is Placement.FOLD else symbols
                _define(expressions, node, symbol, placement, usable)
            symbols[node] = symbol
            if placement is Placement.FOLD:
                folded[node] = symbol
            with mlir.InsertionPoint(node.op.handle):
                loads[node] = _load(node, symbol, immutable=True)
    return loads


def _define(
    expressions: Expressions, node: Node, symbol: str, placement: Placement, stored: dict[Node, str]
) -> None:
    assert node.op
    function = node.op.function.handle
    affinity = {n: a for n, a in attributes_of(function).items() if n == "stream.affinity"}
    type_ = _storage_type(node)
    values: dict[Value, Value] = {}
    with mlir.InsertionPoint(function):
        global_ops.define(symbol, type_, **affinity)
        if is_table := placement is Placement.FOLD and not expressions.has_data(node):
            global_ops.define_constant(f"{symbol}_zero", mlir.Attribute.parse("0 : i32"))
    with mlir.InsertionPoint(function), global_ops.initializer(**affinity):
        for each in expressions.chain(node, stored.__contains__):
            assert each.op
            if each in stored:
                values[each.value] = _load(each, stored[each], immutable=False)
            elif (data := _data_to_fold(expressions, each, placement)) is not None:
                values[each.value] = builder.constant(data)
            elif each.value not in values:
                copy = builder.clone(each.op.handle, values)
                values |= dict(zip(each.op.handle.results, copy.results, strict=True))
                if "is_immutable" in copy.attributes:
                    del copy.attributes["is_immutable"]
            if placement is Placement.LOAD and (each in stored or each in expressions.roots):
                values[each.value] = barrier(values[each.value])
        if is_table:
            values[node.value] = _anchored(values[node.value], f"{symbol}_zero")
        global_ops.store(symbol, _as_type(values[node.value], type_))


def _anchored(table: Value, zero: str) -> Value:
    """Returns a table by way of a constant that no folder can remove.

    IREE looks for constant expressions only around constants. It would not find a table that is
    made from indices alone, and so would leave it to be made at load.
    """
    start = builder.as_index(global_ops.load(zero, mlir.IntegerType.get_signless(32)))
    return builder.extract_slice(table, 0, start, builder.size_of(table, 0))


def _data_to_fold(expressions: Expressions, node: Node, placement: Placement) -> Attribute | None:
    """Const-eval needs the bytes of a root that was set aside."""
    if placement is not Placement.FOLD or node not in expressions.roots:
        return None
    value = constants.value_of(expressions.graph.holder_of(node))
    place = None if value is None else constants.place_of(value)
    return brought_back(place, node.value.type) if place else None


def _storage_type(node: Node) -> Type:
    """Const-eval cannot return a sub-byte type, but it can return the same bytes."""
    if hoistability.is_stored_as_bytes(node.type):
        return mlir.RankedTensorType.get([node.type.bytes], mlir.IntegerType.get_signless(8))
    return node.value.type


def _load(node: Node, symbol: str, *, immutable: bool) -> Value:
    loaded = global_ops.load(symbol, _storage_type(node), immutable=immutable)
    return _as_type(loaded, node.value.type)


def _as_type(value: Value, type_: Type) -> Value:
    if value.type == type_:
        return value
    tensor = mlir.ShapedType(type_)
    return builder.bitcast(value, tensor.shape, tensor.element_type)
