"""Lays a weight out for its kernel, with NumPy, and stores the result in the module."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from hoistcheck.expr.evaluation import DTYPES, Array, evaluate
from hoistcheck.expr.indices import Axes, Index, Size, atoms, extent
from hoistcheck.expr.terms import (
    Apply,
    Buffer,
    Load,
    LookUp,
    PushConstant,
    Term,
    Variable,
    substitute,
    subterms,
)
from hoistcheck.ir import constants as ir_constants
from hoistcheck.ir import global_ops, mlir
from hoistcheck.ir.mlir import Operation, Value
from hoistcheck.kernels.few_rows import LARGEST_OFFSET, LARGEST_SCALE
from hoistcheck.kernels.panels import Linear, Panels, Section, in_panels, in_words
from hoistcheck.methods.packed.formats import Side, WeightFormat
from hoistcheck.methods.packed.weights import Constants, Weight

Add = Callable[[Array, str], Buffer]
"""Stores an array, as elements of a type."""


class Store:
    """The globals that hold packed data. Each is named by its bytes, so equal ones are one."""

    def __init__(self, module: Operation) -> None:
        self._body = module.regions[0].blocks[0]
        self._buffers: dict[str, Buffer] = {}
        self._globals: dict[Buffer, tuple[str, mlir.Type]] = {}

    def add(self, array: Array, type_: str, label: str) -> Buffer:
        """`label` becomes the global's location, by which the audit knows it."""
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        symbol = f"__packed_{type_}_{hashlib.sha256(data.data).hexdigest()[:24]}"
        if symbol not in self._buffers:
            buffer = self._buffers[symbol] = Buffer(type_, Size(array.size))
            tensor = mlir.RankedTensorType.get([array.size], mlir.Type.parse(type_))
            self._globals[buffer] = symbol, tensor
            with mlir.InsertionPoint.at_block_begin(self._body), mlir.Location.name(label):
                global_ops.define(
                    symbol,
                    tensor,
                    initial_value=ir_constants.new_value(data.data, tensor),
                    inlining_policy=mlir.Attribute.parse("#util.inline.never"),
                )
        return self._buffers[symbol]

    def __contains__(self, buffer: Buffer) -> bool:
        return buffer in self._globals

    def load(self, buffer: Buffer) -> Value:
        return global_ops.load(*self._globals[buffer], immutable=True)


