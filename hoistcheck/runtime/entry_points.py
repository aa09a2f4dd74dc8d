"""What a worker does to time many entry points that take no arguments.

They are called in turns, once a round. So the machine's drift affects all alike, and each finds its
weight about as cold as a layer does in a whole model.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from time import perf_counter

from hoistcheck.artifacts.records import ArchiveFile
from hoistcheck.calling.program import Devices, Program

Times = dict[tuple[str, str], list[float]]
"""The seconds of each call, by module and entry point."""

_FIRST_ROUNDS = 2
_MOST_ROUNDS = 200
_HOPELESS = 1.5
_HOPELESS_AT_ONCE = 10
_LONG_SECONDS = 0.02
"""A first call that takes this long is not mostly page faults and cold caches."""


def run(
    modules: Mapping[str, Sequence[str]],
    drivers: Sequence[str],
    archives: Sequence[ArchiveFile],
    rounds: int,
    seconds: float,
) -> Times:
    """Times the entry points of each module file. `drivers` has one for each device."""
    devices = Devices(drivers)
    parameters = devices.parameters(archives)
    calls = {}
    for path, names in modules.items():
        program = Program(devices, path, parameters)
        for name in names:
            calls[path, name] = partial(program.call, program.lookup(name), ())
    return time_in_turns(calls, rounds, seconds)


def time_in_turns(
    calls: Mapping[tuple[str, str], Callable[[], object]],
    rounds: int,
    seconds: float,
    clock: Callable[[], float] = perf_counter,
) -> Times:
    """Goes on for at least `rounds` and `seconds`. Entry points of one name are rivals.

    One that is far behind a rival after the first rounds is not called again. A first call only
    warms up, unless it is long and hopeless.
    """
    times: Times = {key: [] for key in calls}

    def one_round(keys: Sequence[tuple[str, str]]) -> None:
        for key in keys:
            start = clock()
            calls[key]()
            times[key].append(clock() - start)

    def within(factor: float) -> list[tuple[str, str]]:
        fastest = {name: min(min(times[k]) for k in times if k[1] == name) for _, name in calls}
        return [key for key in calls if min(times[key]) <= factor * fastest[key[1]]]

    one_round(list(calls))
    hopeful = within(_HOPELESS_AT_ONCE)
    warm = [key for key in calls if key in hopeful or times[key][0] < _LONG_SECONDS]
    times |= {key: [] for key in warm}
    for _ in range(_FIRST_ROUNDS):
        one_round(warm)
    close = within(_HOPELESS)
    end = clock() + seconds
    for number in range(_FIRST_ROUNDS, _MOST_ROUNDS):
        if number >= rounds and clock() >= end:
            break
        one_round(close)
    return times
