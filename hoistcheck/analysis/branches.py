"""Moves the making of weights out of branches, to where they are constant expressions.

IREE's hoisting does not enter an `scf.if`. A weight that is widened in one would be no candidate:
it would get no method, and be widened whole in each call. A method makes what it needs beside the
op that reads it, so the move adds no work to the other branch.
"""

from hoistcheck.analysis.stock import hoistability
from hoistcheck.analysis.stock.hoisting import find_roots
from hoistcheck.ir.graph import Graph, Node, Op
from hoistcheck.ir.mlir import Operation
from hoistcheck.ir.walking import nested_ops

_BRANCH = "scf.if"


def lift_weights(module: Operation) -> set[Operation]:
    """Returns the ops that were moved: those that make what a sum or a look-up reads."""
    if all(op.name != _BRANCH for op in nested_ops(module, frozenset({"linalg.generic"}))):
        return set()
    graph = Graph(module)
    constants = set(find_roots(graph))
    pending: list[Node] = []
    for op in graph.ops:
        if not all(map(hoistability.is_control_flow, _around(op))):
            continue
        is_plain = not hoistability.is_control_flow(op) and hoistability.is_eligible(op)
        if is_plain and constants.issuperset(op.inputs):
            constants.update(op.results)
        elif op.loops and any(each.name == _BRANCH for each in _around(op)):
            summed = op.operands[: op.loops.inputs] if op.loops.reductions else []
            tables = (node for node in op.inputs if node not in op.operands)
            pending += (n for n in (*summed, *tables) if n in constants and n.type.is_tensor)
    moved: set[Op] = set()
    while pending:
        if (maker := pending.pop().op) and maker not in moved and _around(maker):
            moved.add(maker)
            pending += maker.inputs
    for op in sorted(moved, key=lambda each: each.position):
        op.handle.move_before(_around(op)[-1].handle)
    return {op.handle for op in moved}


def _around(op: Op) -> list[Op]:
    """Returns the ops that hold `op` within its function, the outermost last."""
    return list(op.ancestors())[:-1]
