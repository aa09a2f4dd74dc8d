"""Pools, and operators that combine the elements along axes."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from hoistcheck.frontend.tflite import numbers
from hoistcheck.frontend.tflite.calls import Call, Row
from hoistcheck.frontend.tflite.rows.layers import slides_of
from hoistcheck.lowering import maths, reductions, sizes, sorting, tensors, windows
from hoistcheck.lowering.elements import I32, element_of
from hoistcheck.lowering.reductions import converted
from hoistcheck.lowering.scalars import Scalar
from hoistcheck.lowering.structured import elementwise
from hoistcheck.lowering.tensors import Tensor
from hoistcheck.lowering.windows import Image, Slide

_IMAGE = Image(4, channels_last=True)
_MOST_SUMMED = 2**23


def _axes(call: Call) -> list[int]:
    return sorted({call[0].axis(axis) for axis in call.numbers(1, "axes")}) if call[0].rank else []


def _reduction(reduce: Callable[..., Tensor]) -> Row:
    return Row(
        lambda call: call.result(reduce(call.real(0), _axes(call), keep=call.option("keepDims")))
    )


def _extreme(*, largest: bool) -> Row:
    reduce = partial(reductions.extreme, largest=largest)
    return Row(
        lambda call: call.moved(lambda x: reduce(x, _axes(call), keep=call.option("keepDims")), 0)
    )


def _mean(call: Call, axes: Sequence[int], *, keep: bool) -> Tensor:
    x, y, count = call.input(0), call.output, sizes.product(call[0].shape[axis] for axis in axes)
    if not (
        numbers.is_8_bit(x)
        and numbers.is_8_bit(y)
        and isinstance(count, int)
        and 0 < count < _MOST_SUMMED
    ):
        return call.result(reductions.mean(call.real(0), axes, keep=keep))
    (x_scale, x_zero), (y_scale, _) = numbers.scale_and_zero(x), numbers.scale_and_zero(y)
    sums = reductions.total(converted(call[0], I32), axes, keep=keep)
    offset, scale = (
        tensors.constant(-x_zero * count, I32),
        tensors.constant(np.float32(x_scale / y_scale / count)),
    )
    return numbers.requantized(sums, offset, scale, y, call.activation)


def _slides(call: Call) -> list[Slide]:
    return slides_of(
        call,
        call[0].require_rank(4).shape[1:3],
        (call.option("filterHeight"), call.option("filterWidth")),
    )


def _average_pool(call: Call) -> Tensor:
    slides = _slides(call)
    if all(
        slide.taps == size and slide.outputs(size) == 1 and slide.before == 0
        for slide, size in zip(slides, call[0].shape[1:3], strict=True)
    ):
        return _mean(call, (1, 2), keep=True)
    return call.result(windows.average_pool(call.real(0), slides, _IMAGE))


def _max_pool(call: Call) -> Tensor:
    if not call.output.quantization or not numbers.same_form(call.input(0), call.output):
        return call.result(windows.max_pool(call.real(0), _slides(call), _IMAGE))
    maxima, limits = (
        windows.max_pool(call[0], _slides(call), _IMAGE),
        numbers.stored_range(call.output, call.activation),
    )
    return elementwise(lambda each: each.clamp(*limits), maxima) if call.activation else maxima


def _norm_pool(call: Call) -> Tensor:
    means = windows.average_pool(
        elementwise(lambda each: each * each, call.real(0)), _slides(call), _IMAGE
    )
    return call.result(elementwise(maths.sqrt, means))


def _position(call: Call, *, largest: bool) -> Tensor:
    (axis,) = call.numbers(1, "axis")
    return converted(
        reductions.position_of_extreme(call[0], axis, largest=largest),
        element_of(call.output.dtype),
    )


def _running_sum(call: Call) -> Tensor:
    (axis,), settings = (
        call.numbers(1, "axis"),
        {"exclusive": call.option("exclusive"), "backwards": call.option("reverse")},
    )
    return call.result(sorting.scan(call.real(0), axis, Scalar.__add__, 0, **settings))


def _softmax(call: Call) -> Tensor:
    x, beta = call.real(0), call.option("beta")
    return call.result(
        reductions.softmax(x if beta == 1 else elementwise(lambda each: each * beta, x), -1)
    )


def _normalization(call: Call) -> Tensor:
    x = call.real(0)
    sums = reductions.total(elementwise(lambda each: each * each, x), [x.axis(-1)])
    return call.result(elementwise(lambda each, total: each / maths.sqrt(total).max(1e-6), x, sums))


def _local_response(call: Call) -> Tensor:
    radius, settings = call.option("radius"), map(call.option, ("bias", "alpha", "beta"))
    window = Slide(2 * radius + 1, before=radius, after=radius)
    return call.result(windows.local_response(call.real(0), call[0].axis(-1), window, *settings))


ROWS = {
    "ARG_MAX": Row(partial(_position, largest=True)),
    "ARG_MIN": Row(partial(_position, largest=False)),
    "AVERAGE_POOL_2D": Row(_average_pool),
    "CUMSUM": Row(_running_sum),
    "L2_NORMALIZATION": Row(_normalization),
    "L2_POOL_2D": Row(_norm_pool),
    "LOCAL_RESPONSE_NORMALIZATION": Row(_local_response),
    "LOG_SOFTMAX": Row(lambda call: call.result(reductions.log_softmax(call.real(0), -1))),
    "MAX_POOL_2D": Row(_max_pool),
    "MEAN": Row(lambda call: _mean(call, _axes(call), keep=call.option("keepDims"))),
    "REDUCE_ALL": _extreme(largest=False),
    "REDUCE_ANY": _extreme(largest=True),
    "REDUCE_MAX": _extreme(largest=True),
    "REDUCE_MIN": _extreme(largest=False),
    "REDUCE_PROD": _reduction(reductions.product),
    "SOFTMAX": Row(_softmax),
    "SUM": _reduction(reductions.total),
}
