"""A generator for each row of the table of ONNX operators."""

from tests.generators.onnx import (  # noqa: F401
    control,
    images,
    indexing,
    layers,
    moves,
    pointwise,
    quantized,
    transformers,
)
from tests.generators.onnx.drawing import GENERATORS, Draw


def case(row, seed):
    draw = Draw(row, seed)
    GENERATORS[row](draw)
    return draw.case()
