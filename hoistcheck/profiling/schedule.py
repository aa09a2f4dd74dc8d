"""The commands of one call, read from a module's IR at the end of the stream phase.

There, each `stream.cmd.execute` becomes one command buffer, and each command in it still has the
location of the layer that it came from. The IR must be compiled with `EXACT_RANGES`.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from hoistcheck.ir import mlir
from hoistcheck.ir.mlir import Operation, Value
from hoistcheck.ir.names import describe_location
from hoistcheck.ir.types import value_type
from hoistcheck.ir.walking import children, nested_ops, symbol_name
from hoistcheck.profiling.liveness import Memory
from hoistcheck.runtime.estimates import Buffer, estimate_memory

EXACT_RANGES = "--iree-scheduling-optimize-bindings=false"
"""Keeps each binding's own range. That pass runs after scheduling and allocation."""

_EXECUTE = "stream.cmd.execute"
_LOOK_UPS = ("tensor.extract", "iree_linalg_ext.gather")
_SMALL_TABLE = 4096
_READ, _WRITE = 1, 2

_Lookup = Callable[[Value], object]


@dataclass(frozen=True)
class Range:
    """Some bytes of a resource. An offset or a length that depends on the data is None."""

    resource: Hashable
    offset: int | None
    length: int | None


@dataclass(frozen=True, eq=False)
class Command:
    """A dispatch, a copy or a fill."""

    layer: str
    """Empty if the compiler lost it."""
    export: str | None = None
    """None for a copy or a fill."""
    reads: tuple[Range, ...] = ()
    writes: tuple[Range, ...] = ()
    looks_up: bool = False
    """Whether it reads only some elements of a table."""


@dataclass
class Schedule:
    """What a call submits, and how that uses scratch."""

    command_buffers: list[list[Command]] = field(default_factory=list)
    """Those of one pass through the function in order, then those of the branches not taken."""
    steps: dict[Command, int] = field(default_factory=dict)
    """The step of `memory` in which each command of that pass runs."""
    memory: Memory = field(default_factory=Memory)
    sized: bool = True
    """Whether the size of every allocation follows from the inputs' shapes."""


def read_schedule(module: Operation, function: str, shapes: Sequence[tuple[int, ...]]) -> Schedule:
    """Steps through one call with inputs of these shapes."""
    reader = _Reader(module)
    estimate = estimate_memory(module, function, shapes, reader.watch)
    schedule = reader.schedule
    schedule.sized = estimate.scratch_bytes is not None
    schedule.memory.finish()
    for each in (op for op in children(module) if op.name == "util.func"):
        for op in nested_ops(each, frozenset({_EXECUTE})):
            if op.name == _EXECUTE and op not in reader.seen:
                steps = reader.read_steps(op, lambda _: None)
                schedule.command_buffers.append([command for step in steps for command in step])
    return schedule


class _Reader:
    def __init__(self, module: Operation) -> None:
        self.schedule = Schedule()
        self.seen: set[Operation] = set()
        self._looking_up = {
            symbol_name(op)
            for op in children(module)
            if op.name == "stream.executable" and any(map(_is_look_up, nested_ops(op)))
        }

    def watch(self, op: Operation, lookup: _Lookup) -> None:
        memory = self.schedule.memory
        if op.name in ("stream.resource.alloca", "stream.resource.alloc"):
            buffer = lookup(op.results[0])
            assert isinstance(buffer, Buffer)
            transient = str(op.results[0].type) == "!stream.resource<transient>"
            memory.allocate(buffer, buffer.size, describe_location(op.location), transient)
        elif op.name in ("stream.resource.dealloca", "stream.resource.dealloc"):
            memory.release(lookup(op.operands[0]))
        elif op.name == _EXECUTE:
            self.seen.add(op)
            steps = list(self.read_steps(op, lookup))
            self.schedule.command_buffers.append([command for step in steps for command in step])
            for step in steps:
                self._run(step)

    def _run(self, commands: Sequence[Command]) -> None:
        memory = self.schedule.memory
        self.schedule.steps |= dict.fromkeys(commands, memory.begin_step(commands[0].layer))
        for command in commands:
            for each in command.reads:
                memory.read(each.resource, each.offset, each.length, each in command.writes)
        for command in commands:
            for each in command.writes:
                memory.write(each.resource, each.offset, each.length, command.layer)

    def read_steps(self, execute: Operation, lookup: _Lookup) -> Iterator[list[Command]]:
        """Yields the commands between one barrier and the next."""
        captured = dict(zip(execute.regions[0].blocks[0].arguments, execute.operands, strict=False))

        def range_of(resource: Value, *bounds: Value) -> Range:
            outer = captured.get(resource, resource)
            buffer = lookup(outer)
            numbers = (n if isinstance(n := lookup(bound), int) else None for bound in bounds)
            return Range(buffer if isinstance(buffer, Buffer) else outer, *numbers)

        for op in children(execute):
            found = (self._command(each, range_of) for each in (op, *nested_ops(op)))
            if commands := [command for command in found if command]:
                yield commands

    def _command(self, op: Operation, range_of: Callable[..., Range]) -> Command | None:
        layer, operands = describe_location(op.location), list(op.operands)
        if op.name == "stream.cmd.fill":
            target, _, offset, length, _ = operands
            return Command(layer, writes=(range_of(target, offset, length),))
        if op.name == "stream.cmd.copy":
            source, _, source_offset, target, _, target_offset, length = operands
            read = range_of(source, source_offset, length)
            return Command(layer, reads=(read,), writes=(range_of(target, target_offset, length),))
        if op.name != "stream.cmd.dispatch":
            return None
        flags = mlir.ArrayAttr(op.attributes["resource_accesses"])
        accesses = [mlir.IntegerAttr(each).value for each in flags]
        # The operands end with every binding's resource, then their sizes, offsets and lengths.
        count = len(accesses)
        tail = operands[len(operands) - 4 * count :]
        ranges = [range_of(tail[n], tail[2 * count + n], tail[3 * count + n]) for n in range(count)]
        entry_point = mlir.ArrayAttr(op.attributes["entry_points"])[0]
        executable, *_, export = mlir.SymbolRefAttr(entry_point).value
        return Command(
            layer,
            export,
            tuple(each for each, access in zip(ranges, accesses, strict=True) if access & _READ),
            tuple(each for each, access in zip(ranges, accesses, strict=True) if access & _WRITE),
            executable in self._looking_up,
        )


def _is_look_up(op: Operation) -> bool:
    if op.name not in _LOOK_UPS:
        return False
    table = value_type(op.operands[0].type)
    return not table.is_static or table.bytes > _SMALL_TABLE
