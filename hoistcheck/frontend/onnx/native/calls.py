"""Nodes that carry a function written in MLIR, from a template in templates/."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import jinja2
import onnx_ir as ir
from onnx_ir import DataType

from hoistcheck.frontend.onnx import graphs
from hoistcheck.frontend.onnx.editing import Builder, Session
from hoistcheck.frontend.onnx.operators.base import NATIVE

OWN_NAME = "@self"
"""What a template calls its function, which comes last in it. The import makes the name unique."""

_ELEMENTS = {
    DataType.BOOL: "i1",
    DataType.BFLOAT16: "bf16",
    DataType.FLOAT8E4M3FN: "f8E4M3FN",
    DataType.FLOAT8E4M3FNUZ: "f8E4M3FNUZ",
    DataType.FLOAT8E5M2: "f8E5M2",
    DataType.FLOAT8E5M2FNUZ: "f8E5M2FNUZ",
}


@dataclass(frozen=True)
class TensorType:
    """A type that prints as MLIR writes it. A dynamic size is None."""

    element: str
    sizes: tuple[int | None, ...]

    @classmethod
    def of(cls, value: ir.Value) -> "TensorType":
        dtype = graphs.dtype(value)
        plain = f"{'i' if dtype.is_integer() else 'f'}{dtype.bitwidth}"
        return cls(_ELEMENTS.get(dtype, plain), tuple(graphs.dims(value)))

    def __str__(self) -> str:
        sizes = "".join(f"{'?' if size is None else size}x" for size in self.sizes)
        return f"tensor<{sizes}{self.element}>"


def insert(
    session: Session,
    before: ir.Node,
    template: str,
    inputs: Mapping[str, ir.Value],
    results: Mapping[str, ir.Value],
    **settings: Any,
) -> None:
    """Adds a call that gives `results`, which are new values that already have their types.

    The template gets `settings`, and the types of `inputs` and `results` by their names.
    """
    assert before.graph is not None
    text = (
        _templates()
        .get_template(f"{template}.mlir.jinja")
        .render(
            inputs={name: TensorType.of(value) for name, value in inputs.items()},
            results={name: TensorType.of(value) for name, value in results.items()},
            **settings,
        )
    )
    node = ir.node(
        template,
        list(inputs.values()),
        {"function": text},
        domain=NATIVE,
        outputs=list(results.values()),
        name=session.node_names.fresh(f"{before.name}/{template}"),
    )
    before.graph.insert_before(before, node)
    session.origins[str(node.name)] = session.origins.get(str(before.name), str(before.name))
    session.model.opset_imports[NATIVE] = 1


def new_value(session: Session, like: ir.Value, shape: list[Any] | None = None) -> ir.Value:
    """Returns a value for the result of a call."""
    sizes = like.shape if shape is None else ir.Shape(shape)
    return ir.Value(name=session.value_names.fresh(f"{like.name}/new"), type=like.type, shape=sizes)


def ruler(build: Builder, length: ir.Value) -> ir.Value:
    """Returns a vector of some length, whose elements are never computed.

    The host needs the length. It knows a size at once, but must wait for an element.
    """
    return build.op("ConstantOfShape", build.reshape(length, [1]))


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["quoted"] = _quoted
    return environment


def _quoted(text: str) -> str:
    """An MLIR string. With each other byte in hexadecimal, no name from a model is read as code."""
    plain = b" ',.:/_-+*()[]"
    characters = (
        chr(byte) if (chr(byte).isalnum() and byte < 128) or byte in plain else f"\\{byte:02X}"
        for byte in text.encode(errors="replace")
    )
    return f'"{"".join(characters)}"'
