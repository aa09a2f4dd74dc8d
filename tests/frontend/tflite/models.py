"""Writes tiny .tflite files, and runs them under LiteRT and under IREE."""

import flatbuffers
import iree.runtime as rt
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

RELU, RELU6 = schema.ActivationFunctionType.RELU, schema.ActivationFunctionType.RELU6
SAME, VALID = schema.Padding.SAME, schema.Padding.VALID

FORMS = ("float", "float16", "weight_only", "dynamic_range", "int8", "uint8")
"""How TensorFlow Lite's converter can store a model."""


class Model:
    def __init__(self, seed=0):
        self.random = np.random.default_rng(seed)
        self.root = schema.ModelT(
            version=3, operatorCodes=[], subgraphs=[], buffers=[schema.BufferT()], signatureDefs=[]
        )

    def graph(self, form="float"):
        return Graph(self, form)

    def buffer(self, array):
        self.root.buffers.append(schema.BufferT(data=np.frombuffer(array.tobytes(), np.uint8)))
        return len(self.root.buffers) - 1

    def save(self, path):
        builder = flatbuffers.Builder()
        builder.Finish(self.root.Pack(builder), file_identifier=b"TFL3")
        path.write_bytes(builder.Output())
        return path


class Graph:
    """A subgraph. Tensors are their numbers, and LiteRT finds the shapes of results."""

    def __init__(self, model, form):
        self.model, self.form, self.random = model, form, model.random
        self.index = len(model.root.subgraphs)
        self.table = schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[])
        model.root.subgraphs.append(self.table)

    @property
    def is_integer(self):
        return self.form in ("int8", "uint8", "int16")

    def tensor(self, dtype, shape=(), name=None, scale=None, zero=0, axis=0, data=None):
        tensor = schema.TensorT(
            shape=[max(size, 1) if size else 0 for size in shape],
            type=getattr(schema.TensorType, str(dtype).upper()),
            buffer=0 if data is None else self.model.buffer(data),
            name=name or f"t{self.index}_{len(self.table.tensors)}",
            shapeSignature=list(shape) if -1 in shape else None,
        )
        if scale is not None:
            scales = np.ravel(scale).tolist()
            tensor.quantization = schema.QuantizationParametersT(
                scale=scales, zeroPoint=[zero] * len(scales), quantizedDimension=axis
            )
        self.table.tensors.append(tensor)
        return len(self.table.tensors) - 1

    def activation(self, shape=(), name=None, scale=0.03, zero=-9):
        """A tensor in the graph's form. `scale` and `zero` are as for int8."""
        if not self.is_integer:
            return self.tensor("float32", shape, name)
        if self.form == "int16":
            return self.tensor("int16", shape, name, scale / 128)
        return self.tensor(self.form, shape, name, scale, zero + 128 * (self.form == "uint8"))

    def like(self, other):
        """A new tensor with the type and the quantization of another."""
        number, source = self.tensor("float32"), self.table.tensors[other]
        self.table.tensors[number].type = source.type
        self.table.tensors[number].quantization = source.quantization
        return number

    def input(self, *shape, name=None, dtype=None):
        number = self.tensor(dtype, shape, name) if dtype else self.activation(shape, name)
        self.table.inputs.append(number)
        return number

    def output(self, *tensors):
        self.table.outputs += tensors

    def constant(self, values, dtype="int32", name=None, **quantization):
        array = np.array(values, dtype)
        return self.tensor(dtype, array.shape, name, data=array, **quantization)

    def op(self, kind, inputs, output=None, options=None, *, custom=None, **fields):
        """Returns `output`, which is one tensor or a list. `options` names the options table."""
        code = getattr(schema.BuiltinOperator, kind)
        codes = self.model.root.operatorCodes
        codes.append(
            schema.OperatorCodeT(min(code, 127), custom, 2 if kind == "BROADCAST_TO" else 1, code)
        )
        output = self.activation() if output is None else output
        outputs = output if isinstance(output, list) else [output]
        operator = schema.OperatorT(opcodeIndex=len(codes) - 1, inputs=inputs, outputs=outputs)
        if options:
            table = getattr(schema, f"{options}OptionsT")(**fields)
            union = "Options" if hasattr(schema.BuiltinOptions, f"{options}Options") else "Options2"
            number = getattr(getattr(schema, f"Builtin{union}"), f"{options}Options")
            setattr(operator, f"builtin{union}Type", number)
            setattr(operator, f"builtin{union}", table)
        self.table.operators.append(operator)
        return output

    def weight(self, *shape, axis=0, name=None, per_channel=True):
        """Returns a weight in the graph's form, and its scales."""
        spread = (np.prod(shape) / shape[axis]) ** -0.5
        if self.form in ("float", "float16"):
            return self.floats(self.random.normal(0, spread, shape), name), None
        if self.form == "uint8":
            values = self.random.integers(0, 256, shape)
            return self.constant(values, "uint8", name, scale=spread / 70, zero=117), spread / 70
        scale = self.random.uniform(0.5, 1.5, shape[axis] if per_channel else 1) * spread / 70
        values = self.random.integers(-127, 128, shape)
        stored = self.constant(values, "int8", name, scale=scale, axis=axis)
        return self.widened(stored) if self.form == "weight_only" else stored, scale

    def widened(self, stored):
        return self.op("DEQUANTIZE", [stored], self.activation(self.table.tensors[stored].shape))

    def floats(self, values, name=None):
        if self.form == "float16":
            return self.widened(self.constant(values, "float16", name))
        return self.constant(values, "float32", name)

    def bias(self, x, size, weight_scale, name=None):
        values = self.random.normal(0, 0.3, size)
        if not self.is_integer:
            return self.floats(values, name)
        scale = np.float32(self.table.tensors[x].quantization.scale[0]) * np.float32(weight_scale)
        dtype = "int64" if self.form == "int16" else "int32"
        return self.constant(values / scale, dtype, name, scale=scale)

    def _layer(self, kind, options, x, shape, axis, name, bias, fields, per_channel=True):
        names = [name and f"{name}/{part}" for part in ("kernel", "bias", "output")]
        weight, scale = self.weight(*shape, axis=axis, name=names[0], per_channel=per_channel)
        inputs = [x, weight, self.bias(x, shape[axis], scale, names[1]) if bias else -1]
        output = self.activation(name=names[2], scale=0.04, zero=-20)
        return self.op(kind, inputs, output, options, **fields)

    def conv(self, x, shape, stride=(1, 1), name=None, **fields):
        """`shape` is the filter's: outputs, height, width and inputs."""
        fields |= {"strideH": stride[0], "strideW": stride[1]}
        return self._layer("CONV_2D", "Conv2D", x, shape, 0, name, True, fields)

    def depthwise(self, x, shape, stride=(1, 1), name=None, **fields):
        """`shape` is the filter's: height, width and outputs."""
        fields = {"strideH": stride[0], "strideW": stride[1], "depthMultiplier": 1} | fields
        kinds = "DEPTHWISE_CONV_2D", "DepthwiseConv2D"
        return self._layer(*kinds, x, (1, *shape), 3, name, True, fields)

    def dense(self, x, shape, name=None, bias=True, per_channel=True, **fields):
        """`shape` is the weight's: outputs and inputs."""
        # The default delegate wants the input's rank before LiteRT has found its shape.
        self.table.tensors[x].shape = self.table.tensors[x].shape or [1, shape[1]]
        kinds = "FULLY_CONNECTED", "FullyConnected"
        return self._layer(*kinds, x, shape, 0, name, bias, fields, per_channel)

    def signature(self, key, inputs, outputs):
        """`inputs` and `outputs` map names to tensors."""
        ports = ([schema.TensorMapT(*item) for item in each.items()] for each in (inputs, outputs))
        self.model.root.signatureDefs.append(schema.SignatureDefT(*ports, key, self.index))


