"""Builds on this machine: their keys, the lock, and compilers that hang."""

import logging
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from hoistcheck.pipeline.workspace import open_workspace
from hoistcheck.toolchain.flags import Flags
from hoistcheck.tuning.executors import machine
from hoistcheck.tuning.executors.builder import Builder
from hoistcheck.tuning.executors.cache import Cache
from hoistcheck.tuning.executors.pool import Pool
from hoistcheck.tuning.records import Recipe
from hoistcheck.tuning.search.evaluator import OutOfTimeError
from tests.tuning.fixtures import sandbox as sandbox
from tests.tuning.fixtures import spy_on_compiler, stock_job, wait_for
from tests.tuning.support import layer

pytestmark = pytest.mark.compiles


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


def test_the_key_follows_every_file_of_the_package(tmp_path):
    def key(number, name):
        package = tmp_path / str(number)
        for file in filter(None, ("methods/fused.py", name)):
            (package / file).parent.mkdir(parents=True, exist_ok=True)
            (package / file).write_text("code")
        return machine.code_digest(package)

    names = ("", "methods/packed/tiles.py", "methods/packed/templates/tile.mlir", "ir/graph.py")
    keys = [key(*pair) for pair in enumerate(names)]
    assert len(set(keys)) == len(names)
    assert key(9, "methods/__pycache__/fused.pyc") == keys[0]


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
