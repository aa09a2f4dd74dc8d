"""Compares each build's outputs with the first's and, for an ONNX model, with onnxruntime's."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from numpy.typing import NDArray

from hoistcheck.artifacts.module import CompiledModule
from hoistcheck.frontend.base import Source
from hoistcheck.ir import mlir_io
from hoistcheck.ir.types import value_type
from hoistcheck.pipeline.building import Build
from hoistcheck.reporting.model.records import Agreement, BuildReport
from hoistcheck.runtime.inputs import prepare_call
from hoistcheck.runtime.measuring import Outcome
from hoistcheck.runtime.options import RunOptions
from hoistcheck.support.errors import InputError
from hoistcheck.verify.outputs import compare_outputs

Arrays = Sequence[NDArray[Any]]

_log = logging.getLogger(__name__)
_QUANTIZERS = ("arith.fptosi", "arith.fptoui", "iree_linalg_ext.quantize_affine")


def require_onnxruntime(source: Source, *, run: bool) -> None:
    """Raises InputError unless onnxruntime can serve as a reference."""
    if source.frontend.reference != "onnxruntime":
        raise InputError(f"{source.label} is not an ONNX model. Remove --onnxruntime.")
    if source.from_stdin or source.label == "<stdin>":
        raise InputError("onnxruntime cannot read a model from stdin. Name a file.")
    if not run:
        raise InputError("--onnxruntime compares outputs, and --no-run gives none. Remove one.")
    if not find_spec("onnxruntime"):
        raise InputError("onnxruntime is not installed. Run `pip install onnxruntime`.")


def quantizes_activations(build: Build) -> bool:
    """Does a call round floats to integers or to 8-bit floats?"""
    assert build.ir
    with mlir_io.opened(build.ir) as module:
        top = (view.operation for view in module.regions[0].blocks[0].operations)
        calls = (op for op in top if op.name != "util.initializer")
        return any(_quantizes(op) for each in calls for op in mlir_io.nested_ops(each))


def _quantizes(op: Any) -> bool:
    if op.name == "arith.truncf":
        return value_type(op.result.type).bits <= 8
    return op.name in _QUANTIZERS


def verify(
    source: Source,
    builds: Sequence[BuildReport],
    outcomes: Sequence[Outcome],
    modules: Sequence[CompiledModule],
    options: RunOptions,
    tolerance: float,
    onnxruntime: bool,
) -> list[BuildReport]:
    """Returns the builds with their comparisons. The first that ran is the others' reference."""
    ran = {n: outcome.outputs for n, outcome in enumerate(outcomes) if outcome.outputs is not None}
    if not ran:
        note = ("No outputs were compared.",) * (onnxruntime or len(builds) > 1)
        return [replace(build, notes=build.notes + note) for build in builds]
    first = min(ran)
    references: list[tuple[int | None, str, Arrays]] = [(first, builds[first].policy, ran[first])]
    names = source.output_names
    if onnxruntime and (reference := source.frontend.reference):
        _log.info("running %s in %s", source.label, reference)
        arrays = prepare_call(modules[first], options).arrays
        references.append((None, reference, source.frontend.run_reference(source, arrays)))
    return [
        replace(
            build,
            outputs=tuple(
                _agreement(name, ran[number], expected, tolerance, names)
                for owner, name, expected in references
                if number in ran and number != owner
            ),
        )
        for number, build in enumerate(builds)
    ]


def _agreement(
    reference: str, outputs: Arrays, expected: Arrays, tolerance: float, names: Sequence[str]
) -> Agreement:
    found = compare_outputs(outputs, expected, tolerance, names)
    return Agreement(
        reference=reference, passed=found.passed, error=found.error, summary=found.summary
    )
