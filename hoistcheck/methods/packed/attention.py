"""Finds the kernels that make a product's input, if the three are attention's."""

from hoistcheck.expr.terms import Buffer, loads_in
from hoistcheck.ir.graph import Node, Op
from hoistcheck.kernels.attention import HELD_ROWS, Attention
from hoistcheck.kernels.contraction import Contraction
from hoistcheck.kernels.mapping import Mapping
from hoistcheck.lifting.tensors import Tensors
from hoistcheck.methods.packed.dispatching import Dispatcher
from hoistcheck.methods.packed.grouping import readers


def as_attention(
    tensors: Tensors, dispatcher: Dispatcher, op: Op, mixing: Contraction
) -> Attention | None:
    """`mixing` is the kernel of `op`. IREE deletes the other two, as nothing then reads them."""

    def made_only_for(buffer: Buffer, reader: Op) -> Contraction | Mapping | None:
        node = tensors.nodes.get(buffer)
        return dispatcher.makers.get(node) if node and _ends_in(node, reader) else None

    softmax = made_only_for(mixing.sums.inputs.buffer, op)
    if not isinstance(softmax, Mapping) or not softmax.row_totals:
        return None
    last = tensors.nodes[mixing.sums.inputs.buffer].op
    assert last
    for load in loads_in(softmax.term):
        if isinstance(scoring := made_only_for(load.buffer, last), Contraction):
            found = Attention(scoring, load.buffer, softmax, mixing)
            saves = found.rows.symbols or found.rows.factor >= 2 * HELD_ROWS
            if saves and found.goes_by_rows:
                return found
    return None


def _ends_in(node: Node, last: Op) -> bool:
    """Is all that is made from a tensor read by one op in its block, and by nothing after that?"""
    if not node.op or node.op.handle.block != last.handle.block:
        return False
    pending = readers(node)
    for op in pending:
        if op is last:
            continue
        if op.position > last.position or not op.results:
            return False
        pending += [
            each for result in op.results for each in readers(result) if each not in pending
        ]
    return True
