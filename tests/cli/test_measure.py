import argparse
import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

from hoistcheck.cli import main
from hoistcheck.cli.run_arguments import add_run_arguments
from hoistcheck.toolchain.compiler import Compiler
from tests.runtime.support import FAULTS, PARAMETER_DIES, SCALED, TORCH, WEIGHT, build, write_irpa

pytestmark = pytest.mark.compiles

QUICK = ["--rounds=1", "--sample-time=0"]


def test_json(tmp_path, capsys):
    path = build(tmp_path, PARAMETER_DIES)
    archive = write_irpa(tmp_path / "a=b.irpa", {"w": WEIGHT})
    assert main(["measure", str(path), "--json", f"--parameters=model={archive}", *QUICK]) == 0
    found = json.loads(capsys.readouterr().out)
    assert {key: value for key, value in found.items() if key.endswith("_bytes")} == {
        "file_bytes": path.stat().st_size,
        "embedded_bytes": 0,
        "parameter_bytes": 4096,
        "load_bytes": 16384,
        "scratch_bytes": 16384,
        "constants_bytes": 20480,
        "footprint_bytes": 36864,
        "state_bytes": 0,
    }
    assert sum(row["file_bytes"] for row in found["rows"]) == found["file_bytes"]
    assert found["schema"] == 1
    assert "iree-base-runtime" in found["versions"]
    assert found["samples"][0]["latency_seconds"] == found["latency_seconds"]["median"] > 0
    assert found["machine"]["cores"] >= 1


def test_the_table_fits_80_columns_and_keeps_names_as_text(tmp_path, capsys):
    path = build(tmp_path, TORCH, name="[red] \x1b[2J" + "模型" * 30 + ".vmfb")
    np.save(tmp_path / "h.npy", np.ones(2))
    flags = ["--shape=0=3x8", f"--input=2={tmp_path}/h.npy", "--rounds=2", "--sample-time=0"]
    assert main(["measure", str(path), *flags]) == 0
    text = capsys.readouterr().out
    assert max(len(line) + line.count("模") + line.count("型") for line in text.split("\n")) <= 80
    assert "\x1b" not in text
    assert "[red]" in text.replace("\n", "")
    assert "forward(3x8xi64, f32, 2xf16) on local-sync" in text
    assert re.search(r"latency .* to .* \(50%, 2 processes\)", text)
    assert "does not tell which weight" in text


def test_no_run_needs_no_archive(tmp_path, capsys):
    assert main(["measure", str(build(tmp_path, PARAMETER_DIES)), "--no-run"]) == 0
    assert re.search(r"parameters +4,096 B\n +made at load +unknown", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["missing.vmfb"], "missing.vmfb does not exist"),
        (["."], "Is a directory"),
        (["model.mlir"], "not a compiled IREE module"),
        (["module.vmfb", "--rounds=0"], "at least 1"),
        (["module.vmfb", "--timeout=nan"], "time limit is nan"),
        (["module.vmfb", "--seed=-1"], "at least 0"),
        (["module.vmfb", "--input=model.mlir"], "not a .npy or .npz"),
        (["module.vmfb", "--parameters=x.irpa"], "x.irpa does not exist"),
    ],
)
def test_bad_input(tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    build(tmp_path, SCALED)
    Path("model.mlir").write_text(SCALED)
    assert main(["measure", *words]) == 2
    output = capsys.readouterr()
    assert (output.out, output.err.count("\n")) == ("", 1)
    assert message in output.err


@pytest.mark.parametrize("flag", ["--input=4xf32=1", "--shape=1x32", "--shape=0=1x-2"])
def test_bad_usage(capsys, flag):
    with pytest.raises(SystemExit, match="2"):
        main(["measure", "module.vmfb", flag])
    assert f"{flag.partition('=')[2]}' is not" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("prompt", "not KEY=VALUE"),
        ("prompt=0", "at least 1"),
        ("batch=two", "not a whole number"),
        ("prompt=4,decode=4", "Give one for each"),
        ("decode=4,Decode=5", "twice"),
    ],
)
def test_a_bad_workload(capsys, text, message):
    with pytest.raises(SystemExit, match="2"):
        main(["measure", "module.vmfb", f"--workload={text}"])
    assert message in capsys.readouterr().err


def test_no_flag_is_also_the_compilers():
    parser = argparse.ArgumentParser(add_help=False)
    add_run_arguments(parser)
    ours = set(re.findall(r"--([\w-]+)", parser.format_usage()))
    usage = subprocess.check_output([Compiler.find().path, "--help-list-hidden"], text=True)
    theirs = set(re.findall(r"^  --?([\w-]+)", usage, re.MULTILINE))
    assert "compile-to" in theirs
    assert "driver" in ours
    assert not ours & (theirs | {"dim", "policy"})


def session_commands(session):
    """Returns the command line of each live process in a session."""
    commands = []
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if os.getsid(process.pid) == session:
                commands.append(" ".join(process.cmdline()))
    return [command for command in commands if command]


def is_loaded(session, path):
    """Has a worker mapped the module?"""
    with suppress(psutil.Error):
        for child in psutil.Process(session).children():
            if "support.workers" in " ".join(child.cmdline()):
                return str(path) in [each.path for each in child.memory_maps()]
    return False


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.mark.skipif(sys.platform != "linux", reason="lists the files that a process has mapped")
@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)]
)
def test_a_signal_leaves_no_process_or_file(tmp_path, number, status):
    path, temporary = build(tmp_path, FAULTS), tmp_path / "tmp"
    temporary.mkdir()
    with subprocess.Popen(
        [sys.executable, "-m", "hoistcheck", "measure", path, "--function=spins"],
        env=os.environ | {"TMPDIR": str(temporary)},
        stderr=subprocess.PIPE,
        start_new_session=True,
        # A job in the background starts with Ctrl-C ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as parent:
        wait_until(lambda: is_loaded(parent.pid, path))
        parent.send_signal(number)
        assert b"Traceback" not in parent.communicate()[1]
    assert parent.returncode == status
    wait_until(lambda: not session_commands(parent.pid))
    assert not list(temporary.iterdir())


def test_arguments_can_come_from_a_file_and_an_input_can_start_with_an_at_sign(tmp_path, capsys):
    np.save(tmp_path / "x.npy", np.ones((64, 64), np.float32))
    (tmp_path / "words").write_text(
        f"'{build(tmp_path, SCALED)}' --rounds 1 --sample-time 0 --json"
    )
    assert main(["measure", f"@{tmp_path / 'words'}", "--input", f"@{tmp_path / 'x.npy'}"]) == 0
    assert len(json.loads(capsys.readouterr().out)["samples"]) == 1
