"""ggml's formats of weights: the fields of a block, and the arithmetic that gives its values.

Each field is a tensor of [..., blocks, elements of the field]. The arithmetic is exact: it rounds
where ggml's own dequantization does, and nowhere else.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from gguf.quants import IQ4_NL

from hoistcheck.lowering import moves, tensors
from hoistcheck.lowering.casts import cast
from hoistcheck.lowering.elements import F32, I8, I32, INDEX, U8
from hoistcheck.lowering.reductions import converted
from hoistcheck.lowering.scalars import Scalar, element_at, where
from hoistcheck.lowering.structured import elementwise, view
from hoistcheck.lowering.tensors import Tensor

Fields = Mapping[str, Tensor]

CODES = "codes"
"""The largest field of every format."""


@dataclass(frozen=True)
class Format:
    """One way to store a row of weights, block by block."""

    name: str
    block: np.dtype[Any]
    """A block's fields, as they lie in the file."""
    values: Callable[[Fields], Tensor]
    """Gives the weights of each block as float32, along one or more last axes."""

    @property
    def code(self) -> int:
        return int(GGMLQuantizationType[self.name])

    @property
    def block_size(self) -> int:
        """How many weights a block holds."""
        return GGML_QUANT_SIZES[GGMLQuantizationType[self.name]][0]

    def dequantize(self, fields: Fields) -> Tensor:
        """Returns float32 rows. A format of plain floats has no axes for its blocks."""
        if self.block_size == 1:
            return self.values(fields)
        *rows, blocks, _ = fields[CODES].shape
        return view(self.values(fields), (*rows, blocks * self.block_size))


