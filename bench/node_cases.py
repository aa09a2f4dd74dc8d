"""ONNX's node tests as cases: collecting them, calling a compiled one, and judging its outputs."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import cache
from pathlib import Path
from typing import Any

import iree.runtime as rt
import numpy as np
import onnx
from iree.compiler import ir
from iree.compiler.dialects import func
from iree.compiler.passmanager import PassManager
from numpy.typing import NDArray
from onnx.backend.test.case.node import collect_testcases

Array = NDArray[Any]
Buffer = tuple[tuple[int, ...], bytes]
"""A result's shape and bytes. The runtime's NumPy bridge knows no narrow floats."""

FUNCTION = "main"
_OPSET = "torch.onnx_meta.opset_version"
_DESCRIPTIONS = ("hoistcheck.", "iree.")
_FIRST_PASS = "func.func(convert-torch-onnx-to-torch)"
_LATER_PASSES = (
    "func.func(torch-decompose-complex-ops, torch-scalarize-shapes, canonicalize, "
    "torch-decompose-complex-ops), torch-to-iree"
)
_CARRIERS = {
    "int2": "i1",
    "int4": "i1",
    "uint2": "u1",
    "uint4": "u1",
    "float4_e2m1fn": "f4",
    "float8_e8m0fnu": "f4",
}
"""The types in which hoistcheck passes these in and out."""
_NARROW_FLOATS = {
    "bfloat16": "BFLOAT_16",
    "float8_e4m3fn": "FLOAT_8_E4M3_FN",
    "float8_e4m3fnuz": "FLOAT_8_E4M3_FNUZ",
    "float8_e5m2": "FLOAT_8_E5M2",
    "float8_e5m2fnuz": "FLOAT_8_E5M2_FNUZ",
}
_ROUNDED = ("float16", "bfloat16", "float32", "float64")


@dataclass(frozen=True)
class Case:
    """A model, its inputs and the outputs that it must give. A sequence is a list."""

    name: str
    model: onnx.ModelProto
    inputs: Sequence[Any]
    outputs: Sequence[Any]
    rtol: float
    atol: float

    def as_weights(self) -> "Case":
        """Returns this case with its tensor inputs stored in the model."""
        model, inputs = onnx.ModelProto(), []
        model.CopyFrom(self.model)
        del model.graph.input[:]
        for port, value in zip(self.model.graph.input, self.inputs, strict=True):
            if port.type.HasField("tensor_type"):
                model.graph.initializer.append(onnx.numpy_helper.from_array(value, port.name))
            else:
                model.graph.input.append(port)
                inputs.append(value)
        model.ir_version = max(model.ir_version, 4)
        return replace(self, model=model, inputs=inputs)


def collect() -> list[Case]:
    """Returns every node test, in the order of their names."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tests = collect_testcases()
    cases = []
    for test in sorted(tests, key=lambda test: test.name):
        test.model.graph.name = FUNCTION
        inputs, outputs = ([_value(each) for each in side] for side in test.data_sets[0])
        name = test.name.removeprefix("test_")
        cases.append(Case(name, test.model, inputs, outputs, test.rtol, test.atol))
    return cases


class Outlook(Enum):
    """What a quick look says of an imported case."""

    UNKNOWN = "iree-compile's first pass lacks one of its operators"
    DOUBTFUL = "it may not convert"
    GOOD = "it converts"


def code_of(imported: Path) -> str:
    """Returns a case's functions, without locations and the names of their ports."""
    with _context():
        module = ir.Module.parse(imported.read_bytes())
        for op in (module.operation, *module.body):
            for name in [name for name in op.attributes if name.startswith(_DESCRIPTIONS)]:
                del op.attributes[name]
        return str(module.operation)


def outlook_of(imported: Path) -> Outlook:
    """Runs iree-compile's input conversion without its shape refinement, which takes most time."""
    with _context():
        module = ir.Module.parse(imported.read_bytes()).operation
        for passes, outlook in ((_FIRST_PASS, Outlook.UNKNOWN), (_LATER_PASSES, Outlook.DOUBTFUL)):
            try:
                PassManager.parse(f"builtin.module({passes})").run(module)
            except ir.MLIRError:
                return outlook
            if 'torch.operator "' in str(module):
                return outlook
    return Outlook.GOOD


