"""Type and shape inference for onnxruntime's operators, which ONNX knows nothing of.

Without it their results, and everything computed from those, reach IREE with no type.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import onnx
import onnx_ir as ir
from onnx import TensorProto, helper

from hoistcheck.frontend.onnx.errors import ONNX_ERRORS
from hoistcheck.frontend.onnx.graphs import MICROSOFT

_Shape = list[Any]
_POOLS = ("AveragePool", "LpPool", "MaxPool")
_WINDOW = ("auto_pad", "ceil_mode", "dilations", "kernel_shape", "pads", "strides")


@dataclass(frozen=True)
class _Call:
    """One node, as ONNX's inference presents it."""

    context: Any

    def has(self, index: int) -> bool:
        return bool(index < self.context.get_num_inputs() and self.context.has_input(index))

    def dtype(self, index: int) -> int:
        return int(self._type(index).tensor_type.elem_type)

    def shape(self, index: int) -> _Shape:
        shape = ir.serde.deserialize_type_proto_for_shape(self._type(index))
        if shape is None:
            raise ValueError("the rank is unknown")
        return [size if isinstance(size, int) else size.value for size in shape]

    def get(self, name: str, default: Any = None) -> Any:
        found = self.context.get_attribute(name)
        return default if found is None else helper.get_attribute_value(found)

    def _type(self, index: int) -> Any:
        if not self.has(index):
            raise ValueError("the type is unknown")
        return self.context.get_input_type(index)


def _like(op_type: str, shapes: Sequence[_Shape], **attributes: Any) -> _Shape:
    """Returns the shape that a standard operator gives."""
    types = {
        f"x{index}": helper.make_tensor_type_proto(TensorProto.FLOAT, shape)
        for index, shape in enumerate(shapes)
    }
    node = helper.make_node(op_type, list(types), ["y"], **attributes)
    # ReduceMean has an `axes` attribute only until opset 18.
    schema = onnx.defs.get_schema(op_type, 17 if op_type == "ReduceMean" else 22)
    result = onnx.shape_inference.infer_node_outputs(schema, node, types)["y"]
    shape = ir.serde.deserialize_type_proto_for_shape(result)
    if shape is None:
        raise ValueError("the rank is unknown")
    return [size if isinstance(size, int) else size.value for size in shape]


def _same(call: _Call) -> _Shape:
    return call.shape(0)


def _as(op_type: str, *indices: int) -> Callable[[_Call], _Shape]:
    return lambda call: _like(op_type, [call.shape(index) for index in indices])


def _windowed(op_type: str, call: _Call, *, last: int = 0) -> _Shape:
    last = call.get("channels_last", last)
    batch, *rest = call.shape(0)
    shapes = [[batch, rest[-1], *rest[:-1]] if last else [batch, *rest]]
    attributes = {name: call.get(name) for name in _WINDOW}
    if op_type == "Conv":
        shapes.append(call.shape(3))
        attributes["group"] = call.get("group")
    batch, channels, *space = _like(op_type, shapes, **attributes)
    return [batch, *space, channels] if last else [batch, channels, *space]


def _gemm(call: _Call) -> _Shape:
    shapes = [call.shape(0), call.shape(3)]
    return _like("Gemm", shapes, transA=call.get("transA"), transB=call.get("transB"))


def _concat(call: _Call) -> _Shape:
    shapes = [call.shape(index) for index in range(2, call.context.get_num_inputs(), 3)]
    return _like("Concat", shapes, axis=call.get("axis"))


def _mean(call: _Call) -> _Shape:
    return _like("ReduceMean", [_same(call)], axes=call.get("axes"), keepdims=call.get("keepdims"))


def _projected(call: _Call) -> _Shape:
    return [*call.shape(0)[:-1], call.get("N")]


def _gathered(call: _Call) -> _Shape:
    shape = call.shape(0)
    if call.dtype(0) == TensorProto.UINT8:
        shape[-1] *= 8 // call.get("bits", 4)
    axis = call.get("gather_axis", 0) % len(shape)
    return [*shape[:axis], *call.shape(1), *shape[axis + 1 :]]


