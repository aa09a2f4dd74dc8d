"""Writes a model's signatures as the functions of one module, with their control flow and state."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from hoistcheck.frontend.tflite import graph, numbers
from hoistcheck.frontend.tflite.calls import Call
from hoistcheck.frontend.tflite.graph import Entry, Graph, Operator
from hoistcheck.frontend.tflite.rows import CONTROL, TABLE
from hoistcheck.lowering import control, readback, sizes
from hoistcheck.lowering.elements import element_of
from hoistcheck.lowering.errors import LoweringError, MisfitError, UnsupportedError
from hoistcheck.lowering.program import current
from hoistcheck.lowering.sizes import Size
from hoistcheck.lowering.structured import full
from hoistcheck.lowering.tensors import Shape, Tensor

Value = Tensor | str
"""A tensor, or the name of a variable."""

_EFFECTS = ("ASSIGN_VARIABLE", "CALL_ONCE", "IF", "WHILE")
_DEEPEST = 32


class _MissingError(Exception):
    """An operator needs the result of one that has failed."""


@dataclass
class Translation:
    """Goes on past an operator that it cannot translate, so that one error can name them all."""

    graphs: Sequence[Graph]
    failures: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """The layers of each kind of operator that was not translated."""
    _initializers: set[int] = field(default_factory=set)
    _variables: dict[str, Shape] = field(default_factory=dict)
    _depth: int = 0

    def add_entry(self, entry: Entry) -> None:
        subgraph = self.graphs[entry.subgraph]
        if unpassable := [
            each.name for each in (*subgraph.inputs, *subgraph.outputs) if each.dtype == object
        ]:
            self.failures["a variable as an input or output"] += unpassable
            return
        ports = list(map(_port, subgraph.inputs))
        with suppress(_MissingError), control.function(entry.function, ports) as function:
            results = self._run(
                entry.subgraph, list(map(numbers.flipped, function.arguments, subgraph.inputs))
            )
            function.results = list(map(numbers.flipped, _tensors(results), subgraph.outputs))

    def _run(self, index: int, inputs: Sequence[Value]) -> list[Value]:
        if (
            not 0 <= index < len(self.graphs)
            or len(inputs) != len(self.graphs[index].inputs)
            or self._depth > _DEEPEST
        ):
            raise MisfitError(f"subgraph {index} does not fit it, or calls itself")
        program, subgraph = current(), self.graphs[index]
        values, outer = (
            dict(zip(subgraph.inputs, inputs, strict=True)),
            (program.layer, program.subject),
        )
        self._depth += 1
        for operator in _needed(subgraph):
            program.layer, program.subject = operator.name, f"node {operator.name!r}"
            try:
                if operator.kind not in (*TABLE, *CONTROL):
                    raise UnsupportedError
                results = self._lower(
                    operator,
                    [self._value(each, values) if each else None for each in operator.inputs],
                )
                values.update(zip(operator.outputs, _checked(operator, results), strict=True))
            except LoweringError as error:
                layers = self.failures[
                    f"{operator.kind} ({error})" if error.args else operator.kind
                ]
                layers += [operator.name] * (operator.name not in layers)
            except _MissingError:
                pass
        self._depth -= 1
        program.layer, program.subject = outer
        if self.failures:
            raise _MissingError
        try:
            return [self._value(each, values) for each in subgraph.outputs]
        except MisfitError as error:
            self.failures[str(error)].append(subgraph.outputs[0].name)
            raise _MissingError from None

    def _value(self, tensor: graph.Tensor, values: dict[graph.Tensor, Value]) -> Value:
        if tensor not in values:
            if tensor.data is not None:
                values[tensor] = numbers.constant(tensor)
            elif tensor.is_state:
                values[tensor] = full(tensor.shape, 0, element_of(tensor.dtype))
            else:
                raise (
                    _MissingError
                    if self.failures
                    else MisfitError(f"nothing gives {tensor.name!r} a value")
                )
        return values[tensor]

    def _lower(self, operator: Operator, operands: Sequence[Value | None]) -> Sequence[Value]:
        options, given = operator.options, [each for each in operands if each is not None]
        match operator.kind, given:
            case "VAR_HANDLE", _:
                parts = (
                    b"variable",
                    getattr(options, "container", b""),
                    getattr(options, "sharedName", b""),
                )
                return ["/".join(part.decode(errors="replace") for part in parts if part)]
            case "ASSIGN_VARIABLE", [str(variable), Tensor() as x]:
                self._variables[variable] = x.shape
                control.store(variable, x)
                return []
            case "READ_VARIABLE", [str(variable)]:
                (y,) = operator.outputs
                return [
                    control.load(
                        variable, element_of(y.dtype), self._variables.get(variable, y.shape)
                    )
                ]
            case "CALL_ONCE", _ if options:
                self._initialize(options.initSubgraphIndex)
                return []
            case "STABLEHLO_COMPOSITE", _ if options:
                return self._run(options.decompositionSubgraphIndex, given)
            case "IF", [Tensor() as condition, *others] if options:
                return self._branch(operator, readback.read_truth(condition, "condition"), others)
            case "WHILE", _ if options:
                return self._repeat(options.condSubgraphIndex, options.bodySubgraphIndex, given)
        if operator.kind not in TABLE or not operator.outputs:
            raise MisfitError("its operands or options do not fit it")
        _tensors(given)
        found = TABLE[operator.kind].lower(
            Call(operator, [each if isinstance(each, Tensor) else None for each in operands])
        )
        return found if isinstance(found, list) else [found]

    def _initialize(self, index: int) -> None:
        """What LiteRT runs before the first call, IREE runs when it loads the module."""
        if index not in self._initializers:
            self._initializers.add(index)
            with control.function(None):
                self._run(index, [])

    def _branch(
        self, operator: Operator, condition: Size, operands: Sequence[Value]
    ) -> Sequence[Value]:
        then, otherwise = operator.options.thenSubgraphIndex, operator.options.elseSubgraphIndex
        if isinstance(condition, int):
            return self._run(then if condition else otherwise, operands)
        since = sizes.next_serial()
        first = control.arm(
            condition, lambda: _tensors(self._run(then, operands)), (operator, then)
        )
        second = control.arm(
            1 - condition, lambda: _tensors(self._run(otherwise, operands)), (operator, otherwise)
        )
        if [each.rank for each in first.results] != [each.rank for each in second.results]:
            raise UnsupportedError("its branches differ in rank")
        return control.branch(condition, first, second, since)

    def _repeat(self, test: int, body: int, operands: Sequence[Value]) -> Sequence[Value]:
        """A variable's handle is the same in every iteration, so only the tensors are carried."""

        def with_handles(carried: Sequence[Tensor]) -> list[Value]:
            rest = iter(carried)
            return [each if isinstance(each, str) else next(rest) for each in operands]

        def goes_on(values: Sequence[Value]) -> Size:
            return readback.read_truth(_tensors(self._run(test, values))[0], "condition")

        def step(_: Size, carried: Sequence[Tensor]) -> tuple[Size, Sequence[Tensor]]:
            after = self._run(body, with_handles(carried))
            if [each if isinstance(each, str) else None for each in after] != handles:
                raise UnsupportedError("it changes which variable a state names")
            return goes_on(after), [each for each in after if isinstance(each, Tensor)]

        handles = [each if isinstance(each, str) else None for each in operands]
        states = [each for each in operands if isinstance(each, Tensor)]
        return with_handles(control.repeat(None, goes_on(operands), states, step))


