"""Has a language model compute the logits of its last token only.

Its head treats each token on its own, so the last row can be picked before the head instead of
after it. The rewrite works on the graph as it was exported, and needs no shapes.
"""

import onnx_ir as ir

from hoistcheck.frontend.onnx import graphs

LAST_TOKEN = "hoistcheck.last_token"
"""The key in a model's `meta` that says it was rewritten."""

_PRODUCTS = (
    *("MatMul", "MatMulInteger", "QLinearMatMul"),
    *("MatMulBnb4", "MatMulIntegerToFloat", "MatMulNBits"),
)
"""Each row of the result comes from the same row of the first input."""
_ELEMENTWISE = ("Add", "Cast", "Clip", "Div", "Identity", "Mul", "Sub", "Tanh")
_QUANTIZING = ("DequantizeLinear", "QuantizeLinear")


def keep_last_token(model: ir.Model) -> str:
    """Gives the logits a length of 1. Returns a phrase that says where the others are dropped."""
    graph = model.graph
    logits = next((value for value in graph.outputs if value.name == "logits"), None)
    if logits is None or (logits.shape is not None and len(logits.shape) != 3):
        raise graphs.UnsupportedError(
            "--last-token needs an output named logits, with a row for each token of each "
            "sequence. Leave it out."
        )
    skipped = _rewrite(graph, logits)
    model.meta[LAST_TOKEN] = True
    return (
        f"only the last token is kept, from {'before' if skipped else 'after'} the head's product"
    )


def _rewrite(graph: ir.Graph, logits: ir.Value) -> bool:
    """Rewrites one output of a graph. Returns whether a product now has one row."""
    node = logits.producer()
    if node and graphs.is_op(node, "If") and not logits.uses():
        # A merged decoder has a head in each branch.
        _shorten(logits)
        done = [
            _rewrite(each, each.outputs[logits.index() or 0]) for each in graphs.subgraphs(node)
        ]
        return all(done)
    head: list[ir.Node] = []
    rows, reader = logits, None
    while (node := rows.producer()) and node.graph is graph:
        index = _input_with_rows(node)
        is_shared = len(rows.uses()) + rows.is_graph_output() > 1
        if index is None or is_shared:
            break
        head.append(node)
        rows, reader = graphs.operand(node, index), (node, index)
    last = _last_row(graph, rows, reader[0] if reader else None)
    if reader:
        reader[0].replace_input_with(reader[1], last)
    else:
        graph.outputs[graph.outputs.index(logits)] = last
        last.name, logits.name = logits.name, last.name
    for each in head:
        _shorten(each.outputs[0])
    return any(each.op_type in _PRODUCTS for each in head)


def _input_with_rows(node: ir.Node) -> int | None:
    """Returns the one input whose rows a node maps to its own, each on its own, if there is one."""
    if node.domain not in ("", graphs.MICROSOFT):
        return None
    if node.op_type in ("MatMul", "MatMulBnb4", "MatMulNBits"):
        return 0
    if node.op_type in _QUANTIZING:
        scale = graphs.constant_tensor(graphs.operand(node, 1))
        return 0 if scale is not None and scale.size == 1 else None
    if node.op_type not in (*_ELEMENTWISE, *_PRODUCTS):
        return None
    varying = [index for index, value in enumerate(node.inputs) if not _is_same_for_all_rows(value)]
    if node.op_type in _PRODUCTS:
        weight = 3 if node.op_type == "QLinearMatMul" else 1
        return 0 if set(varying) <= {0, weight} else None
    return varying[0] if len(varying) == 1 else None


def _is_same_for_all_rows(value: ir.Value | None) -> bool:
    """Is a value known to be a scalar, or a vector along the last axis?"""
    if value is None:
        return True
    if (tensor := graphs.constant_tensor(value)) is not None:
        return all(size == 1 for size in tensor.shape[:-1])
    node = value.producer()
    if graphs.is_op(node, "DynamicQuantizeLinear"):
        return value.index() != 0
    is_elementwise = graphs.is_op(node, *_ELEMENTWISE, "DequantizeLinear")
    return node is not None and is_elementwise and all(map(_is_same_for_all_rows, node.inputs))


def _last_row(graph: ir.Graph, rows: ir.Value, before: ir.Node | None) -> ir.Value:
    """Unlike a Slice, a Gather is known to give exactly one row."""
    stem = f"{rows.name}/last_token"
    index = ir.node(
        "Constant", [], {"value": ir.tensor([-1], ir.DataType.INT64)}, name=f"{stem}/at"
    )
    gather = ir.node("Gather", [rows, index.outputs[0]], {"axis": -2}, name=stem)
    index.outputs[0].name, (last,) = f"{stem}/index", gather.outputs
    last.name, last.type, last.shape = stem, rows.type, rows.shape
    _shorten(last)
    if before:
        graph.insert_before(before, [index, gather])
    else:
        graph.extend([index, gather])
    return last


def _shorten(value: ir.Value) -> None:
    if value.shape is not None:
        value.shape = ir.Shape([*value.shape[:-2], 1, value.shape[-1]])
