"""What a worker does to run a new module beside its source's runtime, on generated inputs."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path

import numpy as np

from hoistcheck.artifacts.module import CompiledModule
from hoistcheck.artifacts.records import ParameterFile
from hoistcheck.calling import roles
from hoistcheck.calling.drivers import is_cpu_driver
from hoistcheck.calling.entry_point import EntryPoint
from hoistcheck.calling.module import open_module
from hoistcheck.frontend.base import Source
from hoistcheck.frontend.originals import Array, Original, RejectedError, load_original
from hoistcheck.lowering.errors import ABOUT_VALUES
from hoistcheck.runtime import language
from hoistcheck.runtime.inputs import Guess, Invocation, plan_call, prepare_call
from hoistcheck.runtime.options import RunOptions, Workload
from hoistcheck.runtime.workloads import list_workloads
from hoistcheck.support.errors import InputError, ToolError
from hoistcheck.support.workers import send
from hoistcheck.verify.outputs import Comparison, compare_outputs

MODULE, REFERENCE = "module", "reference"
"""What a worker sends before it runs each."""

_SIZES = (8, 32, 64, 128, 256, 512, 1024)
_RARE_SIZES = (4096, 16384, 65536, 4, 3, 2, 1)
_MOST_ELEMENTS = 1 << 22
_MOST_HINTS = 4


class UnverifiableError(InputError):
    """Says why no comparison was made."""


@dataclass(frozen=True)
class Tried:
    """One call that the source's runtime has taken."""

    function: str
    inputs: list[Array]
    """As the source takes them."""
    comparison: Comparison | None = None
    failure: str = ""
    """Why the module gave no outputs to compare."""
    left_out: str = ""
    """The node that makes some of the outputs random."""
    untried: str = ""
    """Why there was no such call."""


def try_module(
    source: Source, module: CompiledModule, archives: Sequence[ParameterFile], tolerance: float
) -> list[Tried]:
    """Calls each function as `load` would, at two sizes if it has dynamic ones."""
    send(MODULE)
    try:
        loaded = open_module(module.path, None, None, archives, "--iree-parameter-export")
    except InputError as error:
        raise UnverifiableError(str(error).partition("because ")[2] or str(error)) from None
    except ToolError as error:
        if all(map(is_cpu_driver, module.devices)):
            raise
        # The module may well be for another GPU than this machine's.
        cause = str(error).partition("cannot be loaded: ")[2]
        raise UnverifiableError(f"this machine's device cannot load it: {cause}") from None
    found, originals = [], dict[str, Original]()
    workloads = list_workloads(module, RunOptions())
    for workload in workloads:
        send(REFERENCE)
        name = str(workload.function)
        originals[name] = originals.get(name) or load_original(source, name)
        # Another function may have changed the module's state, and the reference starts afresh.
        if len(originals) > 1:
            loaded = open_module(module.path, None, None, archives, "")
        trial = _Trial(module, workload, loaded.function(name), originals[name], tolerance)
        found += trial.calls(1 if workload.step and len(workloads) > 1 else 2)
    return found


