"""Constant values as a call sees them: computed from stored tensors behind barriers.

The chains are copied rather than changed. So a value that folds and shares part of one is left
alone, and each copy stands right before its first consumer.
"""

from hoistcheck.analysis.expressions import Expressions
from hoistcheck.ir import builder
from hoistcheck.ir.barriers import barrier
from hoistcheck.ir.graph import Node
from hoistcheck.ir.mlir import Value


class Sources:
    """Emits values into one block. Callers ask in program order, so each copy can be reused."""

    def __init__(self, expressions: Expressions, stored: dict[Node, Value]) -> None:
        self._expressions = expressions
        self._stored = stored
        self._values: dict[Value, Value] = {}
        self._in_scratch: dict[Node, Value] = {}

    def constant(self, node: Node) -> Value | None:
        """Returns a stored tensor or a root as it is, and None for any other value."""
        return self._stored.get(node, node.value if node in self._expressions.roots else None)

    def inline(self, node: Node) -> Value:
        """Returns a value that no hoisting run can take."""

        def is_start(each: Node) -> bool:
            ready = each.value in self._values or not self._expressions.has_data(each)
            return ready or self.constant(each) is not None

        for each in [node] if is_start(node) else self._expressions.chain(node, is_start):
            if each.value in self._values or not self._expressions.has_data(each):
                continue
            assert each.op
            if (constant := self.constant(each)) is not None:
                self._values[each.value] = barrier(constant)
            else:
                copy = builder.clone(each.op.handle, self._values)
                self._values |= dict(zip(each.op.handle.results, copy.results, strict=True))
        return self._values.get(node.value, node.value)

    def in_scratch(self, node: Node) -> Value:
        """Returns a value that a dispatch of its own computes, once for all its consumers."""
        if node not in self._in_scratch:
            self._in_scratch[node] = barrier(self.inline(node))
        return self._in_scratch[node]
