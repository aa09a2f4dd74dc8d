"""Replacing a node with others.

New values get their type and shape at once, so that a later repair can rely on them. A replaced
result keeps its name, and a constant that was made from another takes over the other's name.
"""

from collections.abc import Iterable, Sequence
from typing import Any, SupportsFloat

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir import DataType

from hoistcheck.frontend.onnx import graphs, weights
from hoistcheck.frontend.onnx.errors import ONNX_ERRORS, first_cause
from hoistcheck.frontend.onnx.records import Change
from hoistcheck.frontend.options import OnnxOptions

# Between two repairs, the first five may handle an element type that the model's opset does not
# know. The pools' shapes are only right in recent opsets.
_LATEST = {"Cast", "DequantizeLinear", "QuantizeLinear", "Reshape", "Transpose"} | {
    "AveragePool",
    "MaxPool",
}


class Names:
    """Hands out names that nothing else in a model has."""

    def __init__(self, taken: Iterable[str | None]) -> None:
        self._taken = set(taken)
        self._counts: dict[str, int] = {}

    def fresh(self, stem: str) -> str:
        """Returns `stem`, with a number if that is taken."""
        name = stem
        while name in self._taken:
            self._counts[stem] = self._counts.get(stem, 1) + 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name


class Session:
    """A model under repair, with what has been done to it."""

    def __init__(self, model: ir.Model, options: OnnxOptions) -> None:
        self.options = options
        self.changes: list[Change] = []
        self.warnings: list[str] = []
        self.origins: dict[str, str] = {}
        """For each node that a repair has made, the name of the source's node."""
        self.adopt(model)

    def adopt(self, model: ir.Model) -> None:
        """Carries on with `model`. A node with no name is named after its first result."""
        self.model = model
        nodes = list(model.graph.all_nodes())
        self.value_names = Names(value.name for value in graphs.values(model))
        self.node_names = Names(node.name for node in nodes)
        for node in nodes:
            if not node.name:
                result = next((value.name for value in node.outputs if value.name), "")
                node.name = self.node_names.fresh(f"{node.op_type}_{result}")

    def name_after_origins(self) -> None:
        """Gives made nodes the names of the source's, which reports and messages go by."""
        for node in self.model.graph.all_nodes():
            node.name = self.origins.get(str(node.name), node.name)

    @property
    def opset(self) -> int:
        """The version of the standard operators."""
        return self.model.opset_imports[""]


