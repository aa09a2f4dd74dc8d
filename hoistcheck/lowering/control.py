"""Functions, branches and loops. Sizes are followed into them, and out again.

A tensor enters or leaves a branch or a loop as a buffer, beside its sizes. IREE would pack several
tensors into one buffer and pass their offsets along. It finds no range for an offset that follows a
dynamic size, and where two paths meet it then takes the other path's offset for both.

One byte does cross as a tensor, the token. IREE's pass that makes each run of dispatches wait for
all its inputs skips a branch or a loop that has no tensor among its results. A later pattern then
has a run in there wait for the constants instead of the run before it, which is deleted as dead.
"""

import hashlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from hoistcheck.lowering import sizes, tensors
from hoistcheck.lowering.elements import F64, Element
from hoistcheck.lowering.errors import MisfitError, UnsupportedError
from hoistcheck.lowering.program import Block, current, quoted
from hoistcheck.lowering.readback import report_faults
from hoistcheck.lowering.sizes import Size
from hoistcheck.lowering.tensors import Shape, Tensor

_BUFFER, _TOKEN = "!hal.buffer", "tensor<1xi8>"


@dataclass(frozen=True)
class Port:
    """An input of a function. Each dynamic size is a symbol of its own."""

    element: Element
    shape: Shape
    is_consumed: bool = False
    """Whether the function may write to the caller's buffer."""


@dataclass
class Function:
    """A function that is being written. Set `results` before its context ends."""

    arguments: list[Tensor]
    results: Sequence[Tensor] = ()


@contextmanager
def function(name: str | None, ports: Sequence[Port] = ()) -> Iterator[Function]:
    """Writes a public function, or with no name, what runs when the module is loaded."""
    program = current()
    outer, program.preamble = program.preamble, Block()
    with program.inside(Block()) as block:
        arguments = [Tensor(port.element, port.shape, program.fresh()) for port in ports]
        parameters = [
            f"{each.name}: {each.type}" + (" {iree.abi.consume}" if port.is_consumed else "")
            for each, port in zip(arguments, ports, strict=True)
        ]
        for each in arguments:
            program.has_doubles |= each.element == F64
            for axis, size in enumerate(each.shape):
                if not isinstance(size, int):
                    text = f"tensor.dim {each.name}, {program.index(axis)} : {each.type}"
                    program.bind(size, program.on_host(text))
        program.foresee(name)
        yield (written := Function(arguments))
        program.look_back(name)
        _end("util.return", [(each.value, each.type) for each in written.results])
        header = "util.initializer"
        if name is not None:
            types = ", ".join(each.type for each in written.results)
            header = f"util.func public @{quoted(name)}({', '.join(parameters)}) -> ({types})"
    text = f"{header} {{\n{program.preamble.text()}\n{block.text()}\n}} loc(unknown)"
    program.definitions[object()], program.preamble = text, outer


def _end(terminator: str, operands: Sequence[tuple[str, str]]) -> None:
    """Ends the current block with some values, each beside its type."""
    report_faults()
    values, types = (", ".join(each[side] for each in operands) for side in (0, 1))
    current().emit(f"{terminator} {values} : {types}" if operands else terminator, 0)


def _handed_over(
    given: Sequence[Tensor], shapes: Sequence[Shape], since: int
) -> list[tuple[str, str]]:
    """Returns each tensor's buffer, and then its sizes wherever its other shape has a new one."""
    program, values = current(), []
    for x, shape in zip(given, shapes, strict=True):
        (buffer,) = program.emit(f"hal.tensor.export {x.value} : {x.sized_type} -> {_BUFFER}")
        values.append((buffer, _BUFFER))
        pairs = zip(x.shape, shape, strict=True)
        values += [(program.index(own), "index") for own, size in pairs if _is_new(size, since)]
    return values


def _token() -> tuple[str, str]:
    """It goes first. IREE crashes if a tensor changes its place on the way through a loop."""
    return _kept(current().emit(f"flow.tensor.empty : {_TOKEN}")[0]), _TOKEN


def _kept(token: str) -> str:
    return current().emit(f"util.optimization_barrier {token} : {_TOKEN}")[0]


def _taken_over(
    names: Iterator[str], elements: Sequence[Element], shapes: Sequence[Shape], since: int
) -> list[Tensor]:
    """Makes tensors of what was handed over, and gives each new symbol its value."""
    program, found = current(), []
    program.block.cut()
    for element, shape in zip(elements, shapes, strict=True):
        buffer = next(names)
        for size in shape:
            if _is_new(size, since):
                program.bind(size, next(names))
        type_ = tensors.result("", element, shape).sized_type
        (name,) = program.emit(f"hal.tensor.import {buffer} : {_BUFFER} -> {type_}")
        found.append(tensors.result(name, element, shape))
    return found


