"""A tensor of the function that is being written, and what is known of its elements."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np

from hoistcheck.lowering import sizes
from hoistcheck.lowering.constants import PLACEHOLDER
from hoistcheck.lowering.elements import BOOL, F64, I32, I64, INDEX, Array, Element, element_of
from hoistcheck.lowering.errors import MisfitError
from hoistcheck.lowering.program import current, require
from hoistcheck.lowering.sizes import Size

Shape = tuple[Size, ...]
Range = tuple[int, int]

SIZE_ELEMENTS = (INDEX, I64, I32, BOOL)
"""The types whose known elements may be sizes."""
MOST_KNOWN = 64
"""Up to this many elements, arithmetic on sizes is done at compile time."""
_MOST_KNOWN_OTHERS = 8
"""Other types are computed only up to this many. The policy places a weight's arithmetic."""
_MOST_PASSED = 8
"""The dynamic sizes that one op turns into elements. A dispatch takes only so many operands."""
LARGEST_SIZE = 2**31 - 2
"""The most elements of a tensor whose sizes depend on values, so that no product of them wraps."""


@dataclass(frozen=True, eq=False)
class Tensor:
    """It is the result of an op, or has `data`, or is empty."""

    element: Element
    given_shape: Shape
    name: str = ""
    """The SSA value of an op's result, or the name of a constant."""
    data: Array | None = None
    """A constant's elements. An array of objects holds sizes."""
    range: Range | None = None
    """The least and greatest element of an integer tensor, if more is known than its type."""
    steps: "Steps | None" = None
    """The integers that these floats were dequantized from."""
    narrowest: int = 64
    """The bits of the narrowest type from which elementwise ops have made it."""
    is_part: bool = False
    """Whether it is a slice of another tensor, or what views and elementwise ops make of one."""
    needs: set[Hashable] = field(default_factory=set)
    """The tensors and sizes that a dispatch is given if it computes this for itself.

    It is emptied by the first reader, since IREE fuses nothing into a later one.
    """

    @property
    def shape(self) -> Shape:
        """The sizes, in the light of the checks so far."""
        return tuple(map(sizes.resolved, self.given_shape))

    @property
    def rank(self) -> int:
        return len(self.given_shape)

    @property
    def count(self) -> Size:
        return sizes.product(self.shape)

    @property
    def is_empty(self) -> bool:
        return 0 in self.shape

    @property
    def type(self) -> str:
        return tensor_type(self.shape, self.element)

    @property
    def sized_type(self) -> str:
        """The type with its dynamic sizes, as IREE's own ops take it."""
        dynamic = dynamic_sizes(self.shape)
        return f"{self.type}{{{dynamic}}}" if dynamic else self.type

    @property
    def numbers(self) -> Array | None:
        """A constant's elements, however many."""
        if self.data is not None and self.data.dtype == object:
            return _as_numbers(self.data, self.element)
        return self.data

    @property
    def known(self) -> Array | None:
        """The elements, as numbers or sizes, if they are few enough to be computed with."""
        most = MOST_KNOWN if self.element in SIZE_ELEMENTS else _MOST_KNOWN_OTHERS
        if self.data is None or self.data.size > most:
            return None
        numbers = self.numbers
        return map_objects(sizes.resolved, self.data) if numbers is None else numbers

    @property
    def limits(self) -> Range:
        """Bounds on the elements of an integer tensor."""
        numbers = self.numbers if self.element.bits > 8 else None
        if numbers is not None and numbers.size:
            return int(numbers.min()), int(numbers.max())
        return self.range or self.element.limits

    @property
    def value(self) -> str:
        """The SSA value, of type `self.type`. A constant is written when it is first asked for."""
        program = current()
        program.has_doubles |= self.element == F64
        if self.is_empty:
            return empty(self.shape, self.element).name
        if (numbers := self.numbers) is not None:
            return _constant(numbers, self.element, self.name)
        if self.data is not None:
            return program.once((self, self.shape), self._from_sizes)
        written = tensor_type(self.given_shape, self.element)
        if written == self.type:
            return self.name
        text = f"tensor.cast {self.name} : {written} to {self.type}"
        return program.once(text, lambda: program.emit(text)[0])

    @property
    def is_widened(self) -> bool:
        return self.narrowest < self.element.bits

    @property
    def apart(self) -> str:
        """The SSA value, which its reader's dispatch will not compute for itself.

        IREE copies each slice and each op that widens into the dispatch that reads it. It cannot
        compile a gather from such a slice, which it also makes of a gather from a transposed or
        widened one. Nor can it tile a widening behind a slice with steps.
        """
        value = self.value
        return current().once(("apart", value), lambda: _hidden(value, self))

    def _from_sizes(self) -> str:
        """IREE would make `tensor.from_elements` an element at a time, and wait for each."""
        assert self.data is not None
        flat, listed = Tensor(self.element, (self.data.size,)), list(self.data.flat)
        if sum(not isinstance(size, int) for size in {*listed}) <= _MOST_PASSED:
            return regrouped(_selected(listed, 0, flat), self.element, flat.shape, self.shape)
        vector = None
        for first in range(0, len(listed), _MOST_PASSED):
            part = listed[first : first + _MOST_PASSED]
            vector = _hidden(_selected(part, first, flat, vector), flat)
        assert vector
        return regrouped(vector, self.element, flat.shape, self.shape)

    def axis(self, axis: int, extra: int = 0) -> int:
        """Returns an axis counted from the front. The rank is taken to be larger by `extra`."""
        rank = self.rank + extra
        if not -rank <= axis < rank:
            raise MisfitError(f"axis {axis} is outside its input's {rank} dimensions")
        return axis % rank

    def require_rank(self, *ranks: int) -> "Tensor":
        if self.rank not in ranks:
            wanted = " or ".join(map(str, ranks))
            raise MisfitError(f"an input has {self.rank} dimensions, where it needs {wanted}")
        return self

    def viewed_as(self, element: Element) -> "Tensor":
        """Returns the same bits under another type that MLIR spells alike."""
        assert element.mlir == self.element.mlir
        data = self.numbers
        if data is None and self.data is not None:
            return Tensor(element, self.shape, self.value)
        data = None if data is None else data.view(element.dtype)
        return replace(self, element=element, data=data, range=None, steps=None)


