"""Compiling on this machine: a pool with a fresh process for each job, so none can break it."""

import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from hoistcheck.runtime.host import describe_machine
from hoistcheck.tuning.executors.jobs import Answer, Job, perform
from hoistcheck.tuning.search.evaluator import OutOfTimeError

_MOST_BY_DEFAULT = 4
"""iree-compile has threads of its own, and each run holds several copies of the weights."""


class Executor(Protocol):
    """A place to compile."""

    @property
    def width(self) -> int:
        """How many jobs it does at a time."""

    def run(
        self, jobs: Sequence[tuple[Job, Path]], timeout: float, deadline: float | None = None
    ) -> Iterator[tuple[int, Answer]]:
        """Yields each job's position and answer, once its files are in its folder.

        A job fails after `timeout` seconds of its own. At `deadline`, on the clock of
        `time.monotonic`, all are given up with OutOfTimeError.
        """


@dataclass(frozen=True)
class Pool:
    jobs: int | None = None

    @property
    def width(self) -> int:
        return self.jobs or min(describe_machine().cores, _MOST_BY_DEFAULT)

    def run(
        self, jobs: Sequence[tuple[Job, Path]], timeout: float, deadline: float | None = None
    ) -> Iterator[tuple[int, Answer]]:
        left = None if deadline is None else deadline - time.monotonic()
        stop = threading.Event()
        with ThreadPoolExecutor(self.width) as threads:
            futures = [threads.submit(perform, job, folder, timeout, stop) for job, folder in jobs]
            try:
                for future in as_completed(futures, left):
                    yield futures.index(future), future.result()
            except TimeoutError:
                raise OutOfTimeError from None
            finally:
                # An interruption does not wait for the compiler.
                threads.shutdown(wait=False, cancel_futures=True)
                stop.set()
