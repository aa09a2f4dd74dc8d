"""The forms of operators that IREE compiles but gets wrong, and that no repair covers.

Each function says what is wrong with a node of its operator, or returns None.
"""

from collections.abc import Callable

import onnx_ir as ir

from hoistcheck.frontend.onnx import graphs
from hoistcheck.frontend.onnx.graphs import attribute, dims, operand, optional
from hoistcheck.frontend.onnx.repairs import loops, pools, recurrent, resize

_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Sum", "SumSquare")


def cause(node: ir.Node) -> str | None:
    """Says why a repaired model's node must be refused, if it must."""
    check = None if node.domain else _CHECKS.get(node.op_type)
    has_ranks = all(value is None or value.shape is not None for value in node.inputs)
    return check(node) if check and has_ranks else None


def _determinant(node: ir.Node) -> str | None:
    return "IREE eliminates without pivoting, so a 0 on the diagonal gives NaN"


def _dropout(node: ir.Node) -> str | None:
    if graphs.is_zero(optional(node, 2)):
        return None
    return "IREE ignores the mask of a Dropout that may be in training mode"


def _grid_sample(node: ir.Node) -> str | None:
    is_nearest = attribute(node, "mode") == "nearest"
    return "IREE picks the wrong neighbour at a tie in mode nearest" if is_nearest else None


def _last_index(node: ir.Node) -> str | None:
    is_dynamic = dims(operand(node, 0))[attribute(node, "axis", 0)] is None
    if is_dynamic and attribute(node, "select_last_index"):
        return "IREE miscomputes select_last_index on a dynamic axis"
    return None


def _local_response(node: ir.Node) -> str | None:
    return None if attribute(node, "size", 1) % 2 else "IREE misplaces a window of even size"


def _suppression(node: ir.Node) -> str | None:
    threshold = optional(node, 4)
    known = None if threshold is None else graphs.constant(threshold)
    if threshold is None or (known is not None and (known <= 0).all()):
        return None
    return "IREE stops at run time if any score is below score_threshold"


def _pad(node: ir.Node) -> str | None:
    if not graphs.is_given(optional(node, 1)):
        return None
    return "IREE writes outside its buffer if a pad is negative, and these pads are an input"


def _reduction(node: ir.Node) -> str | None:
    """If the input's sizes all differ, IREE can tell the axes from the result's."""
    axes, sizes = optional(node, 1), dims(operand(node, 0))
    if axes is None or not graphs.is_given(axes) or dims(axes) in ([], [0], [1]):
        return None
    is_plain = None not in sizes and len(set(sizes)) == len(sizes)
    return None if is_plain else "IREE stops at run time if several axes are given as an input"


def _reverse_sequence(node: ir.Node) -> str | None:
    is_dynamic = dims(operand(node, 0))[attribute(node, "batch_axis", 1)] is None
    return "IREE reverses nothing if the batch is dynamic" if is_dynamic else None


def _roi_align(node: ir.Node) -> str | None:
    return "IREE pools without aligning in mode max" if attribute(node, "mode") == "max" else None


def _scatter(node: ir.Node) -> str | None:
    is_mean = attribute(node, "reduction") == "mean"
    is_integer = graphs.dtype(operand(node, 0)).is_integer()
    return "IREE rounds a negative mean of integers up" if is_mean and is_integer else None


def _scan(node: ir.Node) -> str | None:
    for name in node.attributes:
        if name.endswith(("_axes", "_directions")) and any(attribute(node, name)):
            return f"IREE ignores {name}"
    return None


_CHECKS: dict[str, Callable[[ir.Node], str | None]] = {
    "ArgMax": _last_index,
    "ArgMin": _last_index,
    "Det": _determinant,
    "Dropout": _dropout,
    "GridSample": _grid_sample,
    "GRU": recurrent.cause,
    "Loop": loops.cause,
    "LRN": _local_response,
    "LSTM": recurrent.cause,
    "MaxPool": pools.cause,
    "NonMaxSuppression": _suppression,
    "Pad": _pad,
    **{f"Reduce{name}": _reduction for name in _REDUCTIONS},
    "Resize": resize.cause,
    "ReverseSequence": _reverse_sequence,
    "RNN": recurrent.cause,
    "RoiAlign": _roi_align,
    "Scan": _scan,
    "ScatterElements": _scatter,
}
