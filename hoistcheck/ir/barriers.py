"""Temporary barriers.

Nothing after a `util.optimization_barrier` is constant, in any of IREE's three hoisting runs, and
nothing is fused across one. A barrier that stayed would cost a wait for the device, so ours carry a
mark and are removed once dispatches are formed.
"""

from hoistcheck.ir import builder, mlir
from hoistcheck.ir.mlir import Operation, Value
from hoistcheck.ir.walking import (
    DISPATCHES,
    nested_ops,
)

BARRIER = "util.optimization_barrier"
_MARK = "hoistcheck.barrier"


def barrier(value: Value) -> Value:
    """Returns `value` behind a marked barrier."""
    return builder.create(BARRIER, value.type, value, **{_MARK: mlir.UnitAttr.get()})


def is_barrier(op: Operation) -> bool:
    """Is this one of ours?"""
    return op.name == BARRIER and _MARK in op.attributes


def remove_barriers(module: Operation) -> None:
    """Removes the marked barriers, and leaves the user's own."""
    ops = nested_ops(module, skip=DISPATCHES)
    for op in list(filter(is_barrier, ops)):
        op.result.replace_all_uses_with(op.operands[0])
        op.erase()
