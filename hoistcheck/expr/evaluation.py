"""Evaluates a weight's term with NumPy, at compile time. Integers are held as signed."""

from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from math import prod
from typing import Any

import ml_dtypes
import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from hoistcheck.expr.indices import Axes, Index, atoms, extent
from hoistcheck.expr.terms import (
    Apply,
    Buffer,
    Constant,
    Load,
    LookUp,
    Position,
    Reduce,
    Term,
    bits_of,
    free_axes,
    loads_in,
    subterms,
)

Array = NDArray[Any]
Data = Callable[[Buffer], Array]
"""Returns a tensor's elements in a row."""

DTYPES: dict[str, Any] = {
    "i1": np.bool_,
    **dict.fromkeys(("i2", "i4", "i8"), np.int8),
    "i16": np.int16,
    "i32": np.int32,
    "i64": np.int64,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f32": np.float32,
    "f64": np.float64,
    "f8E4M3FN": ml_dtypes.float8_e4m3fn,
    "f8E5M2": ml_dtypes.float8_e5m2,
}
_SLAB_ELEMENTS = 1 << 19
_SIGNED: dict[str, Callable[..., Array]] = {
    **dict.fromkeys(("extsi", "trunci", "sitofp", "extf", "truncf"), np.asarray),
    **dict.fromkeys(("addi", "addf"), np.add),
    **dict.fromkeys(("subi", "subf"), np.subtract),
    **dict.fromkeys(("muli", "mulf"), np.multiply),
    "divf": np.divide,
    "negf": np.negative,
    "math.sqrt": np.sqrt,
    "andi": np.bitwise_and,
    "ori": np.bitwise_or,
    "xori": np.bitwise_xor,
    "shli": np.left_shift,
    "shrsi": np.right_shift,
    "select": np.where,
}
_UNSIGNED: dict[str, Callable[..., Array]] = {
    "minui": np.minimum,
    **dict.fromkeys(("extui", "uitofp"), np.asarray),
    "shrui": np.right_shift,
    "divui": np.floor_divide,
    "remui": np.remainder,
}
_SIGNED_TESTS = (np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal)
_COMPARISONS = {f"predicate = {n} : i64": test for n, test in enumerate(_SIGNED_TESTS)}


def can_evaluate(term: Term) -> bool:
    """A sum of floats, as in a weight normalization, must be the whole term, and no matmul."""
    if isinstance(term, Reduce) and term.combine == "arith.addf" and term.axes:
        parts, count = (term.body, term.start), extent(free_axes(term.body)).factor
        is_summary = any(count <= each.buffer.size.factor for each in loads_in(term.body))
        return is_summary and all(can_evaluate(e) and not isinstance(e, Reduce) for e in parts)
    return all(part.type in DTYPES and _has_rule(part) for part in subterms(term))


def _has_rule(term: Term) -> bool:
    if not isinstance(term, Apply):
        return isinstance(term, Load | Constant | Position | LookUp)
    verb = term.name.removeprefix("arith.")
    # NumPy's true is 1, where MLIR's signed i1 is -1.
    if term.operands[0].type == "i1" and verb not in ("select", "extui", "uitofp"):
        return False
    if verb == "cmpi":
        return term.attributes in _COMPARISONS
    return (verb in _SIGNED or verb in _UNSIGNED) and term.type != "i1"


def evaluate(term: Term, axes: Axes, data: Data, known: Mapping[Term, Array] = {}) -> Array:
    """Returns a term's values, with a dimension for each atom of `axes`."""
    if isinstance(term, Reduce):
        summed = tuple(range(len(atoms(term.axes))))
        sums = (
            each.sum(summed, np.float64) for each in slabs(term.body, term.axes + axes, data, known)
        )
        return np.asarray(sum(sums, evaluate(term.start, axes, data, known)), DTYPES[term.type])
    if not atoms(axes):
        return _Slab((), 0, [], data).value(term, known)
    return joined(slabs(term, axes, data, known), atoms(axes)[0].size.factor)


def slabs(term: Term, axes: Axes, data: Data, known: Mapping[Term, Array] = {}) -> Iterator[Array]:
    """Yields those values in parts, so that a wide step of a large weight never exists whole."""
    axes = atoms(axes)
    length, *inner = (axis.size.factor for axis in axes)
    step = max(_SLAB_ELEMENTS // prod(inner), 1)
    for first in range(0, length, step):
        shape = [min(step, length - first), *inner]
        yield np.broadcast_to(_Slab(axes, first, shape, data).value(term, known), shape)


def joined(parts: Iterator[Array], length: int) -> Array:
    """Concatenates arrays to this length, holding one of them at a time."""
    first = next(parts)
    whole, start = np.empty((length, *first.shape[1:]), first.dtype), 0
    for part in chain([first], parts):
        whole[start : start + len(part)] = part
        start += len(part)
    return whole


class _Slab:
    """Some positions along the first axis, and all along the others."""

    def __init__(self, axes: Axes, first: int, shape: list[int], data: Data) -> None:
        self._axes, self._first, self._shape, self._data = axes, first, shape, data

    def value(self, term: Term, known: Mapping[Term, Array]) -> Array:
        values = dict(known)
        with np.errstate(all="ignore"):
            for part in subterms(term, set(known)):
                values[part] = self._value(part, values)
        return values[term]

    def _value(self, term: Term, values: Mapping[Term, Array]) -> Array:
        match term:
            case Constant():
                return np.asarray(term.number).astype(DTYPES[term.type])
            case LookUp():
                return np.take(self._data(term.table), values[term.position], mode="clip")
            case Load():
                flat, (start, shape, steps) = self._data(term.buffer), self._walk(term.offset)
                strides = [step * flat.itemsize for step in steps]
                raw = flat.view(f"u{flat.itemsize}")[start:]
                return as_strided(raw, shape, strides, writeable=False).view(flat.dtype)
            case Position():
                start, shape, steps = self._walk(term.index)
                grid = np.indices(shape, sparse=True)
                return np.asarray(
                    start + sum(g * step for g, step in zip(grid, steps, strict=True))
                )
        assert isinstance(term, Apply)
        return _apply(term, [values[operand] for operand in term.operands])

    def _walk(self, index: Index) -> tuple[int, list[int], list[int]]:
        """Returns an index's first value, and the size and step of each axis."""
        strides = index.strides
        steps = [strides[axis].factor if axis in strides else 0 for axis in self._axes]
        start = sum(offset.factor for offset in index.offsets) + sum(steps[:1]) * self._first
        shape = [size if step else 1 for size, step in zip(self._shape, steps, strict=True)]
        return start, shape, steps


def _apply(term: Apply, operands: list[Array]) -> Array:
    verb = term.name.removeprefix("arith.")
    if verb == "cmpi":
        return np.asarray(_COMPARISONS[term.attributes](*operands))
    if verb in _UNSIGNED:
        operands = [as_unsigned(each, term.operands[0].type) for each in operands]
    result = np.asarray((_SIGNED | _UNSIGNED)[verb](*operands)).astype(
        DTYPES[term.type], copy=False
    )
    return as_signed(result, term.type)


def as_unsigned(values: Array, type_: str) -> Array:
    """Returns the bits of any type as unsigned integers."""
    raw = np.asarray(values).view(f"u{values.itemsize}")
    return raw & ((1 << bits_of(type_)) - 1) if bits_of(type_) < 8 else raw


def as_signed(values: Array, type_: str) -> Array:
    """Extends the sign of a sub-byte integer through its byte."""
    spare = 8 - bits_of(type_)
    return (values << spare) >> spare if type_ in ("i2", "i4") else values
