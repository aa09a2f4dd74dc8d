"""Carries out a plan on the IR that was analysed."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from hoistcheck.analysis.expressions import Expressions
from hoistcheck.analysis.records import Placement
from hoistcheck.enforce.kernels import write_kernels
from hoistcheck.enforce.look_ups import redirect_look_ups
from hoistcheck.enforce.packed_weights import PackedWeights
from hoistcheck.enforce.storing import store
from hoistcheck.fusion.launches import Kernels
from hoistcheck.ir import mlir
from hoistcheck.ir.graph import Node
from hoistcheck.ir.mlir import Block, Value
from hoistcheck.methods.base import Choice, EmitError
from hoistcheck.methods.registry import method_named
from hoistcheck.methods.sources import Sources
from hoistcheck.policy.plan import Entry
from hoistcheck.support.compiler_messages import shorten


def carry_out(
    expressions: Expressions,
    stored: Mapping[Node, Entry],
    choices: Sequence[Choice[object]],
    kernels: Kernels | None,
) -> None:
    """Rewrites the module, so that stock IREE places each candidate as decided."""
    module = expressions.graph.module
    loads, weights = store(expressions, stored), PackedWeights(module)
    inline = [choice for choice in choices if choice.site.placement is Placement.INLINE]
    sources: dict[Block, Sources] = defaultdict(lambda: Sources(expressions, loads))
    if kernels:
        reads = [choice.site.read.node for choice in inline]
        in_calls = expressions.upstream(reads, loads.__contains__).difference(loads)

        def value_of(node: Node, block: Block) -> Value:
            is_inline = node in in_calls and expressions.is_computed(node)
            return sources[block].inline(node) if is_inline else node.value

        write_kernels(kernels, weights, value_of)
        sources.clear()
    anchors = {id(choice): method_named(choice.method).anchor(choice) for choice in inline}
    for choice in sorted(inline, key=lambda each: anchors[id(each)].position):
        anchor = anchors[id(choice)].handle
        with mlir.InsertionPoint(anchor), choice.site.read.op.handle.location:
            method_named(choice.method).emit(choice, sources[anchor.block])
    for node, load in loads.items():
        node.value.replace_all_uses_with(load)
    for launch in kernels.launches if kernels else ():
        redirect_look_ups(launch, weights)
    try:
        module.verify()
    except mlir.MLIRError as error:
        raise EmitError(f"it made invalid IR.\n{shorten(str(error))}") from None
