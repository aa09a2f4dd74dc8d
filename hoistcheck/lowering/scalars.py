"""The elements that the body of an op computes with.

A scalar is a value of the body that is being written, or else is known: an array of numbers or of
sizes. Arithmetic on known scalars is done at once, so one function both writes a body and folds it.
"""

import math
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from hoistcheck.lowering import sizes
from hoistcheck.lowering.elements import BOOL, F64, I64, INDEX, Array, Element, unsigned
from hoistcheck.lowering.errors import MisfitError
from hoistcheck.lowering.program import current
from hoistcheck.lowering.sizes import Expression, Size
from hoistcheck.lowering.tensors import SIZE_ELEMENTS, Range, Tensor, as_objects, map_objects


class NotFoldableError(Exception):
    """An operation on sizes gives something other than sizes, and no body is being written."""


@dataclass
class Body:
    """The scalar ops of one region."""

    lines: list[str] = field(default_factory=list)
    lanes: int = 1
    """With more than one, each scalar but an index stands for a vector."""
    needs: set[Hashable] = field(default_factory=set)
    """The tensors and sizes that it captures."""

    def type(self, element: Element) -> str:
        is_vector = self.lanes > 1 and element != INDEX
        return f"vector<{self.lanes}x{element.mlir}>" if is_vector else element.mlir

    def emit(self, text: str) -> str:
        program = current()
        self.lines.append(f"{(name := program.fresh())} = {text} {program.location()}")
        return name

    def index(self, size: Size) -> str:
        """Returns a size that the host has computed."""
        self.needs.add(size)
        return current().index(size)


_body: ContextVar[Body | None] = ContextVar("body", default=None)


def body() -> Body:
    found = _body.get()
    if found is None:
        raise NotFoldableError
    return found


@contextmanager
def within(region: Body | None) -> Iterator[None]:
    """Within this context, scalar ops go to a body. With none, they can only be folded."""
    token = _body.set(region)
    try:
        yield
    finally:
        _body.reset(token)


