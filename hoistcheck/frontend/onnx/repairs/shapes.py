"""Replaces stale shapes, and gives types to the results of onnxruntime's operators.

Shapes are inferred afresh from the graph's inputs. A declared shape that contradicts the inferred
one is stale. Any other is kept where it knows more than inference does, unless it follows a stale
one, or belongs to a QuantizeLinear or DequantizeLinear, whose result always has its input's shape.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count

import onnx
import onnx_ir as ir

from hoistcheck.frontend.onnx import graphs
from hoistcheck.frontend.onnx.editing import Session
from hoistcheck.frontend.onnx.inference import dimension_names, infer
from hoistcheck.frontend.onnx.records import Change
from hoistcheck.frontend.onnx.sizes import symbolic


class StaleShapeError(Exception):
    """The model has a stale shape, and the options forbid repairing it."""


@dataclass(frozen=True)
class Declared:
    """A value's type and shape, as far as the model gives them."""

    type: ir.TypeProtocol | None
    shape: ir.Shape | None

    @classmethod
    def of(cls, value: ir.Value) -> "Declared":
        return cls(value.type, value.shape)

    @property
    def sizes(self) -> list[int | None] | None:
        if self.shape is None:
            return None
        return [size if isinstance(size, int) and size >= 0 else None for size in self.shape]

    def __str__(self) -> str:
        sizes = ("?" if str(size) == "None" else str(size) for size in self.shape or ())
        shape = "" if self.shape is None else f"[{', '.join(sizes)}]"
        return graphs.type_name(self.type.dtype if self.type else None) + shape


def repair(session: Session) -> None:
    """Leaves every value with the best type and shape that can be found for it."""
    model = session.model
    results = [value for node in model.graph.all_nodes() for value in node.outputs if value.name]
    declared = {value: Declared.of(value) for value in results}
    names = set(dimension_names(model))
    _name_dynamic_dimensions(model.graph)
    describe_initializers(session)
    stale = _settle(model, declared)
    symbolic.refine(model)
    for value in (*graphs.runtime_inputs(model.graph), *results):
        labels = declared.get(value) if value.is_graph_output() and value not in stale else None
        _forget_generated_names(value, names, labels)
    for value, before in declared.items():
        _report(session, value, before, is_stale=value in stale)


def describe_initializers(session: Session) -> None:
    """Gives each initializer the shape of its data."""
    for value in (v for graph in session.model.graphs() for v in graph.initializers.values()):
        if (tensor := value.const_value) is not None:
            before = Declared.of(value)
            value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
            if _contradicts(before, Declared.of(value), set()):
                report_stale(session, value, before)


def _settle(model: ir.Model, declared: dict[ir.Value, Declared]) -> set[ir.Value]:
    """Infers with fewer and fewer declarations as hints, until none follows a stale one."""
    free = set(dimension_names(model))
    _infer_with(model, declared, {})
    stale = {v for v, info in declared.items() if _contradicts(info, Declared.of(v), free)}
    hints = {
        value: hint
        for value, info in declared.items()
        if value not in stale and (hint := _hint(value, info)) is not None
    }
    hints = {value: hint for value, hint in hints.items() if not _inherits_shape(value, hints)}
    # An operator that inference does not know would otherwise be left with no type at all.
    essential = {value for value in hints if _is_opaque(value)}
    used: dict[ir.Value, Declared] = {}
    while True:
        suspect = _downstream(stale)
        hints = {v: h for v, h in hints.items() if v not in suspect or v in essential}
        if hints.keys() == used.keys():
            return stale
        _infer_with(model, declared, used := hints)
        stale = {v for v, info in declared.items() if _contradicts(info, Declared.of(v), free)}


def _infer_with(
    model: ir.Model, values: Iterable[ir.Value], hints: dict[ir.Value, Declared]
) -> None:
    for value in values:
        hint = hints.get(value, Declared(None, None))
        value.type, value.shape = hint.type, hint.shape
    infer(model)


def _contradicts(declared: Declared, inferred: Declared, free: set[str]) -> bool:
    """A size that the caller chooses, one of `free`, contradicts any fixed size."""
    if declared.type and inferred.type and declared.type.dtype != inferred.type.dtype:
        return True
    if declared.sizes is None or inferred.shape is None:
        return False
    return len(declared.sizes) != len(inferred.shape) or any(
        size is not None and (size != found if isinstance(found, int) else found.value in free)
        for size, found in zip(declared.sizes, inferred.shape, strict=True)
    )


