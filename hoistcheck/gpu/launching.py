"""The host's side of a kernel: its call, and the copies that let it work in whole words.

Vulkan drops an access to a word that is only partly inside a buffer. IREE also lets a dispatch
read a slice, or write a part of a concatenation, where it lies, which may be inside a word.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from hoistcheck.gpu.buffers import WORD, needs_words, stored_bits
from hoistcheck.gpu.code import Code, Index
from hoistcheck.gpu.dispatches import Tensor, mixed
from hoistcheck.ir import builder, constants, mlir
from hoistcheck.ir.mlir import Attribute, Operation, Type, Value
from hoistcheck.ir.types import element_of, shape_of
from hoistcheck.ir.walking import children, global_of, producer, symbol_name
from hoistcheck.toolchain.targets import Gpu

_VIEWS = ("flow.tensor.reshape", "flow.tensor.bitcast")


@dataclass(frozen=True)
class Result:
    """A tensor that a kernel writes."""

    type: Type
    dims: tuple[Value, ...]
    tie: int = -1
    """The operand that it starts as, if any."""
    is_part: bool = False
    """Whether it becomes a part of another tensor."""


def origin(value: Value) -> Value:
    """Returns the value of which another is a view."""
    while (op := producer(value)) and op.name in _VIEWS:
        value = op.operands[0]
    return value


def becomes_part(value: Value) -> bool:
    users = (use.owner.operation for use in value.uses)
    return any(
        op.name == "flow.tensor.update" or (op.name in _VIEWS and becomes_part(op.result))
        for op in users
    )


class Launcher:
    """Calls the kernels of one module, in program order."""

    def __init__(self, module: Operation, gpu: Gpu) -> None:
        self._gpu = gpu
        self._padded: dict[Value, Tensor] = {}
        self._globals = {
            symbol_name(op): constants.value_of(op)
            for op in children(module)
            if op.name == "util.global" and "is_mutable" not in op.attributes
        }

    def stored_value(self, value: Value) -> Attribute | None:
        """Returns the constant or the parameter that a value is, if it is one."""
        op = producer(origin(value))
        if op and op.name == "util.global.load":
            return self._globals.get(global_of(op))
        return constants.value_of(op) if op and not len(op.operands) else None

    def reads_words(self, value: Value) -> bool:
        """Is a tensor that a kernel only reads taken as words? A constant always lies in such."""
        return needs_words(element_of(value), self._gpu) or self._is_embedded(value)

    def launch(
        self,
        code: Code,
        like: Operation,
        symbol: str,
        workgroups: Value,
        operands: Sequence[Value | Tensor],
        results: Sequence[Result],
    ) -> list[Tensor]:
        """Calls a kernel on the device of another op, and returns its results."""
        ties = [each.tie for each in results]
        given = [
            self._operand(code, each, number in ties) if isinstance(each, Tensor) else each
            for number, each in enumerate(operands)
        ]
        made = [self._result(code, each, given) for each in results]
        groups = (
            [workgroups],
            [each.value if isinstance(each, Tensor) else each for each in given],
            [dim for each in given if isinstance(each, Tensor) for dim in each.dims],
            [dim for each in made for dim in each.dims],
        )
        attributes = {
            "entry_points": mlir.Attribute.parse(f"[@{symbol}::@{symbol}]"),
            "operandSegmentSizes": mlir.DenseI32ArrayAttr.get(list(map(len, groups))),
            "tied_operands": mlir.ArrayAttr.get(
                [mlir.IntegerAttr.get(code.index_type, tie) for tie in ties]
            ),
        }
        if "stream.affinity" in like.attributes:
            attributes["stream.affinity"] = like.attributes["stream.affinity"]
        values = [value for group in groups for value in group]
        call = Operation.create("flow.dispatch", [each.type for each in made], values, attributes)
        return [
            self._unpadded(code, Tensor(value, actual.dims), wanted)
            for value, actual, wanted in zip(call.results, made, results, strict=True)
        ]

    def _is_embedded(self, value: Value) -> bool:
        stored = self.stored_value(value)
        return stored is not None and constants.holds_data(stored)

    def _is_ragged(self, type_: Type) -> bool:
        tensor = mlir.ShapedType(type_)
        fixed = prod(size for size in tensor.shape if size >= 0)
        return bool(fixed * stored_bits(tensor.element_type) % WORD)

    def _operand(self, code: Code, tensor: Tensor, is_written: bool) -> Tensor:
        value, source = tensor.value, origin(tensor.value)
        if not needs_words(element_of(value), self._gpu):
            return tensor
        if not is_written and (source in self._padded or self._is_embedded(value)):
            return self._padded.get(source, tensor)
        op = producer(source)
        if not self._is_ragged(value.type) and not (op and op.name == "flow.tensor.slice"):
            return tensor
        count = _count(code, value.type, tensor.dims)
        flat, room = (
            _reshaped(tensor, _row(code, count, value.type)),
            _room(code, count, value.type),
        )
        empty = builder.create("flow.tensor.empty", room.type, *room.dims)
        groups = [empty], room.dims, [code.value(Index())], [flat.value], flat.dims
        return Tensor(_grouped("flow.tensor.update", room.type, *groups), room.dims)

    def _result(self, code: Code, result: Result, given: Sequence[Value | Tensor]) -> Result:
        if result.tie >= 0:
            start = given[result.tie]
            assert isinstance(start, Tensor)
            return Result(start.value.type, start.dims)
        element = mlir.ShapedType(result.type).element_type
        if needs_words(element, self._gpu) and (result.is_part or self._is_ragged(result.type)):
            return _room(code, _count(code, result.type, result.dims), result.type)
        return result

    def _unpadded(self, code: Code, tensor: Tensor, wanted: Result) -> Tensor:
        if tensor.value.type == wanted.type and tensor.dims == wanted.dims:
            return tensor
        count = _count(code, wanted.type, wanted.dims)
        row, extent = _row(code, count, wanted.type), ([code.value(Index())], [code.value(count)])
        flat = _grouped(
            "flow.tensor.slice", row.type, [tensor.value], tensor.dims, *extent, row.dims
        )
        self._padded[flat] = tensor
        return _reshaped(Tensor(flat, row.dims), wanted)


def _count(code: Code, type_: Type, dims: Sequence[Value]) -> Index:
    sizes = mixed(mlir.ShapedType(type_).shape, list(dims))
    return code.product(*(Index(n) if isinstance(n, int) else code.index(n) for n in sizes))


def _row(code: Code, count: Index, like: Type) -> Result:
    size = code.value(count) if count.known is None else count.known
    type_ = builder.tensor_type([size], mlir.ShapedType(like).element_type)
    return Result(type_, () if isinstance(size, int) else (size,))


def _room(code: Code, count: Index, like: Type) -> Result:
    """It is always longer than asked for, or IREE would drop the copy."""
    per_word = WORD // stored_bits(mlir.ShapedType(like).element_type)
    return _row(code, code.pieces(count + 1, per_word) * per_word, like)


def _reshaped(tensor: Tensor, like: Result) -> Tensor:
    if shape_of(tensor.value) == mlir.ShapedType(like.type).shape:
        return tensor
    value = _grouped("flow.tensor.reshape", like.type, [tensor.value], tensor.dims, like.dims)
    return Tensor(value, like.dims)


def _grouped(name: str, type_: Type, *groups: Sequence[Value]) -> Value:
    segments = mlir.DenseI32ArrayAttr.get(list(map(len, groups)))
    operands = (value for group in groups for value in group)
    return builder.create(name, type_, *operands, operandSegmentSizes=segments)
