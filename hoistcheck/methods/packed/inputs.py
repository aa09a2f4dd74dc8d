"""Gives a contraction its input in the form that the kernel reads.

That is channels-last and padded, in f32 or in integers of 16 or 8 bits. An input that is not so
already is prepared by a kernel of its own, which also does the ops that made it if it can.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass

from hoistcheck.expr.errors import UnsupportedError
from hoistcheck.expr.indices import Index, Indices, flatten, logical_order, new_indices, product
from hoistcheck.expr.terms import Apply, Buffer, Constant, Load, Term, free_axes, resize
from hoistcheck.ir.walking import producer
from hoistcheck.kernels.machines import Dot, Machine
from hoistcheck.kernels.mapping import Mapping as MappingKernel
from hoistcheck.lifting.gemm_view import GemmView, Loop, axes_along, is_wide_integer
from hoistcheck.lifting.reading import Reader
from hoistcheck.lifting.scalars import why_no_kernel
from hoistcheck.lifting.tensors import Tensors
from hoistcheck.methods.packed.dispatching import Dispatcher
from hoistcheck.methods.packed.grouping import inliner


@dataclass(frozen=True)
class Bytes:
    """An integer input as a byte that a dot instruction reads, plus the same number everywhere."""

    byte: Term
    shift: Term | None

    @classmethod
    def of(cls, term: Term, dot: Dot) -> "Bytes | None":
        term, zero = _unextended(term), None
        if isinstance(term, Apply) and term.name == "arith.subi" and term.type in ("i32", "i64"):
            zero = resize(term.operands[1], "i32")
            term = _unextended(term.operands[0])
        extends = isinstance(term, Apply) and term.name in ("arith.extsi", "arith.extui")
        if not isinstance(term, Apply) or not extends or term.operands[0].type != "i8":
            return None
        if zero and free_axes(zero):
            return None
        byte, shift = term.operands[0], 0
        if (term.name == "arith.extui") != dot.unsigned_inputs:
            byte = Apply("arith.xori", (byte, Constant.of(-128, "i8")), "i8")
            shift = -128 if dot.unsigned_inputs else 128
        if zero:
            return cls(byte, Apply("arith.subi", (Constant.of(shift, "i32"), zero), "i32"))
        return cls(byte, Constant.of(shift, "i32") if shift else None)


def _unextended(term: Term) -> Term:
    while isinstance(term, Apply) and term.name == "arith.extsi" and term.operands[0].type != "i8":
        term = term.operands[0]
    return term


class Inputs:
    """The inputs of one graph's contractions. Those that read the same share its preparation."""

    def __init__(self, tensors: Tensors, machine: Machine, dispatcher: Dispatcher) -> None:
        self._tensors, self._machine, self._dispatcher = tensors, machine, dispatcher
        self._prepared: dict[Hashable, Buffer] = {}

    def as_bytes(self, contraction: GemmView, dot: Dot) -> Bytes | None:
        return Bytes.of(self._term(contraction, self._own_indices(contraction)), dot)

    def load(self, contraction: GemmView, along: Mapping[Loop, Index], dot: Dot | None) -> Load:
        """Returns the input's element at a position along the contraction's loops."""
        indices = contraction.input_indices(along)
        run = axes_along(along, contraction.run if dot else contraction.channels)
        term = _converted(self._term(contraction, indices), dot)
        whole_words = not dot or product(axis.size for axis in run).factor % dot.group == 0
        if isinstance(term, Load) and term.offset.is_dense_over(run) and whole_words:
            return term
        return self._prepared_load(contraction, indices, dot)

    def channels_last(self, depthwise: GemmView, along: Mapping[Loop, Index]) -> Term:
        """Returns the input of a depthwise convolution, from a copy with its channels last."""
        return self._prepared_load(depthwise, depthwise.input_indices(along), None)

    def _prepared_load(self, contraction: GemmView, indices: Indices, dot: Dot | None) -> Load:
        order, shape = contraction.input_order, self._tensors.shapes.of(contraction.input)
        offset = flatten([indices[dim] for dim in order], [shape[dim] for dim in order])
        return Load(self._prepare(contraction, dot), offset)

    def _own_indices(self, contraction: GemmView) -> Indices:
        return new_indices(self._tensors.shapes.of(contraction.input))

    def _term(self, contraction: GemmView, indices: Indices) -> Term:
        for inlines in (True, False):
            general = inliner(self._tensors, (), indices, inlines=inlines)
            computes = _also_integers(contraction, general) if inlines else general
            reader = Reader(self._tensors, computes, stops=self._dispatcher.replaced.__contains__)
            try:
                term = contraction.input_term(reader, reader.element(contraction.input, indices))
            except UnsupportedError:
                continue
            if not why_no_kernel(term):
                return term
        reader = Reader(self._tensors, lambda *_: False, stops=lambda _: True)
        return contraction.input_term(reader, reader.element(contraction.input, indices))

    def _prepare(self, contraction: GemmView, dot: Dot | None) -> Buffer:
        op, order = contraction.op, contraction.input_order
        # Contractions share an input if all that they do to it is the same casts.
        steps, value = [], contraction.factors[contraction.other]
        while (step := producer(value)) and len(step.operands) == 1:
            steps.append((step.name, step.result.type))
            value = step.operands[0]
        key = op.handle.block, contraction.input, *order, dot, op if step else tuple(steps)
        if key not in self._prepared:
            indices = self._own_indices(contraction)
            term = _converted(self._term(contraction, indices), dot)
            output = Buffer(term.type, product(self._tensors.shapes.of(contraction.input)))
            axes = logical_order(tuple(indices[dim] for dim in order))
            kernel = MappingKernel.over(self._machine, term, axes, output).kernel("prepare")
            self._dispatcher.prepare(kernel, output)
            self._prepared[key] = output
        return self._prepared[key]


def _also_integers(contraction: GemmView, computes: Callable[..., bool]) -> Callable[..., bool]:
    """Wide integers are never stored for an integer kernel, however many read them."""
    return lambda node, *rest: (
        (contraction.is_integer and is_wide_integer(node)) or computes(node, *rest)
    )


def _converted(term: Term, dot: Dot | None) -> Term:
    if not dot:
        return term
    found = Bytes.of(term, dot) if dot.group == 4 else None
    return found.byte if found else resize(term, "i16")
