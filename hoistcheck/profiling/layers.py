"""What each layer of the source does: the products that it sums, and the weight that it reads.

They are read before any policy has rewritten the model, so a layer counts the same work under all.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from math import prod

from hoistcheck.analysis.expressions import Expressions
from hoistcheck.analysis.records import Consumer, Placement, Reason
from hoistcheck.fusion.plans import KernelPlan, Kind
from hoistcheck.ir.graph import Op
from hoistcheck.ir.mlir import Operation
from hoistcheck.ir.names import describe_location
from hoistcheck.lifting.contractions import as_contraction
from hoistcheck.methods.settings import Widen
from hoistcheck.pipeline.dynamic_sizes import Sizes, sizes_in_call
from hoistcheck.pipeline.layer_records import Call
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
    kernels: tuple[KernelPlan, ...] = ()

    def add_flops(self, flops: int | None) -> None:
        """An unknown count leaves the total unknown."""
        self.flops = None if flops is None or self.flops is None else self.flops + flops

    def reads(self, weight: str, size: int, method: str) -> None:
        if size > self.weight_bytes:
            self.weight, self.weight_bytes, self.method = weight, size, str(method)


def read_layers(
    lowered: Operation, plan: Plan, function: str, shapes: Sequence[tuple[int, ...]]
) -> dict[str, Layer]:
    """Returns the layers by name, for a call with inputs of these shapes."""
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
    # An op inside a loop or a branch runs an unknown number of times, so it is left out.
    ops = [
        op
        for op in expressions.graph.ops
        if op.parent is op.function
        and op.function.name != "util.initializer"
        and op.function_name == function
        and (as_contraction(op) or as_contraction(op, 0))
    ]
    in_floats = {_name(op) for op in ops if not op.results[0].type.element.startswith("i")}
    sizes = sizes_in_call(
        lowered, Call(function, tuple(shapes)), [n for op in ops for n in op.operands]
    )
    for name in dict.fromkeys(map(_name, ops)):
        layers[name].flops, layers[name].in_integers = 0, name not in in_floats
    for op in ops:
        layers[_name(op)].add_flops(_flops(op, sizes))
    kernels = [kernel for kernel in plan.kernels if kernel.function == function]
    own = {kernel.layers[0] for kernel in kernels}
    for kernel in kernels:
        layer = layers[kernel.layers[0]]
        layer.kernels += (kernel,)
        for name in kernel.layers[1:] if kernel.kind is Kind.ATTENTION else ():
            if name not in own and layers[name].flops:
                layer.add_flops(layers[name].flops)
    return layers


def _method(decision: Decision, widening: Widening | None) -> str:
    """Returns the method that hoistcheck chose for a use, or else where its weight is placed."""
    if widening and (decision.placement is Placement.INLINE or widening.method != Widen.COMPILER):
        return widening.method
    return _AS_IS if decision.reason == Reason.ROOT else decision.placement


def _name(op: Op) -> str:
    return describe_location(op.handle.location)


def _flops(op: Op, sizes: Sizes) -> int | None:
    """Returns None if a loop's size depends on the inputs' values."""
    assert op.loops
    extents: dict[int | None, int] = {}
    for operand, dims in zip(op.operands, op.loops.dims, strict=True):
        dynamic = iter(sizes.get(operand, ()))
        shape = (next(dynamic, None) if size is None else size for size in operand.type.shape or ())
        extents |= {loop: size for loop, size in zip(dims, shape, strict=True) if size is not None}
    extents.pop(None, None)
    return 2 * prod(extents.values()) if len(extents) == op.loops.count else None
