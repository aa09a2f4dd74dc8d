"""Operators on quantized integers and packed weights."""

from collections.abc import Callable

from hoistcheck.frontend.onnx import graphs
from hoistcheck.frontend.onnx.nodes import Node, Row
from hoistcheck.frontend.onnx.repairs.packed_matmul import FP4, NF4
from hoistcheck.frontend.onnx.rows import layers
from hoistcheck.lowering import (
    indexing,
    maths,
    moves,
    products,
    quantization,
    reductions,
    sizes,
    tensors,
    windows,
)
from hoistcheck.lowering.casts import cast, round_to_even
from hoistcheck.lowering.elements import F32, I32, I64, U2, U4, U8, Element
from hoistcheck.lowering.errors import UnsupportedError
from hoistcheck.lowering.products import Factor
from hoistcheck.lowering.program import require_at_least
from hoistcheck.lowering.quantization import dequantize, quantize
from hoistcheck.lowering.reductions import converted
from hoistcheck.lowering.scalars import Scalar, where
from hoistcheck.lowering.structured import Formula, elementwise, full
from hoistcheck.lowering.tensors import Tensor
from hoistcheck.lowering.windows import Image


def _dequantize(node: Node) -> Tensor:
    scale = node[1]
    element = node.element("output_dtype", scale.element if scale.element.bits > 8 else F32)
    return dequantize(
        node[0], scale, node.optional(2), element, node.get("axis", 1), node.get("block_size", 0)
    )


def _quantize(node: Node) -> Tensor:
    zero = node.optional(2)
    element = node.element("output_dtype", U8 if zero is None else zero.element)
    node.ignore("precision")
    axis, block = node.get("axis", 1), node.get("block_size", 0)
    return quantize(node[0], node[1], zero, element, axis, block, saturate=node.get("saturate", 1))


def quantize_dynamically(x: Tensor) -> list[Tensor]:
    """Returns bytes that cover a tensor's range and 0, with their scale and zero point."""
    low, high = (
        reductions.extreme(x, range(x.rank), largest=each, keep=False) for each in (False, True)
    )

    def step(least: Scalar, most: Scalar) -> Scalar:
        width = most.max(0) - least.min(0)
        return where(width.equals(0), 1, width / 255)

    scale = elementwise(step, low, high)
    zero = elementwise(
        lambda least, by: cast(round_to_even((0 - least.min(0) / by).clamp(0, 255)), U8), low, scale
    )
    return [quantize(x, scale, zero, U8), scale, zero]


def _by_row(side: Tensor | None, x: Tensor) -> Tensor | None:
    """A vector that goes with the left input has an element for each row."""
    if side is None or side.count == 1:
        return side and moves.reshape(side, ())
    return moves.unsqueeze(side, 1) if side.rank == 1 and x.rank > 1 else side


def _single(side: Tensor | None) -> Tensor | None:
    return moves.reshape(side, ()) if side is not None and side.count == 1 else side


def integer_matmul(a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None) -> Tensor:
    """Each side is widened by an op of its own, as IREE's own importer has it."""
    left, right, kept = products.matmul_labels(a, b)
    a, b = products.less_zero(a, _by_row(a_zero, a)), products.less_zero(b, _single(b_zero))
    return products.contract(Factor(a), left, Factor(b), right, kept)


def _rescaled(sums: Tensor, first: Tensor, second: Tensor) -> Tensor:
    first, second = (moves.fitted(each, sums.shape) for each in (first, second))
    return elementwise(
        lambda total, a, b: cast(total, F32) * (cast(a, F32) * cast(b, F32)), sums, first, second
    )


def _scaled_matmul(node: Node, a: list[Tensor | None], b: list[int], bias: int) -> Tensor:
    codes, scale, zero = a
    assert codes is not None and scale is not None
    sums = integer_matmul(codes, node[b[0]], zero, node.optional(b[2]))
    scales = (moves.reshape(each, ()) if each.count == 1 else each for each in (scale, node[b[1]]))
    return layers.with_bias(_rescaled(sums, *scales), node.optional(bias), scale.element)


def _real(node: Node, index: int, axis: int = 1) -> Tensor:
    """Dequantizes the input at `index`, which its scale and zero point follow."""
    return dequantize(
        node[index], converted(node[index + 1], F32), node.optional(index + 2), F32, axis
    )


