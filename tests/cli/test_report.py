import json
import re

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from tests.programs import command, layers, policy_file
from tests.reporting.support import AWKWARD, accounted, saved, widening
from tests.runtime.support import VMVX, WEIGHT

QUICK = ["--rounds=1", "--sample-time=0"]


@pytest.mark.compiles
def test_three_placements_are_accounted_for_and_render_again(tmp_path, capsys):
    model = layers(tmp_path, "<b>|=1", "权重", "kept")
    overrides = {"<b>|=1": "fold", "权重": "load"}
    text = "".join(f'[[override]]\nname = "{n}"\nplacement = "{p}"\n' for n, p in overrides.items())
    policy = policy_file(tmp_path, text)
    files = {kind: tmp_path / f"first.{kind}" for kind in ("output", "html", "markdown", "csv")}
    flags = [f"--{kind}={path}" for kind, path in files.items()]
    words = [model, "--policy=stock", "--policy", policy, *flags, *VMVX, *QUICK]
    status, first, progress = command(capsys, "report", *words)
    assert status == 0 and "compiling" in progress
    assert first.startswith("Under stock, hoisting costs 36.1 kB.")

    document = accounted(json.loads(files["output"].read_text()))
    keys = ("stored_type", "file_bytes", "load_bytes", "growth_bytes", "placement", "rule")
    stock, ours = (
        {row["name"]: tuple(row[key] for key in keys) for row in build["rows"]}
        for build in document["builds"]
    )
    assert stock["kept"] == ("64x64xf32", 16384, 0, 12032, "fold", "default")
    assert ours["<b>|=1"] == ("64x64xf32", 16384, 0, 12032, "fold", "override")
    assert ours["权重"] == ("64x64xi8 + 64x64xf32", 4096, 16384, 16384, "load", "override")
    assert ours["kept"] == ("64x64xi8", 4096, 0, 0, "inline", "bit-extension")
    assert stock["[unattributed]"][1:3] == ours["[unattributed]"][1:3] == (0, 0)
    assert document["builds"][1]["outputs"][0]["error"] < 1e-5
    assert document["tolerance"] == 1e-4

    model.unlink()
    again = [f"--{kind}={path.with_stem('again')}" for kind, path in files.items()]
    assert command(capsys, "report", files["output"], *again) == (0, first, "")
    assert all(p.read_bytes() == p.with_stem("again").read_bytes() for p in files.values())


@pytest.mark.compiles
def test_a_quantized_onnx_model_against_onnxruntime(tmp_path, capsys):
    nodes = [
        helper.make_node("DynamicQuantizeLinear", ["x"], ["q", "step", "zero"]),
        helper.make_node("MatMulInteger", ["q", "dense.weight", "zero"], ["y"]),
    ]
    graph = helper.make_graph(
        nodes,
        "main",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["n", 64])],
        [helper.make_tensor_value_info("y", TensorProto.INT32, ["n", 64])],
        [numpy_helper.from_array(WEIGHT // 2, "dense.weight")],
    )
    model = tmp_path / "model.onnx"
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), model)
    np.save(tmp_path / "x.npy", np.random.default_rng(0).normal(size=(2, 64)))
    words = [
        model,
        "--dim=n=2",
        f"--input=x={tmp_path}/x.npy",
        "--reference",
        "--iree-llvmcpu-target-cpu=generic",
        "--json",
        *QUICK,
    ]
    status, out, _ = command(capsys, "report", *words)
    document = accounted(json.loads(out))
    stock, compact = document["builds"]
    assert (status, document["tolerance"], document["arguments"]) == (0, 0.06, [words[1], words[4]])
    assert [each["reference"] for each in compact["outputs"]] == ["stock", "onnxruntime"]
    assert max(each["error"] for each in (*stock["outputs"], *compact["outputs"])) < 0.01
    widest, narrow = stock["rows"][0], compact["rows"][0]
    assert widest["name"] == narrow["name"] == "dense.weight"
    assert widest["stored_type"].endswith("xi32") and narrow["stored_type"].endswith("xi8")


@pytest.mark.compiles
def test_outputs_that_differ_exit_1(tmp_path, capsys):
    model = tmp_path / "model.mlir"
    model.write_text("""
    func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
      %big = arith.constant dense<4096.0> : tensor<4xf32>
      %sum = arith.addf %x, %big : tensor<4xf32>
      %y = arith.subf %sum, %big : tensor<4xf32>
      return %y : tensor<4xf32>
    }""")
    policy = policy_file(tmp_path, 'flags = ["--iree-input-demote-f32-to-f16"]', "stock")
    words = [model, "--policy=stock", f"--policy={policy}", f"-o={tmp_path}/r.json", *QUICK]
    status, out, err = command(capsys, "report", *words, "--tolerance=0.5")
    accounted(json.loads((tmp_path / "r.json").read_text()))
    assert status == 1 and "MISMATCH" in out
    assert "does not match stock" in err and "a tolerance of 1 would pass" in err


@pytest.mark.compiles
def test_analyze_draws_the_graph(tmp_path, capsys):
    model = layers(tmp_path, 'a"\\N&lt;', "b")
    status, out, _ = command(capsys, "analyze", model, *VMVX, "--dot", "-")
    assert status == 0 and out.startswith("digraph") and out.endswith("}\n")
    assert r'label="a\"\\N&amp;lt;\nconstant\n64x64xi8, 4,096 B"' in out
    assert (
        out.count(r"fold, +12,032 B (hoisted)\ncompact: inline, +0 B (bit-extension: widened)") == 2
    )
    weight = re.search(r'(n\d+) \[label="b\\n', out)[1]
    assert re.search(rf'{weight} -> n\d+ \[style=dashed, label="cut"\]', out)


def test_a_saved_report_can_be_narrowed_and_grouped(tmp_path, capsys):
    path = saved(tmp_path / "r.json", widening(*AWKWARD))
    status, out, _ = command(capsys, "report", path, "--policy=stock", "--by=placement", "--csv=-")
    names = [line.split(",")[1] for line in out.splitlines()]
    assert (status, names) == (0, ["name", "fold", "load", "[code]", "[metadata]", "[padding]"])
    assert "[7 others]" in command(capsys, "report", path, "--top", "2")[1]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--html=r.json"], "already an input"),
        (["--html=kept", "--csv=kept"], "--html and --csv would both write kept"),
        (["--json", "--csv=-"], "would both write stdout"),
        (["--csv=kept", "--html=missing/x"], "writable folder"),
        (["--csv=kept", "--policy=other"], "Choose from stock, compact"),
        (["--tolerance=0"], "--tolerance would have no effect"),
        (["--iree-opt-level=O2"], "--iree-opt-level=O2 would have no effect"),
        (["--depth=2"], "Add --by=layer"),
        (["--top=-1"], "whole number"),
    ],
)
def test_mistakes_leave_outputs_alone(tmp_path, capsys, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    saved(tmp_path / "r.json", widening("a"))
    (tmp_path / "kept").write_text("as it was")
    status, out, err = command(capsys, "report", "r.json", *words)
    assert (status, out, (tmp_path / "kept").read_text()) == (2, "", "as it was")
    assert message in err
