"""Compiling on a dask.distributed cluster.

No file system is shared: a job's files travel through the scheduler, once each, and its results
come back as bytes. The scheduler keeps them, so it can hand the job of a lost worker to another.
Nothing is timed on a worker.
"""

import math
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from hoistcheck.support.errors import InputError, ToolError
from hoistcheck.support.files import temporary_folder
from hoistcheck.toolchain.compiler import Compiler
from hoistcheck.toolchain.flags import Flags
from hoistcheck.tuning.executors import machine
from hoistcheck.tuning.executors.cache import file_digest
from hoistcheck.tuning.executors.jobs import ARCHIVE, MODULE, Answer, Job, perform
from hoistcheck.tuning.search.evaluator import OutOfTimeError

_PATIENCE = 60
"""The seconds to wait for a cluster in which no worker takes work."""
_PART_BYTES = 1 << 28
"""dask cannot put 4 GB into one message, so a file travels in parts."""
_CONNECT_SECONDS = 10
_POLL_SECONDS = 0.2
_CPU, _FEATURES = ("iree-llvmcpu-target-cpu", "iree-llvmcpu-target-cpu-features")


@contextmanager
def connect(address: str, jobs: int | None, end: float = math.inf) -> Iterator["Cluster"]:
    """Connects to a scheduler. After the time `end`, nothing waits for a worker to turn up."""
    try:
        import distributed
    except ImportError:
        raise InputError(
            "--scheduler needs dask.distributed. Run `pip install distributed`."
        ) from None
    try:
        client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise InputError(
            f"no scheduler answers at {address}: {str(error)[:200]}. "
            "Start one with `dask scheduler`, and give its address, such as tcp://HOST:8786."
        ) from None
    with client:
        yield Cluster(client, address, jobs, end)


class Cluster:
    def __init__(self, client: Any, address: str, jobs: int | None, end: float) -> None:
        self._client, self._address, self._jobs, self._end = client, address, jobs, end
        self._sent: dict[Path, list[Any]] = {}

    @property
    def width(self) -> int:
        return self._jobs or max(self._threads(), 1)

    def run(
        self, jobs: Sequence[tuple[Job, Path]], timeout: float, deadline: float | None = None
    ) -> Iterator[tuple[int, Answer]]:
        pending = {self._submit(job, timeout): index for index, (job, _) in enumerate(jobs)}
        try:
            while pending:
                future = self._first_done(list(pending), deadline)
                index = pending.pop(future)
                yield index, self._receive(future, jobs[index][1])
        finally:
            for future in pending:
                future.release()

    def _submit(self, job: Job, timeout: float) -> Any:
        paths: list[Path] = []

        def note(path: Path) -> Path:
            paths.append(path)
            return path

        job = replace(job.moved(note), flags=_with_this_cpu(job))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            for path in paths:
                if path not in self._sent:
                    self._sent[path] = self._send(path)
        # The paths mean nothing on a worker, so each is replaced by a position among the files.
        job = job.moved(lambda path: Path(f"{paths.index(path)}", path.name))
        files = [self._sent[path] for path in paths]
        names = [path.name for path in paths]
        tools = machine.tools(job.compiler)
        return self._client.submit(work, job, names, tools, timeout, *files, pure=False)

    def _send(self, path: Path) -> list[Any]:
        stem = f"hoistcheck-file-{file_digest(path)}"
        with path.open("rb") as file:
            parts = enumerate(iter(lambda: file.read(_PART_BYTES), b""))
            return [self._client.submit(bytes, part, key=f"{stem}-{n}") for n, part in parts]

    def _first_done(self, futures: list[Any], deadline: float | None) -> Any:
        last_worker = time.monotonic()
        while not (done := [future for future in futures if future.done()]):
            time.sleep(_POLL_SECONDS)
            now = time.monotonic()
            if deadline is not None and now >= deadline:
                raise OutOfTimeError
            if self._threads():
                last_worker = now
            elif now >= min(last_worker + _PATIENCE, self._end):
                raise ToolError(
                    f"the cluster at {self._address} has no worker that takes work. Start one with "
                    "`dask worker`, or raise the --memory-limit of one that has paused, and run "
                    "this again to resume."
                )
        return done[0]

    def _receive(self, future: Any, folder: Path) -> Answer:
        import distributed

        try:
            result: tuple[Answer, dict[str, bytes]] = future.result()
        except distributed.KilledWorker:
            lost = "each worker that took its compilation died. Memory may have run out."
            return Answer(error=ToolError(lost))
        except ToolError:
            raise
        except Exception as error:
            raise self._broken(error) from None
        answer, files = result
        for name in (MODULE, ARCHIVE):
            if name in files:
                (folder / name).write_bytes(files[name])
        return answer

    def _threads(self) -> int:
        """A worker that has paused for lack of memory ends its tasks, but starts no other."""
        try:
            workers = self._client.sync(self._client.scheduler.identity)["workers"].values()
        except Exception as error:
            raise self._broken(error) from None
        return sum(
            worker["nthreads"]
            for worker in workers
            if worker["status"] == "running"
            or worker["metrics"].get("task_counts", {}).get("executing")
        )

    def _broken(self, error: Exception) -> ToolError:
        return ToolError(
            f"the cluster at {self._address} failed: {type(error).__name__}: {str(error)[:200]}. "
            "Check that it is up and that its workers have hoistcheck, then resume."
        )


def work(
    job: Job, names: list[str], tools: dict[str, str], timeout: float, *files: list[bytes]
) -> tuple[Answer, dict[str, bytes]]:
    """Does a job on a worker."""
    compiler = Compiler.find()
    own = machine.tools(compiler)
    if other := [name for name in tools if own.get(name) != tools[name]]:
        raise ToolError(
            f"a worker differs from this machine in {', '.join(other)}. Install the same "
            "releases there, and set HOISTCHECK_IREE_COMPILE if you use your own iree-compile."
        )
    with temporary_folder() as root:
        for index, (name, parts) in enumerate(zip(names, files, strict=True)):
            (root / str(index)).mkdir()
            with (root / str(index) / name).open("wb") as file:
                file.writelines(parts)
        answer = perform(replace(job, compiler=compiler), root / "job", timeout, cwd=root)
        outputs = (root / "job" / name for name in (MODULE, ARCHIVE))
        return answer, {path.name: path.read_bytes() for path in outputs if path.exists()}


def _with_this_cpu(job: Job) -> Flags:
    """On a worker, `host` would be the worker's CPU. The compiler tells what it is here."""
    flags = job.flags
    if "host" not in (flags.value(_CPU), flags.value(_FEATURES)):
        return flags
    cpu = machine.host_cpu(job.compiler)
    if flags.value(_CPU) == "host":
        flags = flags.plus(f"--{_CPU}={cpu.name}")
    own = [word for word in flags.values(_FEATURES) if word != "host"]
    return flags.plus(f"--{_FEATURES}={','.join([cpu.features, *own])}")
