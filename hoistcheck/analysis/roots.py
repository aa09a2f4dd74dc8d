"""The roots that hold data, and what keeps const-eval from the values made of them."""

from hoistcheck.analysis.records import Reason, Root
from hoistcheck.analysis.stock import hoistability
from hoistcheck.analysis.stock.hoisting import Hoisting
from hoistcheck.ir import constants
from hoistcheck.ir.graph import Graph, Node
from hoistcheck.ir.mlir import Attribute
from hoistcheck.ir.names import SYMBOL_PREFIX, Names, describe_location
from hoistcheck.ir.walking import global_of


def describe_roots(graph: Graph, hoisting: Hoisting, names: Names) -> dict[Node, Root]:
    """Returns the tensor roots that take space. Roots with the same content share one record."""
    by_key: dict[str, Root] = {}
    keys: dict[Attribute, str | None] = {}
    firsts: dict[str, Attribute] = {}
    found = {}
    for node in hoisting.roots:
        assert node.op
        if not node.type.is_tensor:
            continue
        symbol = global_of(node.op.handle) if node.op.name == "util.global.load" else None
        value = constants.value_of(graph.holder_of(node))
        if value is not None and value not in keys:
            keys[value] = _unique_key(value, firsts)
        key = (symbol and f"global:{symbol}") if value is None else keys[value]
        if not key:
            continue
        if key not in by_key:
            parameter = None if value is None else constants.parameter_name(value)
            ours = symbol and symbol.startswith(SYMBOL_PREFIX)
            known = [*(names.get(key) or names.get(key.rstrip("+"), ())), None if ours else symbol]
            if parameter:
                known = [parameter[1], *known, "::".join(parameter) if parameter[0] else None]
            name, *aliases = dict.fromkeys(filter(None, known)) or [_where(node)]
            by_key[key] = Root(
                name, str(node.type), node.type.bytes, key, bool(parameter), tuple(aliases)
            )
        found[node] = by_key[key]
    return found


def _unique_key(value: Attribute, firsts: dict[str, Attribute]) -> str | None:
    """Values are shared by their roots' keys, so unequal ones with one checksum are told apart."""
    key = constants.key_of(value)
    while key and not constants.same_bytes(firsts.setdefault(key, value), value):
        key += "+"
    return key


def _where(node: Node) -> str:
    """Lowering can leave a constant that it made with no location, but not its user."""
    ops = filter(None, (node.op, *node.users))
    return next(filter(None, (describe_location(op.handle.location) for op in ops)), "(unnamed)")


def find_fold_obstacles(
    graph: Graph, hoisting: Hoisting, roots: dict[Node, Root], foldable: frozenset[str]
) -> dict[Node, Reason]:
    """Returns the constant values whose inputs const-eval cannot supply, with the reasons."""
    obstacles: dict[Node, Reason] = {}
    globals_: dict[str, Reason | None] = {}
    for op in graph.ops:
        if op.name == "util.global.store":
            stored = op.operands[0]
            known = hoisting.is_const(stored)
            globals_[global_of(op.handle)] = (
                obstacles.get(stored) if known else Reason.RUNTIME_VALUE
            )
        for node in filter(hoisting.is_const, op.results):
            if node in roots and roots[node].parameter:
                reason: Reason | None = Reason.READS_PARAMETER
            elif node in hoisting.constants:
                inherited = next(filter(None, map(obstacles.get, op.inputs)), None)
                reason = Reason.RUNTIME_VALUE if hoistability.is_control_flow(op) else inherited
            elif node.type.is_tensor and node.type.element not in foldable:
                reason = Reason.UNSUPPORTED_TYPE
            else:
                reason = globals_.get(global_of(op.handle)) if "global" in op.name else None
            if reason:
                obstacles[node] = reason
    return obstacles
