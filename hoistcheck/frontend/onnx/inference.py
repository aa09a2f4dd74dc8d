"""Giving a model's values their types and shapes, with ONNX's inference."""

from collections.abc import Mapping

import onnx
import onnx_ir as ir

from hoistcheck.frontend.onnx import contrib, graphs
from hoistcheck.frontend.onnx.errors import ONNX_ERRORS, first_cause


def infer(model: ir.Model) -> None:
    """Adds what inference can find to what the model declares."""
    try:
        proto = contrib.infer_shapes(ir.serde.serialize_model(model))
    except ONNX_ERRORS as error:
        raise graphs.MalformedError(f"shape inference fails: {first_cause(error)}") from None
    _copy_types(proto.graph, model.graph)


def dimension_names(model: ir.Model) -> list[str]:
    """Returns the names of the inputs' dynamic dimensions."""
    sizes = (size for value in graphs.runtime_inputs(model.graph) for size in value.shape or ())
    return sorted({size.value for size in sizes if not isinstance(size, int) and size.value})


def fix_dimensions(model: ir.Model, sizes: Mapping[str, int]) -> None:
    """Gives named dimensions their sizes, wherever the model declares them."""
    for value in graphs.values(model):
        if value.shape is not None and not value.shape.is_static():
            value.shape = ir.Shape(
                [d if isinstance(d, int) else sizes.get(d.value or "", d) for d in value.shape]
            )


def _copy_types(proto: onnx.GraphProto, graph: ir.Graph) -> None:
    types = {
        info.name: info.type
        for info in (*proto.input, *proto.value_info, *proto.output)
        if info.type.WhichOneof("value")
    }
    for value in (*graphs.runtime_inputs(graph), *(v for node in graph for v in node.outputs)):
        if value.name in types:
            value.type = ir.serde.deserialize_type_proto_for_type(types[value.name])
            value.shape = ir.serde.deserialize_type_proto_for_shape(types[value.name])
    for node_proto, node in zip(proto.node, graph, strict=True):
        for attribute in node_proto.attribute:
            if attribute.HasField("g"):
                _copy_types(attribute.g, node.attributes[attribute.name].as_graph())
