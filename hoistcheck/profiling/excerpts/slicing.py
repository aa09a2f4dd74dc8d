"""Copies one weight, what is computed from it alone, and the ops that read that, to a new module.

Whatever else those ops read becomes an argument of the module's one function.
"""

from collections.abc import Iterable, Sequence

from hoistcheck.analysis.expressions import Expressions
from hoistcheck.ir import global_ops, mlir
from hoistcheck.ir.graph import Node, Op
from hoistcheck.ir.mlir import Operation, Value
from hoistcheck.ir.names import SYMBOL_PREFIX
from hoistcheck.ir.walking import global_of, nested_ops
from hoistcheck.toolchain.flags import HoistingFlags

_COMPUTES = ("arith.", "iree_linalg_ext.", "linalg.", "math.", "tensor.")
_MOST_READERS = 8


def slice_weight(module: Operation, key: str) -> mlir.Module | None:
    """Returns the part of a module around the weight with this identity, if it has one."""
    expressions = Expressions(module, {}, HoistingFlags.threshold)
    derived = {node for node, root in expressions.roots.items() if root.key == key}
    for node in expressions.hoisting.constants:
        if node.op and not derived.isdisjoint(node.op.inputs):
            derived.add(node)
    reads = [read for each in expressions.reads.values() for read in each if read.node in derived]
    reads = reads[:_MOST_READERS]
    if not reads:
        return None
    readers = list(dict.fromkeys(r.op for r in reads if r.op.name.startswith(_COMPUTES)))
    results = [result for op in readers for result in op.results]
    results += dict.fromkeys(read.node for read in reads if read.op not in readers)
    inputs = [node for op in readers for node in op.inputs]
    constants = _made_from(filter(expressions.hoisting.is_const, (*inputs, *results)))
    makers = [node.op for node in sorted(constants, key=expressions.rank) if node.op]
    ops = list(dict.fromkeys((*makers, *sorted(readers, key=lambda op: op.position))))
    arguments = [node for node in dict.fromkeys(inputs) if node.op not in ops]
    return _assemble(expressions, arguments, ops, results)


def _made_from(starts: Iterable[Node]) -> dict[Node, None]:
    found = dict.fromkeys(starts)
    pending = list(found)
    while pending:
        op = pending.pop().op
        fresh = [node for node in (op.inputs if op else ()) if node not in found]
        found |= dict.fromkeys(fresh)
        pending += fresh
    return found


def _assemble(
    expressions: Expressions, arguments: Sequence[Node], ops: Sequence[Op], results: Sequence[Node]
) -> mlir.Module:
    module = mlir.Module.create()
    types = [node.value.type for node in arguments]
    signature = mlir.FunctionType.get(types, [node.value.type for node in results])
    attributes: dict[str, mlir.Attribute] = {
        "sym_name": mlir.StringAttr.get("main"),
        "function_type": mlir.TypeAttr.get(signature),
    }
    with mlir.InsertionPoint(module.body):
        function = Operation.create("func.func", attributes=attributes, regions=1)
    block = function.regions[0].blocks.append(*types)
    copies = dict(zip((node.value for node in arguments), block.arguments, strict=True))
    loaded: dict[str, Value] = {}
    with mlir.InsertionPoint(block):
        for op in ops:
            if op.name == "util.global.load":
                symbol = global_of(op.handle)
                if symbol not in loaded:
                    source = expressions.graph.globals[symbol]
                    loaded[symbol] = _copy_global(symbol, source, op, f"w{len(loaded)}", function)
                copies[op.results[0].value] = loaded[symbol]
                continue
            copy = op.handle.clone().operation
            for each in (copy, *nested_ops(copy)):
                for number, operand in enumerate(each.operands):
                    each.operands[number] = copies.get(operand, operand)
            copies |= zip(op.handle.results, copy.results, strict=True)
        Operation.create("func.return", operands=[copies[node.value] for node in results])
    return module


def _copy_global(symbol: str, source: Operation, load: Op, name: str, function: Operation) -> Value:
    """A constant that hoistcheck had moved into a global becomes a constant again."""
    type_ = load.handle.result.type
    if symbol.startswith(SYMBOL_PREFIX):
        value = {"value": source.attributes["initial_value"]}
        return Operation.create("arith.constant", [type_], attributes=value).result
    kept = (key for key in ("initial_value", "inlining_policy") if key in source.attributes)
    with mlir.InsertionPoint(function):
        global_ops.define(name, type_, **{key: source.attributes[key] for key in kept})
    return global_ops.load(name, type_)
