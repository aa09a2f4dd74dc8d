"""Each format's arithmetic gives the very values that the `gguf` package reads."""

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

import hoistcheck
from hoistcheck.frontend.gguf.formats import FORMATS
from hoistcheck.frontend.gguf.reading import read_model
from hoistcheck.frontend.gguf.weights import Weights
from hoistcheck.lowering import control, saving
from hoistcheck.lowering.elements import I64
from hoistcheck.lowering.program import writing
from tests.frontend.gguf import files
from tests.frontend.gguf.products import kernel_errors

SHAPE = 6, 768
SCALES = np.array([0, -0.0, 6e-8, -6e-5, 65504, -65504], np.float16)


def hostile(kind):
    """The first block of each row has an extreme scale. Its second is all zeros or all ones."""
    data = files.random_tensor(kind, SHAPE, kind)
    if kind in files.HALVES:
        blocks = data.reshape(SHAPE[0], -1, gguf.GGML_QUANT_SIZES[Type[kind]][1])
        blocks[0::2, 1], blocks[1::2, 1] = 0, 255
        for number, at in enumerate(files.HALVES[kind]):
            blocks[:, 0, at : at + 2] = np.roll(SCALES, number)[:, None].view(np.uint8)
            blocks[:, 1, at : at + 2] = blocks[:, -1, at : at + 2]
    return data


def test_the_tests_know_every_format():
    assert sorted(each.name for each in FORMATS.values()) == sorted(files.FORMATS)


@pytest.mark.compiles
def test_every_format_is_exact(tmp_path):
    model = files.Tiny()
    model.tensors = {kind: (hostile(kind), kind) for kind in files.FORMATS}
    weights = Weights(read_model(model.write(tmp_path / "all.gguf"), "all.gguf"), tmp_path)
    order = np.array([5, 0, 3, 1, 2, 4])
    with writing() as program, control.function("main", [control.Port(I64, (6,))]) as function:
        function.results = [weights.rows(kind, *function.arguments) for kind in files.FORMATS]
    saving.save(program, tmp_path / "all.mlirbc")
    hoistcheck.compile(tmp_path / "all.mlirbc", tmp_path / "all.vmfb")
    found = hoistcheck.load(tmp_path / "all.vmfb").run([order])
    for values, (data, kind) in zip(found, model.tensors.values(), strict=True):
        np.testing.assert_array_equal(values, gguf.dequantize(data, Type[kind])[order], kind)


@pytest.mark.compiles
@pytest.mark.parametrize("policy", ["compact", "fast"])
def test_kernels_read_quantized_scales_minima_and_tables(policy, tmp_path):
    """`python -m bench.gguf formats` does the same for every format."""
    for kind, size, error in kernel_errors(["Q3_K", "Q5_K", "IQ4_XS"], policy, 16, tmp_path):
        assert size <= 1.03 and error < 3e-6, kind
