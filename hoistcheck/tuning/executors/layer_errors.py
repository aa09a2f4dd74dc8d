"""Measures how far each layer moves the outputs if it alone rounds its input to 8 bits.

One module serves them all. Its layers multiply in floats, and each rounds its input only if a
parameter, its switch, says so. So a layer costs one more call, and no compilation.
"""

import json
import logging
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from hoistcheck.codegen.rounding import SWITCH_FLOATS, SWITCH_SCOPE
from hoistcheck.methods.settings import Activations
from hoistcheck.policy.model import Policy
from hoistcheck.runtime.measuring import Outcome, Subject, measure_side_by_side
from hoistcheck.runtime.options import ParameterFile, RunOptions
from hoistcheck.toolchain.flags import ARCHIVE_OUTPUTS
from hoistcheck.tuning.executors.builder import Builder
from hoistcheck.tuning.executors.jobs import MODULE, Compile
from hoistcheck.verify.outputs import compare_outputs

Member = tuple[str, ...]
"""The candidates of one layer."""

_log = logging.getLogger(__name__)
_AT_A_TIME = 8
_ALIGNMENT = 64


def measure_errors(
    builder: Builder, base: Policy, members: Sequence[Member], options: RunOptions
) -> list[float | None]:
    """Returns each layer's error, or None if no tolerance would let it pass."""
    _log.info("measuring the error of rounding each of %d layers", len(members))
    lowered = builder.lowered(base)
    folder = builder.folder(builder.key(lowered.flags, "switches"))
    policy = Policy(name=base.name, rules=base.rules, activations=Activations.INT8, simulates=True)
    job = Compile(**vars(lowered), policy=policy)
    builder.do_here(replace(job, flags=job.flags.without(*ARCHIVE_OUTPUTS)), folder)
    keys = [each.id for each in builder.survey(base.flags).analysis.candidates]

    def run(chosen: Sequence[Member]) -> list[Outcome]:
        builder.check_deadline()
        paths = (folder / f"{number}.safetensors" for number in range(len(chosen)))
        files = (_switches(path, keys, on) for path, on in zip(paths, chosen, strict=True))
        subjects = [Subject(folder / MODULE, [file], base.name) for file in files]
        once = replace(options, rounds=1, sample_seconds=0)
        return measure_side_by_side(subjects, once, outputs=True)

    exact, errors, waiting = run([()])[0].outputs or (), [], iter(members)
    while batch := list(islice(waiting, _AT_A_TIME)):
        errors += [compare_outputs(each.outputs or (), exact, 0).error for each in run(batch)]
    return errors


def _switches(path: Path, keys: Sequence[str], on: Collection[str]) -> ParameterFile:
    """Writes a safetensors file."""
    keys = list(dict.fromkeys(keys))
    data = np.repeat(np.array([key in on for key in keys], "<f4"), SWITCH_FLOATS)
    size = SWITCH_FLOATS * data.itemsize
    index = {
        key: {"dtype": "F32", "shape": [SWITCH_FLOATS], "data_offsets": [n * size, (n + 1) * size]}
        for n, key in enumerate(keys)
    }
    text = json.dumps(index).encode()
    text += b" " * (-(len(text) + 8) % _ALIGNMENT)
    path.write_bytes(len(text).to_bytes(8, "little") + text + data.tobytes())
    return ParameterFile(path, SWITCH_SCOPE)
