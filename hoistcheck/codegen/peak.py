"""Kernels that do nothing but multiply and add in registers, or read memory."""

from collections.abc import Sequence
from functools import partial, reduce

from hoistcheck.codegen.builder import Value
from hoistcheck.codegen.executable import GROUP, Executable, make_executable, render
from hoistcheck.codegen.instruction_sets import InstructionSet
from hoistcheck.codegen.instructions import Instruction
from hoistcheck.codegen.vectors import Vectors, vector
from hoistcheck.expr.indices import Size
from hoistcheck.expr.terms import Argument, Buffer

PRODUCTS = 3 << 25
"""The words that a dispatch named `f32` or `i32` multiplies."""
READ_BYTES = 1 << 24
"""What one named `read` reads, which is short enough for some to run without an interruption."""

_GROUPS, _PARTS, _LINE = 64, 16, 16
_DATA = Buffer("f32", Size(_PARTS * READ_BYTES // 4))
"""256 MiB, to exceed the caches."""


def peak_module(isa: InstructionSet, instructions: Sequence[Instruction]) -> str:
    """Returns a module whose function `main` takes the number 1, and calls all the kernels."""
    return render(
        "peak",
        readers=[_reading(isa, streams) for streams in (1, 4)],
        multipliers=[_multiplying(isa, instruction) for instruction in instructions],
        data=f"tensor<{_DATA.size.factor}xf32>",
        sums=f"tensor<{_GROUPS * _LINE}xf32>",
        parts=_PARTS,
    )


def _multiplying(isa: InstructionSet, instruction: Instruction) -> Executable:
    """The sum is a factor too, or LLVM would take an integer product out of the loop."""
    code, count = Vectors(isa), 24 if len(isa.registers) > 16 else 12
    data, floats = code.signature[_DATA], vector(isa.lanes, "f32")
    read = (code.read(data, n * isa.lanes, floats) for n in range(count))
    starts = [code.bitcast(each, isa.lanes, instruction.word) for each in read]
    with code.loop(0, PRODUCTS // (_GROUPS * count * isa.lanes), carried=starts) as loop:
        loop.yielded = [instruction.write(code, each, starts[0], each) for each in loop.carried]
    sums = [code.bitcast(each, isa.lanes, "f32") for each in loop.results]
    return _storing(instruction.word, code, sums)


def _reading(isa: InstructionSet, streams: int) -> Executable:
    code, length = Vectors(isa), READ_BYTES // 4 // _GROUPS // streams
    data, part = code.signature[_DATA], code.signature[Argument("index")]
    first = code.mul(code.add(code.mul(part, _GROUPS), GROUP), streams * length)
    with code.loop(0, length, _LINE, [code.zeros(_LINE, "f32")] * streams) as loop:
        totals = loop.yielded = list(loop.carried)
        for stream, total in enumerate(totals):
            offset = code.add(first, stream * length, loop.position)
            code.prefetch(data, code.add(offset, 512))
            totals[stream] = code.apply("arith.addf", total, code.load(data, offset, total.type))
    return _storing("read", code, loop.results)


def _storing(name: str, code: Vectors, sums: Sequence[Value]) -> Executable:
    output = Buffer("f32", Size(_GROUPS * _LINE))
    total = reduce(partial(code.apply, "arith.addf"), sums)
    code.store(total, code.signature[output], code.mul(GROUP, _LINE))
    return make_executable(name, code, [output], lambda _: _GROUPS)