def _is_new(size: Size, since: int) -> bool:
    return any(symbol.serial >= since for symbol in sizes.symbols_in(size))


@dataclass(frozen=True)
class Arm:
    """One branch, written but not yet placed."""

    block: Block
    results: Sequence[Tensor]


def arm(condition: Size, write: Callable[[], Sequence[Tensor]], key: Hashable) -> Arm:
    """Writes what happens if a condition holds. `key` tells it from the model's other branches."""
    program = current()
    report_faults()
    with program.inside(program.nested()) as block:
        block.facts.learn(condition)
        program.foresee(key)
        results = write()
        program.look_back(key)
    return Arm(block, results)


def branch(condition: Size, first: Arm, second: Arm, since: int) -> list[Tensor]:
    """Runs `first` if the condition holds, or else `second`. Their results must agree in rank.

    `since` is `sizes.next_serial()` from before the arms were written.
    """
    program, arms = current(), (first, second)
    pairs = list(zip(first.results, second.results, strict=True))
    for a, b in pairs:
        if a.element != b.element:
            raise MisfitError(f"its branches give {a.element} and {b.element}")

    def common(a: Size, b: Size) -> Size:
        inside = first.block.facts.resolved(a), second.block.facts.resolved(b)
        for size in (*inside, a, b):
            seen = tuple(each.block.facts.resolved(size) for each in arms)
            if seen == inside and not _is_new(size, since):
                return sizes.resolved(size)
        return sizes.new_symbol(f"a size that {program.subject} gives")

    shapes = [tuple(map(common, a.given_shape, b.given_shape)) for a, b in pairs]
    for each in arms:
        with program.inside(each.block):
            results = _handed_over(each.results, shapes, since)
            _end("scf.yield", yielded := [_token(), *results])
    token, *names = program.emit(
        f"scf.if {program.truth(condition)} -> ({', '.join(type_ for _, type_ in yielded)}) "
        f"{{\n{first.block.text()}\n}} else {{\n{second.block.text()}\n}}",
        len(yielded),
    )
    _kept(token)
    taken = _taken_over(iter(names), [a.element for a, _ in pairs], shapes, since)
    return [
        _either(condition, a, b, since) or found for (a, b), found in zip(pairs, taken, strict=True)
    ]


def _either(condition: Size, first: Tensor, second: Tensor, since: int) -> Tensor | None:
    """Sizes that both branches know stay known."""
    a, b = first.known, second.known
    if a is None or b is None or a.shape != b.shape or first.element not in tensors.SIZE_ELEMENTS:
        return None
    a, b = tensors.as_objects(a), tensors.as_objects(b)
    if any(_is_new(size, since) for size in (*a.flat, *b.flat)):
        return None
    chosen = tensors.map_objects(lambda x, y: sizes.select(condition, x, y), a, b)
    return tensors.constant(chosen, first.element)


Step = Callable[[Size, Sequence[Tensor]], tuple[Size, Sequence[Tensor]]]
"""Takes the iteration's number and the states. Returns whether to go on, and the new states."""


def repeat(most: Size | None, going: Size, states: Sequence[Tensor], step: Step) -> list[Tensor]:
    """Runs `step` until it says to stop, at `most` times, and not at all unless `going`.

    A size that a step changes is taken to be anything, and the step is then written again.
    """
    program, changing = current(), set[tuple[int, int]]()
    if (most is not None and sizes.at_least(0, most) == 1) or going == 0:
        return list(states)
    if most == 1 and going == 1:
        # IREE would unroll it too, and then lose count of the sizes that have become fixed.
        _changed(states, only := step(0, states)[1])
        return list(only)
    report_faults()
    elements = [each.element for each in states]

    def fresh_shapes() -> list[Shape]:
        description = f"a size that {program.subject} changes"
        return [
            tuple(
                sizes.new_symbol(description) if (n, axis) in changing else size
                for axis, size in enumerate(each.shape)
            )
            for n, each in enumerate(states)
        ]

    while True:
        since, shapes = sizes.next_serial(), fresh_shapes()
        counter = program.fresh()
        names = [program.fresh() for _ in range(len(states) + len(changing))]
        with program.inside(program.nested()) as block:
            number = sizes.new_symbol(f"the iteration of {program.subject}")
            program.bind(number, counter)
            if most is not None:
                block.facts.learn(sizes.at_least(most, number + 1))
            before = _taken_over(iter(names), elements, shapes, since)
            again, after = step(number, before)
            changed = _changed(before, after) - changing
            if not changed:
                is_counted = most is not None and going == 1 and sizes.resolved(again) == 1
                numbers = [(program.index(each), "index") for each in (number + 1, again)]
                leaving = numbers * (not is_counted) + _handed_over(after, shapes, since)
                _end("scf.yield", [_token(), *leaving])
                break
        changing |= changed
    entering = _handed_over(states, shapes, since)
    if not is_counted:
        names = [counter, program.fresh(), *names]
        entering = [*((program.index(each), "index") for each in (0, going)), *entering]
    names, entering = [program.fresh(), *names], [_token(), *entering]
    starts, types = ([each[side] for each in entering] for side in (0, 1))
    if most is not None and is_counted:
        carried = ", ".join(f"{name} = {start}" for name, start in zip(names, starts, strict=True))
        first, last, one = map(program.index, (0, most, 1))
        header = f"scf.for {counter} = {first} to {last} step {one}"
        text = f"{header} iter_args({carried}) -> ({', '.join(types)}) {{\n{block.text()}\n}}"
        token, *results = program.emit(text, len(types))
    else:
        token, _, _, *results = _while(most, names, starts, types, block)
    _kept(token)
    return _taken_over(iter(results), elements, fresh_shapes(), since)


