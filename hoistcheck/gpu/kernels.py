"""Replaces a dispatch that IREE has formed by kernels of our own."""

import hashlib
from dataclasses import dataclass
from itertools import product

from hoistcheck.gpu import executables
from hoistcheck.gpu.buffers import WORD, Buffer, needs_words, stored_bits
from hoistcheck.gpu.code import Code, Index, Point, UnservedError
from hoistcheck.gpu.decomposing import decompose
from hoistcheck.gpu.dispatches import Dispatch, Tensor, read_slice
from hoistcheck.gpu.elements import Elements, Inputs
from hoistcheck.gpu.executables import BINDING, PREFIX, Function
from hoistcheck.gpu.launching import Launcher, Result, becomes_part
from hoistcheck.gpu.reductions import Team
from hoistcheck.gpu.scalars import Scalars
from hoistcheck.gpu.schedules import Kernel, Schedule, schedule, split
from hoistcheck.gpu.shapes import Shapes
from hoistcheck.ir import builder, mlir
from hoistcheck.ir.mlir import Operation, Value
from hoistcheck.ir.types import element_bits, element_of, shape_of
from hoistcheck.ir.walking import children, producer, symbol_name
from hoistcheck.toolchain.targets import Gpu


@dataclass(frozen=True)
class _Signature:
    """A kernel's arguments: the scalars, the tensors that it reads, and then its result."""

    scalars: list[Value]
    reads: dict[Value, Tensor]
    in_words: tuple[bool, ...]
    output: Tensor | None
    """The tensor of which it writes only a part."""


def text_of(dispatch: Operation) -> bytes:
    """Returns what equal dispatches have in common."""
    return dispatch.get_asm(binary=True, use_local_scope=True)


class Kernels:
    """Writes the kernels of one module. Equal dispatches share theirs."""

    def __init__(self, module: Operation, gpu: Gpu, launcher: Launcher) -> None:
        self._module, self._gpu, self._launcher = module, gpu, launcher
        self._symbols = {symbol_name(op) for op in children(module) if "sym_name" in op.attributes}

    def replace(self, op: Operation) -> None:
        """If that raises UnservedError, the dispatch stays, and what was added has no use."""
        decompose(op)
        dispatch, text = Dispatch(op), text_of(op)
        if not self._gpu.is_alone:
            raise UnservedError("a module that is also for another kind of device")
        given = {inner: each for inner, each in dispatch.outside.items() if isinstance(each, Value)}
        made: dict[Value, Tensor] = {}
        with mlir.InsertionPoint(op), op.location:
            scalars = {inner: _passed(each) for inner, each in given.items()}
            host = Shapes(Scalars(Code(), self._gpu), scalars)
            for number, kernel in enumerate(split(dispatch)):
                signature = self._signature(dispatch, kernel, list(scalars), made)
                key = repr((number, signature.in_words)).encode() + text
                symbol = PREFIX + hashlib.sha256(key).hexdigest()[:12]
                element = element_of(kernel.tensor)
                per_word = WORD // stored_bits(element) if needs_words(element, self._gpu) else 1
                plan = schedule(kernel, per_word, self._gpu.threads)
                if symbol not in self._symbols:
                    self._define(symbol, dispatch, kernel, signature, plan)
                    self._symbols.add(symbol)
                target = kernel.store.operands[1] if kernel.store else kernel.tensor
                made[target] = self._call(host, symbol, dispatch, kernel, signature, plan)
        if not made.keys() >= dispatch.results.keys():
            raise UnservedError("a result that is never stored")
        for binding, result in dispatch.results.items():
            result.value.replace_all_uses_with(made[binding].value)
        op.erase()

    def _is_short(self, scalar: Value) -> bool:
        """Is it an index that goes to the kernel in 32 bits, which is all that SPIR-V reads?

        A Vulkan device need take only 128 bytes of scalars for a dispatch.
        """
        return self._gpu.is_spirv and isinstance(scalar.type, mlir.IndexType)

    def _signature(
        self, dispatch: Dispatch, kernel: Kernel, scalars: list[Value], made: dict[Value, Tensor]
    ) -> _Signature:
        reads = {}
        for value in kernel.reads:
            given = dispatch.outside.get(value)
            if isinstance(given, Tensor):
                reads[value] = given
            elif (op := producer(value)) and op.name == "arith.constant":
                reads[value] = Tensor(builder.clone(op, {}).result)
            elif op:
                reads[value] = made[value]
            else:
                raise UnservedError("a dispatch that reads its own result")
        output = None
        if (store := kernel.store) and not _stores_all(dispatch, store):
            start = made.get(store.operands[1]) or dispatch.outside.get(store.operands[1])
            output = start if isinstance(start, Tensor) else None
        in_words = tuple(self._launcher.reads_words(each.value) for each in reads.values())
        return _Signature(scalars, reads, in_words, output)

    def _call(
        self,
        host: Shapes,
        symbol: str,
        dispatch: Dispatch,
        kernel: Kernel,
        signature: _Signature,
        plan: Schedule,
    ) -> Tensor:
        code, sizes = host.code, host.sizes(kernel.tensor)
        operands: list[Value | Tensor] = [
            code.op("arith.index_cast", code.i32, host.scalar(each))
            if self._is_short(each)
            else host.scalar(each)
            for each in signature.scalars
        ]
        operands += signature.reads.values()
        if kernel.store:
            like = dispatch.like(kernel.store.operands[1])
            tie = len(operands) if signature.output else -1
            result = Result(like.value.type, like.dims, tie, becomes_part(like.value))
        else:
            pairs = zip(sizes, shape_of(kernel.tensor), strict=True)
            result = Result(
                kernel.tensor.type, tuple(code.value(n) for n, fixed in pairs if fixed < 0)
            )
        threads = code.product(*_tiles(code, sizes, plan)) * plan.team
        workgroups = code.value(code.pieces(threads, self._gpu.threads))
        operands += filter(None, [signature.output])
        return self._launcher.launch(code, dispatch.op, symbol, workgroups, operands, [result])[0]

    def _define(
        self, symbol: str, dispatch: Dispatch, kernel: Kernel, signature: _Signature, plan: Schedule
    ) -> None:
        gpu, count = self._gpu, len(signature.scalars)
        types = [
            "i32" if _is_narrow(each) or self._is_short(each) else str(each.type)
            for each in signature.scalars
        ]
        types += [BINDING] * (len(signature.reads) + 1)
        with executables.writing(self._module, gpu, symbol, types, gpu.threads) as function:
            scalars, code = function.scalars, function.scalars.code
            inputs = Inputs({}, {})
            for inner, given in zip(signature.scalars, function.arguments, strict=False):
                if self._is_short(inner):
                    given = code.op("arith.index_cast", code.index_type, given)
                elif _is_narrow(inner):
                    given = scalars.from_bits(given, inner.type)
                inputs.scalars[inner] = given
            elements = Elements(scalars, dispatch, inputs)
            bound = zip(
                signature.reads, signature.in_words, function.arguments[count:], strict=False
            )
            for value, words, binding in bound:
                element = element_of(signature.reads[value].value)
                size = code.product(*_extent(elements, dispatch, value))
                inputs.buffers[value] = Buffer.bound(scalars, gpu, binding, element, size, words)
            _write(function, gpu, elements, dispatch, kernel, plan)


