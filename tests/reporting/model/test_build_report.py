"""Reports on real compilations."""

import numpy as np
import pytest

import hoistcheck
from hoistcheck.runtime.options import ParameterFile
from hoistcheck.support.errors import InputError
from tests.programs import Program, layers, policy_file
from tests.reporting.support import accounted
from tests.runtime.support import CPU, VMVX, WEIGHT, dense, quick, write_irpa

pytestmark = pytest.mark.compiles

ROW = ("source_bytes", "file_bytes", "archive_bytes", "load_bytes", "placement")


def reported(model, policies, flags=(), run=True, **options):
    made = hoistcheck.report(model, policies, flags=flags, run=run, options=quick(**options))
    return accounted(made)["builds"]


def rows(build):
    return {row["name"]: tuple(row[key] for key in ROW) for row in build["rows"]}


def test_the_estimate_for_another_cpu_is_what_is_measured_on_this_one(tmp_path):
    model = layers(tmp_path, "a", "b", rows="?")
    policy = policy_file(tmp_path, '[[override]]\nname = "b"\nplacement = "load"')
    other = ["--iree-llvmcpu-target-triple=riscv64-unknown-elf", "--iree-llvmcpu-target-abi=lp64d"]
    other += ["--iree-llvmcpu-target-cpu-features=+m,+a,+f,+d"]
    [here], [there] = (reported(model, policy, flags, dynamic_size=7) for flags in (CPU, other))
    assert (here["estimated"], there["estimated"], there["samples"]) == (False, True, [])
    assert here["load_bytes"] == there["load_bytes"] == 64 * 64 * 4
    assert here["scratch_bytes"] == there["scratch_bytes"] >= 2 * 7 * 64 * 4
    assert rows(there)["b"] == (4096, 4096, 0, 16384, "load")


def test_a_packed_weight_has_its_scales_and_keeps_its_type(tmp_path):
    target = ["--iree-llvmcpu-target-triple=x86_64", "--iree-llvmcpu-target-cpu=x86-64-v3"]
    policy = policy_file(tmp_path, 'widen = "packed"')
    [build] = reported(layers(tmp_path, "w", size=128), policy, target, run=False)
    [row] = [row for row in build["rows"] if not row["made_up"]]
    assert (row["source_bytes"], row["stored_type"]) == (16384 + 512, "128x128xi8 packed")
    assert 0 <= row["growth_bytes"] <= 512


def test_each_build_has_its_own_exported_archive(tmp_path):
    flags = [*VMVX, f"--iree-parameter-export=model={tmp_path}/out.irpa"]
    p = Program()
    x = p.argument((4, 64))
    for name, size in (("a", 64), ("b", 32)):
        x = p.matmul(x, p.dequantized(p.weight(64, size, name=name)))
    policy = policy_file(tmp_path, '[[override]]\nname = "a"\nplacement = "fold"')
    stock, ours = reported(p.save(tmp_path, x), ["stock", policy], flags)
    assert rows(stock)["a"] == rows(ours)["a"] == (4096 + 256, 0, 16384, 0, "fold")
    assert rows(stock)["b"] == (2048 + 128, 0, 8192, 0, "fold")
    assert ours["archives"][0]["used_bytes"] < stock["archives"][0]["used_bytes"] == 24576
    assert ours["outputs"][0]["passed"]
    assert not (tmp_path / "out.irpa").exists()


def test_parameters(tmp_path):
    p = Program()
    weight = p.dequantized(p.parameter("w", (64, 64)))
    model = p.save(tmp_path, p.matmul(p.argument((4, 64)), weight))
    archive = write_irpa(tmp_path / "w.irpa", {"w": WEIGHT, "spare": WEIGHT[0]})

    [given] = reported(model, "stock", VMVX, parameters=[ParameterFile(archive)])
    assert rows(given)["w"] == (4096, 0, 4096, 16384, "load")
    assert rows(given)["spare"] == (0, 0, 64, 0, None)
    assert rows(given)["[unattributed]"] == (0, 0, 0, 0, None)

    [absent] = reported(model, "stock", VMVX)
    assert absent["estimated"] and "--parameters" in absent["notes"][0]
    assert absent["footprint_bytes"] == given["footprint_bytes"]

    flags = [f"--iree-parameter-import=model={archive}", "--iree-parameter-import-keys=w"]
    [imported] = reported(model, "stock", [*VMVX, *flags])
    assert rows(imported)["w"] == (4096 + 256, 16384, 0, 0, "fold")


def test_variables_are_not_blamed_on_hoisting(tmp_path):
    model = tmp_path / "model.mlir"
    model.write_text(f"""
    util.global private mutable @cache = dense<0.0> : tensor<256xf32>
    util.global private mutable @state = {dense(np.arange(256, dtype=np.float32))} : tensor<256xf32>
    func.func @main(%x: tensor<256xf32>) -> tensor<256xf32> {{
      %a = util.global.load @cache : tensor<256xf32>
      %b = util.global.load @state : tensor<256xf32>
      %c = arith.addf %a, %x : tensor<256xf32>
      %d = arith.mulf %b, %c : tensor<256xf32>
      util.global.store %c, @cache : tensor<256xf32>
      util.global.store %d, @state : tensor<256xf32>
      return %d : tensor<256xf32>
    }}""")
    [build] = reported(model, "stock", VMVX)
    assert rows(build)["cache"] == (1024, 0, 0, 1024, None)
    assert rows(build)["state"] == (1024, 1024, 0, 0, None)
    assert build["state_bytes"] == build["workloads"][0]["state_bytes"] == 2048
    assert not any(row["growth_bytes"] for row in build["rows"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"policies": []}, "different policies"),
        ({"policies": ["stock", "stock"]}, "different policies"),
        ({"flags": ["--compile-to=flow"]}, "Remove --compile-to"),
        ({"flags": ["--output-format=vm-c"]}, "Remove --output-format"),
        ({"tolerance": float("nan")}, "tolerance"),
        ({"reference": True}, "has no runtime of its own"),
    ],
)
def test_mistakes_are_found_before_compiling(tmp_path, options, message):
    (tmp_path / "model.mlir").write_text("would not compile")
    with pytest.raises(InputError, match=message):
        hoistcheck.report(tmp_path / "model.mlir", **options)
