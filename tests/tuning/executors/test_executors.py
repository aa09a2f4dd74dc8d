"""Builds on the local pool and on a real cluster, with compilers that hang and workers that die."""

import logging
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from hoistcheck.frontend.options import OnnxOptions
from hoistcheck.frontend.source import open_source
from hoistcheck.pipeline.workspace import open_workspace
from hoistcheck.policy.loading import load_policy
from hoistcheck.support.errors import ToolError
from hoistcheck.toolchain.compiler import Compiler
from hoistcheck.toolchain.flags import Flags
from hoistcheck.tuning.executors import cluster, machine
from hoistcheck.tuning.executors.builder import Builder
from hoistcheck.tuning.executors.cache import Cache
from hoistcheck.tuning.executors.jobs import Compile
from hoistcheck.tuning.executors.pool import Pool
from hoistcheck.tuning.records import Recipe
from hoistcheck.tuning.search.evaluator import OutOfTimeError
from tests.tuning.fixtures import run_json, sandbox, spy_on_compiler  # noqa: F401
from tests.tuning.support import QUICK, WEIGHT_BYTES, layer

pytestmark = pytest.mark.compiles


def wait_for(condition):
    for _ in range(6000):
        if found := condition():
            return found
        time.sleep(0.02)
    pytest.fail("it never happened")


def stock_job(*flags):
    return Compile(
        source=open_source(Path("model.mlir"), OnnxOptions(), Path()),
        flags=Flags(flags),
        compiler=Compiler.find(),
        policy=load_policy("stock"),
    )


def test_a_compilation_that_hangs_fails_and_the_time_limit_is_no_failure(tmp_path, monkeypatch):
    spy_on_compiler(tmp_path, monkeypatch, "*level=O1*) exec sleep 600;;")
    hanging = Recipe("", {"version": 1, "flags": ["--iree-opt-level=O1"]})
    with open_workspace("model.mlir") as workspace:
        builder = Builder(workspace, Pool(), Cache.from_environment(), 600)
        builder.survey(())
        builder.deadline = time.monotonic()
        with pytest.raises(OutOfTimeError):
            builder.build([hanging])
    [(_, answer)] = Pool().run([(stock_job(*hanging.flags), tmp_path / "job")], 0)
    assert "still running after 0 s" in str(answer.error)


def test_leaving_the_pool_ends_its_compilations(tmp_path, monkeypatch):
    pipe = tmp_path / "alive"
    os.mkfifo(pipe)
    spy_on_compiler(tmp_path, monkeypatch, f"*level=O1*) exec sleep 600 > '{pipe}';;")
    flags = ("--iree-opt-level=O1", "--iree-opt-level=O9")
    answers = Pool(2).run([(stock_job(flag), tmp_path / flag[-2:]) for flag in flags], 600)
    assert next(answers)[0] == 1
    with pipe.open("rb") as end:
        answers.close()
        assert end.read() == b""


def test_the_key_follows_content(tmp_path, monkeypatch):
    def key(*flags):
        with open_workspace("model.mlir") as workspace:
            return Builder(workspace, Pool(), Cache(tmp_path), 1).key(Flags(flags))

    flags = ("--iree-llvmcpu-target-cpu=host", "--iree-parameter-import=model=weights.irpa")
    Path("weights.irpa").write_text("old")
    keys = [key(*flags), key(flags[0])]
    assert key(*flags) == keys[0]
    for change in (
        lambda: Path("weights.irpa").write_text("new"),
        lambda: Path("model.mlir").write_text(layer(seed=2)),
        lambda: monkeypatch.setattr(machine, "host_cpu", lambda _: "another CPU"),
        lambda: monkeypatch.setattr(machine, "tool_versions", lambda: {"hoistcheck": "9"}),
    ):
        change()
        keys.append(key(*flags))
    assert len(set(keys)) == 6


def test_the_key_follows_an_onnx_models_external_data(tmp_path):
    import numpy as np
    import onnx
    from onnx import helper, numpy_helper

    x, y = (helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, [1, 32]) for n in "xy")
    w = numpy_helper.from_array(np.arange(1024, dtype=np.float32).reshape(32, 32), "w")
    graph = helper.make_graph([helper.make_node("MatMul", "xw", "y")], "main", [x], [y], [w])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)])
    onnx.save(model, "model.onnx", save_as_external_data=True, location="data")

    def key():
        with open_workspace("model.onnx") as workspace:
            return Builder(workspace, Pool(), Cache(tmp_path), 1).key(Flags())

    before = key()
    assert key() == before
    Path("data").write_bytes(b"\1" + Path("data").read_bytes()[1:])
    assert key() != before


@pytest.mark.parametrize(("first", "second"), [(False, True), (True, False), (True, True)])
def test_timing_never_overlaps_other_work(first, second, caplog):
    caplog.set_level(logging.INFO, "hoistcheck")
    entered = threading.Event()

    def enter():
        with machine.turn(alone=second):
            entered.set()

    with ThreadPoolExecutor(1) as threads, machine.turn(alone=first):
        threads.submit(enter)
        wait_for(lambda: "waiting for another run" in caplog.text or entered.is_set())
        assert not entered.is_set()
    assert entered.is_set()


def test_a_worker_with_other_tools_is_refused():
    tools = machine.tools(Compiler.find()) | {"iree-base-compiler": "3.0"}
    with pytest.raises(ToolError, match="differs from this machine in iree-base-compiler"):
        cluster.work(stock_job(), [], tools, 1)


def test_a_cluster_survives_a_killed_worker(tmp_path, sandbox, monkeypatch, capsys):  # noqa: F811
    from distributed import LocalCluster

    monkeypatch.setenv("HOISTCHECK_NO_CACHE", "1")
    # The first compilation of a module tells which worker has it, and stalls until that is killed.
    stall = f"""*module.vmfb*) mkdir '{tmp_path}/once' 2>/dev/null &&
        echo $PPID > '{tmp_path}/once/job' && exec sleep 600;;"""
    compilations = spy_on_compiler(tmp_path, monkeypatch, stall)

    over = threading.Event()

    def kill_the_busy_worker():
        import psutil

        job = tmp_path / "once" / "job"
        wait_for(lambda: over.is_set() or (job.exists() and job.read_text()))
        worker = psutil.Process(int(job.read_text())).ppid()
        assert worker in {nanny.pid for nanny in local.workers.values()}
        os.kill(worker, signal.SIGKILL)

    with (
        LocalCluster(
            host="127.0.0.1",
            scheduler_port=0,
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
            n_workers=1,
            threads_per_worker=1,
            local_directory=str(tmp_path / "dask"),
            silence_logs=logging.CRITICAL,
        ) as local,
        ThreadPoolExecutor(1) as threads,
    ):
        killing = threads.submit(kill_the_busy_worker)
        words = ["tune", "model.mlir", "--trials=2", f"--scheduler={local.scheduler_address}"]
        try:
            result = run_json(capsys, *words, *QUICK, "--max-constants=5kB")
        finally:
            over.set()
        killing.result()
    assert [trial["status"] for trial in result["trials"]] == ["ok", "ok"]
    assert result["trials"][1]["constants_bytes"] == WEIGHT_BYTES
    calls = compilations()
    assert sum("--compile-to=global-optimization" in call for call in calls) == 1
    modules = [call for call in calls if "module.vmfb" in call]
    assert len(modules) == 3
    for call in modules:
        assert "=host" not in call
        assert not call.startswith("model.mlir")
