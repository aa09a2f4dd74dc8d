"""What each layer of the source does: the products that it sums, and the weight that it reads.

They are read before any policy has rewritten the model, so a layer counts the same work under all.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from math import prod

from hoistcheck.analysis.expressions import Expressions
from hoistcheck.analysis.records import Consumer, Placement, Reason
from hoistcheck.ir.graph import Graph, Op
from hoistcheck.ir.mlir import Operation, Value
from hoistcheck.ir.names import describe_location
from hoistcheck.ir.sizes import resolve_sizes
from hoistcheck.ir.walking import symbol_name
from hoistcheck.lifting.contractions import as_contraction
from hoistcheck.methods.settings import Widen
from hoistcheck.policy.plan import Decision, Plan
from hoistcheck.policy.widening import Widening

_AS_IS = "as is"


@dataclass
class Layer:
    """The work of the ops that share a name."""

    flops: int | None = None
    in_integers: bool = False
    weight: str | None = None
    weight_bytes: int = 0
    method: str | None = None
    looks_up: bool = False

    def reads(self, weight: str, size: int, method: str) -> None:
        if size > self.weight_bytes:
            self.weight, self.weight_bytes, self.method = weight, size, str(method)


def read_layers(
    lowered: Operation, plan: Plan, function: str, shapes: Sequence[tuple[int, ...]]
) -> dict[str, Layer]:
    """Returns the layers by name, for a call with inputs of these shapes. It spoils `lowered`."""
    layers: dict[str, Layer] = defaultdict(Layer)
    for entry in plan.entries:
        candidate, decision = entry.candidate, entry.decision
        for use, widening in zip_longest(candidate.uses, decision.widening):
            layers[use.layer].reads(
                candidate.name, candidate.source_bytes, _method(decision, widening)
            )
            layers[use.layer].looks_up |= use.consumer is Consumer.GATHER
    for entry in plan.entries:
        # A weight that is widened in each call can have a dispatch of its own for that.
        if entry.decision.placement is Placement.INLINE:
            candidate = entry.candidate
            layers[candidate.location].reads(
                candidate.name, candidate.source_bytes, Placement.INLINE
            )
    expressions = Expressions(lowered, {}, plan.analysis.threshold)
    names = {root.key: root.name for root in plan.analysis.roots}
    for node, root in expressions.roots.items():
        for read in expressions.reads.get(node, ()):
            layer = layers[_name(read.op)]
            layer.reads(names.get(root.key, root.name), root.bytes, _AS_IS)
    entry_point = _entry(expressions.graph, function)
    # An op inside a loop or a branch runs an unknown number of times, so it is left out.
    if entry_point and (ops := [op for op in entry_point.children if _sums_products(op)]):
        in_floats = {_name(op) for op in ops if not op.results[0].type.element.startswith("i")}
        for name, flops in _count_flops(entry_point, ops, shapes).items():
            layers[name].flops, layers[name].in_integers = flops, name not in in_floats
    return layers


def _method(decision: Decision, widening: Widening | None) -> str:
    """Returns the method that hoistcheck chose for a use, or else where its weight is placed."""
    if widening and (decision.placement is Placement.INLINE or widening.method != Widen.COMPILER):
        return widening.method
    return _AS_IS if decision.reason == Reason.ROOT else decision.placement


def _name(op: Op) -> str:
    return describe_location(op.handle.location)


def _count_flops(
    entry: Op, ops: Sequence[Op], shapes: Sequence[tuple[int, ...]]
) -> dict[str, int | None]:
    names = list(map(_name, ops))
    extents = [list(_extents(op)) for op in ops]
    sizes = resolve_sizes(entry.handle, shapes, extents)
    counts: dict[str, int | None] = {}
    for name, found in zip(names, sizes, strict=True):
        so_far = counts.get(name, 0)
        counts[name] = None if found is None or so_far is None else so_far + 2 * prod(found)
    return counts


def _entry(graph: Graph, function: str) -> Op | None:
    """A torch function only forwards its arguments to its asynchronous twin."""
    named = {symbol_name(op.handle): op for op in graph.functions if op.name != "util.initializer"}
    return named.get(f"{function}$async") or named.get(function)


def _sums_products(op: Op) -> bool:
    found = as_contraction(op) or as_contraction(op, 0)
    return found is not None and len(list(_extents(op))) == found.loops.count


def _extents(op: Op) -> Iterator[tuple[Value, int]]:
    """Yields, for each loop, an operand and the dimension of it that the loop runs over."""
    assert op.loops
    found = {
        loop: (operand.value, dimension)
        for operand, dims in zip(op.operands, op.loops.dims, strict=True)
        for dimension, loop in enumerate(dims)
        if loop is not None
    }
    yield from found.values()
