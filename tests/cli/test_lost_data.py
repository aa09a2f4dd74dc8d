"""No output of any command may be an input, or another output."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import hoistcheck
from hoistcheck.cli import compile_main
from hoistcheck.toolchain.compiler import Compiler
from tests.frontend.onnx.support import Net
from tests.programs import HOST, command, layers, policy_file
from tests.runtime.support import write_irpa

RELEASED = Path(__file__).parents[1] / "released" / "a08eefd"
STATISTICS = "--iree-scheduling-dump-statistics-file"


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "work"))
    net = Net()
    net.output(net.op("MatMul", net.input("f32", (2, 8)), net.weight("f32", (8, 8))))
    net.save(Path(), save_as_external_data=True, location="ready.onnx.data", size_threshold=0)
    layers(Path())
    policy_file(Path(), "", name="base.toml")
    policy_file(Path(), "", extends="base.toml", name="child.toml")
    Path("flags").write_text(" ".join(HOST))
    Path("outer").write_text("@flags")
    Path("spec.h").write_text("module {}")
    np.save("x.npy", np.zeros((4, 64), np.float32))
    write_irpa(Path("weights.irpa"), {"w": np.zeros(4, np.int8)})
    Path("soft").symlink_to("model.mlir")
    Path("hard").hardlink_to("model.mlir")
    Path("here").symlink_to(".")


@pytest.mark.parametrize(
    "line",
    [
        "compile model.mlir -o ./model.mlir",
        "compile model.mlir -o soft",
        "compile soft -o hard",
        "compile model.mlir -o here/model.mlir",
        "compile model.onnx -o ready.onnx.data",
        "compile model.onnx -o out --iree-parameter-export=model=ready.onnx.data",
        "compile model.mlir -o out --iree-parameter-export=hard --policy=stock",
        "compile model.mlir -o out --iree-opt-splat-parameters=soft",
        f"compile model.mlir -o out {STATISTICS} model.mlir",
        "compile model.mlir -o out --iree-vm-bytecode-source-listing=hard",
        "compile model.mlir --policy=child.toml -o base.toml",
        "compile model.mlir @outer -o flags",
        "compile model.mlir --iree-parameter-import=a=weights.irpa -o weights.irpa",
        "compile model.mlir --iree-parameter-import=weights.irpa -o out "
        "--iree-parameter-export=b=weights.irpa",
        "compile model.mlir -o out --iree-codegen-transform-dialect-library=spec.h@main "
        "--iree-llvmcpu-static-library-output-path=spec.o",
        "analyze model.onnx --dot ready.onnx.data",
        "analyze model.mlir --policy=child.toml --dot base.toml",
        "explain model.mlir w @flags --reproducer flags",
        "report model.mlir --input x.npy --csv x.npy",
        f"report model.mlir --workload input=x.npy {STATISTICS}=x.npy",
        "report model.mlir --parameters weights.irpa --html weights.irpa",
        "report model.onnx -o ready.onnx.data",
        "diff report.json export/trial01.vmfb --markdown export/trial01.vmfb",
        f"check model.mlir --budgets budgets.toml {STATISTICS}=budgets.toml",
        f"check model.mlir --budgets budgets.toml {STATISTICS}=report.json",
        "tune model.mlir --policy=child.toml -o base.toml",
        "tune model.mlir --input x.npy --log x.npy",
        "tune --results=export -o export/trials.json",
        "tune --results=export --csv export/results/trial01.1.json",
        "experiment experiment.toml --csv hard",
        "prepare model.onnx -o model.onnx",
        "prepare model.onnx -o ready.onnx",
    ],
)
def test_an_input_is_never_written(folder, capsys, line):
    before = contents()
    status, _, error = command(capsys, *line.split())
    assert (status, "is already an input" in error) == (2, True), error
    assert contents() == before


@pytest.mark.parametrize(
    "line",
    [
        "model.mlir -o out --iree-parameter-export=model=here/out",
        "model.mlir -o out --iree-parameter-export=a.irpa --iree-parameter-splat=a.irpa",
        f"model.mlir -o x.npy {STATISTICS}=x.npy",
        f"model.mlir {STATISTICS}=-",
        "model.mlir -o library.h --iree-llvmcpu-static-library-output-path=library.o",
        "model.mlir -o dispatch.dot --iree-flow-dump-dispatch-graph",
    ],
)
def test_two_outputs_are_never_one_file(folder, capsys, line):
    before = contents()
    status, _, error = command(capsys, *line.split(), *HOST, entry=compile_main)
    assert (status, "would both write" in error) == (2, True), error
    assert contents() == before


def test_a_policys_own_flags_count(folder, capsys):
    policy = policy_file(Path(), 'flags = ["--iree-parameter-export=model.mlir"]')
    status, _, error = command(capsys, "compile", "model.mlir", "--policy", policy, "-o", "out")
    assert (status, "is already an input" in error) == (2, True)


def test_redirected_streams_count(folder):
    before = contents()
    for words in ("- -o hard < model.mlir", "model.mlir >> model.mlir"):
        line = f'"{sys.executable}" -m hoistcheck compile {words}'
        done = subprocess.run(line, shell=True, stderr=subprocess.PIPE, text=True)
        assert (done.returncode, "is already an input" in done.stderr) == (2, True)
    assert contents() == before


def test_the_api_refuses_the_same(folder):
    before, given = contents(), hoistcheck.RunOptions(inputs=[hoistcheck.Input("x.npy")])
    for call in (
        lambda: hoistcheck.compile("model.mlir", "base.toml", "child.toml"),
        lambda: hoistcheck.compile("model.onnx", "out", flags=[f"{STATISTICS}=ready.onnx.data"]),
        lambda: hoistcheck.analyze(
            "model.mlir", flags=["--mlir-pass-pipeline-crash-reproducer=hard"]
        ),
        lambda: hoistcheck.report("model.mlir", flags=[f"{STATISTICS}=x.npy"], options=given),
        lambda: hoistcheck.tune("model.mlir", "x.npy", options=given),
    ):
        with pytest.raises(hoistcheck.InputError, match="is already an input"):
            call()
    assert contents() == before


@pytest.mark.compiles
def test_a_dump_may_go_beside_the_model_but_never_over_it(folder, capsys):
    dump = "--iree-hal-dump-executable-sources-to=."
    stock = subprocess.check_output([Compiler.find().path, "model.mlir", *HOST, dump])
    (dumped,) = Path().glob("module_*.mlir")
    words = *HOST, dump, "--policy=stock", "-o", "out"
    assert command(capsys, "compile", "model.mlir", *words)[0] == 0
    assert Path("out").read_bytes() == stock

    shutil.copy("model.mlir", dumped)
    before = contents()
    status, _, error = command(capsys, "compile", dumped, *words)
    assert (status, "a dump of iree-compile would write over it" in error) == (2, True)
    assert contents() == before


@pytest.mark.compiles
@pytest.mark.parametrize("policy", ["stock", "compact"])
def test_a_dump_of_a_phase_is_never_a_link_to_the_model(folder, capsys, policy):
    Path("phases").mkdir()
    os.link("model.mlir", "phases/model.2.abi.mlir")
    before = Path("model.mlir").read_bytes()
    words = "--dump-compilation-phases-to=phases", "--compile-to=flow", f"--policy={policy}"
    status, _, error = command(capsys, "compile", "model.mlir", *words, "-o", "out")
    assert (status, "is already an input" in error) == (2, True)
    assert (Path("model.mlir").read_bytes(), Path("out").exists()) == (before, False)
