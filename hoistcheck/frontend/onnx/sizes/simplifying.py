"""Replaces the arithmetic with which a model computes its shapes by what it comes to.

Most of it becomes constants. The rest reads each size where it first appears, which is mostly an
input of the model, so that IREE computes it on the host and keeps no tensor alive for its shape.
"""

from functools import reduce

import onnx_ir as ir
import sympy  # type: ignore[import-untyped, unused-ignore]
from onnx_ir import DataType

from hoistcheck.frontend.onnx import graphs
from hoistcheck.frontend.onnx.editing import Builder, Session
from hoistcheck.frontend.onnx.operators.tensors import size_of, unsqueezed
from hoistcheck.frontend.onnx.sizes.contents import Size
from hoistcheck.frontend.onnx.sizes.symbolic import Sizes
from hoistcheck.frontend.onnx.weights import Array


def drop_copies(session: Session) -> None:
    """Removes the casts to the same type, and the joins of one tensor, that tracing leaves."""
    for node in list(session.model.graph):
        if not graphs.is_op(node, "Cast", "Concat", "Identity") or len(node.inputs) != 1:
            continue
        given, result = graphs.operand(node, 0), node.outputs[0]
        if (
            given.dtype == result.dtype
            and given.shape == result.shape
            and not result.is_graph_output()
        ):
            Builder(session, node).replace(given)


def simplify(session: Session, sizes: Sizes) -> None:
    """Gives each node that reads such arithmetic the result itself."""
    # Nothing is removed until the end, as a size may yet be read from it.
    replaced: list[tuple[Builder, ir.Value]] = []
    made: dict[object, ir.Value] = {}
    for node in list(session.model.graph):
        if node.outputs and node.outputs[0] in sizes.contents:
            continue
        build = Builder(session, node)
        if graphs.is_op(node, "MatMul"):
            _agree_on_batch(node, build)
        for index, value in enumerate(node.inputs):
            if value is None or value not in sizes.contents or graphs.constant_tensor(value):
                continue
            elements = sizes.contents[value]
            if index == 1 and graphs.is_op(node, "Reshape"):
                elements = _keeping_sizes(node, sizes, elements)
            if elements.ndim < 2 or all(each.is_Integer for each in elements.flat):
                key = value.dtype, elements.shape, tuple(elements.flat)
                if key not in made:
                    made[key] = _computed(build, sizes, elements, value)
                node.replace_input_with(index, made[key])
                replaced.append((build, value))
    for build, value in replaced:
        build.finish(value)


def _agree_on_batch(node: ir.Node, build: Builder) -> None:
    """IREE cannot compile a batched product with a size that only one operand has in its type."""
    if any(value is None or value.shape is None for value in (*node.inputs, *node.outputs)):
        return
    result = graphs.dims(node.outputs[0])
    for index, value in enumerate(filter(None, node.inputs)):
        given = graphs.dims(value)
        if 2 < len(given) <= len(result):
            pairs = zip(given[:-2], result[-len(given) : -2], strict=True)
            batch = [known if size is None else size for size, known in pairs]
            node.replace_input_with(index, build.reshape(value, [*batch, *given[-2:]]))


def _keeping_sizes(node: ir.Node, sizes: Sizes, wanted: Array) -> Array:
    """Makes a Reshape's shape constant: 0 keeps a size where it is, and -1 is the one other."""
    given, result = sizes.shapes.get(graphs.operand(node, 0)), sizes.shapes.get(node.outputs[0])
    if given is None or result is None or any(size == 0 for size in result):
        return wanted
    simple = wanted.copy()
    for axis, size in enumerate(result):
        if size.is_Integer:
            simple[axis] = size
        elif axis < len(given) and sizes.canonical(size) == sizes.canonical(given[axis]):
            simple[axis] = sympy.Integer(0)
    dynamic = [axis for axis, size in enumerate(result) if not size.is_Integer]
    if len(dynamic) == 1 and simple[dynamic[0]] != 0:
        simple[dynamic[0]] = sympy.Integer(-1)
    if graphs.attribute(node, "allowzero"):
        if not all(size.is_Integer for size in simple):
            return wanted
        del node.attributes["allowzero"]
    return simple


def _computed(build: Builder, sizes: Sizes, elements: Array, like: ir.Value) -> ir.Value:
    dtype = graphs.dtype(like)
    if all(each.is_Integer for each in elements.flat):
        return build.const(elements.astype(DataType.INT64.numpy()), dtype)
    if elements.ndim == 0:
        return build.cast(_scalar(build, sizes, elements.item()), dtype)
    parts = [
        build.const([int(size)])
        if size.is_Integer
        else unsqueezed(build, _scalar(build, sizes, size), 0)
        for size in elements
    ]
    return build.cast(build.op("Concat", *parts, axis=0) if len(parts) > 1 else parts[0], dtype)


def _scalar(build: Builder, sizes: Sizes, size: Size) -> ir.Value:
    if size.is_Integer:
        return build.const(int(size))
    if size.is_Symbol:
        return size_of(build, *sizes.sources[size])
    terms = [size.base] * int(size.exp) if size.is_Pow else size.args
    op_type = "Add" if size.is_Add else "Mul"
    return reduce(lambda a, b: build.op(op_type, a, b), (_scalar(build, sizes, t) for t in terms))
