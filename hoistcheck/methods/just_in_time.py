"""Widening just in time.

Ensures that a weight is widened by a dispatch of its own, right before its consumer, with the same
arithmetic as before. A large weight goes through in slices, each with its part of the consumer.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from hoistcheck.analysis.records import Offer
from hoistcheck.expr.indices import Axes, Axis, extent
from hoistcheck.expr.terms import Load, Term
from hoistcheck.ir import builder, mlir
from hoistcheck.ir.barriers import barrier
from hoistcheck.ir.graph import Op
from hoistcheck.ir.mlir import Type, Value
from hoistcheck.ir.types import element_bits, element_of, shape_of
from hoistcheck.lifting.contractions import Contraction, loops_in
from hoistcheck.lifting.formulas import Formula, axes_of
from hoistcheck.methods import emit_scalar
from hoistcheck.methods.base import Choice, Match, Method, Site
from hoistcheck.methods.contractions import stored_order, with_weight
from hoistcheck.methods.settings import Widen
from hoistcheck.methods.sources import Sources

# Slices start on a multiple of this, so that IREE's vector tiles fit them.
_SLICE_STEP = 32


@dataclass(frozen=True)
class _Slice:
    axis: Axis
    start: int
    size: int


class JustInTime(Method[Formula | None]):
    """Given a formula, it rewrites the contraction. Otherwise the chain is computed as it is."""

    name = Widen.JUST_IN_TIME

    def match(self, site: Site) -> Match[Formula | None]:
        contraction = site.read.contraction
        formula = site.formula if site.may_replace_consumer else None
        dim = _sliced_dim(contraction, formula) if contraction and formula else None
        slices = formula.dims[dim][0].size.factor if formula and dim is not None else 1
        drawback = "IREE may need no scratch for it" if site.is_expansion else site.gpu_drawback
        offer = Offer(
            self.name,
            "its consumer stays as it is",
            drawback,
            slices,
            skips=site.skips if formula else (),
        )
        return Match(offer, formula)

    def anchor(self, choice: Choice[Formula | None]) -> Op:
        """A whole weight is widened once before a loop, rather than in it."""
        read = choice.site.read
        loops = [each for each in read.op.ancestors() if each.name in ("scf.for", "scf.while")]
        outside = [loop for loop in loops if read.node.scope in [*loop.ancestors()]]
        return outside[-1] if outside and choice.panels == 1 else read.op

    def emit(self, choice: Choice[Formula | None], sources: Sources) -> None:
        read, candidate = choice.site.read, choice.candidate
        # One wide copy serves all its consumers, unless it is too large for that.
        whole = (choice.shared and choice.panels == 1) or self.anchor(choice) is not read.op
        if whole or not choice.found or not read.contraction:
            read.redirect(sources.in_scratch(read.node))
            return
        repack = (
            read.contraction.is_data_tiled and candidate.sources_die and len(candidate.uses) == 1
        )
        widen_for(read.contraction, choice.found, sources, choice.panels, repack=repack)


def _sliced_dim(contraction: Contraction, formula: Formula) -> int | None:
    """Returns the weight's first dimension that the output has and the other input lacks."""
    loops = contraction.loops
    other = [loop for each in loops.maps[contraction.other].results for loop in loops_in(each)]
    for dim, loop in enumerate(loops.dims[contraction.weight]):
        if formula.dims[dim] and loop in loops.output and loop not in other:
            return dim
    return None


