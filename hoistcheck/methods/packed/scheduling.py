"""Replaces ops by kernels, in each function that has a planned product.

A product's kernel also does the elementwise ops that follow it, and leaves its result with the
channels last. Later kernels read that as it lies. The ops between the products get kernels too
where these are efficient: products of two activations, poolings, softmaxes and normalizations.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from hoistcheck.expr.errors import UnsupportedError
from hoistcheck.expr.indices import Axes, Axis, Size, logical_order, new_indices, product
from hoistcheck.expr.terms import Buffer, Term, loads_in
from hoistcheck.ir import mlir
from hoistcheck.ir.graph import Graph, Node, Op
from hoistcheck.ir.mlir import Operation
from hoistcheck.kernels.machines import Machine
from hoistcheck.kernels.mapping import Mapping as MappingKernel
from hoistcheck.lifting.contractions import as_contraction
from hoistcheck.lifting.gemm_view import GemmView, as_gemm
from hoistcheck.lifting.reading import Reader
from hoistcheck.lifting.scalars import IN_MEMORY, why_no_kernel
from hoistcheck.lifting.tensors import Tensors
from hoistcheck.lifting.views import is_view
from hoistcheck.methods.packed import grouping
from hoistcheck.methods.packed.dispatching import Dispatcher
from hoistcheck.methods.packed.grouping import Group
from hoistcheck.methods.packed.layers import Job, Layers, as_activations
from hoistcheck.methods.packed.packing import Store

_NO_INPUT = ("arith.constant", "tensor.empty", "util.global.load", "flow.tensor.constant")


@dataclass(frozen=True)
class _Claim:
    product: GemmView
    group: Group
    job: Job | None


def schedule(
    module: Operation, machine: Machine, store: Store, jobs: Mapping[Operation, Job]
) -> None:
    """`jobs` has the planned products, by their ops."""
    graph = Graph(module)
    tensors = Tensors(graph)
    dispatcher = Dispatcher(tensors, store)
    for function in graph.functions:
        ops = list(function.descendants())
        if any(op.handle in jobs for op in ops):
            _Scheduler(ops, tensors, machine, dispatcher).run(jobs)


class _Scheduler:
    def __init__(
        self, ops: Sequence[Op], tensors: Tensors, machine: Machine, dispatcher: Dispatcher
    ) -> None:
        self._tensors, self._machine, self._dispatcher = tensors, machine, dispatcher
        self._constants: set[Node] = set()
        for op in ops:
            if self._constants.issuperset(op.inputs) and (op.inputs or op.name in _NO_INPUT):
                self._constants.update(op.results)
        self._ops = [op for op in ops if op.results and op.results[0].type.is_tensor]
        self._layers = Layers(tensors, machine, dispatcher, self._constants)
        self._taken: set[Op] = set()

    def run(self, jobs: Mapping[Operation, Job]) -> None:
        """Of two products whose results are added, the later takes the addition."""
        claims: dict[Op, _Claim] = {}
        for op in reversed(self._ops):
            job = jobs.get(op.handle)
            found = (
                as_gemm(self._tensors, as_contraction(op, job.operand))
                if job
                else self._of_activations(op)
            )
            if found and (group := self._claim(found)):
                claims[group.ops[-1]] = _Claim(found, group, job)
            elif job:
                raise UnsupportedError("no kernel stores its consumer's result")
        for op in self._ops:
            if claim := claims.get(op):
                with mlir.InsertionPoint(op.handle), claim.product.op.handle.location:
                    self._layers.emit(claim.product, claim.group, claim.job)
            elif op not in self._taken and op.results[0] not in self._constants:
                self._try_mapping(op)

    def _of_activations(self, op: Op) -> GemmView | None:
        if (
            not op.loops
            or not op.loops.reductions
            or not self._constants.isdisjoint(op.operands[:2])
        ):
            return None
        return as_activations(self._tensors, self._machine, op)

    def _groups(self, anchor: Op, *, reductions: bool) -> list[Group]:
        found = grouping.groups_from(
            self._tensors, anchor, lambda op: op not in self._taken, reductions=reductions
        )
        return [group for group in found if group.result.type.element in IN_MEMORY]

    def _claim(self, found: GemmView) -> Group | None:
        for group in self._groups(found.op, reductions=False):
            with suppress(UnsupportedError):
                self._layers.result(found, group)
                self._taken.update(group.ops)
                return group
        return None

    def _try_mapping(self, op: Op) -> None:
        tensors = self._tensors
        reduces = grouping.is_reduction(tensors, op)
        if not reduces and not self._follows_channels_last(op):
            return
        for group in self._groups(op, reductions=reduces):
            for inlines in (True, False):
                with suppress(UnsupportedError):
                    self._map(group, "reduce" if reduces else "elementwise", inlines=inlines)
                    self._taken.update(group.ops)
                    return

    def _follows_channels_last(self, op: Op) -> bool:
        """Left to IREE, such an op would transpose its input, and the next kernel its result."""
        tensors = self._tensors
        if not grouping.is_elementwise(tensors, op) or is_view(op):
            return False

        def is_permuted(node: Node) -> bool:
            while (
                node not in tensors.permuted and node.op and node not in self._dispatcher.replaced
            ):
                if not is_view(node.op) and not grouping.is_widening(tensors, node.op):
                    break
                node = node.op.operands[0]
            return node in tensors.permuted

        return not grouping.is_widening(tensors, op) and any(map(is_permuted, op.operands[:-1]))

    def _map(self, group: Group, name: str, *, inlines: bool) -> None:
        tensors, node = self._tensors, group.result
        indices = new_indices(tensors.shapes.of(node))
        computes = grouping.inliner(tensors, group.ops, indices, inlines=inlines)
        reader = Reader(tensors, computes, stops=self._dispatcher.replaced.__contains__)
        term = reader.element(node, indices)
        inside = {result for op in group.ops for result in op.results}
        if why_no_kernel(term) or any(
            tensors.nodes.get(e.buffer) in inside for e in loads_in(term)
        ):
            raise UnsupportedError("no kernel computes it")
        output = Buffer(term.type, product(tensors.shapes.of(node)))
        order = _memory_order(term, logical_order(indices))
        mapping = MappingKernel.over(self._machine, term, order, output)
        if not output.size.factor or not mapping.is_efficient:
            raise UnsupportedError("IREE's own loops suit it as well")
        with mlir.InsertionPoint(group.ops[-1].handle), group.ops[0].handle.location:
            self._dispatcher.replace(node, mapping, name, indices, order)


def _memory_order(term: Term, axes: Axes) -> Axes:
    """Orders a result's axes as they lie in the first tensor that spans them all."""
    strides = next(
        (s for load in loads_in(term) if (s := load.offset.strides).keys() >= {*axes}), None
    )
    if not strides:
        return axes

    def distance(axis: Axis) -> int:
        stride: Size = strides[axis]
        return -abs(stride.factor) << 10 * len(stride.symbols)

    return tuple(sorted(axes, key=distance))
