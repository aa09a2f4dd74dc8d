"""`tune` with the real compiler and runtime."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import hoistcheck
from hoistcheck.artifacts.runtime_tools import find_tool
from hoistcheck.cli import main
from hoistcheck.runtime.records import Interval
from hoistcheck.tuning.executors import machine
from hoistcheck.tuning.executors.cache import Cache
from hoistcheck.tuning.executors.evaluators import LocalEvaluator
from hoistcheck.tuning.executors.layer_modules import LayerBuilder
from hoistcheck.tuning.records import Setting
from hoistcheck.tuning.search.proposals import Proposals
from tests.programs import Program, measured
from tests.tuning.fixtures import in_process, run_json, sandbox, spy_on_compiler  # noqa: F401
from tests.tuning.support import QUICK, WEIGHT_BYTES, layer

TUNE = ("tune", "model.mlir", *QUICK)

pytestmark = [pytest.mark.compiles, pytest.mark.usefixtures("in_process")]


def modules_in(cache, folder):
    for entry in cache.entries():
        if entry.kind == "module":
            cache.fetch("module", entry.path.stem.partition("-")[2], folder)
            yield (folder / "module.vmfb").read_bytes()


def test_lowers_once_reproduces_the_winner_and_compiles_nothing_again(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("HOISTCHECK_CACHE_DIR", str(tmp_path / "cache"))
    compilations = spy_on_compiler(tmp_path, monkeypatch)
    # By this clock, a layer is quick only under the one method that the cost model never takes.
    timed = LocalEvaluator._time_modules

    def planted(*arguments):
        times = timed(*arguments)
        assert all(0 < each.low <= each.median for each in times.values())
        return {key: Interval(*[1e-9 if key[1] == "compiler" else 1] * 3, 1) for key in times}

    monkeypatch.setattr(LocalEvaluator, "_time_modules", planted)
    flag = "--iree-llvmcpu-target-cpu=generic"
    words = (*TUNE, flag, "--trials=3", "--max-constants=17kB", "-o", "tuned.toml")
    first = run_json(capsys, *words)
    assert [t["name"] for t in first["trials"]] == ["stock", "compact", "compact/1"]
    assert all(t["status"] == "ok" and t["output_error"] < 1e-5 for t in first["trials"])
    [shape], [override] = first["layers"], first["trials"][2]["policy"]["override"]
    assert override == {"id": shape["members"][0], "placement": "inline", "widen": "compiler"}
    settings = {Setting(**variant["setting"]).label for variant in shape["variants"]}
    assert settings >= {"fused", "just-in-time", "compiler", "fold", "load"}
    calls = compilations()
    for phase in ("preprocessing", "global-optimization"):
        assert sum(f"--compile-to={phase}" in call for call in calls) == 1

    assert main(["compile", "model.mlir", "--policy=tuned.toml", "-o", "again.vmfb"]) == 0
    assert all(flag in call for call in compilations()[1:])
    cache = Cache.from_environment()
    assert Path("again.vmfb").read_bytes() in modules_in(cache, tmp_path)

    log = Path("tuned.trials.jsonl").read_text()
    run_json(capsys, *words)
    assert (compilations(), Path("tuned.trials.jsonl").read_text()) == ([], log)

    # Another machine takes the modules, less one that is damaged, but none of the timings.
    monkeypatch.setattr(machine, "identity", lambda: "another machine")
    largest = max((e.path for e in cache.entries() if e.kind == "module"), key=os.path.getsize)
    largest.write_bytes(largest.read_bytes()[:-100])
    asked = []
    monkeypatch.setattr(LayerBuilder, "build", lambda _, numbers: asked.extend(numbers))
    monkeypatch.setattr(Proposals, "next", lambda *_: [])
    run_json(capsys, *words)
    assert (sum("module.vmfb" in call for call in compilations()), asked) == (1, [0])
    assert len(Path("tuned.trials.jsonl").read_text().splitlines()) == 5


def test_when_nothing_fits_it_exits_1_and_keeps_the_old_policy(capsys):
    Path("tuned.toml").write_text("mine")
    assert main([*TUNE, "--trials=2", "--max-constants=1000", "-o", "tuned.toml"]) == 1
    assert "The nearest is compact: constants 4,352 B" in capsys.readouterr().out
    assert Path("tuned.toml").read_text() == "mine"


def test_the_python_api():
    options = hoistcheck.RunOptions(rounds=1, sample_seconds=0)
    limits, search = hoistcheck.Limits(constants_bytes=5000), hoistcheck.TuneOptions(trials=2)
    tuning = hoistcheck.tune("model.mlir", "tuned.toml", limits, options=options, search=search)
    assert (tuning.winner.name, tuning.winner.constants_bytes) == ("compact", WEIGHT_BYTES)
    assert hoistcheck.load_policy("tuned.toml").rules == hoistcheck.load_policy("compact").rules
    assert sorted(path.name for path in Path().iterdir()) == ["model.mlir", "tuned.toml"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["-o", "model.mlir"], "is already an input"),
        (["-o", "absent/tuned.toml"], "writable folder"),
        (["--trials=0"], "Give at least 1"),
        (["--tolerance=nan"], "the tolerance is nan"),
        (["--compile-to=flow"], "Remove --compile-to"),
        (["--export=."], "not an empty folder"),
        (["--export=trials", "-o", "tuned.toml"], "--export times nothing"),
        (["--results=."], "trials.json does not exist"),
        (["--policy=compakt"], "Did you mean 'compact'?"),
    ],
)
def test_bad_usage_costs_no_compilation(words, message, capsys):
    assert main([*TUNE, *words]) == 2
    assert message in capsys.readouterr().err
    assert [path.name for path in Path().iterdir()] == ["model.mlir"]


def run_on_device(export, device):
    """Runs the script in another folder, with none of hoistcheck's programs on the PATH."""
    shutil.copytree(export, device)
    tools = device.with_name("tools")
    tools.mkdir()
    (tools / "iree-benchmark-module").symlink_to(find_tool("iree-benchmark-module"))
    for name in ("rm", "mkdir"):
        (tools / name).symlink_to(shutil.which(name))
    subprocess.run(["/bin/sh", device / "run.sh"], env={"PATH": str(tools)}, check=True)
    shutil.copytree(device / "results", Path(export, "results"))


