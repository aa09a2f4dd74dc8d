"""The body of a structured op as a term."""

from collections.abc import Callable

from hoistcheck.expr.computable import IN_MEMORY, VECTOR_OPS
from hoistcheck.expr.errors import UnsupportedError
from hoistcheck.expr.terms import Apply, Constant, PushConstant, Term, resize
from hoistcheck.ir import mlir
from hoistcheck.ir.graph import Op
from hoistcheck.ir.mlir import Attribute, Operation
from hoistcheck.ir.walking import attributes_of, number_in

_HINTS = ("fastmath", "overflowFlags")


def type_name(type_: mlir.Type | str) -> str:
    """An index is computed as an i64."""
    return "i64" if str(type_) == "index" else str(type_)


def constant(attribute: Attribute, *, passed: bool) -> Constant:
    number = number_in(attribute)
    if number is None:
        raise UnsupportedError(f"a kernel has no constants of {attribute.type}")
    type_ = type_name(attribute.type)
    kind = PushConstant if passed and number and type_ in ("f32", "i8", "i32", "i64") else Constant
    return kind(str(attribute).partition(" : ")[0], type_, -number if type_ == "i1" else number)


def is_vector_op(op: Op) -> bool:
    types = (each.type.element for each in (*op.operands, *op.results))
    return op.name in VECTOR_OPS and IN_MEMORY.issuperset(types)


def applied(op: Operation, operand: Callable[[int], Term]) -> Term:
    """Returns the term of a scalar op, given those of its operands."""
    if len(op.regions) or len(op.results) != 1 or not op.name.startswith(("arith.", "math.")):
        raise UnsupportedError(f"a kernel cannot compute {op.name}")
    type_, operands = type_name(op.result.type), tuple(map(operand, range(len(op.operands))))
    if op.name in ("arith.index_cast", "arith.index_castui"):
        return resize(operands[0], type_, unsigned=op.name.endswith("ui"))
    exponent = operands[-1].number if isinstance(operands[-1], Constant) else None
    if op.name in ("math.fpowi", "math.powf") and exponent in (2, 3):
        square = Apply("arith.mulf", (operands[0], operands[0]), type_)
        return square if exponent == 2 else Apply("arith.mulf", (square, operands[0]), type_)
    attributes = (f"{k} = {v}" for k, v in attributes_of(op).items() if k not in _HINTS)
    return Apply(op.name, operands, type_, ", ".join(attributes))
