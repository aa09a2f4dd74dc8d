"""Fusing a weight into its matmul or convolution.

The wide weight never exists as a whole. `fuse` sums over the narrow data and corrects the result,
where that is exact or moves only a scale. `widen_tiles` and `widen_in_body` keep the arithmetic.
"""

from collections.abc import Callable, Sequence
from functools import partial

from hoistcheck.analysis.records import Candidate, Consumer, Offer, Refusal, Use
from hoistcheck.analysis.stock import hoistability
from hoistcheck.expr.terms import Apply, Argument, Constant, Load, loads_in, subterms
from hoistcheck.ir import builder, mlir
from hoistcheck.ir.loops import Dims
from hoistcheck.ir.mlir import Type, Value
from hoistcheck.ir.types import element_of
from hoistcheck.lifting.contractions import Contraction
from hoistcheck.lifting.formulas import Formula
from hoistcheck.methods import emit_scalar
from hoistcheck.methods.base import Choice, Match, Method, Site
from hoistcheck.methods.contractions import NAMED_MATMULS, stored_order, with_weight
from hoistcheck.methods.rescaling import PAYLOADS, Rescaling, plan_rescaling
from hoistcheck.methods.settings import Costs, Widen
from hoistcheck.methods.sources import Sources
from hoistcheck.toolchain.targets import TargetKind

_Rewrite = Callable[[Sources], None]


class Fused(Method[_Rewrite | None]):
    name = Widen.FUSED

    def match(self, site: Site) -> Match[_Rewrite | None] | Refusal:
        if site.use.consumer is Consumer.ELEMENTWISE:
            return Match(Offer(self.name, "IREE fuses elementwise ops", site.gpu_drawback), None)
        contraction = site.read.contraction
        if not contraction or not site.may_replace_consumer:
            return Refusal(self.name, "its consumer needs the wide tensor")
        if site.use.packed:
            return Refusal(self.name, "a data-tiled kernel needs the wide type")
        formula = site.formula
        if not formula:
            return Refusal(self.name, "its chain is not elementwise")
        rescaling = plan_rescaling(contraction, formula, exact=site.read.quantized)
        tiles = _can_widen_tiles(contraction, formula)
        drawback = site.gpu_drawback
        if site.scope.target.kind is TargetKind.VMVX:
            drawback = "VMVX would interpret a conversion for each product"
        if rescaling and (rescaling.exact or (rescaling.scales_only and not tiles)):
            rewrite, detail = partial(fuse, contraction, formula, rescaling), "sums the narrow data"
        elif tiles:
            rewrite, detail = partial(widen_tiles, contraction, formula), "widens tile by tile"
        elif rescaling:
            rewrite = partial(widen_in_body, contraction, formula, rescaling.payload)
            detail, drawback = "widens for each product", "IREE would not tile its consumer"
        else:
            return Refusal(self.name, "its chain cannot be fused")
        rescales = rewrite.func is fuse
        offer = Offer(
            self.name,
            f"its consumer {detail}",
            drawback,
            rescales=rescales,
            narrow=True,
            skips=site.skips,
        )
        return Match(offer, rewrite)

    def cost(self, candidate: Candidate, use: Use, offer: Offer, costs: Costs) -> float:
        if not use.consumer.contracts:
            return costs.through_scratch(candidate.elements)
        if offer.rescales and not candidate.widened:
            return 0
        if use.reuse == 1:
            rate = costs.fused_row_ns
        elif use.innermost:
            rate = costs.fused_ns if offer.rescales else costs.fused_tile_ns
        else:
            rate = costs.fused_conv_ns if use.consumer is Consumer.CONV else costs.fused_scalar_ns
        return candidate.elements * (use.reuse or costs.dynamic_reuse) * rate

    def emit(self, choice: Choice[_Rewrite | None], sources: Sources) -> None:
        if choice.found:
            choice.found(sources)
        else:
            choice.site.read.redirect(sources.inline(choice.site.read.node))