def _port(tensor: graph.Tensor) -> control.Port:
    shape = (
        size if size >= 0 else sizes.new_symbol(f"axis {axis} of {tensor.name!r}", is_input=True)
        for axis, size in enumerate(tensor.shape)
    )
    return control.Port(numbers.outer_type(tensor), tuple(shape))


def _tensors(values: Sequence[Value]) -> list[Tensor]:
    found = [each for each in values if isinstance(each, Tensor)]
    if len(found) < len(values):
        raise UnsupportedError("it passes a variable on")
    return found


def _checked(operator: Operator, results: Sequence[Value]) -> Sequence[Value]:
    if len(results) != len(operator.outputs):
        raise MisfitError(f"it has {len(operator.outputs)} outputs, not {len(results)}")
    for x, declared in zip(results, operator.outputs, strict=True):
        if isinstance(x, Tensor) and x.element.name != declared.dtype.name:
            raise UnsupportedError(f"it gives {x.element}, where the file has {declared.dtype}")
    return results


def _needed(subgraph: Graph) -> list[Operator]:
    """Returns the operators that have an effect, or on which an output depends."""
    used, needed = set(subgraph.outputs), []
    for operator in reversed(subgraph.operators):
        if operator.kind in _EFFECTS or used.intersection(operator.outputs):
            used.update(operator.given)
            needed.append(operator)
    return needed[::-1]