@dataclass(frozen=True)
class Packer:
    """Packs one weight."""

    weight: Weight
    format: WeightFormat
    constants: Constants

    def codes(self) -> Array:
        """Returns [batch, columns, depth] of what is stored for each element."""
        coding, offset = self.format.coding, self.format.offset
        dtype = DTYPES["i8" if coding.fields > 1 else coding.stored]

        def narrow(values: Array) -> Array:
            stored = values.astype(dtype, copy=False)
            return stored - np.asarray(offset).astype(dtype) if offset else stored

        return self._evaluate(self.format.codes, self.weight.depth, narrow)

    def side(self, side: Side) -> Array:
        """Returns [batch, columns, blocks]."""
        outer = list(atoms(self.weight.depth))
        while outer and extent(outer).factor * side.block > self.weight.shape[2]:
            outer.pop()
        return self._evaluate(side.term, tuple(outer))

    def floats(self, add: Add, width: int, lanes: int) -> Panels:
        """Returns the panels of a weight that is widened to f32."""
        coding, codes = self.format.coding, self.codes().transpose(0, 2, 1)
        if coding.fields > 1:
            codes = in_words(codes.view(np.uint8), coding.bits)
        arrays = {given: self.side(side) for given, side in self.format.sides.items()}

        def section(array: Array, type_: str, block: int) -> Section:
            return Section(add(in_panels(array, width, lanes), type_), array.shape[1], block)

        return Panels(
            self.weight.shape[1],
            width,
            section(codes, coding.stored, coding.fields),
            self.format.code,
            self._value(add),
            {
                given: section(arrays[given].transpose(0, 2, 1), given.type, side.block)
                for given, side in self.format.sides.items()
            },
            self._linear(arrays) if coding.bits == 4 else None,
        )

    def integers(self, add: Add, width: int, lanes: int, *, quads: bool) -> tuple[Panels, int]:
        """Returns the panels of an integer weight, and how many integers make a word.

        It takes four if `quads` allows and they are signed bytes. Otherwise it takes two, each
        stored as its distance above the least.
        """
        weight = self.weight
        values = self._evaluate(weight.term, weight.depth, lambda each: each.astype(np.int16))
        low, high = min(int(values.min()), 0), max(int(values.max()), 0)
        group = 4 if quads and low >= -128 and high < 128 else 2
        batch, columns, _ = weight.shape
        values = values.reshape(batch, columns, -1, extent(weight.run).factor)
        values = np.pad(values, [(0, 0)] * 3 + [(0, -values.shape[-1] % group)])
        values = values.reshape(batch, columns, -1)
        type_ = f"i{8 * group}"
        value: Term = (code := Variable(type_))
        sides = {}
        if group == 2 and high - low < 256:
            twice = int(np.full(2, low, np.int16).view(np.int32)[0])
            values, value = values - low, PushConstant.of(twice, "i32")
        elif group == 2:
            least = np.minimum(values.min(axis=2, keepdims=True), 0)
            words = np.repeat(least, 2, axis=2).view(np.int32).transpose(0, 2, 1)
            values, value = values - least, (offset := Variable("i32"))
            sides[offset] = Section(add(in_panels(words, width, lanes), "i32"), 1)
        words = in_words(values.astype(np.uint8).transpose(0, 2, 1), 8, 8 * group)
        codes = Section(add(in_panels(words, width, lanes), type_), words.shape[1])
        return Panels(columns, width, codes, code, value, sides, in_pairs=group == 2), group

    def filter(self, add: Add) -> Callable[[Axes, Axes], Term]:
        """Stores a depthwise filter channels-last. Returns its term at a tap and a channel."""
        codes = add(self.codes().transpose(0, 2, 1), self.format.coding.stored)
        sides = {g: add(self.side(side), g.type) for g, side in self.format.sides.items()}
        value = self._value(add)

        def term(taps: Axes, channels: Axes) -> Term:
            loads: dict[Term, Term] = {g: Load(b, Index.over(channels)) for g, b in sides.items()}
            loads[self.format.code] = Load(codes, Index.over(taps + channels))
            return substitute(value, loads)

        return term

    def _evaluate(
        self, term: Term, inner: Axes, store: Callable[[Array], Array] = np.asarray
    ) -> Array:
        weight = self.weight
        axes = weight.batch + weight.columns + inner
        values = evaluate(term, axes, cache(self.constants.data), store=store)
        return values.reshape(*weight.shape[:2], -1)

    def _value(self, add: Add) -> Term:
        """Any table that the weight looks up is stored along with it."""
        value = self.format.value
        tables: dict[Term, Term] = {
            part: replace(part, table=add(self.constants.data(part.table), part.type))
            for part in subterms(value)
            if isinstance(part, LookUp)
        }
        return substitute(value, tables)

    def _linear(self, sides: dict[Variable, Array]) -> Linear | None:
        """Tries every code on the weight's own side values."""
        value, code = self.format.value, self.format.code
        if not isinstance(value, Apply) or value.name != "arith.mulf":
            return None
        centred, scale = sorted(value.operands, key=lambda each: code not in subterms(each))
        blocks = {side.block for side in self.format.sides.values()} - {self.weight.shape[2]}
        if (
            code in subterms(scale)
            or len(blocks) > 1
            or any(isinstance(p, LookUp) for p in subterms(value))
        ):
            return None

        def at(term: Term, number: int) -> Array:
            known: dict[Term, Array] = {code: np.asarray(number, np.int32)}
            known.update(sides.items())
            return evaluate(term, (), self.constants.data, known)

        centre = at(centred, 0)
        exact = all(np.array_equal(at(centred, n), centre + n) for n in range(1, 16))
        small = np.all(np.abs(centre) <= LARGEST_OFFSET - 15) and np.all(centre % 1 == 0)
        if exact and small and np.all(np.abs(at(scale, 0)) <= LARGEST_SCALE):
            return Linear(centred, scale)
        return None
