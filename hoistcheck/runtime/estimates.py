"""Load-time and scratch memory, read from a module's IR at the end of the stream phase.

By then every allocation is explicit. The initializers and one call are stepped through, following
only integers and resources. A branch on a run-time value takes its first arm, which for constants
is the one where mapping them succeeds; both arms of an `scf.if` count, and a loop's body once.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hoistcheck.ir import mlir, mlir_io
from hoistcheck.ir.mlir import Block, Operation, Region, Value
from hoistcheck.ir.walking import children, global_of, number_in, ops_in, producer, symbol_name

Shape = tuple[int, ...]
Watch = Callable[[Operation, Callable[[Value], object]], None]
"""Is given each op of a call once it has run, and a way to look up what a value holds."""

_DEEPEST_CALL = 64
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
    "arith.andi": operator.and_,
    "arith.ori": operator.or_,
    "arith.xori": operator.xor,
    "arith.shli": lambda a, b: a << min(b, 64),
    "arith.select": lambda condition, a, b: a if condition else b,
    "util.align": lambda a, b: -(-a // b) * b,
    **dict.fromkeys(("arith.shrui", "arith.shrsi"), operator.rshift),
    **dict.fromkeys(("arith.divui", "arith.divsi", "arith.floordivsi"), operator.floordiv),
    **dict.fromkeys(("arith.ceildivui", "arith.ceildivsi"), lambda a, b: -(-a // b)),
    **dict.fromkeys(("arith.remui", "arith.remsi"), operator.mod),
    **dict.fromkeys(("arith.maxui", "arith.maxsi", "util.range.max"), lambda *all_: max(all_)),
    **dict.fromkeys(("arith.minui", "arith.minsi", "util.range.min"), lambda *all_: min(all_)),
    **dict.fromkeys(
        ("arith.index_cast", "arith.index_castui", "arith.extsi", "arith.extui", "arith.trunci"),
        int,
    ),
}
_ORDERS = (operator.lt, operator.le, operator.gt, operator.ge)
_PREDICATES = (operator.eq, operator.ne, *_ORDERS, *_ORDERS)
_FORWARDING = (
    "stream.resource.subview",
    "stream.tensor.export",
    "stream.timepoint.await",
    "stream.timepoint.barrier",
    "util.assume.int",
    "util.optimization_barrier",
)


@dataclass(frozen=True)
class Estimate:
    """The same figures as a measurement's."""

    load_bytes: int
    scratch_bytes: int | None
    notes: tuple[str, ...] = ()


@dataclass(eq=False)
class Buffer:
    """One allocation."""

    size: int
    is_copy: bool = False
    """Whether it is filled from the module's data or from a parameter."""


def estimate_calls(
    path: Path, label: str, calls: Sequence[tuple[str, Sequence[Shape]]]
) -> list[Estimate]:
    """Estimates each call to the module in a file. With none, it estimates loading alone."""
    with mlir_io.opened(path, label) as module:
        found = [estimate_memory(module, function, shapes) for function, shapes in calls]
        return found or [estimate_memory(module, None, [])]


def estimate_memory(
    module: Operation, function: str | None, shapes: Sequence[Shape], watch: Watch | None = None
) -> Estimate:
    """Estimates what loading keeps, and the peak of a call with inputs of these shapes."""
    top = children(module)
    machine = _Machine(top)
    for op in top:
        if op.name == "util.initializer":
            machine.region(op.regions[0], [])
    kept = {value for value in machine.globals.values() if isinstance(value, Buffer)}
    load = sum(buffer.size for buffer in kept if not buffer.is_copy)
    if function not in machine.functions:
        return Estimate(load, None, ("There is no function to estimate scratch for.",))
    machine.live, machine.peak, machine.unsized = set(), 0, False
    machine.watch = watch
    machine.region(machine.functions[function].regions[0], list(shapes))
    if machine.unsized:
        return Estimate(
            load, None, ("Scratch is unknown, as a size depends on the inputs' values.",)
        )
    loops = "A loop's allocations were counted for one turn."
    return Estimate(load, machine.peak, (loops,) if machine.looped else ())


