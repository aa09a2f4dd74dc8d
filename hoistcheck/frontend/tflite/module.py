"""Writes a model's subgraphs as the functions of one module, with their control flow and state."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from math import prod
from pathlib import Path

from hoistcheck.artifacts.interface import ATTRIBUTE, Interface
from hoistcheck.frontend.tflite import numbers, operators
from hoistcheck.frontend.tflite.function import Function, Value, type_of
from hoistcheck.frontend.tflite.graph import Entry, Graph, Operator, Tensor, UnsupportedError
from hoistcheck.ir import global_ops, mlir

_LAYERS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
_EFFECTS = ("ASSIGN_VARIABLE", "CALL_ONCE", "IF", "WHILE")


class ModuleWriter:
    """Goes on past an operator that it cannot translate, so that one error can name them all."""

    def __init__(self, graphs: Sequence[Graph], folder: Path) -> None:
        self.module = mlir.Module.create()
        self.failures: dict[str, list[str]] = defaultdict(list)
        """The layers of each kind of operator that was not translated."""
        self._graphs, self._folder = graphs, folder
        self._called: set[int] = set()
        self._variables: dict[Tensor, str] = {}

    def add_entry(self, entry: Entry, interface: Interface) -> None:
        op = self._add_function(entry.function, self._graphs[entry.subgraph], is_entry=True)
        reflection = {ATTRIBUTE: mlir.StringAttr.get(interface.to_text())}
        op.attributes["iree.reflection"] = mlir.DictAttr.get(reflection)

    def _add_function(self, name: str, graph: Graph, *, is_entry: bool) -> mlir.Operation:
        inputs, outputs = (
            [mlir.Type.parse(type_of(port)) for port in ports]
            for ports in (graph.inputs, graph.outputs)
        )
        attributes: dict[str, mlir.Attribute] = {
            "sym_name": mlir.StringAttr.get(name),
            "sym_visibility": mlir.StringAttr.get("public" if is_entry else "private"),
            "function_type": mlir.TypeAttr.get(mlir.FunctionType.get(inputs, outputs)),
        }
        with mlir.InsertionPoint(self.module.body):
            op = mlir.Operation.create("func.func", attributes=attributes, regions=1)
        block = op.regions[0].blocks.append(*inputs)
        with mlir.InsertionPoint(block):
            function, values = Function(), [Value(argument) for argument in block.arguments]
            if is_entry:
                values = _flipped(function, values, graph.inputs)
            values = self._inline(function, graph, values)
            if is_entry:
                values = _flipped(function, values, graph.outputs)
            mlir.Operation.create("func.return", operands=[value.handle for value in values])
        return op

    def _inline(self, function: Function, graph: Graph, inputs: Sequence[Value]) -> list[Value]:
        function.values.update(zip(graph.inputs, inputs, strict=True))
        for operator in _needed(graph):
            function.layer = operator.name
            if operator.kind == "VAR_HANDLE":
                self._variables[operator.outputs[0]] = _variable_name(operator)
                continue
            try:
                results = self._translate(function, operator)
            except UnsupportedError as error:
                what = f"{operator.kind} ({error})" if error.args else operator.kind
                self.failures[what].append(operator.name)
                results = function.emit("unknown", {}, list(map(type_of, operator.outputs)))
            function.values.update(zip(operator.outputs, results, strict=True))
        return [function.stored(tensor) for tensor in graph.outputs]

    def _translate(self, function: Function, operator: Operator) -> list[Value]:
        options = operator.options
        match operator.kind:
            case "STABLEHLO_COMPOSITE":
                graph = self._graphs[options.decompositionSubgraphIndex]
                return self._inline(function, graph, [function.stored(t) for t in operator.given])
            case "IF":
                subgraphs = options.thenSubgraphIndex, options.elseSubgraphIndex
                return self._branch(function, operator, "if", *subgraphs)
            case "WHILE":
                subgraphs = options.condSubgraphIndex, options.bodySubgraphIndex
                return self._branch(function, operator, "while", *subgraphs)
            case "CALL_ONCE":
                return self._initialize(options.initSubgraphIndex)
            case "READ_VARIABLE" | "ASSIGN_VARIABLE":
                handle, tensor = operator.tensors
                if handle not in self._variables:
                    raise UnsupportedError("its variable is an argument")
                if operator.outputs:
                    return [function.load(self._variables[handle], type_of(tensor))]
                function.store(self._variables[handle], function.stored(tensor))
                return []
        return operators.translate(function, operator, self._folder)

    def _branch(
        self, function: Function, operator: Operator, template: str, *subgraphs: int
    ) -> list[Value]:
        callees = [(f"subgraph.{index}", self._graphs[index]) for index in subgraphs]
        if any(tensor.dtype == object for tensor in operator.given):
            raise UnsupportedError("it takes a variable")
        operands = {f"x{n}": function.stored(tensor) for n, tensor in enumerate(operator.given)}
        results = list(map(type_of, operator.outputs))
        passed = [value.type for value in operands.values()][int(template == "if") :]
        for index, (name, graph) in zip(subgraphs, callees, strict=True):
            is_condition = template == "while" and index == subgraphs[0]
            returned = results if is_condition else list(map(type_of, graph.outputs))
            if list(map(type_of, graph.inputs)) != passed or returned != results:
                raise UnsupportedError("its shapes change as it runs")
            if index not in self._called:
                self._called.add(index)
                self._add_function(name, graph, is_entry=False)
        first, second = (name for name, _ in callees)
        condition = callees[0][1].outputs[0] if template == "while" else operator.given[0]
        facts = {"first": first, "second": second, "passed": passed, "rank": len(condition.shape)}
        return function.emit(template, operands, results, condition=type_of(condition), **facts)

    def _initialize(self, index: int) -> list[Value]:
        """What LiteRT runs before the first call, IREE runs when it loads the module."""
        if index not in self._called:
            self._called.add(index)
            with mlir.InsertionPoint(self.module.body), global_ops.initializer():
                self._inline(Function(), self._graphs[index], [])
        return []


def _flipped(function: Function, values: Sequence[Value], ports: Sequence[Tensor]) -> list[Value]:
    results = []
    for value, port in zip(values, ports, strict=True):
        function.layer = port.name
        results.append(numbers.flipped(function, value, port))
    return results


def _variable_name(operator: Operator) -> str:
    parts = (b"variable", operator.options.container, operator.options.sharedName)
    return "/".join(part.decode(errors="replace") for part in parts if part)


def _needed(graph: Graph) -> list[Operator]:
    """Returns the operators that have an effect, with layers reading their weights as stored.

    A float16 or weight-only model widens each weight in a DEQUANTIZE of its own.
    """
    stored = {
        each.outputs[0]: each.given[0]
        for each in graph.operators
        if each.kind == "DEQUANTIZE" and each.given[0].data is not None
    }
    scalars = {
        wide: narrow.as_float() for wide, narrow in stored.items() if prod(narrow.shape) == 1
    }
    used, needed = set(graph.outputs), []
    for operator in reversed(graph.operators):
        direct = stored if operator.kind in _LAYERS else scalars
        inputs = tuple(tensor and direct.get(tensor, tensor) for tensor in operator.inputs)
        operator = replace(operator, inputs=inputs)
        if operator.kind in _EFFECTS or used.intersection(operator.outputs):
            used.update(operator.given)
            needed.append(operator)
    return needed[::-1]
