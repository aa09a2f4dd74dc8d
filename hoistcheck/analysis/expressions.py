"""A module's constant expressions, and the choice of which are candidates.

A candidate is a value that a call reads, looking through views; a value that stock IREE would keep
in a global; or the cut of a candidate that is larger than its data. The choice does not depend on
any policy, so a candidate has the same id under all of them.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

from hoistcheck.analysis.branches import lift_weights
from hoistcheck.analysis.growth import LARGE_BYTES, is_view, trace_growth
from hoistcheck.analysis.records import Precision
from hoistcheck.analysis.roots import describe_roots, find_fold_obstacles
from hoistcheck.analysis.rounding import find_roundings
from hoistcheck.analysis.stock import hoistability
from hoistcheck.analysis.stock.hoisting import can_leave, model_hoisting
from hoistcheck.ir import builder, constants
from hoistcheck.ir.graph import Graph, Node, Op
from hoistcheck.ir.mlir import Operation, Value
from hoistcheck.ir.names import Names
from hoistcheck.lifting.contractions import Contraction, as_contraction
from hoistcheck.toolchain.flags import FOLDABLE


@dataclass(frozen=True)
class Read:
    """An op that runs in each call, and the constant value that it reads."""

    op: Op
    node: Node
    quantized: bool
    """Whether the op's result is later rounded to integers, where a last bit can flip a step."""

    @cached_property
    def contraction(self) -> Contraction | None:
        """The op, if it is a contraction that has the value as its weight and nowhere else."""
        operands = self.op.operands
        if operands.count(self.node) != 1:
            return None
        return as_contraction(self.op, operands.index(self.node))

    @cached_property
    def look_ups(self) -> list[Op]:
        """The `tensor.extract` ops of a structured op that reads the value in no other way."""
        if not self.op.loops or self.node in self.op.operands:
            return []
        nested = [op for op in self.op.descendants() if self.node in op.operands]
        return nested if all(op.name == "tensor.extract" for op in nested) else []

    def redirect(self, value: Value) -> None:
        """Makes the op read `value` instead."""
        nested = not hoistability.is_control_flow(self.op)
        builder.replace_inputs(self.op.handle, {self.node.value: value}, nested=nested)


