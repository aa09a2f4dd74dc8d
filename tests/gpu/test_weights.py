"""Each format of weights stays narrow on a GPU, and gives NumPy's results on Vulkan."""

import logging

import ml_dtypes
import numpy as np
import pytest

import hoistcheck
from tests.gpu.support import ADRENO, CUDA, VALHALL, VULKAN, run_on_vulkan
from tests.programs import Program, policy_file

pytestmark = pytest.mark.compiles

DEPTH = 67
"""No row of narrow elements ends with a whole word."""
FORMATS = {
    "i8": (np.int8, "sitofp"),
    "u8": (np.uint8, "uitofp"),
    "i16": (np.int16, "sitofp"),
    "f16": (np.float16, "extf"),
    "bf16": (ml_dtypes.bfloat16, "extf"),
    "f8E4M3FN": (ml_dtypes.float8_e4m3fn, "extf"),
    "f8E5M2": (ml_dtypes.float8_e5m2, "extf"),
}


class Layers(Program):
    """Independent layers, each with what NumPy makes of it."""

    def __init__(self):
        super().__init__()
        self.x, self.results, self.formulas, self.bytes = self.argument(("?", DEPTH)), [], [], 0

    def stored(self, array, name=None, element=None):
        self.bytes += array.nbytes
        return self.constant(array, name, element)

    def widened(self, name, form, *shape):
        """The codes are any finite bit patterns. Returns the weight, and its values."""
        dtype, verb = FORMATS[form]
        size = np.dtype(dtype).itemsize
        codes = self.random.integers(0, 256**size, shape, f"u{size}").view(dtype)
        with np.errstate(invalid="ignore"):
            codes[~(np.abs(codes.astype(np.float32)) < 1e5)] = 0
        scales = self.random.uniform(0.5, 2, shape[-1]).astype(np.float32)
        wide = self.cast(self.stored(codes, name, form.replace("u", "i")), verb, "f32")
        return self.binary("mulf", wide, self.stored(scales)), codes.astype(np.float64) * scales

    def add(self, result, formula):
        self.results.append(result)
        self.formulas.append(formula)

    def dense(self, weight, values):
        self.add(self.matmul(self.x, weight), lambda x, *_: x @ values)

    def check(self, module, *calls):
        for inputs, outputs in zip(calls, run_on_vulkan(module, *calls), strict=True):
            for actual, formula in zip(outputs, self.formulas, strict=True):
                expected = formula(*inputs)
                assert actual.shape == expected.shape
                allowed = 1e-5 * np.abs(expected).max()
                np.testing.assert_allclose(actual, expected, rtol=0, atol=allowed)

    def rows(self, count):
        """The first row picks out one row of each weight."""
        x = self.random.uniform(-1, 1, (count, DEPTH)).astype(np.float32)
        x[:1] = np.eye(DEPTH)[-1]
        return x


def nibbles(p):
    codes = p.random.integers(-8, 8, (DEPTH, 90), np.int8)
    p.bytes += codes.size // 2
    wide = p.cast(
        p.op(f"arith.constant dense<{codes.tolist()}> : $T", codes.shape, "i4"), "sitofp", "f32"
    )
    scales = p.random.uniform(0.5, 2, 90).astype(np.float32)
    p.dense(p.binary("mulf", wide, p.stored(scales)), codes * scales.astype(np.float64))


def integers(p):
    codes = p.random.integers(0, 256, (DEPTH, 70), np.uint8)
    zeros = p.random.integers(0, 256, 70, np.int32)
    weight = p.binary("subi", p.cast(p.stored(codes), "extui", "i32"), p.stored(zeros))
    steps = p.generic("ij->ij", [p.x], "i32", "%r = arith.bitcast %a : f32 to i32")
    steps = p.cast(p.cast(steps, "trunci", "i8"), "extsi", "i32")
    p.add(p.matmul(steps, weight), lambda x: x.view(np.int32).astype(np.int8) @ (codes - zeros))


@pytest.mark.parametrize("flags", [VULKAN, VALHALL, ADRENO, CUDA], ids=lambda flags: flags[-1])
def test_each_format_stays_narrow_and_is_right(tmp_path, caplog, flags):
    p, module = Layers(), tmp_path / "model.vmfb"
    for form in FORMATS:
        p.dense(*p.widened(form, form, DEPTH, 71))
    nibbles(p)
    integers(p)
    build = hoistcheck.compile(p.save(tmp_path, *p.results), module, flags=flags)
    assert sum(each.bytes for each in build.stored) == p.bytes
    assert [each.message for each in caplog.records if each.levelno >= logging.WARNING] == []
    if flags != CUDA:
        p.check(module, [p.rows(1)], [p.rows(7)])


def test_each_method_is_right(tmp_path):
    p, module = Layers(), tmp_path / "model.vmfb"
    ids, image = p.argument((5,), "i32"), p.argument((1, 6, 6, 13))
    for method in ("fused", "just-in-time", "compiler"):
        p.dense(*p.widened(method, "i8", DEPTH, 71))
    table, rows = p.widened("after-gather", "u8", 99, 21)
    p.add(p.gather(table, ids), lambda _, ids, __: rows[ids])
    weight, filters = p.widened("filters", "i8", 3, 3, 13, 11)

    def convolved(_, __, image):
        windows = np.lib.stride_tricks.sliding_window_view(image, (3, 3), (1, 2))
        return np.einsum("nhwcij,ijcf->nhwf", windows, filters)

    p.add(p.conv(image, weight), convolved)
    methods = ["fused", "just-in-time", "compiler", "after-gather"]
    text = "".join(f'[[override]]\nname = "{each}"\nwiden = "{each}"\n' for each in methods)
    model = p.save(tmp_path, *p.results)
    build = hoistcheck.compile(model, module, policy_file(tmp_path, text), flags=VULKAN)
    chosen = {weight.name: widening.method for weight, _, widening in build.plan.choices}
    assert chosen == {each: each for each in methods} | {"filters": "compiler"}
    assert sum(each.bytes for each in build.stored) <= p.bytes
    pixels = p.random.uniform(-1, 1, image.shape).astype(np.float32)
    p.check(module, [p.rows(3), np.int32([98, 0, 1, 98, 50]), pixels])
