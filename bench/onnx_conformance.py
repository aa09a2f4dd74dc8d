"""Runs ONNX's backend node tests for the quantization operators through hoistcheck and stock IREE.

    python -m bench.onnx_conformance [PATTERN]

Each test runs twice. As written, every operand is an input of the model. As weights, every operand
is an initializer, which is how a quantized model holds its narrow tensors. Integers and narrow
floats must match exactly, and other floats within the test's own tolerance.
"""

import argparse
import contextlib
import io
import logging
import re
import subprocess
import tempfile
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import iree.runtime as rt
import numpy as np
import onnx
from iree.compiler.tools.binaries import find_tool
from iree.compiler.tools.import_onnx import __main__ as import_onnx
from numpy.typing import NDArray
from onnx.backend.test.case.node import collect_testcases

from hoistcheck import cli

Array = NDArray[Any]

OPERATORS = (
    "ConvInteger",
    "DequantizeLinear",
    "DynamicQuantizeLinear",
    "MatMulInteger",
    "QLinearConv",
    "QLinearMatMul",
    "QuantizeLinear",
)
_HOST = (
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",
)
_SUB_BYTE = {"int2": "i1", "int4": "i1", "uint2": "u1", "uint4": "u1", "float4_e2m1fn": "f4"}
"""The types in which hoistcheck passes these in and out."""
_FLOAT8 = {"float8_e4m3fn": "FLOAT_8_E4M3_FN", "float8_e5m2": "FLOAT_8_E5M2"}


class MissError(Exception):
    """A test did not pass. The message is the reason."""


@dataclass(frozen=True)
class Case:
    """One test, in one form."""

    name: str
    model: onnx.ModelProto
    inputs: Sequence[Array]
    outputs: Sequence[Array]
    rtol: float
    atol: float

    def as_weights(self) -> "Case":
        """Returns this test with its inputs stored in the model."""
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        for value, array in zip(self.model.graph.input, self.inputs, strict=True):
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, value.name))
        del model.graph.input[:]
        return Case(self.name, model, (), self.outputs, self.rtol, self.atol)


def collect() -> list[Case]:
    """Returns the tests of the quantization operators, with their expanded function bodies."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tests = [test for test in collect_testcases() if test.model and test.data_sets]
    names = {
        test.name
        for test in tests
        if test.model and [node.op_type in OPERATORS for node in test.model.graph.node] == [True]
    }
    cases = []
    for test in tests:
        if test.model and test.data_sets and test.name.partition("_expanded")[0] in names:
            inputs, outputs = map(_arrays, test.data_sets[0])
            cases.append(Case(test.name, test.model, inputs, outputs, test.rtol, test.atol))
    return cases


def compile_stock(model: Path, module: Path) -> None:
    """Compiles with iree-import-onnx and iree-compile."""
    imported = model.with_suffix(".mlir")
    try:
        import_onnx.main(import_onnx.parse_arguments([str(model), "-o", str(imported)]))
    except Exception:
        raise MissError("does not import") from None
    command = [find_tool("iree-compile"), imported, *_HOST, "-o", module]
    if subprocess.run(command, capture_output=True).returncode != 0:
        raise MissError("does not compile")


def compile_hoistcheck(model: Path, module: Path) -> None:
    """Compiles with `hoistcheck compile` and its default policy."""
    if cli.main(["compile", str(model), *_HOST, "-o", str(module)]) != 0:
        raise MissError("does not compile")


def judge(case: Case, compile_model: Callable[[Path, Path], None]) -> str:
    """Returns "pass", or the reason for a miss."""
    with tempfile.TemporaryDirectory() as folder:
        model, module = Path(folder, "model.onnx"), Path(folder, "model.vmfb")
        onnx.save(case.model, model)
        try:
            with contextlib.redirect_stderr(io.StringIO()):
                compile_model(model, module)
            for actual, expected in zip(_run(module, case), case.outputs, strict=True):
                _compare(actual, _carried(expected), case)
        except MissError as miss:
            return str(miss)
    return "pass"


def main() -> None:
    """Prints a Markdown table with a row for each test, and the pass counts."""
    parser = argparse.ArgumentParser(description="ONNX's node tests, beside stock IREE.")
    parser.add_argument("pattern", nargs="?", default="", help="run only the tests that match")
    pattern = parser.parse_args().pattern
    logging.getLogger("hoistcheck").propagate = False
    cases = [case for case in collect() if re.search(pattern, case.name)]
    print(f"onnx {version('onnx')}, IREE {version('iree-base-compiler')}\n")
    print("| test | hoistcheck | stock | hoistcheck, as weights | stock, as weights |")
    print("|---" * 5 + "|")
    rows = []
    for case in cases:
        forms, tools = (case, case.as_weights()), (compile_hoistcheck, compile_stock)
        rows.append([judge(form, tool) for form in forms for tool in tools])
        print(f"| {case.name.removeprefix('test_')} | {' | '.join(rows[-1])} |", flush=True)
    counts = (str(column.count("pass")) for column in zip(*rows, strict=True))
    print(f"| **passed, of {len(cases)}** | {' | '.join(counts)} |")


def _arrays(values: Sequence[Any]) -> list[Array]:
    return [
        onnx.numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else np.asarray(v)
        for v in values
    ]


def _carried(array: Array) -> Array:
    return array.astype(_SUB_BYTE.get(array.dtype.name, array.dtype))


def _run(module: Path, case: Case) -> list[tuple[list[int], bytes]]:
    """Passes buffers as bytes, because the runtime's NumPy bridge knows no 8-bit floats."""
    config = rt.Config("local-sync")
    loaded = rt.VmModule.copy_buffer(config.vm_instance, module.read_bytes())
    context = rt.VmContext(config.vm_instance, [*config.default_vm_modules, loaded])
    arguments, results = rt.VmVariantList(len(case.inputs)), rt.VmVariantList(len(case.outputs))
    for array in map(_carried, case.inputs):
        if array.dtype.name in _FLOAT8:
            element = getattr(rt.HalElementType, _FLOAT8[array.dtype.name])
            array = array.view(np.uint8)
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
    try:
        context.invoke(loaded.lookup_function(case.model.graph.name), arguments, results)
    except (RuntimeError, ValueError):
        raise MissError("does not run") from None
    views = [results.get_as_object(index, rt.HalBufferView) for index in range(len(results))]
    return [
        (view.shape, view.map().asarray([view.byte_length], np.dtype(np.uint8)).tobytes())
        for view in views
    ]


def _compare(result: tuple[list[int], bytes], expected: Array, case: Case) -> None:
    shape, data = result
    if tuple(shape) != expected.shape or len(data) != expected.nbytes:
        raise MissError("wrong size")
    actual = np.frombuffer(data, expected.dtype).reshape(shape).astype(np.float64)
    tolerance = (case.rtol, case.atol) if expected.dtype in (np.float16, np.float32) else (0, 0)
    if not np.allclose(actual, expected.astype(np.float64), *tolerance, equal_nan=True):
        raise MissError("wrong numbers")


if __name__ == "__main__":
    main()
