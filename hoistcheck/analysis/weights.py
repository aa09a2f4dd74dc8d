"""Roots that a matmul or a convolution reads as they are, as an integer or an f32 layer does.

Nothing is computed from such a weight, so there is nothing to place. A method may still store it
in another layout, and for that it is described like a candidate.
"""

import hashlib

from hoistcheck.analysis.expressions import Expressions
from hoistcheck.analysis.records import Candidate, Placement, Reason, Step, Stock
from hoistcheck.analysis.uses import describe_use
from hoistcheck.ir.graph import Node


def describe_weights(expressions: Expressions, *, tiles_late: bool) -> dict[Node, Candidate]:
    """Returns a record of each such root."""
    records = {}
    for node, reads in expressions.reads.items():
        root = expressions.roots.get(node)
        uses = tuple(describe_use(read, tiles_late=tiles_late) for read in reads) if root else ()
        if not root or not node.op or not any(use.consumer.contracts for use in uses):
            continue
        function = node.op.function_name
        identity = ascii((function, root.key, str(node.type)))
        kind = "parameter" if root.parameter else "constant"
        records[node] = Candidate(
            id=hashlib.sha256(identity.encode()).hexdigest()[:10],
            name=root.name,
            function=function,
            location="",
            source_type=root.type,
            result_type=str(node.type),
            element_type=node.type.element,
            elements=node.type.elements,
            source_bytes=root.bytes,
            result_bytes=root.bytes,
            net_bytes=0,
            compact_bytes=root.bytes,
            widened=False,
            sources_die=True,
            cannot_fold=None,
            stock=Stock(Placement.FOLD, Reason.ROOT, Reason.ROOT),
            roots=(root,),
            uses=uses,
            chain=(Step(kind, str(node.type), root.bytes, name=root.name),),
        )
    return records
