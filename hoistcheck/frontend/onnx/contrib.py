"""Type and shape inference for onnxruntime's operators, which ONNX knows nothing of.

Without it their results, and everything computed from those, reach IREE with no type.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import onnx
from onnx import TensorProto, helper

from hoistcheck.frontend.onnx.errors import ONNX_ERRORS
from hoistcheck.frontend.onnx.graphs import MICROSOFT
from hoistcheck.frontend.onnx.operators import REGISTRY
from hoistcheck.frontend.onnx.operators.base import Call, Shape, shape_like

_POOLS = ("AveragePool", "LpPool", "MaxPool")
_WINDOW = ("auto_pad", "ceil_mode", "dilations", "kernel_shape", "pads", "strides")


def _same(call: Call) -> Shape:
    return call.shape(0)


def _as(op_type: str, *indices: int) -> Callable[[Call], Shape]:
    return lambda call: shape_like(op_type, [call.shape(index) for index in indices])


def _windowed(op_type: str, call: Call, *, last: int = 0) -> Shape:
    last = call.get("channels_last", last)
    batch, *rest = call.shape(0)
    shapes = [[batch, rest[-1], *rest[:-1]] if last else [batch, *rest]]
    attributes = {name: call.get(name) for name in _WINDOW}
    if op_type == "Conv":
        shapes.append(call.shape(3))
        attributes["group"] = call.get("group")
    batch, channels, *space = shape_like(op_type, shapes, **attributes)
    return [batch, *space, channels] if last else [batch, channels, *space]


def _gemm(call: Call) -> Shape:
    shapes = [call.shape(0), call.shape(3)]
    return shape_like("Gemm", shapes, transA=call.get("transA"), transB=call.get("transB"))


def _concat(call: Call) -> Shape:
    shapes = [call.shape(index) for index in range(2, len(call.inputs), 3)]
    return shape_like("Concat", shapes, axis=call.get("axis"))


def _mean(call: Call) -> Shape:
    return shape_like(
        "ReduceMean", [_same(call)], axes=call.get("axes"), keepdims=call.get("keepdims")
    )


def _projected(call: Call) -> Shape:
    return [*call.shape(0)[:-1], call.get("N")]


def _gathered(call: Call) -> Shape:
    shape = call.shape(0)
    if call.dtype(0) == TensorProto.UINT8:
        shape[-1] *= 8 // call.get("bits", 4)
    axis = call.get("gather_axis", 0) % len(shape)
    return [*shape[:axis], *call.shape(1), *shape[axis + 1 :]]


# Each operator's shape, the input whose element type its result has, and the type without that.
_RULES: dict[str, tuple[Callable[[Call], Shape], int, int]] = {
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
    **{pool: (partial(_windowed, pool), 0, 0) for pool in _POOLS},
}
KNOWN = frozenset(_RULES) | {name for domain, name in REGISTRY if domain == MICROSOFT}
"""The com.microsoft operators whose results get a type."""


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
    names = [name for name in KNOWN if not onnx.defs.has(name, MICROSOFT)]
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
    inputs = [
        context.get_input_type(index) if context.has_input(index) else None
        for index in range(context.get_num_inputs())
    ]
    types = result_types(name, Call(inputs, context.get_attribute), context.get_num_outputs())
    for index, found in enumerate(types):
        if context.has_output(index):
            context.set_output_type(index, found)


def result_types(name: str, call: Call, count: int) -> list[onnx.TypeProto]:
    """Returns the types of a node's first `count` results, as far as they can be told."""
    dtypes: list[int] = []
    shapes: list[Shape] = []
    with suppress(*ONNX_ERRORS, TypeError, ZeroDivisionError):
        if operator := REGISTRY.get((MICROSOFT, name)):
            dtypes = operator.dtypes(call)
            dtypes += [dtypes[-1]] * (count - len(dtypes))
            shapes = operator.shapes(call)
        else:
            rule, typed_like, default = _RULES[name]
            dtypes = [call.dtype(typed_like) if call.has(typed_like) else default]
            shapes = [rule(call)]
    return [
        helper.make_tensor_type_proto(dtype, shapes[index] if index < len(shapes) else None)
        for index, dtype in enumerate(dtypes[:count])
        if dtype
    ]
