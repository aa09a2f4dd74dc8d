"""Splits a dispatch into kernels, and shares each kernel's elements among its threads.

A kernel makes one tensor. It computes all else where it is read, except for a reduction that would
then run more than once: that gets a kernel of its own, and goes through scratch.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from math import prod

from hoistcheck.gpu.dispatches import LOAD, STORE, Dispatch, is_tensor
from hoistcheck.gpu.reductions import combiner_of, serial_loops
from hoistcheck.ir import constants
from hoistcheck.ir.loops import Dims, Loops, read_loops
from hoistcheck.ir.mlir import Operation, Value
from hoistcheck.ir.types import shape_of
from hoistcheck.ir.walking import nested_ops
from hoistcheck.lifting.contractions import loops_in

_TILE = 4
_TEAM = 8
"""Each member reads 8 neighbours at a time, so the team reads 64."""
_LEAST_SHARED = 64
"""A shorter reduction stays with one thread."""


@dataclass(eq=False)
class Kernel:
    """The work for one tensor of a dispatch."""

    tensor: Value
    store: Operation | None
    """None if the tensor goes to scratch."""
    reads: dict[Value, None] = field(default_factory=dict)
    """The bindings, constants and tensors in scratch that it loads."""
    reductions: list[tuple[Operation, Loops, Dims]] = field(default_factory=list)
    """Those that run once for each element, with the kernel's dimension for each of their loops."""


@dataclass(frozen=True)
class Schedule:
    tile: tuple[int, ...]
    """The elements that a thread computes, along each dimension."""
    team: int = 1
    """The threads that share each tile's reductions."""


_Reader = tuple[Kernel, Dims | None]
"""A kernel that reads each element of a tensor once, with its own dimension for each of the
tensor's where there is one. With None, it may read an element many times."""


def split(dispatch: Dispatch) -> list[Kernel]:
    """Returns a dispatch's kernels, in the order in which they must run."""
    kernels: list[Kernel] = []
    readers: dict[Value, dict[_Reader, None]] = defaultdict(dict)

    def start(tensor: Value, store: Operation | None) -> _Reader:
        kernels.append(Kernel(tensor, store))
        return kernels[-1], tuple(range(len(shape_of(tensor))))

    for op in reversed(dispatch.ops):
        if op.name == STORE:
            reader = start(op.operands[0], op)
            readers[op.operands[0]][reader] = None
            for scalar in list(op.operands)[2:]:
                readers[scalar][reader[0], None] = None
        loops = read_loops(op)
        for number, result in enumerate(op.results):
            found = list(readers[result])
            reduces = loops and serial_loops(loops, number)
            if reduces and (len(found) > 1 or any(dims is None for _, dims in found)):
                for kernel, _ in found:
                    kernel.reads[result] = None
                found = [start(result, None)]
            for kernel, dims in found:
                for value, along in _read_by(op, loops, number, kernel, dims):
                    readers[value][kernel, along] = None
    return kernels[::-1]


def _read_by(
    op: Operation, loops: Loops | None, number: int, kernel: Kernel, dims: Dims | None
) -> list[tuple[Value, Dims | None]]:
    """Returns what a kernel reads for one result of an op, and notes what that takes."""
    if op.name == LOAD:
        kernel.reads[op.operands[0]] = None
    if op.name == "arith.constant" and constants.holds_data(op.attributes["value"]):
        kernel.reads[op.result] = None
    if op.name == "tensor.dim":
        return []
    read: list[tuple[Value, Dims | None]] = [
        (value, None) for inner in nested_ops(op) for value in inner.operands
    ]
    if not loops:
        return [*((value, None) for value in op.operands), *read]
    output = loops.dims[loops.inputs + number]
    own = dict(zip(output, dims or (), strict=False))
    if dims is not None and None not in dims and serial_loops(loops, number):
        kernel.reductions.append((op, loops, tuple(map(own.get, range(loops.count)))))
    for position, (value, along) in enumerate(zip(op.operands, loops.dims, strict=True)):
        spanned = range(loops.count) if position < loops.inputs else output
        is_once = dims is not None and None not in along and set(along) == set(spanned)
        if any(True for _ in loops.body.arguments[position].uses):
            read.append((value, tuple(map(own.get, along)) if is_once else None))
    return read


def schedule(kernel: Kernel, per_word: int, threads: int) -> Schedule:
    """Returns a kernel's schedule. `per_word` of the elements that it stores share a word."""
    shape, team = shape_of(kernel.tensor), 1
    tile = [1] * len(shape)
    if kernel.reductions:
        op, loops, dims = kernel.reductions[0]
        shared = _shared_dims(op, loops, dims, shape)
        is_windowed = any(None in each for each in loops.dims)
        if len(shared) > 1 or is_windowed:
            for dim in sorted(shared)[-2:]:
                tile[dim] = _TILE if shape[dim] < 0 else min(_TILE, shape[dim])
        elif combiner_of(loops):
            team = _team(op, loops, shape, threads)
    if len(shape) == 1 or (shape and shape[-1] > 0 and not shape[-1] % per_word):
        tile[-1] = max(per_word, tile[-1] - tile[-1] % per_word)
    return Schedule(tuple(max(each, 1) for each in tile), team)


def _shared_dims(op: Operation, loops: Loops, dims: Dims, shape: list[int]) -> set[int]:
    """Returns, for each input, the innermost dimension along which the results share it."""
    found = set()
    for position in range(loops.inputs):
        used = {loop for each in loops.maps[position].results for loop in loops_in(each)}
        free = [d for n, d in enumerate(dims) if d is not None and n not in used and shape[d] != 1]
        if free and is_tensor(op.operands[position]) and used:
            found.add(max(free))
    return found


def _team(op: Operation, loops: Loops, shape: list[int], threads: int) -> int:
    """Threads share a long sum if there are few sums, or if its terms are neighbours."""
    serial, largest = serial_loops(loops), max(loops.dims[: loops.inputs], key=len, default=())
    lengths = {
        loop: size
        for operand, dims in zip(op.operands, loops.dims, strict=True)
        for loop, size in zip(dims, shape_of(operand) if dims else (), strict=True)
        if loop in serial
    }
    if min(lengths.values(), default=0) >= 0 and prod(lengths.values()) < _LEAST_SHARED:
        return 1
    if min(shape, default=0) >= 0 and prod(shape) < threads:
        return threads
    return _TEAM if largest and largest[-1] in serial else 1
