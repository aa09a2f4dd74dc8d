"""A model of one run of IREE's hoisting pass (HoistIntoGlobals).

The pass grows a frontier from the roots to find the constant values, then decides on each in the
order in which it first met them. A value is hoisted if it is a leaf, is small enough, and escapes
into something already known not to be hoisted. So the order shows in the result, and this model
keeps it. The pass retries unresolved values in rounds; here each waits for the input that it lacks
and rejoins at its old place, which gives the same order without the retries.
"""

import heapq
from collections import defaultdict
from dataclasses import dataclass
from enum import Enum, auto

from hoistcheck.analysis.records import Reason
from hoistcheck.analysis.stock import hoistability
from hoistcheck.ir.graph import Graph, Node, Op
from hoistcheck.ir.walking import DISPATCHES, global_of


@dataclass(frozen=True)
class Hoisting:
    """What one run finds and does."""

    roots: dict[Node, None]
    constants: dict[Node, None]
    """The other constant values, each after its inputs."""
    refusals: dict[Node, Reason]
    """The constant values that cannot be hoisted, whatever uses them."""
    hoisted: dict[Node, None]

    def is_const(self, node: Node) -> bool:
        return node in self.constants or node in self.roots


def model_hoisting(graph: Graph, threshold: int) -> Hoisting:
    """Returns the constant values of a module, and those of which the pass makes globals."""
    search = _Search(graph)
    refusals = _find_refusals(search, threshold)
    kept = {node for node in search.states if node not in search.constants} | refusals.keys()
    hoisted: dict[Node, None] = {}
    for node in search.states:
        if node in kept:
            continue
        assert node.op
        consumers = search.consumers[node]
        if any(consumer in kept for consumer in consumers) or any(
            not user.results for user in graph.direct_users(node.op)
        ):
            if can_leave(node.op):
                hoisted |= dict.fromkeys(node.op.results)
        else:
            kept.add(node)
    return Hoisting(search.roots, search.constants, refusals, hoisted)


def can_leave(op: Op) -> bool:
    """Is this op in a place that the pass hoists from?"""
    inside_dispatch = any(ancestor.name in DISPATCHES for ancestor in op.ancestors())
    return op.function.name != "util.initializer" and not inside_dispatch


class _State(Enum):
    UNSEEN = auto()
    PENDING = auto()
    CONST = auto()
    VARIABLE = auto()


_Turn = tuple[int, tuple[int, ...]]
"""A round, and a place in that round's worklist."""


class _Search:
    """Finds the constant values. `states` keeps the order in which values were met."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.roots = dict.fromkeys(find_roots(graph))
        self.states = dict.fromkeys(self.roots, _State.CONST)
        self.constants: dict[Node, None] = {}
        self.consumers: dict[Node, list[Node]] = defaultdict(list)
        self._queue: list[tuple[_Turn, Node]] = []
        self._waiting: dict[Node, list[tuple[_Turn, Node]]] = defaultdict(list)
        self._schedule([n for root in self.roots for n in self._expand_users(root)], (0, ()))
        while self._queue:
            self._resolve(*heapq.heappop(self._queue))

    def _schedule(self, nodes: list[Node], after: _Turn) -> None:
        for index, node in enumerate(nodes):
            place = after[1] if len(nodes) == 1 else (*after[1], index)
            heapq.heappush(self._queue, ((after[0] + 1, place), node))

    def _resolve(self, turn: _Turn, node: Node) -> None:
        assert node.op
        if self.states[node] is not _State.PENDING:
            return
        lacking = next((n for n in node.op.inputs if self.states[n] is not _State.CONST), None)
        if lacking and self.states[lacking] is _State.PENDING:
            self._waiting[lacking].append((turn, node))
            return
        self.states[node] = _State.VARIABLE if lacking else _State.CONST
        for (_, place), waiter in self._waiting.pop(node, ()):
            heapq.heappush(self._queue, ((turn[0] + (place < turn[1]), place), waiter))
        if not lacking:
            self.constants[node] = None
            self._schedule(self._expand_users(node), turn)

    def _expand_users(self, node: Node) -> list[Node]:
        """Returns the values that become pending because `node` is constant."""
        assert node.op
        found: list[Node] = []
        for user in self._graph.direct_users(node.op):
            if user.parent is node.scope:
                self._expand(user, found)
            elif user.parent and user.parent.parent is node.scope:
                self._expand(user.parent, found)
        return found

    def _expand(self, start: Op, found: list[Node]) -> None:
        pending = [start]
        while pending:
            op = pending.pop()
            for result in op.results:
                if self.states.setdefault(result, _State.UNSEEN) is not _State.UNSEEN:
                    continue
                for node in op.inputs:
                    self.consumers[node].append(result)
                    for met in (node, *(node.op.results if node.op else ())):
                        self.states.setdefault(met, _State.UNSEEN)
                self.states[result] = _State.VARIABLE
                if not hoistability.is_eligible(op):
                    continue
                found.append(result)
                for node in op.inputs:
                    if not node.op:
                        break
                    pending.append(node.op)
                else:
                    self.states[result] = _State.PENDING


def find_roots(graph: Graph) -> list[Node]:
    loads: dict[str, list[Node]] = defaultdict(list)
    indirect = set()
    constants = []
    for op in graph.ops:
        if op.name == "util.global.load":
            loads[global_of(op.handle)] += op.results
        elif op.name == "util.global.address":
            indirect.add(global_of(op.handle))
        elif op.name in hoistability.CONSTANTS:
            constants += op.results
    immutable = [
        node
        for name, handle in graph.globals.items()
        if name not in indirect and "is_mutable" not in handle.attributes
        for node in loads[name]
    ]
    return [node for node in immutable + constants if hoistability.is_legal_type(node.type)]


def _find_refusals(search: _Search, threshold: int) -> dict[Node, Reason]:
    """Applies the leaf and size tests. Bounds on the roots' bytes spare most exact counts."""
    bounds = {root: (root.type.bytes, root.type.bytes) for root in search.roots}
    refusals = {}
    for node in search.constants:
        assert node.op
        inputs = [bounds[each] for each in node.op.inputs]
        least = max((low for low, _ in inputs), default=0)
        most = min(sum(high for _, high in inputs), 1 << 62)
        excess = node.type.bytes - threshold
        reason = hoistability.why_not_a_leaf(node)
        if not reason and least < excess <= most:
            least = most = _root_bytes(node, search.roots)
        bounds[node] = least, most
        if not reason and not node.type.is_static:
            reason = Reason.DYNAMIC_SHAPE
        if reason or excess > most:
            refusals[node] = reason or Reason.TOO_LARGE
    return refusals


def _root_bytes(node: Node, roots: dict[Node, None]) -> int:
    seen, pending = {node}, [node]
    while pending:
        op = pending.pop().op
        assert op
        fresh = [each for each in op.inputs if each not in seen]
        seen.update(fresh)
        pending += fresh
    return sum(each.type.bytes for each in seen if each in roots)
