"""Fusing a weight into its matmul or convolution.

Both rewrites ensure that the wide weight never exists as a whole. `fuse` requires a `Fusion`, and
applies the zero point and scale to the result: integers stay the same, and floats differ by
rounding. `widen_tiles` requires `can_widen_tiles`, and keeps the arithmetic.
"""

from collections.abc import Callable, Sequence
from typing import Any

from iree.compiler import ir

from hoistcheck.analysis.chains.contraction import Contraction, Fusion
from hoistcheck.analysis.chains.formula import Formula, Leaf, Term, subterms, whole_dims
from hoistcheck.analysis.stock import hoistability
from hoistcheck.ir import builder
from hoistcheck.methods import emit_scalar
from hoistcheck.methods.contractions import with_weight
from hoistcheck.methods.sources import Sources


def fuse(contraction: Contraction, formula: Formula, fusion: Fusion, sources: Sources) -> None:
    """Replaces the contraction's result. The insertion point is before it."""
    loops, op = contraction.loops, contraction.op.handle
    other, init = op.operands[contraction.other], op.operands[2]
    wide = init.type.element_type
    narrowed = _only_low_half_is_used(contraction)
    element = ir.IntegerType.get_signless(32) if narrowed else wide

    def cast_other(value: Any) -> Any:
        for cast in contraction.casts[contraction.other]:
            if narrowed:
                return builder.convert(value, element, unsigned=cast.name == "arith.extui")
            value = builder.create(cast.name, cast.result.type, value)
        return value

    def accumulate(arguments: Sequence[Any]) -> Any:
        factors = list(arguments[:2])
        factors[contraction.other] = cast_other(factors[contraction.other])
        weight = factors[contraction.weight]
        factors[contraction.weight] = builder.convert(weight, element, unsigned=fusion.unsigned)
        return builder.arithmetic("add", arguments[2], builder.arithmetic("mul", *factors))

    inputs = [(other, loops.maps[contraction.other])]
    inputs.insert(contraction.weight, _operand(fusion.payload, contraction, formula, sources, True))
    sizes = builder.sizes_of(init)
    output = (builder.zeros(sizes, element), loops.output)
    total = builder.generic(inputs, output, loops.count, accumulate, loops.reductions)

    # The corrections run over the result's dimensions only.
    operands: dict[Term | str, builder.Operand] = {"total": (total, loops.output)}
    known: dict[Term, Any] = {}
    for correction in fusion.corrections:
        known |= emit_scalar.captures(correction.operand, sources)
        for leaf in subterms(correction.operand):
            if isinstance(leaf, Leaf):
                operands[leaf] = _operand(leaf, contraction, formula, sources, False)
    if fusion.has_offset:
        operands["rows"] = _row_sums(contraction, other, element, cast_other)
    if not contraction.starts_at_zero:
        operands["init"] = (init, loops.output)

    def correct(arguments: Sequence[Any]) -> Any:
        given = dict(zip(operands, arguments, strict=False))
        leaves: dict[Term, Any] = {t: value for t, value in given.items() if isinstance(t, Leaf)}
        value = given["total"]
        for step in fusion.corrections:
            operand = builder.convert(
                emit_scalar.evaluate(step.operand, {**known, **leaves}), element
            )
            if step.verb in ("add", "sub"):
                operand = builder.arithmetic("mul", operand, given["rows"])
            value = builder.arithmetic(step.verb, value, operand)
        value = builder.convert(value, wide)
        return builder.arithmetic("add", value, given["init"]) if "init" in given else value

    if len(operands) > 1 or fusion.corrections or narrowed:
        inputs = [(v, [loops.output.index(n) for n in indexed]) for v, indexed in operands.values()]
        output = (builder.empty(sizes, wide), tuple(range(len(sizes))))
        total = builder.generic(inputs, output, len(sizes), correct)
    op.result.replace_all_uses_with(total)


def widen_tiles(contraction: Contraction, formula: Formula, sources: Sources) -> None:
    """Replaces the contraction's result by that of a dispatch that also holds the widening."""
    op, loops = contraction.op.handle, contraction.loops
    order = contraction.stored_order(formula)
    indexed = [loops.dims[contraction.weight][dim] for dim in order]
    shape = [contraction.op.operands[contraction.weight].type.sizes[dim] for dim in order]
    leaves = {leaf: _operand(leaf, contraction, formula, sources, False) for leaf in formula.leaves}
    known = emit_scalar.captures(formula.term, sources)

    def widen(arguments: Sequence[Any]) -> Any:
        return emit_scalar.evaluate(
            formula.term, known | dict(zip(leaves, arguments, strict=False))
        )

    init = op.operands[2]
    sizes = builder.sizes_of(init)
    dynamic = [size for size in sizes if not isinstance(size, int)]
    segments = {"operandSegmentSizes": ir.DenseI32ArrayAttr.get([len(dynamic), 0])}
    region = ir.Operation.create("flow.dispatch.region", [init.type], dynamic, segments, regions=2)
    with ir.InsertionPoint(region.regions[0].blocks.append()):
        inputs = [(value, [indexed.index(n) for n in along]) for value, along in leaves.values()]
        wide = builder.empty(shape, op.operands[contraction.weight].type.element_type)
        weight = builder.generic(inputs, (wide, range(len(shape))), len(shape), widen)
        if contraction.starts_at_zero:
            init = builder.zeros(sizes, init.type.element_type)
        result = with_weight(contraction, weight, order, init)
        ir.Operation.create("flow.return", operands=[result])
    op.result.replace_all_uses_with(region.result)


def _operand(
    leaf: Leaf, contraction: Contraction, formula: Formula, sources: Sources, unit_dims: bool
) -> builder.Operand:
    """Returns a leaf with a dimension for each loop that indexes it, in its stored order."""
    dims = whole_dims(leaf, formula.dims)
    assert dims is not None
    sizes = contraction.op.operands[contraction.weight].type.sizes
    dims = [dim for dim, size in enumerate(sizes) if size == 1 and unit_dims] + dims
    value = builder.reshape(sources.inline(leaf.node), [sizes[dim] for dim in dims])
    return value, [contraction.loops.dims[contraction.weight][dim] for dim in dims]


def _row_sums(
    contraction: Contraction, other: Any, element: Any, cast: Callable[[Any], Any]
) -> builder.Operand:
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
    return sums, [indexed[dim] for dim in kept]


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
