"""Convolutions, fully connected layers and the LSTM.

An integer layer sums exactly and then scales in f32, as LiteRT's default delegate does.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from ai_edge_litert.schema_py_generated import ActivationFunctionType as Activation
from ai_edge_litert.schema_py_generated import Padding

from hoistcheck.frontend.tflite import numbers
from hoistcheck.frontend.tflite.calls import Call, Row
from hoistcheck.frontend.tflite.reading import MEDIAPIPE_TRANSPOSE
from hoistcheck.lowering import (
    control,
    maths,
    moves,
    products,
    quantization,
    recurrence,
    spreading,
    tensors,
    windows,
)
from hoistcheck.lowering.elements import F32, I32
from hoistcheck.lowering.errors import MisfitError, UnsupportedError
from hoistcheck.lowering.products import Factor
from hoistcheck.lowering.program import current, require_equal
from hoistcheck.lowering.scalars import Scalar
from hoistcheck.lowering.sizes import Size
from hoistcheck.lowering.structured import elementwise
from hoistcheck.lowering.tensors import Shape, Tensor
from hoistcheck.lowering.windows import Image, Slide

Contraction = Callable[[Factor, Factor], Tensor]
"""Takes the input and the weight. Its sums have the output channels last."""

_WEIGHTS, _RECURRENT_WEIGHTS, _BIASES, _STATES = 1, 5, 12, 18
"""Where each group of an LSTM's operands starts."""
_PLAIN_OPERANDS = [*range(9), *range(_BIASES, _BIASES + 4), _STATES, _STATES + 1]


def slides_of(call: Call, space: Shape, taps: Sequence[Size]) -> list[Slide]:
    """Returns how a window moves over an image's depth, height and width."""
    axes = "DHW"[-len(space) :]
    strides = [call.option(f"stride{axis}") for axis in axes]
    slides = map(Slide, taps, strides, [call.option(f"dilation{axis}Factor", 1) for axis in axes])
    return list(
        map(Slide.keeping, slides, space) if call.option("padding") == Padding.SAME else slides
    )


def _layer(
    call: Call,
    contract: Contraction,
    axis: int,
    *,
    operands: tuple[int, int, int] = (0, 1, 2),
    is_whole: bool = True,
) -> Tensor:
    """`axis` is the weight's axis of output channels. `operands` are the input, weight and bias.

    Each sum `is_whole` if it meets all of its channel's weights.
    """
    x, weight, y = call.input(operands[0]), call.input(operands[1]), call.output
    bias = call.input(operands[2]) if call.has(operands[2]) else None
    given = weight.quantization
    is_stored = weight.data is not None and (bias is None or bias.data is not None)
    # The sums of 16-bit activations may not fit 32 bits, and are made in f32.
    if (
        not (
            given
            and y.quantization
            and is_stored
            and numbers.is_8_bit(x)
            and weight.dtype == np.int8
        )
        or given.block
    ):
        inputs = call.real(operands[0]), call.real(operands[1])
        if not all(each.element.is_float for each in inputs):
            raise UnsupportedError("its integers have no scale")
        sums = contract(*map(Factor, inputs))
        if bias is not None:
            offsets = moves.reshape(call.real(operands[2]), sums.shape[-1:])
            sums = elementwise(Scalar.__add__, sums, offsets)
        return call.result(sums)
    assert weight.data is not None
    if weight.is_per_channel and given.axis != axis:
        raise UnsupportedError("its scales do not follow its output channels")
    (x_scale, x_zero), (y_scale, _) = numbers.scale_and_zero(x), numbers.scale_and_zero(y)
    codes, zero = (
        call[operands[1]],
        numbers.per_channel(f"{weight.name}/zero_point", given.zero_point),
    )
    factor = Factor.centred(codes, quantization.lined_up(zero, codes, axis))
    constants = np.zeros(weight.shape[axis], np.int64)
    if is_whole:
        # sum((x - z) * w) is sum(x * w) - z * sum(w), and the second term belongs in the bias.
        rows = np.moveaxis(weight.data, axis, 0).reshape(len(constants), -1)
        constants -= x_zero * (rows.sum(axis=1, dtype=np.int64) - rows.shape[1] * given.zero_point)
    if bias is not None and bias.data is not None:
        require_equal(bias.data.size, len(constants))
        constants += bias.data.ravel()
    sums = contract(Factor(call[operands[0]], 0 if is_whole else x_zero, x_zero), factor)
    offsets = numbers.per_channel(
        bias.name if bias else f"{weight.name}/bias", constants.astype(np.int32)
    )
    scales = numbers.per_channel(f"{weight.name}/scale", x_scale * given.scale / y_scale)
    return numbers.requantized(sums, offsets, scales, y, call.activation)


