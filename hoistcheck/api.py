"""The functions behind the commands. Each raises a HoistcheckError for an expected failure."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from hoistcheck.frontend.options import OnnxOptions
from hoistcheck.pipeline.building import Build, build
from hoistcheck.pipeline.workspace import open_workspace
from hoistcheck.policy.loading import load_policy
from hoistcheck.policy.model import Policy
from hoistcheck.policy.plan import Plan
from hoistcheck.reporting.model.records import Report
from hoistcheck.reporting.model.settings import DEFAULT_POLICIES
from hoistcheck.runtime.options import RunOptions
from hoistcheck.runtime.records import Measurement
from hoistcheck.support.files import check_outputs
from hoistcheck.tuning.options import Limits, TuneOptions
from hoistcheck.tuning.records import Tuning

PathLike = str | os.PathLike[str]


def analyze(
    model: PathLike,
    policy: PathLike | Policy = "compact",
    *,
    flags: Sequence[str] = (),
    onnx: OnnxOptions | None = None,
    as_is: bool = False,
) -> Plan:
    """Returns a model's candidates, with what stock IREE and a policy do with each.

    `flags` go to iree-compile. If they and the model name no target, it is this host's CPU. With
    `as_is`, the IR is judged as given, against one run of IREE's hoisting pass.
    """
    from hoistcheck.pipeline.planning import plan_model

    loaded = load_policy(policy)
    with open_workspace(model, flags, onnx) as workspace:
        return plan_model(workspace, loaded, as_is=as_is)


def compile(
    model: PathLike,
    output: PathLike,
    policy: PathLike | Policy = "compact",
    *,
    flags: Sequence[str] = (),
    onnx: OnnxOptions | None = None,
) -> Build:
    """Compiles a model under a policy. Raises CheckError if the policy did not hold."""
    loaded = load_policy(policy)
    with open_workspace(model, flags, onnx) as workspace:
        return replace(build(workspace, loaded, Path(output)), ir=None)


def measure(module: PathLike, options: RunOptions | None = None) -> Measurement:
    """Measures the file, memory and latency of a compiled module, in fresh processes."""
    from hoistcheck.runtime.measuring import measure_module

    return measure_module(Path(module), options)


def report(
    model: PathLike,
    policies: Sequence[PathLike | Policy] = DEFAULT_POLICIES,
    *,
    flags: Sequence[str] = (),
    onnx: OnnxOptions | None = None,
    options: RunOptions | None = None,
    tolerance: float | None = None,
    onnxruntime: bool = False,
    reference: bool = False,
    run: bool = True,
    profile: bool = False,
) -> Report:
    """Compiles, verifies and measures policies side by side, and accounts for every byte.

    Outputs are compared with the first policy's, and on request with onnxruntime's; `passed` says
    whether they agree. Without `run`, or for another target, memory is estimated from the IR.
    With `profile`, each build also has its time and scratch by layer.
    """
    from hoistcheck.reporting.model.build_report import make_report

    several = [policies] if isinstance(policies, str | os.PathLike | Policy) else policies
    loaded = [load_policy(policy) for policy in several]
    with open_workspace(model, flags, onnx) as workspace:
        return make_report(
            workspace,
            loaded,
            options or RunOptions(),
            arguments=onnx.as_arguments() if onnx else (),
            tolerance=tolerance,
            onnxruntime=onnxruntime,
            reference=reference,
            run=run,
            profile=profile,
        )


def tune(
    model: PathLike,
    output: PathLike | None = None,
    limits: Limits | None = None,
    *,
    flags: Sequence[str] = (),
    onnx: OnnxOptions | None = None,
    options: RunOptions | None = None,
    search: TuneOptions | None = None,
) -> Tuning:
    """Finds the fastest policy within some limits by measuring, and writes it to `output`.

    If nothing fits, nothing is written, `winner` is None and `nearest` comes closest. With no
    limit, `front` is the Pareto front. A run resumes only if `search` names a log.
    """
    from hoistcheck.tuning.tuner import tune_model
    from hoistcheck.tuning.views.policy_file import write_policy

    search, path = search or TuneOptions(), None if output is None else Path(output)
    check_outputs([path, search.log and Path(search.log)], [Path(model)])
    arguments = onnx.as_arguments() if onnx else ()
    with open_workspace(model, flags, onnx) as workspace:
        tuning = tune_model(
            workspace, limits or Limits(), search, options or RunOptions(), arguments
        )
    if path and tuning.winner:
        write_policy(tuning, path)
    return tuning
