"""Plans the kernel of one contraction, with the ops that follow it."""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace

from hoistcheck.codegen.cursor import Access, access, scattered_loads
from hoistcheck.codegen.gemm import Gemm, Product, schedule_for
from hoistcheck.codegen.instruction_sets import best_tile
from hoistcheck.codegen.pointwise import Pointwise
from hoistcheck.codegen.staging import InPlace
from hoistcheck.expr.computable import why_no_kernel
from hoistcheck.expr.errors import UnsupportedError
from hoistcheck.expr.indices import Index, Indices, extent, logical_order, new_indices, product
from hoistcheck.expr.ranges import range_of
from hoistcheck.expr.terms import (
    Apply,
    Buffer,
    Constant,
    Load,
    Reduce,
    Term,
    Variable,
    resize,
    substitute,
)
from hoistcheck.fusion.attention import as_attention
from hoistcheck.fusion.grouping import Group, is_elementwise, is_widening
from hoistcheck.fusion.inputs import Inputs
from hoistcheck.fusion.launches import Kernels, Launch, Request
from hoistcheck.fusion.plans import Kind, Unfused
from hoistcheck.ir.graph import Node, Op
from hoistcheck.layouts.packing import IntegerPacking
from hoistcheck.layouts.panels import Panels
from hoistcheck.lifting.contractions import as_contraction
from hoistcheck.lifting.gemm_view import GemmView, Loop, as_gemm, axes_along
from hoistcheck.lifting.reading import Reader
from hoistcheck.lifting.tensors import Tensors


@dataclass(frozen=True)
class Claim:
    """A contraction, and the ops that its kernel takes on."""

    view: GemmView
    group: Group
    request: Request | None
    refused: tuple[Unfused, ...]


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
    output = op.loops.output if op.loops else ()
    sizes = zip(output, op.results[0].type.shape or (), strict=True)
    innermost = [loop for loop, size in sizes if size != 1]
    first, second = (set(dims) for dims in op.loops.dims[:2]) if op.loops else (set(), set())
    own = [loop for loop in innermost if (loop in first) != (loop in second)]
    view = as_gemm(tensors, as_contraction(op, 0 if own and own[-1] in first else 1))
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
            return Apply(
                "arith.addi" if view.is_integer else "arith.addf", (total, start), total.type
            )

        reader = group.reader(self._kernels, indices, {sums: sum_at}, inlines=inlines)
        term = group.checked(self._tensors, reader.element(group.result, indices))
        positions = {tuple(index.as_axes() for index in position) for position in reached}
        dims = positions.pop() if len(positions) == 1 else (None,)
        found = [axis for axes in dims for axis in axes or ()]
        if None in dims or sorted(map(id, found)) != sorted(map(id, logical_order(indices))):
            raise UnsupportedError("it does not read each sum just once")
        along = view.new_positions()
        along |= {
            n: at for n, at in zip(view.loops.output, reached[0], strict=True) if n is not None
        }
        return Epilogue(indices, term, total, along, Buffer(term.type, product(shape)))

    def launch(self, claim: Claim) -> Launch:
        """Plans any kernel that prepares the input, and returns the contraction's own."""
        view = claim.view
        epilogue = self.epilogue(view, claim.group)
        launch = (self._depthwise if view.is_depthwise else self._gemm)(claim, epilogue)
        groups = view.batch, view.rows, view.windows + view.channels, view.columns
        sizes = (extent(axes_along(epilogue.along, each)).static or "D" for each in groups if each)
        launch = replace(
            launch,
            indices=epilogue.indices,
            sizes="x".join(map(str, sizes)),
            request=claim.request,
            refused=claim.refused,
        )
        return as_attention(self._kernels, launch) or launch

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

    def _depthwise(self, claim: Claim, epilogue: Epilogue) -> Launch:
        view, along, type_ = claim.view, epilogue.along, epilogue.total.type
        indices = view.input_indices(along)
        inputs = self._operand(lambda r: view.input_term(r, r.element(view.input, indices)))
        taps, channels = (
            axes_along(along, view.windows),
            axes_along(along, view.batch + view.columns),
        )
        if scattered_loads(inputs, channels, self._isa.lanes) and not view.columns:
            inputs = self._inputs.prepared(view, along, None, claim.group.ops)
        packing = (
            claim.request.weight.packing(extent(channels).factor, 1) if claim.request else None
        )
        if packing:
            weights = packing.panels.element(taps, channels)
        else:
            weights = self._operand(lambda reader: view.weight_term(reader, along))
        kind, zero = ("i", "0") if view.is_integer else ("f", "0.0")
        products = Apply(f"arith.mul{kind}", (inputs, weights), type_)
        total = Reduce(f"arith.add{kind}", taps, products, Constant(zero, type_, 0))
        term = substitute(epilogue.term, {epilogue.total: total})
        order = axes_along(along, view.rows) + channels
        kernel = Pointwise.over(self._isa, term, order, epilogue.output)
        return Launch(
            Kind.DEPTHWISE, kernel, view.op, claim.group.ops, order=order, packing=packing
        )

    def _gemm(self, claim: Claim, epilogue: Epilogue) -> Launch:
        isa, view, request, along = self._isa, claim.view, claim.request, epilogue.along
        tile = (request and request.tile) or best_tile(
            isa, extent(axes_along(along, view.columns)).static
        )
        as_bytes = self._inputs.as_bytes(view, isa.quads) if isa.quads and view.is_integer else None
        width = tile.vectors * isa.lanes
        quads = as_bytes is not None
        packing = request.weight.packing(width, isa.lanes, quads=quads) if request else None
        in_quads = isinstance(packing, IntegerPacking) and packing.group == 4
        dot = (isa.quads if in_quads else isa.pairs) if view.is_integer else None
        inputs = self._inputs.load(view, along, dot, claim.group.ops)
        value = None if packing else self._operand(lambda reader: view.weight_term(reader, along))
        # Reading may split axes, so only now are their atoms final.
        batch, rows, columns, depth = (
            axes_along(along, loops)
            for loops in (view.batch, view.rows, view.columns, view.windows + view.channels)
        )
        inner = len(depth) - len(axes_along(along, view.run if dot else view.channels))
        while not dot and inner and inputs.offset.is_dense_over(depth[inner - 1 :]):
            inner -= 1
        weights: Panels | InPlace | None = packing.panels if packing else None
        if value:
            weights = InPlace(resize(value, "i16") if dot else value, columns, depth)
        assert weights
        sums = Product(batch, rows, columns, depth[:inner], depth[inner:], inputs, weights, dot)

        total, weight_total = Variable("i32" if dot else "f32"), None
        exact: Term = total
        if in_quads and as_bytes and as_bytes.shift:
            weight_total = Variable("i32")
            missing = Apply("arith.muli", (as_bytes.shift, weight_total), "i32")
            exact = Apply("arith.addi", (total, missing), "i32")
        term = substitute(epilogue.term, {epilogue.total: resize(exact, epilogue.total.type)})

        order = logical_order(epilogue.indices)
        if access(Index.over(order), columns, isa.lanes) is not Access.DENSE:
            order = rows + batch + columns
        schedule = schedule_for(sums, tile, isa.lanes, sums_weights=weight_total is not None)
        target = Load(epilogue.output, Index.over(order))
        kernel = Gemm(isa, schedule, sums, total, term, target, weight_total)
        kind = Kind.CONV if view.windows else Kind.MATMUL
        return Launch(kind, kernel, view.op, claim.group.ops, order=order, packing=packing)