def _stored(node: Node, index: int, real: Tensor, like: Tensor) -> Tensor:
    """Quantizes a result with the scale at `index` and the zero point after it."""
    zero = node.optional(index + 1)
    return quantize(real, node[index], zero, (zero or like).element)


def _linear_matmul(node: Node) -> Tensor:
    a, b = node[0], node[3]
    if a.element.is_float or b.element.is_float:
        return _stored(node, 6, products.matmul(_real(node, 0, -2), _real(node, 3, -1)), a)
    left, right, kept = products.matmul_labels(a, b)
    factors = (
        Factor.centred(a, _by_row(node.optional(2), a)),
        Factor.centred(b, _single(node.optional(5))),
    )
    sums = products.contract(factors[0], left, factors[1], right, kept)
    return _stored(
        node, 6, _rescaled(sums, _by_row(node[1], a) or node[1], _single(node[4]) or node[4]), a
    )


def _integer_convolution(
    node: Node, x: Tensor, x_zero: Tensor | None, filters: Tensor, zero: Tensor | None
) -> Tensor:
    factors = (
        Factor.centred(x, x_zero and moves.reshape(x_zero, ())),
        Factor.centred(filters, zero and quantization.lined_up(zero, filters, 0)),
    )
    slides = layers.slides_of(node, x.shape[2:], filters.shape[2:])
    return windows.convolve(*factors, slides, node.get("group", 1), Image(x.rank))


def _channels_first(lower: Callable[[Node], Tensor], default: int = 0) -> Row:
    def transposed(node: Node) -> Tensor:
        if not node.get("channels_last", default):
            return lower(node)
        node.values = [moves.move_axis(node[0], -1, 1), *node.values[1:]]
        return moves.move_axis(lower(node), 1, -1)

    return Row(transposed)


def _linear_convolution(node: Node) -> Tensor:
    sums, bias = (
        _integer_convolution(node, node[0], node.optional(2), node[3], node.optional(5)),
        node.optional(8),
    )
    sums = layers.with_bias(sums, bias and layers.by_channel(bias, sums), I32)
    scales = moves.reshape(node[1], ()), quantization.lined_up(node[4], sums, 1)
    return _stored(node, 6, _rescaled(sums, *scales), node[0])


def _quantized_gemm(node: Node) -> Tensor:
    """An int32 bias counts in steps of the input's scale times the weight's."""
    a, b, bias = _real(node, 0), _real(node, 3, 0 if node.get("transB") else 1), node.optional(6)
    if bias is not None:
        bias = elementwise(
            lambda n, x, w: cast(n, F32) * (x * w), bias, moves.reshape(node[1], ()), node[4]
        )
    found = layers.gemm(node, a, b, bias, node.get("alpha", 1.0))
    return found if node.optional(7) is None else _stored(node, 7, found, node[0])


def _binary(formula: Formula) -> Row:
    return Row(
        lambda node: _stored(node, 6, elementwise(formula, _real(node, 0), _real(node, 3)), node[0])
    )


def _unary(lower: Callable[[Node, Tensor], Tensor]) -> Callable[[Node], Tensor]:
    return lambda node: _stored(node, 3, lower(node, _real(node, 0)), node[0])


def _leaky(node: Node, x: Tensor) -> Tensor:
    slope = node.get("alpha", 0.01)
    return elementwise(lambda each: where(each < 0, each * slope, each), x)


def _softmax(node: Node, x: Tensor) -> Tensor:
    axis = x.axis(node.get("axis", -1))
    if node.get("opset", 13) >= 13:
        return reductions.softmax(x, axis)
    return moves.reshape(reductions.softmax(moves.flatten(x, axis), 1), x.shape)


def _mean(node: Node, x: Tensor) -> Tensor:
    axes = [x.axis(axis) for axis in node.get("axes") or range(x.rank)]
    return reductions.mean(x, axes, keep=node.get("keepdims", 1))


def _concatenate(node: Node) -> Tensor:
    parts = [
        _stored(node, 0, _real(node, index), node[2]) for index in range(2, len(node.values), 3)
    ]
    return moves.concatenate(parts, node.required("axis"))


def _nhwc_max_pool(node: Node) -> Tensor:
    x = node[0]
    slides = layers.slides_of(node, x.shape[1:-1])
    return windows.max_pool(
        x, slides, Image(x.rank, channels_last=True), round_up=node.get("ceil_mode", 0)
    )