def merge(imported: Sequence[Path], output: Path, *, joined: bool) -> None:
    """Writes imported cases as one module, in which the Nth is `case_N`, located in `batched_N`.

    If `joined`, they are private, and one function takes all their inputs and calls each.
    """
    with ir.Context(), ir.Location.unknown():
        module, entries, helpers = ir.Module.create(), [], {}
        for number, path in enumerate(imported):
            text = str(ir.Module.parse(path.read_bytes()))
            parsed = ir.Operation.parse(text, source_name=f"batched_{number}")
            for function in list(parsed.regions[0].blocks[0]):
                if function.name.value == FUNCTION:
                    function.attributes["sym_name"] = ir.StringAttr.get(f"case_{number}")
                    entries.append(function)
                elif helpers.setdefault(function.name.value, number) != number:
                    continue
                module.body.append(function)
        if joined:
            with ir.InsertionPoint(module.body):
                _call_each(entries)
        module.operation.write_bytecode(str(output))


def _call_each(entries: Sequence[Any]) -> None:
    inputs = [each for entry in entries for each in entry.type.inputs]
    outputs = [each for entry in entries for each in entry.type.results]
    caller = func.FuncOp(FUNCTION, (inputs, outputs))
    caller.attributes[_OPSET] = entries[0].attributes[_OPSET]
    with ir.InsertionPoint(caller.add_entry_block()):
        arguments, results = iter(caller.arguments), []
        for entry in entries:
            entry.attributes["sym_visibility"] = ir.StringAttr.get("private")
            results += func.CallOp(entry, [next(arguments) for _ in entry.type.inputs]).results
        func.ReturnOp(results)


def call(module: Path, function: str, inputs: Sequence[Array]) -> list[Buffer]:
    """Runs one function of a compiled module."""
    config = rt.Config("local-sync")
    loaded = rt.VmModule.copy_buffer(config.vm_instance, module.read_bytes())
    context = rt.VmContext(config.vm_instance, [*config.default_vm_modules, loaded])
    arguments, results = rt.VmVariantList(len(inputs)), rt.VmVariantList(0)
    for array in map(_carried, inputs):
        if array.dtype.name in _NARROW_FLOATS:
            element = getattr(rt.HalElementType, _NARROW_FLOATS[array.dtype.name])
            array = array.view(f"u{array.itemsize}")
        else:
            element = rt.array_interop.map_dtype_to_element_type(array.dtype)
        view = config.device.allocator.allocate_buffer_copy(
            rt.MemoryType.DEVICE_LOCAL | rt.MemoryType.HOST_VISIBLE,
            rt.BufferUsage.DEFAULT | rt.BufferUsage.MAPPING,
            config.device,
            array,
            element,
        )
        arguments.push_ref(view)
    context.invoke(loaded.lookup_function(function), arguments, results)
    views = [results.get_as_object(index, rt.HalBufferView) for index in range(len(results))]
    return [(tuple(view.shape), _bytes(view)) for view in views]


def difference(case: Case, results: Sequence[Buffer]) -> str | None:
    """Says how results differ from the case's outputs, if they do.

    Integers and 8-bit floats must be equal. Other floats have the test's own tolerance, which for
    bfloat16 is at least 2^-6, as in ONNX's own runner.
    """
    if len(results) != len(case.outputs):
        return f"{len(results)} outputs for {len(case.outputs)}"
    for index, (shape, data) in enumerate(results):
        expected = _carried(case.outputs[index])
        if shape != expected.shape or len(data) != expected.nbytes:
            return (
                f"output {index} is {len(data)} bytes of shape {list(shape)}, "
                f"not {expected.nbytes} of {list(expected.shape)}"
            )
        actual = np.frombuffer(data, expected.dtype).reshape(shape)
        wrong = ~_agrees(actual, expected, case)
        if wrong.any():
            return (
                f"{wrong.sum()} of output {index}'s {wrong.size} elements, "
                f"such as {actual[wrong][0]} for {expected[wrong][0]}"
            )
    return None


def _agrees(actual: Array, expected: Array, case: Case) -> Array:
    if expected.dtype.kind in "biu":
        return np.asarray(actual == expected)
    rtol = atol = 0.0
    wide = expected.astype(np.float64)
    if expected.dtype.name in _ROUNDED:
        rtol, atol = max(case.rtol, 2**-6 if expected.dtype.name == "bfloat16" else 0), case.atol
    return np.asarray(np.isclose(actual.astype(np.float64), wide, rtol, atol, equal_nan=True))


@cache
def _context() -> Any:
    context = ir.Context()
    context.enable_multithreading(False)
    return context


def _value(value: Any) -> Any:
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return value if value is None or isinstance(value, list) else np.asarray(value)


def _carried(value: Any) -> Array:
    array = np.asarray(value)
    return array.astype(_CARRIERS.get(array.dtype.name, array.dtype), order="C")


def _bytes(view: Any) -> bytes:
    if not view.byte_length:
        return b""
    return bytes(view.map().asarray([view.byte_length], np.dtype(np.uint8)).tobytes())
