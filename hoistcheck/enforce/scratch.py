"""Widening just in time.

Ensures that a weight is widened by a dispatch of its own, right before its consumer, with the same
arithmetic as before. A large weight goes through in panels, each with its part of the consumer.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

from iree.compiler import ir

from hoistcheck.analysis.contraction import Contraction
from hoistcheck.analysis.formula import Axes, Axis, Formula, Leaf, Term, atoms
from hoistcheck.enforce import builder, terms
from hoistcheck.enforce.barriers import barrier
from hoistcheck.enforce.contractions import with_weight
from hoistcheck.enforce.sources import Sources

# Panels start on a multiple of this, so that IREE's vector tiles fit them.
_PANEL_STEP = 32


@dataclass(frozen=True)
class _Panel:
    axis: Axis
    start: int
    size: int


def widen_for(
    contraction: Contraction, formula: Formula, sources: Sources, panels: int, *, repack: bool
) -> None:
    """Replaces the contraction's result. The insertion point is before it.

    With `repack`, the narrow data is stored in the consumer's layout, which const-eval makes.
    """
    op = contraction.op.handle
    order = contraction.stored_order(formula)
    dims = [formula.dims[dim] for dim in order]
    loops = [axis for dim in dims for axis in dim]
    tensors = {leaf: _tensor(leaf, loops if repack else None, sources) for leaf in formula.leaves}
    captured = terms.captures(formula.term, sources)
    element = op.operands[contraction.weight].type.element_type

    def contract(panel: _Panel | None, init: Any) -> Any:
        weight = _widen(formula.term, dims, tensors, captured, element, panel)
        return with_weight(contraction, barrier(weight), order, init)

    init, dim = op.operands[2], contraction.panel_dim(formula)
    if panels == 1 or dim is None:
        op.result.replace_all_uses_with(contract(None, init))
        return
    axis, *inner = formula.dims[dim]
    stride = prod(each.size for each in inner)
    size = -(-axis.size // panels)
    if size > _PANEL_STEP:
        size += -size % _PANEL_STEP
    output_dim = contraction.loops.output.index(contraction.loops.dims[contraction.weight][dim])
    result = builder.empty(builder.sizes_of(init), init.type.element_type)
    for start in range(0, axis.size, size):
        panel = _Panel(axis, start, min(size, axis.size - start))
        part = builder.extract_slice(init, output_dim, start * stride, panel.size * stride)
        result = builder.insert_slice(contract(panel, part), result, output_dim, start * stride)
    op.result.replace_all_uses_with(result)


def _tensor(leaf: Leaf, layout: list[Axis] | None, sources: Sources) -> tuple[Any, Axes]:
    """Returns a leaf with a dimension for each of its axes, and those axes."""
    axes = atoms(leaf.axes)
    shape = [axis.size for axis in axes]
    wanted = tuple(sorted(axes, key=layout.index)) if layout else axes
    constant = sources.constant(leaf.node)
    if wanted == axes or constant is None:
        return builder.reshape(sources.inline(leaf.node), shape), axes
    transposed = builder.generic(
        [(builder.reshape(constant, shape), [wanted.index(axis) for axis in axes])],
        (builder.empty([a.size for a in wanted], constant.type.element_type), range(len(axes))),
        len(axes),
        lambda arguments: arguments[0],
    )
    return barrier(transposed), wanted


def _widen(
    term: Term,
    dims: list[Axes],
    tensors: dict[Leaf, tuple[Any, Axes]],
    captured: dict[Term, Any],
    element: Any,
    panel: _Panel | None,
) -> Any:
    loops = [axis for dim in dims for axis in dim]
    sizes = {axis: panel.size if panel and axis is panel.axis else axis.size for axis in loops}
    inputs = []
    for value, axes in tensors.values():
        if panel and panel.axis in axes:
            value = builder.extract_slice(value, axes.index(panel.axis), panel.start, panel.size)
        inputs.append((value, [loops.index(axis) for axis in axes]))

    def position(axis: Axis) -> Any:
        dim = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), loops.index(axis))
        value = builder.create("linalg.index", ir.IndexType.get(), dim=dim)
        start = panel.start if panel and axis is panel.axis else 0
        return builder.arithmetic("add", value, builder.index(start))

    def body(arguments: Sequence[Any]) -> Any:
        elements: dict[Term, Any] = dict(zip(tensors, arguments, strict=False))
        return terms.evaluate(term, {**captured, **elements}, position)

    output = (builder.empty(list(sizes.values()), element), range(len(loops)))
    wide = builder.generic(inputs, output, len(loops), body)
    return builder.reshape(wide, [prod(sizes[axis] for axis in dim) for dim in dims])
