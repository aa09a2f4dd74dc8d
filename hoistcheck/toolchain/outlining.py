"""Moves large integer constants into globals, as IREE itself does in a later phase.

Global optimization scans every element of an integer constant for its range, several times over.
That is most of its time on a quantized model, and it would be paid again in each of our runs.
"""

from typing import Any

from iree.compiler import ir

from hoistcheck.toolchain.library import nested_ops

SYMBOL_PREFIX = "__constant_outlined_"

_LEAST_ELEMENTS = 1 << 16
_OPAQUE = frozenset({"flow.dispatch.region", "flow.dispatch.workgroups", "linalg.generic"})


def outline_weights(module: Any) -> None:
    """Gives each such constant a global that is never inlined. Equal constants share one."""
    body = module.regions[0].blocks[0]
    functions = [view.operation for view in body.operations if view.operation.name == "util.func"]
    constants = [op for f in functions for op in nested_ops(f, _OPAQUE) if _is_weight(op)]
    symbols: dict[Any, str] = {}
    for op in constants:
        value = op.attributes["value"]
        if value not in symbols:
            symbols[value] = f"{SYMBOL_PREFIX}{len(symbols)}"
            attributes = {
                "sym_name": ir.StringAttr.get(symbols[value]),
                "sym_visibility": ir.StringAttr.get("private"),
                "type": ir.TypeAttr.get(value.type),
                "initial_value": value,
                "inlining_policy": ir.Attribute.parse("#util.inline.never"),
            }
            start = ir.InsertionPoint.at_block_begin(body)
            ir.Operation.create("util.global", attributes=attributes, loc=op.location, ip=start)
        attributes = {
            "global": ir.FlatSymbolRefAttr.get(symbols[value]),
            "is_immutable": ir.UnitAttr.get(),
        }
        load = ir.Operation.create(
            "util.global.load",
            [value.type],
            [],
            attributes,
            loc=op.location,
            ip=ir.InsertionPoint(op),
        )
        op.result.replace_all_uses_with(load.result)
        op.erase()


def _is_weight(op: Any) -> bool:
    if op.name != "arith.constant":
        return False
    value = op.attributes["value"]
    dense = isinstance(value, ir.DenseIntElementsAttr) and not value.is_splat
    return dense and len(value) >= _LEAST_ELEMENTS