def test_the_round_trip_to_a_device(tmp_path, capsys):
    export = ["tune", "model.mlir", "--trials=2", "--rounds=2", "--sample-time=0"]
    assert main([*export, "--max-footprint=10kB", "--export=trials"]) == 0
    assert main(["tune", "--results=trials"]) == 2
    assert "is missing or unfinished" in capsys.readouterr().err
    run_on_device("trials", tmp_path / "the device")

    result = run_json(capsys, "tune", "--results=trials", "-o", "tuned.toml")
    assert result["winner"] == "compact"
    assert 'extends = "compact"' in Path("tuned.toml").read_text()
    for trial, stem in zip(result["trials"], ("trial01", "trial02"), strict=True):
        here = run_json(capsys, "measure", f"trials/{stem}.vmfb", *QUICK)
        assert trial["constants_bytes"] == here["constants_bytes"]
        assert trial["footprint_bytes"] == here["footprint_bytes"]
        assert len(trial["samples"]) == 2
    run_json(capsys, "tune", "--results=trials", "--max-latency=0s", status=1)

    np.save("trials/results/trial02.output0.npy", np.zeros((4, 64), np.float32))
    assert run_json(capsys, "tune", "--results=trials", status=1)["trials"][1]["status"] == "wrong"
    Path("trials/results/trial02.failed").write_text("1 137\n")
    assert (
        "killed" in run_json(capsys, "tune", "--results=trials", status=1)["trials"][1]["failure"]
    )

    timing = Path("trials/results/trial01.2.json")
    moved = json.loads(timing.read_text())
    moved["context"]["host_name"] = "elsewhere"
    for path, text, message in (
        (timing, json.dumps(moved), "mixes timings"),
        (timing, "{", "holds no timing"),
        (Path("trials/results/done"), "0", "comes from another export"),
        (Path("trials/trials.json"), '{"schema": 2}', "Upgrade hoistcheck"),
    ):
        path.write_text(text)
        assert main(["tune", "--results=trials"]) == 2
        assert message in capsys.readouterr().err


