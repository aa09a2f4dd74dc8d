"""Gives a contraction its input in the form that the kernel reads.

That is channels-last and padded, in f32, in integers of 16 or 8 bits, or rounded in blocks. An
input that is not so already is prepared by a kernel of its own, which also does the ops that made
it if it can.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

from hoistcheck.codegen.instructions import Instruction
from hoistcheck.codegen.pointwise import Pointwise
from hoistcheck.codegen.rounding import SWITCH_FLOATS, Blocks, Rounding
from hoistcheck.expr.computable import why_no_kernel
from hoistcheck.expr.errors import UnsupportedError
from hoistcheck.expr.indices import (
    Index,
    Indices,
    Size,
    flatten,
    logical_order,
    new_indices,
    product,
)
from hoistcheck.expr.terms import Buffer, Load, Term, resize
from hoistcheck.fusion.grouping import inliner
from hoistcheck.fusion.integers import Bytes
from hoistcheck.fusion.launches import Kernels, Launch, Request
from hoistcheck.fusion.plans import Kind
from hoistcheck.ir.graph import Op
from hoistcheck.ir.walking import producer
from hoistcheck.layouts.codings import QUAD
from hoistcheck.lifting.gemm_view import GemmView, Loop, axes_along, is_wide_integer
from hoistcheck.lifting.reading import Reader


@dataclass(frozen=True)
class _Vectors:
    """An input as a vector of the summed channels for each position along its other dimensions."""

    shape: Sequence[Size]
    outer: Sequence[int]
    inner: Sequence[int]

    @classmethod
    def of(cls, view: GemmView, whole: Sequence[Size]) -> "_Vectors":
        dims, shape = view.loops.dims[view.other], list(whole)
        inner = [dim for dim in view.input_order if dims[dim] in view.channels]
        for dim, loop in zip(inner, view.channels, strict=True):
            shape[dim] = view.sizes[loop]
        return cls(shape, [dim for dim in view.input_order if dim not in inner], inner)

    @property
    def count(self) -> Size:
        return product(self.shape[dim] for dim in self.outer)

    @property
    def channels(self) -> int:
        return product(self.shape[dim] for dim in self.inner).factor

    def position(self, indices: Indices, dims: Sequence[int]) -> Index:
        return flatten([indices[dim] for dim in dims], [self.shape[dim] for dim in dims])


class Inputs:
    """The inputs of one graph's contractions. Those that read the same share its preparation."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels, self._tensors = kernels, kernels.tensors
        self._prepared: dict[Hashable, Buffer] = {}

    def as_bytes(self, view: GemmView, instruction: Instruction) -> Bytes | None:
        return Bytes.of(self._term(view, self._own_indices(view)), instruction)

    def load(
        self,
        view: GemmView,
        along: Mapping[Loop, Index],
        instruction: Instruction,
        ops: tuple[Op, ...],
        *,
        copies: bool = False,
    ) -> Load:
        """Returns the input's element at a position along the loops, for the kernel of `ops`.

        It is that of a prepared copy, if the caller `copies` or the input does not suit as it lies.
        """
        indices = view.input_indices(along)
        if not copies:
            run = axes_along(along, view.run if view.is_integer else view.channels)
            term = _converted(self._term(view, indices), instruction)
            whole_words = not view.is_integer or product(a.size for a in run).factor % QUAD == 0
            if isinstance(term, Load) and term.offset.is_dense_over(run) and whole_words:
                return term
        order, shape = view.input_order, self._tensors.shapes.of(view.input)
        offset = flatten([indices[dim] for dim in order], [shape[dim] for dim in order])
        return Load(self._prepare(view, instruction, ops), offset)

    def rounded(
        self, view: GemmView, along: Mapping[Loop, Index], form: Blocks, ops: tuple[Op, ...]
    ) -> Load:
        """Returns the first word of the input's channels, once they are rounded in blocks."""
        vectors = _Vectors.of(view, self._tensors.shapes.of(view.input))
        words = Size(form.count(vectors.channels) * form.words)
        if (key := self._key(view, (form, *vectors.inner))) not in self._prepared:
            kernel = self._rounding(view, vectors, form, Buffer("i32", vectors.count * words))
            self._kernels.add(Launch(Kind.PREPARE, kernel, view.op, ops))
            self._prepared[key] = kernel.output
        number = vectors.position(view.input_indices(along), vectors.outer)
        return Load(self._prepared[key], number * words)

    def simulated(
        self,
        view: GemmView,
        along: Mapping[Loop, Index],
        form: Blocks,
        ops: tuple[Op, ...],
        request: Request,
    ) -> Load:
        """Returns an element of the input in f32, which is rounded if the layer's switch is on."""
        vectors = _Vectors.of(view, self._tensors.shapes.of(view.input))
        length, indices = Size(form.count(vectors.channels) * form.size), view.input_indices(along)
        kernel = self._rounding(view, vectors, form, Buffer("f32", vectors.count * length))
        kernel = replace(kernel, switch=Buffer("f32", Size(SWITCH_FLOATS)))
        self._kernels.add(Launch(Kind.PREPARE, kernel, view.op, ops, request=request))
        number, channel = (vectors.position(indices, d) for d in (vectors.outer, vectors.inner))
        return Load(kernel.output, number * length + channel)

    def _rounding(
        self, view: GemmView, vectors: _Vectors, form: Blocks, output: Buffer
    ) -> Rounding:
        own = new_indices(vectors.shape)
        term = self._term(view, own)
        rows, channels = (
            logical_order(tuple(own[dim] for dim in dims))
            for dims in (vectors.outer, vectors.inner)
        )
        return Rounding(self._kernels.isa, term, rows, channels, form, output)

    def _own_indices(self, view: GemmView) -> Indices:
        return new_indices(self._tensors.shapes.of(view.input))

    def _term(self, view: GemmView, indices: Indices) -> Term:
        for inlines in (True, False):
            own = self._kernels.deferred.get(view.op, ()) if inlines else ()
            general = inliner(self._tensors, own, indices, inlines=inlines)
            computes = _also_integers(view, general) if inlines else general
            reader = Reader(self._tensors, computes, stops=self._kernels.boundaries.__contains__)
            try:
                term = view.input_term(reader, reader.element(view.input, indices))
            except UnsupportedError:
                continue
            if not why_no_kernel(term, has_positions=True):
                return term
        reader = Reader.of_operands(self._tensors)
        return view.input_term(reader, reader.element(view.input, indices))

    def _key(self, view: GemmView, form: Hashable) -> Hashable:
        """Contractions share an input if all that they do to it is the same casts."""
        steps, value = [], view.factors[view.other]
        while (step := producer(value)) and len(step.operands) == 1:
            steps.append((step.name, step.result.type))
            value = step.operands[0]
        casts = view.op if step else tuple(steps)
        return view.op.handle.block, view.input, *view.input_order, form, casts

    def _prepare(self, view: GemmView, instruction: Instruction, ops: tuple[Op, ...]) -> Buffer:
        op, order, key = view.op, view.input_order, self._key(view, instruction)
        if key not in self._prepared:
            indices = self._own_indices(view)
            term = _converted(self._term(view, indices), instruction)
            output = Buffer(term.type, product(self._tensors.shapes.of(view.input)))
            axes = logical_order(tuple(indices[dim] for dim in order))
            kernel = Pointwise.over(self._kernels.isa, term, axes, output)
            self._kernels.add(Launch(Kind.PREPARE, kernel, op, ops))
            self._prepared[key] = output
        return self._prepared[key]


def _also_integers(view: GemmView, computes: Callable[..., bool]) -> Callable[..., bool]:
    """Wide integers are never stored for an integer kernel, however many read them."""
    return lambda node, *rest: (view.is_integer and is_wide_integer(node)) or computes(node, *rest)


def _converted(term: Term, instruction: Instruction) -> Term:
    if instruction.group == 1:
        return term
    found = Bytes.of(term, instruction) if instruction.group == 4 else None
    return found.byte if found else resize(term, "i16")
