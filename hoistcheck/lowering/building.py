"""Tensors that are built from positions: ranges, one-hot rows and reversed starts."""

from hoistcheck.lowering import maths, moves, readback, scalars, sizes
from hoistcheck.lowering.casts import cast, widened
from hoistcheck.lowering.elements import F64, I64, INDEX
from hoistcheck.lowering.program import require
from hoistcheck.lowering.reductions import as_scalar
from hoistcheck.lowering.scalars import Scalar, where
from hoistcheck.lowering.structured import elementwise, generate, generic, position
from hoistcheck.lowering.tensors import Tensor


def counting(start: Tensor, limit: Tensor, step: Tensor) -> Tensor:
    """Returns start, start + step, ... up to the limit."""
    start, limit, step = (moves.reshape(each, ()) for each in (start, limit, step))
    if start.element.is_float:
        readback.require_each(
            lambda by: widened(by).differs(0), step, cause="its step must not be 0"
        )
        steps = elementwise(
            lambda a, b, by: maths.ceil((cast(b, F64) - cast(a, F64)) / cast(by, F64)),
            start,
            limit,
            step,
        )
        count = readback.read_one(steps, "length")
    elif all(each.data is not None for each in (start, limit, step)):
        first, last, by = (readback.read_one(each, "bound") for each in (start, limit, step))
        require(1 - sizes.equal(by, 0), "its step must not be 0")
        sign = 2 * sizes.at_least(by, 0) - 1
        count = sizes.rounded_up((last - first) * sign, by * sign)
    else:
        readback.require_each(lambda by: by.differs(0), step, cause="its step must not be 0")

        def length(a: Scalar, b: Scalar, by: Scalar) -> Scalar:
            a, b, by = (cast(each, I64) for each in (a, b, by))
            return (where(by > 0, b - a, a - b) + abs(by) - 1) / abs(by).max(1)

        count = readback.read_one(elementwise(length, start, limit, step), "length")

    def element(at: Scalar) -> Scalar:
        first, by = widened(as_scalar(start)), widened(as_scalar(step))
        return cast(cast(at, first.element) * by + first, start.element)

    return generate([sizes.maximum(count, 0)], element)


def one_hot(
    indices: Tensor, depth: sizes.Size, axis: int, off: Tensor, on: Tensor, *, wraps: bool
) -> Tensor:
    """An index outside the depth gives a row that is all `off`."""
    axis = indices.axis(axis, 1)

    def element(index: Scalar, low: Scalar, high: Scalar) -> Scalar:
        place = cast(index, I64)
        place = where(place < 0, place + depth, place) if wraps else place
        return where(place.equals(cast(position(axis), I64)), high, low)

    shape = (*indices.shape[:axis], depth, *indices.shape[axis:])
    others = [loop for loop in range(len(shape)) if loop != axis]
    return generic(
        shape,
        [(indices, others), (moves.reshape(off, ()), []), (moves.reshape(on, ()), [])],
        element,
    )


def reverse_starts(x: Tensor, lengths: Tensor, batch: int, time: int) -> Tensor:
    """Reverses each entry along `batch`, as far along `time` as its length goes."""
    batch, time = x.axis(batch), x.axis(time)
    lengths, size = moves.with_shape(lengths, [x.shape[batch]]), x.shape[time]
    readback.require_each(
        lambda n: (n >= 0) & (n <= size), lengths, cause="a length lies outside its sequence"
    )

    def element(length: Scalar) -> Scalar:
        at, end = [position(n) for n in range(x.rank)], cast(length, INDEX).clamp(0, size)
        at[time] = where(at[time] < end, end - 1 - at[time], at[time])
        return scalars.element_at(x, at)

    return generic(x.shape, [(lengths, [batch])], element)
