"""Gives kernels to the ops of each function that has a use of the method `packed`.

A contraction's kernel also does the elementwise ops that follow it, and leaves its result with the
channels last. Later kernels read that as it lies. The ops between the contractions get kernels too
where these are efficient: products of two activations, poolings, softmaxes and normalizations.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from hoistcheck.codegen.instruction_sets import InstructionSet
from hoistcheck.codegen.pointwise import Pointwise
from hoistcheck.expr.errors import UnsupportedError
from hoistcheck.expr.indices import Axes, Axis, logical_order, new_indices, product
from hoistcheck.expr.terms import Buffer, Term, loads_in
from hoistcheck.fusion import grouping
from hoistcheck.fusion.attention import Scores, as_mixing, read_softmax, scores_from
from hoistcheck.fusion.gemms import Claim, Gemms, as_activations
from hoistcheck.fusion.grouping import Group
from hoistcheck.fusion.launches import Kernels, Launch, Request, layer_of
from hoistcheck.fusion.plans import Kind, Unfused
from hoistcheck.ir.graph import Graph, Node, Op
from hoistcheck.lifting.contractions import as_contraction
from hoistcheck.lifting.gemm_view import GemmView, as_gemm
from hoistcheck.lifting.tensors import Tensors
from hoistcheck.lifting.views import is_view

_NO_INPUT = ("arith.constant", "tensor.empty", "util.global.load", "flow.tensor.constant")


def plan_kernels(
    graph: Graph, isa: InstructionSet, requests: Sequence[Request], stored: Collection[Node]
) -> Kernels:
    """`stored` has the constant values that get a global."""
    kernels = Kernels(Tensors(graph), isa, set(stored))
    by_op = {request.weight.view.op: request for request in requests}
    functions = {op.function for op in by_op}
    for function in filter(functions.__contains__, graph.functions):
        _Planner(list(function.descendants()), kernels).run(by_op)
    return kernels


class _Planner:
    def __init__(self, ops: Sequence[Op], kernels: Kernels) -> None:
        self._kernels, self._tensors = kernels, kernels.tensors
        self._constants: set[Node] = set()
        for op in ops:
            if self._constants.issuperset(op.inputs) and (op.inputs or op.name in _NO_INPUT):
                self._constants.update(op.results)
        self._ops = [op for op in ops if op.results and op.results[0].type.is_tensor]
        self._gemms = Gemms(kernels, self._constants)
        self._taken: set[Op] = set()
        found = (scores_from(self._tensors, op) for op in ops if self._multiplies_activations(op))
        self._scores = {op: each for each in found if each for op in each.readers}
        """For an op that reads what is made of a matmul, if that has a reduction."""

    def run(self, requests: Mapping[Op, Request]) -> None:
        """Of two contractions whose results are added, the later takes the addition."""
        claims: dict[Op, Claim] = {}
        for op in reversed(self._ops):
            if claim := self._claim(op, requests.get(op)):
                self._taken.update(claim.ops)
                claims[claim.ops[-1]] = claim
        for op in self._ops:
            if op in claims:
                self._kernels.add(self._gemms.launch(claims[op]))
            elif op not in self._taken and op.results[0] not in self._constants:
                self._try_pointwise(op)

    def _claim(self, op: Op, request: Request | None) -> Claim | None:
        if request:
            return self._with_epilogue(as_gemm(self._tensors, request.weight.view), request)
        if op in self._taken or not self._multiplies_activations(op):
            return None
        refused: tuple[Unfused, ...] = ()
        if scores := self._scores.get(op):
            try:
                return self._as_attention(op, scores)
            except UnsupportedError as error:
                refused = (Unfused(layer_of(scores.ops[0]), f"not as attention, since {error}"),)
        try:
            claim = self._with_epilogue(as_activations(self._tensors, op), None)
        except UnsupportedError as error:
            self._kernels.left_to_iree += *refused, Unfused(layer_of(op), str(error))
            return None
        return replace(claim, refused=refused + claim.refused)

    def _multiplies_activations(self, op: Op) -> bool:
        return bool(as_contraction(op)) and self._constants.isdisjoint(op.operands[:2])

    def _as_attention(self, op: Op, scores: Scores) -> Claim:
        claim = self._with_epilogue(as_mixing(self._tensors, scores, op), None)
        along = self._gemms.epilogue(claim.view, claim.group).along
        read_softmax(self._kernels, scores, claim.view, along)
        return replace(claim, scores=scores)

    def _with_epilogue(self, view: GemmView, request: Request | None) -> Claim:
        """Takes the largest group of ops that a kernel can do."""
        reason = ""
        for group in grouping.groups_from(self._tensors, view.op, self._taken, reductions=False):
            try:
                self._gemms.epilogue(view, group)
                return Claim(view, group, request, self._refused(group, reason))
            except UnsupportedError as error:
                reason = str(error)
        raise UnsupportedError(reason)

    def _refused(self, group: Group, reason: str) -> tuple[Unfused, ...]:
        """Says why a group does not go on. `reason` is why the next larger one has no kernel."""
        readers = grouping.elementwise_readers(self._tensors, group.result)

        def why(op: Op) -> str:
            if op in self._taken:
                return "a later kernel does it"
            if grouping.is_widening(self._tensors, op):
                return "it widens, which its own readers do"
            return reason or "the tensor that it reads is stored anyway"

        return tuple(dict.fromkeys(Unfused(layer_of(op), why(op)) for op in readers))

    def _try_pointwise(self, op: Op) -> None:
        reduces = grouping.is_reduction(self._tensors, op)
        if not reduces and not self._follows_channels_last(op):
            return
        kind, reason = Kind.REDUCE if reduces else Kind.ELEMENTWISE, ""
        for group in grouping.groups_from(self._tensors, op, self._taken, reductions=reduces):
            refused = self._refused(group, reason)
            for inlines in (True, False):
                try:
                    self._kernels.add(self._pointwise(kind, group, refused, inlines=inlines))
                    self._taken.update(group.ops)
                    return
                except UnsupportedError as error:
                    reason = str(error)
        self._kernels.left_to_iree.append(Unfused(layer_of(op), reason))

    def _follows_channels_last(self, op: Op) -> bool:
        """Left to IREE, such an op would transpose its input, and the next kernel its result."""
        tensors = self._tensors
        if not grouping.is_elementwise(tensors, op) or is_view(op):
            return False

        def is_permuted(node: Node) -> bool:
            while node.op and node not in self._kernels.boundaries:
                if not is_view(node.op) and not grouping.is_widening(tensors, node.op):
                    break
                node = node.op.operands[0]
            return node in tensors.permuted

        return not grouping.is_widening(tensors, op) and any(map(is_permuted, op.operands[:-1]))

    def _pointwise(
        self, kind: Kind, group: Group, refused: tuple[Unfused, ...], *, inlines: bool
    ) -> Launch:
        shape = self._tensors.shapes.of(group.result)
        indices = new_indices(shape)
        reader = group.reader(self._kernels, indices, inlines=inlines)
        term = group.checked(self._tensors, reader.element(group.result, indices))
        order = _memory_order(term, logical_order(indices))
        kernel = Pointwise.over(self._kernels.isa, term, order, Buffer(term.type, product(shape)))
        if not kernel.output.size.factor or not kernel.is_efficient:
            raise UnsupportedError("a kernel would gather its elements, or repeat a reduction")
        return Launch(kind, kernel, group.ops[0], group.ops, indices, order, refused=refused)


def _memory_order(term: Term, axes: Axes) -> Axes:
    """Orders a result's axes as they lie in the first tensor that spans them all."""
    strides = next(
        (s for load in loads_in(term) if (s := load.offset.strides).keys() >= {*axes}), None
    )
    if not strides:
        return axes

    def distance(axis: Axis) -> int:
        return -abs(strides[axis].factor) << 10 * len(strides[axis].symbols)

    return tuple(sorted(axes, key=distance))