def widen_for(
    contraction: Contraction, formula: Formula, sources: Sources, slices: int, *, repack: bool
) -> None:
    """Replaces the contraction's result. The insertion point is before it.

    With `repack`, the narrow data is stored in the consumer's layout, which const-eval makes.
    """
    op = contraction.op.handle
    order = stored_order(contraction, formula)
    dims = [formula.dims[dim] for dim in order]
    loops = [axis for dim in dims for axis in dim]
    tensors = {
        load: _tensor(formula, load, loops if repack else None, sources) for load in formula.loads
    }
    captured = emit_scalar.captures(formula, sources)
    element = element_of(op.operands[contraction.weight])

    def contract(part: _Slice | None, init: Value) -> Value:
        weight = _widen(formula.term, dims, tensors, captured, element, part)
        return with_weight(contraction, barrier(weight), order, init)

    init, dim = op.operands[2], _sliced_dim(contraction, formula)
    if slices == 1 or dim is None:
        op.result.replace_all_uses_with(contract(None, init))
        return
    axis, *inner = formula.dims[dim]
    stride = extent(inner).factor
    size = -(-axis.size.factor // slices)
    if size > _SLICE_STEP:
        size += -size % _SLICE_STEP
    output_dim = contraction.loops.output.index(contraction.loops.dims[contraction.weight][dim])
    sizes, accumulator = builder.sizes_of(init), element_of(init)
    result = builder.empty(sizes, accumulator)
    # IREE would compute all of the initial value in each dispatch that takes a slice of it.
    whole = None if contraction.starts_at_zero else barrier(init)
    for start in range(0, axis.size.factor, size):
        part = _Slice(axis, start, min(size, axis.size.factor - start))
        sizes[output_dim] = width = part.size * stride
        if whole is None:
            first = builder.zeros(sizes, accumulator)
        else:
            first = builder.extract_slice(whole, output_dim, start * stride, width)
        result = builder.insert_slice(contract(part, first), result, output_dim, start * stride)
    op.result.replace_all_uses_with(result)


def _tensor(
    formula: Formula, load: Load, layout: list[Axis] | None, sources: Sources
) -> tuple[Value, Axes]:
    """Returns a load's tensor with a dimension for each of its axes, and those axes."""
    node, axes = formula.nodes[load.buffer], axes_of(load)
    shape = [axis.size.factor for axis in axes]
    wanted = tuple(sorted(axes, key=layout.index)) if layout else axes
    constant = sources.constant(node)
    if wanted == axes or constant is None:
        return builder.reshape(sources.inline(node), shape), axes
    transposed = builder.generic(
        [(builder.reshape(constant, shape), [wanted.index(axis) for axis in axes])],
        (builder.empty([a.size.factor for a in wanted], element_of(constant)), range(len(axes))),
        len(axes),
        lambda arguments: arguments[0],
    )
    return barrier(transposed), wanted


def _widen(
    term: Term,
    dims: list[Axes],
    tensors: dict[Load, tuple[Value, Axes]],
    captured: emit_scalar.Known,
    element: Type,
    part: _Slice | None,
) -> Value:
    axes = [axis for dim in dims for axis in dim]
    sizes = {axis: part.size if part and axis is part.axis else axis.size.factor for axis in axes}
    pair = _pair_axis(axes, tensors, element, part)
    loops = [axis for axis in axes if axis is not pair]
    inputs = []
    for value, indexed in tensors.values():
        if pair in indexed:
            value = builder.bitcast(value, shape_of(value)[:-1], _doubled(element_of(value)))
        if part and part.axis in indexed:
            value = builder.extract_slice(value, indexed.index(part.axis), part.start, part.size)
        inputs.append((value, [loops.index(axis) for axis in indexed if axis is not pair]))

    def element_at(half: int, arguments: Sequence[Value]) -> Value:
        def position(axis: Axis) -> Value:
            if axis is pair:
                return builder.index(half)
            value = builder.loop_index(loops.index(axis))
            start = part.start if part and axis is part.axis else 0
            return builder.arithmetic("add", value, builder.index(start))

        known = dict(captured)
        for (load, (tensor, indexed)), value in zip(tensors.items(), arguments, strict=False):
            known[load] = _half(value, half, element_of(tensor)) if pair in indexed else value
        return emit_scalar.evaluate(term, known, position)

    def body(arguments: Sequence[Value]) -> Value:
        low = element_at(0, arguments)
        return _joined(low, element_at(1, arguments)) if pair else low

    init = builder.empty([sizes[axis] for axis in loops], _doubled(element) if pair else element)
    wide = builder.generic(inputs, (init, range(len(loops))), len(loops), body)
    shape = [prod(sizes[axis] for axis in dim) for dim in dims]
    return builder.bitcast(wide, shape, element) if pair else builder.reshape(wide, shape)


def _pair_axis(
    axes: list[Axis], tensors: dict[Load, tuple[Value, Axes]], element: Type, part: _Slice | None
) -> Axis | None:
    """Returns an innermost axis of 2, such as a byte's nibbles, if it can go inside the element.

    IREE vectorizes along the innermost loop. Computing both values at once, as the halves of one
    little-endian integer, is about three times as fast as a loop of 2.
    """
    if len(axes) < 2 or axes[-1].size.factor != 2 or (part and part.axis is axes[-1]):
        return None
    pair = axes[-1]
    spanning = [(value, indexed) for value, indexed in tensors.values() if pair in indexed]
    elements = (element, *(element_of(value) for value, _ in spanning))
    fits = all(
        isinstance(e, mlir.IntegerType | mlir.FloatType) and e.width in (8, 16, 32)
        for e in elements
    )
    return pair if fits and all(indexed[-1] is pair for _, indexed in spanning) else None


def _doubled(element: Type) -> Type:
    return mlir.IntegerType.get_signless(2 * element_bits(element))


def _half(value: Value, half: int, element: Type) -> Value:
    shift = builder.integer(half * element_bits(element), value.type)
    shifted = builder.unsigned_op("shrui", value, shift)
    bits = builder.convert(shifted, mlir.IntegerType.get_signless(element_bits(element)))
    return builder.reinterpret(bits, element)


def _joined(low: Value, high: Value) -> Value:
    bits, wide = mlir.IntegerType.get_signless(element_bits(low.type)), _doubled(low.type)
    low, high = (
        builder.convert(builder.reinterpret(half, bits), wide, unsigned=True)
        for half in (low, high)
    )
    shift = builder.integer(bits.width, wide)
    return builder.unsigned_op("ori", low, builder.unsigned_op("shli", high, shift))
