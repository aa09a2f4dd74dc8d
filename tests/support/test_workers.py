import signal
import threading

import pytest

from hoistcheck.support import workers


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
