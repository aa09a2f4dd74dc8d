"""Keeps MLIR from folding a cast of a whole constant tensor before a policy has seen it."""

from collections.abc import Sequence

from hoistcheck.ir import builder, mlir
from hoistcheck.ir.mlir import Operation, Value
from hoistcheck.ir.types import element_of, value_type
from hoistcheck.ir.walking import DISPATCHES, attributes_of, nested_ops

_CASTS = frozenset(f"arith.{name}" for name in ("extf", "extsi", "extui", "sitofp", "uitofp"))
_LEAST_BYTES = 256


def guard_casts(module: Operation) -> bool:
    """Makes each such cast that widens a structured op. Returns whether there was one."""
    constant: set[Value] = set()
    casts = []
    for op in nested_ops(module, skip=DISPATCHES | {"linalg.generic"}):
        if constant.issuperset(op.operands):
            constant.update(op.results)
            if op.name in _CASTS and _widens_tensor(op):
                casts.append(op)
    for op in casts:
        _make_structured(op)
    return bool(casts)


def _widens_tensor(op: Operation) -> bool:
    source, result = value_type(op.operands[0].type), value_type(op.result.type)
    return result.is_static and result.bytes > max(source.bytes, _LEAST_BYTES)


def _make_structured(op: Operation) -> None:
    element, sizes = element_of(op.result), value_type(op.result.type).sizes

    def cast(arguments: Sequence[Value]) -> Value:
        return builder.create(op.name, element, arguments[0], **attributes_of(op))

    loops = range(len(sizes))
    with mlir.InsertionPoint(op), op.location:
        output = builder.empty(sizes, element), loops
        result = builder.generic([(op.operands[0], loops)], output, len(sizes), cast)
    op.result.replace_all_uses_with(result)
    op.erase()