def _convolution(call: Call, filter_axes: Sequence[int]) -> Tensor:
    x, filters = call[0].require_rank(len(filter_axes)), call[1].require_rank(len(filter_axes))
    depth, each = x.shape[-1], filters.shape[filter_axes[1]]
    if not isinstance(depth, int) or not isinstance(each, int) or not 0 < each <= depth:
        raise MisfitError(f"filters of {each} channels do not fit an input of {depth}")
    slides = slides_of(call, x.shape[1:-1], [filters.shape[axis] for axis in filter_axes[2:]])
    image = Image(x.rank, channels_last=True)
    return _layer(
        call,
        lambda a, b: windows.convolve(a, b, slides, depth // each, image, filter_axes),
        filter_axes[0],
    )


def _transposed_convolution(call: Call, shape: Shape, operands: tuple[int, int, int]) -> Tensor:
    x, filters = (call[index].require_rank(4) for index in operands[:2])
    if len(shape) != 4:
        raise MisfitError("its shape must have four elements")
    require_equal(shape[0], x.shape[0])
    require_equal(shape[3], filters.shape[0])
    tensors.require_room(shape)
    slides = slides_of(call, tuple(shape[1:3]), filters.shape[1:3])

    def contract(a: Factor, b: Factor) -> Tensor:
        patches = products.contract(a, "nhwc", b, "fijc", "nhwijf")
        return spreading.overlap_add(
            patches, slides, tuple(shape[1:3]), Image(4, channels_last=True)
        )

    return _layer(call, contract, 0, operands=operands, is_whole=False)


def _mediapipe_transpose(call: Call) -> Tensor:
    """Only the stored shape tells the result's size."""
    if call[0].shape[1:] != call.input(0).shape[1:]:
        raise UnsupportedError("the size of its image is dynamic")
    return _transposed_convolution(call, (*call[0].shape[:1], *call.output.shape[1:]), (0, 1, 2))


def _fully_connected(call: Call) -> Tensor:
    if call.option("weightsFormat"):
        raise UnsupportedError("its weights are shuffled")
    width, depth = call[1].require_rank(2).shape

    def contract(a: Factor, b: Factor) -> Tensor:
        return products.contract(
            replace(a, tensor=moves.reshape(a.tensor, (-1, depth))), "mk", b, "nk", "mn"
        )

    found = _layer(call, contract, 0)
    return (
        moves.reshape(found, (*call[0].shape[:-1], width)) if call.option("keepNumDims") else found
    )


def _batch_matmul(call: Call) -> Tensor:
    flipped = {"left_transposed": call.option("adjX"), "right_transposed": call.option("adjY")}
    a, b, y = call.input(0), call.input(1), call.output
    if not (
        numbers.is_8_bit(a) and numbers.is_8_bit(b) and (y.quantization or y.dtype == np.int32)
    ):
        return call.result(products.matmul(call.real(0), call.real(1), **flipped))
    (a_scale, a_zero), (b_scale, b_zero) = map(numbers.scale_and_zero, (a, b))
    left, right, kept = products.matmul_labels(call[0], call[1], **flipped)
    sums = products.contract(Factor(call[0], a_zero), left, Factor(call[1], b_zero), right, kept)
    if y.dtype == np.int32:
        return sums
    scale = tensors.constant(a_scale * b_scale / numbers.scale_and_zero(y)[0])
    return numbers.requantized(sums, tensors.constant(0, I32), scale, y, Activation.NONE)


def _lstm(call: Call) -> Tensor:
    """A fused Keras layer, in f32. As in LiteRT, a call goes on from the last one's state."""
    if [n for n in range(len(call.values)) if call.has(n)] != _PLAIN_OPERANDS or call.option(
        "diagonalRecurrentTensors"
    ):
        raise UnsupportedError("it has peepholes, a projection, normalization or coupled gates")
    if call.input(_WEIGHTS).was_unsigned:
        raise UnsupportedError("its weights are uint8")
    if call.activation != Activation.TANH:
        raise UnsupportedError("its activation is not tanh")
    order = (0, 1, 2) if call.option("timeMajor") else (1, 0, 2)
    x, limit = moves.transpose(call.real(0).require_rank(3), order), call.option("cellClip")
    weights, recurrent, biases = (
        moves.concatenate([call.real(first + n) for n in range(4)], 0)
        for first in (_WEIGHTS, _RECURRENT_WEIGHTS, _BIASES)
    )
    given = elementwise(Scalar.__add__, products.matmul(x, weights, right_transposed=True), biases)
    size = moves.with_shape(recurrent, (given.shape[2], given.shape[2] // 4)).shape[1]

    def cell(step: recurrence.Step) -> None:
        step.multiply(range(4))
        for at in step.places():
            entry, forget, new, output = (
                step.inputs(n, at) + step.product(n, at) for n in range(4)
            )
            memory = maths.sigmoid(forget) * step.state(1, at) + maths.sigmoid(entry) * maths.tanh(
                new
            )
            memory = memory.max(-limit).min(limit) if limit > 0 else memory
            step.set_state(1, at, memory)
            step.set_state(0, at, maths.sigmoid(output) * maths.tanh(memory))

    variables = [f"{call.output.name}/{name}{current().fresh()}" for name in ("hidden", "memory")]
    starts = [control.load(each, F32, (x.shape[1], size)) for each in variables]
    every, *finals = recurrence.run(cell, given, recurrence.Weight(recurrent), starts)
    for variable, final in zip(variables, finals, strict=True):
        control.store(variable, final)
    return numbers.narrowed(moves.transpose(every, order), call.output)


ROWS = {
    "BATCH_MATMUL": Row(_batch_matmul),
    "CONV_2D": Row(lambda call: _convolution(call, (0, 3, 1, 2))),
    "CONV_3D": Row(lambda call: _convolution(call, (4, 3, 0, 1, 2))),
    "DEPTHWISE_CONV_2D": Row(lambda call: _convolution(call, (3, 0, 1, 2))),
    "FULLY_CONNECTED": Row(_fully_connected, "shuffled weights"),
    "TRANSPOSE_CONV": Row(
        lambda call: _transposed_convolution(call, tuple(call.sizes(0, "shape")), (2, 1, 3))
    ),
    MEDIAPIPE_TRANSPOSE: Row(_mediapipe_transpose, "an image whose size is dynamic"),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": Row(
        _lstm,
        "peepholes, a projection, normalization, coupled gates, or another activation than tanh",
    ),
}
