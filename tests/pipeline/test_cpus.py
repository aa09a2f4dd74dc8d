"""Modules on CPUs other than this one, under qemu-user and the stock runtime."""

import os
import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import hoistcheck
from hoistcheck.artifacts.runtime_tools import find_tool
from tests.programs import Program, command
from tools import aarch64

pytestmark = pytest.mark.compiles

X = np.random.default_rng(1).random((7, 64), np.float32)
ARM = "--iree-llvmcpu-target-triple=aarch64-unknown-linux-gnu"


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    """Writes a layer with a bias that is made at load, and returns its right output."""
    monkeypatch.chdir(tmp_path)
    p = Program()
    codes = p.random.integers(-128, 128, (64, 96), np.int8)
    scales, bias = p.random.random(96, np.float32), p.random.integers(-9, 9, 96, np.int8)
    weight = p.binary("mulf", p.cast(p.constant(codes, "w"), "sitofp", "f32"), p.constant(scales))
    p.globals.append(f"""
    util.global private @bias : tensor<96xf32>
    util.initializer {{
      %codes = arith.constant dense<{bias.tolist()}> : tensor<96xi8>
      %held = util.optimization_barrier %codes : tensor<96xi8>
      %wide = arith.sitofp %held : tensor<96xi8> to tensor<96xf32>
      util.global.store %wide, @bias : tensor<96xf32>
      util.return
    }}""")
    product = p.matmul(p.argument(X.shape), weight)
    p.save(Path(), p.binary("addf", product, p.op("util.global.load @bias : $T", (96,), "f32")))
    np.save("x.npy", X)
    return X @ (codes * scales) + bias


@pytest.fixture
def x86():
    if platform.machine() != "x86_64" or not (shutil.which("qemu-x86_64") or os.environ.get("CI")):
        pytest.skip("this takes qemu-user on x86-64")
    return lambda cpu: ["qemu-x86_64", "-cpu", cpu, find_tool("iree-run-module")]


@pytest.fixture
def arm(request):
    if not request.config.getoption("--aarch64"):
        pytest.skip("make test-aarch64 runs these")
    return aarch64.command


def run(runner):
    """Returns the module's output, or else its error."""
    words = "--module=out.vmfb", "--function=main", "--input=@x.npy", "--output=@y.npy"
    done = subprocess.run([*runner, *words], capture_output=True, text=True)
    assert done.returncode >= 0, "it crashed"
    return done.stderr if done.returncode else np.load("y.npy")


def assert_right(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


def test_a_module_names_the_feature_that_its_cpu_lacks(x86, model):
    hoistcheck.compile("model.mlir", "out.vmfb", flags=["--iree-llvmcpu-target-cpu=x86-64-v4"])
    assert "FAILED_PRECONDITION; this CPU lacks AVX-512 (avx512vl)" in run(x86("Haswell"))
    hoistcheck.compile("model.mlir", "out.vmfb", flags=["--iree-llvmcpu-target-cpu=x86-64-v3"])
    assert_right(run(x86("Haswell")), model)
    assert "this CPU lacks avx2" in run(x86("SandyBridge"))


def test_an_arm_module_does_too(arm, model):
    hoistcheck.compile(
        "model.mlir", "out.vmfb", flags=[ARM, "--iree-llvmcpu-target-cpu=cortex-a76"]
    )
    assert "FAILED_PRECONDITION; this CPU lacks dotprod" in run(arm("cortex-a53"))
    assert_right(run(arm("cortex-a76")), model)


def test_the_check_is_there_once_after_stopping_and_resuming(x86, capsys):
    cpu = "--iree-llvmcpu-target-cpu=x86-64-v4"
    for words in (
        ("model.mlir", "--compile-to=dispatch-creation", "-o", "stage.mlir"),
        ("stage.mlir", "--compile-from=dispatch-creation", "-o", "out.vmfb"),
    ):
        assert command(capsys, "compile", cpu, *words)[0] == 0
    assert Path("out.vmfb").read_bytes().count(b"lacks AVX-512 (avx512vl)") == 1
    assert "lacks AVX-512" in run(x86("Haswell"))


def test_a_module_with_no_code_of_its_own_still_loads():
    """The runtime learns of the CPU only when it loads an executable."""
    Path("model.mlir").write_text("func.func @main(%x: i32) -> i32 { return %x : i32 }")
    hoistcheck.compile("model.mlir", "out.vmfb")
    words = "--module=out.vmfb", "--function=main", "--input=5"
    assert "i32=5" in subprocess.check_output([find_tool("iree-run-module"), *words], text=True)
