"""The kernels that round their inputs to 8 bits, against the same rounding in NumPy."""

import functools
from dataclasses import replace

import numpy as np
import pytest

from hoistcheck.codegen import instruction_sets
from hoistcheck.codegen.instruction_sets import NEON_DOT
from hoistcheck.codegen.instructions import block_dot, spelled_out
from tests.codegen import layers as make
from tests.codegen.bounds import check_bounds, in_child
from tests.codegen.layers import Layers
from tests.codegen.test_kernels import FORMATS, convolution, cpu, float_matmul, under_qemu, x86
from tests.programs import HOST
from tools import aarch64

pytestmark = pytest.mark.compiles


def clipped(layers, name, seen, weight, rows):
    """Some blocks have a negative value after all, as the input is clipped a little below 0."""
    p = layers.program(name)
    x, w = p.argument((rows, 64)), weight(p, 64, 16)
    body = "%least = arith.constant -0.25 : f32\n%r = arith.maximumf %a, %least : f32"
    inputs = [make.uniform(p, count, 64) - 1 for count in ([1, 11] if rows == "?" else [rows])]
    calls = (([x], seen(x.clip(-0.25), lifts=True) @ w.array) for x in inputs)
    layers.add(p, p.matmul(p.generic("ij->ij", [x], "f32", body), w.value), calls)


matmul = functools.partial(functools.partial, float_matmul)
CASES = {
    # Each has the block that it should get.
    "i8": (matmul(weight=make.i8_channels, depth=608, columns=75), 32),
    "nibbles": (matmul(weight=FORMATS["gptq"], depth=288, columns=31), 32),
    "zero_points": (matmul(weight=make.sub_byte, depth=96, columns=11, rows=4), 32),
    "u8_blocks": (matmul(weight=make.u8_blocks, depth=48, columns=16, rows=11), 16),
    "padded": (matmul(weight=make.i8_channels, depth=37, columns=7, rows=9), 40),
    "lifted": (functools.partial(clipped, weight=make.sub_byte, rows="?"), 32),
    "lifted_i8": (functools.partial(clipped, weight=make.i8_channels, rows=5), 32),
    "conv": (
        functools.partial(
            convolution, nchw=True, channels=48, features=20, window=(3, 3), stride=2
        ),
        48,
    ),
    "grouped_and_dilated": (
        functools.partial(
            convolution, nchw=False, channels=19, features=5, window=(2, 3), dilation=2, groups=3
        ),
        20,
    ),
}


def compiled(names, folder, flags=HOST, **policy):
    layers = Layers()
    for name in names:
        write, block = CASES[name]
        write(layers, name, seen=functools.partial(make.rounded, block=block))
    built = layers.compile(folder, flags, activations="int8", **policy)
    blocks = {kernel.function: kernel.rounds_in for kernel in built.build.plan.rounded}
    assert blocks == {name: CASES[name][1] for name in names}
    return built


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        check_bounds(monkeypatch)
        return compiled(CASES, tmp_path_factory.mktemp("rounded"))


def test_this_machines_kernels_are_right_and_stay_in_their_buffers(built):
    in_child(built.check_all)


def test_no_magnitude_saturates_and_the_error_is_small(built):
    run, weight = built.runner(), built.layers.weights["nibbles"]
    signs = np.random.default_rng(0).standard_normal((3, 288), np.float32)
    for magnitude in (1e-30, 1, 1e30):
        for x in (signs * magnitude, signs[:1] * magnitude):
            exact = x.astype(float) @ weight
            assert 1e-4 < np.abs(run("nibbles", [x]) - exact).max() / np.abs(exact).max() < 0.02
    assert not run("nibbles", [0 * signs]).any()


@pytest.mark.parametrize("rows", [1, 9])
def test_nan_and_infinities_reach_their_own_row_only(built, rows):
    run, weight = built.runner(), built.layers.weights["i8"]
    for number in (np.nan, np.inf, -np.inf):
        x = np.ones((rows, 608), np.float32)
        x[-1, 301] = number
        found = run("i8", [x])
        with np.errstate(invalid="ignore"):
            np.testing.assert_array_equal(found[-1], number * weight[301])
        assert np.isfinite(found[:-1]).all()


@x86
@pytest.mark.parametrize("name", ["x86-64-v3", "x86-64-v4"])
def test_the_kernels_without_vnni_do_not_saturate(name, tmp_path):
    """The last calls have the code 127 throughout, and some weights are -128."""
    if name == "x86-64-v4" and "avx512bw" not in make.host_features():
        pytest.skip("runs AVX-512")
    built = compiled(["padded", "lifted"], tmp_path, cpu(name))
    assert {kernel.instruction for kernel in built.build.plan.rounded} == {"vpmaddubsw"}
    built.check_all()


@x86
def test_signed_weights_in_vectors_of_four(tmp_path, monkeypatch):
    """Arm's lanes and tile are compiled for AVX2, with its dot instruction spelled out."""
    dots = (block_dot(spelled_out("sdot", "i8")),)
    stand_in = replace(NEON_DOT, architecture="x86_64", features=frozenset(), block_dots=dots)
    monkeypatch.setattr(instruction_sets, "INSTRUCTION_SETS", [stand_in])
    compiled(["u8_blocks"], tmp_path, cpu("x86-64-v3")).check_all()


def test_the_aarch64_kernels_under_qemu(tmp_path, request):
    if not request.config.getoption("--aarch64"):
        pytest.skip("make test-aarch64 runs these")
    built = compiled(CASES, tmp_path, aarch64.target_flags("cortex-a55"))
    for name in CASES:
        under_qemu(built, name)
