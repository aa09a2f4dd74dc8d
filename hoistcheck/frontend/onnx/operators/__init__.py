"""The operators that onnxruntime's optimizer and model builders write, as standard operators.

Each family's file has a table, `OPERATORS`, and `REGISTRY` joins them.
"""

import onnx_ir as ir

from hoistcheck.frontend.onnx.editing import Builder
from hoistcheck.frontend.onnx.graphs import MICROSOFT, UnsupportedError, is_op
from hoistcheck.frontend.onnx.operators import (
    activations,
    attention,
    group_query,
    normalizations,
    products,
    rotary,
    windowed_cache,
)

_FAMILIES = (activations, attention, group_query, normalizations, products, rotary)
REGISTRY = {
    **{(MICROSOFT, name): each for family in _FAMILIES for name, each in family.OPERATORS.items()},
    **{("", name): each for name, each in rotary.STANDARD.items()},
}
"""Each operator, by its domain and name."""


def rewrite(node: ir.Node, build: Builder) -> str | None:
    """Replaces one of the registry's operators with standard ones."""
    operator = REGISTRY.get((node.domain, node.op_type))
    if operator is None:
        return None
    try:
        if windowed_cache.is_windowed(node):
            windowed_cache.make_ordinary(node, build)
            return "sliding_window_cache -> an ordinary cache, of which the latest rows are kept"
        build.replace(*operator.spell_out(node, build))
    except UnsupportedError as error:
        raise UnsupportedError(
            f"node {node.name!r} ({node.op_type}) cannot be compiled: {error}"
        ) from None
    return f"{node.op_type} -> standard operators"


def correct_domains(model: ir.Model) -> None:
    """onnxruntime puts one of its operators in the standard domain, where ONNX rejects it."""
    for node in model.graph.all_nodes():
        if is_op(node, "SimplifiedLayerNormalization"):
            node.domain = MICROSOFT
            model.opset_imports.setdefault(MICROSOFT, 1)
