"""Cuts a model's layers out of its lowered IR, so that each can be compiled and timed alone.

A layer is a weight's chain, the ops that read it, and the neighbours that could be fused with
those. It becomes an entry point that takes no arguments: its inputs are zeros behind a barrier.
Sizes that are dynamic in the model stay dynamic, and have their values in a workload.
"""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from hoistcheck.analysis.expressions import Expressions, Read
from hoistcheck.analysis.growth import is_view
from hoistcheck.analysis.records import Analysis, Candidate, Consumer, Placement
from hoistcheck.analysis.weights import describe_weights
from hoistcheck.ir import builder, mlir, mlir_io
from hoistcheck.ir.graph import Node, Op
from hoistcheck.ir.mlir import Operation, Value
from hoistcheck.ir.types import element_of
from hoistcheck.ir.walking import attributes_of, children, nested_ops, symbol_name
from hoistcheck.pipeline.dynamic_sizes import Sizes, sizes_in_call
from hoistcheck.pipeline.layer_records import Call, LayerShape

_LEAST_BYTES = 1 << 16
"""Widening less than this for an op that is no contraction takes too little time to matter."""
_LONGEST_EPILOGUE = 8
_CHEAP = ("arith.constant", "linalg.fill", "linalg.pack", "tensor.empty", "tensor.pad")
_FUNCTIONS = ("util.func", "func.func")


@dataclass(frozen=True)
class _Cut:
    candidate: Candidate
    reads: list[Read]
    core: list[Op]
    """The consumers, and what is made for them."""
    ops: list[Op]
    """The same with their epilogues, in program order."""
    sizes: Sizes = field(default_factory=dict)

    @property
    def inputs(self) -> list[Node]:
        inside = set(self.ops)
        return list({n: None for op in self.ops for n in op.inputs if n.op not in inside})


def cut_layers(
    lowered: Path,
    analysis: Analysis,
    calls: Sequence[Call],
    output: Path,
) -> list[LayerShape]:
    """Writes a module with entry points for each shape of layer that the calls run."""
    twins: dict[str, list[str]] = defaultdict(list)
    for candidate in {each.id: each for each in analysis.candidates}.values():
        twins[_value(candidate)].append(candidate.id)
    with mlir_io.opened(lowered) as module:
        expressions = Expressions(module, {}, analysis.threshold)
        nodes = *expressions.candidates, *describe_weights(expressions, tiles_late=False)
        records = dict(zip(nodes, analysis.candidates, strict=True))
        by_weight: dict[str, list[_Cut]] = defaultdict(list)
        for call in calls:
            for cut in _cuts(expressions, records, call):
                by_weight[_value(cut.candidate)].append(cut)
        alike: dict[Hashable, list[str]] = defaultdict(list)
        for weight, cuts in by_weight.items():
            alike[tuple(map(_kind, cuts))].append(weight)
        shapes = []
        for number, weights in enumerate(alike.values()):
            cuts = by_weight[weights[0]]
            names = tuple(f"hoistcheck_layer{number}_{turn}" for turn in range(len(cuts)))
            for name, cut in zip(names, cuts, strict=True):
                _emit(module, name, cut)
            members = (dict.fromkeys([by_weight[w][0].candidate.id, *twins[w]]) for w in weights)
            digest = "".join(_digest(cut.ops, cut.sizes) for cut in cuts)
            shapes.append(LayerShape(names, _describe(cuts[0]), digest, tuple(map(tuple, members))))
        _save_only(module, [name for shape in shapes for name in shape.entry_points], output)
    return shapes


def keep_layers(layers: Path, entry_points: Collection[str], output: Path) -> None:
    """Writes a module with only some of the entry points that `cut_layers` made."""
    with mlir_io.opened(layers) as module:
        _save_only(module, entry_points, output)


def convolves(path: Path) -> bool:
    """Does the IR in a file have a named convolution?"""
    with mlir_io.opened(path) as module:
        return any(op.name.startswith("linalg.") and "conv" in op.name for op in nested_ops(module))


def _value(candidate: Candidate) -> str:
    """Returns what a weight shares with its twins in other functions."""
    return candidate.roots[0].key if candidate.is_root else candidate.twin_of or candidate.id


def _cuts(expressions: Expressions, records: Mapping[Node, Candidate], call: Call) -> list[_Cut]:
    """Leaves out a layer whose sizes depend on data."""
    cuts = [
        _cut(expressions, candidate, expressions.reads[node])
        for node, candidate in records.items()
        if candidate.function == call.function
        and _is_layer(candidate, expressions.reads.get(node, ()))
    ]
    sizes = sizes_in_call(expressions.graph.module, call, [n for cut in cuts for n in cut.inputs])
    known = (cut for cut in cuts if all(node in sizes for node in cut.inputs))
    return [replace(cut, sizes={node: sizes[node] for node in cut.inputs}) for cut in known]


def _is_layer(candidate: Candidate, reads: Sequence[Read]) -> bool:
    """A look-up reads so little of its table that there is nothing to choose."""
    large = candidate.result_bytes >= _LEAST_BYTES
    consumers = [use.consumer for use in candidate.uses]
    return (
        candidate.has_source
        and all(read.op.loops and read.op.parent is read.op.function for read in reads)
        and any(each.contracts or (large and each is not Consumer.GATHER) for each in consumers)
    )


