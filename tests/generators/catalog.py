"""Every generator, by its format and its row: `onnx/Conv`, `tflite/CONV_2D`, `chain/onnx`."""

from functools import partial

from tests.generators import onnx, tflite
from tests.generators.onnx import chains

_MAKERS = {
    **{f"onnx/{row}": partial(onnx.case, row) for row in onnx.GENERATORS},
    **{f"tflite/{row}": partial(tflite.case, row) for row in tflite.GENERATORS},
    "chain/onnx": chains.case,
    "chain/images": chains.image_case,
}
ROWS = list(_MAKERS)


def case(row, seed):
    return _MAKERS[row](seed)
