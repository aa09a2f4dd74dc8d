"""The innermost loop of every product: a tile of sums in registers, and steps along the depth."""

from collections.abc import Callable, Iterable, Sequence

from hoistcheck.codegen.builder import Number, Value
from hoistcheck.codegen.instructions import Instruction
from hoistcheck.codegen.vectors import Vectors, vector

Row = Callable[[Number], Value]
"""Returns the word that a row of the input has at a step, in every lane."""
Step = tuple[Number, Sequence[Value]]
"""A step along the depth, and a vector of weights for each vector of a row's sums."""


def microkernel(
    code: Vectors,
    instruction: Instruction,
    rows: Sequence[Row],
    bounds: tuple[Number, Number, int],
    steps: Callable[[Value], Iterable[Step]],
    sums: Sequence[Value],
) -> Sequence[Value]:
    """Adds products to a tile's sums, which are given and returned row after row.

    The loop has these `bounds`, and `steps` yields the steps of one of its turns. `sums` may hold
    several tiles. The steps then go to each in turn, so that none waits for the one before.
    """
    with code.loop(*bounds, carried=sums) as loop:
        totals, slot = list(loop.carried), 0
        for step, weights in steps(loop.position):
            for row in rows:
                inputs = row(step)
                for each in weights:
                    totals[slot] = instruction.write(code, inputs, each, totals[slot])
                    slot = (slot + 1) % len(totals)
        loop.yielded = totals
    return loop.results


def word_at(code: Vectors, instruction: Instruction, memory: Value, offset: Number) -> Value:
    """Returns one word of an input in every lane."""
    if instruction.group == 1:
        return code.broadcast(code.load_scalar(memory, offset, instruction.word), code.lanes)
    if instruction.fold > 1:
        floats = code.load(memory, offset, vector(instruction.fold, "f32"))
        return code.shuffle(floats, floats, [lane % instruction.fold for lane in range(code.lanes)])
    parts = code.load(memory, offset, vector(instruction.group, f"i{32 // instruction.group}"))
    return code.broadcast(code.first(code.bitcast(parts, 1, "i32")), code.lanes)
