"""Constant values as a call sees them: computed from stored tensors behind barriers.

The chains are copied rather than changed. So a value that folds and shares part of one is left
alone, and each copy stands right before its first consumer.
"""

from hoistcheck.analysis.expressions import Expressions
from hoistcheck.ir import bf16, builder, constants, mlir
from hoistcheck.ir.barriers import barrier
from hoistcheck.ir.graph import Node
from hoistcheck.ir.mlir import Value
from hoistcheck.ir.walking import nested_ops, producer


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
            if self._expressions.has_data(each):
                self._copy(each)
            elif self._expressions.is_table(each):
                self._generate(each)
        return self._values.get(node.value, node.value)

    def in_scratch(self, node: Node) -> Value:
        """Returns a value that a dispatch of its own computes, once for all its consumers."""
        if node not in self._in_scratch:
            self._in_scratch[node] = barrier(self.inline(node))
        return self._in_scratch[node]

    def _copy(self, node: Node, replaced: dict[Value, Value] | None = None) -> None:
        assert node.op
        if node.value in self._values:
            return
        if (constant := self.constant(node)) is not None:
            self._values[node.value] = barrier(constant)
        else:
            copy = builder.clone(node.op.handle, replaced or self._values)
            bf16.keep_roundings(copy)
            self._values |= dict(zip(node.op.handle.results, copy.results, strict=True))

    def _generate(self, table: Node) -> None:
        """A table has no data to put behind a barrier, so its scalars and indices go there."""

        def is_start(each: Node) -> bool:
            return each.value in self._values or each in self._stored or not each.type.is_tensor

        for node in [table] if is_start(table) else self._expressions.chain(table, is_start):
            op = node.op
            assert op
            if node.value in self._values or not node.type.is_tensor or op.name == "tensor.empty":
                continue
            if node in self._expressions.hoisting.roots:
                self._values[node.value] = _opaque_splat(node)
            elif node in self._stored or any(each.value in self._values for each in op.inputs):
                self._copy(node)
            else:
                scalars = [each.value for each in op.inputs if not each.type.is_tensor]
                self._copy(node, {scalar: barrier(scalar) for scalar in scalars})
                if not scalars:
                    _hide_indices(self._values[node.value])


def _opaque_splat(root: Node) -> Value:
    assert root.op
    value = constants.value_of(root.op.handle)
    if not isinstance(value, mlir.DenseElementsAttr) or "complex" in root.type.element:
        return barrier(root.value)
    return builder.filled(root.type.sizes, barrier(builder.constant(value.get_splat_value())))


def _hide_indices(result: Value) -> None:
    """Makes a structured op that reads nothing but its loops' indices depend on a barrier."""
    op = producer(result)
    assert op
    with mlir.InsertionPoint(op):
        zero = barrier(builder.index(0))
    for index in [each for each in nested_ops(op) if each.name == "linalg.index"]:
        with mlir.InsertionPoint(index):
            shifted = builder.arithmetic("add", builder.clone(index, {}).result, zero)
        index.result.replace_all_uses_with(shifted)
