"""The last step before the import: what ONNX cannot say becomes calls of functions written in MLIR.

That is attention as a hand-made dispatch, a cache that is updated in place, checks of sizes, and
products with packed weights.
"""

import onnx_ir as ir

from hoistcheck.frontend.onnx.editing import Session
from hoistcheck.frontend.onnx.native import attention, blocked_product, calls, fixed_cache
from hoistcheck.frontend.onnx.operators.base import may_be_native
from hoistcheck.frontend.onnx.operators.group_query import suits_dispatch
from hoistcheck.frontend.onnx.operators.windowed_cache import WINDOW
from hoistcheck.frontend.onnx.repairs.packed_matmul import suits_call
from hoistcheck.frontend.onnx.sizes import simplifying, symbolic


def apply(session: Session) -> None:
    """Rewrites a prepared model, which is then no longer valid ONNX."""
    simplifying.drop_copies(session)
    in_place = fixed_cache.apply(session) if session.options.cache_length else set()
    for node in [node for node in session.model.graph if may_be_native(session, node)]:
        if suits_dispatch(node):
            attention.lower(session, node, in_place=node in in_place)
        elif suits_call(node):
            blocked_product.lower(session, node)
    for value in session.model.graph.inputs:
        if WINDOW in value.meta:
            _check_capacity(session, value)
    sizes = symbolic.refine(session.model)
    for assumption in sizes.assumptions:
        _check(session, assumption)
    simplifying.simplify(session, sizes)


def _check_capacity(session: Session, cache: ir.Value) -> None:
    least, first = cache.meta[WINDOW], session.model.graph[0]
    message = f"{cache.name!r} holds a sliding window. Give it at least {least} positions"
    calls.insert(session, first, "least_length", {"cache": cache}, {}, least=least, message=message)


def _check(session: Session, assumption: symbolic.Assumption) -> None:
    """IREE takes dynamic sizes that meet to be equal, and reads past the end if they are not."""
    (first, first_axis), (second, second_axis) = assumption.first, assumption.second
    message = (
        f"the sizes of the inputs do not fit together at node {assumption.node.name!r}: "
        f"{assumption.description}"
    )
    calls.insert(
        session,
        assumption.node,
        "equal_sizes",
        {"first": first, "second": second},
        {},
        axes=(first_axis, second_axis),
        message=message,
    )
