"""Adds to each build how its outputs compare with the first's, and with the source's."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hoistcheck.calling import roles
from hoistcheck.frontend.base import Source
from hoistcheck.reporting.model.records import BuildReport
from hoistcheck.runtime.inputs import Array, Invocation
from hoistcheck.runtime.measuring import Outcome
from hoistcheck.verify.builds import compare_builds
from hoistcheck.verify.records import Agreement

_log = logging.getLogger(__name__)


def with_agreements(
    source: Source,
    builds: Sequence[BuildReport],
    outcomes: Sequence[Outcome],
    tolerance: float,
    reference_tolerance: float | None,
) -> list[BuildReport]:
    """Compares under each workload. With `reference_tolerance`, the source is run as well."""
    ran = {b.policy: o.runs for b, o in zip(builds, outcomes, strict=True) if o.outputs is not None}
    if not ran:
        expected = reference_tolerance is not None or len(builds) > 1
        note = ["No outputs were compared."] if expected else []
        return [replace(build, notes=(*build.notes, *note)) for build in builds]
    found: dict[str, list[Agreement]] = {build.policy: [] for build in builds}
    first = next(iter(ran.values()))
    for index, run in enumerate(first):
        if not run.call:
            continue
        # A build that fails where the first one ran has no outputs, which is a mismatch.
        outputs = {policy: runs[index].outputs or () for policy, runs in ran.items()}
        references = {}
        if reference_tolerance is not None:
            expected_outputs = _run_source(source, run.call)
            references[str(source.frontend.reference)] = expected_outputs, reference_tolerance
        names = source.output_names or _result_names(run.call)
        for policy, agreements in compare_builds(outputs, tolerance, names, references).items():
            name = run.report.name
            found[policy] += (
                replace(each, workload=name, summary=f"{name}: {each.summary}")
                if len(first) > 1
                else each
                for each in agreements
            )
    return [replace(build, outputs=tuple(found[build.policy])) for build in builds]


def _result_names(call: Invocation) -> list[str]:
    names = (port.name for port in call.function.results)
    return [f"output {n}" if name == f"output{n}" else name for n, name in enumerate(names)]


def _run_source(source: Source, call: Invocation) -> list[Array]:
    """The source's cache grows with each call, where one in place has room that is still zero."""
    _log.info("running %s in %s", source.label, source.frontend.reference)
    function, arrays = call.function, list(call.arrays)
    in_place = [
        (index, port)
        for index, port in enumerate(function.inputs)
        if function.max_context and roles.role_of(port) is roles.Role.CACHE
    ]
    for index, port in in_place:
        arrays[index] = arrays[index].take(range(call.context), roles.context_axis(port))
    outputs = list(source.frontend.run_reference(source, arrays, function.name))
    for index, port in in_place:
        if port.updated_by is not None:
            grown = outputs[port.updated_by]
            room = zip(call.shapes[index], grown.shape, strict=True)
            outputs[port.updated_by] = np.pad(grown, [(0, max(a - b, 0)) for a, b in room])
    if function.last_token:
        position = [port.name for port in function.results].index("logits")
        outputs[position] = outputs[position][:, -1:]
    return outputs
