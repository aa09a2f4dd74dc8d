"""Random numbers. Each is a hash of its position, its seed and a count of the draws so far."""

import math
from collections.abc import Callable

from hoistcheck.lowering import control, maths, scalars
from hoistcheck.lowering.casts import cast
from hoistcheck.lowering.elements import F32, I32, U32
from hoistcheck.lowering.scalars import Scalar
from hoistcheck.lowering.structured import elementwise, generic, position
from hoistcheck.lowering.tensors import Shape, Tensor

_DRAWS = "random.draws"
_GOLDEN = 0x9E3779B9


def drawn(shape: Shape, seed: int, formula: Callable[[Scalar, Scalar], Scalar]) -> Tensor:
    """Returns a formula of two independent uniform numbers between 0 and 1 for each element."""
    count = control.load(_DRAWS, U32, ())
    control.store(_DRAWS, elementwise(lambda each: each + 1, count))

    def element(number: Scalar) -> Scalar:
        offset = scalars.index(0)
        for axis, size in enumerate(shape):
            offset = offset * size + position(axis)
        state = _mixed(_mixed(cast(offset, U32) + _GOLDEN) ^ _mixed(number * _GOLDEN + seed))
        first, second = (
            cast(cast(bits >> 9, I32), F32) for bits in (state, _mixed(state + _GOLDEN))
        )
        return formula((first + 0.5) * 2.0**-23, (second + 0.5) * 2.0**-23)

    return generic(shape, [(count, [])], element)


def normal(first: Scalar, second: Scalar) -> Scalar:
    """Box and Muller's transform of two uniform numbers."""
    return maths.sqrt(maths.log(first) * -2) * maths.cos(second * (2 * math.pi))


def _mixed(bits: Scalar) -> Scalar:
    """Every bit of the result depends on every bit given."""
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)
