"""Lowers a model's graph by the table's rows, following sizes through every node and subgraph."""

from collections import ChainMap
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import onnx
import onnx_ir as ir

from hoistcheck.frontend.onnx import graphs, nodes, rows
from hoistcheck.frontend.onnx.fixed_cache import LENGTH_AXIS, FixedCache
from hoistcheck.frontend.onnx.nodes import Node, Value
from hoistcheck.frontend.onnx.splitting import RanksDifferError, both_ways
from hoistcheck.frontend.options import OnnxOptions
from hoistcheck.frontend.refusals import Refusal, describe
from hoistcheck.lowering import control, sizes
from hoistcheck.lowering.elements import Element
from hoistcheck.lowering.errors import LoweringError, UnsupportedError
from hoistcheck.lowering.program import Check, Program, current, writing
from hoistcheck.lowering.sizes import Size
from hoistcheck.lowering.tensors import Shape, Tensor

_MOST_SPLITS = 4
"""Each split lowers the rest of the graph twice. Past this many, the likelier way is checked."""
_LACKING = "IREE lacks this operator"

Form = tuple[Element, Shape]


@dataclass
class Translation:
    """A model as a module, and what was found on the way."""

    model: ir.Model
    options: OnnxOptions
    forms: dict[ir.Value, Form | None] = field(default_factory=dict)
    """Each value's type and sizes, or None if those differ between the ways that lead to it."""
    ports: dict[ir.Value, control.Port] = field(default_factory=dict)
    failures: dict[ir.Node, LoweringError] = field(default_factory=dict)
    culprits: dict[LoweringError, ir.Node] = field(default_factory=dict)
    """For each error, the innermost of the model's own nodes that it came from."""

    def __post_init__(self) -> None:
        self.cache = FixedCache.of(self.model.graph, self.options.cache_length)
        self._namesakes: dict[sizes.Atom, Size] = {}
        self.own_nodes = set(self.model.graph.all_nodes())
        self.own_graphs = set(self.model.graphs())
        named: dict[str, Size] = {}
        for value in graphs.runtime_inputs(self.model.graph):
            self.ports[value] = self._port(value, named)

    def lower(self) -> Program:
        """Raises UnsupportedError, naming every node that is at fault.

        A broadcast may wait for the call to tell a size that a later node settles. The graph is
        then lowered again, with all its checks known from the start.
        """
        program = self._write({})
        return self._write(program.hindsight) if program.could_improve else program

    def _port(self, value: ir.Value, named: dict[str, Size]) -> control.Port:
        with _naming(value):
            if not isinstance(value.type, ir.TensorType):
                raise UnsupportedError("IREE passes only tensors in and out")
            element = nodes.element_for(value.type.dtype)
            if value.shape is None:
                raise UnsupportedError("the model does not say how many dimensions it has")
        shape: list[Size] = []
        for axis, size in enumerate(value.shape):
            if value in self.cache.lengths and axis == len(value.shape) + LENGTH_AXIS:
                size = self.cache.lengths[value]
            if isinstance(size, int) and size >= 0:
                shape.append(size)
                continue
            shape.append(sizes.new_symbol(f"axis {axis} of {value.name!r}", is_input=True))
            if not isinstance(size, int) and size.value and size.value not in ("?", "None", "-1"):
                (symbol,) = sizes.symbols_in(shape[-1])
                self._namesakes[symbol] = named.setdefault(size.value, shape[-1])
        return control.Port(element, tuple(shape), value in self.cache.lengths)

    def _write(self, foresight: Mapping[Hashable, list[Check]]) -> Program:
        graph, self.forms, self.failures = self.model.graph, {}, {}
        with writing(foresight) as program:
            program.namesakes, program.subject = self._namesakes, "the inputs"
            program.is_for_cpu = self.options.target.is_cpu
            with control.function(graph.name or "main", list(self.ports.values())) as function:
                arguments = dict(zip(self.ports, function.arguments, strict=True))
                scope = _Scope(self, ChainMap({**arguments, **self.cache.filled_parts(arguments)}))
                results = scope.run(graph, [], is_main=True)
                if self.failures:
                    raise graphs.UnsupportedError(describe(list(self._refusals())))
                self.forms |= {value: (x.element, x.shape) for value, x in arguments.items()}
                function.results = [
                    _returned(*pair) for pair in zip(graph.outputs, results, strict=True)
                ]
        return program

    def _refusals(self) -> Iterator[Refusal]:
        """An operator with no row is named even where it follows another failure."""
        for node in self.model.graph.all_nodes():
            name = rows.name_of(node.domain, node.op_type)
            if node in self.failures or name not in rows.TABLE:
                yield Refusal(f"node {node.name!r}", name, str(self.failures.get(node, _LACKING)))


@contextmanager
def _naming(value: ir.Value) -> Iterator[None]:
    try:
        yield
    except LoweringError as error:
        kind = (
            graphs.type_name(value.dtype)
            if isinstance(value.type, ir.TensorType)
            else "a value that is no tensor"
        )
        raise graphs.UnsupportedError(
            describe([Refusal(f"tensor {value.name!r}", kind, str(error))])
        ) from None


def _returned(output: ir.Value, value: Value) -> Tensor:
    with _naming(output):
        if not isinstance(value, Tensor):
            raise UnsupportedError("IREE passes only tensors in and out")
    return value


class _MissingError(Exception):
    """A node needs the result of one that has failed."""


