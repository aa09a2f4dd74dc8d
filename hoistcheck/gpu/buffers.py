"""A tensor's memory, as a kernel reads and writes it."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from hoistcheck.gpu.code import Code, Index, UnservedError
from hoistcheck.gpu.scalars import Scalars
from hoistcheck.ir import builder, mlir
from hoistcheck.ir.mlir import Operation, Type, Value
from hoistcheck.ir.types import element_bits
from hoistcheck.toolchain.targets import Gpu

WORD = 32


def stored_bits(element: Type) -> int:
    """Returns the room that an element takes in a tensor. A truth value takes a byte."""
    bits = element_bits(element)
    if isinstance(element, mlir.IndexType) or bits not in (1, 2, 4, 8, 16, 32, 64):
        raise UnservedError(f"a tensor of {element}")
    return 8 if bits == 1 else bits


def needs_words(element: Type, gpu: Gpu) -> bool:
    """Can the target load and store such elements only as parts of 32-bit words?"""
    bits = stored_bits(element)
    return bits < WORD and not (f"b{bits}" in gpu.storage and f"int{bits}" in gpu.compute)


@dataclass(frozen=True)
class Buffer:
    """The elements of a tensor in a row."""

    scalars: Scalars
    memory: Value
    element: Type
    per_word: int
    """How many elements share each one of `memory`."""

    @classmethod
    def bound(
        cls, scalars: Scalars, gpu: Gpu, binding: Value, element: Type, count: Index, words: bool
    ) -> "Buffer":
        """Returns the buffer of a binding. With `words`, it must start and end with a whole one."""
        code, bits = scalars.code, stored_bits(element)
        scalars.held(element)
        unit = element if bits >= WORD else f"i{WORD if words else bits}"
        per_word = WORD // bits if words and bits < WORD else 1
        type_ = mlir.Type.parse(f"memref<?x{unit}, strided<[1], offset: ?>>")
        start = _hidden_zero(code) if gpu.is_spirv else code.value(Index())
        extent = start, code.value(code.pieces(count, per_word))
        memory = builder.create("stream.binding.subspan", type_, binding, *extent)
        return cls(scalars, memory, element, per_word)

    @property
    def _unit(self) -> Type:
        return mlir.ShapedType(self.memory.type).element_type

    def load(self, place: Index, *, changes: bool = False) -> Value:
        """Returns an element. Unless it `changes`, a word is loaded once for all its elements."""
        code = self.scalars.code
        word, lane = code.divide(place, Index(self.per_word))
        load = builder.create if changes else code.op
        value = load("memref.load", self._unit, self.memory, code.value(word))
        if stored_bits(self.element) >= WORD:
            return value
        if self.per_word == 1:
            value = code.op("arith.extui", code.i32, value)
        elif lane.known != 0:
            value = code.binary("shrui", value, self._shift(lane))
        return self.scalars.from_bits(value, self.element)

    def store(self, values: Mapping[Index, Value]) -> None:
        """Stores elements. A word that they do not fill is shared with other threads."""
        code, bits = self.scalars.code, stored_bits(self.element)
        words: dict[Index, dict[Index, Value]] = defaultdict(dict)
        for place, value in values.items():
            word, lane = code.divide(place, Index(self.per_word))
            words[word][lane] = value if bits >= WORD else self.scalars.to_bits(value, self.element)
        for word, lanes in words.items():
            at = self.memory, code.value(word)
            if self.per_word == 1:
                (value,) = lanes.values()
                narrowed = value if bits >= WORD else code.op("arith.trunci", self._unit, value)
                Operation.create("memref.store", operands=[narrowed, *at])
                continue
            joined = self._joined(lanes)
            if {lane.known for lane in lanes} == set(range(self.per_word)):
                Operation.create("memref.store", operands=[joined, *at])
                continue
            mask = self._joined(dict.fromkeys(lanes, code.number((1 << bits) - 1, code.i32)))
            for kind, operand in (("andi", code.binary("xori", mask, -1)), ("ori", joined)):
                builder.create("memref.atomic_rmw", code.i32, operand, *at, kind=_atomic(kind))

    def _joined(self, lanes: Mapping[Index, Value]) -> Value:
        code = self.scalars.code
        word = code.number(0, code.i32)
        for lane, value in lanes.items():
            word = code.binary("ori", word, code.binary("shli", value, self._shift(lane)))
        return word

    def _shift(self, lane: Index) -> Value:
        code = self.scalars.code
        return code.op("arith.index_castui", code.i32, code.value(lane * (WORD // self.per_word)))


def _hidden_zero(code: Code) -> Value:
    """For SPIR-V, IREE takes a type with an offset only if it cannot see that the offset is 0.

    Whether a binding gets an offset is decided later. No kernel has workgroups along this axis.
    """
    axis = mlir.IntegerAttr.get(code.index_type, 2)
    return code.op("stream.dispatch.workgroup.id", code.index_type, dimension=axis)


def _atomic(kind: str) -> mlir.Attribute:
    """The kinds are numbered anew in some releases, so the parser is asked."""
    module = mlir.Module.parse(
        "func.func @f(%m: memref<i32>, %v: i32) {"
        f" %r = memref.atomic_rmw {kind} %v, %m[] : (i32, memref<i32>) -> i32\n return }}"
    )
    function = module.body.operations[0].operation
    return function.regions[0].blocks[0].operations[0].operation.attributes["kind"]
