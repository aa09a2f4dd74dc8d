"""Which of a build's workloads a budget is held against.

Scratch and state depend on a call's sizes. A figure for sizes that nobody chose, or for other sizes
than those asked for, would let a budget pass that the real call exceeds.
"""

from dataclasses import replace

from hoistcheck.artifacts.records import Function
from hoistcheck.reporting.model.differences import Side
from hoistcheck.reporting.model.records import BuildReport
from hoistcheck.runtime.inputs import asked_sizes, require_dims
from hoistcheck.runtime.options import RunOptions, Workload
from hoistcheck.runtime.records import WorkloadReport
from hoistcheck.runtime.workloads import asked_workloads
from hoistcheck.support.errors import InputError


def workloads_of(build: BuildReport) -> tuple[WorkloadReport, ...]:
    """Returns a build's workloads. One that was neither run nor estimated gets an empty one."""
    return build.workloads or (WorkloadReport(name="", function=""),)


def require_sizes(label: str, workload: WorkloadReport, budget: str) -> None:
    """Refuses a workload whose dynamic sizes took a default."""
    if workload.assumed_sizes:
        raise InputError(
            f"{label} has dynamic sizes that were given no value, so {budget} cannot be checked. "
            "Measure it with --dim, --shape, --dynamic-size or --workload."
        )


def narrowed(side: Side, options: RunOptions) -> Side:
    """Returns a saved build with the workloads that `options` ask for, which it must have."""
    saved = workloads_of(side.build)
    chosen: dict[int, WorkloadReport] = {}
    for given in asked_workloads(options):
        # What --dim fixed when the report was made is no longer a dimension.
        dims = given.dims.items()
        open_dims = {n: s for n, s in dims if f"--dim={n}={s}" not in side.report.arguments}
        asked = replace(given, dims=open_dims)
        if asked.function and saved[0].function:
            pool = [each for each in saved if each.function == asked.function]
            if not pool:
                raise _lacks(side, f"function {asked.function!r}", saved)
        else:
            pool = list(saved)
        if not _gives_sizes(asked):
            chosen |= {id(each): each for each in pool}
        else:
            require_dims([_function(each) for each in saved], asked, side.label)
            for function in dict.fromkeys(each.function for each in pool):
                own = [each for each in pool if each.function == function]
                found = {id(e): match for e in own if (match := _matched(side, e, asked))}
                if not found:
                    raise _lacks(side, "those sizes", tuple(own))
                chosen |= found
    return replace(side, build=replace(side.build, workloads=tuple(chosen.values())))


def counterpart(baseline: Side, workload: WorkloadReport) -> WorkloadReport:
    """Returns the same call in a baseline. A new entry point is held to the largest there."""
    saved = workloads_of(baseline.build)
    own = [each for each in saved if each.function == workload.function]
    if same := [each for each in own if each.inputs == workload.inputs]:
        return same[0]
    # A model whose inputs have changed is the very thing that a baseline is for.
    if own and workload.ports and _declared(own[0]) == _declared(workload):
        raise _lacks(baseline, f"the sizes of {_call(workload)}", tuple(own))
    return max(own or saved, key=lambda each: each.scratch_bytes or 0)


def _gives_sizes(asked: Workload) -> bool:
    sized = asked.inputs or asked.shapes or asked.dims or asked.step
    return bool(sized) or asked.dynamic_size is not None


def _matched(side: Side, saved: WorkloadReport, asked: Workload) -> WorkloadReport | None:
    """Returns `saved` if each size that is asked for is its own."""
    if not saved.function:
        return None  # Nothing is known of its call.
    sizes = asked_sizes(_function(saved), asked, f"{saved.function} in {side.label}")
    for wanted, text in zip(sizes.shapes, saved.inputs, strict=True):
        found = [int(word) for word in text.split("x") if word.isdecimal()]
        if any(size not in (None, have) for size, have in zip(wanted, found, strict=False)):
            return None
    return replace(saved, assumed_sizes=saved.assumed_sizes and not sizes.complete)


def _function(saved: WorkloadReport) -> Function:
    return Function(saved.function, saved.ports, (), False, saved.max_context)


def _declared(workload: WorkloadReport) -> list[str]:
    return [port.type for port in workload.ports]


def _call(workload: WorkloadReport) -> str:
    if not workload.function:
        return "a call that it does not describe"
    more = ", ..." if len(workload.inputs) > 3 else ""
    return f"{workload.function}({', '.join(workload.inputs[:3])}{more})"


def _lacks(side: Side, what: str, saved: tuple[WorkloadReport, ...]) -> InputError:
    calls = " and ".join(map(_call, saved[:4]))
    return InputError(
        f"{side.label} was not measured with {what}, but as {calls}. "
        "Save the report again with the same options."
    )
