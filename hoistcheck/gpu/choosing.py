"""Which dispatches get a kernel of ours before IREE has been seen to fail on them."""

from hoistcheck.gpu.buffers import needs_words
from hoistcheck.gpu.dispatches import is_tensor
from hoistcheck.gpu.reductions import serial_loops
from hoistcheck.ir import mlir
from hoistcheck.ir.loops import Loops, read_loops
from hoistcheck.ir.mlir import Operation, Type
from hoistcheck.ir.types import element_bits, element_of, shape_of
from hoistcheck.ir.walking import children, nested_ops
from hoistcheck.toolchain.targets import Gpu

_REGULAR = 16
"""IREE tiles a matmul whose sizes are multiples of this."""


def types_in(dispatch: Operation) -> dict[Type, None]:
    """Returns the types of the numbers in a dispatch. A truth value counts only in a tensor."""
    inside = (value for op in nested_ops(dispatch) for value in op.results)
    found = {value.type: value for value in (*dispatch.operands, *dispatch.results, *inside)}
    numbers = (each for each in found.values() if is_tensor(each) or element_bits(each.type) > 1)
    return dict.fromkeys(map(element_of, numbers))


def is_lacking(type_: Type, gpu: Gpu) -> bool:
    """Would IREE emulate a type for SPIR-V? It then fails, or gives wrong numbers."""
    bits = element_bits(type_)
    if not gpu.is_spirv:
        return False
    if isinstance(type_, mlir.FloatType) and bits != 32:
        has = {"f16": gpu.has_halves and "b16" in gpu.storage, "f64": "fp64" in gpu.compute}
        return not has.get(str(type_), False)
    is_narrow = isinstance(type_, mlir.IntegerType) and bits < 32
    return is_narrow and (bits not in (1, 8, 16) or needs_words(type_, gpu))


def is_doubtful(dispatch: Operation, types: dict[Type, None], gpu: Gpu, *, is_ours: bool) -> bool:
    """Is IREE's SPIR-V for a dispatch not to be trusted, although the target has its types?

    Its other reductions than regular matmuls can exceed the workgroup's memory, and they assume a
    size of subgroup that no one checks. Its remainders can be wrong. A dispatch that
    stock IREE would also see is left to it, unless it comes from our own lowering, as
    `is_ours` says.
    """
    widths = [element_bits(each) for each in types if isinstance(each, mlir.IntegerType)]
    if not gpu.is_spirv or not (is_ours or min(widths, default=32) < 32):
        return False
    if 64 in widths and "int64" not in gpu.compute:
        return True
    if any(op.name in ("arith.remf", "arith.remsi") for op in nested_ops(dispatch)):
        return True
    ops = [(op, read_loops(op)) for op in children(dispatch)]
    return any(
        op.name == "linalg.softmax"
        or (loops and serial_loops(loops) and not _is_regular(op, loops))
        for op, loops in ops
    )


def _is_regular(op: Operation, loops: Loops) -> bool:
    """Is it a matmul or a batch of them, of regular sizes?"""
    if loops.inputs != 2 or len(loops.dims) != 3 or len(loops.reductions) != 1:
        return False
    left, right, output = map(set, loops.dims)
    if None in left | right or len(output - left) != 1 or len(output - right) != 1:
        return False
    batch = left & right & output
    sizes = [
        (size, loop)
        for operand, dims in zip(op.operands, loops.dims, strict=True)
        for size, loop in zip(shape_of(operand) if dims else (), dims, strict=True)
    ]
    return len(batch) < 2 and all(n > 0 and (at in batch or not n % _REGULAR) for n, at in sizes)
