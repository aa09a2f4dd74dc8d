"""Candidates that have the same value. CSE merges them within a function, but not across two."""

from collections.abc import Hashable

from hoistcheck.analysis.expressions import Expressions
from hoistcheck.ir import mlir
from hoistcheck.ir.graph import Node, Op
from hoistcheck.ir.walking import attributes_of


def find_twins(expressions: Expressions) -> dict[Node, Node]:
    """Maps each candidate that repeats an earlier one to the first with its value."""
    if len({node.op.function for node in expressions.candidates if node.op}) < 2:
        return {}
    numbers: dict[Node, int] = {}
    interned: dict[Hashable, int] = {}
    for node in (*expressions.hoisting.roots, *expressions.hoisting.constants):
        assert node.op
        root = expressions.roots.get(node)
        form = root.key if root else (_structure(node.op, numbers), node.op.results.index(node))
        numbers[node] = interned.setdefault((form, node.value.type), len(interned))
    first: dict[int, Node] = {}
    pairs = ((node, first.setdefault(numbers[node], node)) for node in expressions.candidates)
    return {node: twin for node, twin in pairs if twin is not node}


def _structure(op: Op, numbers: dict[Node, int]) -> Hashable:
    """Describes an op and its regions, with each input as its value's number."""
    local: dict[Node, int] = {}

    def describe(node: Node) -> Hashable:
        if node in op.inputs:
            return numbers[node]
        if not node.op:
            return mlir.BlockArgument(node.value).arg_number, local.setdefault(node, len(local))
        return node.op.position - op.position, node.op.results.index(node), "result"

    return tuple(
        (
            each.name,
            tuple(attributes_of(each.handle).items()),
            tuple(map(describe, each.operands)),
            tuple(result.value.type for result in each.results),
        )
        for each in (op, *op.descendants())
    )
