"""What each call does with a candidate, as far as it bears on how the candidate is widened."""

from hoistcheck.analysis.chains.contraction import as_contraction, can_widen_tiles, plan_fusion
from hoistcheck.analysis.chains.formula import Formulas
from hoistcheck.analysis.expressions import Read
from hoistcheck.analysis.records import Consumer, Use
from hoistcheck.ir.graph import Op


def describe_use(read: Read, formulas: Formulas) -> Use:
    """Returns the kind of a consumer, and the rewrites that it allows."""
    if contraction := as_contraction(read.op, read.node):
        formula = formulas.of(read.node)
        dim = contraction.panel_dim(formula) if formula else None
        rescales = bool(formula and plan_fusion(contraction, formula, exact=read.quantized))
        return Use(
            Consumer.CONV if contraction.is_convolution else Consumer.MATMUL,
            reuse=contraction.reuse,
            innermost=contraction.spans_innermost,
            packed=contraction.is_packed,
            fusable=rescales or bool(formula and can_widen_tiles(contraction, formula)),
            rescales=rescales,
            panels=formula.dims[dim][0].size if formula and dim is not None else 1,
        )
    if look_ups(read):
        return Use(Consumer.GATHER, fusable=formulas.of(read.node) is not None)
    if read.op.name == "iree_linalg_ext.gather" and read.op.operands[0] is read.node:
        return Use(Consumer.GATHER)
    if read.op.loops and not read.op.loops.reductions:
        return Use(Consumer.ELEMENTWISE)
    return Use(Consumer.CONV if "conv" in read.op.name else Consumer.OTHER)


def look_ups(read: Read) -> list[Op]:
    """Returns the `tensor.extract` ops of a structured op that reads the value in no other way."""
    if not read.op.loops or read.node in read.op.operands:
        return []
    nested = [op for op in read.op.descendants() if read.node in op.operands]
    return nested if all(op.name == "tensor.extract" for op in nested) else []
