"""Compiles generated cases under the default policy, runs them in IREE, and judges them.

Most of a small compilation is fixed cost, so each case is imported by itself and becomes one
function of a shared module. A module that fails to compile is halved until the case is found.
"""

import contextlib
import gc
import os
import pickle
import resource
import signal
from dataclasses import dataclass
from enum import StrEnum

import iree.runtime as rt
import numpy as np

import hoistcheck
from hoistcheck.calling.program import RUNTIME_ERRORS, Devices, Program, result
from hoistcheck.frontend.onnx import child_process
from hoistcheck.frontend.options import OnnxOptions
from hoistcheck.frontend.tflite import importing
from hoistcheck.ir import mlir
from hoistcheck.ir.walking import children, symbol_name
from hoistcheck.lowering.elements import element_of
from hoistcheck.pipeline import enforcing  # noqa: F401  Loaded once, and not in each child.
from hoistcheck.support.errors import InputError
from hoistcheck.toolchain.compiler import Compiler
from hoistcheck.toolchain.flags import Flags
from hoistcheck.toolchain.targets import resolve_target
from tests.frontend.onnx.support import HOST
from tests.generators.cases import difference

_FLAGS = (*HOST, "--mlir-disable-threading", "--verify=false")
_CLEAN_FAILURES = ("FAILED_PRECONDITION", "OUT_OF_RANGE", "INVALID_ARGUMENT")
_NARROW_FLOATS = {
    "bfloat16": "BFLOAT_16",
    "float8_e4m3fn": "FLOAT_8_E4M3_FN",
    "float8_e4m3fnuz": "FLOAT_8_E4M3_FNUZ",
    "float8_e5m2": "FLOAT_8_E5M2",
    "float8_e5m2fnuz": "FLOAT_8_E5M2_FNUZ",
}


class Outcome(StrEnum):
    RIGHT = "right"
    REJECTED = "invalid, and rejected"
    UNJUDGED = "rejected by the reference"
    REFUSED = "refused"
    CALL_FAILED = "a valid call fails"
    CRASHED = "crashes or hangs"
    WRONG = "silently wrong"


GOOD = (Outcome.RIGHT, Outcome.REJECTED, Outcome.UNJUDGED)


@dataclass(frozen=True)
class Failed:
    """Why a step gave nothing."""

    cause: str
    is_clean: bool = False


def isolated(function, items, seconds):
    """Returns a function's result for each item. A child that dies spoils only its current item."""
    results = []
    while len(results) < len(items):
        reader, writer = os.pipe()
        if not (child := os.fork()):
            try:
                _serve(function, items[len(results) :], seconds, writer)
            finally:
                os._exit(0)
        os.close(writer)
        with os.fdopen(reader, "rb") as pipe, contextlib.suppress(EOFError, pickle.PickleError):
            while True:
                results.append(pickle.load(pipe))
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if len(results) < len(items):
            results.append(Failed(str(signal.strsignal(-status)) if status < 0 else "it exited"))
    return results


def _serve(function, items, seconds, writer):
    gc.freeze()  # The parent's garbage can own threads, which this process lacks.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    with os.fdopen(writer, "wb") as pipe:
        for item in items:
            signal.alarm(seconds)
            try:
                answer = function(item)
            except Exception as error:
                text = f"{type(error).__name__}: {error}"
                is_clean = isinstance(error, InputError) or any(w in text for w in _CLEAN_FAILURES)
                answer = Failed(text[:1500], is_clean)
            pickle.dump(answer, pipe)
            pipe.flush()


def import_case(case, folder, target):
    """Returns the case's MLIR and the flags that it needs."""
    source = folder / f"{case.name}{case.suffix}"
    source.write_bytes(case.content)
    output = folder / f"{case.name}.mlirbc"
    if case.suffix == ".onnx":
        return output, child_process.import_file(source, OnnxOptions(target=target), output).flags
    return output, importing.import_file(
        source, case.name, OnnxOptions(target=target), output
    ).flags


def _merge(imported, output):
    with mlir.Context() as context, mlir.Location.unknown():
        context.enable_multithreading(False)
        merged, seen = mlir.Module.create(), set()
        for name, (path, _) in imported.items():
            part = mlir.Module.parse(path.read_bytes())
            for op in children(part.operation):
                if op.name == "util.func" and "iree.reflection" in op.attributes:
                    op.attributes["sym_name"] = mlir.StringAttr.get(name)
                if op.name == "util.initializer" or symbol_name(op) not in seen:
                    seen.add(symbol_name(op) if op.name != "util.initializer" else None)
                    merged.body.append(op)
        merged.operation.write_bytecode(str(output))


