import json

import numpy as np
import pytest

import hoistcheck
from hoistcheck import ParameterFile, RunOptions
from hoistcheck.reporting.model import profile_report
from tests.programs import Program, command
from tests.reporting.support import accounted
from tests.runtime.support import write_irpa

pytestmark = pytest.mark.compiles

ROWS, WIDE = 96, 4096


def named(program, name, value):
    program.lines[-1] += f' loc("{name}")'
    return value


def planted(folder, rows):
    """`slow` does the most work, and `large` makes the largest tensor."""
    p = Program()
    x = p.argument((rows, 8))
    for name, size in (("first", 8), ("large", WIDE), ("narrow", 8), ("twin", 8), ("wide", 2048)):
        weight = p.weight(x.shape[1], size, name=f"{name}.w", dtype=np.float32)
        x = named(p, name, p.matmul(x, weight))
    x = named(p, "slow", p.matmul(x, p.dequantized(p.weight(2048, 1024, name="slow.w"))))
    return p.save(folder, named(p, "last", p.matmul(x, p.argument((1024, 8)))))


@pytest.fixture(scope="module")
def dynamic(tmp_path_factory):
    model = planted(tmp_path_factory.mktemp("planted"), "?")
    options = RunOptions(rounds=1, sample_seconds=0, dynamic_size=ROWS)
    report = hoistcheck.report(model, "compact", options=options, profile=True)
    return accounted(report)["builds"][0]


def test_each_layer_has_its_work_and_its_kernel(dynamic):
    rows = {row["name"]: row for row in dynamic["time_rows"]}
    times = [row["seconds"] for row in dynamic["time_rows"] if not row["made_up"]]
    assert times == sorted(times, reverse=True)
    assert rows.keys() >= {"first", "large", "narrow", "twin", "wide", "last", "[runtime]"}
    assert (rows["slow"]["weight"], rows["slow"]["flops"]) == ("slow.w", 2 * ROWS * 2048 * 1024)
    (kernel,) = rows["slow"]["kernels"]
    assert (rows["slow"]["method"], kernel["name"]) == ("packed", "matmul_Dx2048x1024")
    assert (rows["first"]["flops"], rows["first"]["weight"]) == (2 * ROWS * 8 * 8, "first.w")
    assert (rows["last"]["moved_bytes"], rows["last"]["weight"]) == (4 * (ROWS * 1032 + 8192), None)
    assert min(dynamic["peak"].values()) > 0


def test_attention_counts_both_of_its_products(tmp_path, monkeypatch):
    monkeypatch.setattr(profile_report, "measure_peak", lambda *_: None)
    p = Program()
    queries = p.matmul(p.argument((20, 8)), p.dequantized(p.weight(8, 8)))
    scores = named(p, "scoring", p.matmul(queries, p.argument((8, 30))))
    model = p.save(tmp_path, named(p, "mixing", p.matmul(p.softmax(scores), p.argument((30, 16)))))
    options = RunOptions(rounds=1, sample_seconds=0)
    (build,) = hoistcheck.report(model, "compact", options=options, profile=True).builds
    rows = {row.name: row for row in build.time_rows}
    assert (rows["mixing"].flops, "scoring" in rows) == (2 * 20 * 30 * (8 + 16), False)
    assert [kernel.kind for kernel in rows["mixing"].kernels] == ["attention"]


def test_the_scratch_rows_are_what_the_allocator_counted(dynamic):
    rows = {row["name"]: row["bytes"] for row in dynamic["scratch_rows"]}
    assert dynamic["scratch_rows"][0]["name"] == "large"
    assert (rows["large"], "[unattributed]" in rows) == (4 * ROWS * WIDE, False)
    assert sum(rows.values()) == dynamic["scratch_bytes"]
    assert max(step["allocated_bytes"] for step in dynamic["timeline"]) == dynamic["scratch_bytes"]


def test_another_target_has_scratch_rows_and_the_same_module(tmp_path, capsys):
    flags = ["--iree-llvmcpu-target-triple=riscv64-unknown-elf", "--iree-llvmcpu-target-abi=lp64d"]
    flags += ["--iree-llvmcpu-target-cpu-features=+m,+a,+f,+d", "--policy=stock"]
    p = Program()
    x = named(p, "large", p.matmul(p.argument((2, 2)), p.argument((2, 512))))
    model = p.save(tmp_path, named(p, "result", p.matmul(x, p.argument((512, 2)))))
    words = ("report", model, *flags, "--profile", "--json", f"--save-temps={tmp_path}/kept")
    (build,) = accounted(json.loads(command(capsys, *words)[1]))["builds"]
    assert [(row["name"], row["bytes"]) for row in build["scratch_rows"]] == [
        ("large", 4096),
        ("result", 16),
    ]
    assert (build["time_rows"], build["peak"], build["scratch_bytes"]) == ([], None, 4112)
    assert command(capsys, "compile", model, *flags, "-o", tmp_path / "plain.vmfb")[0] == 0
    (profiled,) = tmp_path.glob("kept/*/build-1/module.vmfb")
    assert profiled.read_bytes() == (tmp_path / "plain.vmfb").read_bytes()


LOOP = """
util.global private @w = #flow.parameter.named<"model"::"w"> : tensor<16x16xbf16>
func.func @main(%x: tensor<16x16xbf16>, %none: tensor<?xi8>, %turns: i32, %by: f32)
    -> (tensor<16x16xbf16>, tensor<?xi8>, tensor<4xf32>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %extra = arith.index_cast %turns : i32 to index
  %c3 = arith.constant 3 : index
  %end = arith.addi %extra, %c3 : index
  %w = util.global.load @w : tensor<16x16xbf16>
  %y = scf.for %i = %c0 to %end step %c1 iter_args(%in = %x) -> tensor<16x16xbf16> {
    %out = linalg.matmul ins(%in, %w : tensor<16x16xbf16>, tensor<16x16xbf16>)
      outs(%x : tensor<16x16xbf16>) -> tensor<16x16xbf16> loc("body")
    scf.yield %out : tensor<16x16xbf16>
  }
  %filled = flow.tensor.splat %by : tensor<4xf32> loc("fill")
  return %y, %none, %filled : tensor<16x16xbf16>, tensor<?xi8>, tensor<4xf32>
}
"""


def test_a_loop_with_parameters_scalars_and_an_empty_input_on_threads(tmp_path, monkeypatch):
    monkeypatch.setattr(profile_report, "measure_peak", lambda *_: None)
    (tmp_path / "loop.mlir").write_text(LOOP)
    archive = write_irpa(tmp_path / "a=b.weights.irpa", {"w": np.zeros(256, np.uint16)})
    options = RunOptions(
        rounds=1,
        sample_seconds=0,
        dynamic_size=0,
        driver="local-task",
        parameters=[ParameterFile(archive, "model")],
    )
    (build,) = hoistcheck.report(
        tmp_path / "loop.mlir", "stock", options=options, profile=True
    ).builds
    rows = {row.name: row for row in build.time_rows}
    assert (rows["body"].weight, rows["body"].flops) == ("w", None), build.notes
    assert (rows["body"].dispatches > 0, rows["fill"].dispatches) == (True, 0)
    assert sum(row.bytes for row in build.scratch_rows) == build.scratch_bytes
