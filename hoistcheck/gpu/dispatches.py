"""Reads a `flow.dispatch.workgroups`: its operands and results, and the slices that it takes."""

from dataclasses import dataclass
from itertools import islice

from hoistcheck.gpu.code import UnservedError
from hoistcheck.ir import mlir
from hoistcheck.ir.mlir import Operation, Value
from hoistcheck.ir.types import shape_of
from hoistcheck.ir.walking import ops_in

DISPATCH = "flow.dispatch.workgroups"
LOAD = "iree_tensor_ext.dispatch.tensor.load"
STORE = "iree_tensor_ext.dispatch.tensor.store"

Size = int | Value


@dataclass(frozen=True)
class Tensor:
    """A tensor outside a dispatch."""

    value: Value
    dims: tuple[Value, ...] = ()
    """Its dynamic sizes."""


@dataclass(frozen=True)
class Call:
    """The operands and results of an op that starts a dispatch."""

    workload: list[Value]
    operands: list[Value | Tensor]
    results: list[Tensor]
    ties: list[int]
    """For each result, the operand that it updates in place, or -1."""


@dataclass(frozen=True)
class Slice:
    """A box of elements in a tensor."""

    offsets: list[Size]
    sizes: list[Size]
    strides: list[Size]
    kept: list[int]
    """The dimensions that the box's own type has. It may drop those of size 1."""


def is_tensor(value: Value) -> bool:
    return isinstance(value.type, mlir.RankedTensorType)


def operand_groups(op: Operation) -> list[list[Value]]:
    """Returns the operands of an op that has several lists of them."""
    operands = iter(op.operands)
    counts = mlir.DenseI32ArrayAttr(op.attributes["operandSegmentSizes"])
    return [list(islice(operands, count)) for count in counts]


def mixed(static: list[int], dynamic: list[Value]) -> list[Size]:
    """Returns a list of sizes with the values in the places of those that are dynamic."""
    values, unknown = iter(dynamic), mlir.ShapedType.get_dynamic_size()
    return [next(values) if each == unknown else each for each in static]


def read_call(op: Operation) -> Call:
    workload, operands, operand_dims, result_dims = operand_groups(op)
    dims = iter(operand_dims + result_dims)

    def sized(value: Value) -> Tensor:
        if mlir.RankedTensorType(value.type).encoding is not None:
            raise UnservedError("a tensor with an encoding")
        return Tensor(value, tuple(next(dims) for size in shape_of(value) if size < 0))

    ties = [-1] * len(op.results)
    if "tied_operands" in op.attributes:
        ties = [mlir.IntegerAttr(n).value for n in mlir.ArrayAttr(op.attributes["tied_operands"])]
    given = [sized(each) if is_tensor(each) else each for each in operands]
    return Call(workload, given, list(map(sized, op.results)), ties)


def read_slice(op: Operation, box: Value) -> Slice:
    """Returns the slice that an op loads, stores or extracts, whose elements are `box`."""
    offsets, sizes, strides = (
        mixed(list(mlir.DenseI64ArrayAttr(op.attributes[f"static_{name}"])), values)
        for name, values in zip(
            ("offsets", "sizes", "strides"), operand_groups(op)[-3:], strict=True
        )
    )
    shape, kept = shape_of(box), list[int]()
    for dim, size in enumerate(sizes):
        must_stay = len(sizes) - dim == len(shape) - len(kept)
        if must_stay or size != 1 or shape[len(kept) : len(kept) + 1] == [1]:
            kept.append(dim)
    return Slice(offsets, sizes, strides, kept)


class Dispatch:
    """A dispatch that IREE has formed."""

    def __init__(self, op: Operation) -> None:
        self.op, self.call = op, read_call(op)
        body = op.regions[0].blocks[0]
        self.ops = ops_in(body)
        arguments = list(body.arguments)
        self.outside = dict(zip(arguments, self.call.operands, strict=False))
        """The operand for each argument that has one."""
        untied = iter(arguments[len(self.outside) :])
        self.results = {
            next(untied) if tie < 0 else arguments[tie]: result
            for tie, result in zip(self.call.ties, self.call.results, strict=True)
        }
        """The result for each argument that is stored to."""

    def like(self, binding: Value) -> Tensor:
        """Returns a tensor of the type and sizes that an argument has."""
        found = self.results.get(binding) or self.outside.get(binding)
        if not isinstance(found, Tensor):
            raise UnservedError("a binding that is not an argument")
        return found

    def extent(self, op: Operation) -> list[Size]:
        """Returns the sizes of the whole tensor that an op loads from or stores to."""
        (binding,), dims = operand_groups(op)[-5:-3]
        return mixed(shape_of(self.like(binding).value), dims)
