"""Brings a Loop into the form that IREE has: a count, a condition, and no scan outputs.

A scan output becomes one more state, which has a row for each iteration that the count allows.
"""

import onnx_ir as ir
from onnx_ir import DataType

from hoistcheck.frontend.onnx import graphs
from hoistcheck.frontend.onnx.editing import Builder

_UNBOUNDED = 2**31 - 1
"""Exporters give a while loop a count of at least this."""


def rewrite(node: ir.Node, build: Builder) -> str | None:
    """Repairs one fault of a Loop."""
    if not graphs.is_op(node, "Loop"):
        return None
    body, count, condition = _body(node), graphs.optional(node, 0), graphs.optional(node, 1)
    if count is None:
        build.set_input(node, 0, build.const(DataType.INT64.max))
        return "the missing count spelled out"
    if condition is None:
        build.set_input(node, 1, build.const(True, DataType.BOOL))
        return "the missing condition spelled out"
    if _describe_arguments(node):
        return "the body's arguments given their shapes"
    if _hands_condition_on(body) and not graphs.is_true(condition):
        # IREE takes such a loop for a plain count, and ignores a condition that starts false.
        build.set_input(node, 0, build.op("Where", condition, count, build.const(0)))
        build.set_input(node, 1, build.const(True, DataType.BOOL))
        return "the first condition heeded"
    if _scanned(node) and cause(node) is None:
        _carry_scan_outputs(node, build)
        return "scan outputs carried as states"
    return None


def cause(node: ir.Node) -> str | None:
    """Says why a Loop's scan outputs cannot be repaired, if they cannot."""
    if not (scanned := _scanned(node)):
        return None
    count = graphs.optional(node, 0)
    bound = None if count is None else graphs.constant(count)
    if count is None or (bound is not None and bound.item() >= _UNBOUNDED):
        return "IREE lacks scan outputs, and the loop has no count to size a tensor for them by"
    if any(value.shape is None or not value.shape.is_static() for value in scanned):
        return "IREE lacks scan outputs, and each iteration's is of a dynamic shape"
    return None


def with_row(build: Builder, rows: ir.Value, index: ir.Value, row: ir.Value) -> ir.Value:
    """Returns `rows` with one of them replaced."""
    row = build.op("Unsqueeze", row, build.const([0]))
    return build.op("ScatterND", rows, build.reshape(index, [1, 1]), row)


def _body(node: ir.Node) -> ir.Graph:
    body = next(graphs.subgraphs(node), None)
    if body is None or len(body.inputs) != max(2, len(node.inputs)):
        raise graphs.MalformedError("its body does not take an argument for each input")
    return body


def _scanned(node: ir.Node) -> list[ir.Value]:
    body = _body(node)
    return list(body.outputs[len(body.inputs) - 1 :])


def _describe_arguments(node: ir.Node) -> bool:
    """A body may leave out the shape of the iteration's number, and of the condition."""
    bare = [value for value in _body(node).inputs[:2] if value.shape is None]
    for value in bare:
        value.shape = ir.Shape([])
    return bool(bare)


def _hands_condition_on(body: ir.Graph) -> bool:
    node = body.outputs[0].producer()
    return node is not None and graphs.is_op(node, "Identity") and node.inputs[0] is body.inputs[1]


def _carry_scan_outputs(node: ir.Node, build: Builder) -> None:
    body, scanned, count = _body(node), _scanned(node), graphs.operand(node, 0)
    inside, states = Builder(build.session, node, body), [*filter(None, node.inputs)]
    bound, ends_early = graphs.constant(count), not _hands_condition_on(body)
    rows = build.apply("Max", count, 0) if bound is None else max(int(bound.item()), 0)
    first = len(body.outputs) - len(scanned)
    for index, row in enumerate(scanned, first):
        sizes = [size or 0 for size in graphs.dims(row)]
        states.append(build.zeros([rows, *sizes], graphs.dtype(row)))
        body.outputs[index] = with_row(inside, inside.argument(states[-1]), body.inputs[0], row)
    if ends_early:
        states.append(build.const([0]))
        body.outputs.append(inside.apply("Add", inside.argument(states[-1]), 1))
    del node.attributes["body"]
    results = list(build.loop(body, *states))
    done = results.pop() if ends_early else None
    for index in range(first - 1, len(results)):
        # A state must keep its own shape, whatever the model declares of the scan output.
        filled = (build.const([0]), done) if done else ()
        results[index] = build.op("Slice" if done else "Identity", results[index], *filled)
    build.replace(*results)
