from collections.abc import Iterator, Mapping, Sequence
from typing import BinaryIO, ClassVar, Generic, Literal, Self, TypeVar

_T = TypeVar("_T")

class _Scope:
    def __enter__(self) -> Self: ...
    def __exit__(self, *exception: object) -> None: ...

class _Items(Generic[_T]):
    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[_T]: ...
    def __getitem__(self, index: int) -> _T: ...
    def __setitem__(self, index: int, item: _T) -> None: ...

class MLIRError(Exception): ...

class Context(_Scope):
    current: ClassVar[Context]
    def enable_multithreading(self, enable: bool) -> None: ...

class Location(_Scope):
    @staticmethod
    def unknown() -> Location: ...
    @staticmethod
    def name(name: str, childLoc: Location | None = None) -> Location: ...

class NameLoc(Location):
    name_str: str
    child_loc: Location

class FileLineColLoc(Location):
    filename: str
    start_line: int
    start_col: int

class CallSiteLoc(Location):
    caller: Location
    callee: Location

class FusedLoc(Location):
    locations: list[Location]

# Calling the class of a type or an attribute casts to it, or raises ValueError.
class Type:
    def __init__(self, other: Type) -> None: ...
    @staticmethod
    def parse(text: str) -> Type: ...

class IndexType(Type):
    @staticmethod
    def get() -> IndexType: ...

class IntegerType(Type):
    width: int
    @staticmethod
    def get_signless(width: int) -> IntegerType: ...

class FloatType(Type):
    width: int

class ComplexType(Type):
    element_type: Type

class FunctionType(Type):
    inputs: Sequence[Type]
    results: Sequence[Type]
    @staticmethod
    def get(inputs: Sequence[Type], results: Sequence[Type]) -> FunctionType: ...

class ShapedType(Type):
    shape: list[int]
    element_type: Type
    @staticmethod
    def get_dynamic_size() -> int: ...

class RankedTensorType(ShapedType):
    @staticmethod
    def get(shape: list[int], element: Type) -> RankedTensorType: ...

class AffineExpr: ...

class AffineDimExpr(AffineExpr):
    position: int
    @staticmethod
    def get(position: int) -> AffineDimExpr: ...

class AffineConstantExpr(AffineExpr):
    value: int

class AffineBinaryExpr(AffineExpr):
    lhs: AffineExpr
    rhs: AffineExpr

class AffineAddExpr(AffineBinaryExpr): ...
class AffineMulExpr(AffineBinaryExpr): ...

class AffineMap:
    n_dims: int
    results: Sequence[AffineExpr]
    @staticmethod
    def get(dims: int, symbols: int, results: Sequence[AffineExpr]) -> AffineMap: ...

class Attribute:
    type: Type
    _CAPIPtr: object
    def __init__(self, other: Attribute) -> None: ...
    @staticmethod
    def parse(text: str) -> Attribute: ...

class _Holding(Attribute, Generic[_T]):
    value: _T
    @classmethod
    def get(cls, value: _T) -> Self: ...

class _Number(Attribute, Generic[_T]):
    value: _T
    @classmethod
    def get(cls, type_: Type, value: _T) -> Self: ...

class _Array(Attribute, _Items[_T]):
    @classmethod
    def get(cls, items: list[_T]) -> Self: ...

class AffineMapAttr(_Holding[AffineMap]): ...
class BoolAttr(_Holding[bool]): ...
class FlatSymbolRefAttr(_Holding[str]): ...
class SymbolRefAttr(_Holding[list[str]]): ...
class TypeAttr(_Holding[Type]): ...
class IntegerAttr(_Number[int]): ...
class FloatAttr(_Number[float]): ...
class ArrayAttr(_Array[Attribute]): ...
class DenseI32ArrayAttr(_Array[int]): ...
class DenseI64ArrayAttr(_Array[int]): ...

class DenseResourceElementsAttr(Attribute):
    @staticmethod
    def get_from_buffer(
        array: object, name: str, type: Type, alignment: int | None = None
    ) -> DenseResourceElementsAttr: ...

class StringAttr(_Holding[str]):
    value_bytes: bytes

