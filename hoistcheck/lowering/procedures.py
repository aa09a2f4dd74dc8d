"""Dispatches that are plain loops over flat buffers, for work in which a step needs the last.

A procedure has a workgroup for each of its independent rows.
"""

import hashlib
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from hoistcheck.lowering import scalars, sizes, tensors
from hoistcheck.lowering.elements import I64, INDEX, Element
from hoistcheck.lowering.program import current
from hoistcheck.lowering.scalars import Body, Operand, Scalar, converted
from hoistcheck.lowering.sizes import Size
from hoistcheck.lowering.tensors import Tensor

MARK = "hoistcheck.procedure"
"""The attribute of a procedure's executable, by which `gpu/` knows it."""

_OWN_NAME = "@procedure"


@dataclass(frozen=True)
class Buffer:
    """A tensor's elements in a row. Bounds are for the procedure to keep."""

    name: str
    element: Element
    type: str

    def __getitem__(self, place: Operand) -> Scalar:
        dialect, access = self._access(place)
        return Scalar(self.element, scalars.body().emit(f"{dialect}.load {access}"))

    def __setitem__(self, place: Operand, element: Operand) -> None:
        (dialect, access), value = self._access(place), Scalar(self.element).like(element).value
        scalars.body().lines.append(f"{dialect}.store {value}, {access}")

    def _access(self, place: Operand) -> tuple[str, str]:
        body, access = (
            scalars.body(),
            f"{self.name}[{scalars.index(0).like(place).value}] : {self.type}",
        )
        return (
            ("vector", f"{access}, {body.type(self.element)}")
            if body.lanes > 1
            else ("memref", access)
        )


@dataclass(frozen=True)
class Variable:
    """A scalar on the stack."""

    cell: Buffer
    element: Element

    def get(self) -> Scalar:
        held = self.cell[0]
        return converted("index_cast", held, INDEX) if self.element == INDEX else held

    def set(self, value: Operand) -> None:
        scalar = Scalar(self.element).like(value)
        self.cell[0] = converted("index_cast", scalar, I64) if self.element == INDEX else scalar