def _can_widen_tiles(contraction: Contraction, formula: Formula) -> bool:
    """Can the weight be widened within the matmul's dispatch, a tile at a time?

    IREE's CPU backend gives its matmul tiling only to a body that casts, multiplies and adds. A
    named matmul keeps it when the widening is a separate op in the same dispatch.
    """
    tiled = contraction.op.name in NAMED_MATMULS or contraction.reuse == 1
    if contraction.is_data_tiled or contraction.is_convolution or not tiled:
        return False
    return all(
        isinstance(part, Apply | Constant | Argument)
        or (
            isinstance(part, Load)
            and part.type in PAYLOADS
            and formula.whole_dims(part) is not None
        )
        for part in subterms(formula.term)
    )


def fuse(
    contraction: Contraction, formula: Formula, rescaling: Rescaling, sources: Sources
) -> None:
    """Replaces the contraction's result. The insertion point is before it."""
    loops, op = contraction.loops, contraction.op.handle
    other, init = op.operands[contraction.other], op.operands[2]
    wide = element_of(init)
    narrowed = _only_low_half_is_used(contraction)
    element = mlir.IntegerType.get_signless(32) if narrowed else wide

    def cast_other(value: Value) -> Value:
        for cast in contraction.casts[contraction.other]:
            if narrowed:
                return builder.convert(value, element, unsigned=cast.name == "arith.extui")
            value = builder.create(cast.name, cast.result.type, value)
        return value

    def accumulate(arguments: Sequence[Value]) -> Value:
        factors = list(arguments[:2])
        factors[contraction.other] = cast_other(factors[contraction.other])
        weight = factors[contraction.weight]
        factors[contraction.weight] = builder.convert(weight, element, unsigned=rescaling.unsigned)
        return builder.arithmetic("add", arguments[2], builder.arithmetic("mul", *factors))

    inputs: list[builder.Operand] = [(other, loops.maps[contraction.other])]
    inputs.insert(
        contraction.weight, _operand(rescaling.payload, contraction, formula, sources, True)
    )
    sizes = builder.sizes_of(init)
    output = (builder.zeros(sizes, element), loops.output)
    total = builder.generic(inputs, output, loops.count, accumulate, loops.reductions)

    # The corrections run over the result's dimensions only.
    operands: dict[object, tuple[Value, Dims]] = {"total": (total, loops.output)}
    known = emit_scalar.captures(formula, sources)
    for correction in rescaling.corrections:
        for load in loads_in(correction.operand):
            operands[load] = _operand(load, contraction, formula, sources, False)
    if rescaling.has_offset:
        operands["rows"] = _row_sums(contraction, other, element, cast_other)
    if not contraction.starts_at_zero:
        operands["init"] = (init, loops.output)

    def correct(arguments: Sequence[Value]) -> Value:
        given = dict(zip(operands, arguments, strict=False))
        value = given["total"]
        for step in rescaling.corrections:
            operand = builder.convert(emit_scalar.evaluate(step.operand, known | given), element)
            if step.verb in ("add", "sub"):
                operand = builder.arithmetic("mul", operand, given["rows"])
            value = builder.arithmetic(step.verb, value, operand)
        value = builder.convert(value, wide)
        return builder.arithmetic("add", value, given["init"]) if "init" in given else value

    if len(operands) > 1 or rescaling.corrections or narrowed:
        inputs = [(v, [loops.output.index(n) for n in indexed]) for v, indexed in operands.values()]
        result = builder.empty(sizes, wide), range(len(sizes))
        total = builder.generic(inputs, result, len(sizes), correct)
    op.result.replace_all_uses_with(total)


