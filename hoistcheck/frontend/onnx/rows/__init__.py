"""The table of accepted ONNX operators. Each family's file has its rows, and `TABLE` joins them.

An operator with no row is refused by name. Each row has a generator in the tests, which holds it to
onnxruntime.
"""

from hoistcheck.frontend.onnx.graphs import MICROSOFT
from hoistcheck.frontend.onnx.nodes import Row
from hoistcheck.frontend.onnx.rows import (
    attention,
    chance,
    control,
    defined,
    images,
    indexing,
    layers,
    moves,
    pointwise,
    quantized,
    recurrent,
    reductions,
    sequences,
    signals,
)

FAMILIES = {
    "pointwise": pointwise,
    "moves": moves,
    "indexing": indexing,
    "reductions": reductions,
    "layers": layers,
    "quantized": quantized,
    "attention": attention,
    "recurrent": recurrent,
    "images": images,
    "signals": signals,
    "control flow": control,
    "sequences": sequences,
    "random": chance,
    "composite": defined,
}
LATEST_OPSET = 29
"""An operator that has changed since then may mean something else."""

TABLE: dict[str, Row] = {
    name: row for family in FAMILIES.values() for name, row in family.ROWS.items()
}
"""Each row by its operator's name. onnxruntime's own operators start with `com.microsoft.`."""


def name_of(domain: str, op_type: str) -> str:
    domain = "" if domain == "ai.onnx" else domain
    if op_type == "SimplifiedLayerNormalization" and not domain:
        domain = MICROSOFT  # onnxruntime puts this one of its own in the standard domain.
    return f"{domain}.{op_type}".lstrip(".")
