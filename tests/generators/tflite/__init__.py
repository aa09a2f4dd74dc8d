"""A generator for each row of the table of TFLite operators."""

from tests.generators.tflite import layers, moves, pointwise  # noqa: F401
from tests.generators.tflite.drawing import GENERATORS, Draw


def case(row, seed):
    draw = Draw(row, seed)
    GENERATORS[row](draw)
    return draw.case()
