"""Which calls a run measures: those that it is given, or else one for each entry point."""

from collections.abc import Iterator, Sequence
from dataclasses import fields, replace

from hoistcheck.artifacts.module import CompiledModule
from hoistcheck.artifacts.records import Function
from hoistcheck.calling import roles
from hoistcheck.calling.roles import Role
from hoistcheck.runtime.inputs import CallPlan, choose_function
from hoistcheck.runtime.options import RunOptions, Workload
from hoistcheck.runtime.records import WorkloadReport

DEFAULT_TOKENS = 16
"""The prompt and the context for a language model that is given no sizes."""


def asked_workloads(options: RunOptions) -> list[Workload]:
    """Returns each of the options' workloads, with what it leaves out taken from the options."""
    shared = Workload(**{field.name: getattr(options, field.name) for field in fields(Workload)})
    return [
        replace(
            own,
            function=own.function or shared.function,
            inputs=own.inputs or shared.inputs,
            shapes={**shared.shapes, **own.shapes},
            dims={**shared.dims, **own.dims},
            dynamic_size=shared.dynamic_size if own.dynamic_size is None else own.dynamic_size,
            prompt=own.prompt if own.step else shared.prompt,
            decode=own.decode if own.step else shared.decode,
            seed=own.seed or shared.seed,
        )
        for own in options.workloads
    ] or [shared]


def list_workloads(module: CompiledModule, options: RunOptions) -> list[Workload]:
    """Returns the calls to measure, each with its function and a name."""
    several = len(module.entry_points) > 1
    found = []
    for asked in asked_workloads(options):
        for function in _functions(module, asked):
            for workload in _steps(function, asked):
                dims = (f"{name}={size}" for name, size in workload.dims.items())
                name = workload.name or workload.step or ",".join(dims)
                if not name or (several and not (asked.name and asked.function)):
                    name = f"{function.name} {name}".strip()
                found.append(replace(workload, function=function.name, name=name))
    return found


def describe_workload(options: RunOptions, workload: Workload, plan: CallPlan) -> WorkloadReport:
    """Returns the record of one of `list_workloads`, before anything has been measured."""
    steps = {asked.step for asked in asked_workloads(options)}
    return WorkloadReport(
        name=workload.name or plan.function.name,
        function=plan.function.name,
        kind="prompt" if workload.prompt else "decode" if workload.step else "call",
        inputs=tuple(port.type for port in plan.ports),
        assumed_sizes=plan.assumed_sizes or workload.step not in steps,
        state_bytes=plan.state_bytes,
        ports=plan.function.inputs,
        max_context=plan.function.max_context,
    )


def notes_on(report: WorkloadReport, plan: CallPlan) -> list[str]:
    """Returns what a reader should know of the choices that were made for a workload."""
    notes = list(plan.notes)
    if report.assumed_sizes and not plan.assumed_sizes:
        notes.append("The lengths are defaults. Set them with --workload prompt=N and decode=M.")
    return notes


def is_implied(options: RunOptions, workload: Workload) -> bool:
    """Is this an entry point that is measured only because the user named none?"""
    return not options.workloads and not options.function and workload.function != "main"


def _functions(module: CompiledModule, asked: Workload) -> Sequence[Function]:
    """Inputs, shapes and tokens describe one function. A workload without them covers all."""
    if asked.function or asked.inputs or asked.shapes or asked.step or not module.functions:
        return [choose_function(module, asked.function)]
    return sorted(module.entry_points, key=lambda function: function.name != "main")


def _steps(function: Function, asked: Workload) -> Iterator[Workload]:
    """A language model that is given no length is timed on a prompt and on a next token.

    Each half of a split decoder serves only one of them.
    """
    found = {port: roles.role_of(port) for port in function.inputs}
    lengths = [
        (port, axis)
        for port, role in found.items()
        for axis in range(len(port.shape))
        if role and role not in roles.ENCODER_ROLES and axis != roles.batch_axis(port)
    ]
    tokens = {port.shape[axis] for port, axis in lengths if axis == roles.token_axis(port)}
    named = {name for port, axis in lengths for name in port.dims[axis : axis + 1]}
    sized = asked.step or asked.inputs or asked.shapes or asked.dynamic_size is not None
    has = set(found.values())
    is_second_half = Role.CROSS_CACHE in has and Role.HAS_CONTEXT not in has
    prompts = tokens == {None} and not is_second_half and has & {Role.CACHE, Role.ENCODER_STATES}
    decodes = Role.CACHE in has and (tokens == {None} or (is_second_half and tokens <= {None, 1}))
    if not (prompts or decodes) or sized or named & asked.dims.keys():
        yield asked
        return
    count = min(DEFAULT_TOKENS, function.max_context or DEFAULT_TOKENS)
    if prompts:
        yield replace(asked, prompt=count, name=None)
    if decodes:
        context = count - 1 if count == function.max_context else count
        yield replace(asked, decode=context, name=None)
