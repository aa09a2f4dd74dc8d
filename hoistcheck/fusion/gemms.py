"""Plans the kernel of one contraction, with the ops that follow it."""

import math
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from hoistcheck.codegen.access import Access, access, scattered_loads
from hoistcheck.codegen.attention import MEAN, TOTAL, Attention, attention_schedule
from hoistcheck.codegen.driver import Product
from hoistcheck.codegen.gemm import Gemm, schedule_for
from hoistcheck.codegen.instructions import FMA, Instruction
from hoistcheck.codegen.pointwise import Pointwise
from hoistcheck.codegen.rounding import Blocks
from hoistcheck.codegen.schedules import Tile
from hoistcheck.codegen.staging import InPlace
from hoistcheck.expr.computable import why_no_kernel
from hoistcheck.expr.errors import UnsupportedError
from hoistcheck.expr.indices import (
    Axes,
    Index,
    Indices,
    extent,
    logical_order,
    new_indices,
    product,
)
from hoistcheck.expr.ranges import range_of
from hoistcheck.expr.terms import (
    Apply,
    Buffer,
    Constant,
    Load,
    Position,
    Reduce,
    Term,
    Variable,
    arith,
    compare,
    free_axes,
    resize,
    substitute,
)
from hoistcheck.fusion.attention import Scores, read_softmax
from hoistcheck.fusion.grouping import Group, is_elementwise, is_widening
from hoistcheck.fusion.inputs import Inputs
from hoistcheck.fusion.integers import Correction
from hoistcheck.fusion.launches import Kernels, Launch, Request
from hoistcheck.fusion.plans import Kind, Unfused
from hoistcheck.fusion.rounded import follows_rectifier
from hoistcheck.ir.graph import Node, Op
from hoistcheck.layouts.packing import IntegerPacking, Packing
from hoistcheck.layouts.panels import Panels
from hoistcheck.lifting.contractions import as_contraction
from hoistcheck.lifting.gemm_view import GemmView, Loop, as_gemm, axes_along
from hoistcheck.lifting.reading import Reader
from hoistcheck.lifting.tensors import Tensors

_LEAST_FOLDED = 32


@dataclass(frozen=True)
class Claim:
    """A contraction, and the ops that its kernel takes on."""

    view: GemmView
    group: Group
    request: Request | None
    refused: tuple[Unfused, ...]
    scores: Scores | None = None
    """The ops that make its input, if it is the second matmul of attention."""

    @property
    def ops(self) -> tuple[Op, ...]:
        return (self.scores.ops if self.scores else ()) + self.group.ops


@dataclass(frozen=True)
class Epilogue:
    """An element of a group's result, from the contraction's sum at a position along its loops."""

    indices: Indices
    term: Term
    total: Variable
    along: dict[Loop, Index]
    output: Buffer


def as_activations(tensors: Tensors, op: Op) -> GemmView:
    """Returns a matmul of two activations, with its columns innermost, if a kernel suits it."""
    view = as_gemm(tensors, as_contraction(op, _innermost_operand(op)))
    along = view.new_positions()
    if view.windows or (extent(axes_along(along, view.columns)).static or 4) < 4:
        raise UnsupportedError("it has a window, or too few columns for a vector")
    weight = view.weight_term(Reader.of_operands(tensors), along)
    if reason := why_no_kernel(weight):
        raise UnsupportedError(reason)
    if view.is_integer:
        largest = max(map(abs, range_of(weight)))
        if largest > 32767 or extent(axes_along(along, view.run)).factor % 2:
            raise UnsupportedError("its integers do not pair up in 16 bits")
        view.check_integers(tensors, largest)
    return view


def _innermost_operand(op: Op) -> int:
    """Returns which operand of a matmul alone has the innermost such dimension of its result."""
    assert op.loops
    first, second = map(set, op.loops.dims[:2])
    sizes = zip(op.loops.output, op.results[0].type.shape or (), strict=True)
    own = [loop for loop, size in sizes if size != 1 and loop in first ^ second]
    return 0 if own and own[-1] in first else 1


