"""Rewrites the composite ops of a dispatch into generic ones, with IREE's own passes."""

from hoistcheck.ir import builder, mlir
from hoistcheck.ir.mlir import Operation
from hoistcheck.ir.mlir_io import run_passes
from hoistcheck.ir.walking import children, ops_in

_AGGREGATES = ("iree_linalg_ext.dequantize_affine", "iree_linalg_ext.quantize_affine")
_PASSES = {"linalg.softmax": "iree-codegen-decompose-softmax"} | {
    name: f"iree-linalg-ext-decompose-aggregated-ops{{filter-ops={name}}}" for name in _AGGREGATES
}


def decompose(dispatch: Operation) -> None:
    for op in [each for each in children(dispatch) if each.name in _PASSES]:
        module, block = builder.alone_in_module(op)
        run_passes(module.operation, f"func.func({_PASSES[op.name]})")
        values = dict(zip(block.arguments, op.operands, strict=True))
        *parts, end = ops_in(block)
        with mlir.InsertionPoint(op):
            for part in parts:
                values.update(zip(part.results, builder.clone(part, values).results, strict=True))
        op.result.replace_all_uses_with(values[end.operands[0]])
        op.erase()
