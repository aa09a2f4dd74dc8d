"""Finds sizes that a module accepts, for the dynamic dimensions that nobody gave a size.

A length of 1 is too short for a convolution's window, for one. The module's own checks tell.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from math import prod

from hoistcheck.artifacts.module import CompiledModule
from hoistcheck.artifacts.records import ArchiveFile
from hoistcheck.runtime.inputs import ONES, Guess, Invocation, plan_call, prepare_call
from hoistcheck.runtime.options import Workload
from hoistcheck.support import workers
from hoistcheck.support.errors import InputError

_SIZES = (1, 2, 3, 4, *(1 << power for power in range(3, 17)))
_MOST_ELEMENTS = 1 << 24
_MOST_HINTS = 8


def accepted_call(
    module: CompiledModule,
    workload: Workload,
    drivers: Sequence[str],
    archives: Sequence[ArchiveFile],
    timeout: float,
) -> Invocation:
    """Returns a workload's call, with sizes that the module accepts if any are found."""
    guess = None
    if plan_call(module, workload).assumed_sizes:
        # If the search crashes or hangs, so will the call, which can then say how.
        with suppress(workers.WorkerError):
            job = f"{__name__}:_search", module, workload, drivers, archives
            guess = workers.call(*job, timeout=timeout).value
    return prepare_call(module, workload, guess or ONES)


def _search(
    module: CompiledModule,
    workload: Workload,
    drivers: Sequence[str],
    archives: Sequence[ArchiveFile],
) -> Guess | None:
    from hoistcheck.calling.entry_point import EntryPoint
    from hoistcheck.calling.program import Devices, Program

    devices = Devices(drivers)
    program = Program(devices, str(module.path), devices.parameters(archives))
    tried, hints = set[object](), list[int]()
    for guess in _guesses(hints):
        try:
            plan = plan_call(module, workload, guess)
            if plan.shapes in tried or (tried and sum(map(prod, plan.shapes)) > _MOST_ELEMENTS):
                continue
            tried.add(plan.shapes)
            entry = EntryPoint(program, plan.function, "")
            arrays = zip(prepare_call(module, workload, guess).arrays, entry.inputs, strict=True)
            entry.run([array.astype(info.dtype or array.dtype) for array, info in arrays])
        except InputError as error:
            hints += map(int, re.findall(r"(?<![\w.])[1-9]\d{0,5}\b", str(error)))
        else:
            return guess
    return None


def _guesses(hints: list[int]) -> Iterator[Guess]:
    """Yields batches of 1 first. `hints` are the numbers in the messages of the checks so far."""
    for size in _SIZES:
        yield Guess(size)
    for size in list(dict.fromkeys(hints))[:_MOST_HINTS]:
        yield Guess(size)
    for size in (*_SIZES, *list(dict.fromkeys(hints))[:_MOST_HINTS]):
        yield Guess(size, batch=size)
