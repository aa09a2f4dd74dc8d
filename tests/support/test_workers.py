import gc
import signal
import tempfile
import threading
from pathlib import Path

import pytest

from hoistcheck.support import workers
from hoistcheck.support.errors import InputError


def test_what_was_sent_comes_before_the_answer():
    script = "from hoistcheck.support.workers import send; print('noise'); send(1); send('two')"
    assert workers.call("builtins:exec", script) == workers.Reply(None, [1, "two"])


def test_what_was_sent_outlives_a_crash():
    script = "import os; from hoistcheck.support.workers import send; send(1); os.abort()"
    with pytest.raises(workers.WorkerError, match="SIGABRT") as caught:
        workers.call("builtins:exec", script)
    assert (caught.value.sent, caught.value.ended.status) == ([1], -signal.SIGABRT)


def test_a_worker_can_be_stopped():
    stop = threading.Event()
    stop.set()
    with pytest.raises(workers.WorkerError) as caught:
        workers.call("signal:pause", stop=stop)
    assert caught.value.ended.killed


def test_an_error_arrives_whatever_caused_it():
    script = """
import threading
from tblib import pickling_support
from hoistcheck.support.errors import InputError
pickling_support.install()
try:
    raise ValueError(threading.Lock())
except ValueError:
    raise InputError("the cause") from None
"""
    with pytest.raises(InputError, match="the cause"):
        workers.call("builtins:exec", script)


def test_a_forked_worker_leaves_the_callers_garbage_alone(tmp_path):
    cycle = [tempfile.TemporaryDirectory(dir=tmp_path)]
    cycle.append(cycle)
    folder = Path(cycle[0].name)
    gc.disable()
    try:
        del cycle
        workers.call("gc:collect", fork=True)
        assert folder.exists()
    finally:
        gc.enable()
