"""Starting a worker, and making sense of how it ended."""

import io
import os
import pickle
import sys
from contextlib import suppress
from typing import Any

from hoistcheck.artifacts.runtime_tools import complaint
from hoistcheck.runtime.requests import Failed, Job, Stage
from hoistcheck.support import processes


class WorkerError(Exception):
    """A worker gave no answer."""

    def __init__(self, stage: Stage, cause: str, ended: processes.Finished) -> None:
        super().__init__(cause)
        self.stage = stage
        self.ended = ended


def ask(job: Job, timeout: float) -> list[Any]:
    """Returns what a fresh worker sent for `job`, without its stages. The answer comes last."""
    ended = processes.run(
        [sys.executable, "-P", "-m", "hoistcheck.runtime.worker"],
        timeout,
        stdin=pickle.dumps(job),
        # NumPy's idle BLAS threads would spin beside the timed calls.
        env={"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "OPENBLAS_NUM_THREADS": "1"},
    )
    stage: Any = "starting"
    messages = []
    stream = io.BytesIO(ended.stdout)
    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            message = pickle.load(stream)
            if isinstance(message, str):
                stage = message
            else:
                messages.append(message)
    if ended.status != 0 or not messages:
        last_words = ended.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        detail = f" ({complaint(last_words)})" if last_words else ""
        raise WorkerError(stage, f"the runtime {ended.ending}{detail}", ended)
    if isinstance(messages[-1], Failed):
        raise WorkerError(stage, complaint(messages[-1].message), ended)
    return messages
