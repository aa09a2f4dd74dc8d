"""Shape inference that follows dynamic sizes through the arithmetic that exporters write for them.

ONNX's inference loses a size at the first sum, and often the rank too. That is more than slow:
IREE only broadcasts a size that it knows to be 1. Here each dynamic size of an input is a symbol,
and every other size is a polynomial in those, or else a symbol of its own.

The names of dimensions play no part, as exporters often give two different sizes one name. Two
sizes are equal where a node needs them to be, and that is kept as an `Assumption`.
"""

import math
from contextlib import suppress
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np
import onnx
import onnx_ir as ir
import sympy  # type: ignore[import-untyped, unused-ignore]

from hoistcheck.frontend.onnx import contrib, graphs
from hoistcheck.frontend.onnx.errors import ONNX_ERRORS
from hoistcheck.frontend.onnx.graphs import attribute, operand, optional
from hoistcheck.frontend.onnx.operators.base import Call, Shape, shape_of
from hoistcheck.frontend.onnx.sizes import contents
from hoistcheck.frontend.onnx.sizes.contents import Size, UndecidedError
from hoistcheck.frontend.onnx.weights import Array

Axis = tuple[ir.Value, int]

_ONE = sympy.Integer(1)
_TO_THE_END = 2**31 - 1
_BROADCASTING = frozenset(
    {"Add", "And", "BitShift", "Div", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
    | {"Max", "Mean", "Min", "Mod", "Mul", "Or", "Pow", "Sub", "Sum", "Where", "Xor"}
)
# Whatever is wrong with a node, its results keep the shapes that they had.
_NO_ANSWER = (UndecidedError, graphs.MalformedError, KeyError, TypeError, *ONNX_ERRORS)


@dataclass(frozen=True)
class Assumption:
    """Two sizes that a node needs to be equal, though the caller could make them differ."""

    node: ir.Node
    first: Axis
    second: Axis
    description: str


class Sizes:
    """What is known of the main graph's values."""

    def __init__(self, model: ir.Model) -> None:
        self.shapes: dict[ir.Value, list[Size]] = {}
        self.contents: dict[ir.Value, Array] = {}
        """The elements of each small tensor that is made of constants and sizes."""
        self.sources: dict[Size, Axis] = {}
        """Where each symbol can be read."""
        self.assumptions: list[Assumption] = []
        self._opset = model.opset_imports[""]
        self._equals: dict[Size, Size] = {}
        self._assumed: set[Size] = set()
        self._answers: dict[object, list[Shape]] = {}
        for value in (*graphs.runtime_inputs(model.graph), *model.graph.initializers.values()):
            self._record(value, None)
        for node in model.graph:
            self._visit(node)

    def canonical(self, size: Size) -> Size:
        """Returns the same expression for all sizes that are known or assumed to be equal."""
        while size.free_symbols & self._equals.keys():
            size = sympy.expand(size.xreplace(self._equals))
        return size

    def _visit(self, node: ir.Node) -> None:
        shapes: list[list[Size]] = []
        named = (value for value in (*node.inputs, *node.outputs) if value and value.name)
        if any(value.shape is None or not value.shape.is_static() for value in named):
            with suppress(*_NO_ANSWER):
                shapes = self._result_shapes(node)
        for value, shape in zip_longest(node.outputs, shapes[: len(node.outputs)]):
            self._record(value, shape)
        if node.domain == "" and node.outputs and node.outputs[0].dtype in contents.TYPES:
            with suppress(*_NO_ANSWER):
                elements = self._result_contents(node)
                if elements.size <= contents.MOST_ELEMENTS:
                    self.contents[node.outputs[0]] = elements

    def _record(self, value: ir.Value, found: list[Size] | None) -> None:
        declared = None if value.shape is None else graphs.dims(value)
        if found is None or (declared is not None and len(declared) != len(found)):
            if declared is None:
                return
            found = [None] * len(declared)
        shape = []
        for axis, size in enumerate(found):
            if declared is not None and (number := declared[axis]) is not None and number >= 0:
                size = sympy.Integer(number)
            elif size is None:
                size = sympy.Symbol(f"s{len(self.sources)}", integer=True, nonnegative=True)
                self.sources[size] = value, axis
            shape.append(size)
        self.shapes[value] = shape
        tensor = graphs.constant_tensor(value) if value.dtype in contents.TYPES else None
        if tensor is not None and tensor.size <= contents.MOST_ELEMENTS:
            self.contents[value] = contents.from_numbers(tensor.numpy())

    def _result_contents(self, node: ir.Node) -> Array:
        if node.op_type == "Shape":
            ends = slice(attribute(node, "start"), attribute(node, "end"))
            return np.array(self.shapes[operand(node, 0)][ends], object)
        if node.op_type == "Size":
            return np.array(sympy.expand(math.prod(self.shapes[operand(node, 0)])), object)
        return contents.compute(node, [self.contents[v] for v in filter(None, node.inputs)])

    def _result_shapes(self, node: ir.Node) -> list[list[Size]]:
        if node.domain != "":
            return self._ask_onnx(node)
        if node.op_type in _BROADCASTING:
            return [self._broadcast(node, list(filter(None, node.inputs)))]
        first = operand(node, 0)
        match node.op_type:
            case "Concat":
                return [self._joined(node)]
            case "ConstantOfShape":
                return [list(self.contents[first])]
            case "Expand":
                wanted, given = list(self.contents[operand(node, 1)]), self.shapes[first]
                pairs = zip_longest(given[::-1], wanted[::-1], fillvalue=_ONE)
                return [[b if a == 1 or (b.is_Integer and b != 1) else a for a, b in pairs][::-1]]
            case "Flatten":
                shape, axis = self.shapes[first], attribute(node, "axis", 1)
                return [[_product(shape[:axis]), _product(shape[axis:])]]
            case "MatMul" if min(len(self.shapes[v]) for v in filter(None, node.inputs)) > 1:
                second = operand(node, 1)
                self._meet(node, (first, -1), (second, -2))
                batch = self._broadcast(node, [first, second], ignored=2)
                return [[*batch, self.shapes[first][-2], self.shapes[second][-1]]]
            case "Range":
                start, end, step = (self.contents[operand(node, n)].item() for n in range(3))
                count = contents.quotient(end - start, step)
                return [[count if count.is_nonnegative else None]]
            case "Reshape":
                return [self._reshaped(node)]
            case "Slice" if len(node.inputs) > 1:
                return [self._sliced(node)]
            case "Tile":
                repeats = self.contents[operand(node, 1)]
                return [list(map(_product, zip(self.shapes[first], repeats, strict=True)))]
        return self._ask_onnx(node)

    def _broadcast(self, node: ir.Node, values: list[ir.Value], ignored: int = 0) -> list[Size]:
        rank, shape = max(len(self.shapes[value]) for value in values), []
        for axis in range(-rank, -ignored):
            wide = [v for v in values if len(self.shapes[v]) >= -axis and self.shapes[v][axis] != 1]
            sizes = [self.shapes[value][axis] for value in wide] or [_ONE]
            for other in wide[1:]:
                self._meet(node, (wide[0], axis), (other, axis))
            shape.append(next((size for size in sizes if size.is_Integer), sizes[0]))
        return shape

    def _meet(self, node: ir.Node, first: Axis, second: Axis) -> None:
        """Notes that two sizes must be equal."""
        first, second = ((v, axis % len(self.shapes[v])) for v, axis in (first, second))
        a, b = (self.canonical(self.shapes[value][axis]) for value, axis in (first, second))
        if a == b or a - b in self._assumed or (a - b).is_Integer:
            return
        self._assumed |= {a - b, b - a}
        description = f"{self._spelled(a)} must equal {self._spelled(b)}"
        self.assumptions.append(Assumption(node, first, second, description))
        ages = list(self.sources)
        for symbol in sorted({a, b} & self.sources.keys(), key=ages.index, reverse=True):
            other = b if symbol == a else a
            if not other.is_Integer and symbol not in other.free_symbols:
                self._equals[symbol] = other
                return

    def _spelled(self, size: Size) -> str:
        names = {
            symbol: sympy.Symbol("axis {1} of {0.name!r}".format(*self.sources[symbol]))
            for symbol in size.free_symbols
        }
        return str(size.xreplace(names))

    def _joined(self, node: ir.Node) -> list[Size]:
        first, *others = filter(None, node.inputs)
        shape = list(self.shapes[first])
        along = graphs.axis_of(attribute(node, "axis"), len(shape))
        for other in others:
            for axis, size in zip(range(len(shape)), self.shapes[other], strict=True):
                if axis == along:
                    shape[axis] += size
                else:
                    self._meet(node, (first, axis), (other, axis))
                    shape[axis] = size if size.is_Integer else shape[axis]
        return shape

    def _reshaped(self, node: ir.Node) -> list[Size]:
        given, shape = self.shapes[operand(node, 0)], list(self.contents[operand(node, 1)])
        if not attribute(node, "allowzero"):
            shape = [given[axis] if size == 0 else size for axis, size in enumerate(shape)]
        if -1 in shape:
            axis, known = shape.index(-1), -_product(shape)
            shape[axis] = None
            with suppress(UndecidedError):
                shape[axis] = contents.quotient(_product(given), known)
            with suppress(UndecidedError):
                sizes = self.canonical(_product(given)), self.canonical(known)
                shape[axis] = contents.quotient(*sizes) if shape[axis] is None else shape[axis]
        return shape

    def _sliced(self, node: ir.Node) -> list[Size]:
        shape = list(self.shapes[operand(node, 0)])
        axes, steps = optional(node, 3), optional(node, 4)
        count = contents.integers(np.array(self.shapes[operand(node, 1)]))[0]
        chosen = range(count) if axes is None else contents.integers(self.contents[axes])
        for index, axis in enumerate(chosen):
            size, shape[axis] = shape[axis], None
            with suppress(UndecidedError, KeyError):
                start, end = (self.contents[operand(node, n)][index] for n in (1, 2))
                step = _ONE if steps is None else self.contents[steps][index]
                shape[axis] = self._slice_length(size, start, end, step)
        return shape

    def _slice_length(self, size: Size, start: Size, end: Size, step: Size) -> Size | None:
        if all(each.is_Integer for each in (size, start, end, step)):
            return sympy.Integer(len(range(size)[start:end:step]))

        def position(bound: Size) -> Size:
            if bound.is_Integer and bound >= _TO_THE_END:
                return size
            bound = bound + size if contents.decided(bound.is_negative) else bound
            if not (bound.is_nonnegative and self.canonical(size - bound).is_nonnegative):
                raise UndecidedError
            return bound

        length = position(end) - position(start)
        return length if step == 1 and length.is_nonnegative else None

    def _ask_onnx(self, node: ir.Node) -> list[list[Size]]:
        """ONNX's own rule for the node gets each dynamic size as a name."""
        values = list(filter(None, node.inputs))
        sizes = {size for value in values for size in self.shapes[value] if not size.is_Integer}
        names = {size: f"<{number}>" for number, size in enumerate(sorted(sizes, key=hash))}
        shapes = {v: tuple(names.get(size) or int(size) for size in self.shapes[v]) for v in values}
        numbers = {}
        for value in self.contents.keys() & values:
            with suppress(UndecidedError):
                numbers[value] = np.array(contents.integers(self.contents[value]))
        # The layers of a model ask the same questions.
        question = (
            node.op_identifier(),
            len(node.outputs),
            str([(each.name, each.value) for each in node.attributes.values()]),
            tuple(v and (v.dtype, shapes[v], str(numbers.get(v))) for v in node.inputs),
        )
        if next(graphs.subgraphs(node), None) is not None:
            raise UndecidedError
        if question not in self._answers:
            self._answers[question] = _inferred(node, shapes, numbers, self._opset)
        by_name = {name: size for size, name in names.items()}
        return [
            [sympy.Integer(size) if isinstance(size, int) else by_name.get(size) for size in shape]
            for shape in self._answers[question]
        ]


def refine(model: ir.Model) -> Sizes:
    """Gives the main graph's values the ranks and static sizes that they lack."""
    sizes = Sizes(model)
    for value, shape in sizes.shapes.items():
        if value.type is not None and value.producer() is not None:
            old = [None] * len(shape) if value.shape is None else list(value.shape)
            pairs = zip(shape, old, strict=True)
            value.shape = ir.Shape([int(new) if new.is_Integer else size for new, size in pairs])
    return sizes


def _product(sizes: Shape | tuple[Size, ...]) -> Size:
    return sympy.expand(sympy.Mul(*sizes))


def _inferred(
    node: ir.Node,
    shapes: dict[ir.Value, tuple[int | str, ...]],
    numbers: dict[ir.Value, Array],
    opset: int,
) -> list[Shape]:
    proto = ir.serde.serialize_node(node)
    types = {
        str(value.name): onnx.helper.make_tensor_type_proto(graphs.dtype(value), shape)
        for value, shape in shapes.items()
    }
    if node.domain == graphs.MICROSOFT and node.op_type in contrib.KNOWN:
        attributes = {each.name: each for each in proto.attribute}
        call = Call([types.get(name) for name in proto.input], attributes.get)
        return list(map(shape_of, contrib.result_types(node.op_type, call, len(node.outputs))))
    if node.domain != "" or attribute(node, "ceil_mode"):
        raise UndecidedError
    data = {
        str(value.name): onnx.numpy_helper.from_array(array.astype(graphs.dtype(value).numpy()))
        for value, array in numbers.items()
    }
    schema = onnx.defs.get_schema(node.op_type, opset)
    results = onnx.shape_inference.infer_node_outputs(schema, proto, types, data)
    return [shape_of(results[name]) for name in proto.output]
