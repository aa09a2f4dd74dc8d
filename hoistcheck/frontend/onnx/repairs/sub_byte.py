"""Removes the element types that IREE cannot compute with: 2-bit, 4-bit and float8e8m0.

IREE would read an int4 tensor's packed bytes as if each were an element. So a constant is stored as
uint8, still packed, and is unpacked in the graph. Any other tensor of such a type is held in a
wider one, its carrier, which has all of its values.
"""

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from hoistcheck.frontend.onnx import graphs, packing, weights
from hoistcheck.frontend.onnx.editing import Builder, Session
from hoistcheck.frontend.onnx.records import Change
from hoistcheck.frontend.onnx.repairs.quantize import IN_RANGE

CARRIERS = {
    DataType.INT2: DataType.INT8,
    DataType.INT4: DataType.INT8,
    DataType.UINT2: DataType.UINT8,
    DataType.UINT4: DataType.UINT8,
    DataType.FLOAT4E2M1: DataType.FLOAT,
    DataType.FLOAT8E8M0: DataType.FLOAT,
}
_FEW_ELEMENTS = 64
"""Up to this many elements, the code to unpack a constant is larger than the wider constant."""


def repair(session: Session) -> None:
    """Rewrites every value of such a type."""
    for value in [v for v in graphs.values(session.model) if v.dtype in CARRIERS]:
        name, dtype, node = str(value.name), graphs.dtype(value), value.producer()
        is_public = value.graph is session.model.graph and (
            value.is_graph_output() or (value.is_graph_input() and not value.is_initializer())
        )
        if graphs.constant_tensor(value) is not None:
            detail = _store(session, value)
        elif node is not None and graphs.is_op(node, "Cast", "CastLike"):
            if dtype == DataType.FLOAT8E8M0:
                continue  # It is refused, with whatever else IREE lacks.
            build = Builder(session, node)
            build.replace(_narrowed(build, graphs.operand(node, 0), dtype))
            detail = f"held in {graphs.type_name(CARRIERS[dtype])}"
        else:
            _retype(value)
            detail = f"held in {graphs.type_name(CARRIERS[dtype])}"
        session.changes.append(Change("sub-byte", name, f"{graphs.type_name(dtype)} {detail}"))
        if is_public:
            session.warnings.append(
                f"IREE cannot pass {graphs.type_name(dtype)} in or out, so {name!r} is now "
                f"{graphs.type_name(CARRIERS[dtype])}, with the same values."
            )


def _store(session: Session, value: ir.Value) -> str:
    tensor, carrier = graphs.constant_tensor(value), CARRIERS[graphs.dtype(value)]
    assert tensor is not None
    reader = _first_reader(value)
    if reader is None or tensor.size <= _FEW_ELEMENTS:
        wide = weights.from_array(tensor.numpy().astype(carrier.numpy()))
        if (node := value.producer()) is not None:
            node.attributes["value"] = ir.AttrTensor("value", wide)
        else:
            value.const_value = wide
        value.type = ir.TensorType(carrier)
        return f"stored as {graphs.type_name(carrier)}"
    build = Builder(session, reader)
    if tensor.dtype == DataType.FLOAT8E8M0:
        powers = np.arange(256, dtype=np.uint8).view(tensor.dtype.numpy())
        codes = build.cast(packing.as_bytes(build, value, tensor.shape.numpy()), DataType.INT32)
        elements = build.op("Gather", build.const(powers, carrier), codes)
    else:
        elements = packing.unpacked_constant(build, value)
    if value.is_graph_output():
        elements.name, value.name = value.name, session.value_names.fresh(str(value.name))
    value.replace_all_uses_with(elements, replace_graph_outputs=True)
    build.finish(value)
    return "kept packed in uint8, and unpacked in the graph"


def _first_reader(value: ir.Value) -> ir.Node | None:
    """Returns the first node of a value's graph that reads it, perhaps in a subgraph."""
    readers = set(value.consumers())
    for node in value.graph or ():
        inner = (each for graph in graphs.subgraphs(node) for each in graph.all_nodes())
        if node in readers or not readers.isdisjoint(inner):
            return node
    return None


def _retype(value: ir.Value) -> None:
    """For inputs, and for the results of operators that only move elements."""
    value.dtype = carrier = CARRIERS[graphs.dtype(value)]
    node = value.producer()
    if node is not None and graphs.is_op(node, "ConstantOfShape"):
        fill = graphs.attribute(node, "value").numpy().astype(carrier.numpy())
        node.attributes["value"] = ir.AttrTensor("value", weights.from_array(fill))


def _narrowed(build: Builder, source: ir.Value, dtype: DataType) -> ir.Value:
    """Returns what a Cast to `dtype` gives, in its carrier."""
    if dtype == DataType.FLOAT4E2M1:
        return _nearest_float4(build, build.cast(source, DataType.FLOAT))
    if source.meta.get(IN_RANGE):
        return build.cast(source, CARRIERS[dtype])
    if graphs.dtype(source).is_floating_point():
        source = _rounded(build, build.cast(source, DataType.FLOAT))
    offset = build.apply("Sub", build.cast(source, DataType.INT32), dtype.min)
    wrapped = build.apply("Add", build.apply("Mod", offset, 1 << dtype.bitwidth), dtype.min)
    return build.cast(wrapped, CARRIERS[dtype])


def _rounded(build: Builder, real: ir.Value) -> ir.Value:
    """Rounds as onnxruntime does for these types: halves away from zero, and 0 beyond int32."""
    fits = build.apply("Less", build.op("Abs", real), 2.0**31)
    real = build.op("Where", fits, real, build.const(0, DataType.FLOAT))
    whole = build.cast(real, DataType.INT32)
    fraction = build.op("Sub", real, build.cast(whole, DataType.FLOAT))
    return build.op("Add", whole, build.cast(build.apply("Mul", fraction, 2), DataType.INT32))


def _nearest_float4(build: Builder, real: ir.Value) -> ir.Value:
    """Its values are 0.5 apart below 2, 1 apart below 4, and 2 apart up to 6."""
    real = build.apply("Clip", real, -6, 6)
    magnitude, step = build.op("Abs", real), build.const(2, DataType.FLOAT)
    for bound in (4, 2):
        finer = build.const(bound / 4, DataType.FLOAT)
        step = build.op("Where", build.apply("Less", magnitude, bound), finer, step)
    return build.op("Mul", build.op("Round", build.op("Div", real, step)), step)