# Each operator's shape, the input whose element type its result has, and the type without that.
_RULES: dict[str, tuple[Callable[[_Call], _Shape], int, int]] = {
    "DequantizeLinear": (_same, 1, 0),
    "DynamicQuantizeMatMul": (_as("MatMul", 0, 1), 0, 0),
    "GatherBlockQuantized": (_gathered, 2, 0),
    "MatMulBnb4": (_projected, 0, 0),
    "MatMulIntegerToFloat": (_as("MatMul", 0, 1), 2, 0),
    "MatMulNBits": (_projected, 0, 0),
    "NhwcMaxPool": (partial(_windowed, "MaxPool", last=1), 0, 0),
    "QGemm": (_gemm, 8, TensorProto.FLOAT),
    "QLinearAdd": (_as("Add", 0, 3), 0, 0),
    "QLinearAveragePool": (partial(_windowed, "AveragePool"), 0, 0),
    "QLinearConcat": (_concat, 1, 0),
    "QLinearConv": (partial(_windowed, "Conv"), 7, 0),
    "QLinearGlobalAveragePool": (partial(_windowed, "GlobalAveragePool"), 0, 0),
    "QLinearLeakyRelu": (_same, 0, 0),
    "QLinearMul": (_as("Mul", 0, 3), 0, 0),
    "QLinearReduceMean": (_mean, 0, 0),
    "QLinearSigmoid": (_same, 0, 0),
    "QLinearSoftmax": (_same, 0, 0),
    "QLinearWhere": (_as("Sum", 0, 1, 4), 1, 0),
    "QuantizeLinear": (_same, 2, TensorProto.UINT8),
    "RotaryEmbedding": (_same, 0, 0),
    **{pool: (partial(_windowed, pool), 0, 0) for pool in _POOLS},
}


def infer_shapes(proto: onnx.ModelProto) -> onnx.ModelProto:
    """Returns a model with inferred shapes. `proto` is good for nothing else afterwards."""
    # Before opset 22, ONNX counts a last window that starts in the padding, which no runtime
    # computes. So a pool that rounds up passes for one of these operators.
    for node in proto.graph.node:
        is_pool = node.domain == "" and node.op_type in _POOLS and len(node.output) == 1
        if is_pool and any(each.name == "ceil_mode" and each.i for each in node.attribute):
            node.domain = MICROSOFT
    if all(opset.domain != MICROSOFT for opset in proto.opset_import):
        proto.opset_import.add(domain=MICROSOFT, version=1)
    with _registered():
        return onnx.shape_inference.infer_shapes(proto, data_prop=True)


@contextmanager
def _registered() -> Iterator[None]:
    names = [name for name in _RULES if not onnx.defs.has(name, MICROSOFT)]
    for name in names:
        onnx.defs.register_schema(_schema(name))
    try:
        yield
    finally:
        for name in names:
            onnx.defs.deregister_schema(name, 1, MICROSOFT)


def _schema(name: str) -> onnx.defs.OpSchema:
    anything = onnx.defs.OpSchema.FormalParameter(
        "values",
        "T",
        param_option=onnx.defs.OpSchema.FormalParameterOption.Variadic,
        is_homogeneous=False,
    )
    schema = onnx.defs.OpSchema(
        name,
        MICROSOFT,
        1,
        inputs=[anything],
        outputs=[anything],
        type_constraints=[("T", ["tensor(float)"], "")],
    )
    schema.set_type_and_shape_inference_function(partial(_infer, name))
    return schema


def _infer(name: str, context: Any) -> None:
    call = _Call(context)
    rule, typed_like, default = _RULES[name]
    dtype = call.dtype(typed_like) if call.has(typed_like) else default
    shape = None
    with suppress(*ONNX_ERRORS, TypeError, ZeroDivisionError):
        shape = rule(call)
    if dtype:
        context.set_output_type(0, helper.make_tensor_type_proto(dtype, shape))
