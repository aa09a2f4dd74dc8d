"""IREE's judgements of single ops and types.

They live in C++ interfaces that the Python bindings do not expose (HoistableOpInterface and
HoistableTypeInterface), so they are restated here. A property test compares them with the pass.
"""

from hoistcheck.analysis.records import Reason
from hoistcheck.ir import mlir
from hoistcheck.ir.graph import Node, Op
from hoistcheck.ir.types import ValueType

CONSTANTS = frozenset(
    {
        "arith.constant",
        "complex.constant",
        "flow.tensor.constant",
        "index.constant",
        "stablehlo.constant",
        "tosa.const",
        "ub.poison",
    }
)
RESHAPES = frozenset({"tensor.expand_shape", "tensor.collapse_shape", "flow.tensor.reshape"})

_CONTROL_FLOW = frozenset({"scf.for", "scf.if", "scf.while"})
_NEVER_CONST = frozenset(
    {
        "flow.dispatch.workgroup.count",
        "iree_encoding.set_encoding",
        "linalg.index",
        "linalg.softmax",
        "linalg.winograd_filter_transform",
        "linalg.winograd_input_transform",
        "linalg.winograd_output_transform",
        "linalg.yield",
        "util.optimization_barrier",
    }
)
_NOT_LEAVES = (
    RESHAPES
    | _CONTROL_FLOW
    | {"iree_tensor_ext.bitcast", "linalg.fill", "tensor.empty", "tensor.extract_slice"}
    | {
        f"flow.tensor.{name}"
        for name in ("barrier", "bitcast", "clone", "empty", "slice", "splat", "transfer", "update")
    }
)
_ALWAYS_CONST = (_NOT_LEAVES - _CONTROL_FLOW) | {
    "flow.tensor.encode",
    "linalg.pack",
    "linalg.unpack",
    "tensor.pad",
}


def is_legal_type(type_: ValueType) -> bool:
    """Can a constant expression have this type?"""
    if type_.is_tensor:
        return type_.bits.bit_count() == 1 and type_.bits <= 64
    return type_.bits > 0 and not type_.element.startswith("complex")


def is_eligible(op: Op) -> bool:
    """Is this op constant whenever all its inputs are?"""
    if not op.results or not all(is_legal_type(result.type) for result in op.results):
        return False
    if op.name in _CONTROL_FLOW:
        return all(_is_hoistable(nested) for nested in op.descendants())
    if op.name in _NEVER_CONST or op.name in _ALWAYS_CONST or op.loops:
        return _is_hoistable(op)
    return not any(map(_is_atomic, op.ancestors())) and is_pure(op)


def _is_hoistable(op: Op) -> bool:
    if op.name in _NEVER_CONST:
        return False
    return op.name in _ALWAYS_CONST or bool(op.loops) or is_pure(op)


def _is_atomic(op: Op) -> bool:
    return op.name in _CONTROL_FLOW or bool(op.loops)


def is_pure(op: Op) -> bool:
    """Is this op, with all that it holds, free of memory effects?"""
    for each in (op, *op.descendants()):
        try:
            if mlir.MemoryEffectsOpInterface(each.handle).get_effects():
                return False
        except ValueError:
            if not each.handle.has_trait(mlir.RecursiveMemoryEffectsTrait):
                return False
    return True


def why_not_a_leaf(node: Node) -> Reason | None:
    """Returns why IREE makes no global of this constant value, whatever its size."""
    op, type_ = node.op, node.type
    assert op
    if op.name == "linalg.generic" and _is_bit_extension(op):
        return Reason.BIT_EXTEND_GUARD
    refused = (
        op.name in _NOT_LEAVES
        or (op.name == "linalg.generic" and (_reads_no_tensor(op) or is_broadcast(op)))
        or (type_.bits == 1 if type_.is_tensor else type_.bits % 8 and type_.element[0] != "f")
    )
    return Reason.NOT_A_LEAF if refused else None


def _is_bit_extension(op: Op) -> bool:
    assert op.loops
    if len(op.results) != 1 or op.loops.reductions:
        return False
    types = [node.type for node in op.operands[: op.loops.inputs] if node.type.shape]
    rank = max((len(type_.sizes) for type_ in types), default=0)
    widest = [type_ for type_ in types if len(type_.sizes) == rank]
    result = op.results[0].type
    if not widest or any(t.element.startswith(("index", "complex")) for t in (*widest, result)):
        return False
    costly = any(child.name.startswith("math.") for child in op.children)
    return max(type_.bits for type_ in widest) < result.bits and not costly


def _reads_no_tensor(op: Op) -> bool:
    assert op.loops
    captured = (node for nested in op.descendants() for node in nested.operands)
    read = (*op.operands[: op.loops.inputs], *(node for node in captured if node in op.inputs))
    return not any(node.type.is_tensor for node in read)


def is_broadcast(op: Op) -> bool:
    """Does this structured op repeat its input along new dimensions, and nothing else?"""
    loops = op.loops
    if not loops or not loops.copies or loops.output != tuple(range(loops.count)):
        return False
    dims = [dim for dim in loops.dims[0] if dim is not None]
    return len(loops.dims[0]) == len(dims) < loops.count and dims == sorted(set(dims))


def is_stored_as_bytes(type_: ValueType) -> bool:
    """Does IREE bitcast this sub-byte tensor to i8 when it makes a global of it?"""
    return type_.is_tensor and 1 < type_.bits < 8 and type_.elements * type_.bits % 8 == 0


def is_control_flow(op: Op) -> bool:
    return op.name.startswith("scf.")
