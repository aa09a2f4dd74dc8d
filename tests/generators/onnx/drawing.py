"""Draws ONNX models of one operator: its types, ranks, sizes and which operands are constants."""

import copy
import re
import zlib

import numpy as np
import onnx
import onnxruntime
from onnx import helper
from onnx.reference import ReferenceEvaluator

from tests.frontend.onnx.support import MICROSOFT, TYPES, Net, run_onnxruntime
from tests.generators import manners, values
from tests.generators.cases import Case, Tolerance

FLOATS = ("f32", "f32", "f32", "f16", "f64")
SIGNED = ("s8", "s16", "s32", "s64")
UNSIGNED = ("u8", "u16", "u32", "u64")
INTEGERS = SIGNED + UNSIGNED
NUMBERS = FLOATS + INTEGERS
ANY = (*NUMBERS, "bool")

GENERATORS = {}
"""For each row of the table, a function that adds its operator to a `Draw`."""

_NOT_IN_ONNXRUNTIME = (
    "NOT_IMPLEMENTED",
    "Could not find an implementation",
    "only *guarantees*",
    "Unsupported model IR",
)


def generates(*names):
    def register(function):
        GENERATORS.update(dict.fromkeys(names, function))
        return function

    return register


class Draw(Net):
    """A model under construction, with one call of it."""

    def __init__(self, row, seed):
        super().__init__(seed=[zlib.crc32(row.encode()), seed])
        self.row, self.seed = row, seed
        self.op_type = row.removeprefix(f"{MICROSOFT}.")
        self.tolerance, self.must_fail, self.check, self.oracle = Tolerance(), False, None, None
        self.dynamic = self.pick(0, 0, 0.5, 1)
        """The share of the inputs' sizes that only the call gives."""
        self.may_be_empty = self.chance(0.12)
        self.large = manners.large_sizes(self.rng, seed)
        self.opsets(7)

    def opsets(self, first, last=23):
        """Picks an opset in which the operator exists, and has a version from `first` on."""
        since = (
            [s.since_version for s in _history(self.op_type)] if self.row == self.op_type else [17]
        )
        first = max(first, min(since, default=first))
        self.opset = self.pick(max(first, min(last, 21)), self.between(first, max(first, last)))
        return self.opset

    def chance(self, share=0.5):
        return bool(self.rng.random() < share)

    def between(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def size(self, least=0):
        if self.large and self.chance():
            return self.large.pop(0)
        if self.may_be_empty and not least and self.chance(0.3):
            return 0
        return max(self.pick(1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 17), least)

    def shape(self, least_rank=0, most_rank=4, least=0):
        shape = [self.size(least) for _ in range(self.between(least_rank, most_rank))]
        if shape and shape[-1] and np.prod(shape) < 100 and self.chance(0.15):
            shape[-1] = self.pick(32, 64, 67)
        return shape

    def axis(self, rank):
        return self.between(-rank if self.opset >= 11 else 0, rank - 1)

    def axes(self, rank, least=1):
        chosen = self.rng.permutation(rank)[: self.between(min(least, rank), rank)]
        return [int(axis) - rank * (self.opset >= 11 and self.chance(0.3)) for axis in chosen]

    def broadcast_from(self, shape):
        """Returns a shape that broadcasts to another."""
        kept = shape[self.between(0, len(shape)) :] if self.chance(0.4) else shape
        return [1 if self.chance(0.25) else size for size in kept]

    def kind(self, kinds, parameter=0):
        """Picks one of the types that the operator's schema allows for an input."""
        if self.row == self.op_type and onnx.defs.has(self.op_type, self.opset):
            schema = onnx.defs.get_schema(self.op_type, self.opset)
            allowed = schema.inputs[min(parameter, len(schema.inputs) - 1)].types
            kinds = [kind for kind in kinds if _spelled(kind) in allowed]
        return self.pick(*kinds)

    def tame(self, kind, shape):
        return values.tame(self.rng, TYPES[kind], shape)

    def hostile(self, kind, shape, **options):
        return values.hostile(self.rng, TYPES[kind], shape, **options)

    def sprinkled(self, kind, shape):
        array = self.tame(kind, shape)
        return values.sprinkled(self.rng, array) if self.chance(0.3) else array

    def given(self, array, constant=0.1, fixed=()):
        """Adds an operand: a constant at some odds, or else an input. Some axes stay `fixed`."""
        array = np.asarray(array)
        if self.chance(constant):
            return self.const(array)
        kept = range(array.ndim) if fixed is True else [axis % array.ndim for axis in fixed]
        dims = [
            size if n in kept or not self.chance(self.dynamic) else None
            for n, size in enumerate(array.shape)
        ]
        return self.feed(array, dims)

    def setting(self, numbers, kind="s64", constant=0.7):
        """Adds a small operand, such as a shape or some axes."""
        return self.given(np.asarray(numbers, TYPES[kind]), constant, fixed=True)

    def sometimes(self, **attributes):
        """Returns about two in three of some attributes."""
        return {name: value for name, value in attributes.items() if self.chance(0.65)}

    def emit(self, *inputs, count=1, **attributes):
        """Adds the operator, and makes its results the model's."""
        is_own = self.row != self.op_type and self.op_type != "SimplifiedLayerNormalization"
        attributes = {name: value for name, value in attributes.items() if value is not None}
        names = self.results(
            self.op_type, count, *inputs, domain=MICROSOFT if is_own else "", **attributes
        )
        return [self.output(name) for name in names]

    def case(self):
        if manners.manner_of(self.seed) is manners.Manner.EMBEDDED:
            return self._embedded()._case()
        return self._case()

    def _embedded(self):
        """Returns a copy with other operators around it. NumPy does their part of the reference."""
        alone, whole = self._case(), copy.copy(self)
        whole.nodes, whole.inputs, whole.feeds, whole.outputs = [], [], {}, []
        whole.initializers = list(self.initializers)
        for port, array in zip(self.inputs, self.feeds.values(), strict=True):
            if self.opset > 12 and array.dtype.isbuiltin == 1 and array.ndim and array.size:
                dims = [each.dim_value or None for each in port.type.tensor_type.shape.dim]
                whole._before(manners.move_to(self.rng, array, dims))
                whole.nodes[-1].output[0] = port.name
            else:
                whole.inputs.append(port)
                whole.feeds[port.name] = array
        whole.nodes += self.nodes
        after = self.pick(*manners.AFTER) if self.opset > 12 and not self.check else None
        for port in self.outputs:
            whole.output(whole._after(after, port.name)) if after else whole.outputs.append(port)
        whole.oracle = lambda: list(map(manners.AFTER.get(after, np.asarray), alone.reference()))
        return whole

    def _before(self, move):
        inputs = list(map(self.feed, move.arrays, move.dims))
        match move.kind:
            case "transpose":
                self.op("Transpose", *inputs, perm=move.setting)
            case "reshape":
                self.op("Reshape", *inputs, self.const(move.setting))
            case "join":
                self.op("Concat", *inputs, axis=move.setting[0])
            case "slice":
                axis, start, end, step = (self.const([each]) for each in move.setting)
                self.op("Slice", *inputs, start, end, axis, step)

    def _after(self, kind, x):
        match kind:
            case "flatten":
                return self.op("Reshape", x, self.const([-1]))
            case "every other":
                bounds = (self.const([each]) for each in (0, 1 << 30, 0, 2))
                return self.op("Slice", self._after("flatten", x), *bounds)
            case "twice":
                return self.op("Concat", *[self.op("Unsqueeze", x, self.const([-1]))] * 2, axis=-1)
        return self.op("Transpose", x)

    def _case(self):
        model, feeds, oracle = self.model(), self.feeds, self.oracle
        name = re.sub(r"\W", "_", f"{self.row}_{self.seed}")

        def describe():
            text = re.sub(r"\{[-0-9.,e naif]{200,}\}", "{...}", onnx.printer.to_text(model))
            return "\n".join([text, *(f"{key} = {array!r}"[:900] for key, array in feeds.items())])

        return Case(
            name,
            ".onnx",
            model.SerializeToString(),
            list(feeds.values()),
            oracle or (lambda: reference(model, feeds)),
            self.tolerance,
            self.must_fail,
            self.check,
            describe,
        )

    def by_definition(self):
        """Takes ONNX's own evaluator for the reference."""
        self.oracle = lambda: ReferenceEvaluator(self.model()).run(None, self.feeds)

    def instead(self, build):
        """Takes other operators for the reference. `build` adds them, and returns their result."""
        count = len(self.nodes)
        self.output(build())
        model = self.model()
        del self.nodes[count:], self.outputs[:]
        self.oracle = lambda: reference(model, self.feeds)


def reference(model, feeds):
    """onnxruntime, or for the types and operators that it lacks, ONNX's own evaluator."""
    onnxruntime.set_default_logger_severity(4)
    try:
        if all(array.dtype.isbuiltin == 1 for array in feeds.values()):
            return run_onnxruntime(model, feeds)
    except Exception as error:
        if not any(words in str(error) for words in (*_NOT_IN_ONNXRUNTIME, "numpy type")):
            raise
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(model).run(None, feeds)


def _history(op_type, schemas={}):  # noqa: B006
    for schema in () if schemas else onnx.defs.get_all_schemas_with_history():
        schemas.setdefault((schema.domain, schema.name), []).append(schema)
    return schemas.get(("", op_type), [])


def _spelled(kind):
    number = helper.np_dtype_to_tensor_dtype(np.dtype(TYPES[kind]))
    return f"tensor({onnx.TensorProto.DataType.Name(number).lower()})"