@dataclass
class _Scope:
    """The values of one graph, and of those around it."""

    translation: Translation
    values: ChainMap[ir.Value, Value]
    opset: int | None = None
    splits: int = 0

    @property
    def options(self) -> OnnxOptions:
        return self.translation.options

    def run(
        self,
        graph: ir.Graph,
        inputs: Sequence[Value],
        opset: int | None = None,
        *,
        is_main: bool = False,
    ) -> list[Value]:
        scope = replace(self, values=self.values.new_child(), opset=opset or self.opset)
        scope.values.update(zip(graph.inputs, inputs, strict=False))
        return scope._rest(graph, _needed(graph), sizes.next_serial(), is_main=is_main)

    def _rest(
        self, graph: ir.Graph, pending: Sequence[ir.Node], since: int, *, is_main: bool
    ) -> list[Value]:
        """Lowers some nodes and returns the outputs. The main graph goes on past a failure."""
        failures, goes_on = self.translation.failures, is_main and not self.splits
        for number, node in enumerate(pending):
            try:
                try:
                    self._lower(node)
                except RanksDifferError as error:
                    return self._split(error, graph, pending[number:], since, is_main=is_main)
            except _MissingError:
                if not goes_on:
                    raise
            except LoweringError as error:
                if node in self.translation.own_nodes:
                    self.translation.culprits.setdefault(error, node)
                if not goes_on:
                    raise
                failures[self.translation.culprits[error]] = error
        if failures and goes_on:
            return []
        found = [self._value(output) for output in graph.outputs]
        return list(map(self.translation.cache.result, graph.outputs, found)) if is_main else found

    def _split(
        self,
        error: RanksDifferError,
        graph: ir.Graph,
        pending: Sequence[ir.Node],
        since: int,
        *,
        is_main: bool,
    ) -> list[Value]:
        """Lowers the rest of a graph for each way of a condition, which then decides the ranks."""
        program, condition = current(), sizes.resolved(error.condition)
        if isinstance(condition, int):
            raise UnsupportedError(str(error))

        def rest() -> list[Value]:
            scope = replace(self, values=self.values.new_child(), splits=self.splits + 1)
            return scope._rest(graph, pending, since, is_main=is_main)

        ranks = error.ranks
        declared = pending[0].outputs
        if self.splits < _MOST_SPLITS:
            layer, subject = program.layer, program.subject
            try:
                return both_ways(condition, rest, rest, (pending[0], self.splits))
            except RanksDifferError as again:
                if not is_main and all(each.serial < since for each in sizes.symbols_in(condition)):
                    raise
                ranks, declared = again.ranks, graph.outputs
                program.layer, program.subject = layer, subject
        # A function's results have one rank each. It is the one that the model declares.
        wanted = [None if each.shape is None else len(each.shape) for each in declared]
        matches = [
            sum(a == b for a, b in zip(way, wanted, strict=False)) for way in ranks or ((), ())
        ]
        program.require(
            condition if matches[0] >= matches[1] else 1 - condition,
            "its result would have another rank",
        )
        return rest()

    def _value(self, value: ir.Value | None) -> Value:
        if value is None:
            return None
        if value not in self.values:
            if value.const_value is None or value.producer() is not None:
                if value.is_graph_input():
                    return None  # A function's input that its caller leaves out.
                raise _MissingError
            self.values[value] = nodes.constant(
                value.const_value,
                str(value.name) if value.graph in self.translation.own_graphs else "",
            )
        return self.values[value]

    def _lower(self, source: ir.Node) -> None:
        translation, program = self.translation, current()
        is_own = source in translation.own_nodes
        if is_own:
            program.layer, program.subject = str(source.name), f"node {source.name!r}"
        opset = source.version or self.opset or translation.model.opset_imports[""]
        name = rows.name_of(source.domain, source.op_type)
        if name not in rows.TABLE:
            raise UnsupportedError(
                _LACKING if is_own else f"its definition needs {name}, which IREE lacks"
            )
        if opset > rows.LATEST_OPSET and name == source.op_type:
            version = (
                onnx.defs.get_schema(name, opset).since_version if onnx.defs.has(name, opset) else 0
            )
            if version > rows.LATEST_OPSET:
                raise UnsupportedError(
                    f"it changed in opset {version}. Export opset {rows.LATEST_OPSET} or earlier"
                )
        node = Node(source, list(map(self._value, source.inputs)), opset, self)
        node.ignore("consumed_inputs")
        found = translation.cache.lower(node) or rows.TABLE[name].lower(node)
        if unread := node.unread():
            raise UnsupportedError(f"its {unread[0]} is not supported")
        results: Sequence[Value] = [found] if isinstance(found, Tensor) else found
        if any(map(graphs.is_used, source.outputs[len(results) :])):
            raise UnsupportedError(f"it has no output {len(results)}")
        for value, result in zip(source.outputs, results, strict=False):
            self.values[value] = result
            if is_own and isinstance(result, Tensor):
                form = result.element, result.shape
                translation.forms[value] = (
                    form if translation.forms.get(value, form) == form else None
                )


def _needed(graph: ir.Graph) -> list[ir.Node]:
    """Returns the nodes on which a graph's outputs depend."""
    wanted: set[ir.Value | None] = set(graph.outputs)
    needed = []
    for node in reversed(graph):
        if not wanted.isdisjoint(node.outputs):
            needed.append(node)
            wanted.update(node.inputs)
            for inner in graphs.subgraphs(node):
                wanted.update(value for each in inner.all_nodes() for value in each.inputs)
                wanted.update(
                    value for each in (inner, *inner.subgraphs()) for value in each.outputs
                )
    return needed[::-1]
