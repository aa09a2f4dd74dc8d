"""The loops of a reduction: how far they are unrolled, and how several threads share them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hoistcheck.gpu.code import Index
from hoistcheck.gpu.scalars import Scalars
from hoistcheck.ir import builder, mlir
from hoistcheck.ir.loops import Loops
from hoistcheck.ir.mlir import Operation, Value
from hoistcheck.ir.walking import producer

_NEUTRAL = {"arith.addf": 0, "arith.addi": 0, "arith.xori": 0, "arith.mulf": 1, "arith.muli": 1}
_IDEMPOTENT = {
    f"arith.{verb}"
    for end in ("max", "min")
    for verb in (f"{end}imumf", f"{end}numf", f"{end}si", f"{end}ui", "andi", "ori")
}
_LARGE_TILE = 8


@dataclass(frozen=True)
class Combiner:
    """The op by which a reduction takes in each term, where the order of the terms is free."""

    op: Operation
    unrounded: tuple[Value, ...]
    """A sum of narrow floats and its products are kept in f32, and rounded once at the end."""


def serial_loops(loops: Loops, result: int = 0) -> list[int]:
    """Returns the loops that run for each element of a result."""
    return [n for n in range(loops.count) if n not in loops.dims[loops.inputs + result]]


def combiner_of(loops: Loops) -> Combiner | None:
    op, total = producer(loops.yielded), loops.body.arguments[len(loops.maps) - 1]
    if len(loops.maps) != loops.inputs + 1 or not op or op.name not in {*_NEUTRAL, *_IDEMPOTENT}:
        return None
    if [use.owner.operation for use in total.uses] != [op]:
        return None
    products = (each for each in map(producer, op.operands) if each and each.name == "arith.mulf")
    return Combiner(op, (op.result, *(each.result for each in products)))


def unrolling(lengths: Sequence[Index], points: int) -> list[int]:
    """Returns how many steps of each loop one turn takes, so that it reads whole words."""
    room, factors = 4 if points >= _LARGE_TILE else 9, []
    for length in reversed(lengths):
        size = length.known or 1
        factor = (
            size if size <= room else next(n for n in (8, 4, 2, 1) if n <= room and not size % n)
        )
        factors.append(factor)
        room = room // factor if factor == length.known else 1
    return factors[::-1]


@dataclass(frozen=True)
class Team:
    """Neighbouring threads that compute the same elements.

    They meet in the workgroup's memory, so nothing depends on the size of the device's subgroups.
    """

    size: int
    thread: Index
    """This one's place in its workgroup."""
    threads: int

    def reduce(
        self,
        scalars: Scalars,
        combiner: Combiner,
        end: Index,
        start: Sequence[Value],
        step: Callable[[Value, Sequence[Value]], Sequence[Value]],
    ) -> list[Value]:
        """Returns the results of a loop, of which each thread takes a share."""
        code = scalars.code
        team, lane = code.divide(self.thread, Index(self.size))
        if (neutral := _NEUTRAL.get(combiner.op.name)) is not None:
            follows = code.compare("ne", code.value(lane), 0)
            start = [code.select(follows, neutral, each) for each in start]
        shares = code.loop(
            [code.value(each) for each in (lane, end, Index(self.size))], start, step
        )
        element = shares[0].type
        space = "#gpu.address_space<workgroup>"
        type_ = mlir.Type.parse(f"memref<{len(shares) * self.threads}x{element}, {space}>")
        segments = mlir.DenseI32ArrayAttr.get([0, 0])
        memory = builder.create("memref.alloc", type_, operandSegmentSizes=segments)
        for number, share in enumerate(shares):
            place = code.value(self.thread + number * self.threads)
            Operation.create("memref.store", operands=[share, memory, place])
        Operation.create("gpu.barrier")

        def shares_of(member: Index) -> list[Value]:
            places = (team * self.size + member + n * self.threads for n in range(len(shares)))
            return [code.op("memref.load", element, memory, code.value(at)) for at in places]

        def take_in(member: Value, totals: Sequence[Value]) -> list[Value]:
            pairs = zip(totals, shares_of(code.index(member)), strict=True)
            return [scalars.operation(combiner.op, pair) for pair in pairs]

        bounds = [code.value(Index(each)) for each in (1, self.size, 1)]
        return code.loop(bounds, shares_of(Index()), take_in)
