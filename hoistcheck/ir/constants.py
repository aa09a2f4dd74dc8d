"""The identity of a constant, which lets it be recognised in any stage of a compilation.

Lowering drops a constant's name and location and may reshape it, but keeps its bytes.
"""

import ctypes
import json
import re
import zlib
from collections.abc import Callable
from functools import cache

from hoistcheck.ir import mlir
from hoistcheck.ir.mlir import Attribute, Operation
from hoistcheck.ir.mlir_io import compiler_library
from hoistcheck.ir.types import value_type

_STRING = r'"(?:[^"\\]|\\.)*"'
# The bindings have no accessors for these two attributes. Their printed form is a name and a type.
_PARAMETER = re.compile(rf"#(?:flow|stream)\.parameter\.named<(?:({_STRING})::)?({_STRING})")
_RESOURCE = re.compile(rf"dense_resource<({_STRING}|[^>]*)>")


def holds_data(attribute: Attribute) -> bool:
    """Is this a tensor that takes space? A splat takes none."""
    if isinstance(attribute, mlir.DenseElementsAttr):
        return not attribute.is_splat
    return resource_name(attribute) is not None


def parameter_name(attribute: Attribute) -> tuple[str, str] | None:
    """Returns the scope and key of a parameter attribute."""
    if type(attribute) is not mlir.Attribute or not (match := _PARAMETER.match(str(attribute))):
        return None
    return _unquoted(match[1] or '""'), _unquoted(match[2])


def resource_name(attribute: Attribute) -> str | None:
    """Returns the name of a resource attribute's blob."""
    if type(attribute) not in (mlir.Attribute, mlir.DenseResourceElementsAttr):
        return None
    match = _RESOURCE.match(str(attribute))
    return _unquoted(match[1]) if match else None


def key_of(attribute: Attribute) -> str | None:
    """Returns the identity of a parameter or of a constant that holds data."""
    if parameter := parameter_name(attribute):
        return parameter_key(*parameter)
    if not holds_data(attribute):
        return None
    if resource := resource_name(attribute):
        return f"resource:{resource}"
    return fingerprint(_raw_data(attribute))


def parameter_key(scope: str, key: str) -> str:
    """Returns the identity of a parameter."""
    return "parameter:" + json.dumps([scope, key], ensure_ascii=False)


def fingerprint(data: bytes | memoryview) -> str:
    """Returns the identity of a constant with these bytes."""
    return f"data:{len(data)}:{zlib.crc32(data):08x}{zlib.adler32(data):08x}"


def resource_fingerprint(op: Operation) -> str | None:
    """Returns the identity that an op's resource will have if lowering makes it a dense constant.

    The bindings give a blob only as the hex string that follows a printed op: an alignment of
    four bytes, then the data.
    """
    copy = op.clone(ip=False).operation
    text = copy.get_asm(binary=True)
    copy.erase()
    start = text.rfind(b'"0x')
    if start < 0:
        return None
    return fingerprint(bytes.fromhex(text[start + 11 : text.rindex(b'"')].decode()))


def _unquoted(text: str) -> str:
    if not text.startswith('"'):
        return text
    return mlir.StringAttr(Attribute.parse(text)).value_bytes.decode(errors="replace")


def _raw_data(attribute: Attribute) -> memoryview:
    """Views a dense attribute's storage. Its own buffer refuses i4, fp8 and bf16."""
    type_ = value_type(attribute.type)
    get_pointer, get_data = _c_functions()
    address = get_data(get_pointer(attribute._CAPIPtr, b"iree.compiler.ir.Attribute._CAPIPtr"))
    # Older releases of MLIR pack i1 into bits, so only that much is certain to be there.
    size = (type_.elements + 7) // 8 if type_.bits == 1 else type_.elements * -(-type_.bits // 8)
    return memoryview((ctypes.c_char * size).from_address(address) if size and address else b"")


@cache
def _c_functions() -> tuple[Callable[[object, bytes], int], Callable[[int], int | None]]:
    pointer = ctypes.c_void_p
    unwrap = ctypes.PYFUNCTYPE(pointer, ctypes.py_object, ctypes.c_char_p)
    read = ctypes.CFUNCTYPE(pointer, pointer)
    return (
        unwrap(("PyCapsule_GetPointer", ctypes.pythonapi)),
        read(("mlirDenseElementsAttrGetRawData", compiler_library())),
    )
