"""The tensors that a module keeps, read from the compiler's IR after its last hoisting run."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from hoistcheck.analysis.records import Storage
from hoistcheck.analysis.stock import hoistability
from hoistcheck.analysis.stock.prediction import FOLDED_SCOPE
from hoistcheck.ir import constants
from hoistcheck.ir.mlir import Attribute, Operation, Type, Value
from hoistcheck.ir.names import describe_location
from hoistcheck.ir.types import ValueType, value_type
from hoistcheck.ir.walking import (
    DISPATCHES,
    children,
    global_of,
    global_type,
    nested_ops,
    symbol_name,
)

INLINED_BYTES = 256
"""IREE may move a tensor of up to this size into a dispatch's code, where it cannot be seen."""

_ALIASES = hoistability.RESHAPES | {
    "flow.tensor.bitcast",
    "util.global.load",
    "util.optimization_barrier",
}


@dataclass(frozen=True)
class Item:
    """One tensor in the file, in a parameter archive or made at load."""

    key: str
    storage: Storage
    type: ValueType
    label: str
    """Its symbol or location, which may say nothing of its origin."""
    sources: frozenset[str] = frozenset()
    """For a tensor made at load, the keys of the embedded tensors and parameters behind it."""
    mutable: bool = False
    copy_of: str = ""
    """The key of an embedded tensor with the same bytes and another type."""


def take_inventory(module: Operation, exported: Mapping[str, str]) -> list[Item]:
    """Lists what a module keeps at the end of the dispatch-creation phase.

    Equal constants of one type count once, as IREE later merges them. Those of up to 256 bytes
    that moved into a dispatch's code are left out. `exported` has the content's key of each
    parameter that this compilation made from a constant.
    """
    top = children(module)
    variables = {symbol_name(op) for op in top if "is_mutable" in op.attributes}
    items: dict[str, Item] = {}
    keys: dict[Attribute, str | None] = {}
    # For each global's name and each value in an initializer, the keys that it is made from.
    behind: dict[str | Value, frozenset[str]] = {}
    computed: set[Value] = set()

    def note(attribute: Attribute, type_: Type, label: str) -> frozenset[str]:
        if attribute not in keys:
            keys[attribute] = constants.key_of(attribute)
        if not (key := keys[attribute]):
            return frozenset()
        key = exported.get(key, key)
        parameter = constants.parameter_name(attribute)
        external = parameter and parameter[0] != FOLDED_SCOPE
        storage = Storage.PARAMETER if external else Storage.EMBEDDED
        item = Item(key, storage, value_type(type_), label)
        if items.setdefault(key, item).type != item.type and not external:
            copy = f"{key} as {item.type}"
            items.setdefault(copy, replace(item, key=copy, copy_of=key))
        return frozenset([key])

    def note_load(name: str, type_: Type, sources: frozenset[str]) -> None:
        if (described := value_type(type_)).is_tensor:
            key = f"global:{name}"
            items[key] = Item(key, Storage.LOAD, described, name, sources, name in variables)

    for op in top:
        if op.name == "util.global" and "initial_value" in op.attributes:
            name, type_ = symbol_name(op), global_type(op)
            behind[name] = note(
                op.attributes["initial_value"], type_, describe_location(op.location)
            )
            if not behind[name] or name in variables:
                note_load(name, type_, behind[name])
    for function in top:
        initializer = function.name == "util.initializer"
        if not initializer and function.name not in ("util.func", "func.func"):
            continue
        for op in nested_ops(function, skip=DISPATCHES):
            if op.name in hoistability.CONSTANTS and "value" in op.attributes:
                made = note(op.attributes["value"], op.result.type, describe_location(op.location))
            elif not initializer:
                continue
            elif op.name == "util.global.load":
                made = behind.get(global_of(op), frozenset())
            else:
                made = _made_from(op, behind)
                if op.name not in _ALIASES or any(value in computed for value in op.operands):
                    computed.update(op.results)
            behind.update(dict.fromkeys(op.results, made))
            if op.name == "util.global.store":
                name = global_of(op)
                behind[name] = made
                if op.operands[0] in computed:
                    note_load(name, op.operands[0].type, made)
    return list(items.values())


def _made_from(op: Operation, behind: dict[str | Value, frozenset[str]]) -> frozenset[str]:
    inside = () if op.name == "flow.dispatch.workgroups" else nested_ops(op)
    values = (value for each in (op, *inside) for value in each.operands)
    return frozenset().union(*(behind.get(value, ()) for value in values))