def _field(node: Node) -> Element:
    element: Element = node.choice("bits", {2: U2, 4: U4, 8: U8}, 4)
    return element


def _fields(packed: Tensor, field: Element, count: sizes.Size) -> Tensor:
    """Returns the first `count` fields of each row."""
    found = quantization.unpacked(packed, field)
    require_at_least(found.shape[-1], count)
    return moves.part(found, -1, 0, count)


def _blocked_matmul(node: Node) -> Tensor:
    """With a group index, as GPTQ's activation order gives, each column names its own block."""
    if node.get("weight_prepacked"):
        raise UnsupportedError("its weight is in a CUDA layout. Export the model for the CPU")
    node.ignore("accuracy_level")
    x, field, groups, zero = node[0], _field(node), node.optional(4), node.optional(3)
    rows, depth, block = (node.required(name) for name in ("N", "K", "block_size"))
    require_at_least(min(rows, depth, block), 1)
    if node[1].is_empty:
        # onnxruntime takes a weight with no data to be all zeros.
        node.ignore(2)
        return layers.with_bias(
            full((*x.shape[:-1], rows), 0, x.element), node.optional(5), x.element
        )
    blocks = -(-depth // block)
    scale = moves.reshape(node[2], (rows, blocks))
    if zero is None:
        zero = tensors.constant(1 << field.bits - 1, field)
    else:
        zero = moves.reshape(zero, (rows, -1))
        zero = _fields(zero, field, blocks) if zero.element == U8 else zero
    if groups is None and depth % block == 0:
        codes = quantization.unpacked(
            moves.reshape(node[1], (rows, blocks, block * field.bits // 8)), field
        )
        sides = [each if each.rank == 0 else moves.unsqueeze(each, 2) for each in (scale, zero)]
        weight = moves.reshape(
            dequantize(codes, sides[0], sides[1], x.element, 2, block), (rows, depth)
        )
    else:
        codes = _fields(moves.reshape(node[1], (rows, -1)), field, depth)
        if groups is not None:
            require_at_least(groups.require_rank(1).count, depth)
            scale, zero = (
                each
                if each.rank == 0
                else indexing.gather(each, moves.part(groups, 0, 0, depth), 1, wraps=False)
                for each in (scale, zero)
            )
        weight = dequantize(codes, scale, zero, x.element, 1, block if groups is None else 1)
    return layers.with_bias(
        products.matmul(x, weight, right_transposed=True), node.optional(5), x.element
    )


def _bitsandbytes(node: Node) -> Tensor:
    """Its blocks run through the flattened weight, and a byte's high field comes first."""
    x, (rows, depth, block) = node[0], (node.required(name) for name in ("N", "K", "block_size"))
    require_at_least(min(rows, depth, block), 1)
    node.ignore("training_mode")
    codes = quantization.unpacked(
        moves.reshape(node[1], [(rows * depth + 1) // 2]), U4, high_first=True
    )
    table = tensors.constant(node.choice("quant_type", {0: FP4, 1: NF4}, None), x.element)
    parts = indexing.gather(table, converted(moves.part(codes, 0, 0, rows * depth), I32), 0)
    weight = moves.reshape(dequantize(parts, node[2], None, x.element, 0, block), (rows, depth))
    return converted(products.matmul(x, weight, right_transposed=node.get("transB", 1)), x.element)


def _gather_blocks(node: Node) -> Tensor:
    """Rows are gathered while they are packed, so only those that a call asks for are widened.

    A tied embedding is written as the product that shares it is, so that it gets one layout.
    Unlike Gather, this operator is defined to give zeros for an index outside its table.
    """
    data, given, scale, zero = node[0], node[1], node[2], node.optional(3)
    rows, axis = data.axis(node.get("gather_axis", 0)), data.axis(node.get("quantize_axis", 1))
    field, is_packed = _field(node), data.element == U8
    size = data.shape[axis] * (8 // field.bits if is_packed and axis == data.rank - 1 else 1)
    block, element = (
        node.get("block_size", 128) or size,
        node.element("output_dtype", scale.element),
    )
    if not isinstance(block, int):
        raise UnsupportedError("its block size is dynamic")
    count = data.shape[rows] * (8 // field.bits if is_packed and rows == data.rank - 1 else 1)
    indices = elementwise(lambda index: cast(index, I64).clamp(-count, count - 1), given)
    is_early = axis != rows and not _is_tied(node) and not (is_packed and rows == data.rank - 1)
    if is_early and all(
        each.shape[rows] == data.shape[rows] for each in (scale, zero) if each and each.rank
    ):
        data, scale = indexing.gather(data, indices, rows), indexing.gather(scale, indices, rows)
        zero = indexing.gather(zero, indices, rows) if zero and zero.rank else zero
        axis += (indices.rank - 1) * (axis > rows)
    else:
        is_early = False
    if is_packed:
        data = quantization.unpacked(data, field)
        zero = (
            _fields(zero, field, scale.shape[-1])
            if zero
            else tensors.constant(1 << field.bits - 1, field)
        )
    wanted = (
        *data.shape[:axis],
        sizes.rounded_up(data.shape[axis], block),
        *data.shape[axis + 1 :],
    )
    scale = moves.expand(scale, wanted) if scale.rank else scale
    zero = moves.expand(zero, wanted) if zero and zero.rank else zero
    found = dequantize(data, scale, zero, element, axis, block)
    found = found if is_early else indexing.gather(found, indices, rows)
    is_inside = elementwise(lambda index, kept: cast(index, I64).equals(kept), given, indices)
    is_inside = moves.reshape(is_inside, (*given.shape, *[1] * (found.rank - given.rank - rows)))
    return elementwise(lambda inside, each: where(inside, each, 0), is_inside, found)


def _is_tied(node: Node) -> bool:
    """Whether anything but look-ups reads the table, which may be a Reshape of a constant."""
    table = graphs.operand(node.source, 0)
    producer = table.producer()
    root = graphs.operand(producer, 0) if producer and graphs.is_op(producer, "Reshape") else table
    readers = (each for each in root.consumers() if each is not producer)
    return any(each.op_type not in ("GatherBlockQuantized", "Gather") for each in readers)


_MICROSOFT = {
    "DequantizeLinear": Row(_dequantize),
    "DynamicQuantizeMatMul": Row(
        lambda node: _scaled_matmul(node, [*quantize_dynamically(node[0])], [1, 2, 3], 4)
    ),
    "GatherBlockQuantized": Row(_gather_blocks),
    "MatMulBnb4": Row(_bitsandbytes),
    "MatMulIntegerToFloat": Row(
        lambda node: _scaled_matmul(node, [node[0], node[2], node.optional(4)], [1, 3, 5], 6)
    ),
    "MatMulNBits": Row(_blocked_matmul, "a weight that is laid out for CUDA"),
    "NhwcMaxPool": Row(_nhwc_max_pool),
    "QGemm": Row(_quantized_gemm),
    "QLinearAdd": _binary(Scalar.__add__),
    "QLinearAveragePool": _channels_first(_unary(layers.average_pool)),
    "QLinearConcat": Row(_concatenate),
    "QLinearConv": _channels_first(_linear_convolution),
    "QLinearGlobalAveragePool": _channels_first(
        _unary(lambda _, x: reductions.mean(x, Image(x.rank).space))
    ),
    "QLinearLeakyRelu": Row(_unary(_leaky)),
    "QLinearMul": _binary(Scalar.__mul__),
    "QLinearReduceMean": Row(_unary(_mean)),
    "QLinearSigmoid": Row(_unary(lambda _, x: elementwise(maths.sigmoid, x))),
    "QLinearSoftmax": Row(_unary(_softmax)),
    "QLinearWhere": Row(
        lambda node: _stored(
            node, 7, elementwise(where, node[0], _real(node, 1), _real(node, 4)), node[1]
        )
    ),
    "QuantizeLinear": Row(_quantize),
}
ROWS = {
    "ConvInteger": Row(
        lambda node: _integer_convolution(
            node, node[0], node.optional(2), node[1], node.optional(3)
        )
    ),
    "DequantizeLinear": Row(_dequantize),
    "DynamicQuantizeLinear": Row(lambda node: quantize_dynamically(node[0])),
    "MatMulInteger": Row(
        lambda node: integer_matmul(node[0], node[1], node.optional(2), node.optional(3))
    ),
    "QLinearConv": Row(_linear_convolution),
    "QLinearMatMul": Row(_linear_matmul),
    "QuantizeLinear": Row(_quantize),
    **{f"{graphs.MICROSOFT}.{name}": row for name, row in _MICROSOFT.items()},
}