def _is_narrow(scalar: Value) -> bool:
    return element_bits(scalar.type) < WORD


def _passed(scalar: Value) -> Value:
    """A narrow scalar goes to a kernel as its bits."""
    if not _is_narrow(scalar):
        return scalar
    bits, word = (mlir.IntegerType.get_signless(n) for n in (element_bits(scalar.type), WORD))
    return builder.convert(builder.reinterpret(scalar, bits), word, unsigned=True)


def _stores_all(dispatch: Dispatch, store: Operation) -> bool:
    box = read_slice(store, store.operands[0])
    return box.sizes == dispatch.extent(store) and all(each == 0 for each in box.offsets)


def _extent(shapes: Shapes, dispatch: Dispatch, value: Value) -> Point:
    if producer(value):
        return shapes.sizes(value)
    return shapes.indices(dispatch.extent(next(iter(value.uses)).owner.operation))


def _tiles(code: Code, sizes: Point, plan: Schedule) -> Point:
    return tuple(code.pieces(*each) for each in zip(sizes, plan.tile, strict=True))


def _write(
    function: Function,
    gpu: Gpu,
    elements: Elements,
    dispatch: Dispatch,
    kernel: Kernel,
    plan: Schedule,
) -> None:
    """A thread or an element past the end repeats the last, so that all reach each barrier."""
    code, sizes, store = elements.code, elements.sizes(kernel.tensor), kernel.store
    tiles, element = _tiles(code, sizes, plan), element_of(kernel.tensor)
    count = code.product(*tiles)
    number, lane = code.divide(function.workgroup * gpu.threads + function.thread, Index(plan.team))
    corner = code.unflattened(code.least(number, count + -1), tiles)
    points = [
        tuple(at * length + step for at, length, step in zip(corner, plan.tile, steps, strict=True))
        for steps in product(*map(range, plan.tile))
    ]
    fits = [
        length == 1 or (size.known is not None and not size.known % length)
        for size, length in zip(sizes, plan.tile, strict=True)
    ]
    inside = [
        tuple(
            at if ok else code.least(at, n + -1)
            for at, ok, n in zip(point, fits, sizes, strict=True)
        )
        for point in points
    ]
    elements.team = Team(plan.team, function.thread, gpu.threads) if plan.team > 1 else None
    values = elements.at(kernel.tensor, inside)

    words = needs_words(element, gpu)
    extent = elements.indices(dispatch.extent(store)) if store else sizes
    if words and len(sizes) == 1 and (not store or _stores_all(dispatch, store)):
        places = [point[0] for point in points]  # The last word's surplus falls on the padding.
    else:
        box = read_slice(store, kernel.tensor) if store else None
        places = [code.flattened(elements.within(box, at) if box else at, extent) for at in inside]
    size, binding = code.product(*extent), function.arguments[-1]
    output = Buffer.bound(function.scalars, gpu, binding, element, size, words)
    leads = code.compare("eq", code.value(lane), 0)
    is_inside = code.compare("slt", code.value(number), code.value(count))
    with code.when(code.binary("andi", leads, is_inside)):
        output.store(dict(zip(places, values, strict=True)))
