"""Adds to each build how its outputs compare with the first's, and with the source's."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from hoistcheck.frontend.base import Source
from hoistcheck.reporting.model.records import BuildReport
from hoistcheck.runtime import language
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
    _log.info("running %s in %s", source.label, source.frontend.reference)
    inputs = language.source_inputs(call.function, call.arrays, call.context)
    outputs = source.frontend.run_reference(source, inputs, call.function.name)
    return language.as_results(call.function, call.shapes, outputs)