@dataclass
class Procedure(Body):
    """One dispatch. After `writing` has ended, `results` holds its outputs."""

    results: list[Tensor] = field(default_factory=list)
    _start: list[str] = field(default_factory=list)
    _sizes: dict[Size, str] = field(default_factory=dict)
    _inputs: list[tuple[str, Tensor]] = field(default_factory=list)
    _outputs: list[tuple[str, Tensor, bool]] = field(default_factory=list)

    def index(self, size: Size) -> str:
        return self._sizes.setdefault(size, current().fresh())

    def input(self, x: Tensor) -> Buffer:
        self._inputs.append((binding := current().fresh(), x))
        return self._bound(binding, x)

    def output(self, shape: Sequence[Size], element: Element) -> Buffer:
        """Adds a result, every element of which the procedure must write."""
        tensors.require_room(shape)
        like = tensors.result("", element, shape)
        self._outputs.append((binding := current().fresh(), like, False))
        return self._bound(binding, like)

    def updated(self, x: Tensor) -> Buffer:
        """Adds a result that starts as a tensor, which must be `owned`."""
        buffer = self.input(x)
        self._outputs.append((self._inputs[-1][0], x, True))
        return buffer

    def variable(self, start: Scalar) -> Variable:
        """IREE crashes on a stack buffer of indices, so an index is kept as an integer."""
        held = I64 if start.element == INDEX else start.element
        cell = Buffer(current().fresh(), held, f"memref<{self.lanes}x{held.mlir}>")
        self._start.append(f"{cell.name} = memref.alloca() : {cell.type}")
        (variable := Variable(cell, start.element)).set(start)
        return variable

    @contextmanager
    def vectors(self, lanes: int) -> Iterator[None]:
        """Within this context, a load or a store covers so many neighbours."""
        before, self.lanes = self.lanes, lanes
        yield
        self.lanes = before

    def spread(self, buffer: Buffer, place: Operand) -> Scalar:
        """Reads one element into every lane."""
        with self.vectors(1):
            x = buffer[place]
        text = f"vector.broadcast {x.value} : {x.element.mlir} to {x.type}"
        return Scalar(x.element, self.emit(text)) if self.lanes > 1 else x

    def multiply_add(self, a: Scalar, b: Scalar, c: Scalar) -> Scalar:
        """It is one instruction where the CPU has that."""
        if self.lanes == 1:
            return a * b + c
        return Scalar(
            a.element, self.emit(f"vector.fma {a.value}, {b.value}, {c.value} : {a.type}")
        )

    @contextmanager
    def each(self, end: Operand, start: Operand = 0) -> Iterator[Scalar]:
        first, last, one = (scalars.index(0).like(each).value for each in (start, end, 1))
        counter = Scalar(INDEX, current().fresh())
        self.lines.append(f"scf.for {counter.name} = {first} to {last} step {one} {{")
        yield counter
        self.lines.append("}")

    @contextmanager
    def when(self, condition: Scalar) -> Iterator[None]:
        self.lines.append(f"scf.if {condition.value} {{")
        yield
        self.lines.append("}")

    @contextmanager
    def until_zero(self, going: Variable) -> Iterator[None]:
        self.lines.append("scf.while : () -> () {")
        self.lines += [f"scf.condition({going.get().differs(0).value})", "} do {"]
        yield
        self.lines += ["scf.yield", "}"]

    def _bound(self, binding: str, x: Tensor) -> Buffer:
        type_ = f"memref<?x{x.element.mlir}, strided<[1], offset: ?>>"
        origin, count = scalars.index(0).value, scalars.index(x.count).value
        text = f"stream.binding.subspan {binding}[{origin}] : !stream.binding -> {type_}{{{count}}}"
        return Buffer(self.emit(text), x.element, type_)

    def dispatch(self, stem: str, rows: Size) -> None:
        program = current()
        parameters = [f"{binding}: !stream.binding" for binding, _ in self._inputs]
        parameters += [f"{name}: index" for name in self._sizes.values()]
        parameters += [f"{name}: !stream.binding" for name, _, tied in self._outputs if not tied]
        name = _define(stem, ", ".join(parameters), [*self._start, *self.lines])
        values = {binding: x.value for binding, x in self._inputs}
        operands = [*values.values(), *map(program.index, self._sizes)]
        types = [*(x.sized_type for _, x in self._inputs), *["index"] * len(self._sizes)]
        results = [
            f"{values[binding]} as {x.sized_type}" if tied else x.sized_type
            for binding, x, tied in self._outputs
        ]
        names = program.emit(
            f"flow.dispatch {name}::{name}[{program.index(rows)}]({', '.join(operands)})"
            f" : ({', '.join(types)}) -> ({', '.join(results)})",
            len(results),
        )
        for value, (_, like, _) in zip(names, self._outputs, strict=True):
            self.results.append(tensors.result(value, like.element, like.shape))


@contextmanager
def writing(stem: str, rows: Size = 1) -> Iterator[tuple[Procedure, Scalar]]:
    """Yields a new procedure and its row. No buffer may be always empty, or hold truth values."""
    procedure = Procedure()
    with scalars.within(procedure):
        yield procedure, Scalar(INDEX, procedure.emit("stream.dispatch.workgroup.id[0] : index"))
    procedure.dispatch(stem, sizes.resolved(rows))


def _define(stem: str, parameters: str, lines: Sequence[str]) -> str:
    """Values are numbered afresh, so that equal procedures have equal text and are defined once."""
    mark = "" if current().is_for_cpu else f" attributes {{{MARK}}}"
    text = "\n".join(
        [
            f"stream.executable private {_OWN_NAME}{mark} {{",
            f"stream.executable.export public {_OWN_NAME}",
            "workgroups(%rows: index) -> (index, index, index) {",
            "%one = arith.constant 1 : index",
            "stream.return %rows, %one, %one : index, index, index",
            "}",
            f"builtin.module {{ func.func {_OWN_NAME}({parameters}) {{",
            *(line.removesuffix(current().location()) for line in lines),
            "return",
            "} } }",
        ]
    )
    numbers: dict[str, str] = {}
    text = re.sub(r"%\d+", lambda found: numbers.setdefault(found[0], f"%v{len(numbers)}"), text)
    name = f"@{stem}_{hashlib.sha256(text.encode()).hexdigest()[:8]}"
    current().definitions.setdefault(
        name, f"{text.replace(_OWN_NAME, name)} {current().location()}"
    )
    return name