def _while(
    most: Size | None,
    names: Sequence[str],
    starts: Sequence[str],
    types: Sequence[str],
    body: Block,
) -> list[str]:
    """It carries the token, the iteration's number and whether to go on, and then the states."""
    program, every = current(), ", ".join(types)
    tested = [program.fresh() for _ in starts]
    wanted, inside, both = (program.fresh() for _ in range(3))
    limit = program.index(2**62 if most is None else most)
    parameters = [f"{name}: {type_}" for name, type_ in zip(names, types, strict=True)]
    carried = ", ".join(f"{name} = {start}" for name, start in zip(tested, starts, strict=True))
    lines = [
        f"scf.while ({carried}) : ({every}) -> ({every}) {{",
        f"{wanted} = arith.cmpi ne, {tested[2]}, {program.index(0)} : index",
        f"{inside} = arith.cmpi slt, {tested[1]}, {limit} : index",
        f"{both} = arith.andi {wanted}, {inside} : i1",
        f"scf.condition({both}) {', '.join(tested)} : {every}",
        f"}} do {{\n^bb0({', '.join(parameters)}):\n{body.text()}\n}}",
    ]
    return program.emit("\n".join(lines), len(starts))


def _changed(before: Sequence[Tensor], after: Sequence[Tensor]) -> set[tuple[int, int]]:
    changed = set()
    for number, (old, new) in enumerate(zip(before, after, strict=True)):
        if old.element != new.element:
            raise MisfitError(f"a state goes from {old.element} to {new.element}")
        if old.rank != new.rank:
            raise UnsupportedError(f"a state goes from {old.rank} dimensions to {new.rank}")
        changed |= {
            (number, axis) for axis in range(old.rank) if old.shape[axis] != new.shape[axis]
        }
    return changed


def load(variable: str, element: Element, shape: Shape) -> Tensor:
    """Reads a variable, which lasts from one call to the next and starts as zeros."""
    type_ = _declared(variable, element, shape)
    (name,) = current().emit(f"util.global.load @{quoted(variable)} : {type_}")
    return tensors.result(name, element, shape)


def store(variable: str, x: Tensor) -> None:
    type_ = _declared(variable, x.element, x.shape)
    current().emit(f"util.global.store {x.value}, @{quoted(variable)} : {type_}", 0)


def _declared(variable: str, element: Element, shape: Shape) -> str:
    program, type_ = current(), tensors.tensor_type(shape, element)
    if not tensors.is_fixed(shape):
        raise UnsupportedError("its variable has a dynamic size")
    zeros = f"dense<{'0.0' if element.is_float else '0'}> : {type_}"
    text = f"util.global private mutable @{quoted(variable)} = {zeros} {program.location(variable)}"
    if program.definitions.setdefault(("variable", variable), text) != text:
        raise UnsupportedError("its variable changes its shape or type")
    return type_


def call(
    text: str, operands: Sequence[Tensor], results: Sequence[tuple[Element, Shape, str]]
) -> list[Tensor]:
    """Calls a function that is given as MLIR, in which it and its helpers are named `@self`.

    Each result has its element type and shape, and the type that the function declares.
    """
    program, found = current(), []
    name = f"@hoistcheck_{hashlib.sha256(text.encode()).hexdigest()[:8]}"
    program.definitions.setdefault(name, text.replace("@self", name))
    values, types = ", ".join(x.value for x in operands), ", ".join(x.type for x in operands)
    text = f"util.call {name}({values}) : ({types}) -> ({', '.join(each[2] for each in results)})"
    for value, (element, shape, declared) in zip(
        program.emit(text, len(results)), results, strict=True
    ):
        wanted = tensors.tensor_type(tuple(map(sizes.resolved, shape)), element)
        (cast,) = program.emit(f"tensor.cast {value} : {declared} to {wanted}")
        found.append(tensors.result(cast, element, shape))
    return found