def _cut(expressions: Expressions, candidate: Candidate, reads: list[Read]) -> _Cut:
    consumers = [read.op for read in reads]
    after = [each for op in consumers for each in _epilogue(op)]
    ops = _with_producers(expressions, [*consumers, *after])
    return _Cut(candidate, reads, _with_producers(expressions, consumers), ops)


def _epilogue(op: Op) -> list[Op]:
    found: list[Op] = []
    while len(found) < _LONGEST_EPILOGUE and len(op.results) == len(op.results[0].users) == 1:
        op = op.results[0].users[0]
        if not (is_view(op) or op.name == "linalg.unpack" or _is_elementwise(op)):
            break
        found.append(op)
    return found


def _with_producers(expressions: Expressions, ops: Iterable[Op]) -> list[Op]:
    found = dict.fromkeys(ops)
    pending = list(found)
    while pending:
        for node in pending.pop().inputs:
            op = node.op
            if op and op not in found and (expressions.hoisting.is_const(node) or _prepares(op)):
                found[op] = None
                pending.append(op)
    return sorted(found, key=lambda op: op.position)


def _prepares(op: Op) -> bool:
    """Does it only set up, move or dequantize what its consumer reads?"""
    if op.name in _CHEAP or is_view(op):
        return True
    if not op.loops or not op.loops.is_elementwise:
        return False
    made = op.results[0].type
    same_size = (each.type for each in op.operands if each.type.shape == made.shape)
    return op.loops.copies or any(each.bits < made.bits for each in same_size)


def _is_elementwise(op: Op) -> bool:
    return bool(op.loops and op.loops.is_elementwise)


def _kind(cut: _Cut) -> Hashable:
    uses = (use.at(placement) for use in cut.candidate.uses for placement in Placement)
    offers = tuple((offer.method, offer.tiles) for use in uses for offer in use.offers)
    return _digest(cut.core, cut.sizes), offers, cut.candidate.cannot_fold


def _digest(ops: Sequence[Op], sizes: Sizes) -> str:
    """Leaves out the values of constants, and the order of the ops."""

    def line(op: Op) -> str:
        attributes = attributes_of(op.handle) if op.operands else {}
        types = [(str(node.type), sizes.get(node)) for node in (*op.operands, *op.results)]
        return ascii((op.name, types, [(name, str(each)) for name, each in attributes.items()]))

    lines = sorted(line(each) for op in ops if op.operands for each in (op, *op.descendants()))
    return hashlib.sha256("".join(lines).encode()).hexdigest()[:40]


def _describe(cut: _Cut) -> str:
    read, use = max(
        zip(cut.reads, cut.candidate.uses, strict=True), key=lambda pair: pair[1].consumer.contracts
    )
    weight = cut.candidate.result_type.rpartition("x")[0]
    result = "x".join("?" if n is None else str(n) for n in read.op.results[0].type.shape or ())
    return f"{use.consumer} by {weight}x{cut.candidate.element_type} to {result}"


def _emit(module: Operation, name: str, cut: _Cut) -> None:
    attributes: dict[str, mlir.Attribute] = {
        "sym_name": mlir.StringAttr.get(name),
        "function_type": mlir.TypeAttr.get(mlir.FunctionType.get([], [])),
    }
    with mlir.InsertionPoint(module.regions[0].blocks[0]):
        function = Operation.create("util.func", attributes=attributes, regions=1)
    with mlir.InsertionPoint(function.regions[0].blocks.append()):
        numbers = sorted({number for node in cut.inputs for number in cut.sizes[node]})
        opaque = {number: _opaque(builder.index(number)) for number in numbers}
        values = {node.value: _stand_in(node, cut.sizes[node], opaque) for node in cut.inputs}
        for op in cut.ops:
            copy = builder.clone(op.handle, values)
            values |= dict(zip(op.handle.results, copy.results, strict=True))
        inside = set(cut.ops)
        for node in (node for op in cut.ops for node in op.results):
            if inside.isdisjoint(node.users):
                _opaque(values[node.value])
        Operation.create("util.return")


def _stand_in(node: Node, sizes: Sequence[int], opaque: Mapping[int, Value]) -> Value:
    if sizes and not node.type.is_tensor:
        return opaque[sizes[0]]
    dynamic = iter(sizes)
    shape = [next(dynamic) if size is None else size for size in node.type.shape or ()]
    zeros = _opaque(builder.zeros(shape, element_of(node.value)))
    if not sizes:
        return zeros if node.type.is_tensor else builder.extract(zeros, [])
    # IREE loses a dynamic size at a barrier, so the sizes become dynamic after it.
    segments = mlir.DenseI32ArrayAttr.get([1, 0, len(sizes)])
    operands = zeros, *(opaque[size] for size in sizes)
    return builder.create(
        "flow.tensor.reshape", node.value.type, *operands, operandSegmentSizes=segments
    )


def _opaque(value: Value) -> Value:
    """Unlike hoistcheck's marked barriers, this one stays in the module."""
    return builder.create("util.optimization_barrier", value.type, value)


def _save_only(module: Operation, entry_points: Collection[str], output: Path) -> None:
    for op in children(module):
        if op.name in _FUNCTIONS and symbol_name(op) not in entry_points:
            op.attributes["sym_visibility"] = mlir.StringAttr.get("private")
    mlir_io.run_passes(module, "symbol-dce")
    mlir_io.save(module, output)