@dataclass(frozen=True, eq=False)
class Scalar:
    """Integers wrap around. `/` and `%` round an integer quotient towards zero."""

    element: Element
    name: str = ""
    known: Array | None = None
    range: Range | None = None

    __array_ufunc__ = None

    @property
    def value(self) -> str:
        current().has_doubles |= self.element == F64
        if self.known is None:
            return self.name
        number, mlir = self.known.reshape(-1)[0], self.element.mlir
        if isinstance(number, Expression):
            index = body().index(number)
            if self.element == INDEX:
                return index
            return body().emit(f"arith.index_cast {index} : index to {mlir}")
        text = literal(number, self.element)
        return body().emit(
            f"arith.constant {text if self.type == mlir else f'dense<{text}>'} : {self.type}"
        )

    @property
    def type(self) -> str:
        return body().type(self.element)

    @property
    def number(self) -> float | None:
        """The one number that it is known to be, if any."""
        if self.known is None or self.known.size != 1:
            return None
        found = self.known.item()
        return None if isinstance(found, Expression) else found

    @property
    def limits(self) -> Range:
        if self.number is not None:
            return int(self.number), int(self.number)
        return self.range or self.element.limits

    def like(self, other: "Operand") -> "Scalar":
        """Returns another operand in this one's type."""
        if not isinstance(other, Scalar):
            return known(other, self.element)
        if other.element != self.element:
            raise MisfitError(f"its inputs are {self.element} and {other.element}")
        return other

    def __add__(self, other: "Operand") -> "Scalar":
        return _binary("add", self, other)

    def __sub__(self, other: "Operand") -> "Scalar":
        return _binary("sub", self, other)

    def __rsub__(self, other: "Operand") -> "Scalar":
        return self.like(other) - self

    def __mul__(self, other: "Operand") -> "Scalar":
        return _binary("mul", self, other)

    def __truediv__(self, other: "Operand") -> "Scalar":
        return _binary("div", self, other)

    def __rtruediv__(self, other: "Operand") -> "Scalar":
        return self.like(other) / self

    def __mod__(self, other: "Operand") -> "Scalar":
        return _binary("rem", self, other)

    def __and__(self, other: "Operand") -> "Scalar":
        return _binary("and", self, other)

    def __or__(self, other: "Operand") -> "Scalar":
        return _binary("or", self, other)

    def __xor__(self, other: "Operand") -> "Scalar":
        return _binary("xor", self, other)

    def __lshift__(self, other: "Operand") -> "Scalar":
        return _binary("shl", self, other)

    def __rshift__(self, other: "Operand") -> "Scalar":
        return _binary("shr", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __invert__(self) -> "Scalar":
        return self ^ self.like(1 if self.element == BOOL else -1)

    def __neg__(self) -> "Scalar":
        return unary("arith.negf", np.negative, self) if self.element.is_float else 0 - self

    def __abs__(self) -> "Scalar":
        if self.element.is_float:
            return unary("math.absf", np.abs, self)
        return self.max(-self) if self.element.kind == "signed" else self

    def __lt__(self, other: "Operand") -> "Scalar":
        return _compare("lt", self, other)

    def __le__(self, other: "Operand") -> "Scalar":
        return _compare("le", self, other)

    def __gt__(self, other: "Operand") -> "Scalar":
        return self.like(other) < self

    def __ge__(self, other: "Operand") -> "Scalar":
        return self.like(other) <= self

    def equals(self, other: "Operand") -> "Scalar":
        return _compare("eq", self, other)

    def differs(self, other: "Operand") -> "Scalar":
        return _compare("ne", self, other)

    def min(self, other: "Operand") -> "Scalar":
        """NaN wins."""
        return _binary("min", self, other)

    def max(self, other: "Operand") -> "Scalar":
        return _binary("max", self, other)

    def clamp(self, low: "Operand", high: "Operand") -> "Scalar":
        """NaN becomes `low`, so the result is always within the two."""
        if not self.element.is_float:
            return self.max(low).min(high)
        # LLVM would narrow a maxnumf of what was f16, and call a function that modules lack.
        raised = where(self > low, self, low)
        return where(raised < high, raised, high)

    def __bool__(self) -> bool:
        raise TypeError("the element is known only in a call")


Operand = Scalar | Size | float


def known(number: Any, element: Element) -> Scalar:
    """Returns a number, a size or an array of either as a scalar."""
    if isinstance(number, Expression) or np.asarray(number).dtype == object:
        if element in SIZE_ELEMENTS:
            return Scalar(element, known=np.asarray(number, object))
        index = known(number, I64).value
        verb = "sitofp" if element.is_float else "trunci"
        if element.mlir != "i64":
            index = body().emit(f"arith.{verb} {index} : i64 to {element.mlir}")
        return Scalar(element, index)
    if isinstance(number, int) and element.is_integer:
        number = np.array(number % 2**64, np.uint64)
    with np.errstate(all="ignore"):
        return Scalar(element, known=np.asarray(number).astype(element.dtype))


def index(size: Size) -> Scalar:
    return known(sizes.resolved(size), INDEX)


def literal(number: Any, element: Element) -> str:
    """A float is written as its bits, which is exact and serves for infinities too."""
    held = np.asarray(number).astype(element.dtype)
    if element.is_float:
        return f"0x{int(held.view(f'u{held.itemsize}')):0{2 * held.itemsize}X}"
    return str(int(held) if element == BOOL else int(held.view(f"i{held.itemsize}")))


def where(condition: Scalar, first: Operand, second: Operand) -> Scalar:
    """At least one of the two must be a scalar."""
    typed = first if isinstance(first, Scalar) else second
    assert isinstance(typed, Scalar)
    a, b = typed.like(first), typed.like(second)
    if condition.known is not None and a.known is not None and b.known is not None:
        if (folded := _fold(np.where, sizes.select, a.element, condition, a, b)) is not None:
            return folded
    elif condition.number is not None:
        return a if condition.number else b
    types = a.type if a.type == a.element.mlir else f"{condition.type}, {a.type}"
    name = body().emit(f"arith.select {condition.value}, {a.value}, {b.value} : {types}")
    ends = () if a.element.is_float else (*a.limits, *b.limits)
    return Scalar(a.element, name, range=(min(ends), max(ends)) if ends else None)


def unary(op: str, fold: Callable[[Array], Any], x: Scalar) -> Scalar:
    """Applies an op from a float to a float."""
    if x.known is not None:
        with np.errstate(all="ignore"):
            return known(fold(x.known), x.element)
    return Scalar(x.element, body().emit(f"{op} {x.value} : {x.type}"))


def converted(op: str, x: Scalar, element: Element) -> Scalar:
    """Applies one of MLIR's casts. casts.py chooses among them."""
    return Scalar(
        element, body().emit(f"arith.{op} {x.value} : {x.type} to {body().type(element)}")
    )


def reinterpreted(x: Scalar, element: Element) -> Scalar:
    """Returns the same bits as another type."""
    if x.known is not None and x.known.dtype != object:
        return Scalar(element, known=x.known.view(element.dtype))
    if x.element.mlir == element.mlir:
        return Scalar(element, x.value)
    return converted("bitcast", x, element)


def bits_of(x: Scalar) -> Scalar:
    return reinterpreted(x, unsigned(x.element.bits))


def element_at(tensor: Tensor, indices: Sequence[Operand]) -> Scalar:
    """Reads an element, which must lie inside the tensor."""
    places = [index(0).like(each) for each in indices]
    arrays = [each.known for each in places if each.known is not None]
    are_numbers = len(arrays) == len(places) and all(each.dtype != object for each in arrays)
    if tensor.data is not None and are_numbers:
        return known(np.asarray(tensor.data[tuple(arrays)], tensor.data.dtype), tensor.element)
    if tensor.known is not None and tensor.count == 1:
        return known(tensor.known.reshape(()), tensor.element)
    at = ", ".join(each.value for each in places)
    table = tensor.apart if tensor.is_part else tensor.value
    body().needs.update((table, *tensor.shape))
    name = body().emit(f"tensor.extract {table}[{at}] : {tensor.type}")
    return Scalar(tensor.element, name, range=tensor.limits if tensor.element.is_integer else None)


def _truncated(a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind not in "iu" else (a - np.fmod(a, b)) // b


def _size_quotient(a: Size, b: Size) -> Size:
    if sizes.bounds(b)[0] < 1:
        raise NotFoldableError
    return sizes.select(sizes.at_least(a, 0), a // b, -(-a // b))


@dataclass(frozen=True)
class _Operation:
    """MLIR's names for floats, signed and unsigned integers, and the same for NumPy and sizes."""

    verbs: tuple[str, str, str]
    on_numbers: Callable[..., Any]
    on_sizes: Callable[..., Size] | None = None
    on_truths: Callable[..., Size] | None = None


_OPERATIONS = {
    "add": _Operation(("addf", "addi", "addi"), np.add, operator.add),
    "sub": _Operation(("subf", "subi", "subi"), np.subtract, operator.sub),
    "mul": _Operation(("mulf", "muli", "muli"), np.multiply, operator.mul),
    "div": _Operation(("divf", "divsi", "divui"), _truncated, _size_quotient),
    "rem": _Operation(
        ("remf", "remsi", "remui"), np.fmod, lambda a, b: a - _size_quotient(a, b) * b
    ),
    "min": _Operation(("minimumf", "minsi", "minui"), np.minimum, sizes.minimum),
    "max": _Operation(("maximumf", "maxsi", "maxui"), np.maximum, sizes.maximum),
    "and": _Operation(("", "andi", "andi"), np.bitwise_and, None, operator.mul),
    "or": _Operation(("", "ori", "ori"), np.bitwise_or, None, sizes.either),
    "xor": _Operation(("", "xori", "xori"), np.bitwise_xor, None, lambda a, b: a + b - 2 * a * b),
    "shl": _Operation(("", "shli", "shli"), np.left_shift),
    "shr": _Operation(("", "shrsi", "shrui"), np.right_shift),
}
_COMPARISONS = {
    "eq": _Operation(("oeq", "eq", "eq"), np.equal, sizes.equal),
    "ne": _Operation(("une", "ne", "ne"), np.not_equal, lambda a, b: 1 - sizes.equal(a, b)),
    "lt": _Operation(("olt", "slt", "ult"), np.less, lambda a, b: sizes.at_least(b, a + 1)),
    "le": _Operation(("ole", "sle", "ule"), np.less_equal, lambda a, b: sizes.at_least(b, a)),
}


def _verb(operation: _Operation, element: Element) -> str:
    verb = operation.verbs[{"float": 0, "signed": 1}.get(element.kind, 2)]
    if not verb:
        raise MisfitError(f"it does not take {element}")
    return verb


def _fold(
    on_numbers: Callable[..., Any],
    on_sizes: Callable[..., Size] | None,
    element: Element,
    *operands: Scalar,
) -> Scalar | None:
    arrays = [each.known for each in operands if each.known is not None]
    if len(arrays) < len(operands):
        return None
    if all(each.dtype != object for each in arrays):
        with np.errstate(all="ignore"):
            return known(on_numbers(*arrays), element)
    if on_sizes is None or element not in SIZE_ELEMENTS:
        return None
    try:
        found = map_objects(on_sizes, *map(as_objects, arrays))
    except NotFoldableError:
        return None
    is_plain = all(isinstance(each, int) for each in found.flat)
    return known(found.astype(np.int64) if is_plain else found, element)


def _binary(name: str, a: Scalar, other: Operand) -> Scalar:
    b, operation, element = a.like(other), _OPERATIONS[name], a.element
    verb = _verb(operation, element)
    on_sizes = operation.on_truths if element == BOOL else operation.on_sizes
    if (folded := _fold(operation.on_numbers, on_sizes, element, a, b)) is not None:
        return folded
    # LLVM would find this NaN too, and then make anything at all of an exponential of it.
    nans = (each for each in (a, b) if each.number is not None and math.isnan(each.number))
    if name in ("add", "sub", "mul", "div") and (nan := next(nans, None)) is not None:
        return nan
    neutral = {"sub": 0, "mul": 1, "div": 1} | ({} if element.is_float else {"add": 0})
    if b.number is not None and b.number == neutral.get(name):
        return a
    result = Scalar(element, body().emit(f"arith.{verb} {a.value}, {b.value} : {a.type}"))
    if element.is_integer and (found := _range(name, a.limits, b.limits)):
        low, high = element.limits
        return replace(result, range=found if low <= found[0] and found[1] <= high else None)
    return result


def _range(name: str, a: Range, b: Range) -> Range | None:
    """Returns the range of a result, if nothing wraps."""
    match name:
        case "add" | "sub" | "mul" | "min" | "max":
            function = {"min": min, "max": max}.get(name) or getattr(operator, name)
            corners = [function(x, y) for x in a for y in b]
            return min(corners), max(corners)
        case "div" if a[0] >= 0 and b[0] > 0:
            return a[0] // b[1], a[1] // b[0]
        case "rem" if a[0] >= 0 and b[0] > 0:
            return 0, b[1] - 1
        case "shr" if a[0] >= 0 and b[0] >= 0:
            return 0, a[1] >> min(b[0], 64)
        case "and" if b[0] >= 0:
            return 0, b[1]
    return None


def _compare(name: str, a: Scalar, other: Operand) -> Scalar:
    b, operation = a.like(other), _COMPARISONS[name]
    if (folded := _fold(operation.on_numbers, operation.on_sizes, BOOL, a, b)) is not None:
        return folded
    if a.element.is_integer and name in ("lt", "le"):
        gap = int(name == "lt")
        if a.limits[1] + gap <= b.limits[0] or a.limits[0] + gap > b.limits[1]:
            return known(a.limits[1] + gap <= b.limits[0], BOOL)
    op, predicate = "cmpf" if a.element.is_float else "cmpi", _verb(operation, a.element)
    return Scalar(BOOL, body().emit(f"arith.{op} {predicate}, {a.value}, {b.value} : {a.type}"))