class Expressions:
    """Everything known about a module's constant values, with their MLIR handles."""

    def __init__(
        self,
        module: Operation,
        names: Names,
        threshold: int,
        *,
        as_is: bool = False,
        foldable: frozenset[str] = FOLDABLE,
    ) -> None:
        self.lifted = set() if as_is else lift_weights(module)
        """The ops that stock IREE finds inside a branch."""
        self.graph = Graph(module)
        self.hoisting = model_hoisting(self.graph, threshold)
        self.roots = describe_roots(self.graph, self.hoisting, names)
        self.obstacles = find_fold_obstacles(self.graph, self.hoisting, self.roots, foldable)
        self.roundings = find_roundings(self.graph, self.hoisting)
        self.growth = trace_growth(self.hoisting, {n: n.type.bytes for n in self.roots})
        self.as_is = as_is
        self.reads: dict[Node, list[Read]] = {}
        """For each root or candidate, the reads of it and of its views."""
        self.hoisted = self.hoisting.hoisted
        """The values that stock's first run keeps in globals."""
        self.cuts: set[Node] = set()
        self.candidates = self._choose()

    def has_data(self, node: Node) -> bool:
        """Is this a constant tensor whose chain holds more than splats and indices?"""
        return node in self.growth and node.type.is_tensor and bool(self.growth[node].basis)

    def data_of(self, root: Node) -> memoryview | None:
        """Returns a root's bytes, unless it is a parameter or is made at load."""
        return constants.data_of(self.graph.holder_of(root))

    def is_table(self, node: Node) -> bool:
        """Is this a large constant tensor that is made from splats and indices alone?"""
        if node not in self.growth or self.has_data(node) or self.growth[node].uniform:
            return False
        return node.type.is_static and node.type.bytes > LARGE_BYTES

    def knows_data_of(self, node: Node) -> bool:
        """Is this a root whose bytes are there at compile time?"""
        value = constants.value_of(self.graph.holder_of(node)) if node in self.roots else None
        return value is not None and constants.holds_data(value)

    def is_computed(self, node: Node) -> bool:
        """Is this a constant tensor, other than a root, that would take space if it were stored?"""
        return node in self.hoisting.constants and (self.has_data(node) or self.is_table(node))

    def chain(self, node: Node, stop: Callable[[Node], bool]) -> list[Node]:
        """Returns `node` and the values that it is made from, in order, as far as `stop`."""
        return sorted(_upstream([node], lambda n: n is not node and stop(n)), key=self.rank)

    def upstream(self, nodes: Iterable[Node], stop: Callable[[Node], bool]) -> set[Node]:
        """Returns some values and those that they are made from, going no further than a `stop`."""
        return set(_upstream(nodes, stop))

    def rank(self, node: Node) -> int:
        """Orders constant values so that each follows its inputs."""
        return self._ranks.get(node, -1)

    @cached_property
    def _ranks(self) -> dict[Node, int]:
        return {node: rank for rank, node in enumerate(self.hoisting.constants)}

    def _choose(self) -> list[Node]:
        steps = (Precision.INTEGER, Precision.F8)
        quantized = _feeds(self.graph, [op for op, to in self.roundings.items() if to in steps])
        reads = [
            Read(op, node, op in quantized)
            for node in (*self.hoisting.roots, *self.hoisting.constants)
            for op in self._readers(node)
        ]
        if not self.as_is:
            # The pass also hoists values between others that it hoists. No call reads those.
            live = _upstream([read.node for read in reads], self.hoisted.__contains__)
            self.hoisted = {node: None for node in self.hoisted if node in live}
        for read in reads:
            self.reads.setdefault(self._subject(read), []).append(read)
        chosen = {*self.hoisted, *filter(self._can_be_candidate, self.reads)}
        grown = [node for node in chosen if not self.growth[node].compact]
        for node in _upstream(grown, lambda n: self.growth[n].is_cut):
            if self.growth[node].is_cut and self._can_be_candidate(cut := self._behind_views(node)):
                self.cuts.add(cut)
        return _in_program_order(chosen | self.cuts, self.rank)

    def _can_be_candidate(self, node: Node) -> bool:
        return self.is_computed(node) and node.op is not None and can_leave(node.op)

    def _subject(self, read: Read) -> Node:
        """Returns the root or candidate that a read is of.

        A broadcast is free only where its consumer takes it in. Elsewhere it gets a dispatch of
        its own, which a later run hoists.
        """
        op = read.op
        taken_in = op.loops and read.node in op.operands[: op.loops.inputs]

        def is_made(node: Node) -> bool:
            assert node.op
            if (taken_in and node is read.node) or not hoistability.is_broadcast(node.op):
                return False
            large = node.type.is_static and node.type.bytes > LARGE_BYTES
            return large and not self.growth[node].widened

        return self._behind_views(read.node, is_made)

    def _behind_views(self, node: Node, stop: Callable[[Node], bool] = lambda _: False) -> Node:
        while node in self.hoisting.constants and node not in self.hoisted:
            assert node.op
            if not is_view(node.op) or stop(node):
                break
            node = node.op.operands[0]
        return node

    def _readers(self, node: Node) -> list[Op]:
        """Returns the ops outside the constant expressions that read `node`, in loops too."""
        found, pending = [], list(node.users)
        while pending:
            op = pending.pop()
            if op.results and op.results[0] in self.hoisting.constants:
                continue
            if hoistability.is_control_flow(op) and op.children:
                pending += [child for child in op.children if node in child.inputs]
                if node not in op.operands:
                    continue
            found.append(op)
        return found


def moves_data(node: Node) -> bool:
    """Does this value's op only rearrange its input?"""
    op = node.op
    assert op
    return (
        op.name in hoistability.RESHAPES
        or op.name == "linalg.pack"
        or bool(op.loops and op.loops.copies)
    )


def _feeds(graph: Graph, rounding: list[Op]) -> set[Op]:
    """Returns the ops on the way to a rounding of floats, and those inside them, as in a loop."""
    outer = (each for op in rounding for each in (op, *op.ancestors()))
    found = {node.op for node in _upstream((n for op in outer for n in op.inputs), lambda _: False)}
    return {op for op in graph.ops if op in found or not found.isdisjoint(op.ancestors())}


def _upstream(starts: Iterable[Node], stop: Callable[[Node], bool]) -> dict[Node, None]:
    """Returns the values that `starts` are made from, going no further than a `stop`."""
    seen = dict.fromkeys(starts)
    pending = list(seen)
    while pending:
        node = pending.pop()
        if node.op and not stop(node):
            fresh = [each for each in node.op.inputs if each not in seen]
            seen |= dict.fromkeys(fresh)
            pending += fresh
    return seen


def _in_program_order(nodes: set[Node], rank: Callable[[Node], int]) -> list[Node]:
    """A function's blocks can stand in any order, so only one block's text order is topological."""
    functions = {node.op.function for node in nodes if node.op}
    branching = {f for f in functions if len(f.handle.regions[0].blocks) > 1}

    def place(node: Node) -> tuple[int, int, int]:
        assert node.op
        function = node.op.function
        within = rank(node) if function in branching else node.op.position
        return function.position, within, rank(node)

    return sorted(nodes, key=place)
