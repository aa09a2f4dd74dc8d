"""The calls that builds were measured on, lined up so that every view names them alike."""

from collections.abc import Sequence
from dataclasses import dataclass

from hoistcheck.runtime.records import Measurement, WorkloadReport

_LABELS = {"call": "latency", "prompt": "first token", "decode": "each next token"}


@dataclass(frozen=True)
class Call:
    """One workload, under each build."""

    name: str
    """Empty for the one plain call of most models, whose figures are the builds' own."""
    label: str
    """What its time is called."""
    runs: Sequence[Measurement | WorkloadReport | None]


def side_by_side(builds: Sequence[Measurement]) -> list[Call]:
    """Returns the first build's workloads, each with its match in every build."""
    workloads = builds[0].workloads
    if len(workloads) < 2 and all(each.kind == "call" for each in workloads):
        return [Call("", _LABELS["call"], builds)]
    return [
        Call(each.name, _LABELS[each.kind], [_workload(build, number) for build in builds])
        for number, each in enumerate(workloads)
    ]


def _workload(build: Measurement, number: int) -> WorkloadReport | None:
    return build.workloads[number] if number < len(build.workloads) else None
