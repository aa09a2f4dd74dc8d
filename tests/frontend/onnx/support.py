"""Small ONNX models, and the two ways to run them: a reference, and IREE."""

import math
import subprocess
from dataclasses import dataclass
from pathlib import Path

import iree.runtime as rt
import ml_dtypes
import numpy as np
import onnx
import onnxruntime
from iree.compiler.tools.binaries import find_tool
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import hoistcheck

# With `importing` loaded here, each forked child need not load the compiler again.
from hoistcheck.frontend.onnx import child_process, importing  # noqa: F401
from hoistcheck.frontend.options import OnnxOptions

MICROSOFT = "com.microsoft"
HOST = [
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",
]
_ONE_THREAD = "--mlir-disable-threading"
TYPES = {
    "u2": ml_dtypes.uint2,
    "s2": ml_dtypes.int2,
    "u4": ml_dtypes.uint4,
    "s4": ml_dtypes.int4,
    "u8": np.uint8,
    "s8": np.int8,
    "u16": np.uint16,
    "s16": np.int16,
    "s32": np.int32,
    "s64": np.int64,
    "u32": np.uint32,
    "u64": np.uint64,
    "fp4": ml_dtypes.float4_e2m1fn,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e4m3uz": ml_dtypes.float8_e4m3fnuz,
    "e5m2": ml_dtypes.float8_e5m2,
    "e5m2uz": ml_dtypes.float8_e5m2fnuz,
    "e8m0": ml_dtypes.float8_e8m0fnu,
    "bf16": ml_dtypes.bfloat16,
    "f16": np.float16,
    "f32": np.float32,
    "f64": np.float64,
    "bool": np.bool_,
}


def onnx_type(kind):
    return helper.np_dtype_to_tensor_dtype(np.dtype(TYPES[kind]))


def listed(names):
    return [names] if isinstance(names, str) else list(names)