def _hint(value: ir.Value, declared: Declared) -> Declared | None:
    """Returns what is known of a value's sizes, if that is more than inference found."""
    node, inferred = value.producer(), Declared.of(value)
    assert node is not None
    if declared.shape is None and graphs.is_op(node, "Loop"):
        declared = _loop_state(node, value) or declared
    if declared.sizes is None:
        return declared if declared.type and not inferred.type else None
    found = inferred.sizes if inferred.sizes is not None else declared.sizes
    sizes = [a if a is not None else b for a, b in zip(found, declared.sizes, strict=True)]
    return None if sizes == inferred.sizes else Declared(declared.type, ir.Shape(sizes))


def _loop_state(node: ir.Node, value: ir.Value) -> Declared | None:
    """ONNX gives a loop's final state no shape, though the body may keep it from the start."""
    index = node.outputs.index(value)
    start, body = graphs.optional(node, index + 2), next(graphs.subgraphs(node), None)
    if start is None or body is None or index + 1 >= len(body.outputs):
        return None
    first, last = Declared.of(start).sizes, Declared.of(body.outputs[index + 1]).sizes
    if first is None or last is None or len(first) != len(last):
        return None
    sizes = [a if a == b else None for a, b in zip(first, last, strict=True)]
    return Declared(start.type, ir.Shape(sizes))


def _follows_input(node: ir.Node) -> bool:
    is_known = node.domain in ("", graphs.MICROSOFT)
    return is_known and node.op_type in ("QuantizeLinear", "DequantizeLinear")


def _inherits_shape(value: ir.Value, hints: dict[ir.Value, Declared]) -> bool:
    """Whether a value is a Q or DQ result whose input has a shape, or gets one from a hint."""
    node = value.producer()
    source = graphs.optional(node, 0) if node is not None and _follows_input(node) else None
    return source is not None and (source.shape is not None or source in hints)


def _is_opaque(value: ir.Value) -> bool:
    node = value.producer()
    is_standard = node is not None and node.domain == "" and onnx.defs.has(node.op_type)
    return value.shape is None and (not is_standard or graphs.is_op(node, "Loop"))


def _downstream(values: Iterable[ir.Value]) -> set[ir.Value]:
    reached = set(values)
    pending = list(reached)
    while pending:
        for node in pending.pop().consumers():
            pending += (value for value in node.outputs if value not in reached)
            reached.update(node.outputs)
    return reached


def _name_dynamic_dimensions(graph: ir.Graph) -> None:
    """Names let inference follow the caller's sizes through the graph."""
    names = (f"<input {number}>" for number in count())
    for value in graphs.runtime_inputs(graph):
        if value.shape is not None:
            value.shape = ir.Shape(
                [next(names) if str(size) in ("None", "-1", "") else size for size in value.shape]
            )


def _forget_generated_names(value: ir.Value, keep: set[str], declared: Declared | None) -> None:
    if value.shape is None or value.shape.is_static():
        return
    labels: list[str | None] = [None] * len(value.shape)
    if declared is not None and declared.shape is not None:
        labels = [None if isinstance(size, int) else size.value for size in declared.shape]
    value.shape = ir.Shape(
        [
            size if isinstance(size, int) or size.value in keep else label
            for size, label in zip(value.shape, labels, strict=True)
        ]
    )


def _report(session: Session, value: ir.Value, before: Declared, *, is_stale: bool) -> None:
    node, after = value.producer(), Declared.of(value)
    assert node is not None
    if is_stale:
        report_stale(session, value, before)
    elif _follows_input(node) and before.sizes not in (None, after.sizes):
        session.changes.append(Change("stale-shapes", str(value.name), f"{before} -> {after}"))
    elif (
        before.sizes is None and after.sizes is not None and _needs_declaring(session, node, value)
    ):
        session.changes.append(Change("types", str(value.name), f"declared as {after}"))


def report_stale(session: Session, value: ir.Value, before: Declared) -> None:
    """Warns that a value, which now has its true type and shape, was declared otherwise."""
    after, node = Declared.of(value), value.producer()
    truth = "its data is" if node is None else f"{node.op_type} gives"
    message = f"tensor {value.name!r} is declared {before}, but {truth} {after}"
    if session.options.strict:
        raise StaleShapeError(message)
    # onnxruntime-genai's builder declares each Constant a scalar. Nothing can depend on that.
    if not graphs.is_op(node, "Constant"):
        session.warnings.append(f"{message}. Using {after}.")
    session.changes.append(Change("stale-shapes", str(value.name), f"{before} -> {after}"))


def _needs_declaring(session: Session, node: ir.Node, value: ir.Value) -> bool:
    """Whether ONNX's checker or IREE's importer would miss a value's declaration."""
    is_result = value.is_graph_output() and node.graph is session.model.graph
    return is_result or node.domain != "" or node.op_type == "Loop"
