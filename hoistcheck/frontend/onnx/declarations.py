"""Holds the types and shapes that a model declares against those that the lowering has found."""

from collections.abc import Mapping

import onnx_ir as ir

from hoistcheck.frontend.onnx import graphs
from hoistcheck.frontend.onnx.editing import Session
from hoistcheck.frontend.onnx.nodes import onnx_type
from hoistcheck.frontend.onnx.repairs import shapes
from hoistcheck.frontend.onnx.translation import Form
from hoistcheck.lowering import sizes
from hoistcheck.lowering.elements import element_of
from hoistcheck.lowering.sizes import Size


def adopt(session: Session, forms: Mapping[ir.Value, Form | None]) -> None:
    """Gives each value what was found of it, and reports each stale declaration.

    A branch is often declared with the shapes of the other, so only the main graph is reported.
    """
    graph = session.model.graph
    shapes.describe_initializers(session)
    for value, form in forms.items():
        declared, old = shapes.Declared.of(value), value.shape
        if form is None:
            value.shape = None
            continue
        element, shape = form
        value.type = ir.TensorType(onnx_type(element))
        names = list(old) if old is not None and len(old) == len(shape) else [None] * len(shape)
        value.shape = ir.Shape(list(map(_dimension, shape, names)))
        is_retyped = declared.type is not None and declared.type != value.type
        if value.graph is graph and (is_retyped or _contradicts(declared.sizes, shape)):
            shapes.report_stale(session, value, declared)
    for value in (*graphs.runtime_inputs(graph), *graph.outputs):
        if value.dtype and (element := element_of(value.dtype.numpy())).name != element.dtype.name:
            carrier = graphs.type_name(ir.DataType.from_numpy(element.dtype))
            session.warnings.append(
                f"IREE cannot pass {graphs.type_name(value.dtype)} in or out, so {value.name!r} is "
                f"now {carrier}, with the same values."
            )


def _dimension(size: Size, name: object) -> int | ir.SymbolicDim | None:
    return size if isinstance(size, int) else name if isinstance(name, ir.SymbolicDim) else None


def _contradicts(declared: list[int | None] | None, found: tuple[Size, ...]) -> bool:
    """A size that the caller chooses contradicts any fixed size."""
    if declared is None or len(declared) != len(found):
        return declared is not None
    chosen = [
        [sizes.of(each) for each in sizes.symbols_in(size) if each.is_input] for size in found
    ]
    return any(
        stated is not None and (stated != size if isinstance(size, int) else symbols == [size])
        for stated, size, symbols in zip(declared, found, chosen, strict=True)
    )
