"""A module's def-use graph, read once so that the analyses need not walk the IR again."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from hoistcheck.ir.loops import Loops, read_loops
from hoistcheck.ir.mlir import Operation, Type, Value
from hoistcheck.ir.types import ValueType, value_type
from hoistcheck.ir.walking import (
    children,
    global_of,
    ops_in,
    symbol_name,
)

_FUNCTIONS = frozenset({"func.func", "util.func", "util.initializer"})


@dataclass(eq=False, slots=True, repr=False)
class Node:
    """An SSA value."""

    value: Value
    type: ValueType
    op: "Op | None" = None
    """None for a block argument."""
    scope: "Op | None" = None
    """The op whose region holds the value."""
    users: list["Op"] = field(default_factory=list)
    """The ops of the same scope that take it as an operand or capture it."""


@dataclass(eq=False, repr=False)
class Op:
    """An operation inside a function, or the function itself."""

    handle: Operation
    name: str
    position: int
    parent: "Op | None"
    operands: list[Node] = field(default_factory=list)
    results: list[Node] = field(default_factory=list)
    inputs: dict[Node, None] = field(default_factory=dict)
    """Its operands and then the values that its regions capture, each once."""
    children: list["Op"] = field(default_factory=list)

    @cached_property
    def function(self) -> "Op":
        return (self, *self.ancestors())[-1]

    @property
    def function_name(self) -> str:
        """A torch function only forwards its arguments to an asynchronous twin of its name."""
        return symbol_name(self.function.handle).removesuffix("$async")

    @cached_property
    def loops(self) -> Loops | None:
        """The loop nest of a structured linalg op."""
        return read_loops(self.handle) if self.name.startswith("linalg.") else None

    def ancestors(self) -> Iterator["Op"]:
        op = self.parent
        while op:
            yield op
            op = op.parent

    def descendants(self) -> Iterator["Op"]:
        pending = self.children[::-1]
        while pending:
            op = pending.pop()
            yield op
            pending += reversed(op.children)


class Graph:
    """The functions and globals of a module."""

    def __init__(self, module: Operation) -> None:
        self.module = module
        self.globals: dict[str, Operation] = {}
        self.functions: list[Op] = []
        self.ops: list[Op] = []
        """Every op inside a function, each before those in its regions."""
        self.nodes: dict[Value, Node] = {}
        self._by_handle: dict[Operation, Op] = {}
        self._types: dict[Type, ValueType] = {}
        for handle in children(module):
            if handle.name == "util.global":
                self.globals[symbol_name(handle)] = handle
            elif handle.name in _FUNCTIONS:
                self._read(handle)
        for op in self.ops:
            _connect(op)

    def direct_users(self, op: Op) -> Iterator[Op]:
        """Yields the ops that take a result of `op` as an operand, in MLIR's use-list order."""
        for result in op.results:
            for use in result.value.uses:
                yield self._by_handle[use.owner.operation]

    def holder_of(self, root: Node) -> Operation:
        """Returns the op that has a root's value: its global, or else the constant op itself."""
        assert root.op
        is_load = root.op.name == "util.global.load"
        return self.globals[global_of(root.op.handle)] if is_load else root.op.handle

    def _node(self, value: Value) -> Node:
        node = self.nodes.get(value)
        if node is None:
            type_ = value.type
            described = self._types.get(type_) or self._types.setdefault(type_, value_type(type_))
            node = self.nodes[value] = Node(value, described)
        return node

    def _read(self, function: Operation) -> None:
        pending: list[tuple[Operation, Op | None]] = [(function, None)]
        while pending:
            handle, parent = pending.pop()
            op = self._by_handle[handle] = Op(handle, handle.name, len(self.ops), parent)
            (self.ops if parent else self.functions).append(op)
            if parent:
                parent.children.append(op)
            op.operands = [self._node(value) for value in handle.operands]
            op.results = [self._node(value) for value in handle.results]
            for result in op.results:
                result.op, result.scope = op, parent
            nested = []
            for region in handle.regions:
                for block in region.blocks:
                    for argument in block.arguments:
                        self._node(argument).scope = op
                    nested += [(each, op) for each in ops_in(block)]
            pending += reversed(nested)


def _connect(op: Op) -> None:
    """Makes each operand an input of `op` and of every op around it that captures the operand."""
    for node in op.operands:
        user = op
        while node not in user.inputs:
            user.inputs[node] = None
            if user.parent is node.scope or user.parent is None:
                node.users.append(user)
                break
            user = user.parent
