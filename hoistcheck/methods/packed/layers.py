"""Makes the kernel of one product, with the ops that follow it."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass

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
    Reduce,
    Term,
    Variable,
    loads_in,
    resize,
    substitute,
)
from hoistcheck.ir.graph import Node, Op
from hoistcheck.kernels.attention import Attention
from hoistcheck.kernels.contraction import Contraction, Sums
from hoistcheck.kernels.machines import Dot, Machine, Tile, best_tile
from hoistcheck.kernels.mapping import Mapping as MappingKernel
from hoistcheck.kernels.panels import Panels
from hoistcheck.kernels.points import Access, access, scattered_loads
from hoistcheck.kernels.staging import Plain
from hoistcheck.lifting.contractions import as_contraction
from hoistcheck.lifting.gemm_view import GemmView, Loop, as_gemm, axes_along
from hoistcheck.lifting.reading import Reader
from hoistcheck.lifting.scalars import why_no_kernel
from hoistcheck.lifting.tensors import Tensors
from hoistcheck.methods.packed.attention import as_attention
from hoistcheck.methods.packed.dispatching import Dispatcher
from hoistcheck.methods.packed.grouping import Group, inliner, is_elementwise, is_widening
from hoistcheck.methods.packed.inputs import Inputs
from hoistcheck.methods.packed.matching import check_integers


@dataclass(frozen=True)
class Job:
    """What the plan says of one product. With no way to pack, its weight is read in place."""

    operand: int
    tile: Tile
    panels: Callable[[bool], tuple[Panels, int]] | None = None
    """Is told whether the input suits words of four bytes. Also returns the elements in a word."""
    filter: Callable[[Axes, Axes], Term] | None = None


@dataclass(frozen=True)
class Result:
    """An element of a group's result, from the product's sum at a position along its loops."""

    indices: Indices
    term: Term
    total: Variable
    along: dict[Loop, Index]


def as_activations(tensors: Tensors, machine: Machine, op: Op) -> GemmView | None:
    """Returns a matmul of two activations, if a kernel suits it. Its columns are innermost."""
    for operand in (1, 0):
        try:
            found = as_gemm(tensors, as_contraction(op, operand))
            along = found.new_positions()
            columns = extent(axes_along(along, found.columns)).static
            innermost = [loop for loop in found.loops.output if loop in found.rows + found.columns]
            if found.windows or innermost[-1] not in found.columns or (columns or 4) < 4:
                continue
            reader = Reader(tensors, lambda *_: False, stops=lambda _: True)
            weight = found.weight_term(reader, along)
            element = reader.element(found.input, found.input_indices(along))
            if why_no_kernel(weight) or why_no_kernel(found.input_term(reader, element)):
                continue
            if found.is_integer:
                largest = max(map(abs, range_of(weight)))
                if largest > 32767 or extent(axes_along(along, found.run)).factor % 2:
                    continue
                check_integers(found, tensors, largest)
        except UnsupportedError:
            continue
        return found
    return None


class Layers:
    """Makes the kernels of one function's products."""

    def __init__(
        self,
        tensors: Tensors,
        machine: Machine,
        dispatcher: Dispatcher,
        constants: Collection[Node],
    ) -> None:
        self._tensors, self._machine, self._dispatcher = tensors, machine, dispatcher
        self._constants, self._is_replaced = constants, dispatcher.replaced.__contains__
        self._inputs = Inputs(tensors, machine, dispatcher)

    def result(self, found: GemmView, group: Group) -> Result:
        """Raises UnsupportedError unless each element of the result needs one sum of its own."""
        try:
            return self._result(found, group, inlines=True)
        except UnsupportedError:
            return self._result(found, group, inlines=False)

    def _result(self, found: GemmView, group: Group, *, inlines: bool) -> Result:
        tensors, op = self._tensors, found.op
        indices, total = (
            new_indices(tensors.shapes.of(group.result)),
            Variable(op.results[0].type.element),
        )
        reached: list[Indices] = []

        def sum_at(position: Indices) -> Term:
            reached.append(position)
            start = reader.element(op.operands[-1], position)
            if isinstance(start, Constant) and start.number == 0:
                return total
            return Apply(
                "arith.addi" if found.is_integer else "arith.addf", (total, start), total.type
            )

        computes = inliner(tensors, group.ops, indices, inlines=inlines)
        reader = Reader(tensors, computes, {op.results[0]: sum_at}, stops=self._is_replaced)
        term = reader.element(group.result, indices)
        inside = {result for each in group.ops for result in each.results}
        if why_no_kernel(term) or any(
            tensors.nodes.get(e.buffer) in inside for e in loads_in(term)
        ):
            raise UnsupportedError("no kernel computes it")
        positions = {tuple(index.as_axes() for index in position) for position in reached}
        dims = positions.pop() if len(positions) == 1 else (None,)
        found_axes = [axis for axes in dims for axis in axes or ()]
        if None in dims or sorted(map(id, found_axes)) != sorted(map(id, logical_order(indices))):
            raise UnsupportedError("its sums are not needed one by one")
        along = found.new_positions()
        along |= {
            n: at for n, at in zip(found.loops.output, reached[0], strict=True) if n is not None
        }
        return Result(indices, term, total, along)

    def emit(self, found: GemmView, group: Group, job: Job | None) -> None:
        """The insertion point is before the group's last op."""
        result = self.result(found, group)
        output = Buffer(result.term.type, product(self._tensors.shapes.of(group.result)))
        kernel: Contraction | MappingKernel | Attention
        if found.is_depthwise:
            kind, (kernel, order) = "depthwise", self._depthwise(found, result, output, job)
        else:
            kernel, order = self._contraction(found, result, output, job)
            kind = "conv" if found.windows else "matmul"
            if attention := as_attention(self._tensors, self._dispatcher, found.op, kernel):
                kind, kernel = "attention", attention
        name = _name(kind, found, result.along)
        self._dispatcher.replace(group.result, kernel, name, result.indices, order)

    def _operand(self, read: Callable[[Reader], Term]) -> Term:
        """Reads an operand whose elements are each needed many times."""
        tensors = self._tensors

        def computes(node: Node, *_: object) -> bool:
            if not node.op or not is_elementwise(tensors, node.op):
                return False
            return node in self._constants or is_widening(tensors, node.op)

        with suppress(UnsupportedError):
            term = read(Reader(tensors, computes, stops=self._is_replaced))
            if not why_no_kernel(term):
                return term
        return read(Reader(tensors, computes, stops=lambda _: True))

    def _depthwise(
        self, found: GemmView, result: Result, output: Buffer, job: Job | None
    ) -> tuple[MappingKernel, Axes]:
        along, type_ = result.along, result.total.type
        indices = found.input_indices(along)
        inputs = self._operand(lambda r: found.input_term(r, r.element(found.input, indices)))
        taps, channels = (
            axes_along(along, found.windows),
            axes_along(along, found.batch + found.columns),
        )
        if scattered_loads(inputs, channels, self._machine.lanes) and not found.columns:
            inputs = self._inputs.channels_last(found, along)
        if job and job.filter:
            weights = job.filter(taps, channels)
        else:
            weights = self._operand(lambda reader: found.weight_term(reader, along))
        kind, zero = ("i", "0") if found.is_integer else ("f", "0.0")
        products = Apply(f"arith.mul{kind}", (inputs, weights), type_)
        total = Reduce(f"arith.add{kind}", taps, products, Constant(zero, type_, 0))
        order = axes_along(along, found.rows) + channels
        mapping = MappingKernel.over(
            self._machine, substitute(result.term, {result.total: total}), order, output
        )
        return mapping, order

    def _contraction(
        self, found: GemmView, result: Result, output: Buffer, job: Job | None
    ) -> tuple[Contraction, Axes]:
        machine, along = self._machine, result.along
        quads = machine.quads if found.is_integer else None
        as_bytes = self._inputs.as_bytes(found, quads) if quads else None
        panels, group = job.panels(as_bytes is not None) if job and job.panels else (None, 2)
        dot: Dot | None = (quads if group == 4 else machine.pairs) if found.is_integer else None
        inputs = self._inputs.load(found, along, dot)
        value = None if panels else self._operand(lambda reader: found.weight_term(reader, along))
        batch, rows, columns, depth = (
            axes_along(along, loops)
            for loops in (found.batch, found.rows, found.columns, found.windows + found.channels)
        )
        inner = len(depth) - len(axes_along(along, found.run if dot else found.channels))
        while not dot and inner and inputs.offset.is_dense_over(depth[inner - 1 :]):
            inner -= 1
        weights = Plain(resize(value, "i16") if dot else value, columns, depth) if value else panels
        assert weights
        sums = Sums(batch, rows, columns, depth[:inner], depth[inner:], inputs, weights, dot)

        total, weight_total = Variable("i32" if dot else "f32"), None
        exact: Term = total
        if group == 4 and as_bytes and as_bytes.shift:
            weight_total = Variable("i32")
            missing = Apply("arith.muli", (as_bytes.shift, weight_total), "i32")
            exact = Apply("arith.addi", (total, missing), "i32")
        term = substitute(result.term, {result.total: resize(exact, result.total.type)})

        order = logical_order(result.indices)
        if access(Index.over(order), columns, machine.lanes) is not Access.DENSE:
            order = rows + batch + columns
        tile = job.tile if job else best_tile(machine, extent(columns).static)
        target = Load(output, Index.over(order))
        return Contraction(machine, tile, sums, total, term, target, weight_total), order


def _name(kind: str, found: GemmView, along: Mapping[Loop, Index]) -> str:
    groups = found.batch, found.rows, found.windows + found.channels, found.columns
    sizes = (extent(axes_along(along, loops)).static or "D" for loops in groups if loops)
    return f"{kind}_{'x'.join(map(str, sizes))}"
