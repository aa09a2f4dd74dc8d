"""Draws TFLite models of one operator: its forms, ranks, sizes and which operands are constants."""

import contextlib
import zlib

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from tests.frontend.tflite.models import Graph, Model
from tests.generators import manners, values
from tests.generators.cases import Case, Tolerance

QUANTIZED = ("int8", "uint8", "int16")
_MOVED = ("float32", "int8", "uint8", "int16", "int32", "int64")
GENERATORS = {}
"""For each row of the table, a function that adds its operator to a `Draw`."""


def generates(*names):
    def register(function):
        GENERATORS.update(dict.fromkeys(names, function))
        return function

    return register


class Draw(Graph):
    """A model under construction, with one call of it.

    A form is `float`, one of QUANTIZED, a way to store weights, or `plain` and a type.
    """

    def __init__(self, kind, seed):
        super().__init__(Model([zlib.crc32(kind.encode()), seed]), "float")
        self.kind, self.seed, self.feeds = kind, seed, []
        self.tolerance, self.must_fail = Tolerance(), False
        self.may_be_dynamic, self.delegates = True, True
        self.large = manners.large_sizes(self.random, seed)

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def chance(self, share=0.5):
        return bool(self.random.random() < share)

    def between(self, low, high):
        return int(self.random.integers(low, high + 1))

    def size(self, least=1):
        if self.large and self.chance():
            return self.large.pop(0)
        return max(self.pick(1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 17), least)

    def shape(self, least_rank=1, most_rank=4):
        shape = [self.size() for _ in range(self.between(least_rank, most_rank))]
        if shape and np.prod(shape) < 100 and self.chance(0.15):
            shape[-1] = self.pick(32, 64, 67)
        return shape

    def axis(self, rank):
        return self.between(-rank, rank - 1)

    def broadcast_from(self, shape):
        kept = shape[self.between(0, len(shape)) :] if self.chance(0.4) else shape
        return [1 if self.chance(0.25) else size for size in kept]

    def forms(self, *forms):
        """Picks a form. An integer may be a step from LiteRT's, whose kernels use fixed point."""
        self.form = self.pick(*forms)
        self.tolerance.steps, self.tolerance.share = int(self.form in QUANTIZED), 0.6
        return self.form

    @property
    def dtype(self):
        return (
            self.form
            if self.is_integer
            else self.form.removeprefix("plain ")
            if "plain" in self.form
            else "float32"
        )

    def activation(self, shape=(), name=None, scale=0.03, zero=-9):
        if "plain" in self.form:
            return self.tensor(self.dtype, shape, name)
        return super().activation(shape, name, scale, zero)

    def values(self, shape, *, tame=False, specials=True):
        if tame and not self.is_integer:
            return values.tame(self.random, self.dtype, shape)
        return values.hostile(self.random, self.dtype, shape, specials=specials)

    def given(self, array, constant=0.1, **quantization):
        """Adds an operand in the graph's form: a constant at some odds, or else an input."""
        return self._bound(self.activation(array.shape, **quantization), array, constant)

    def setting(self, numbers, dtype="int32", constant=1.0):
        """Adds a plain operand, such as a shape or some indices."""
        array = np.asarray(numbers, dtype)
        return self._bound(self.tensor(dtype, array.shape), array, constant)

    def _bound(self, number, array, constant):
        if self.chance(constant):
            self.table.tensors[number].buffer = self.model.buffer(array)
        else:
            self.table.inputs.append(number)
            self.feeds.append(np.asarray(array))
        return number

    def emit(self, inputs, output=None, options=None, **fields):
        """Adds the operator, and makes its results the model's."""
        found = self.op(self.kind, inputs, output, options, **fields)
        self.output(*(found if isinstance(found, list) else [found]))

    def _free_sizes(self):
        """Lets the call give some sizes of the inputs, between the batch and the channels."""
        share = self.pick(0, 0, 0.5, 1) * self.may_be_dynamic
        for tensor in (self.table.tensors[each] for each in self.table.inputs):
            if len(shape := tensor.shape) > 2:
                free = [None if self.chance(share) else size for size in shape[1:-1]]
                _set_dims(tensor, [shape[0], *free, shape[-1]])

    def _embed(self):
        """Puts other operators around this one. Returns what NumPy does for those after it."""
        ports, operators = (
            list(zip(self.table.inputs, self.feeds, strict=True)),
            self.table.operators,
        )
        self.table.inputs, self.table.operators, self.feeds = [], [], []
        for port, array in ports:
            if array.ndim and array.size and array.dtype.name in _MOVED:
                signature = self.table.tensors[port].shapeSignature or array.shape
                dims = [size if size > 0 else None for size in signature]
                self._before(manners.move_to(self.random, array, dims), port)
            else:
                self._bound(port, array, 0)
        self.table.operators += operators
        after = self.pick("flatten", "every other", "twice")
        self.table.outputs = [self._after(after, each) for each in self.table.outputs]
        return manners.AFTER[after]

    def _before(self, move, result):
        inputs = [self._bound(self.like(result), array, 0) for array in move.arrays]
        for number, array, dims in zip(inputs, move.arrays, move.dims, strict=True):
            _set_dims(self.table.tensors[number], [len(array), *dims[1:]])
        if move.kind == "join":
            self.op("CONCATENATION", inputs, result, "Concatenation", axis=move.setting[0])
        elif move.kind == "slice":
            self._slice(*inputs, result, *move.setting)
        else:
            self.op(move.kind.upper(), [*inputs, self.constant(move.setting)], result)

    def _slice(self, x, result, axis, *bounds):
        own = zip((0, 1 << 30, 1), bounds, strict=True)
        settings = [self.constant([*[whole] * axis, bound]) for whole, bound in own]
        return self.op("STRIDED_SLICE", [x, *settings], result, "StridedSlice")

    def _after(self, kind, x):
        if kind == "twice":
            return self.op("PACK", [x, x], self.like(x), "Pack", valuesCount=2, axis=-1)
        flat = self.op("RESHAPE", [x, self.constant([-1])], self.like(x))
        return flat if kind == "flatten" else self._slice(flat, self.like(x), 0, 0, 1 << 30, 2)

    def case(self):
        alone, after = (_packed(self.model.root), self.feeds), np.asarray
        if self.seed >= manners.VARIED:
            self._free_sizes()
        if manners.manner_of(self.seed) is manners.Manner.EMBEDDED:
            after = self._embed()
        content, feeds = _packed(self.model.root), self.feeds

        def describe():
            lines = [
                f"{self.form}: {each.inputs} -> {each.outputs} "
                f"{vars(each.builtinOptions) if each.builtinOptions else ''}"
                for each in self.table.operators
            ]
            for number, tensor in enumerate(self.table.tensors):
                data = self.model.root.buffers[tensor.buffer].data
                words = "" if data is None or len(data) % 4 else data.view("i4")[:12]
                lines.append(f"{number}: type {tensor.type} {tensor.shape} {words}")
            return "\n".join([*lines, *(repr(each)[:600] for each in feeds)])

        return Case(
            f"{self.kind}_{self.seed}",
            ".tflite",
            content,
            feeds,
            lambda: list(map(after, reference(*alone, delegates=self.delegates))),
            self.tolerance,
            self.must_fail,
            None,
            describe,
        )