def _bits(packed: Tensor, width: int, run: int) -> Tensor:
    """Unpacks codes of `width` bits. A run of bytes gives all its lowest codes, then the next."""
    *blocks, count = packed.shape
    shifts = tensors.constant(np.arange(0, 8, width).reshape(-1, 1), U8, "code_shifts")
    codes = elementwise(
        lambda byte, shift: byte >> shift & (1 << width) - 1,
        view(packed, (*blocks, count // run, 1, run)),
        shifts,
    )
    return view(codes, (*blocks, count * 8 // width))


def _joined(low: Tensor, high: Tensor, low_width: int) -> Tensor:
    return elementwise(lambda bottom, top: bottom | top << low_width, low, high)


def _real(code: Scalar, zero: int = 0) -> Scalar:
    return cast(cast(code, I32) - zero, F32)


def _scaled(codes: Tensor, scales: Tensor, zero: int = 0) -> Tensor:
    """Returns (code - zero) * scale. A block's scales share its codes evenly."""
    return elementwise(
        lambda code, scale: _real(code, zero) * cast(scale, F32), *_by_scale(codes, scales)
    )


def _raised(codes: Tensor, fields: Fields) -> Tensor:
    """Returns code * scale + minimum."""
    return elementwise(
        lambda code, scale, least: _real(code) * cast(scale, F32) + cast(least, F32),
        *(codes, fields["scale"], fields["minimum"]),
    )


def _lowered(codes: Tensor, scales: Tensor, minima: Tensor, fields: Fields) -> Tensor:
    """Returns code * scale - minimum, where those two are codes of the whole block's own."""
    sides = _times(scales, fields["scale"]), _times(minima, fields["minimum"])
    return elementwise(
        lambda code, scale, least: _real(code) * scale - least, *_by_scale(codes, *sides)
    )


def _times(codes: Tensor, scale: Tensor, zero: int = 0) -> Tensor:
    """Returns the scales of a block's parts, from their codes and the whole block's scale."""
    return elementwise(lambda code, whole: cast(whole, F32) * _real(code, zero), codes, scale)


def _by_scale(codes: Tensor, *sides: Tensor) -> list[Tensor]:
    """Gives the codes that share a scale an axis of their own."""
    *blocks, count = codes.shape
    if (parts := sides[0].shape[-1]) == 1:
        return [codes, *sides]
    grouped = view(codes, (*blocks, parts, count // parts))
    return [grouped, *(moves.unsqueeze(side, -1) for side in sides)]


def _nibbles(fields: Fields) -> Tensor:
    return _bits(fields[CODES], 4, 16)


def _five_bits(fields: Fields) -> Tensor:
    return _joined(_nibbles(fields), _bits(fields["high"], 1, 1), 4)


def _looked_up(fields: Fields) -> Tensor:
    table = tensors.constant(IQ4_NL.kvalues, I8, "iq4_values")
    return elementwise(lambda code: element_at(table, [cast(code, INDEX)]), _nibbles(fields))


def _six_bits(early: Tensor, late: Tensor, shift: int) -> Tensor:
    """Returns the eight scales or minima of Q4_K and Q5_K.

    The first four are the low six bits of `early`. The others have the top two of those bytes,
    above a nibble of `late`.
    """
    is_late = tensors.constant([[0], [1]], U8, "scale_halves")

    def code(own: Scalar, nibbles: Scalar, half: Scalar) -> Scalar:
        return where(half.equals(0), own & 63, nibbles >> shift & 15 | own >> 6 << 4)

    codes = elementwise(code, moves.unsqueeze(early, -2), moves.unsqueeze(late, -2), is_late)
    return view(codes, (*early.shape[:-1], 8))


def _q2_k(fields: Fields) -> Tensor:
    scales = elementwise(lambda both: both & 15, fields["scales"])
    minima = elementwise(lambda both: both >> 4, fields["scales"])
    return _lowered(_bits(fields[CODES], 2, 32), scales, minima, fields)


def _q3_k(fields: Fields) -> Tensor:
    codes = _joined(_bits(fields[CODES], 2, 32), _bits(fields["high"], 1, 32), 2)
    scales = _joined(_bits(fields["scales"], 4, 8), _bits(fields["scales_high"], 2, 4), 4)
    return _scaled(codes, _times(scales, fields["scale"], 32), 4)


def _q4_k(fields: Fields) -> Tensor:
    """Q5_K is this with a fifth bit."""
    codes = _bits(fields[CODES], 4, 32)
    if "high" in fields:
        codes = _joined(codes, _bits(fields["high"], 1, 32), 4)
    scales = _six_bits(fields["scales"], fields["nibbles"], 0)
    return _lowered(codes, scales, _six_bits(fields["minima"], fields["nibbles"], 4), fields)


def _q6_k(fields: Fields) -> Tensor:
    codes = _joined(_bits(fields[CODES], 4, 64), _bits(fields["high"], 2, 32), 4)
    return _scaled(codes, _times(fields["scales"], fields["scale"]), 32)


def _iq4_xs(fields: Fields) -> Tensor:
    scales = _joined(_bits(fields["scales"], 4, 1), _bits(fields["scales_high"], 2, 1), 4)
    return _scaled(_looked_up(fields), _times(scales, fields["scale"], 32))


def _floats(name: str, dtype: Any) -> Format:
    return Format(name, np.dtype([(CODES, dtype)]), lambda fields: converted(fields[CODES], F32))


def _blocks(name: str, values: Callable[[Fields], Tensor], **fields: str) -> Format:
    return Format(name, np.dtype(list(fields.items())), values)


_HALF = "(1,)f2"
_K_SIDES = {"scale": _HALF, "minimum": _HALF, "scales": "4u1", "minima": "4u1", "nibbles": "4u1"}
_ALL = (
    _floats("F32", np.float32),
    _floats("F16", np.float16),
    _floats("BF16", ml_dtypes.bfloat16),
    _blocks("Q4_0", lambda f: _scaled(_nibbles(f), f["scale"], 8), scale=_HALF, codes="16u1"),
    _blocks("Q4_1", lambda f: _raised(_nibbles(f), f), scale=_HALF, minimum=_HALF, codes="16u1"),
    _blocks(
        "Q5_0",
        lambda f: _scaled(_five_bits(f), f["scale"], 16),
        scale=_HALF,
        high="4u1",
        codes="16u1",
    ),
    _blocks(
        "Q5_1",
        lambda f: _raised(_five_bits(f), f),
        scale=_HALF,
        minimum=_HALF,
        high="4u1",
        codes="16u1",
    ),
    _blocks("Q8_0", lambda f: _scaled(f[CODES], f["scale"]), scale=_HALF, codes="32i1"),
    _blocks("Q2_K", _q2_k, scales="16u1", codes="64u1", scale=_HALF, minimum=_HALF),
    _blocks("Q3_K", _q3_k, high="32u1", codes="64u1", scales="8u1", scales_high="4u1", scale=_HALF),
    _blocks("Q4_K", _q4_k, **_K_SIDES, codes="128u1"),
    _blocks("Q5_K", _q4_k, **_K_SIDES, high="32u1", codes="128u1"),
    _blocks("Q6_K", _q6_k, codes="128u1", high="64u1", scales="16i1", scale=_HALF),
    _blocks("IQ4_NL", lambda f: _scaled(_looked_up(f), f["scale"]), scale=_HALF, codes="16u1"),
    _blocks("IQ4_XS", _iq4_xs, scale=_HALF, scales_high="2u1", scales="4u1", codes="128u1"),
)
FORMATS = {each.code: each for each in _ALL}
"""By ggml's number for the type."""


def type_name(code: int) -> str:
    """Returns ggml's name for a type, whether or not it has a format here."""
    return next((each.name for each in GGMLQuantizationType if each == code), f"type {code}")
