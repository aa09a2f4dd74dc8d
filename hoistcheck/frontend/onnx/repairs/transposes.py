"""Moves a Transpose through a binary operator with a constant, to meet another Transpose.

op(Transpose(x), c) becomes Transpose(op(x, c')), where c' is c, raised to full rank, under the
inverse permutation. The stored payload is permuted in its own element type, behind whatever Cast,
QuantizeLinear or DequantizeLinear it had. Transposes that meet then merge or cancel.
"""

from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from hoistcheck.frontend.onnx import graphs, weights
from hoistcheck.frontend.onnx.editing import Builder

_BINARY = (
    *("Add", "Div", "Max", "Mean", "Min", "Mod", "Mul", "Pow", "PRelu", "Sub", "Sum"),
    *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "And", "Or", "Xor"),
    *("BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor"),
)
_AFFINE = ("QuantizeLinear", "DequantizeLinear")
_COPY_BYTES = 4096
"""A larger payload that something else also reads is transposed in the graph, not stored twice."""


def rewrite(node: ir.Node, build: Builder) -> str | None:
    """Merges a Transpose with the one before it, or moves one through a binary operator."""
    if graphs.is_op(node, "Transpose"):
        return _merge(node, build)
    side = _activation_side(node)
    transpose = None if side is None else graphs.operand(node, side).producer()
    if side is None or transpose is None or not graphs.is_op(transpose, "Transpose"):
        return None
    source, order = graphs.operand(transpose, 0), _order(transpose)
    if order is None or _is_payload(source) or not _leads_to_transposes(node.outputs[0]):
        return None
    payload = graphs.operand(node, 1 - side)
    if not graphs.is_single(payload):
        payload = _Permuter(build, np.argsort(order).tolist()).permute(payload)
    inputs = (source, payload) if side == 0 else (payload, source)
    build.replace(
        build.transpose(build.op(node.op_type, *inputs, **graphs.attributes(node)), order)
    )
    return f"{transpose.name} moved past this {node.op_type}"


def _merge(node: ir.Node, build: Builder) -> str | None:
    earlier = graphs.operand(node, 0).producer()
    if earlier is None or not graphs.is_op(earlier, "Transpose"):
        return None
    first, second = _order(earlier), _order(node)
    if first is None or second is None:
        return None
    order = [first[axis] for axis in second]
    build.replace(build.transpose(graphs.operand(earlier, 0), order))
    return f"{'cancelled' if order == sorted(order) else 'merged'} with {earlier.name}"


def _order(transpose: ir.Node) -> list[int] | None:
    shape = graphs.operand(transpose, 0).shape
    if shape is None:
        return None
    axes = list(range(len(shape)))
    order = list(graphs.attribute(transpose, "perm", axes[::-1]))
    return order if sorted(order) == axes else None


def _activation_side(node: ir.Node) -> int | None:
    """Returns which input a Transpose could come through, the other being a constant."""
    if not graphs.is_op(node, *_BINARY) or len(node.inputs) != 2:
        return None
    for side in (0,) if node.op_type == "PRelu" else (0, 1):
        shape, other = graphs.operand(node, side).shape, graphs.operand(node, 1 - side)
        if shape is not None and _is_payload(other) and len(graphs.dims(other)) <= len(shape):
            return side
    return None


def _leads_to_transposes(value: ir.Value) -> bool:
    pending = [value]
    while pending:
        value = pending.pop()
        if value.is_graph_output() or not value.uses():
            return False
        for user, index in value.uses():
            if _activation_side(user) == index:
                pending.append(user.outputs[0])
            elif not graphs.is_op(user, "Transpose"):
                return False
    return True


def _is_payload(value: ir.Value) -> bool:
    node = value.producer()
    if value.shape is None or not value.shape.is_static():
        return False
    if node is None or graphs.is_op(node, "Constant"):
        return graphs.constant_tensor(value) is not None
    return graphs.is_op(node, *_AFFINE, "Cast", "ConstantOfShape", "Identity") and all(
        _is_payload(source) for source in node.inputs if source is not None
    )


@dataclass(frozen=True)
class _Permuter:
    """Makes payloads that are raised to the rank of `order` and have their axes in that order."""

    build: Builder
    order: list[int]
    made: dict[ir.Value, ir.Value] = field(default_factory=dict)

    def permute(self, value: ir.Value, shared: bool = False) -> ir.Value:
        if value not in self.made:
            self.made[value] = self._make(value, shared or not graphs.is_private(value))
        return self.made[value]

    def _make(self, value: ir.Value, shared: bool) -> ir.Value:
        build, order, rank = self.build, self.order, len(graphs.dims(value))
        shape = [*[1] * (len(order) - rank), *(size or 0 for size in graphs.dims(value))]
        node, tensor = value.producer(), graphs.constant_tensor(value)
        if tensor is not None:
            if shared and tensor.nbytes > _COPY_BYTES:
                return build.transpose(build.reshape(value, shape), order)
            elements = tensor.numpy().reshape(shape).transpose(order)
            return build.tensor(weights.from_array(elements), source=value)
        assert node is not None
        attributes, rest = graphs.attributes(node), list(node.inputs[1:])
        if node.op_type == "ConstantOfShape":
            return build.op(node.op_type, build.const([shape[i] for i in order]), **attributes)
        is_blocked = graphs.attribute(node, "block_size")
        if is_blocked:
            rest = [each and self.permute(each, shared) for each in rest]
        if is_blocked or not all(map(graphs.is_single, rest)):
            axis = graphs.axis_of(graphs.attribute(node, "axis", 1), rank)
            attributes["axis"] = order.index(axis + len(order) - rank)
        source = self.permute(graphs.operand(node, 0), shared)
        return build.op(node.op_type, source, *rest, **attributes)