class _Machine:
    """Steps through IR. A value is an integer, a shape, a buffer, or None if it is unknown."""

    def __init__(self, top: Sequence[Operation]) -> None:
        named = {symbol_name(op): op for op in top if "sym_name" in op.attributes}
        self.functions = {name: op for name, op in named.items() if op.name == "util.func"}
        self.globals: dict[str, Any] = {
            name: _integer(op.attributes["initial_value"])
            for name, op in named.items()
            if op.name == "util.global" and "initial_value" in op.attributes
        }
        self.live: set[Buffer] = set()
        self.peak = 0
        self.unsized = self.looped = False
        self.watch: Watch | None = None
        self._values: dict[Value, Any] = {}
        self._depth = 0

    def region(self, region: Region, arguments: list[Any]) -> list[Any]:
        """Runs a region, and returns the operands of its last op."""
        block, seen = next(iter(region.blocks), None), []
        while block is not None:
            seen.append(block)
            self._bind(block.arguments, arguments)
            *body, last = ops_in(block)
            for op in body:
                self._bind(op.results, self._step(op, self._operands(op)))
                if self.watch:
                    self.watch(op, self._values.get)
            block, arguments = self._branch(last, seen)
        return arguments

    def _operands(self, op: Operation) -> list[Any]:
        return [self._values.get(operand) for operand in op.operands]

    def _bind(self, names: Sequence[Value], values: Sequence[Any]) -> None:
        for index, name in enumerate(names):
            self._values[name] = values[index] if index < len(values) else None

    def _branch(self, op: Operation, seen: list[Block]) -> tuple[Block | None, list[Any]]:
        operands, targets = self._operands(op), list(op.successors)
        if not targets:
            return None, operands
        arms = [(targets[0], operands if op.name == "cf.br" else [])]
        if op.name == "cf.cond_br":
            split = 1 + len(targets[0].arguments)
            arms = [(targets[0], operands[1:split]), (targets[1], operands[split:])]
            arms = arms[::-1] if operands[0] == 0 else arms
        for target, arguments in arms:
            # A loop's header is entered a second time, to leave by its other arm.
            if target not in seen or (len(arms) == 1 and seen.count(target) < 2):
                self.looped |= target in seen
                return target, arguments
        self.looped = True
        return next(((t, a) for t, a in arms if seen.count(t) < 2), (None, []))

    def _step(self, op: Operation, operands: list[Any]) -> Sequence[Any]:
        name = op.name
        if name == "arith.constant":
            return [_integer(op.attributes["value"])]
        if name in _ARITHMETIC or name == "arith.cmpi":
            return [_compute(op, operands)]
        if name in _FORWARDING:
            return operands
        if name == "hal.buffer_view.dim":
            shape, index = operands[0], mlir.IntegerAttr(op.attributes["index"]).value
            return [shape[index] if isinstance(shape, tuple) and index < len(shape) else None]
        if name == "util.global.load":
            return [self.globals.get(global_of(op))]
        if name == "util.global.store":
            self.globals[global_of(op)] = operands[0]
        elif name in ("stream.resource.alloca", "stream.resource.alloc"):
            return [self._allocate(operands[0])]
        elif name in ("stream.resource.dealloca", "stream.resource.dealloc"):
            self.live.discard(operands[0])
        elif name == "stream.file.read" or (name.startswith("stream.") and "parameter." in name):
            for buffer in operands:
                if isinstance(buffer, Buffer):
                    buffer.is_copy = True
        elif name == "util.call":
            return self._call(mlir.FlatSymbolRefAttr(op.attributes["callee"]).value, operands)
        elif name.startswith("scf."):
            return self._control(op, operands)
        return []

    def _allocate(self, size: Any) -> Buffer:
        self.unsized |= not isinstance(size, int)
        buffer = Buffer(max(size, 0) if isinstance(size, int) else 0)
        self.live.add(buffer)
        self.peak = max(self.peak, sum(each.size for each in self.live))
        return buffer

    def _call(self, callee: str, operands: list[Any]) -> list[Any]:
        if callee not in self.functions or self._depth > _DEEPEST_CALL:
            return []
        self._depth += 1
        results = self.region(self.functions[callee].regions[0], operands)
        self._depth -= 1
        return results

    def _control(self, op: Operation, operands: list[Any]) -> list[Any]:
        if op.name in ("scf.for", "scf.while"):
            allocated = set(self.live), self.peak
            if op.name == "scf.for":
                results = self.region(op.regions[0], [operands[0], *operands[3:]])
            else:
                results = self.region(op.regions[1], self.region(op.regions[0], operands)[1:])
            self.looped |= allocated != (self.live, self.peak)
            return results
        regions = list(op.regions)
        if op.name == "scf.if":
            test = producer(op.operands[0])
            mapped = test is not None and test.name == "stream.resource.try_map"
            condition = 1 if mapped else operands[0]
            regions = regions if condition is None else [regions[0 if condition else 1]]
        before, arms = self.live, []
        for region in regions:
            self.live = set(before)
            arms.append((self.region(region, []), self.live))
        results, self.live = max(
            arms, key=lambda arm: sum(each.size for each in arm[1]), default=([], before)
        )
        return results


def _integer(attribute: mlir.Attribute) -> int | None:
    number = number_in(attribute)
    return int(number) if isinstance(number, int) else None


def _compute(op: Operation, operands: list[Any]) -> Any:
    needed = operands[:1] if op.name == "arith.select" else operands
    if not all(isinstance(operand, int) for operand in needed):
        return None
    if op.name == "arith.cmpi":
        return int(_PREDICATES[mlir.IntegerAttr(op.attributes["predicate"]).value](*operands))
    try:
        return _ARITHMETIC[op.name](*operands)
    except (ZeroDivisionError, ValueError):
        return None