class NamedAttribute:
    name: str
    attr: Attribute

class DictAttr(Attribute):
    def __iter__(self) -> Iterator[NamedAttribute]: ...
    def __contains__(self, name: str) -> bool: ...
    def __getitem__(self, name: str) -> Attribute: ...
    @staticmethod
    def get(items: Mapping[str, Attribute]) -> DictAttr: ...

class OpaqueAttr(Attribute):
    @staticmethod
    def get(dialect: str, text: bytes, type_: Type) -> OpaqueAttr: ...

class UnitAttr(Attribute):
    @staticmethod
    def get() -> UnitAttr: ...

class DenseElementsAttr(Attribute):
    is_splat: bool
    def __len__(self) -> int: ...
    def get_splat_value(self) -> Attribute: ...
    @staticmethod
    def get_splat(type_: Type, element: Attribute) -> DenseElementsAttr: ...
    @staticmethod
    def get(data: object, *, type: Type | None = None) -> DenseElementsAttr: ...

class DenseIntElementsAttr(DenseElementsAttr): ...

class OpOperand:
    owner: OpView
    operand_number: int

class Value:
    type: Type
    uses: Iterator[OpOperand]
    def set_type(self, type_: Type) -> None: ...
    def replace_all_uses_with(self, other: Value) -> None: ...

class OpResult(Value):
    owner: OpView

class BlockArgument(Value):
    arg_number: int
    def __init__(self, other: Value) -> None: ...

class Block:
    owner: OpView
    arguments: Sequence[Value]
    operations: Sequence[OpView]
    def add_argument(self, type_: Type, location: Location) -> Value: ...

class _Blocks(_Items[Block]):
    def append(self, *argument_types: Type) -> Block: ...

class Region:
    blocks: _Blocks

class _Attributes:
    def __iter__(self) -> Iterator[str]: ...
    def __contains__(self, name: str) -> bool: ...
    def __getitem__(self, name: str) -> Attribute: ...
    def __setitem__(self, name: str, attribute: Attribute) -> None: ...
    def __delitem__(self, name: str) -> None: ...

class OpView:
    operation: Operation

class Operation(OpView):
    name: str
    operands: _Items[Value]
    results: Sequence[Value]
    result: Value
    attributes: _Attributes
    regions: Sequence[Region]
    successors: Sequence[Block]
    location: Location
    block: Block
    parent: Operation | None
    @staticmethod
    def create(
        name: str,
        results: Sequence[Type] = (),
        operands: Sequence[Value] = (),
        attributes: Mapping[str, Attribute] | None = None,
        *,
        regions: int = 0,
    ) -> Operation: ...
    def clone(self, ip: Literal[False] | None = None) -> OpView: ...
    def detach_from_parent(self) -> OpView: ...
    def erase(self) -> None: ...
    def move_before(self, other: Operation) -> None: ...
    def verify(self) -> bool: ...
    def has_trait(self, trait: type) -> bool: ...
    def get_asm(self, *, binary: Literal[True]) -> bytes: ...
    def write_bytecode(self, file: BinaryIO | str) -> None: ...

class Module:
    operation: Operation
    body: Block
    @staticmethod
    def create() -> Module: ...
    @staticmethod
    def parse(text: str | bytes, context: Context | None = None) -> Module: ...
    @staticmethod
    def parseFile(path: str) -> Module: ...

class InsertionPoint(_Scope):
    current: ClassVar[InsertionPoint]
    block: Block
    def insert(self, op: OpView) -> None: ...
    def __init__(self, before_or_inside: Operation | Block) -> None: ...
    @staticmethod
    def at_block_begin(block: Block) -> InsertionPoint: ...

class SymbolTable:
    def __init__(self, op: Operation) -> None: ...
    def __contains__(self, name: str) -> bool: ...
    @staticmethod
    def replace_all_symbol_uses(old_symbol: str, new_symbol: str, from_op: Operation) -> None: ...

class RecursiveMemoryEffectsTrait: ...

class MemoryEffectsOpInterface:
    def __init__(self, op: Operation) -> None: ...
    def get_effects(self) -> list[object]: ...