def widen_tiles(contraction: Contraction, formula: Formula, sources: Sources) -> None:
    """Replaces the contraction's result by that of a dispatch that also holds the widening."""
    op, loops = contraction.op.handle, contraction.loops
    order = stored_order(contraction, formula)
    indexed = [loops.dims[contraction.weight][dim] for dim in order]
    shape = [contraction.op.operands[contraction.weight].type.sizes[dim] for dim in order]
    loads = {load: _operand(load, contraction, formula, sources, False) for load in formula.loads}
    known = emit_scalar.captures(formula, sources)

    def widen(arguments: Sequence[Value]) -> Value:
        return emit_scalar.evaluate(formula.term, known | dict(zip(loads, arguments, strict=False)))

    init = op.operands[2]
    sizes = builder.sizes_of(init)

    def contract() -> Value:
        inputs = [(value, [indexed.index(n) for n in along]) for value, along in loads.values()]
        wide = builder.empty(shape, element_of(op.operands[contraction.weight]))
        weight = builder.generic(inputs, (wide, range(len(shape))), len(shape), widen)
        start = builder.zeros(sizes, element_of(init)) if contraction.starts_at_zero else init
        return with_weight(contraction, weight, order, start)

    op.result.replace_all_uses_with(builder.dispatch(init.type, sizes, contract))


def widen_in_body(
    contraction: Contraction, formula: Formula, payload: Load, sources: Sources
) -> None:
    """Replaces the contraction by one that computes an element of the weight for each product."""
    op, loops = contraction.op.handle, contraction.loops
    loads = {
        load: _operand(load, contraction, formula, sources, load is payload)
        for load in formula.loads
    }
    known = emit_scalar.captures(formula, sources)

    def accumulate(arguments: Sequence[Value]) -> Value:
        elements = known | dict(zip(loads, arguments[1:], strict=False))
        factors = [arguments[0]]
        factors.insert(contraction.weight, emit_scalar.evaluate(formula.term, elements))
        for position, casts in enumerate(contraction.casts):
            for cast in casts:
                factors[position] = builder.create(cast.name, cast.result.type, factors[position])
        return builder.arithmetic("add", arguments[-1], builder.arithmetic("mul", *factors))

    other = op.operands[contraction.other], loops.maps[contraction.other]
    output = op.operands[2], loops.output
    inputs: list[builder.Operand] = [other, *loads.values()]
    total = builder.generic(inputs, output, loops.count, accumulate, loops.reductions)
    op.result.replace_all_uses_with(total)


def _operand(
    load: Load, contraction: Contraction, formula: Formula, sources: Sources, unit_dims: bool
) -> tuple[Value, Dims]:
    """Returns a load with a dimension for each loop that indexes it, in its stored order."""
    dims = formula.whole_dims(load)
    assert dims is not None
    sizes = contraction.op.operands[contraction.weight].type.sizes
    dims = [dim for dim, size in enumerate(sizes) if size == 1 and unit_dims] + dims
    value = builder.reshape(
        sources.inline(formula.nodes[load.buffer]), [sizes[dim] for dim in dims]
    )
    return value, tuple(contraction.loops.dims[contraction.weight][dim] for dim in dims)


def _row_sums(
    contraction: Contraction, other: Value, element: Type, cast: Callable[[Value], Value]
) -> tuple[Value, Dims]:
    indexed = contraction.loops.dims[contraction.other]
    summed = frozenset(d for d, loop in enumerate(indexed) if loop in contraction.loops.reductions)
    kept = [dim for dim in range(len(indexed)) if dim not in summed]
    init = builder.zeros([builder.size_of(other, dim) for dim in kept], element)
    sums = builder.generic(
        [(other, range(len(indexed)))],
        (init, kept),
        len(indexed),
        lambda arguments: builder.arithmetic("add", arguments[1], cast(arguments[0])),
        summed,
    )
    return sums, tuple(indexed[dim] for dim in kept)


def _only_low_half_is_used(contraction: Contraction) -> bool:
    """Is this an i64 sum that is at once truncated, as MatMulInteger's is?

    The low 32 bits of a sum of products depend only on the low 32 bits of the factors.
    """
    op = contraction.op
    if op.results[0].type.element != "i64" or len(contraction.casts[contraction.other]) != 1:
        return False
    pending = list(op.results)
    while pending:
        node = pending.pop()
        for user in node.users:
            if user.name in hoistability.RESHAPES:
                pending += user.results
            elif user.name != "tensor.dim" and not (
                user.loops
                and user.loops.is_elementwise
                and user.loops.inputs == 1
                and [child.name for child in user.children] == ["arith.trunci", "linalg.yield"]
                and user.operands[0] is node
                and user.results[0].type.bits <= 32
            ):
                return False
    return True
