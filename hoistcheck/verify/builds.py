"""Compares each build's outputs with the first's, and with those of the source's own runtime."""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path

from hoistcheck.frontend.base import Source
from hoistcheck.ir import mlir_io
from hoistcheck.ir.mlir import Operation
from hoistcheck.ir.types import value_type
from hoistcheck.ir.walking import children, nested_ops
from hoistcheck.support.errors import InputError
from hoistcheck.verify.outputs import Array, compare_outputs
from hoistcheck.verify.records import Agreement

Outputs = Mapping[str, Sequence[Array]]
"""The outputs of each build or runtime, by its name."""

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


def quantizes_activations(ir: Path) -> bool:
    """Does a call to the module in this file round floats to integers or to 8-bit floats?"""
    with mlir_io.opened(ir) as module:
        calls = (op for op in children(module) if op.name != "util.initializer")
        return any(_quantizes(op) for each in calls for op in nested_ops(each))


def _quantizes(op: Operation) -> bool:
    if op.name == "arith.truncf":
        return value_type(op.result.type).bits <= 8
    return op.name in _QUANTIZERS


def compare_builds(
    builds: Outputs, references: Outputs, tolerance: float, names: Sequence[str]
) -> dict[str, tuple[Agreement, ...]]:
    """Compares each build with the first, and with `references`. `names` are the outputs'."""

    def agreement(build: str, reference: str, expected: Sequence[Array]) -> Agreement:
        found = compare_outputs(builds[build], expected, tolerance, names)
        return Agreement(
            reference=reference, passed=found.passed, error=found.error, summary=found.summary
        )

    first, *others = builds
    found = {first: ()} | {each: (agreement(each, first, builds[first]),) for each in others}
    return {
        build: (*among, *(agreement(build, *each) for each in references.items()))
        for build, among in found.items()
    }
