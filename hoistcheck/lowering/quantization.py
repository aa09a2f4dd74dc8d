"""Between integers and the real numbers that they stand for."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from hoistcheck.lowering import maths, moves, scalars, sizes, tensors
from hoistcheck.lowering.casts import cast, round_to_even, widened
from hoistcheck.lowering.elements import F4, F16, F32, I8, I32, U8, Element, holder_of
from hoistcheck.lowering.errors import MisfitError
from hoistcheck.lowering.program import require_equal
from hoistcheck.lowering.scalars import Scalar, element_at, where
from hoistcheck.lowering.structured import Formula, elementwise, generate, view
from hoistcheck.lowering.tensors import Steps, Tensor


def unpacked(
    packed: Tensor, element: Element, axis: int = -1, *, high_first: bool = False
) -> Tensor:
    """Returns the fields of 2 or 4 bits in some bytes. They follow one another along an axis."""
    axis, bits = packed.axis(axis), element.bits
    if bits == 8:
        return packed.viewed_as(element)
    shifts = np.arange(0, 8, bits)[:: 1 if high_first else -1]

    def field(byte: Scalar, up: Scalar) -> Scalar:
        top = byte << up
        if element == F4:
            return _float4(cast(top >> 4, F32))
        if element.kind == "signed":
            top = scalars.reinterpreted(top, I8)
        return replace(top >> 8 - bits, element=element, range=None)

    spread = moves.along(tensors.constant(shifts, U8), axis + 1, packed.rank + 1)
    fields = elementwise(field, moves.unsqueeze(packed.viewed_as(U8), axis + 1), spread)
    shape = list(packed.shape)
    shape[axis] *= len(shifts)
    return view(fields, tuple(shape))


def _float4(code: Scalar) -> Scalar:
    """Codes 0 to 7 stand for 0, 0.5, 1, 1.5, 2, 3, 4, 6: the highest of three straight lines."""
    negative = maths.floor(code * 0.125)
    low = code - negative * 8
    magnitude = (low * 0.5).max(low - 2).max(low * 2 - 8)
    return replace(magnitude * (negative * -2 + 1), element=F4)


def unpacked_constant(
    data: np.typing.NDArray[np.uint8], element: Element, shape: Sequence[int], name: str
) -> Tensor:
    """Returns a weight of 2 or 4 bits, which stays packed in the module.

    It is packed along its last axis whose size allows, so that no reshape cuts a byte.
    """
    per_byte, count = 8 // element.bits, int(np.prod(shape))
    if shape and shape[-1] % per_byte == 0:
        return unpacked(tensors.constant(data.reshape(*shape[:-1], -1), U8, name), element)
    axis = next((n for n in reversed(range(len(shape))) if shape[n] % per_byte == 0), None)
    if axis is None:
        flat = unpacked(tensors.constant(data, U8, name), element)
        return moves.reshape(moves.part(flat, 0, 0, count), shape)
    shifts = np.arange(0, 8, element.bits, dtype=np.uint8)
    fields = (data[:, None] >> shifts & (1 << element.bits) - 1).reshape(-1)[:count]
    groups = np.moveaxis(fields.reshape(shape), axis, -1).reshape(-1, per_byte)
    others = [size for n, size in enumerate(shape) if n != axis]
    packed = np.bitwise_or.reduce(groups << shifts, axis=1).reshape(*others, -1)
    return unpacked(tensors.constant(np.moveaxis(packed, -1, axis), U8, name), element, axis)


def by_blocks(
    formula: Formula, x: Tensor, sides: Sequence[Tensor], axis: int, block: int
) -> Tensor:
    """Applies a formula to a tensor and its scales or zero points.

    Those are single numbers, or vectors along `axis` if `block` is 0, or else have the tensor's
    rank and an element for each `block` positions of the axis. They are never stored at its size.
    """
    if all(side.count == 1 for side in sides):
        return elementwise(formula, x, *(view(side, ()) for side in sides))
    if block < 0:
        raise MisfitError(f"its block size is {block}")
    axis = x.axis(axis)
    if block == 0:
        return elementwise(formula, x, *(lined_up(side, x, axis) for side in sides))
    size, before, after = x.shape[axis], x.shape[:axis], x.shape[axis + 1 :]
    blocks = sizes.rounded_up(size, block)
    sides = [
        side if side.rank == 0 else moves.with_shape(side, (*before, blocks, *after))
        for side in sides
    ]
    if blocks == 1:
        return elementwise(formula, x, *sides)
    if blocks * block == size:
        grouped = view(x, (*before, blocks, block, *after))
        spread = (side if side.rank == 0 else moves.unsqueeze(side, axis + 1) for side in sides)
        return view(elementwise(formula, grouped, *spread), x.shape)

    # Padding to whole blocks would leave the whole widened tensor in scratch memory.
    def looked_up(side: Tensor) -> Tensor:
        def element(*at: Scalar) -> Scalar:
            return element_at(side, [*at[:axis], at[axis] / block, *at[axis + 1 :]])

        return side if side.rank == 0 else generate(x.shape, element)

    return elementwise(formula, x, *map(looked_up, sides))


def lined_up(side: Tensor, x: Tensor, axis: int) -> Tensor:
    """Returns a number, or a vector along one of a tensor's axes, in the tensor's rank."""
    if side.count == 1:
        return view(side, (1,) * x.rank)
    require_equal(side.require_rank(1).count, x.shape[x.axis(axis)])
    return moves.along(side, x.axis(axis), x.rank)


def dequantize(
    codes: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    element: Element,
    axis: int = 1,
    block: int = 0,
) -> Tensor:
    """Returns (codes - zero) * scale. `by_blocks` says what `axis` and `block` mean."""
    if zero is not None and zero.numbers is not None and not zero.numbers.astype(bool).any():
        zero = None
    is_small = codes.element.is_integer and codes.element.bits <= 8
    # Half precision holds the difference of two bytes exactly, so the product rounds only once.
    real = F16 if is_small and scale.element == element == F16 else F32

    def formula(code: Scalar, step: Scalar, centre: Scalar | None = None) -> Scalar:
        if centre is None:
            steps = _as_real(code, real)
        elif code.element.is_integer and centre.element.is_integer:
            steps = _as_real(cast(code, I32) - cast(centre, I32), real)
        else:
            steps = _as_real(code, real) - cast(centre, real)
        return cast(steps * cast(step, real), element)

    found = by_blocks(formula, codes, [scale] if zero is None else [scale, zero], axis, block)
    if block or not is_small or element != F32:
        return found
    per_axis = zero is not None and zero.count != 1 and scale.count == 1
    if per_axis or (zero is not None and not zero.element.is_integer):
        return found
    return replace(
        found,
        steps=Steps(codes, lined_up(scale, codes, axis), zero and lined_up(zero, codes, axis)),
    )


def _as_real(code: Scalar, real: Element) -> Scalar:
    if real == F16 and code.known is None:
        held = replace(code, element=holder_of(code.element))
        return scalars.converted("sitofp" if held.element.kind == "signed" else "uitofp", held, F16)
    return cast(code, real)


def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    element: Element,
    axis: int = 1,
    block: int = 0,
    *,
    saturate: bool = True,
    divide: Callable[[Scalar, Scalar], Scalar] = Scalar.__truediv__,
) -> Tensor:
    """Returns x / scale + zero, rounded to the nearest even integer and kept within the type."""

    def formula(real: Scalar, step: Scalar, centre: Scalar | None = None) -> Scalar:
        steps = divide(cast(real, F32), cast(step, F32))
        if element.is_float:
            return cast(
                steps if centre is None else steps + cast(centre, F32), element, saturate=saturate
            )
        return to_code(steps, 0 if centre is None else cast(centre, F32), element, element.limits)

    return by_blocks(formula, x, [scale] if zero is None else [scale, zero], axis, block)


def to_code(steps: Scalar, zero: Scalar | int, element: Element, limits: tuple[int, int]) -> Scalar:
    """Rounds a count of steps to an integer within some limits. NaN becomes the least."""
    if element.bits > 16:
        whole = round_to_even(widened(steps)) + zero
        return where(whole >= 2.0**31, limits[1], cast(whole.clamp(limits[0], 2.0**31 - 128), I32))
    whole = (round_to_even(steps) + zero).clamp(*limits)
    return replace(cast(cast(whole, I32), holder_of(element)), element=element, range=limits)
