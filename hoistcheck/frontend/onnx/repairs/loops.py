"""Brings a Loop into the one form that IREE has: a plain count, and no scan outputs.

A scan output becomes one more state, which has a row for each iteration.
"""

import onnx_ir as ir
from onnx_ir import DataType

from hoistcheck.frontend.onnx import graphs
from hoistcheck.frontend.onnx.editing import Builder


def rewrite(node: ir.Node, build: Builder) -> str | None:
    """Repairs one fault of a Loop."""
    if not graphs.is_op(node, "Loop") or not _only_counts(node):
        return None
    count, condition = graphs.operand(node, 0), graphs.optional(node, 1)
    if not graphs.is_true(condition):
        # IREE ignores a condition that starts false.
        if condition is not None:
            build.set_input(node, 0, build.op("Where", condition, count, build.const(0)))
        build.set_input(node, 1, build.const(True, DataType.BOOL))
        return "the condition made part of the count"
    if _describe_arguments(node):
        return "the body's arguments given their shapes"
    if _scanned(node) and cause(node) is None:
        _carry_scan_outputs(node, build)
        return "scan outputs carried as states"
    return None


def cause(node: ir.Node) -> str | None:
    """Says why a Loop cannot be repaired, if it cannot."""
    if not _only_counts(node):
        return "IREE runs a loop for its whole count, and ignores a condition that would end it"
    if any(value.shape is None or not value.shape.is_static() for value in _scanned(node)):
        return "IREE lacks scan outputs whose shape in an iteration is not fixed"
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


def _only_counts(node: ir.Node) -> bool:
    """Whether a loop has a count, and a body that hands its condition on or gives a true one."""
    body = _body(node)
    value = body.outputs[0]
    while (producer := value.producer()) is not None and graphs.is_op(producer, "Cast", "Identity"):
        value = graphs.operand(producer, 0)
    goes_on = value is body.inputs[1] or graphs.is_true(value)
    return goes_on and graphs.optional(node, 0) is not None


def _carry_scan_outputs(node: ir.Node, build: Builder) -> None:
    body, scanned, count = _body(node), _scanned(node), graphs.operand(node, 0)
    inside, states = Builder(build.session, node, body), [*filter(None, node.inputs)]
    known = graphs.constant(count)
    rows = build.apply("Max", count, 0) if known is None else max(int(known.item()), 0)
    for index, row in enumerate(scanned, len(body.outputs) - len(scanned)):
        sizes = [size or 0 for size in graphs.dims(row)]
        states.append(build.zeros([rows, *sizes], graphs.dtype(row)))
        body.outputs[index] = with_row(inside, inside.argument(states[-1]), body.inputs[0], row)
    del node.attributes["body"]
    # A state must keep its own shape, whatever the model declares of the result.
    build.replace(*(build.op("Identity", each) for each in build.loop(body, *states)))
