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

_QUANTIZERS = ("arith.fptosi", "arith.fptoui", "iree_linalg_ext.quantize_affine")


def require_reference(source: Source, flag: str, *, run: bool) -> None:
    """Raises InputError unless the source's own runtime can serve as the reference."""
    reference = source.frontend.reference
    if flag == "--onnxruntime" and reference != "onnxruntime":
        remedy = "Use --reference" if reference else "Remove --onnxruntime"
        raise InputError(f"{source.label} is not an ONNX model. {remedy}.")
    if not reference:
        raise InputError(f"{source.label} has no runtime of its own. Remove {flag}.")
    if not run:
        raise InputError(f"{flag} compares outputs, and --no-run gives none. Remove one.")
    if reference == "onnxruntime":
        if source.label == "<stdin>":
            raise InputError("onnxruntime cannot read a model from stdin. Name a file.")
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
    builds: Mapping[str, Sequence[Array]],
    tolerance: float,
    names: Sequence[str],
    references: Mapping[str, tuple[Sequence[Array], float]],
) -> dict[str, list[Agreement]]:
    """Compares each build's outputs, called `names`, with the first's and with each reference's.

    A reference comes with a tolerance of its own.
    """
    first = next(iter(builds))
    agreements: dict[str, list[Agreement]] = {}
    for build, outputs in builds.items():
        others = [] if build == first else [(first, (builds[first], tolerance))]
        agreements[build] = []
        for name, (expected, allowed) in (*others, *references.items()):
            found = compare_outputs(outputs, expected, allowed, names)
            agreements[build].append(
                Agreement(
                    reference=name, passed=found.passed, error=found.error, summary=found.summary
                )
            )
    return agreements
