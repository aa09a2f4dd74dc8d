"""The elements of the small integer tensors with which exporters compute shapes.

Each element is a SymPy polynomial in the model's dynamic sizes. An operator whose result is not
such a polynomial, or depends on a comparison that may go either way, raises `UndecidedError`.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
import sympy  # type: ignore[import-untyped, unused-ignore]
from onnx_ir import DataType

from hoistcheck.frontend.onnx.graphs import attribute
from hoistcheck.frontend.onnx.weights import Array

Size = Any
"""A SymPy expression, or a truth value."""

TYPES = frozenset({DataType.INT64, DataType.INT32, DataType.BOOL})
MOST_ELEMENTS = 16


class UndecidedError(Exception):
    """The result is known only when the model runs."""


def from_numbers(numbers: Any) -> Array:
    """Returns integers or truth values as contents."""
    return _each(lambda number: sympy.Integer(int(number)))(numbers)


def integers(elements: Array) -> Any:
    """Returns contents that hold no dynamic size as a number, or nested lists of numbers."""
    if not all(each.is_Integer for each in elements.flat):
        raise UndecidedError
    return elements.astype(np.int64).tolist()


def quotient(dividend: Size, divisor: Size) -> Size:
    """Returns an integer division that has no remainder, or is of plain numbers."""
    if divisor == 0:
        raise UndecidedError
    if dividend.is_Integer and divisor.is_Integer:
        return sympy.Integer(int(dividend / divisor))
    result = sympy.expand(sympy.cancel(dividend / divisor))
    if not result.is_integer:
        raise UndecidedError
    return result


def decided(answer: bool | None) -> bool:
    """Returns one of SymPy's answers, unless it does not know."""
    if answer is None:
        raise UndecidedError
    return answer


def _each(function: Callable[..., Size]) -> Callable[..., Array]:
    return lambda *arrays: np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


def _test(question: str) -> Callable[[Size, Size], Size]:
    return lambda a, b: sympy.Integer(decided(getattr(a - b, question)))


def _larger(a: Size, b: Size) -> Size:
    if (a - b).is_nonnegative:
        return a
    return b if decided((b - a).is_nonnegative) else a


_ELEMENTWISE: dict[str, Callable[..., Size]] = {
    "Add": operator.add,
    "And": operator.mul,
    "Div": quotient,
    "Equal": _test("is_zero"),
    "Greater": _test("is_positive"),
    "GreaterOrEqual": _test("is_nonnegative"),
    "Identity": lambda a: a,
    "Less": _test("is_negative"),
    "LessOrEqual": _test("is_nonpositive"),
    "Max": lambda a, b=None: a if b is None else _larger(a, b),
    "Min": lambda a, b=None: a if b is None else a + b - _larger(a, b),
    "Mul": lambda a, b: sympy.expand(a * b),
    "Neg": operator.neg,
    "Not": lambda a: 1 - a,
    "Sub": operator.sub,
    "Where": lambda condition, a, b: a if condition else b,
}


def compute(node: ir.Node, inputs: list[Array]) -> Array:
    """Returns the contents of a standard operator's result."""
    match node.op_type, inputs:
        case "Cast", [x] if attribute(node, "to") == DataType.BOOL:
            return _each(lambda a: sympy.Integer(not decided(a.is_zero)))(x)
        case "Cast", [x] if attribute(node, "to") == DataType.INT32:
            if any(each.is_Integer and not -(2**31) <= each < 2**31 for each in x.flat):
                raise UndecidedError
            return x
        case "Cast", [x]:
            return x
        case "Concat", _:
            return np.concatenate(inputs, attribute(node, "axis"))
        case "ConstantOfShape", [shape] if 0 < np.prod(integers(shape)) <= MOST_ELEMENTS:
            return from_numbers(np.full(integers(shape), attribute(node, "value").numpy().item()))
        case "Gather", [x, indices]:
            return np.asarray(np.take(x, integers(indices), attribute(node, "axis", 0)), object)
        case "ReduceProd", [x] if x.ndim == 1:
            return np.asarray(np.prod(x, keepdims=bool(attribute(node, "keepdims", 1))), object)
        case "Reshape", [x, shape] if 0 not in integers(shape):
            return x.reshape(integers(shape))
        case "Slice", [x, *bounds] if x.ndim == 1:
            start, end, _, step = [*(integers(each)[0] for each in bounds), None, None][:4]
            return x[start:end:step]
        case "Squeeze", [x, *axes]:
            return np.squeeze(x, _axes(node, axes))
        case "Unsqueeze", [x, *axes]:
            return np.expand_dims(x, _axes(node, axes) or ())
        case name, _ if name in _ELEMENTWISE:
            return _each(_ELEMENTWISE[name])(*inputs)
    raise UndecidedError


def _axes(node: ir.Node, given: list[Array]) -> tuple[int, ...] | None:
    axes = np.ravel(integers(given[0])).tolist() if given else attribute(node, "axes")
    return None if axes is None else tuple(axes)