def _compiled(imported, folder, flags):
    """Returns each case's module, or why it has none."""
    first = next(iter(imported))
    source, module = (folder / f"{first}-{len(imported)}{end}" for end in (".mlirbc", ".vmfb"))

    def compile_all(_):
        _merge(imported, source)
        needed = {flag for _, own in imported.values() for flag in own}
        hoistcheck.compile(source, module, flags=[*flags, *needed])
        return module

    (found,) = isolated(compile_all, [None], 60 + 10 * len(imported))
    if len(imported) == 1 or not isinstance(found, Failed):
        return dict.fromkeys(imported, found)
    items = list(imported.items())
    halves = items[: len(items) // 2], items[len(items) // 2 :]
    return {k: v for half in halves for k, v in _compiled(dict(half), folder, flags).items()}


def call(module, function, inputs, driver="local-sync", loaded={}):  # noqa: B006
    """Returns each result's shape and bytes. The runtime's NumPy bridge knows no narrow floats."""
    if module not in loaded:
        devices = Devices([driver])
        try:
            loaded[module] = Program(devices, str(module), devices.parameters(()))
        except RUNTIME_ERRORS as error:
            raise AssertionError(f"it cannot be loaded: {str(error).lower()}") from None
    program, arguments = loaded[module], []
    for array in map(carried, inputs):
        if array.dtype.name in _NARROW_FLOATS:
            element = getattr(rt.HalElementType, _NARROW_FLOATS[array.dtype.name])
            array = array.view(f"u{array.itemsize}")
        else:
            element = rt.array_interop.map_dtype_to_element_type(array.dtype)
        arguments.append(program.devices.upload(array, array.shape, int(element)))
    before = _contents(program, arguments)
    results = program.call(program.lookup(function), arguments)
    assert _contents(program, arguments) == before, "the call has overwritten an input"
    return _contents(program, [result(results, index) for index in range(len(results))])


def _contents(program, views):
    return [(tuple(view.shape), program.devices.bytes_of(view).tobytes()) for view in views]


def carried(array):
    """Returns an array in the type in which a module takes or gives it."""
    array = np.asarray(array)
    return array.astype(element_of(array.dtype).dtype, order="C")


def run(cases, folder, flags=_FLAGS, driver="local-sync"):
    """Returns each case's outcome, and what was seen."""
    names, target = (
        [case.name for case in cases],
        resolve_target(Compiler.find(), Flags(tuple(flags))),
    )
    expected = dict(zip(names, isolated(lambda case: case.reference(), cases, 20), strict=True))
    found = dict(
        zip(names, isolated(lambda case: import_case(case, folder, target), cases, 60), strict=True)
    )
    refused = {name for name in names if isinstance(found[name], Failed)}
    if imported := {name: found[name] for name in names if name not in refused}:
        found |= _compiled(imported, folder, flags)
    ready = [case for case in cases if not isinstance(found[case.name], Failed)]
    uncompiled = set(names) - refused - {case.name for case in ready}
    results = isolated(
        lambda case: call(found[case.name], case.name, case.inputs, driver), ready, 20
    )
    found |= dict(zip((case.name for case in ready), results, strict=True))
    return [
        (Outcome.CRASHED, found[case.name].cause)
        if case.name in uncompiled
        else judge(case, found[case.name], expected[case.name], case.name in refused)
        for case in cases
    ]


def judge(case, found, expected, is_refused):
    is_invalid = case.must_fail or isinstance(expected, Failed)
    if isinstance(found, Failed):
        if not found.is_clean:
            return Outcome.CRASHED, found.cause
        if is_invalid:
            return Outcome.REJECTED if case.must_fail else Outcome.UNJUDGED, getattr(
                expected, "cause", ""
            )
        return Outcome.REFUSED if is_refused else Outcome.CALL_FAILED, found.cause
    if is_invalid:
        return (
            (Outcome.WRONG, "an invalid call succeeds")
            if case.must_fail
            else (Outcome.UNJUDGED, expected.cause)
        )
    expected = list(map(carried, expected))
    sizes = [
        len(data) == np.prod(shape) * like.itemsize
        for (shape, data), like in zip(found, expected, strict=False)
    ]
    if len(found) != len(expected) or not all(sizes):
        return Outcome.WRONG, "the results have other types"
    arrays = [
        np.frombuffer(data, like.dtype).reshape(shape)
        for (shape, data), like in zip(found, expected, strict=True)
    ]
    for number, (actual, wanted) in enumerate(zip(arrays, expected, strict=True)):
        if case.check and actual.shape == wanted.shape:
            fault = case.check(arrays)
        else:
            fault = difference(actual, wanted, case.tolerance)
        if fault:
            return Outcome.WRONG, f"output {number}: {fault}"
    return Outcome.RIGHT, ""
