"""The bytes and the identity of a constant, by which it is recognised in any stage.

Lowering drops a constant's name and location and may reshape it, but keeps its bytes.
"""

import ctypes
import re
from collections.abc import Callable
from functools import cache

import numpy as np

from hoistcheck.ir import mlir, set_aside
from hoistcheck.ir.mlir import Attribute, Operation
from hoistcheck.ir.mlir_io import compiler_library
from hoistcheck.ir.strings import STRING, unquoted
from hoistcheck.ir.types import value_type
from hoistcheck.support.identities import fingerprint as fingerprint
from hoistcheck.support.identities import parameter_key

VALUE_ATTRIBUTES = ("initial_value", "value", "values", "torch.onnx.value")

# The bindings have no accessors for these two attributes. Their printed form is a name and a type.
_PARAMETER = re.compile(rf"#(?:flow|stream)\.parameter\.named<(?:({STRING})::)?({STRING})")
_RESOURCE = re.compile(rf"dense_resource<({STRING}|[^>]*)>")


def value_of(op: Operation) -> Attribute | None:
    """Returns the value of a constant op or the initial value of a global."""
    return next((op.attributes[name] for name in VALUE_ATTRIBUTES if name in op.attributes), None)


def data_of(op: Operation) -> memoryview | None:
    """Returns the bytes of a constant op or a global, or None for a splat or a parameter.

    A dense attribute gives each sub-byte element a byte, and a resource packs them.
    """
    attribute = value_of(op)
    if attribute is None or not holds_data(attribute):
        return None
    if place := place_of(attribute):
        return memoryview(set_aside.read(place))
    return _blob(op) if resource_name(attribute) else _raw_data(attribute)


def new_value(data: memoryview, type_: mlir.RankedTensorType) -> Attribute:
    """Returns an initial value for a global, with whole-byte elements. `data` can then be freed."""
    data = data.cast("B")
    if place := set_aside.write(data, fingerprint):
        return parameter(set_aside.SCOPE, place.key, type_)
    return mlir.DenseElementsAttr.get(data, type=type_)


def as_dense(op: Operation) -> Attribute:
    """Returns the value of a constant op or a global as an attribute that holds its own bytes."""
    value = value_of(op)
    assert value is not None
    data, type_ = np.frombuffer(data_of(op) or b"", np.uint8), value_type(value.type)
    if len(data) < type_.elements:
        fields = data[:, None] >> np.arange(0, 8, type_.bits, dtype=np.uint8)
        data = fields.reshape(-1)[: type_.elements] & np.uint8((1 << type_.bits) - 1)
    return mlir.DenseElementsAttr.get(data.data, type=value.type)


def parameter(scope: str, key: str, type_: mlir.Type) -> Attribute:
    """Returns the attribute that names a parameter."""
    prefix = f"{mlir.StringAttr.get(scope)}::" if scope else ""
    return Attribute.parse(f"#flow.parameter.named<{prefix}{mlir.StringAttr.get(key)}> : {type_}")


def holds_data(attribute: Attribute) -> bool:
    """Is this a tensor that takes space? A splat takes none."""
    if isinstance(attribute, mlir.DenseElementsAttr):
        return not attribute.is_splat
    return bool(resource_name(attribute) or place_of(attribute))


def parameter_name(attribute: Attribute) -> tuple[str, str] | None:
    """Returns the scope and key of a parameter attribute, unless it stands in for a constant."""
    name = _scope_and_key(attribute)
    return name if name and name[0] != set_aside.SCOPE else None


def place_of(attribute: Attribute) -> set_aside.Place | None:
    """Returns where a constant's bytes are, if they were set aside."""
    name = _scope_and_key(attribute)
    return set_aside.Place.from_key(name[1]) if name and name[0] == set_aside.SCOPE else None


def _scope_and_key(attribute: Attribute) -> tuple[str, str] | None:
    if type(attribute) is not Attribute or not (match := _PARAMETER.match(str(attribute))):
        return None
    return unquoted(match[1] or ""), unquoted(match[2])


def resource_name(attribute: Attribute) -> str | None:
    """Returns the name of a resource attribute's blob."""
    if type(attribute) not in (Attribute, mlir.DenseResourceElementsAttr):
        return None
    match = _RESOURCE.match(str(attribute))
    return unquoted(match[1]) if match else None


def key_of(attribute: Attribute) -> str | None:
    """Returns the identity of a parameter or of a constant that holds data.

    A constant's is a checksum: it finds values that may be equal, and `same_bytes` decides.
    """
    if name := parameter_name(attribute):
        return parameter_key(*name)
    if place := place_of(attribute):
        return place.identity
    if not holds_data(attribute):
        return None
    if resource := resource_name(attribute):
        return f"resource:{resource}"
    return fingerprint(_raw_data(attribute))


def same_bytes(first: Attribute, second: Attribute) -> bool:
    """Do two attributes with one identity hold the same elements, in whatever shapes?"""
    if value_type(first.type).element != value_type(second.type).element:
        return False
    if isinstance(first, mlir.DenseElementsAttr) and isinstance(second, mlir.DenseElementsAttr):
        return first == second or bytes(_raw_data(first)) == bytes(_raw_data(second))
    places = place_of(first), place_of(second)
    if places[0] and places[1] and places[0] != places[1]:
        return set_aside.read(places[0]) == set_aside.read(places[1])
    return places[0] == places[1]


def _blob(op: Operation) -> memoryview | None:
    """The bindings give a blob only in hex after a printed op: a 4-byte alignment, then data."""
    copy = op.clone(ip=False).operation
    text = copy.get_asm(binary=True)
    copy.erase()
    start = text.rfind(b'"0x')
    if start < 0:
        return None
    return memoryview(bytes.fromhex(text[start + 11 : text.rindex(b'"')].decode()))


def _raw_data(attribute: Attribute) -> memoryview:
    """Views a dense attribute's storage. Its own buffer refuses i4, fp8 and bf16."""
    type_ = value_type(attribute.type)
    return _storage(attribute, type_.elements * -(-type_.bits // 8))


def _storage(attribute: Attribute, size: int) -> memoryview:
    get_pointer, get_data = _c_functions()
    address = get_data(get_pointer(attribute._CAPIPtr, b"iree.compiler.ir.Attribute._CAPIPtr"))
    data = (ctypes.c_char * size).from_address(address) if size and address else b""
    return memoryview(data).cast("B")


@cache
def _c_functions() -> tuple[Callable[[object, bytes], int], Callable[[int], int | None]]:
    pointer = ctypes.c_void_p
    unwrap = ctypes.PYFUNCTYPE(pointer, ctypes.py_object, ctypes.c_char_p)
    read = ctypes.CFUNCTYPE(pointer, pointer)
    return (
        unwrap(("PyCapsule_GetPointer", ctypes.pythonapi)),
        read(("mlirDenseElementsAttrGetRawData", compiler_library())),
    )
