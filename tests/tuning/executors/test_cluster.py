"""Builds on a real cluster, with workers that die or pause."""

import logging
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from distributed import LocalCluster
from distributed.core import Status

from hoistcheck.artifacts.module import read_module
from hoistcheck.pipeline.layer_records import Call
from hoistcheck.pipeline.workspace import open_workspace
from hoistcheck.support.errors import ToolError
from hoistcheck.toolchain.compiler import Compiler
from hoistcheck.tuning.executors import cluster, machine
from hoistcheck.tuning.executors.builder import Builder
from hoistcheck.tuning.executors.cache import Cache
from hoistcheck.tuning.executors.layer_modules import LayerBuilder
from hoistcheck.tuning.search.contenders import recipe_for
from hoistcheck.tuning.search.evaluator import OutOfTimeError
from tests.tuning.fixtures import in_process as in_process
from tests.tuning.fixtures import run_json, spy_on_compiler, stock_job, wait_for
from tests.tuning.fixtures import sandbox as sandbox
from tests.tuning.support import QUICK, WEIGHT_BYTES

pytestmark = pytest.mark.compiles


def local_cluster(tmp_path, **options):
    return LocalCluster(
        host="127.0.0.1",
        scheduler_port=0,
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
        n_workers=1,
        threads_per_worker=1,
        local_directory=str(tmp_path / "dask"),
        silence_logs=logging.CRITICAL,
        **options,
    )


def test_a_worker_with_other_tools_is_refused():
    tools = machine.tools(Compiler.find()) | {"iree-base-compiler": "3.0"}
    with pytest.raises(ToolError, match="differs from this machine in iree-base-compiler"):
        cluster.work(stock_job(), [], tools, 1)


@pytest.mark.usefixtures("in_process")
def test_a_cluster_survives_a_killed_worker(tmp_path, sandbox, monkeypatch, capsys):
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
        local_cluster(tmp_path) as local,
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


@pytest.mark.usefixtures("in_process")
def test_a_worker_compiles_layers_and_is_not_waited_for_once_it_pauses(tmp_path, monkeypatch):
    monkeypatch.setattr(cluster, "_PART_BYTES", 1000)
    work = [(stock_job(), tmp_path)]
    # With no memory limit, dask leaves a worker's status as it is set.
    with local_cluster(tmp_path, processes=False, protocol="tcp://", memory_limit=0) as local:
        [worker] = local.workers.values()
        with cluster.connect(local.scheduler_address, None, end=0) as executor:
            with open_workspace("model.mlir") as workspace:
                builder = Builder(workspace, executor, Cache.from_environment(), 600)
                calls = [Call("main", ((4, 64),))]
                layers = LayerBuilder(builder, recipe_for("compact"), calls, rounds=False)
                [layer] = layers.layers
                layers.layers = [replace(layer, variants=layer.variants[:1])]
                [(path, [probe])] = layers.build([0]).items()
                assert probe.entry_point in [each.name for each in read_module(path).functions]
            local.loop.add_callback(setattr, worker, "status", Status.paused)
            wait_for(lambda: not local.scheduler.running)
            with pytest.raises(OutOfTimeError):
                next(executor.run(work, 600, deadline=0))
            with pytest.raises(ToolError, match="one that has paused"):
                next(executor.run(work, 600))
