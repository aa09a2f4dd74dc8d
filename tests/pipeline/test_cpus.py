"""Modules on CPUs other than this one, under qemu-user and the stock runtime."""

import json
import os
import platform
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import hoistcheck
from hoistcheck.artifacts.module import read_module
from hoistcheck.artifacts.runtime_tools import find_tool
from hoistcheck.calling.drivers import present_features
from hoistcheck.pipeline.building import build
from hoistcheck.pipeline.several_cpus import open_for_cpus
from tests.programs import Program, command, measured
from tests.reporting.support import accounted
from tests.runtime.support import TORCH
from tools import aarch64

pytestmark = pytest.mark.compiles

X = np.random.default_rng(1).random((7, 64), np.float32)
ARM = "--iree-llvmcpu-target-triple=aarch64-unknown-linux-gnu"
X86 = "--iree-llvmcpu-target-triple=x86_64-unknown-linux-gnu"
TWO_CPUS = "--cpu=x86-64-v4", "--cpu=x86-64-v3"
ONCE = pytest.approx(64 * 96 + 96 * 4 + 96, abs=63)
"""The codes, the scales and the bias, and any padding that aligns them."""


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
    hoistcheck.compile("model.mlir", "out.vmfb", cpus=["x86-64-v3"])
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


def test_one_module_serves_three_cpus_and_stores_its_weights_once(x86, model, capsys):
    cpus = "--cpu=znver4", "--cpu=x86-64-v3", "--cpu=x86-64-v4"
    dump = "--iree-hal-dump-executable-intermediates-to=code"
    assert command(capsys, "compile", "model.mlir", *cpus, dump, "-o", "out.vmfb")[0] == 0
    assert_right(run(x86("Haswell")), model)
    assert "this CPU lacks avx2" in run(x86("SandyBridge"))
    assert_right(hoistcheck.load("out.vmfb").run([X])[0], model)
    measurement = measured(Path("out.vmfb"))[0].measurement
    assert (measurement.embedded_bytes, measurement.load_bytes) == (ONCE, 96 * 4)
    wide = ["%zmm" in path.read_text() for path in Path("code").glob("*matmul*.s")]
    assert sorted(wide) == [False, True, True]


def test_each_cpu_runs_the_best_code_that_it_can(x86, tmp_path):
    """The builds are swapped for ones that return their own number."""
    cpus = ["x86-64-v2", "x86-64-v3", "x86-64-v4"]
    with open_for_cpus("model.mlir", cpus) as workspace:
        for number, each in enumerate((workspace, *workspace.others)):
            p = Program()
            x = p.argument(X.shape)
            path = p.save(each.folder, p.binary("addf", x, p.filled((64,), "f32", number=number)))
            object.__setattr__(each, "source", replace(each.source, path=path))
        build(workspace, hoistcheck.load_policy("compact"), Path("out.vmfb"))
    for cpu, number in (("Nehalem", 0), ("Haswell", 1)):
        assert_right(run(x86(cpu)), X + number)
    if "avx512vl" in present_features():
        assert_right(run([find_tool("iree-run-module")]), X + 2)


def test_resources_that_no_kernel_packs_reach_a_module_for_two_cpus(x86):
    floats, bytes_ = X.reshape(-1)[:64], np.arange(7 * 32, dtype=np.uint8)
    blobs = {"floats": floats, "nibbles": bytes_}
    data = ", ".join(f'{name}: "0x04000000{each.tobytes().hex()}"' for name, each in blobs.items())
    Path("model.mlir").write_text(f"""
    func.func @main(%x: tensor<7x64xf32>) -> tensor<7x64xf32> {{
      %floats = arith.constant dense_resource<floats> : tensor<64xf32>
      %nibbles = arith.constant dense_resource<nibbles> : tensor<7x64xi4>
      %rows = linalg.broadcast ins(%floats : tensor<64xf32>) outs(%x : tensor<7x64xf32>)
        dimensions = [0]
      %wide = arith.uitofp %nibbles : tensor<7x64xi4> to tensor<7x64xf32>
      %scaled = arith.mulf %x, %wide : tensor<7x64xf32>
      %y = arith.addf %scaled, %rows : tensor<7x64xf32>
      return %y : tensor<7x64xf32>
    }}
    {{-# dialect_resources: {{ builtin: {{ {data} }} }} #-}}""")
    hoistcheck.compile("model.mlir", "out.vmfb", cpus=["x86-64-v2", "x86-64-v3"])
    nibbles = np.stack([bytes_ & 15, bytes_ >> 4], -1).reshape(X.shape)
    assert_right(run(x86("Haswell")), X * nibbles + floats)


def test_one_module_serves_two_arm_cpus(arm, model):
    hoistcheck.compile("model.mlir", "out.vmfb", cpus=["cortex-a76", "cortex-a53"], flags=[ARM])
    assert read_module(Path("out.vmfb")).embedded_bytes == ONCE
    for cpu in ("cortex-a53", "cortex-a76"):
        assert_right(run(arm(cpu)), model)


def test_report_and_check_cover_such_a_module_with_its_archive(x86, capsys):
    words = *TWO_CPUS, "--iree-parameter-export=model=w.irpa", "--rounds=1", "--sample-time=0"
    status, out, error = command(capsys, "report", "model.mlir", *words, "-o", "r.json")
    assert status == 0, error
    assert "--cpu=x86-64-v3 --cpu=x86-64-v4" in " ".join(out.replace("\\", "").split())
    compact = accounted(json.loads(Path("r.json").read_text()))["builds"][1]
    assert (compact["parameter_bytes"], compact["outputs"][0]["passed"]) == (ONCE, True)
    assert command(capsys, "check", "r.json", "--max-growth=1kB")[0] == 0


def test_the_types_of_a_torch_function_are_still_found(x86):
    Path("model.mlir").write_text(TORCH)
    hoistcheck.compile("model.mlir", "out.vmfb", cpus=["x86-64-v3", "x86-64-v4"])
    module = hoistcheck.load("out.vmfb")
    assert (module.functions, module.inputs[0]) == (("forward",), ("input0", np.int64, (None, 8)))
    ids, half = np.arange(8)[None], np.ones(2, np.float16)
    np.testing.assert_equal(module.run([ids, np.ones(3, bool), half]), [ids * ids, -half])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["compile", "--cpu=pentium-9"], "does not take --cpu pentium-9"),
        (["compile", "--cpu=haswell", "--cpu=x86-64-v3"], "cannot tell haswell from x86-64-v3"),
        (["compile", "--cpu=znver3", "--cpu=x86-64-v4"], "znver3 has sse4a, which x86-64-v4 lacks"),
        (["compile", "--cpu=znver3", "--iree-llvmcpu-target-cpu=host"], "name different CPUs"),
        (["compile", "--cpu=znver3", "--iree-hal-target-backends=vmvx"], "is for the backend"),
        (["compile", *TWO_CPUS, "--policy=stock"], "own module, which is for one CPU"),
        (["compile", *TWO_CPUS, "--compile-to=flow"], "--compile-to is for one CPU"),
        (["compile", *TWO_CPUS, "--iree-opt-data-tiling"], "data tiling is for one CPU"),
        (["report", *TWO_CPUS, "--profile"], "a profile is of one CPU's code"),
        (["analyze", *TWO_CPUS], "takes one --cpu"),
    ],
)
def test_what_several_cpus_cannot_do(capsys, words, message):
    status, _, error = command(capsys, *words, "model.mlir", X86)
    assert (status, message in error) == (2, True), error