@dataclass(frozen=True)
class Steps:
    """Floats that are (codes - zero) * scale. Both have the codes' rank, and broadcast."""

    codes: Tensor
    scale: Tensor
    zero: Tensor | None


def tensor_type(shape: Sequence[Size], element: Element) -> str:
    spelled = "".join(f"{size}x" if isinstance(size, int) else "?x" for size in shape)
    return f"tensor<{spelled}{element.mlir}>"


def constant(elements: Any, element: Element | None = None, name: str = "") -> Tensor:
    """Returns a constant. A large array is not copied."""
    data = np.asarray(elements)
    element = element or element_of(data.dtype)
    if data.dtype != object:
        data = data.astype(element.dtype, copy=False)
    return Tensor(element, data.shape, name, data)


def from_sizes(elements: Sequence[Size] | Size, element: Element = I64) -> Tensor:
    """Returns a vector of sizes, or a scalar."""
    return constant(np.array(elements, object), element)


def result(
    name: str, element: Element, shape: Sequence[Size], like: Tensor | None = None
) -> Tensor:
    """Returns the result of an op. It may hold only elements that `like` holds."""
    shape = tuple(map(sizes.resolved, shape))
    for size in shape:
        sizes.facts().note_at_least(size, 0)
    if not like:
        return Tensor(element, shape, name)
    limits = like.limits if element.is_integer else None
    return Tensor(element, shape, name, range=limits, narrowest=like.narrowest, needs=like.needs)


def nothing(shape: Sequence[Size], element: Element) -> Tensor:
    """Returns a tensor with a size of 0, which no op needs to make."""
    shape = tuple(map(sizes.resolved, shape))
    if all(isinstance(size, int) for size in shape):
        return constant(np.zeros(fixed(shape), element.dtype), element)
    return Tensor(element, shape)


def empty(shape: Sequence[Size], element: Element) -> Tensor:
    """Returns room for a result."""
    program, shape = current(), tuple(map(sizes.resolved, shape))
    require_room(shape)
    text = f"tensor.empty({dynamic_sizes(shape)}) : {tensor_type(shape, element)}"
    return result(program.once(text, lambda: program.emit(text)[0]), element, shape)


def require_room(shape: Sequence[Size]) -> None:
    """Requires sizes that a tensor can have."""
    total: Size = 1
    for size in shape:
        require(sizes.at_least(size, 0), f"a size of {size} must not be negative")
        total = total * size
        if any(symbol.bounds[1] != math.inf for symbol in sizes.symbols_in(total)):
            for each in (size, total):
                require(sizes.at_least(LARGEST_SIZE, each), "the result would be too large")


def dynamic_sizes(shape: Sequence[Size]) -> str:
    return ", ".join(current().index(size) for size in shape if not isinstance(size, int))


def mixed(numbers: Sequence[Size]) -> str:
    """Returns a list in which MLIR takes numbers and values alike."""
    program, numbers = current(), list(map(sizes.resolved, numbers))
    return f"[{', '.join(str(n) if isinstance(n, int) else program.index(n) for n in numbers)}]"


def fixed(shape: Sequence[Size]) -> tuple[int, ...]:
    """Returns sizes that are all known to be numbers."""
    numbers = tuple(size for size in shape if isinstance(size, int))
    assert len(numbers) == len(shape)
    return numbers


def is_fixed(shape: Sequence[Size]) -> bool:
    return all(isinstance(size, int) for size in shape)


def is_few(shape: Sequence[Size]) -> bool:
    return is_fixed(shape) and math.prod(fixed(shape)) <= MOST_KNOWN


def map_objects(function: Any, *arrays: Array) -> Array:
    """Applies a function to each element of some arrays of sizes."""
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


def as_objects(array: Array) -> Array:
    """Returns integers or truth values as sizes."""
    return array if array.dtype == object else map_objects(int, array)