def test_builds_of_a_model_with_state_agree_however_often_each_was_called(tmp_path, capsys):
    p = Program()
    p.globals.append("util.global private mutable @sum = dense<0.0> : tensor<4x64xf32>")
    step = p.matmul(p.argument((4, 64)), p.dequantized(p.weight(64, 64)))
    total = p.binary("addf", p.op("util.global.load @sum : $T", (4, 64), "f32"), step)
    p.lines.append(f"util.global.store {total.name}, @sum : {total.type}")
    p.save(Path(), total)
    assert main([*TUNE, "--trials=2", "--sample-time=0.01", "--export=trials"]) == 0
    run_on_device("trials", tmp_path / "device")
    trials = run_json(capsys, "tune", "--results=trials")["trials"]
    assert [trial["status"] for trial in trials] == ["ok", "ok"]
    (first_call,) = measured(Path("trials/trial02.vmfb"))[0].outputs
    np.testing.assert_array_equal(np.load("trials/results/trial02.output0.npy"), first_call)


def test_parameters_that_the_compiler_exports_go_with_their_trial(tmp_path, capsys):
    flag = "--iree-parameter-export=model=mine.irpa"
    assert main([*TUNE, "--trials=2", "--rounds=2", flag, "--export=trials"]) == 0
    run_on_device("trials", tmp_path / "device")
    stock, compact = run_json(capsys, "tune", "--results=trials")["trials"]
    assert (stock["status"], compact["status"]) == ("ok", "ok")
    assert compact["constants_bytes"] == WEIGHT_BYTES < stock["constants_bytes"]
    assert compact["footprint_bytes"] == pytest.approx(WEIGHT_BYTES + 4 * 64 * 4, abs=256)
    assert list(Path("trials").glob("*.irpa"))
    assert not Path("mine.irpa").exists()


def test_a_second_export_confirms_the_plan_from_a_devices_layers(tmp_path, capsys):
    Path("model.mlir").write_text(layer(rows="?"))
    Path("slow.toml").write_text('version = 1\nextends = "compact"\nwiden = "compiler"')
    sizes = ("--workload=shape=0=1x64", "--workload=shape=0=8x64")
    export = [
        *TUNE,
        *sizes,
        "--policy=slow.toml",
        "--trials=4",
        "--iree-llvmcpu-target-cpu=generic",
    ]
    assert main([*export, "--export=first"]) == 0
    run_on_device("first", tmp_path / "one" / "device")
    manifest = json.loads(Path("first/trials.json").read_text())
    for module in manifest["layer_modules"]:
        quick = module["probes"][0]["setting"]["widen"] == "just-in-time"
        set_time(Path(f"first/results/{module['stem']}.1.json"), 1 if quick else 100)
    assert main(["tune", "--results=first"]) == 0
    assert "take up to 198 us off a call of slow.toml" in " ".join(capsys.readouterr().out.split())

    assert main([*export, "--results=first", "--export=second"]) == 0
    run_on_device("second", tmp_path / "two" / "device")
    timings = sorted(Path("second/results").glob("trial*.json"))
    for path in timings:
        set_time(path, 1 if path.name[:7] == timings[-1].name[:7] else 100)
    result = run_json(capsys, "tune", "--results=second", "-o", "tuned.toml")
    assert (result["winner"], result["trials"][-1]["samples"]) == ("slow.toml/1", [2e-6])
    assert hoistcheck.load_policy("tuned.toml").overrides[0].widen == "just-in-time"

    Path("model.mlir").write_text(layer(seed=1))
    assert main([*TUNE, "--results=first", "--export=third"]) == 2
    assert "are not of model.mlir as it is built now" in capsys.readouterr().err


def set_time(path, microseconds):
    document = json.loads(path.read_text())
    for run in document["benchmarks"]:
        run |= {"real_time": microseconds, "time_unit": "us"}
    path.write_text(json.dumps(document))
