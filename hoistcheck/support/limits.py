"""The time and memory after which a process that compiles or reads a model counts as a runaway.

Both grow with the model. Its first megabytes may all be graph, which costs a compiler far more for
each byte than weights do. A large graph also keeps every core busy, each with memory of its own.
"""

import math
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from hoistcheck.support import claims
from hoistcheck.support.errors import InputError
from hoistcheck.support.processes import Finished
from hoistcheck.support.units import format_size, parse_duration, parse_size

TIME_VARIABLE = "HOISTCHECK_TIME_LIMIT"
MEMORY_VARIABLE = "HOISTCHECK_MEMORY_LIMIT"

_LARGEST_GRAPH = 4_000_000
_LEAST_SECONDS, _SECONDS_PER_GRAPH_BYTE, _SECONDS_PER_BYTE = 120, 1e-3, 5e-6
_LEAST_MEMORY, _MEMORY_PER_GRAPH_BYTE, _MEMORY_PER_BYTE = 700_000_000, 3000, 64
_MEMORY_PER_CORE, _GRAPH_PER_CORE = 64_000_000, 4000


@dataclass(frozen=True)
class ProcessLimits:
    """What one process may take. None is no limit."""

    seconds: float | None
    memory_bytes: int | None

    def excess(self, ended: Finished) -> str | None:
        """Says which limit stopped a process, if one did, and how to raise it."""
        if ended.out_of_memory:
            amount = f"{format_size(self.memory_bytes or 0)} of memory"
            return f"it took over {amount}. If the model needs more, set {MEMORY_VARIABLE}"
        if ended.timed_out:
            amount = f"{self.seconds or 0:,g} s"
            return f"it ran for over {amount}. If the model needs longer, set {TIME_VARIABLE}"
        return None


def limits_for(files: Iterable[Path]) -> ProcessLimits:
    """Returns the limits that the environment sets, or else those for work on these files.

    The command's model counts instead, with its external data, if that is larger.
    """
    given = sum(path.stat().st_size for path in files if path.is_file())
    model_bytes = max(given, claims.input_bytes(claims.MODEL, claims.MODEL_DATA))
    graph = min(model_bytes, _LARGEST_GRAPH)
    seconds = _LEAST_SECONDS + _SECONDS_PER_GRAPH_BYTE * graph + _SECONDS_PER_BYTE * model_bytes
    memory = _LEAST_MEMORY + _MEMORY_PER_GRAPH_BYTE * graph + _MEMORY_PER_BYTE * model_bytes
    memory += _MEMORY_PER_CORE * min(os.cpu_count() or 1, graph // _GRAPH_PER_CORE)
    return ProcessLimits(
        _set_by(TIME_VARIABLE, lambda text: parse_duration(text, "s"), math.ceil(seconds)) or None,
        int(_set_by(MEMORY_VARIABLE, parse_size, memory)) or None,
    )


def _set_by(variable: str, parse: Callable[[str], float], default: float) -> float:
    try:
        return parse(text) if (text := os.environ.get(variable)) else default
    except ValueError as error:
        raise InputError(f"{variable}: {error}.") from None