def random_inputs(path, seed=0):
    """Integers span their type if they are quantized, and are 0 to 3 if they are not."""
    random, arrays = np.random.default_rng(seed), []
    for port in Interpreter(str(path)).get_input_details():
        if np.issubdtype(port["dtype"], np.floating):
            values = random.normal(0, 1.5, port["shape"])
        elif port["quantization"][0]:
            limits = np.iinfo(port["dtype"])
            values = random.integers(limits.min, limits.max, port["shape"], endpoint=True)
        else:
            values = random.integers(0, 4, port["shape"])
        arrays.append(np.asarray(values, port["dtype"]))
    return arrays


def under_litert(path, *calls):
    """Returns the outputs of each call, which is a list of inputs."""
    interpreter, results = Interpreter(str(path), num_threads=1), []
    ports = [port["index"] for port in interpreter.get_input_details()]
    for port, array in zip(ports, calls[0], strict=True):
        interpreter.resize_tensor_input(port, array.shape)
    interpreter.allocate_tensors()
    for inputs in calls:
        for port, array in zip(ports, inputs, strict=True):
            interpreter.set_tensor(port, array)
        interpreter.invoke()
        results.append(
            [interpreter.get_tensor(p["index"]) for p in interpreter.get_output_details()]
        )
    return results


def under_iree(path, *calls, function="main"):
    module = rt.load_vm_flatbuffer(path.read_bytes(), driver="local-sync")
    results = (module[function](*inputs) for inputs in calls)
    tuples = (each if isinstance(each, tuple) else (each,) for each in results)
    return [[array.to_host().copy() for array in each] for each in tuples]


def assert_close(actual, expected, steps=0, share=1e-5):
    """Integers may differ by `steps`, and floats by a share of the largest."""
    assert (actual.shape, actual.itemsize) == (expected.shape, expected.itemsize)
    assert expected.size == 1 or np.ptp(expected.astype(float)) > 0
    is_float = expected.dtype.kind == "f"
    tolerance = share * np.abs(expected).max() if is_float else steps
    actual = actual.view(expected.dtype).astype(float)
    np.testing.assert_allclose(actual, expected.astype(float), rtol=0, atol=tolerance)