class Net:
    """A model under construction, with seeded random data for its inputs."""

    def __init__(self, opset=21, seed=0):
        self.opset = opset
        self.rng = np.random.default_rng(seed)
        self.nodes, self.initializers, self.inputs, self.outputs = [], [], [], []
        self.value_info, self.feeds = [], {}
        self._count = 0

    def name(self, stem):
        self._count += 1
        return f"{stem}{self._count}"

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def random(self, kind, shape):
        if kind[0] in "su":
            limits = ml_dtypes.iinfo(TYPES[kind])
            low, high = max(limits.min, -(2**15)), min(limits.max, 2**16)
            return np.asarray(self.rng.integers(low, high + 1, shape)).astype(TYPES[kind])
        return np.asarray(self.rng.normal(0, 2, shape), np.float32).astype(TYPES[kind])

    def const(self, array, kind=None, name=None):
        array = np.asarray(array)
        name = name or self.name("c")
        self.initializers.append(
            numpy_helper.from_array(array.astype(TYPES[kind]) if kind else array, name)
        )
        return name

    def weight(self, kind, shape, name=None):
        return self.const(self.random(kind, shape), name=name)

    def kernel(self, kind, shape):
        """A weight for an integer kernel. Without VNNI, onnxruntime's saturate on 8 signed bits."""
        return self.const(self.random(kind, shape) // (2 if kind == "s8" else 1))

    def scale(self, shape=(), kind="f32", around=0.03):
        return self.const(self.rng.uniform(around / 2, around * 2, shape), kind)

    def zero(self, kind, shape=()):
        """A zero point. Those of float types and of int32 must be 0."""
        if kind[0] in "su" and kind != "s32":
            return self.weight(kind, shape)
        return self.const(np.zeros(shape), kind)

    def feed(self, array, dims=None):
        name = self.name("x")
        dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
        self.inputs.append(helper.make_tensor_value_info(name, dtype, dims or array.shape))
        self.feeds[name] = array
        return name

    def input(self, kind, shape, dims=None):
        return self.feed(self.random(kind, shape), dims)

    def op(self, op_type, *inputs, domain="", **attributes):
        output = self.name("t")
        names = [name or "" for name in inputs]
        while names and not names[-1]:
            names.pop()
        self.nodes.append(helper.make_node(op_type, names, [output], domain=domain, **attributes))
        return output

    def results(self, op_type, count, *inputs, **attributes):
        """Adds an operator with several results."""
        names = [
            self.op(op_type, *inputs, **attributes),
            *(self.name("t") for _ in range(1, count)),
        ]
        self.nodes[-1].output[:] = names
        return names

    def ms(self, op_type, *inputs, **attributes):
        return self.op(op_type, *inputs, domain=MICROSOFT, **attributes)

    def q(self, *inputs, **attributes):
        return self.op("QuantizeLinear", *inputs, **attributes)

    def dq(self, *inputs, **attributes):
        return self.op("DequantizeLinear", *inputs, **attributes)

    def output(self, name, kind=None, dims=None):
        """Adds an output. With no `kind`, its type is left to inference."""
        self.outputs.append(
            helper.make_tensor_value_info(name, onnx_type(kind), dims)
            if kind
            else onnx.ValueInfoProto(name=name)
        )
        return name

    def branch(self, build, *arguments):
        """Returns a subgraph of the nodes and constants that `build` adds, giving its results.

        An argument is a kind and a shape.
        """
        outer = self.nodes, self.initializers
        self.nodes, self.initializers = [], []
        inputs = [
            helper.make_tensor_value_info(self.name("a"), onnx_type(kind), shape)
            for kind, shape in arguments
        ]
        names = listed(build(*(each.name for each in inputs)))
        results = [onnx.ValueInfoProto(name=name) for name in names]
        graph = helper.make_graph(self.nodes, self.name("g"), inputs, results, self.initializers)
        self.nodes, self.initializers = outer
        return graph

    def model(self):
        graph = helper.make_graph(
            self.nodes, "main", self.inputs, self.outputs, self.initializers, None, self.value_info
        )
        opsets = [helper.make_opsetid("", self.opset)]
        version = max(helper.find_min_ir_version_for(opsets), 4)
        opsets.append(helper.make_opsetid(MICROSOFT, 1))
        return helper.make_model(graph, opset_imports=opsets, ir_version=version)

    def save(self, folder, name="model.onnx", **options):
        onnx.save(self.model(), folder / name, **options)
        return folder / name


@dataclass(frozen=True)
class Repaired:
    model: onnx.ModelProto
    changes: tuple
    warnings: tuple

    @property
    def repairs(self):
        return {change.repair for change in self.changes} - {"types"}

    @property
    def ops(self):
        return [node.op_type for node in self.model.graph.node]

    @property
    def constants(self):
        return {each.name: numpy_helper.to_array(each) for each in self.model.graph.initializer}

    def nodes(self, op_type):
        return [node for node in self.model.graph.node if node.op_type == op_type]


def repair(net, folder, **options):
    """Prepares a model, and checks that the result is valid and that a second run keeps it."""
    once, twice, options = folder / "once.onnx", folder / "twice.onnx", OnnxOptions(**options)
    prepared = child_process.prepare_file(net.save(folder), options, once, None)
    again = child_process.prepare_file(
        once, OnnxOptions(lossy=options.lossy, strict=True), twice, None
    )
    assert again.changes == ()
    assert once.read_bytes() == twice.read_bytes()
    onnx.checker.check_model(once, full_check=True)
    return Repaired(onnx.load(once), prepared.changes, prepared.warnings)


def repair_faithfully(net, folder, **options):
    """As `repair`, and checks that onnxruntime computes the same from both models."""
    result = repair(net, folder, **options)
    assert_close(run_onnxruntime(result.model, net.feeds), run_onnxruntime(net.model(), net.feeds))
    return result


def run_onnxruntime(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    source = str(model) if isinstance(model, Path) else model.SerializeToString()
    return onnxruntime.InferenceSession(source, options).run(None, feeds)


def run_reference(model, feeds):
    """For the types that onnxruntime has no kernel for."""
    return ReferenceEvaluator(model).run(None, feeds)


def compile_bytecode(bytecode, *flags):
    module = bytecode.with_suffix(".vmfb")
    command = [find_tool("iree-compile"), bytecode, *HOST, *flags, "-o", module]
    return subprocess.run(command, capture_output=True, text=True), module


def run_module(module, function, inputs):
    config = rt.Config("local-sync")
    loaded = rt.VmModule.copy_buffer(config.vm_instance, module.read_bytes())
    results = rt.load_vm_module(loaded, config)[function](*inputs)
    results = results if isinstance(results, tuple | list) else [results]
    return [np.array(result.to_host()) for result in results]


def run_iree(path, feeds, policy="stock", **options):
    """Compiles a model under a policy, and runs it."""
    module, graph = path.with_suffix(".vmfb"), onnx.load(path, load_external_data=False).graph
    hoistcheck.compile(
        path, module, policy, flags=[*HOST, _ONE_THREAD], onnx=OnnxOptions(**options)
    )
    inputs = [feeds[each.name] for each in graph.input if each.name in feeds]
    return run_module(module, graph.name or "main", inputs)


def mismatch(actual, expected):
    """Says how two results differ, beyond what the rounding of their types explains."""
    if actual.shape != expected.shape or actual.itemsize != expected.itemsize:
        return f"{actual.dtype}{actual.shape} is not {expected.dtype}{expected.shape}"
    if expected.dtype.kind in "iu":
        # IREE's results carry no signedness.
        steps = np.abs(actual.view(expected.dtype).astype(np.int64) - expected.astype(np.int64))
        if steps.max(initial=0) > 1 or np.count_nonzero(steps) > _near_ties(expected):
            return f"{np.count_nonzero(steps)} of {steps.size} differ, by up to {steps.max()}"
        return None
    tolerance = {2: 5e-3, 8: 1e-12}.get(expected.itemsize, 1e-4)
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(expected)
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return "NaN or infinities are missing"
    error = np.abs(actual[finite] - expected[finite]).max(initial=0)
    largest = np.abs(expected[finite]).max(initial=0)
    return None if error <= tolerance * largest else f"off by {error:.3g} of {largest:.3g}"


def _near_ties(expected):
    """Returns how many integers may be one step off.

    Sums and indices, which have 32 bits or more, are exact. A narrower one is a rounded float32,
    and can go either way if that is within a few of its own rounding steps of a tie. For 8 bits,
    that is one element in 8,000.
    """
    if expected.itemsize >= 4:
        return 0
    return math.ceil(expected.size * 4 * np.finfo(np.float32).eps * 2 ** (8 * expected.itemsize))


def assert_close(actual, expected):
    pairs = enumerate(zip(actual, expected, strict=True))
    assert {index: why for index, pair in pairs if (why := mismatch(*pair))} == {}
