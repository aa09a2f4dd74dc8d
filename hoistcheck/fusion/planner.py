"""Gives kernels to the ops of each function that has a use of the method `packed`.

A contraction's kernel also does the elementwise ops that follow it, and leaves its result with the
channels last. Later kernels read that as it lies. The ops between the contractions get kernels too
where these are efficient: products of two activations, poolings, softmaxes and normalizations.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from hoistcheck.codegen.access import in_memory_order
from hoistcheck.codegen.instruction_sets import InstructionSet
from hoistcheck.codegen.pointwise import Pointwise
from hoistcheck.expr.errors import UnsupportedError
from hoistcheck.expr.indices import logical_order, new_indices, product
from hoistcheck.expr.terms import Buffer
from hoistcheck.fusion import grouping
from hoistcheck.fusion.attention import Scores, as_mixing, read_softmax, scores_from
from hoistcheck.fusion.gemms import Claim, Gemms, as_activations
from hoistcheck.fusion.grouping import Group, gathered_from
from hoistcheck.fusion.launches import Kernels, Launch, Request, layer_of
from hoistcheck.fusion.plans import Kind, Unfused
from hoistcheck.ir.graph import Graph, Node, Op
from hoistcheck.lifting.contractions import as_contraction
from hoistcheck.lifting.gemm_view import GemmView, as_gemm
from hoistcheck.lifting.tensors import Tensors
from hoistcheck.lifting.views import behind_reshapes, is_view, joined_by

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
        self._tensors.activations.update(
            {each for op in ops for each in op.inputs} - self._constants
        )
        self._convolutions: set[Op] = set()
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
                if claim.view.windows and claim.view.has_microkernel:
                    self._convolutions.add(op)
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
        """A table that is made from its positions alone, as a Fourier basis is, is no weight."""
        if not as_contraction(op) or op.results[0] in self._constants:
            return False
        constants = (behind_reshapes(each) for each in op.operands[:2] if each in self._constants)
        return all(
            _is_generated(each) and each not in self._kernels.boundaries for each in constants
        )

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
        if not reduces and not self._is_slow_in_iree(op):
            return
        kind, reason = Kind.REDUCE if reduces else Kind.ELEMENTWISE, ""
        for group in grouping.groups_from(self._tensors, op, self._taken, reductions=reduces):
            refused = self._refused(group, reason)
            for inlines in (True, False):
                try:
                    launch = self._pointwise(kind, group, refused, inlines=inlines)
                    if not reduces and (convolution := self._only_padded_for(group.result)):
                        self._kernels.deferred[convolution] = group.ops
                    else:
                        self._kernels.add(launch)
                    self._taken.update(group.ops)
                    return
                except UnsupportedError as error:
                    reason = str(error)
        self._kernels.left_to_iree.append(Unfused(layer_of(op), reason))

    def _only_padded_for(self, node: Node) -> Op | None:
        """Returns the convolution for whose padded input alone a tensor is read, if any."""
        match grouping.readers(node):
            case [Op(name="tensor.pad") as pad] if is_view(pad):
                found = grouping.readers(pad.results[0])
                return found[0] if len(found) == 1 and found[0] in self._convolutions else None
        return None

    def _is_slow_in_iree(self, op: Op) -> bool:
        """IREE gathers single elements, and transposes what a kernel has left channels-last."""
        tensors = self._tensors
        if grouping.is_concatenation(op):
            operands = [step.operands[0] for step in joined_by(op)]
        elif not grouping.is_elementwise(tensors, op) or is_view(op):
            return False
        elif any(each.type.shape and each in tensors.activations for each in gathered_from(op)):
            return True
        else:
            operands = [] if grouping.is_widening(tensors, op) else op.operands[:-1]

        def is_permuted(node: Node) -> bool:
            while node.op and node not in self._kernels.boundaries:
                if not is_view(node.op) and not grouping.is_widening(tensors, node.op):
                    break
                node = node.op.operands[0]
            return node in tensors.permuted

        return any(map(is_permuted, operands))

    def _pointwise(
        self, kind: Kind, group: Group, refused: tuple[Unfused, ...], *, inlines: bool
    ) -> Launch:
        shape = self._tensors.shapes.of(group.result)
        indices = new_indices(shape)
        reader = group.reader(self._kernels, indices, inlines=inlines)
        term = group.checked(self._tensors, reader.element(group.result, indices))
        order = in_memory_order(term, logical_order(indices))
        kernel = Pointwise.over(self._kernels.isa, term, order, Buffer(term.type, product(shape)))
        if not kernel.output.size.factor or not kernel.is_efficient:
            raise UnsupportedError("a kernel would gather its elements, or repeat a reduction")
        return Launch(kind, kernel, group.ops[0], group.ops, indices, order, refused=refused)


def _is_generated(node: Node) -> bool:
    op = node.op
    return bool(op and op.loops and not op.loops.inputs and not gathered_from(op))
