import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from hoistcheck.support.errors import InputError, ToolError
from hoistcheck.support.isolation import call_isolated


@pytest.fixture(params=["forked", "spawned"])
def call(request):
    def direct(function, *arguments):
        return call_isolated(function, arguments, "model.onnx")

    if request.param == "forked":
        yield direct
    else:
        with ThreadPoolExecutor(1) as pool:
            yield lambda *arguments: pool.submit(direct, *arguments).result()


def test_the_call_runs_in_a_child(call):
    assert call("os:getppid") == os.getpid()


def test_errors_come_back(call, tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        call("hoistcheck.support.files:read_head", Path(tmp_path, "absent"), "model")
    with pytest.raises(
        ToolError, match=r"model\.onnx: reading it failed unexpectedly \(ValueError"
    ):
        call("math:sqrt", -1)


def test_a_crash_gets_a_message(call):
    with pytest.raises(
        ToolError, match=r"model\.onnx: the process that read it was killed by SIGUSR1"
    ):
        call("signal:raise_signal", signal.SIGUSR1)
    with pytest.raises(ToolError, match="may have run out of memory"):
        call("signal:raise_signal", signal.SIGKILL)


def test_a_runaway_is_stopped_at_the_limit_that_the_message_names(call, monkeypatch):
    monkeypatch.setenv("HOISTCHECK_MEMORY_LIMIT", "1 kB")
    with pytest.raises(ToolError, match=r"over 1,000 B of memory.*set HOISTCHECK_MEMORY_LIMIT"):
        call("signal:pause")
    monkeypatch.setenv("HOISTCHECK_MEMORY_LIMIT", "0")
    monkeypatch.setenv("HOISTCHECK_TIME_LIMIT", "10ms")
    with pytest.raises(ToolError, match=r"over 0\.01 s.*set HOISTCHECK_TIME_LIMIT"):
        call("signal:pause")


def test_a_full_disk_is_not_blamed_on_the_model(call):
    script = "import os; os.write(2, b'IO failure: No space left on device'); os._exit(1)"
    for code in (script, "open('/dev/full', 'wb', 0).write(b'x')"):
        with pytest.raises(ToolError, match=r"^there is no room to write in"):
            call("builtins:exec", code)
