"""The table of accepted TFLite operators. Each family's file has its rows, and `TABLE` joins them.

An operator that only moves or picks integers keeps them. Layers, sums and means of 8-bit tensors
work on the integers. Any other runs in f32, between the dequantization of its narrow inputs and the
quantization of its results. Each row has a generator in the tests, which holds it to LiteRT.
"""

from hoistcheck.frontend.tflite.calls import Row
from hoistcheck.frontend.tflite.rows import indexing, layers, moves, pointwise, reductions

FAMILIES = {
    "layers": layers,
    "pointwise": pointwise,
    "pools and reductions": reductions,
    "moves": moves,
    "indexing": indexing,
}
TABLE: dict[str, Row] = {
    name: row for family in FAMILIES.values() for name, row in family.ROWS.items()
}
CONTROL = (
    "ASSIGN_VARIABLE",
    "CALL_ONCE",
    "IF",
    "READ_VARIABLE",
    "STABLEHLO_COMPOSITE",
    "VAR_HANDLE",
    "WHILE",
)
"""These reach into other subgraphs or into variables, so the translation lowers them itself."""
