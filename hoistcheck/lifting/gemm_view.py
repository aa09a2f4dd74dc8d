"""A contraction as a GEMM: its loops, sorted by what they index."""

from collections.abc import Mapping
from dataclasses import dataclass

from hoistcheck.expr.computable import why_no_kernel
from hoistcheck.expr.errors import UnsupportedError
from hoistcheck.expr.indices import ONE, Axes, Axis, Index, Indices, Size, atoms, extent
from hoistcheck.expr.ranges import range_of
from hoistcheck.expr.terms import Term
from hoistcheck.ir.graph import Node, Op
from hoistcheck.lifting.contractions import Contraction, loops_in
from hoistcheck.lifting.reading import Reader
from hoistcheck.lifting.tensors import Tensors
from hoistcheck.lifting.views import indices_at

_HOSTS = frozenset({"util.func", "func.func", "scf.for", "scf.if", "scf.while"})
_USERS_OWN = ("stream.affinity", "lowering_config", "compilation_info")

Loop = int


def is_plain(op: Op) -> bool:
    """Does it run in a call, outside any dispatch, with no word on where or how to compile it?"""
    attributes = op.handle.attributes
    placed = all(each.name in _HOSTS for each in op.ancestors())
    return placed and not any(name in attributes for name in _USERS_OWN)


@dataclass(frozen=True)
class GemmView(Contraction):
    """Loops of size 1 are left out."""

    sizes: Mapping[Loop, Size]
    batch: tuple[Loop, ...]
    """Those that index the input, the weight and the result."""
    rows: tuple[Loop, ...]
    columns: tuple[Loop, ...]
    windows: tuple[Loop, ...]
    """The reductions that slide over the input."""
    channels: tuple[Loop, ...]
    """The other reductions."""

    @property
    def is_depthwise(self) -> bool:
        return bool(self.batch and self.windows and not self.channels)

    @property
    def has_microkernel(self) -> bool:
        """Without columns to put side by side, a sum is a term like any other."""
        return not self.is_depthwise and bool(self.columns)

    @property
    def is_integer(self) -> bool:
        return self.op.results[0].type.element != "f32"

    @property
    def run(self) -> tuple[Loop, ...]:
        """The reductions along which a channels-last input lies side by side."""
        if not self.windows or self.batch:
            return self.channels
        along = self.new_positions()
        (last,) = along[self.windows[-1]].strides
        sliding = self.input_indices(along)[self.input_order[-len(self.channels) - 1]]
        dense = sliding.strides.get(last) == ONE
        return (self.windows[-1], *self.channels) if dense else self.channels

    @property
    def input_order(self) -> list[int]:
        """The input's dimensions, with its channels last."""
        dims = self.loops.dims[self.other]
        sizes = self.input.type.shape or ()
        last = self.batch[-1:] if self.is_depthwise else self.channels
        return sorted(range(len(dims)), key=lambda dim: (sizes[dim] != 1, dims[dim] in last))

    def new_positions(self) -> dict[Loop, Index]:
        """Returns a new axis for each loop."""
        return {
            n: Index.over([] if size == ONE else [Axis(size)]) for n, size in self.sizes.items()
        }

    def positions_of(self, element: Indices) -> dict[Loop, Index]:
        """Returns the position of one of its results, with a new axis for each reduction."""
        own = zip(self.loops.output, element, strict=True)
        return self.new_positions() | {loop: index for loop, index in own if loop is not None}

    def input_indices(self, along: Mapping[Loop, Index]) -> tuple[Index, ...]:
        return indices_at(self.loops.maps[self.other], along)

    def input_term(self, reader: Reader, element: Term) -> Term:
        """Returns what the body makes of one element of the input."""
        known = {self.loops.body.arguments[self.other]: element}
        return reader.body(self.loops, self.op.operands, {}, known)(self.factors[self.other])

    def weight_term(self, reader: Reader, along: Mapping[Loop, Index]) -> Term:
        return reader.body(self.loops, self.op.operands, along)(self.factors[self.weight])

    def check_integers(self, tensors: Tensors, largest_weight: int) -> None:
        """Raises UnsupportedError unless sums of 16-bit products in 32 bits are exact."""
        reader = Reader(tensors, lambda node, *_: is_wide_integer(node))
        along = self.new_positions()
        element = reader.element(self.input, self.input_indices(along))
        low, high = range_of(self.input_term(reader, element))
        if low < -32768 or high > 32767:
            raise UnsupportedError("its consumer's input does not fit 16 bits")
        depth = extent(axes_along(along, self.windows + self.channels)).static
        may_overflow = depth is None or depth * max(-low, high) * largest_weight >= 2**31
        if may_overflow and self.op.results[0].type.bits > 32:
            raise UnsupportedError("its consumer's sums may not fit 32 bits")