def regrouped(value: str, element: Element, before: Shape, after: Shape) -> str:
    """Reshapes a value that has as many elements either way."""
    program, source, target = current(), tensor_type(before, element), tensor_type(after, element)
    ends = _common_ends(before, after)
    middle = [sizes.product(before[a:b]) for (a, _), (b, _) in pairwise(ends)]
    if not ends:
        require_room(after)
        both = [Tensor(element, shape).sized_type for shape in (before, after)]
        if source == target:
            # IREE drops a reshape that changes one size only, which it can if another is 0.
            return _hidden(value, Tensor(element, after))
        return program.emit(f"flow.tensor.reshape {value} : {both[0]} -> {both[1]}")[0]
    groups = [[list(range(a[side], b[side])) for a, b in pairwise(ends)] for side in (0, 1)]
    between = tensor_type(middle, element)
    if len(middle) < len(before):
        text = f"tensor.collapse_shape {value} {groups[0]} : {source} into {between}"
        (value,) = program.emit(text)
    if len(middle) < len(after):
        text = f"tensor.expand_shape {value} {groups[1]} output_shape {mixed(after)}"
        (value,) = program.emit(f"{text} : {between} into {target}")
    return value


def _selected(listed: Sequence[Size], first: int, like: Tensor, earlier: str | None = None) -> str:
    """Returns a vector with some sizes from a position on, and an earlier one's before that."""
    program, mlir, room = current(), like.element.mlir, empty(like.shape, like.element)
    old, place, found = program.fresh(), program.fresh(), program.index(listed[0])
    parameters = [f"{old}: {mlir}"] * bool(earlier) + [f"{program.fresh()}: {mlir}"]
    lines = [f"^bb0({', '.join(parameters)}):", f"{place} = linalg.index 0 : index"]
    for number, size in enumerate(listed[1:], first + 1):
        is_here, before, found = program.fresh(), found, program.fresh()
        lines.append(f"{is_here} = arith.cmpi eq, {place}, {program.index(number)} : index")
        lines.append(f"{found} = arith.select {is_here}, {program.index(size)}, {before} : index")
    lines.append(f"{(value := program.fresh())} = arith.index_cast {found} : index to {mlir}")
    if earlier:
        is_old, new, value = program.fresh(), value, program.fresh()
        lines.append(f"{is_old} = arith.cmpi slt, {place}, {program.index(first)} : index")
        lines.append(f"{value} = arith.select {is_old}, {old}, {new} : {mlir}")
    maps, body = ", ".join(["affine_map<(d0) -> (d0)>"] * len(parameters)), "\n".join(lines)
    ins = f"ins({earlier} : {room.type}) " if earlier else ""
    return program.emit(
        f'linalg.generic {{indexing_maps = [{maps}], iterator_types = ["parallel"]}} {ins}'
        f"outs({room.name} : {room.type}) {{{body}\nlinalg.yield {value} : {mlir}}} -> {room.type}"
    )[0]


def _hidden(value: str, like: Tensor) -> str:
    """Returns a value of which IREE knows only the sizes that `like` has."""
    program = current()
    (hidden,) = program.emit(f"util.optimization_barrier {value} : {like.type}")
    return program.emit(f"flow.tensor.tie_shape {hidden} : {like.sized_type}")[0]


def _common_ends(before: Shape, after: Shape) -> list[tuple[int, int]]:
    """Returns the places at which both shapes can be cut into groups of the same size."""
    if not before or not after:
        return [(0, 0)] if is_fixed((*before, *after)) else []
    starts = {sizes.product(after[:end]): end for end in reversed(range(1, len(after)))}
    whole, ends = sizes.product(before), [(0, 0)]
    for end in range(1, len(before)):
        start = sizes.product(before[:end])
        if start not in (1, whole) and starts.get(start, 0) > ends[-1][1]:
            ends.append((end, starts[start]))
    ends.append((len(before), len(after)))
    groups = ((before[a:c], after[b:d]) for (a, b), (c, d) in pairwise(ends))
    return ends if all(sizes.product(one) == sizes.product(other) for one, other in groups) else []


def _as_numbers(data: Array, element: Element) -> Array | None:
    found = [sizes.resolved(size) for size in data.flat]
    if not is_fixed(found):
        return None
    wrapped = [(size + 2**63) % 2**64 - 2**63 for size in fixed(found)]
    return np.array(wrapped, np.int64).astype(element.dtype).reshape(data.shape)


def _constant(data: Array, element: Element, name: str) -> str:
    program = current()
    stored = program.constants.add(data, name)
    key, preamble = (stored.number, name), program.preamble
    if key not in preamble.made:
        preamble.made[key] = program.fresh()
        zero = "0.0" if element.is_float else "0"
        preamble.head.append(
            f"{preamble.made[key]} = arith.constant {{{PLACEHOLDER} = {stored.number}}} "
            f"dense<{zero}> : {tensor_type(stored.data.shape, element)} {program.location(name)}"
        )
    value: str = preamble.made[key]
    if stored.data.shape == data.shape:
        return value
    return program.once(
        (value, data.shape), lambda: regrouped(value, element, stored.data.shape, data.shape)
    )
