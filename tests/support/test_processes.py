import sys

import pytest

from hoistcheck.support import processes
from hoistcheck.support.errors import ToolError


def test_passes_streams_environment_and_status():
    data = bytes(range(256)) * 4096
    script = 'cat; printf %s "$WORD" >&2; exit 7'
    result = processes.run(["sh", "-c", script], stdin=data, env={"WORD": "hi"})
    assert result == processes.Finished(7, data, b"hi")
    assert result.ending == "exited with status 7"


def test_streams_can_be_inherited(capfd):
    assert processes.run(["echo", "hi"], capture_stdout=False).stdout == b""
    assert capfd.readouterr().out == "hi\n"


def test_the_time_limit_ends_grandchildren_too():
    # The pipes stay open, and `run` would wait, for as long as either `sleep` lives.
    result = processes.run(["sh", "-c", "sleep 3600 & sleep 3600"], 0.2)
    assert result.ending == "ran past its time limit"


def test_names_the_signal():
    assert processes.run(["sh", "-c", "kill -TERM $$"]).ending == "was killed by SIGTERM"


def test_a_missing_program_is_a_short_error():
    with pytest.raises(ToolError, match=r"cannot run .*-missing: No such file"):
        processes.run([f"{sys.executable}-missing"])
