"""Raises an old opset. IREE lacks or misreads the early forms of several operators.

ONNX's version converter fails as a whole if it cannot raise one node. So it sees only some of the
nodes at a time, while the others wait in a domain that it leaves alone.
"""

from collections.abc import Collection
from typing import cast

import numpy as np
import onnx
import onnx_ir as ir

from hoistcheck.frontend.onnx import graphs, weights
from hoistcheck.frontend.onnx.editing import Builder, Session
from hoistcheck.frontend.onnx.errors import ONNX_ERRORS, first_cause
from hoistcheck.frontend.onnx.records import Change

_TARGET = 17
_WAITING = "hoistcheck.waiting."
"""With a node's opset after it, the domain in which the node waits."""
_NEW_MEANINGS = {"Hardmax": 13, "LogSoftmax": 13, "Resize": 11, "RoiAlign": 16, "Softmax": 13}
"""The opsets in which these began to read the same inputs and attributes in another way."""
_MOVED = {"Clip": ("min", "max"), "Pad": ("pads", "value")}
"""The attributes that became inputs in opset 11."""


def repair(session: Session) -> bool:
    """Brings every node into one opset, 17 or later. Returns whether that changed anything."""
    old, nodes = session.opset, [n for n in session.model.graph.all_nodes() if not n.domain]
    versions = {old, *(node.version for node in nodes if node.version)}
    target = max(_TARGET, *versions)
    if versions == {target}:
        return False
    for node in nodes:
        if node.op_type == "Scan" and (node.version or old) == 8:
            cause = ValueError("the converter would drop the batch from the model's ports")
            raise _unraised(f"node {node.name!r} (Scan)", 8, target, cause)
        # A node that holds graphs stays in sight, or the converter would not look inside.
        if next(graphs.subgraphs(node), None) is None:
            node.domain = f"{_WAITING}{node.version or old}"
    for version in sorted(versions - {target}):
        _raise(session, version, target)
    for node in session.model.graph.all_nodes():
        node.version = None
        if node.domain.startswith(_WAITING):
            node.domain = ""
    for domain in [each for each in session.model.opset_imports if each.startswith(_WAITING)]:
        del session.model.opset_imports[domain]
    detail = f"{min(versions)} -> {target}"
    session.changes.append(Change("opset", str(session.model.graph.name), detail))
    return True


def _raise(session: Session, old: int, target: int) -> None:
    """An operator that came after `old`, such as an early LayerNormalization, stays as it is."""
    nodes = [n for n in session.model.graph.all_nodes() if n.domain == f"{_WAITING}{old}"]
    nodes = [node for node in nodes if onnx.defs.has(node.op_type, old)]
    if 6 <= old < 11:
        moved = {n for n in nodes if n.op_type in _MOVED and graphs.operand(n, 0).type is not None}
        for node in filter(moved.__contains__, nodes):
            _move_attributes(session, node)
        nodes = [node for node in nodes if node not in moved]
    try:
        model = _converted(session.model, nodes, old, target)
    except ONNX_ERRORS:
        kinds = {node.op_type: [n for n in nodes if n.op_type == node.op_type] for node in nodes}
        able = [kind for kind, its in kinds.items() if _can_raise(session.model, its, old, target)]
        if not able:
            session.model.opset_imports[""] = target
            return
        try:
            model = _converted(session.model, [n for n in nodes if n.op_type in able], old, target)
        except ONNX_ERRORS as error:
            raise _unraised("the model", old, target, error) from None
    session.adopt(model)
    for node in [node for node in model.graph.all_nodes() if not node.domain]:
        if old <= 10:
            _keep_rounding(session, node)
        if next(graphs.subgraphs(node), None) is None:
            node.domain = f"{_WAITING}{target}"


def _converted(model: ir.Model, nodes: Collection[ir.Node], old: int, target: int) -> ir.Model:
    for node in nodes:
        node.domain = ""
    proto = ir.serde.serialize_model(model)
    for node in nodes:
        node.domain = f"{_WAITING}{old}"
    opsets = {**model.opset_imports, "": old}
    opsets |= {n.domain: 1 for n in model.graph.all_nodes() if n.domain.startswith(_WAITING)}
    del proto.opset_import[:]
    proto.opset_import.extend(onnx.helper.make_opsetid(*each) for each in opsets.items())
    result = ir.serde.deserialize_model(onnx.version_converter.convert_version(proto, target))
    weights.attach(result, weights.by_location(model))
    return result


def _can_raise(model: ir.Model, nodes: Collection[ir.Node], old: int, target: int) -> bool:
    """Whether the converter can raise some nodes. If not, they must need no change."""
    try:
        _converted(model, nodes, old, target)
    except ONNX_ERRORS as error:
        for node in nodes:
            node.attributes.pop("consumed_inputs", None)  # A hint on memory, until opset 6.
            if not _means_the_same(node, old, target):
                raise _unraised(
                    f"node {node.name!r} ({node.op_type})", old, target, error
                ) from None
        return False
    return True


def _means_the_same(node: ir.Node, old: int, target: int) -> bool:
    schema = onnx.defs.get_schema(node.op_type, target)
    required = {name for name, attribute in schema.attributes.items() if attribute.required}
    return (
        not schema.deprecated
        and old >= _NEW_MEANINGS.get(node.op_type, 0)
        and required <= node.attributes.keys() <= schema.attributes.keys()
        and all(
            each.type == int(cast(int, schema.attributes[n].type))
            for n, each in node.attributes.items()
        )
        and schema.min_input <= len(node.inputs) <= schema.max_input
        and len(node.outputs) <= schema.max_output
    )


def _unraised(subject: str, old: int, target: int, error: Exception) -> Exception:
    return graphs.UnsupportedError(
        f"{subject} cannot be raised from opset {old} to {target}: {first_cause(error)}. "
        "Export the model in opset 13 or later."
    )


def _move_attributes(session: Session, node: ir.Node) -> None:
    """Raises a Clip or Pad. The converter would always make the new inputs float32."""
    build, dtype = Builder(session, node), graphs.dtype(graphs.operand(node, 0))
    for index, name in enumerate(_MOVED[node.op_type], 1):
        if (attribute := node.attributes.pop(name, None)) is None:
            continue
        if name == "pads":
            value = build.const(attribute.value)
        else:
            value = build.const(np.clip(attribute.value, dtype.min, dtype.max), dtype)
        build.set_input(node, index, value)


def _keep_rounding(session: Session, node: ir.Node) -> None:
    """The old nearest-neighbour Resize rounds up where it shrinks, which the converter forgets."""
    if not graphs.is_op(node, "Resize") or graphs.attribute(node, "mode") == "linear":
        return
    scales = graphs.constant(graphs.operand(node, 2))
    if scales is None or (scales >= 1).all():
        return
    if (scales <= 1).all():
        node.attributes["nearest_mode"] = ir.AttrString("nearest_mode", "ceil")
    else:
        session.warnings.append(
            f"node {node.name!r} both shrinks and enlarges, so it may pick other neighbours "
            f"in opset {_TARGET}. Export the model in opset 11 or later."
        )
