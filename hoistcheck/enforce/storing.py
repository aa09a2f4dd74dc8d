"""Placing a candidate at `fold` or `load`: a global, and an initializer that computes it.

Const-eval folds every initializer that it can. A barrier on the sources keeps it from one.
"""

from collections.abc import Hashable
from typing import Any

from iree.compiler import ir

from hoistcheck.analysis.expressions import Expressions
from hoistcheck.analysis.records import Placement
from hoistcheck.analysis.stock import hoistability
from hoistcheck.analysis.stock.attribution import global_name
from hoistcheck.ir import builder
from hoistcheck.ir.barriers import barrier
from hoistcheck.ir.graph import Node
from hoistcheck.policy.plan import Entry


def store(expressions: Expressions, entries: dict[Node, Entry]) -> dict[Node, Any]:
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
            with ir.InsertionPoint(node.op.handle):
                loads[node] = _load(node, symbol, immutable=True)
    return loads


def _define(
    expressions: Expressions, node: Node, symbol: str, placement: Placement, stored: dict[Node, str]
) -> None:
    assert node.op
    function = node.op.function.handle
    affinity = {n: function.attributes[n] for n in function.attributes if n == "stream.affinity"}
    type_ = _storage_type(node)
    with ir.InsertionPoint(function):
        names = {"sym_name": symbol, "sym_visibility": "private"}
        attributes = {key: ir.StringAttr.get(text) for key, text in names.items()} | affinity
        ir.Operation.create("util.global", attributes=attributes | {"type": ir.TypeAttr.get(type_)})
        signature = {"function_type": ir.TypeAttr.get(ir.FunctionType.get([], []))}
        initializer = ir.Operation.create(
            "util.initializer", attributes=signature | affinity, regions=1
        )
    values: dict[Any, Any] = {}
    with ir.InsertionPoint(initializer.regions[0].blocks.append()):
        for each in expressions.chain(node, stored.__contains__):
            assert each.op
            if each in stored:
                values[each.value] = _load(each, stored[each], immutable=False)
            elif each.value not in values:
                copy = builder.clone(each.op.handle, values)
                values |= dict(zip(each.op.handle.results, copy.results, strict=True))
                if "is_immutable" in copy.attributes:
                    del copy.attributes["is_immutable"]
            if placement is Placement.LOAD and (each in stored or each in expressions.roots):
                values[each.value] = barrier(values[each.value])
        reference = {"global": ir.FlatSymbolRefAttr.get(symbol)}
        result = _as_type(values[node.value], type_)
        ir.Operation.create("util.global.store", operands=[result], attributes=reference)
        ir.Operation.create("util.return")


def _storage_type(node: Node) -> Any:
    """Const-eval cannot return a sub-byte type, but it can return the same bytes."""
    if hoistability.is_stored_as_bytes(node.type):
        return ir.RankedTensorType.get([node.type.bytes], ir.IntegerType.get_signless(8))
    return node.value.type


def _load(node: Node, symbol: str, *, immutable: bool) -> Any:
    attributes = {"global": ir.FlatSymbolRefAttr.get(symbol)}
    if immutable:
        attributes["is_immutable"] = ir.UnitAttr.get()
    loaded = builder.create("util.global.load", _storage_type(node), **attributes)
    return _as_type(loaded, node.value.type)


def _as_type(value: Any, type_: Any) -> Any:
    return value if value.type == type_ else builder.bitcast(value, type_.shape, type_.element_type)
