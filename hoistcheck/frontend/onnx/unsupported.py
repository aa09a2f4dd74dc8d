"""Refuses a model that IREE's own importer cannot take, naming all such operators."""

from collections.abc import Iterable, Iterator

import onnx
import onnx_ir as ir
from iree.compiler.extras import onnx_importer
from onnx_ir import DataType

from hoistcheck.frontend.onnx import doubles, graphs
from hoistcheck.frontend.refusals import Refusal, describe
from hoistcheck.ir import mlir, mlir_io

_AS_STANDARD = ("GridSample", "Range", "RotaryEmbedding", "Trilu")
"""IREE ignores a node's domain. For these of onnxruntime's operators, that does no harm."""
_LACKING = "IREE lacks this operator"
_EXPANDED_BY_IMPORTER = {"MeanVarianceNormalization"}
_ANY_NODE = """
func.func @probe() attributes {{torch.onnx_meta.opset_version = -1 : si64}} {{
  torch.operator {name}() : () -> ()
  return
}}"""
"""In so early an opset no conversion applies, and the pass fails if it has one for the name."""


def check(model: ir.Model) -> None:
    """Raises UnsupportedError for what is sure to fail."""
    nodes = list(model.graph.all_nodes())
    lacking = _unknown_operators({node.op_type for node in nodes})
    keeps_doubles, refusals = doubles.has_ports(model), []
    for node in nodes:
        cause = _cause(node, lacking) or (doubles.cause(node) if keeps_doubles else None)
        if cause:
            refusals.append(Refusal(f"node {node.name!r}", _operator(node), cause))
    if refusals := refusals or list(_refused_tensors(model)):
        raise graphs.UnsupportedError(describe(refusals))


def _unknown_operators(names: set[str]) -> set[str]:
    """Returns the operators that IREE has no conversion for, in any form."""
    unknown = set()
    with mlir.Context() as context:
        context.enable_multithreading(False)  # A forked worker has none of MLIR's threads.
        for name in names - _EXPANDED_BY_IMPORTER:
            module = mlir.Module.parse(_ANY_NODE.format(name=mlir.StringAttr.get(f"onnx.{name}")))
            try:
                mlir_io.run_passes(module.operation, "func.func(convert-torch-onnx-to-torch)")
            except mlir.MLIRError:
                continue
            unknown.add(name)
    return unknown


def _cause(node: ir.Node, lacking: set[str]) -> str | None:
    if node.op_type in lacking or not _is_read_rightly(node):
        return _LACKING
    if cause := _lacking_type((*node.inputs, *node.outputs)):
        return cause
    if not all(value is None or value.type is not None for value in node.inputs):
        return None  # The trouble starts at an earlier node.
    if any(value.type is None and graphs.is_used(value) for value in node.outputs):
        return "its result has no type, as its inputs or attributes do not fit the operator"
    return None


def _is_read_rightly(node: ir.Node) -> bool:
    """IREE takes any operator for the standard one of that name."""
    if node.domain == graphs.MICROSOFT:
        return node.op_type in _AS_STANDARD or not onnx.defs.has(node.op_type)
    return node.domain == ""


def _refused_tensors(model: ir.Model) -> Iterator[Refusal]:
    for value in graphs.runtime_inputs(model.graph):
        if value.type is None:
            raise graphs.MalformedError(f"input {value.name!r} has no type")
    for value in graphs.values(model):
        if cause := _lacking_type([value]):
            yield Refusal(f"tensor {value.name!r}", graphs.type_name(value.dtype), cause)
    for value in (*model.graph.inputs, *model.graph.outputs):
        if value.type is not None and not isinstance(value.type, ir.TensorType):
            kind = "sequence" if isinstance(value.type, ir.SequenceType) else "optional"
            yield Refusal(f"tensor {value.name!r}", kind, "IREE passes only tensors in and out")


def _lacking_type(values: Iterable[ir.Value | None]) -> str | None:
    for dtype in (value.dtype for value in values if value is not None):
        is_known = dtype is None or dtype in onnx_importer.ELEM_TYPE_TO_IR_TYPE_CB
        if not is_known or dtype == DataType.STRING:
            return f"IREE lacks the type {graphs.type_name(dtype)}"
    return None


def _operator(node: ir.Node) -> str:
    return f"{node.domain}.{node.op_type}".lstrip(".")