def is_wide_integer(node: Node) -> bool:
    """Could it be a step from a byte to a contraction's input?"""
    elementwise = bool(node.op and node.op.loops and node.op.loops.is_elementwise)
    return elementwise and node.type.element in ("i16", "i32", "i64")


def axes_along(along: Mapping[Loop, Index], loops: tuple[Loop, ...]) -> Axes:
    """Returns the atoms of some loops, outermost first."""
    return atoms(axis for loop in loops for axis in along[loop].as_axes() or ())


def as_gemm(tensors: Tensors, contraction: Contraction | None) -> GemmView:
    """Raises UnsupportedError unless a kernel's loops can be the contraction's."""
    if not contraction:
        raise UnsupportedError("its consumer is no matmul or convolution")
    op, loops, weight = contraction.op, contraction.loops, contraction.weight
    if (type_ := op.results[0].type.element) not in ("f32", "i32", "i64"):
        raise UnsupportedError(f"its consumer sums in {type_}")
    if not is_plain(op) or any("," in str(each.value.type) for each in op.operands):
        raise UnsupportedError("the model says how to compile its consumer")
    sizes = tensors.loop_sizes(loops, op.operands)
    if any(size.factor == 0 for size in sizes.values()):
        raise UnsupportedError("its consumer has nothing to compute")
    mentions = [loops_in(result) for result in loops.maps[1 - weight].results]
    in_input = [loop for each in mentions for loop in each if sizes[loop] != ONE]
    in_weight = [loop for loop in loops.dims[weight] if loop is not None and sizes[loop] != ONE]
    kept = [loop for loop in loops.output if loop is not None and sizes[loop] != ONE]
    summed = [loop for loop in in_input if loop not in kept]
    sliding = [loop for loop in summed if loop not in loops.dims[1 - weight]]
    long = {loop for loop, size in sizes.items() if size != ONE}
    distinct = all(len(set(each)) == len(each) for each in (in_input, in_weight, kept))
    if not distinct or not set(summed) <= set(in_weight) or long != {*summed, *kept}:
        raise UnsupportedError("its consumer sums along one operand only")
    if not {*kept} <= {*in_input, *in_weight} or not summed:
        raise UnsupportedError("its consumer is no matmul or convolution")
    view = GemmView(
        op,
        loops,
        weight,
        contraction.factors,
        sizes,
        batch=tuple(loop for loop in kept if loop in in_input and loop in in_weight),
        rows=tuple(loop for loop in kept if loop not in in_weight),
        columns=tuple(loop for loop in kept if loop not in in_input),
        windows=tuple(sliding),
        channels=tuple(loop for loop in summed if loop not in sliding),
    )
    reader = Reader.of_operands(tensors)
    element = reader.element(view.input, view.input_indices(view.new_positions()))
    if reason := why_no_kernel(view.input_term(reader, element)):
        raise UnsupportedError(reason)
    if not view.columns and not view.is_depthwise and (view.batch or not view.windows):
        raise UnsupportedError("it is a vector, which leaves a kernel no columns")
    return view
