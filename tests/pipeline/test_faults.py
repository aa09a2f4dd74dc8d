"""Bad input, and tools that fail or are stopped. An existing output must stay as it was."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from hoistcheck.artifacts.module import read_module
from hoistcheck.cli import compile_main
from hoistcheck.toolchain.compiler import Compiler
from tests.frontend.onnx.support import Net
from tests.programs import HOST, command, layers, policy_file

pytestmark = pytest.mark.compiles

STOCK = Compiler.find().path
LAST_PHASE = "compile-to=end*|model.mlir*/dev/null"
"""Matches our last stage, and the run that asks whether the compiler alone succeeds."""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Checks afterwards that `out` is untouched and that no file was left behind."""
    for name in ("temp", "build"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temp"))
    monkeypatch.setattr("tempfile.tempdir", None)
    layers(tmp_path)
    Path("build/out").write_text("old")
    yield tmp_path
    assert Path("build/out").read_text() == "old"
    assert [*Path("temp").iterdir(), *Path("build").iterdir()] == [Path("build/out")]


def compiler(when, action):
    """An iree-compile that does `action` instead, if its arguments contain `when`."""
    path = Path("fake-compile").absolute()
    path.write_text(f'#!/bin/sh\ncase "$*" in *{when}*) {action};; esac\nexec "{STOCK}" "$@"\n')
    path.chmod(0o755)
    return f"--iree-compile={path}"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "does not exist"),
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"PK\x03\x04" + bytes(99), "compiled module"),
        (b"\xff\xfea\x00\x00\xd8a", "UTF-8"),
        (b"module attributes {a.b = " + b"[" * 10**6, "nests brackets over 500 deep"),
    ],
    ids=["missing", "empty", "lfs", "vmfb", "bad utf-16", "nested"],
)
def test_a_file_that_is_no_model(folder, capsys, content, message):
    if content is not None:
        Path("bad.mlir").write_bytes(content)
    status, _, error = command(capsys, "compile", "bad.mlir", "-o", "build/out")
    assert (status, error.startswith("error: bad.mlir"), message in error) == (2, True, True)


