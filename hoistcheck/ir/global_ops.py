"""Creates globals, their initializers, and the ops that load and store them."""

from collections.abc import Iterator
from contextlib import contextmanager

from hoistcheck.ir import builder, mlir
from hoistcheck.ir.mlir import Attribute, Operation, Type, Value


def define(symbol: str, type_: Type, **attributes: Attribute) -> None:
    """Creates a private, immutable global."""
    attributes["sym_name"] = mlir.StringAttr.get(symbol)
    attributes["sym_visibility"] = mlir.StringAttr.get("private")
    Operation.create("util.global", attributes=attributes | {"type": mlir.TypeAttr.get(type_)})


def define_constant(symbol: str, value: Attribute) -> None:
    """Creates a global whose value IREE neither inlines nor folds into other constants."""
    never = Attribute.parse("#util.inline.never")
    define(symbol, value.type, initial_value=value, inlining_policy=never)


@contextmanager
def initializer(**attributes: Attribute) -> Iterator[None]:
    """Creates an initializer that holds the ops which the block creates."""
    attributes["function_type"] = mlir.TypeAttr.get(mlir.FunctionType.get([], []))
    op = Operation.create("util.initializer", attributes=attributes, regions=1)
    with mlir.InsertionPoint(op.regions[0].blocks.append()):
        yield
        Operation.create("util.return")


def load(symbol: str, type_: Type, *, immutable: bool = False) -> Value:
    attributes: dict[str, Attribute] = {"global": mlir.FlatSymbolRefAttr.get(symbol)}
    if immutable:
        attributes["is_immutable"] = mlir.UnitAttr.get()
    return builder.create("util.global.load", type_, **attributes)


def store(symbol: str, value: Value) -> None:
    reference = {"global": mlir.FlatSymbolRefAttr.get(symbol)}
    Operation.create("util.global.store", operands=[value], attributes=reference)