@dataclass
class _Trial:
    module: CompiledModule
    workload: Workload
    entry: EntryPoint
    original: Original
    tolerance: float

    def __post_init__(self) -> None:
        self._seen: set[object] = set()
        self._refusals: list[Tried] = []
        self._rejection = "its inputs would be too large"
        self._hints: list[int] = []

    def calls(self, count: int) -> list[Tried]:
        """Sizes that only the module refuses count against it if it takes no others."""
        for guess in self._first_guesses():
            if first := self._call(guess, is_signed=False):
                size, batch = guess.size, guess.batch
                larger = (size + size // 2 + 1, 2 * size, size // 2)
                others = [Guess(each, rows) for rows in (2, batch) for each in larger if each]
                others += [Guess(size, 2), Guess(2 * size, 2 * size)]
                seconds = (self._call(each, is_signed=True) for each in others[: 99 * (count - 1)])
                return list(filter(None, [first, next(filter(None, seconds), None)]))
        return self._refusals[:1] or [Tried(self.entry.name, [], untried=self._rejection)]

    def _first_guesses(self) -> Iterator[Guess]:
        yield from map(Guess, _SIZES)
        sizes = list(dict.fromkeys(self._hints))[:_MOST_HINTS]
        # The axis that a message is about may have been shortened by strides.
        yield from (Guess(size * stride) for stride in (1, 2, 4, 16) for size in sizes)
        yield from map(Guess, _RARE_SIZES)
        yield from (Guess(size, batch=size) for size in (*_SIZES, *_RARE_SIZES, *sizes))

    def _call(self, guess: Guess, *, is_signed: bool) -> Tried | None:
        try:
            shapes = plan_call(self.module, self.workload, guess).shapes
            if shapes in self._seen or (self._seen and sum(map(prod, shapes)) > _MOST_ELEMENTS):
                return None
            self._seen.add(shapes)
            call = self._varied(prepare_call(self.module, self.workload, guess), is_signed)
            send(REFERENCE)
            inputs = language.source_inputs(call.function, call.arrays, call.context)
            expected = language.as_results(call.function, call.shapes, self.original.run(inputs))
            random = self.original.random_outputs()
        except (InputError, RejectedError) as error:
            runtime = self.original.source.frontend.reference
            self._rejection = f"{runtime} takes none of the generated inputs ({error})"
            self._hints += map(int, re.findall(r"(?<![\w.:])[1-9]\d{0,4}\b", str(error)))
            return None
        send(MODULE)
        tried = Tried(self.entry.name, inputs, left_out=next(iter(random.values()), ""))
        try:
            actual = self.entry.run(call.arrays)
        except InputError as error:
            failure = str(error).partition("failed: ")[2].rstrip(".")
            # Generated values can contradict each other in a way that only the module notices.
            if ABOUT_VALUES in failure:
                self._rejection = f"the module takes none of the generated inputs ({failure})"
            else:
                self._refusals.append(replace(tried, failure=failure))
            return None
        except ToolError as error:
            if "RESOURCE_EXHAUSTED" in str(error):
                raise UnverifiableError("there is not enough memory to run it") from None
            return replace(tried, failure=str(error).partition("failed: ")[2])
        kept = [number for number in range(len(expected)) if number not in random]
        names = [f"output {self.entry.outputs[number].name!r}" for number in kept]
        actual, expected = ([each[number] for number in kept] for each in (actual, expected))
        return replace(tried, comparison=compare_outputs(actual, expected, self.tolerance, names))

    def _varied(self, call: Invocation, is_signed: bool) -> Invocation:
        """Generated floats are positive and bytes are 0 or 1, which would leave much untried."""
        arrays, random = [], np.random.default_rng(0)
        for array, port, info in zip(
            call.arrays, call.function.inputs, self.entry.inputs, strict=True
        ):
            dtype = info.dtype or array.dtype
            is_free = (
                not roles.role_of(port) and not port.limit and not re.search("mask", port.name)
            )
            if is_free and dtype.kind in "iu" and dtype.itemsize <= 2:
                array = random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, array.shape)
            elif is_free and is_signed and dtype.kind == "f" and array.ndim > 1:
                array = array * 2 - 1
            arrays.append(np.asarray(array).astype(dtype))
        return replace(call, arrays=tuple(arrays))


def run_cut(path: Path, inputs: Sequence[Array]) -> list[Array]:
    """Returns the results of a module that was cut into segments."""
    return open_module(path, 1, None, (), "").run(inputs)


def moves_by(source: Source, tried: Tried) -> float:
    """Returns how far the reference's outputs move if its float inputs are rounded otherwise."""
    original, random = load_original(source, tried.function), np.random.default_rng(0)
    shaken = [
        np.asarray(x * (1 + np.finfo(x.dtype).eps * random.choice([-2, 2], x.shape)), x.dtype)
        if x.dtype.kind == "f"
        else x
        for x in tried.inputs
    ]
    with suppress(RejectedError):
        error = compare_outputs(original.run(shaken), original.run(tried.inputs), 0).error
        return float("inf") if error is None else error
    return float("inf")
