"""Finds the kernels that make a product's input, if the three are attention's."""

from dataclasses import replace

from hoistcheck.codegen.attention import HELD_ROWS, Attention
from hoistcheck.codegen.gemm import Gemm
from hoistcheck.codegen.pointwise import Pointwise
from hoistcheck.expr.terms import Buffer, loads_in
from hoistcheck.fusion.grouping import readers
from hoistcheck.fusion.launches import Kernels, Launch
from hoistcheck.fusion.plans import Kind
from hoistcheck.ir.graph import Node, Op


def as_attention(kernels: Kernels, launch: Launch) -> Launch | None:
    """Returns one kernel in place of a matmul's and of the two before it, which it removes."""
    mixing = launch.kernel

    def made_only_for(buffer: Buffer, reader: Op) -> Launch | None:
        node = kernels.tensors.nodes.get(buffer)
        makers = (each for each in kernels.launches if each.result is node and not each.is_permuted)
        return next(makers, None) if node and _ends_in(node, reader) else None

    if not isinstance(mixing, Gemm) or launch.packing:
        return None
    middle = made_only_for(mixing.sums.inputs.buffer, launch.origin)
    if not middle or not isinstance(softmax := middle.kernel, Pointwise) or not softmax.row_totals:
        return None
    for load in loads_in(softmax.term):
        first = made_only_for(load.buffer, middle.ops[-1])
        if first and isinstance(first.kernel, Gemm):
            found = Attention(first.kernel, load.buffer, softmax, mixing)
            saves = found.rows.symbols or found.rows.factor >= 2 * HELD_ROWS
            if saves and found.goes_by_rows:
                kernels.launches = [
                    e for e in kernels.launches if e is not first and e is not middle
                ]
                ops = first.ops + middle.ops + launch.ops
                return replace(launch, kind=Kind.ATTENTION, kernel=found, ops=ops)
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
