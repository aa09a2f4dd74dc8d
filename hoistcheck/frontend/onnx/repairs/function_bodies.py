"""Replaces an operator that IREE lacks or gets wrong with ONNX's definition of it, a function.

A definition works out axes and shapes with operators, where IREE needs constants. So what can be
known of them is computed as its nodes are added.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from hoistcheck.frontend.onnx import graphs, weights
from hoistcheck.frontend.onnx.editing import Builder
from hoistcheck.frontend.onnx.errors import ONNX_ERRORS, first_cause

_ALWAYS = (
    *("Attention", "CausalConvWithState", "GeGLU", "GroupedMatMul", "RMSNormalization"),
    *("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss", "SwiGLU", "Swish"),
)
_FEW_ELEMENTS = 16
"""Enough for a shape or a list of pads."""


def rewrite(node: ir.Node, build: Builder) -> str | None:
    """Replaces such a node."""
    opset = build.session.opset
    if node.domain or not _is_needed(node, opset) or not onnx.defs.has(node.op_type, opset):
        return None
    schema = onnx.defs.get_schema(node.op_type, opset)
    given = {
        name: ir.serde.deserialize_attribute(attribute.default_value).value
        for name, attribute in schema.attributes.items()
        if attribute.default_value.name
    } | {name: attribute.value for name, attribute in node.attributes.items()}
    function = _definition(node, schema, opset)
    values = dict(zip(function.inputs, node.inputs, strict=False))
    for inner in function:
        attributes = {
            name: given.get(each.ref_attr_name) if each.ref_attr_name else each
            for name, each in inner.attributes.items()
        }
        inputs = [None if each is None else values.get(each) for each in inner.inputs]
        results = _add(build, inner, inputs, attributes)
        values.update(zip(inner.outputs, results, strict=True))
    build.replace(*(values.get(each) for each in function.outputs))
    return f"{node.op_type} -> its definition"


def _is_needed(node: ir.Node, opset: int) -> bool:
    match node.op_type:
        case "Gemm":
            return opset >= 29 and len(graphs.dims(graphs.operand(node, 0))) != 2
        case "HammingWindow":
            return opset >= 29  # Its coefficients became attributes, with other defaults.
        case "Softsign":
            return opset < 22
        case "SpaceToDepth":
            return bool(graphs.attribute(node, "mode") == "CRD")
    return node.op_type in _ALWAYS


def _definition(node: ir.Node, schema: Any, opset: int) -> ir.Function:
    if schema.has_function:
        return ir.serde.deserialize_function(schema.function_body)
    types = [ir.serde.serialize_value(v).type if v else onnx.TypeProto() for v in node.inputs]
    try:
        data = schema.get_context_dependent_function_with_opset_version(
            max(each for each in schema.context_dependent_function_opset_versions if each <= opset),
            ir.serde.serialize_node(node).SerializeToString(),
            [each.SerializeToString() for each in types],
        )
    except ONNX_ERRORS as error:
        raise graphs.MalformedError(first_cause(error)) from None
    if not data:
        raise graphs.MalformedError("its inputs or attributes do not fit the operator")
    proto = onnx.FunctionProto.FromString(data)
    made = {name for inner in proto.node for name in inner.output}
    # It lists the optional outputs too, which it makes only if the node has them.
    proto.output[:] = [name if name in made else proto.output[0] for name in proto.output]
    return ir.serde.deserialize_function(proto)


def _add(
    build: Builder, inner: ir.Node, inputs: Sequence[ir.Value | None], attributes: dict[str, Any]
) -> Sequence[ir.Value]:
    results = build.results(inner.op_type, len(inner.outputs), *inputs, **attributes)
    node = results[0].producer()
    assert node is not None
    feed = {str(value.name): _known(node, value) for value in node.inputs if value is not None}
    if any(each is None for each in feed.values()) or not all(map(_is_small, results)):
        return results
    from onnx.reference import ReferenceEvaluator  # It takes a quarter of a second to load.

    opsets = {"": build.session.opset}
    numbers = ReferenceEvaluator(ir.serde.serialize_node(node), opsets=opsets).run(None, feed)
    return [
        build.const(each, graphs.dtype(result))
        for each, result in zip(numbers, results, strict=True)
    ]


def _known(node: ir.Node, value: ir.Value) -> weights.Array | None:
    """Returns an input's elements, or any of its shape if that is all that the node reads."""
    if node.op_type in ("Shape", "Size") and value.shape is not None and value.shape.is_static():
        return np.broadcast_to(np.zeros((), np.float32), value.shape.numpy())
    return graphs.constant(value) if _is_small(value) else None


def _is_small(value: ir.Value) -> bool:
    shape = value.shape
    return shape is not None and shape.is_static() and math.prod(shape.numpy()) <= _FEW_ELEMENTS
