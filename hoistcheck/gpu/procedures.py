"""Rewrites the procedures of `lowering/` for a GPU, where each of their rows gets a thread."""

from collections.abc import Sequence

from hoistcheck.gpu import executables
from hoistcheck.gpu.buffers import Buffer, needs_words
from hoistcheck.gpu.code import Code, Index, UnservedError
from hoistcheck.gpu.dispatches import read_call
from hoistcheck.gpu.executables import Function
from hoistcheck.gpu.launching import Launcher, Result, becomes_part
from hoistcheck.gpu.scalars import Read
from hoistcheck.ir import builder, mlir
from hoistcheck.ir.mlir import Operation, Value
from hoistcheck.ir.types import element_of
from hoistcheck.ir.walking import children, nested_ops, symbol_name
from hoistcheck.lowering.procedures import MARK
from hoistcheck.toolchain.targets import Gpu


def procedures_in(module: Operation) -> dict[str, Operation]:
    """Returns the executables that are procedures, by name."""
    return {symbol_name(op): op for op in children(module) if MARK in op.attributes}


def callee_of(call: Operation) -> str:
    """Returns the executable that a `flow.dispatch` runs."""
    return mlir.SymbolRefAttr(mlir.ArrayAttr(call.attributes["entry_points"])[0]).value[0]


def define(module: Operation, gpu: Gpu, procedure: Operation) -> None:
    """Adds the executable for `redirect`. It takes the number of rows first."""
    if not gpu.is_alone:
        raise UnservedError("a module that is for one kind of device")
    (source,) = children(children(procedure)[1])
    body = source.regions[0].blocks[0]
    types = ["index", *(str(each.type) for each in body.arguments)]
    with executables.writing(module, gpu, _name(procedure), types, gpu.threads) as function:
        code, (rows, *arguments) = function.scalars.code, function.arguments
        row = code.value(function.workgroup * gpu.threads + function.thread)
        memory = _Memory(function, gpu, source, row)
        with code.when(code.compare("slt", row, rows)):
            function.scalars.block(body, arguments, lambda value: value, memory.translate)


def redirect(call: Operation, gpu: Gpu, procedure: Operation, launcher: Launcher) -> None:
    """Replaces a call of a procedure."""
    code, old = Code(), read_call(call)
    results = [
        Result(each.value.type, each.dims, tie + 1 if tie >= 0 else -1, becomes_part(each.value))
        for each, tie in zip(old.results, old.ties, strict=True)
    ]
    with mlir.InsertionPoint(call), call.location:
        (rows,) = old.workload
        workgroups = code.value(code.pieces(code.index(rows), gpu.threads))
        operands = [rows, *old.operands]
        made = launcher.launch(code, call, _name(procedure), workgroups, operands, results)
    for before, after in zip(old.results, made, strict=True):
        before.value.replace_all_uses_with(after.value)
    call.erase()


def _name(procedure: Operation) -> str:
    return executables.PREFIX + symbol_name(procedure)


class _Memory:
    """Translates the ops that touch a procedure's buffers and variables."""

    def __init__(self, function: Function, gpu: Gpu, source: Operation, row: Value) -> None:
        self._scalars, self._gpu, self._row = function.scalars, gpu, row
        self._buffers: dict[Value, Buffer] = {}
        self._variables = {
            op.result: self._cells(op.result)
            for op in nested_ops(source)
            if op.name == "memref.alloca"
        }

    def _cells(self, variable: Value) -> list[Value]:
        code, held = self._scalars.code, self._scalars.held(element_of(variable))
        segments = mlir.DenseI32ArrayAttr.get([0, 0])
        space = ", #spirv.storage_class<Function>" if self._gpu.is_spirv else ""
        types = (f"memref<1x{each}{space}>" for each in code.halved([held]))
        return [
            builder.create("memref.alloca", mlir.Type.parse(each), operandSegmentSizes=segments)
            for each in types
        ]

    def translate(self, op: Operation, read: Read) -> Sequence[Value] | None:
        code = self._scalars.code
        if op.name in ("stream.dispatch.workgroup.id", "memref.alloca"):
            return [self._row]
        if op.name == "stream.binding.subspan":
            binding, _, *dims = op.operands
            element, shape = element_of(op.result), mlir.ShapedType(op.result.type).shape
            count = code.index(read(dims[0])) if dims else Index(shape[0])
            words = needs_words(element, self._gpu)
            buffer = Buffer.bound(self._scalars, self._gpu, read(binding), element, count, words)
            self._buffers[op.result] = buffer
            return [buffer.memory]
        if op.name == "memref.load":
            return [self._load(op.operands[0], read(op.operands[1]))]
        if op.name == "memref.store":
            value, memory, place = op.operands
            self._store(read(value), memory, read(place))
            return []
        return None

    def _load(self, memory: Value, place: Value) -> Value:
        code = self._scalars.code
        if memory in self._buffers:
            return self._buffers[memory].load(code.index(place), changes=True)
        cells = self._variables[memory]
        halves = [builder.create("memref.load", element_of(each), each, place) for each in cells]
        return code.joined(halves, [self._scalars.held(element_of(memory))])[0]

    def _store(self, value: Value, memory: Value, place: Value) -> None:
        code = self._scalars.code
        if memory in self._buffers:
            self._buffers[memory].store({code.index(place): value})
            return
        for half, cell in zip(code.halves([value]), self._variables[memory], strict=True):
            Operation.create("memref.store", operands=[half, cell, place])
