"""Operators that are lowered as other operators: by ONNX's own definition, or by our spelling."""

from collections.abc import Callable, Sequence
from typing import Any

import onnx
import onnx_ir as ir

from hoistcheck.frontend.onnx import graphs, operators
from hoistcheck.frontend.onnx.editing import Builder, Session
from hoistcheck.frontend.onnx.errors import ONNX_ERRORS, first_cause
from hoistcheck.frontend.onnx.nodes import Node, Row, Value, onnx_type
from hoistcheck.lowering import moves
from hoistcheck.lowering.errors import MisfitError, UnsupportedError
from hoistcheck.lowering.tensors import Tensor

_OPSET = 21
"""Our spellings are written in this one."""


def _typed(name: str, x: Tensor) -> ir.Value:
    return ir.val(
        name, onnx_type(x.element), [size if isinstance(size, int) else None for size in x.shape]
    )


def _alone(node: Node) -> ir.Node:
    """Returns a copy of a node whose inputs have the types that the lowering has found."""
    given = [node.optional(index) for index in range(len(node.values))]
    inputs = [_typed(f"input{index}", x) if x else None for index, x in enumerate(given)]
    outputs = [
        ir.Value(name=each.name and f"output{n}") for n, each in enumerate(node.source.outputs)
    ]
    source = node.source
    domain = graphs.MICROSOFT if source.domain not in ("", "ai.onnx") else ""
    return ir.Node(
        domain,
        source.op_type,
        inputs,
        source.attributes.values(),
        outputs=outputs,
        name=source.name,
    )


def _by_definition(node: Node) -> list[Value]:
    if not onnx.defs.has(node.source.op_type, node.opset):
        raise UnsupportedError(
            f"the installed onnx package does not define it in opset {node.opset}"
        )
    schema: Any = onnx.defs.get_schema(node.source.op_type, node.opset)
    copy = _alone(node)
    if schema.has_function:
        proto = schema.function_body
    else:
        types = [
            ir.serde.serialize_value(each).type if each else onnx.TypeProto()
            for each in copy.inputs
        ]
        try:
            data = schema.get_context_dependent_function_with_opset_version(
                max(
                    each
                    for each in schema.context_dependent_function_opset_versions
                    if each <= node.opset
                ),
                ir.serde.serialize_node(copy).SerializeToString(),
                [each.SerializeToString() for each in types],
            )
        except ONNX_ERRORS as error:
            raise MisfitError(first_cause(error)) from None
        if not data:
            raise MisfitError("its inputs or attributes do not fit the operator")
        proto = onnx.FunctionProto.FromString(data)
    made = {name for inner in proto.node for name in inner.output}
    # It lists the optional outputs too, which it makes only if the node has them.
    proto.output[:] = [name if name in made else proto.output[0] for name in proto.output]
    graph = ir.serde.deserialize_function(proto).graph
    given = {
        name: ir.serde.deserialize_attribute(each.default_value)
        for name, each in schema.attributes.items()
        if each.default_value.name
    } | dict(copy.attributes)
    node.ignore(*schema.attributes)
    for inner in graph.all_nodes():
        for name, each in list(inner.attributes.items()):
            if each.ref_attr_name:
                del inner.attributes[name]
                if found := given.get(each.ref_attr_name):
                    inner.attributes[name] = ir.Attr(name, found.type, found.value)
    inputs = [node.value(index) for index in range(len(graph.inputs))]
    return node.scope.run(graph, inputs, graph.opset_imports.get("", node.opset))


def rewritten(
    node: Node, rewrite: Callable[[ir.Node, Builder], Sequence[ir.Value] | None]
) -> list[Value]:
    """Lowers what a rewrite makes of a node. It returns the results, or changes the node itself."""
    copy = _alone(node)
    inputs, opsets = list(filter(None, copy.inputs)), {"": _OPSET, graphs.MICROSOFT: 1}
    graph = ir.Graph(inputs, list(copy.outputs), nodes=[copy], opset_imports=opsets)
    try:
        results = rewrite(
            copy, Builder(Session(ir.Model(graph, ir_version=10), node.scope.options), copy)
        )
    except graphs.MalformedError as error:
        raise MisfitError(str(error)) from None
    except graphs.UnsupportedError as error:
        raise UnsupportedError(str(error).rstrip(".")) from None
    if results is not None:
        graph.outputs[:] = [each if node.wants(n) else results[0] for n, each in enumerate(results)]
    for value, x in zip(inputs, node.inputs, strict=True):
        # A rewrite may fix a size that it needs.
        moves.with_shape(
            x,
            [
                old if new is None else new
                for new, old in zip(graphs.dims(value), x.shape, strict=True)
            ],
        )
    return node.scope.run(graph, node.inputs, _OPSET)


def spelled(name: str, *attributes: str, domain: str = graphs.MICROSOFT, refuses: str = "") -> Row:
    """Returns the row of an operator in `operators/`, whose spelling knows these attributes."""

    def lower(node: Node) -> list[Value]:
        node.ignore(*attributes)
        return rewritten(node, operators.REGISTRY[domain, name].spell_out)

    return Row(lower, refuses)


_MATMUL = ("alpha", "transA", "transB", "transBatchA", "transBatchB")
_SPELLED = {
    "BiasGelu": (),
    "EmbedLayerNormalization": ("epsilon", "mask_index_type"),
    "FastGelu": (),
    "FusedConv": ("activation", "activation_params", *operators.products.CONVOLUTION),
    "FusedGemm": (
        "activation",
        "alpha",
        "beta",
        "transA",
        "transB",
        *operators.products.GEMM_PARAMETERS,
    ),
    "FusedMatMul": _MATMUL,
    "Gelu": (),
    "QEmbedLayerNormalization": ("epsilon",),
    "QuickGelu": ("alpha",),
    "SkipLayerNormalization": ("epsilon",),
    "SkipSimplifiedLayerNormalization": ("epsilon",),
    "TransposeMatMul": _MATMUL,
}
_DEFINED = (
    *("Attention", "CausalConvWithState", "GeGLU", "GroupedMatMul", "LinearAttention"),
    *("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss", "SwiGLU"),
)
ROWS = {
    **dict.fromkeys(_DEFINED, Row(_by_definition)),
    **{f"{graphs.MICROSOFT}.{name}": spelled(name, *known) for name, known in _SPELLED.items()},
}
