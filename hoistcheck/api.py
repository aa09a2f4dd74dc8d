"""The functions behind the commands.

Each raises `InputError` for a file or an argument that cannot be used, and `ToolError` if the
compiler, the runtime or the system fails. Progress and warnings go to the `hoistcheck` logger.
"""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from hoistcheck.frontend.options import OnnxOptions
from hoistcheck.pipeline.building import Build, build
from hoistcheck.pipeline.several_cpus import open_for_cpus
from hoistcheck.pipeline.workspace import open_workspace
from hoistcheck.policy.loading import load_policy
from hoistcheck.policy.model import Policy
from hoistcheck.policy.plan import Plan
from hoistcheck.reporting.model.records import Report
from hoistcheck.reporting.model.settings import DEFAULT_POLICIES
from hoistcheck.runtime.options import RunOptions, claim_inputs
from hoistcheck.runtime.records import Measurement
from hoistcheck.support import claims
from hoistcheck.tuning.options import Limits, TuneOptions
from hoistcheck.tuning.records import Tuning

PathLike = str | os.PathLike[str]

_log = logging.getLogger(__name__)


@claims.tracking()
def analyze(
    model: PathLike,
    policy: PathLike | Policy = "compact",
    *,
    flags: Sequence[str] = (),
    onnx: OnnxOptions | None = None,
    as_is: bool = False,
) -> Plan:
    """Returns a model's candidates, with what stock IREE and a policy do with each.

    Args:
        model: An MLIR, ONNX, TFLite or GGUF file.
        policy: A built-in policy's name, the path of a TOML file, or a `Policy`.
        flags: For iree-compile. If they and the model name no target, it is this host's CPU.
        onnx: How the model is imported, such as the sizes of its dynamic dimensions.
        as_is: Judge the IR as given, against one run of IREE's hoisting pass.

    Returns:
        The plan. Its `entries` hold each candidate and the decision on it.
    """
    from hoistcheck.pipeline.planning import plan_model

    loaded = load_policy(policy)
    with open_workspace(model, flags, onnx, policy=loaded) as workspace:
        return plan_model(workspace, loaded, as_is=as_is)


@claims.tracking()
def compile(
    model: PathLike,
    output: PathLike,
    policy: PathLike | Policy = "compact",
    *,
    cpus: Sequence[str] = (),
    flags: Sequence[str] = (),
    onnx: OnnxOptions | None = None,
    verify: bool = True,
) -> Build:
    """Compiles a model under a policy.

    Args:
        model: An MLIR, ONNX, TFLite or GGUF file.
        output: The .vmfb to write. It changes only if the whole compilation succeeds.
        policy: A built-in policy's name, the path of a TOML file, or a `Policy`.
        cpus: The target CPUs by name. For several, one module has code for each.
        flags: For iree-compile. If they and the model name no target, it is this host's CPU.
        onnx: How the model is imported, such as the sizes of its dynamic dimensions.
        verify: Whether to run an ONNX or TFLite module beside its source before it is written.

    Returns:
        The `output` path, the `flags` that iree-compile was given, the `plan`, and the
        `verification`. Under `stock` the compiler runs unchanged, and `plan` is None.

    Raises:
        CheckError: The compiled module does not keep what the plan said, or disagrees with its
            source.
    """
    claims.writes(Path(output), "the output")
    loaded = load_policy(policy)
    with open_for_cpus(model, cpus, flags, onnx, policy=loaded) as workspace:
        result = build(workspace, loaded, Path(output), verify=verify)
    if result.verification:
        _log.info("%s", result.verification.summary)
    return replace(result, ir=None)