class Gemms:
    """Plans the kernels of one function's contractions."""

    def __init__(self, kernels: Kernels, constants: Collection[Node]) -> None:
        self._kernels, self._tensors, self._isa = kernels, kernels.tensors, kernels.isa
        self._constants, self._inputs = constants, Inputs(kernels)

    def epilogue(self, view: GemmView, group: Group) -> Epilogue:
        """Raises UnsupportedError unless each element of the result needs one sum of its own."""
        try:
            return self._epilogue(view, group, inlines=True)
        except UnsupportedError:
            return self._epilogue(view, group, inlines=False)

    def _epilogue(self, view: GemmView, group: Group, *, inlines: bool) -> Epilogue:
        shape, sums = self._tensors.shapes.of(group.result), view.op.results[0]
        indices, total = new_indices(shape), Variable(sums.type.element)
        reached: list[Indices] = []

        def sum_at(position: Indices) -> Term:
            reached.append(position)
            start = reader.element(view.op.operands[-1], position)
            if isinstance(start, Constant) and start.number == 0:
                return total
            return arith("addi" if view.is_integer else "addf", total, start)

        reader = group.reader(self._kernels, indices, {sums: sum_at}, inlines=inlines)
        term = group.checked(self._tensors, reader.element(group.result, indices))
        positions = {tuple(index.as_axes() for index in position) for position in reached}
        dims = positions.pop() if len(positions) == 1 else (None,)
        found = [axis for axes in dims for axis in axes or ()]
        if None in dims or sorted(map(id, found)) != sorted(map(id, logical_order(indices))):
            raise UnsupportedError("it does not read each sum just once")
        output = Buffer(term.type, product(shape))
        return Epilogue(indices, term, total, view.positions_of(reached[0]), output)

    def launch(self, claim: Claim) -> Launch:
        """Plans any kernel that prepares the input, and returns the contraction's own."""
        view = claim.view
        epilogue = self.epilogue(view, claim.group)
        if claim.scores:
            launch = self._attention(claim, epilogue)
        else:
            launch = (self._gemm if view.has_microkernel else self._filter)(claim, epilogue)
        groups = view.batch, view.rows, view.windows + view.channels, view.columns
        sizes = (extent(axes_along(epilogue.along, each)).static or "D" for each in groups if each)
        return replace(
            launch,
            indices=epilogue.indices,
            sizes="x".join(map(str, sizes)),
            request=claim.request,
            refused=claim.refused,
        )

    def _operand(self, read: Callable[[Reader], Term]) -> Term:
        """Reads an operand whose elements are each needed many times."""
        tensors = self._tensors

        def computes(node: Node, *_: object) -> bool:
            if not node.op or not is_elementwise(tensors, node.op):
                return False
            return node in self._constants or is_widening(tensors, node.op)

        with suppress(UnsupportedError):
            term = read(Reader(tensors, computes, stops=self._kernels.boundaries.__contains__))
            if not why_no_kernel(term):
                return term
        return read(Reader.of_operands(tensors))

    def _filter(self, claim: Claim, epilogue: Epilogue) -> Launch:
        """Plans a convolution that has a filter for each channel, or just one in all."""
        view, along, type_ = claim.view, epilogue.along, epilogue.total.type
        indices = view.input_indices(along)
        inputs = self._operand(lambda r: view.input_term(r, r.element(view.input, indices)))
        taps = axes_along(along, view.windows + view.channels)
        channels = axes_along(along, view.batch + view.columns)
        if not view.is_depthwise:
            inputs = self._inputs.load(view, along, FMA, claim.ops)
        elif scattered_loads(inputs, channels, self._isa.lanes) and not view.columns:
            inputs = self._inputs.load(view, along, FMA, claim.ops, copies=True)
        packing = claim.request.weight.packing(extent(channels).factor) if claim.request else None
        if packing:
            weights = packing.panels.element(taps, channels)
        else:
            weights = self._operand(lambda reader: view.weight_term(reader, along))
        letter, zero = ("i", "0") if view.is_integer else ("f", "0.0")
        products = Apply(f"arith.mul{letter}", (inputs, weights), type_)
        total = Reduce(f"arith.add{letter}", taps, products, Constant(zero, type_, 0))
        term = substitute(epilogue.term, {epilogue.total: total})
        order = axes_along(along, view.rows) + channels
        kernel = Pointwise.over(self._isa, term, order, epilogue.output)
        kind = Kind.DEPTHWISE if view.is_depthwise else Kind.CONV
        return Launch(kind, kernel, view.op, claim.ops, order=order, packing=packing)

    def _gemm(self, claim: Claim, epilogue: Epilogue) -> Launch:
        isa, view, request, along = self._isa, claim.view, claim.request, epilogue.along
        tile = request.tile if request else None
        tile = tile or isa.best_tile(extent(axes_along(along, view.columns)).static)
        rounded = request.weight.rounded if request and request.rounds else None
        total, correction, simulated = Variable("f32"), Correction(), None
        form = Blocks(rounded.runs.block, lifts=follows_rectifier(view.input)) if rounded else None
        if form and request and request.simulates:
            simulated = self._inputs.simulated(view, along, form, claim.ops, request)
            rounded = form = None
        packing = request.weight.packing(tile.vectors * isa.lanes, rounded) if request else None
        if rounded and form and packing:
            sums = self._rounded_product(claim, along, rounded.instruction, form, packing.panels)
        elif view.is_integer:
            total = Variable("i32")
            sums, correction = self._integer_product(claim, along, packing)
        else:
            panels = packing.panels if packing else None
            sums = self._product(view, along, FMA, panels, claim.ops, simulated)
            if folded := self._fold(sums, tile):
                sums, tile = replace(sums, instruction=replace(FMA, fold=folded[0])), folded[1]
        exact = resize(correction.applied(total), epilogue.total.type)
        term, order = (
            substitute(epilogue.term, {epilogue.total: exact}),
            self._order(view, epilogue),
        )
        totals = correction.weight_total, correction.input_total
        schedule = schedule_for(sums, tile, isa.lanes, form, sums_weights=bool(totals[0]))
        target = Load(epilogue.output, Index.over(order))
        kernel = Gemm(isa, schedule, sums, total, term, target, *totals, form)
        kind = Kind.CONV if view.windows else Kind.MATMUL
        return Launch(kind, kernel, view.op, claim.ops, order=order, packing=packing)

    def _fold(self, sums: Product, tile: Tile) -> tuple[int, Tile] | None:
        """Folding pays for many rows of a narrow layer, unless a policy has chosen a tile."""
        weights, rows, run = sums.weights, extent(sums.rows).static, extent(sums.run).factor
        if not isinstance(weights, Panels) or weights.block or weights.group_steps > 1:
            return None
        is_large = min(rows or _LEAST_FOLDED, run * extent(sums.segments).factor) >= _LEAST_FOLDED
        is_default = (
            tile == self._isa.best_tile(weights.columns) and weights.columns <= weights.width
        )
        return self._isa.best_fold(weights.columns, run) if is_large and is_default else None

    def _rounded_product(
        self,
        claim: Claim,
        along: Mapping[Loop, Index],
        dot: Instruction,
        form: Blocks,
        panels: Panels,
    ) -> Product:
        view = claim.view
        inputs = self._inputs.rounded(view, along, form, claim.ops)
        groups = view.batch, view.rows, view.columns, view.windows, view.channels
        batch, rows, columns, windows, channels = (axes_along(along, each) for each in groups)
        return Product(dot, batch, rows, columns, windows, channels, inputs, panels)

    def _integer_product(
        self, claim: Claim, along: Mapping[Loop, Index], packing: Packing | None
    ) -> tuple[Product, Correction]:
        """Multiplies quads if the CPU can and both operands are bytes, and otherwise pairs."""
        view, quads, pairs = claim.view, self._isa.instruction(4), self._isa.instruction(2)
        as_bytes = self._inputs.as_bytes(view, quads) if quads else None
        if quads and as_bytes and isinstance(packing, IntegerPacking):
            sums = self._product(view, along, quads, packing.panels, claim.ops)
            return sums, Correction.of(as_bytes, packing)
        assert pairs
        panels = replace(packing.panels, in_pairs=True) if packing else None
        return self._product(view, along, pairs, panels, claim.ops), Correction()

    def _product(
        self,
        view: GemmView,
        along: Mapping[Loop, Index],
        instruction: Instruction,
        panels: Panels | None,
        ops: tuple[Op, ...],
        inputs: Load | None = None,
    ) -> Product:
        inputs = inputs or self._inputs.load(view, along, instruction, ops)
        value = None if panels else self._operand(lambda reader: view.weight_term(reader, along))
        # Reading may split axes, so only now are their atoms final.
        batch, rows, columns, depth = (
            axes_along(along, loops)
            for loops in (view.batch, view.rows, view.columns, view.windows + view.channels)
        )
        inner = len(depth) - len(axes_along(along, view.run if view.is_integer else view.channels))
        while not view.is_integer and inner and inputs.offset.is_dense_over(depth[inner - 1 :]):
            inner -= 1
        if value and view.is_integer:
            value = resize(value, "i16")
        weights = InPlace(value, columns, depth) if value else panels
        assert weights
        return Product(
            instruction, batch, rows, columns, depth[:inner], depth[inner:], inputs, weights
        )

    def _order(self, view: GemmView, epilogue: Epilogue) -> Axes:
        """A result keeps its own order if its columns lie side by side in that."""
        order, along = logical_order(epilogue.indices), epilogue.along
        columns = axes_along(along, view.columns)
        if access(Index.over(order), columns, self._isa.lanes) is Access.DENSE:
            return order
        return axes_along(along, view.rows + view.batch + view.columns)

    def _attention(self, claim: Claim, epilogue: Epilogue) -> Launch:
        assert claim.scores
        isa, view, along = self._isa, claim.view, epilogue.along
        softmax = read_softmax(self._kernels, claim.scores, view, along)
        scoring = self._product(softmax.scoring, softmax.along, FMA, None, claim.ops)
        value = self._operand(lambda reader: view.weight_term(reader, along))
        batch, rows, keys, channels = (
            axes_along(along, loops)
            for loops in (view.batch, view.rows, view.channels, view.columns)
        )
        assert isinstance(scoring.weights, InPlace)
        # Heads that share their keys and values are further rows, so that those are read once.
        own = free_axes(scoring.weights.value) | free_axes(value)
        rows = tuple(axis for axis in batch if axis not in own) + rows
        batch = tuple(axis for axis in batch if axis in own)
        operand = replace(scoring.weights, columns=keys)
        scoring = replace(scoring, batch=batch, rows=rows, columns=keys, weights=operand)
        nothing = Constant.of_float(0 if softmax.hides_nan else math.nan)
        mean = arith("select", compare("ogt", TOTAL, Constant.of_float(0)), MEAN, nothing)
        if extent(keys).symbols:  # With no keys at all, the sum is empty and so 0.
            count = Position(Index(offsets=(extent(keys),)))
            mean = arith("select", compare("eq", count, Constant.of(0, "i64")), MEAN, mean)
        term, order = substitute(epilogue.term, {epilogue.total: mean}), self._order(view, epilogue)
        values, target = InPlace(value, channels, keys), Load(epilogue.output, Index.over(order))
        schedule = attention_schedule(isa, scoring, values)
        kernel = Attention(isa, schedule, scoring, softmax.score, values, term, target)
        return Launch(Kind.ATTENTION, kernel, view.op, claim.ops, order=order)