class Builder:
    """Adds nodes in front of `node`, which they then replace, or else at the end of a `body`."""

    def __init__(self, session: Session, node: ir.Node, body: ir.Graph | None = None) -> None:
        graph = node.graph if body is None else body
        assert graph is not None
        self.session = session
        self._node = node
        self._graph = graph
        self._added: list[ir.Value] = []
        self._heirs: dict[ir.Value, ir.Value] = {}

    def op(self, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        """Adds a standard operator and returns its result."""
        return self.results(op_type, 1, *inputs, **attributes)[0]

    def results(
        self, op_type: str, count: int, *inputs: ir.Value | None, **attributes: Any
    ) -> Sequence[ir.Value]:
        """Adds a standard operator and returns its `count` results."""
        node = self._add(op_type, count, inputs, attributes)
        self._infer(node)
        return node.outputs

    def loop(self, body: ir.Graph, *inputs: ir.Value) -> Sequence[ir.Value]:
        """Adds a Loop with no scan outputs, whose states keep their shapes, and returns those."""
        states = inputs[2:]
        node = self._add("Loop", len(states), inputs, {"body": body})
        for first, last in zip(states, node.outputs, strict=True):
            last.type, last.shape = first.type, first.shape
        return node.outputs

    def argument(self, like: ir.Value) -> ir.Value:
        """Adds an input to the body, with the type and shape of `like`."""
        name = self.session.value_names.fresh(f"{self._node.name}/argument")
        value = ir.Value(name=name, type=like.type, shape=like.shape)
        self._graph.inputs.append(value)
        return value

    def zeros(self, sizes: Sequence[int | ir.Value], dtype: DataType) -> ir.Value:
        """Adds a tensor of zeros. A size may be a value with one element."""
        if all(isinstance(size, int) for size in sizes):
            shape = self.const(sizes)
        else:
            parts = [self.const([s]) if isinstance(s, int) else self.reshape(s, [1]) for s in sizes]
            shape = self.op("Concat", *parts, axis=0)
        result = self.op("ConstantOfShape", shape, value=ir.Tensor(np.zeros(1, dtype.numpy())))
        result.shape = ir.Shape([size if isinstance(size, int) else None for size in sizes])
        return result

    def size(self, value: ir.Value, axis: int) -> int | ir.Value:
        """Returns the size of an axis: a number, or if it is dynamic, a scalar value."""
        size = graphs.dims(value)[axis]
        return (
            self.op("Gather", self.op("Shape", value), self.const(axis)) if size is None else size
        )

    def const(self, elements: Any, dtype: DataType = DataType.INT64) -> ir.Value:
        """Adds a constant."""
        return self.tensor(weights.from_array(np.asarray(elements).astype(dtype.numpy())))

    def tensor(self, tensor: ir.TensorProtocol, source: ir.Value | None = None) -> ir.Value:
        """Adds a constant, which takes the name of its `source` if that is left unused."""
        name = self.session.value_names.fresh(
            str(source.name) if source else f"{self._node.name}/const"
        )
        tensor.name = name
        value = ir.val(name, tensor.dtype, tensor.shape.numpy(), const_value=tensor)
        self._graph.register_initializer(value)
        self._added.append(value)
        if source is not None:
            self._heirs.setdefault(source, value)
        return value

    def cast(self, value: ir.Value, dtype: DataType) -> ir.Value:
        """Returns `value` in an element type."""
        return value if value.dtype == dtype else self.op("Cast", value, to=int(dtype))

    def reshape(self, value: ir.Value, shape: Sequence[int | None]) -> ir.Value:
        """Returns `value` in a shape, in which None keeps the size at the same position."""
        if graphs.dims(value) == list(shape):
            return value
        return self.op("Reshape", value, self.const([size or 0 for size in shape]))

    def transpose(self, value: ir.Value, order: Sequence[int]) -> ir.Value:
        """Returns `value` with its axes in `order`."""
        if list(order) == sorted(order):
            return value
        return self.op("Transpose", value, perm=list(order))

    def slice(self, value: ir.Value, axis: int, start: int, end: int) -> ir.Value:
        """Returns the part of `value` from `start` up to `end` on an axis."""
        if start == 0 and graphs.dims(value)[axis] == end:
            return value
        return self.op("Slice", value, *(self.const([number]) for number in (start, end, axis)))

    def apply(self, op_type: str, value: ir.Value, *numbers: SupportsFloat) -> ir.Value:
        """Adds an operator whose other inputs are scalars of the type of `value`."""
        return self.op(op_type, value, *(self.const(n, graphs.dtype(value)) for n in numbers))

    def replace(self, *results: ir.Value | None) -> None:
        """Puts `results` in the place of the node's, and removes what is left unused.

        A result that nothing uses may be None, or left out at the end.
        """
        for old, result in zip(self._node.outputs, results, strict=False):
            if result is None or not graphs.is_used(old):
                continue
            if old.is_graph_output() and not self._can_rename(result, old):
                result = self.op("Identity", result)
            if result in self._added or old.is_graph_output():
                result.shape = old.shape if old.shape is not None else result.shape
                result.name = old.name
            old.replace_all_uses_with(result, replace_graph_outputs=True)
        self.finish(*self._node.outputs)

    def set_input(self, node: ir.Node, index: int, value: ir.Value | None) -> None:
        """Gives a node another input, and removes the earlier one if it is left unused."""
        if index >= len(node.inputs):
            node.resize_inputs(index + 1)
        old = node.inputs[index]
        node.replace_input_with(index, value)
        _remove_unused([old])

    def finish(self, *replaced: ir.Value) -> None:
        """Removes whichever of `replaced` and the new values are unused, and passes names on."""
        _remove_unused([*replaced, *self._added])
        for source, heir in self._heirs.items():
            if heir.is_initializer() and not graphs.is_used(source) and not heir.is_graph_output():
                heir.name = source.name

    def _add(
        self,
        op_type: str,
        count: int,
        inputs: Sequence[ir.Value | None],
        attributes: dict[str, Any],
    ) -> ir.Node:
        name = self.session.node_names.fresh(f"{self._node.name}/{op_type}")
        outputs = [ir.Value(name=self.session.value_names.fresh(name)) for _ in range(count)]
        node = ir.node(op_type, inputs, attributes, outputs=outputs, name=name)
        origins, replaced = self.session.origins, str(self._node.name)
        origins[name] = origins.get(replaced, replaced)
        if self._graph is self._node.graph:
            self._graph.insert_before(self._node, node)
        else:
            self._graph.append(node)
        self._added += outputs
        return node

    def _can_rename(self, value: ir.Value, output: ir.Value) -> bool:
        producer = value.producer()
        return (
            producer is not None
            and producer.graph is output.graph
            and not value.is_graph_output()
            and not graphs.is_op(producer, "Constant")
        )

    def _infer(self, node: ir.Node) -> None:
        types, known = {}, {}
        for value in filter(None, node.inputs):
            graphs.dtype(value)
            types[str(value.name)] = ir.serde.serialize_value(value).type
            tensor = graphs.constant_tensor(value)
            if tensor is not None and tensor.dtype == DataType.INT64 and tensor.size < 64:
                known[str(value.name)] = ir.serde.serialize_tensor(tensor)
        opset = onnx.defs.onnx_opset_version() if node.op_type in _LATEST else self.session.opset
        try:
            inferred = onnx.shape_inference.infer_node_outputs(
                onnx.defs.get_schema(node.op_type, opset),
                ir.serde.serialize_node(node),
                types,
                known,
            )
        except ONNX_ERRORS as error:
            raise graphs.MalformedError(first_cause(error)) from None
        for value in node.outputs:
            value.type = ir.serde.deserialize_type_proto_for_type(inferred[str(value.name)])
            value.shape = ir.serde.deserialize_type_proto_for_shape(inferred[str(value.name)])


def _remove_unused(candidates: Iterable[ir.Value | None]) -> None:
    pending = list(candidates)
    while pending:
        value = pending.pop()
        if value is None or graphs.is_used(value):
            continue
        node = value.producer()
        if value.is_initializer():
            graph = value.graph
            assert isinstance(graph, ir.Graph)
            if value.is_graph_input():
                graph.inputs.remove(value)
            del graph.initializers[str(value.name)]
        elif node is not None and node.graph is not None and _is_removable(node):
            pending += node.inputs
            node.graph.remove(node, safe=True)


def _is_removable(node: ir.Node) -> bool:
    return not any(map(graphs.is_used, node.outputs)) and next(graphs.subgraphs(node), None) is None