def measure(module: PathLike, options: RunOptions | None = None) -> Measurement:
    """Measures the file, memory and latency of a compiled module, in fresh processes.

    Args:
        module: Any .vmfb, whether or not hoistcheck compiled it.
        options: What to call, with what, and for how long. By default each entry point is called
            with generated inputs.

    Returns:
        Sizes in bytes and times in seconds, under the keys of `hoistcheck measure --json`. For a
        module that cannot run here, the figures that need a run are None, and `notes` says why.
    """
    from hoistcheck.runtime.measuring import measure_module

    return measure_module(Path(module), options)


@claims.tracking()
def report(
    model: PathLike,
    policies: Sequence[PathLike | Policy] = DEFAULT_POLICIES,
    *,
    cpus: Sequence[str] = (),
    flags: Sequence[str] = (),
    onnx: OnnxOptions | None = None,
    options: RunOptions | None = None,
    tolerance: float | None = None,
    reference: bool = False,
    run: bool = True,
    profile: bool = False,
) -> Report:
    """Compiles, verifies and measures policies side by side, and accounts for every byte.

    Args:
        model: An MLIR, ONNX, TFLite or GGUF file.
        policies: Names, paths or `Policy` objects. The first is the reference for the others.
        cpus: The target CPUs by name. For several, one module has code for each.
        flags: For iree-compile. If they and the model name no target, it is this host's CPU.
        onnx: How the model is imported, such as the sizes of its dynamic dimensions.
        options: What to call, with what, and for how long.
        tolerance: How far an output may differ, as a share of its largest value. By default it
            follows from the coarsest type to which a call rounds.
        reference: Also compare outputs with onnxruntime's for ONNX, or LiteRT's for TFLite.
        run: Whether to run the modules. Without it, or for another target, memory is estimated
            from the compiler's IR.
        profile: Also give each build's time and scratch by layer.

    Returns:
        A build for each policy. Outputs that differ raise no error: `passed` is then false.
    """
    from hoistcheck.reporting.model.build_report import make_report

    options = options or RunOptions()
    claim_inputs(options)
    several = [policies] if isinstance(policies, str | os.PathLike | Policy) else policies
    loaded = [load_policy(policy) for policy in several]
    with open_for_cpus(model, cpus, flags, onnx) as workspace:
        return make_report(
            workspace,
            loaded,
            options,
            arguments=onnx.as_arguments() if onnx else (),
            tolerance=tolerance,
            reference=reference,
            run=run,
            profile=profile,
        )


@claims.tracking()
def tune(
    model: PathLike,
    output: PathLike | None = None,
    limits: Limits | None = None,
    *,
    flags: Sequence[str] = (),
    onnx: OnnxOptions | None = None,
    options: RunOptions | None = None,
    search: TuneOptions | None = None,
    policy: PathLike | None = None,
) -> Tuning:
    """Finds the fastest policy within some limits by measuring, and writes it to `output`.

    Args:
        model: An MLIR, ONNX, TFLite or GGUF file.
        output: The policy file to write, if any.
        limits: On sizes and latency. With none, the result's `front` is the Pareto front.
        flags: For iree-compile. If they and the model name no target, it is this host's CPU.
        onnx: How the model is imported, such as the sizes of its dynamic dimensions.
        options: What to call, with what, and for how long.
        search: How many trials to make, and where. A run resumes only if it names a log.
        policy: The policy to start from, by its name or its file. By default `compact`.

    Returns:
        Every trial. If none fits, nothing is written, `winner` is None and `nearest` comes closest.
    """
    from hoistcheck.tuning.tuner import tune_model
    from hoistcheck.tuning.views.policy_file import write_policy

    search, path = search or TuneOptions(), None if output is None else Path(output)
    options = options or RunOptions()
    claims.writes(path, "the output")
    claims.writes(Path(search.log) if search.log else None, "the trial log")
    claim_inputs(options)
    arguments = onnx.as_arguments() if onnx else ()
    with open_workspace(model, flags, onnx) as workspace:
        tuning = tune_model(workspace, limits or Limits(), search, options, arguments, start=policy)
    if path and tuning.winner:
        write_policy(tuning, path)
    return tuning
