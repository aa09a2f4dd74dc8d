"""MLIR types as shapes and sizes."""

from dataclasses import dataclass
from functools import cached_property
from math import prod

from hoistcheck.ir import mlir
from hoistcheck.ir.mlir import Type, Value


@dataclass(frozen=True)
class ValueType:
    """A tensor or scalar type. Any other type has no bits."""

    shape: tuple[int | None, ...] | None
    """None for a scalar. A dynamic dimension is None."""
    element: str
    bits: int

    @property
    def is_tensor(self) -> bool:
        return self.shape is not None

    @property
    def is_static(self) -> bool:
        return None not in (self.shape or ())

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """The shape, with a dynamic dimension as 1, which is how IREE counts a root's."""
        return tuple(1 if size is None else size for size in self.shape or ())

    @cached_property
    def elements(self) -> int:
        return prod(self.sizes)

    @cached_property
    def bytes(self) -> int:
        """A tensor's storage: sub-byte elements are packed, except i1. A scalar counts as 0."""
        if not self.is_tensor:
            return 0
        bits = 8 if self.bits == 1 else 1 << max(self.bits - 1, 0).bit_length()
        return (self.elements * bits + 7) // 8

    def __str__(self) -> str:
        sizes = ("?" if size is None else str(size) for size in self.shape or ())
        return "x".join((*sizes, self.element))


def value_type(type_: Type) -> ValueType:
    """Describes an MLIR type."""
    if not isinstance(type_, mlir.RankedTensorType):
        return ValueType(None, str(type_), element_bits(type_))
    shape = tuple(size if size >= 0 else None for size in type_.shape)
    return ValueType(shape, str(type_.element_type), element_bits(type_.element_type))


def element_bits(type_: Type) -> int:
    """Returns a scalar type's width, or 0 for any other type."""
    if isinstance(type_, mlir.IntegerType | mlir.FloatType):
        return type_.width
    if isinstance(type_, mlir.ComplexType):
        return 2 * element_bits(type_.element_type)
    return 64 if isinstance(type_, mlir.IndexType) else 0


def shape_of(tensor: Value) -> list[int]:
    """Returns a tensor's sizes. A dynamic one is negative."""
    return mlir.ShapedType(tensor.type).shape


def element_of(value: Value) -> Type:
    """Returns a tensor's element type, or a scalar's own."""
    return value.type.element_type if isinstance(value.type, mlir.ShapedType) else value.type
