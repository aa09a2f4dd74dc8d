"""Joins the builds of one model for several CPUs into one module, at the end of dispatch creation.

Each build's symbols get the suffix of its CPU. A public function then only chooses among its
builds. Equal constants become one, and so does what the initializers make if they are all alike.
"""

import re
from collections.abc import Sequence

from hoistcheck.ir import constants, mlir
from hoistcheck.ir.mlir import Attribute, Operation
from hoistcheck.ir.walking import attributes_of, children, nested_ops, symbol_name
from hoistcheck.pipeline.cpu_check import CHOICE, is_device

_SUFFIX = re.compile(r"\.cpu(\d+)$")


def merge(first: Operation, others: Sequence[Operation]) -> None:
    """Moves the others into the first, which is for the CPU that all of them include."""
    for module in (first, *others):
        _inline_resources(module)
    publics = [op for op in children(first) if _is_public(op)]
    shared = [_shared_symbols(first, other) for other in others]
    names = [symbol_name(op) for op in publics]
    for function in publics:
        _rename(first, function, 0)
    for cpu, (other, same) in enumerate(zip(others, shared, strict=True), 1):
        kept = [op for op in children(other) if _name(op) not in same and not is_device(op)]
        for op in filter(_name, kept):
            _rename(other, op, cpu)
        with mlir.InsertionPoint(first.regions[0].blocks[0]):
            for op in kept:
                op.clone()
    for name, function in zip(names, publics, strict=True):
        _add_chooser(name, function, 1 + len(others))
    for op in children(first):
        if _is_public(op) and _SUFFIX.search(symbol_name(op)):
            _make_private(op)


def cpu_of(op: Operation) -> int:
    """Returns the CPU that a function of a merged module is for. An initializer is the first's."""
    found = _SUFFIX.search(_name(op))
    return int(found[1]) if found else 0


def _inline_resources(module: Operation) -> None:
    """IREE takes two resources for different values, and saves none that it has packed together."""
    for op in nested_ops(module):
        value = constants.value_of(op)
        if value is not None and constants.resource_name(value):
            label = next(name for name in constants.VALUE_ATTRIBUTES if name in op.attributes)
            op.attributes[label] = constants.as_dense(op)


def _shared_symbols(first: Operation, other: Operation) -> set[str]:
    """Returns the globals that two builds can share, and "" if their initializers are alike."""
    ours, theirs = (
        {_name(op): attributes_of(op) for op in children(module) if op.name == "util.global"}
        for module in (first, other)
    )
    same = {name for name in ours if theirs.get(name) == ours[name]}
    texts = [[str(op) for op in children(module) if not _name(op)] for module in (first, other)]
    initializers = (op for op in children(other) if not _name(op))
    used = {name for op in initializers for name in _referenced(op)}
    if texts[0] == texts[1] and used <= same:
        return same | {""}
    return {
        name for name in same if "initial_value" in ours[name] and "is_mutable" not in ours[name]
    }


def _referenced(op: Operation) -> set[str]:
    values = (each for inner in nested_ops(op) for each in attributes_of(inner).values())
    symbols = {each.value for each in values if isinstance(each, mlir.FlatSymbolRefAttr)}
    dispatches = any(inner.name == "flow.dispatch" for inner in nested_ops(op))
    return symbols | ({"an executable"} if dispatches else set())


def _rename(module: Operation, op: Operation, cpu: int) -> None:
    old, new = symbol_name(op), f"{symbol_name(op)}.cpu{cpu}"
    mlir.SymbolTable.replace_all_symbol_uses(old, new, module)
    op.attributes["sym_name"] = mlir.StringAttr.get(new)


def _add_chooser(name: str, function: Operation, count: int) -> None:
    """Adds a public function that calls the build for the chosen CPU."""
    kind = mlir.FunctionType(mlir.TypeAttr(function.attributes["function_type"]).value)
    attributes = attributes_of(function) | {"sym_name": mlir.StringAttr.get(name)}
    index = mlir.IndexType.get()
    with mlir.InsertionPoint(function), function.location:
        chooser = Operation.create("util.func", attributes=attributes, regions=1)
        body = chooser.regions[0].blocks.append(*kind.inputs)
        with mlir.InsertionPoint(body):
            source = {"global": mlir.FlatSymbolRefAttr.get(CHOICE)}
            choice = Operation.create("util.global.load", [index], attributes=source)
            cases = {
                "cases": Attribute.parse(f"array<i64: {', '.join(map(str, range(1, count)))}>")
            }
            # The default region comes first.
            switch = Operation.create(
                "scf.index_switch", kind.results, [choice.result], cases, regions=count
            )
            for cpu, region in enumerate(switch.regions):
                with mlir.InsertionPoint(region.blocks.append()):
                    callee = {"callee": mlir.FlatSymbolRefAttr.get(f"{name}.cpu{cpu}")}
                    call = Operation.create("util.call", kind.results, body.arguments, callee)
                    Operation.create("scf.yield", operands=call.results)
            Operation.create("util.return", operands=switch.results)


def _make_private(function: Operation) -> None:
    """It is never inlined, so that its dispatches can still be told from another CPU's."""
    function.attributes["sym_visibility"] = mlir.StringAttr.get("private")
    function.attributes["inlining_policy"] = Attribute.parse("#util.inline.never")
    if "iree.reflection" in function.attributes:
        del function.attributes["iree.reflection"]


def _is_public(op: Operation) -> bool:
    visibility = str(attributes_of(op).get("sym_visibility", '"public"'))
    return op.name == "util.func" and visibility == '"public"' and bool(children(op))


def _name(op: Operation) -> str:
    return symbol_name(op) if "sym_name" in op.attributes else ""
