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
    with pytest.raises(ToolError, match=r"model\.onnx: ONNX's native code crashed"):
        call("signal:raise_signal", signal.SIGUSR1)
    with pytest.raises(ToolError, match="may have run out of memory"):
        call("signal:raise_signal", signal.SIGKILL)