@pytest.mark.parametrize("bytecode", [False, True])
def test_a_cut_off_model(folder, capsys, bytecode):
    form = ["--emit-mlir-bytecode"] if bytecode else []
    data = subprocess.check_output([STOCK, "model.mlir", "--compile-to=input", *form])
    Path("cut.mlir").write_bytes(data[: len(data) // 2])
    for words, expected in (
        (("compile", "-o", "build/out"), 1),
        (("analyze",), 2),
        (("analyze", "--as-is"), 2),
    ):
        status, _, error = command(capsys, *words, "cut.mlir")
        assert (status, "cut.mlir" in error.partition("error: ")[2]) == (expected, True)
        assert len(error) < 2000


@pytest.mark.parametrize(
    ("name", "encoding"),
    [("my módel 模.mlir", "utf-8-sig"), ("model.onnx", "utf-8"), ("MODEL.TXT", "utf-16")],
)
def test_a_model_as_people_save_it(folder, capsys, name, encoding):
    text = "// CHECK: call(\n" * 600 + Path("model.mlir").read_text()
    Path(name).write_text(text, encoding=encoding, newline="\r\n")
    assert command(capsys, "compile", name, "-o", "good out")[0] == 0
    assert read_module(Path("good out")).embedded_bytes == 64 * 64 + 256


def test_an_override_that_matches_nothing(folder, capsys):
    policy = policy_file(folder, '[[override]]\nname = "x*"\nplacement = "fold"')
    status, _, error = command(
        capsys, "compile", "model.mlir", "--policy", policy, "-o", "build/out"
    )
    assert (status, "policy.toml: override 1 matches no candidate" in error) == (2, True)


def test_a_crash_prints_no_weights_and_keeps_the_exported_archive(folder, capsys):
    crash = "head -c 3000000 /dev/zero | tr '\\0' A >&2; kill -SEGV $$"
    flags = compiler(LAST_PHASE, crash), "--iree-parameter-export=build/out"
    status, _, error = command(capsys, "compile", "model.mlir", *flags, "-o", "build/other")
    assert (status, "killed by SIGSEGV" in error) == (3, True)
    assert "To reproduce: hoistcheck compile model.mlir" in error
    assert len(error) < 2000


def test_the_command_that_is_printed_reproduces_a_rejection(folder, capsys):
    Path("bad file.mlir").write_text("func.func @f() { nonsense }")
    _, _, error = command(capsys, "compile", "bad file.mlir", "-o", "build/out")
    again = subprocess.run(error.rpartition("To reproduce: ")[2], shell=True, capture_output=True)
    assert (again.returncode, b"nonsense" in again.stderr) == (1, True)


def test_a_full_disk(folder, capsys):
    status, _, error = command(capsys, "compile", "model.mlir", "-o", "/dev/full")
    assert (status, "No space left on device" in error) == (3, True)


def test_a_disk_that_fills_under_the_compiler(folder):
    script = f'ulimit -f 4; exec "{sys.executable}" -m hoistcheck compile model.mlir -o build/out'
    done = subprocess.run(["sh", "-c", script], capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (3, False)


def test_a_compiler_that_finds_the_disk_full_has_not_rejected_the_model(folder, capsys):
    full = compiler("compile-to=", "echo 'IO failure: No space left on device' >&2; exit 1")
    status, _, error = command(capsys, "compile", "model.mlir", full, "-o", "build/out")
    assert (status, "no room to write in" in error, "rejected" in error) == (3, True, False)


def test_a_stage_that_does_not_verify_is_not_blamed_on_the_installation(folder, capsys):
    Path("invalid.mlir").write_text("func.func @f(%x: i32) -> f32 { return %x : i32 }")
    broken = compiler("verify=false", 'for out; do :; done; cp invalid.mlir "$out"; exit')
    status, _, error = command(capsys, "compile", "model.mlir", broken, "-o", "build/out")
    assert (status, "does not verify" in error, "install the" in error) == (3, True, False)


def test_an_imported_model_that_the_compiler_rejects_is_bad_input(folder, capsys):
    net = Net()
    net.output(net.op("Relu", net.input("f32", (2,))))
    words = net.save(folder), compiler("compile-to=", "echo no >&2; exit 1"), "-o", "build/out"
    assert command(capsys, "compile", *words)[0] == 2
    assert command(capsys, *words, *HOST, entry=compile_main)[0] == 2


@pytest.mark.parametrize(
    ("variable", "value", "phase", "message"),
    [
        ("TIME", "10ms", "preprocessing", "from input to preprocessing, as it ran for over 0.01 s"),
        ("MEMORY", "800MB", "end", "from flow to vm, as it took over 800.0 MB of memory"),
    ],
)
def test_a_compiler_that_runs_away_is_stopped(
    folder, capsys, monkeypatch, variable, value, phase, message
):
    monkeypatch.setenv(f"HOISTCHECK_{variable}_LIMIT", value)
    code = "import signal; held = b'x' * 850_000_000; signal.pause()"
    runaway = compiler(f"compile-to={phase}", f'"{sys.executable}" -c "{code}"')
    status, _, error = command(capsys, "compile", "model.mlir", runaway, "-o", "build/out")
    assert (status, message in error, f"set HOISTCHECK_{variable}_LIMIT" in error) == (
        3,
        True,
        True,
    )


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_leaves_no_process(folder, number, status):
    hang = compiler("compile-to=end", "echo $$ > new; mv new pid; exec sleep 600")
    words = [sys.executable, "-m", "hoistcheck", "compile", "model.mlir", hang, "-o", "build/out"]
    with subprocess.Popen(
        [*words, *HOST],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while not Path("pid").exists():
            assert process.poll() is None
            time.sleep(0.02)
        process.send_signal(number)
        assert b"Traceback" not in process.communicate()[1]
    assert process.returncode == status
    with pytest.raises(ProcessLookupError):
        os.kill(int(Path("pid").read_text()), 0)


def test_a_compiler_that_cannot_round_to_bf16_is_told_from_a_bad_model(folder, capsys):
    older = compiler(LAST_PHASE, "echo 'undefined symbol: __truncsfbf2' >&2; exit 1")
    status, _, error = command(capsys, "compile", "model.mlir", older, "-o", "build/out")
    assert status != 0
    assert "cannot round to bf16 on this target. IREE 3.14" in error


def test_a_newer_compiler_gets_a_warning_and_the_audit(folder, capsys):
    newer = compiler("--version", "echo 'IREE compiler version 99.0.0'; exit")
    status, _, error = command(capsys, "compile", "model.mlir", newer, "-o", "good")
    assert (status, "99.0.0" in error, "the plan held" in error) == (0, True, True)
