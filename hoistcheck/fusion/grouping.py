"""Finds the ops after an anchor that one kernel can also do, and those before it."""

from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass
from heapq import heappop, heappush

from hoistcheck.expr.computable import IN_MEMORY, why_no_kernel
from hoistcheck.expr.errors import UnsupportedError
from hoistcheck.expr.indices import Axes, Indices, atoms
from hoistcheck.expr.terms import Term, loads_in
from hoistcheck.fusion.launches import Kernels
from hoistcheck.ir.graph import Node, Op
from hoistcheck.lifting.gemm_view import is_plain
from hoistcheck.lifting.reading import Reader
from hoistcheck.lifting.tensors import Tensors
from hoistcheck.lifting.views import RESHAPES, is_view, joined_by

MOST_OPS = 40
# A reduction computes its operand anew, so the work of nested ones multiplies.
_MOST_REDUCTIONS = 3


@dataclass(frozen=True)
class Group:
    """Some ops, of whose results only the last is read by any other op."""

    ops: tuple[Op, ...]

    @property
    def result(self) -> Node:
        return self.ops[-1].results[0]

    def reader(
        self,
        kernels: Kernels,
        root: Indices,
        given: Mapping[Node, Callable[[Indices], Term]] = {},
        *,
        inlines: bool,
    ) -> Reader:
        """Returns a reader that computes the ops. With `inlines`, also free ones before them."""
        computes = inliner(kernels.tensors, self.ops, root, inlines=inlines)
        return Reader(kernels.tensors, computes, given, stops=kernels.boundaries.__contains__)

    def checked(self, tensors: Tensors, term: Term) -> Term:
        """Raises UnsupportedError unless a kernel can compute the result's term, and store it."""
        inside = {result for op in self.ops for result in op.results}
        if any(tensors.nodes.get(load.buffer) in inside for load in loads_in(term)):
            raise UnsupportedError("a kernel cannot follow its indices")
        if reason := why_no_kernel(term, has_positions=True):
            raise UnsupportedError(reason)
        if term.type not in IN_MEMORY:
            raise UnsupportedError(f"a kernel cannot store {term.type}")
        return term


def readers(node: Node) -> list[Op]:
    """Returns the ops that read a tensor's elements."""
    return [op for op in dict.fromkeys(node.users) if op.name != "tensor.dim"]


def elementwise_readers(tensors: Tensors, node: Node) -> Iterator[Op]:
    """Yields the elementwise ops that compute something from a tensor, or from a reshape of it."""
    for op in readers(node):
        if op.name in RESHAPES:
            yield from elementwise_readers(tensors, op.results[0])
        elif is_elementwise(tensors, op) and not is_view(op):
            yield op


def is_elementwise(tensors: Tensors, op: Op) -> bool:
    return tensors.is_elementwise(op) and op.name != "linalg.fill" and is_plain(op)


def is_concatenation(op: Op) -> bool:
    return bool(joined_by(op)) and is_plain(op)


def gathered_from(op: Op) -> list[Node]:
    """Returns the tensors that an op's body reads at positions of its own choice."""
    return [each.operands[0] for each in op.children if each.name == "tensor.extract"]


def is_reduction(tensors: Tensors, op: Op) -> bool:
    """Does it reduce one tensor? A pooling's second input only gives the window's size."""
    if not op.loops or not op.loops.reductions or len(op.results) != 1:
        return op.name == "linalg.softmax" and is_plain(op)
    inputs = list(op.loops.body.arguments)[: op.loops.inputs]
    return sum(any(True for _ in each.uses) for each in inputs) == 1 and is_plain(op)


def is_widening(tensors: Tensors, op: Op) -> bool:
    """Does it only cast or dequantize one tensor? Then each reader had better do that itself."""
    if not is_elementwise(tensors, op) or any(c.name.startswith("math.") for c in op.children):
        return False
    result = op.results[0].type
    rank = len(result.shape or ())
    whole = [each.type for each in op.operands[:-1] if each.type.is_tensor]
    whole = [each for each in whole if len(each.shape or ()) == rank]
    return len(whole) == 1 and 1 < whole[0].bits < result.bits


def groups_from(
    tensors: Tensors, anchor: Op, taken: Container[Op], *, reductions: bool
) -> Iterator[Group]:
    """Yields the groups that start at `anchor`, the largest first. None holds a `taken` op."""
    ops, ends = [anchor], [1]
    waiting: list[tuple[int, Op]] = []
    unread: dict[Node, set[Op]] = {}

    def fits(op: Op) -> bool:
        if op.handle.block != anchor.handle.block or op in taken:
            return False
        reshapes = op.name in RESHAPES and not any(each in unread for each in op.operands[1:])
        if any(each in unread or each is ops[-1].results[0] for each in gathered_from(op)):
            return False
        return reshapes or is_elementwise(tensors, op) or (reductions and is_reduction(tensors, op))

    while len(ops) < MOST_OPS:
        users = readers(ops[-1].results[0])
        if not users or not all(map(fits, users)):
            break
        unread[ops[-1].results[0]] = set(users)
        for user in users:
            if all(user is not each for _, each in waiting):
                heappush(waiting, (user.position, user))
        op = heappop(waiting)[1]
        ops.append(op)
        if sum(is_reduction(tensors, each) for each in ops) > _MOST_REDUCTIONS:
            break
        unread = {node: rest for node, left in unread.items() if (rest := left - {op})}
        if not unread:
            ends.append(len(ops))
    while len(ends) > 1 and _ends_wider(tensors, ops[: ends[-1]]):
        ends.pop()
    for end in reversed(ends):
        yield Group(tuple(ops[:end]))


def _ends_wider(tensors: Tensors, ops: list[Op]) -> bool:
    last = next((op for op in reversed(ops[1:]) if op.name not in RESHAPES), None)
    return last is not None and is_widening(tensors, last)


def inliner(
    tensors: Tensors, group: tuple[Op, ...], root: Indices, *, inlines: bool = True
) -> Callable[[Node, Indices, Axes | None], bool]:
    """Returns a reader's test of which ops to compute: the group's, and those that cost nothing.

    An op with one reader costs nothing more, if the kernel needs each of its elements once.
    """

    def computes(node: Node, indices: Indices, within: Axes | None) -> bool:
        op = node.op
        if op in group:
            return True
        if not op or not inlines or not (is_elementwise(tensors, op) or is_concatenation(op)):
            return False
        if is_widening(tensors, op):
            return True
        needed = atoms(within) if within else [axis for index in root for axis in index.strides]
        found = {axis for index in indices for axis in index.strides}
        slides = any(len(set(index.strides.values())) < len(index.strides) for index in indices)
        windowed = within is not None and not all(index.as_axes() is not None for index in indices)
        return len(readers(node)) == 1 and found >= set(needed) and not slides and not windowed

    return computes