def reference(content, feeds, *, delegates=True):
    """LiteRT with its default delegate, which takes only operators whose shapes are stored."""
    plain = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    first, model = (
        Interpreter(model_content=content, experimental_op_resolver_type=plain),
        schema.ModelT.InitFromPackedBuf(content, 0),
    )
    found = None
    with contextlib.suppress(RuntimeError):
        found = _run(first, feeds)
    if found is not None and not delegates:
        return found
    for details, tensor in zip(
        first.get_tensor_details(), model.subgraphs[0].tensors, strict=False
    ):
        tensor.shape = details["shape"].tolist()
    try:
        return _run(Interpreter(model_content=_packed(model), num_threads=1), feeds)
    except RuntimeError:
        if found is None:
            raise
        return found


def _set_dims(tensor, dims):
    """A converter stores 1 for a size that it does not know."""
    tensor.shape, tensor.shapeSignature = ([size or other for size in dims] for other in (1, -1))


def _packed(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def _run(interpreter, feeds):
    interpreter.allocate_tensors()
    for port, array in zip(interpreter.get_input_details(), feeds, strict=True):
        interpreter.set_tensor(port["index"], array)
    interpreter.invoke()
    return [
        np.asarray(interpreter.get_tensor(port["index"]))
        for port in interpreter.get_output_details()
    ]
