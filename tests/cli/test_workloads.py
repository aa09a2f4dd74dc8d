"""Named dimensions, entry points and state, from a model through to its budgets."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from bench.decoders import Config, write_decoder
from hoistcheck.artifacts.interface import Interface, PortInfo
from hoistcheck.cli import main
from tests.calling.models import reflected
from tests.programs import command
from tests.reporting.support import accounted
from tests.runtime.support import VMVX, build

pytestmark = pytest.mark.compiles

QUICK = ["--rounds=1", "--sample-time=0"]
GENERIC = "--iree-llvmcpu-target-cpu=generic"
STEP = Interface(
    (PortInfo("x", ("rows", None)), PortInfo("memory", ("rows", None))),
    (PortInfo("next", updates="memory"),),
)
WIDE = Interface((PortInfo("x", ("rows", None)),), (PortInfo("y"),))


MODEL = f"""
func.func @step(%x: tensor<?x16xf32>, %m: tensor<?x16xf32>) -> tensor<?x16xf32> {reflected(STEP)} {{
  %y = arith.addf %x, %m : tensor<?x16xf32>
  return %y : tensor<?x16xf32>
}}
func.func @wide(%x: tensor<?x64xf32>) -> tensor<?x64xf32> {reflected(WIDE)} {{
  %y = arith.mulf %x, %x : tensor<?x64xf32>
  return %y : tensor<?x64xf32>
}}"""
TEN_ROWS = [("step", 640), ("wide", 2560)]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("workloads")
    model = folder / "model.mlir"
    model.write_text(MODEL)
    build(folder, MODEL, *VMVX)
    words = ["report", str(model), *VMVX, *QUICK]
    assert main([*words, "--dynamic-size=10", f"-o={folder}/ten.json"]) == 0
    assert main([*words, "--no-run", "--policy=stock", f"-o={folder}/unsized.json"]) == 0
    return folder


@pytest.fixture(autouse=True)
def folder(saved, monkeypatch, capsys):
    monkeypatch.chdir(saved)
    capsys.readouterr()


def checks(capsys, *words):
    status, out, error = command(capsys, "check", *words, "--json")
    assert status < 2, error
    return [(each["workload"], each["bytes"]) for each in json.loads(out)["checks"]]


def test_a_report_covers_each_entry_point():
    stock, compact = accounted(json.loads(Path("ten.json").read_text()))["builds"]
    found = [(w["name"], w["scratch_bytes"], w["state_bytes"]) for w in stock["workloads"]]
    assert found == [("step", 640, 640), ("wide", 2560, 0)]
    assert (stock["function"], stock["footprint_bytes"], stock["state_bytes"]) == (
        "step",
        2560,
        640,
    )
    assert [(a["workload"], a["error"]) for a in compact["outputs"]] == [("step", 0), ("wide", 0)]


def test_a_module_takes_named_dimensions_and_inputs(capsys):
    np.save("memory.npy", np.ones((3, 16)))
    workloads = ["function=step,input=memory=memory.npy", "function=wide,rows=5,name=long"]
    words = ["module.vmfb", *QUICK, "--json", *(f"--workload={each}" for each in workloads)]
    found = json.loads(command(capsys, "measure", *words)[1])["workloads"]
    assert [(w["inputs"], w["scratch_bytes"], w["assumed_sizes"]) for w in found] == [
        (["3x16xf32", "3x16xf32"], 192, False),
        (["5x64xf32"], 1280, False),
    ]
    assert found[1]["name"] == "long" and found[1]["latency_seconds"]["median"] > 0


def test_a_budget_is_held_against_each_entry_point(capsys):
    budget = "--max-footprint=1kB"
    assert command(capsys, "check", "ten.json", budget)[0] == 1
    for sizes in ([], ["--dynamic-size=10"], ["--dim=rows=10"]):
        assert checks(capsys, "ten.json", budget, *sizes) == TEN_ROWS
    assert checks(capsys, "ten.json", budget, "--function=step") == [(None, 640)]
    assert checks(capsys, "ten.json", "--max-state=1") == [("step", 640), ("wide", 0)]
    estimated = checks(capsys, "model.mlir", *VMVX, "--no-run", "--dynamic-size=10", budget)
    assert estimated == TEN_ROWS
    words = ["--dim=rows=10", "--function=wide", budget]
    assert checks(capsys, "module.vmfb", *words) == [(None, 2560)]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["unsized.json"], "were given no value, so max-footprint cannot"),
        (["module.vmfb", "--function=step"], "were given no value"),
        (["unsized.json", "--dynamic-size=10"], "not measured with those sizes"),
        (["ten.json", "--dynamic-size=11"], "those sizes, but as step(10x16xf32, 10x16xf32)"),
        (["ten.json", "--dim=rows=1"], "not measured with those sizes"),
        (["ten.json", "--function=wide", "--shape=x=2x64"], "but as wide(10x64xf32)"),
        (["ten.json", "--dim=columns=1"], "no dimension 'columns'"),
        (["ten.json", "--function=other"], "not measured with function 'other'"),
        (["ten.json", "--baseline=unsized.json", "--max-increase=0"], "the sizes of step(10x16"),
    ],
)
def test_a_footprint_needs_the_right_sizes(capsys, words, message):
    status, out, error = command(capsys, "check", *words, "--max-footprint=1GB")
    assert (status, out) == (2, "") and message in error


def test_sizes_of_one_can_be_asked_for_and_constants_need_none(capsys):
    assert checks(capsys, "unsized.json", "--max-constants=1") == [(None, 0)]
    found = checks(capsys, "unsized.json", "--dynamic-size=1", "--max-footprint=1GB")
    assert found == [("step", 64), ("wide", 256)]


def test_a_report_of_the_first_release_cannot_vouch_for_sizes(capsys):
    document = json.loads(Path("unsized.json").read_text())
    del document["builds"][0]["workloads"]
    Path("old.json").write_text(json.dumps(document))
    for words, message in (([], "given no value"), (["--dynamic-size=8"], "Save the report again")):
        status, _, error = command(capsys, "check", "old.json", "--max-footprint=1GB", *words)
        assert status == 2 and message in error


def demanding(name, axis, comparison, size):
    return f"""
    func.func @{name}(%x: tensor<?x?xf32>) -> tensor<?x?xf32> {{
      %axis = arith.constant {axis} : index
      %size = tensor.dim %x, %axis : tensor<?x?xf32>
      %wanted = arith.constant {size} : index
      %fits = arith.cmpi {comparison}, %size, %wanted : index
      cf.assert %fits, "node 'conv1' needs a size of {size}"
      return %x : tensor<?x?xf32>
    }}"""


def test_sizes_that_nobody_gave_are_ones_that_the_model_accepts(tmp_path, capsys):
    forms = ("main", 1, "sge", 400), ("exact", 1, "eq", 80), ("first", 0, "sge", 3)
    module = build(tmp_path, "".join(demanding(*form) for form in forms), *VMVX)
    measured = json.loads(command(capsys, "measure", module, *QUICK, "--json")[1])
    assert [w["inputs"] for w in measured["workloads"]] == [
        ["1x512xf32"],
        ["1x80xf32"],
        ["3x3xf32"],
    ]
    assert "taken as 512, in a batch of 1, as the model does not accept 1." in measured["notes"][0]
    check = "check", module, "--function=main"
    assert command(capsys, *check, "--max-constants=1MB")[0] == 0
    assert "given no value" in command(capsys, *check, "--max-footprint=1MB")[2]
    assert "needs a size of 400" in command(capsys, *check, "--max-file=1MB", "--dynamic-size=2")[2]


def test_an_entry_point_that_fails_is_noted_and_passes_no_budget(tmp_path, capsys):
    source = """
    func.func @fails(%x: i32) -> i32 {
      %no = arith.cmpi ne, %x, %x : i32
      cf.assert %no, "never"
      return %x : i32
    }
    func.func @main(%x: i32) -> i32 { return %x : i32 }"""
    path = build(tmp_path, source, *VMVX)
    status, _, error = command(capsys, "check", path, "--max-footprint=1GB")
    assert status == 2 and "fails was not measured" in error and "never" in error


def test_file_names_need_not_be_utf8(tmp_path, capsys, monkeypatch):
    name = "caf\udce9"
    monkeypatch.chdir(shutil.copytree(".", tmp_path / name))
    for old, new in (("module", "vmfb"), ("ten", "json"), ("model", "mlir")):
        Path(f"{old}.{new}").rename(f"{name}.{new}")
    monkeypatch.setattr("tempfile.tempdir", str(Path.cwd()))
    views = [f"--{kind}={name}.{kind}" for kind in ("html", "csv", "markdown")]
    for words in (
        ["measure", f"{name}.vmfb", "--function=wide", *QUICK],
        ["report", f"{name}.mlir", *VMVX, "--no-run", "--policy=compact", "-o=r.json", *views],
        ["report", "r.json", "--markdown=-"],
        ["diff", f"{name}.json", "r.json", "--markdown=-"],
        ["check", f"{name}.json", "--max-file=1GB"],
    ):
        status, out, error = command(capsys, *words)
        assert status == 0 and "xe9" in out + error, error
    assert "caf\\xe9.mlir" in Path(f"{name}.html").read_text(encoding="utf-8")
    assert json.loads(Path("r.json").read_text())["model"] == f"{name}.mlir"


def test_a_language_model_with_its_cache_in_place(tmp_path, capsys):
    model = write_decoder(tmp_path / "decoder.onnx", Config(layers=1))
    steps = ["--workload=prompt=8", "--workload=decode=31"]
    words = [
        model,
        "--policy=compact",
        "--cache-length=32",
        GENERIC,
        "--reference",
        "--tolerance=1e-4",
    ]
    status, out, error = command(capsys, "report", *words, *steps, *QUICK, "-o=decoder.json")
    assert status == 0, error
    assert "first token" in out and "each next token" in out
    [build] = accounted(json.loads(Path("decoder.json").read_text()))["builds"]
    assert [each["workload"] for each in build["outputs"]] == ["prompt=8", "decode=31"]
    assert [each["inputs"][:2] for each in build["workloads"]] == [
        ["1x8xi64", "1x8xi64"],
        ["1x1xi64", "1x32xi64"],
    ]
    # Keys and values, for 2 heads of 16 floats.
    assert checks(capsys, "decoder.json", steps[1], "--max-state=1") == [
        (None, 2 * 32 * 2 * 16 * 4)
    ]
    assert command(capsys, "check", "decoder.json", "--workload=decode=30", "--max-state=1")[0] == 2
