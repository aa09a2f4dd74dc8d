"""Keeps the roundings of bf16 arithmetic.

IREE computes bf16 in f32, and within a dispatch it drops the rounding between two ops. A weight
that was folded has been rounded, so one that is widened in a call must be too.
"""

from hoistcheck.ir import builder, mlir
from hoistcheck.ir.mlir import Operation, Value
from hoistcheck.ir.walking import nested_ops

_VERBS = ("addf", "subf", "mulf", "divf", "truncf", "sitofp", "uitofp")
_ROUNDING = frozenset(f"arith.{verb}" for verb in _VERBS)


def rounds(name: str, type_: mlir.Type) -> bool:
    """Does a scalar op of this name and result type round to bf16?"""
    return name in _ROUNDING and str(type_) == "bf16"


def rounded(value: Value) -> Value:
    """Returns the same value by way of its bits, which MLIR cannot see through."""
    short, word = (mlir.IntegerType.get_signless(bits) for bits in (16, 32))
    bits = builder.convert(builder.reinterpret(value, short), word, unsigned=True)
    shift = builder.integer(16, word)
    bits = builder.unsigned_op("shrui", builder.unsigned_op("shli", bits, shift), shift)
    return builder.reinterpret(builder.convert(bits, short), value.type)


def keep_roundings(op: Operation) -> None:
    """Does so for each scalar op inside `op`."""
    for each in list(nested_ops(op)):
        if len(each.results) == 1 and rounds(each.name, each.result.type):
            with mlir.InsertionPoint(each):
                each.result.replace_all_uses_with(rounded(builder.clone(each, {}).result))
