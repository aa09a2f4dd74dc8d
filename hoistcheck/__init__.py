"""Keeps quantized weights compact when IREE compiles them, and measures the result.

These names are the public API. Each is imported on first use, so that the command line starts
quickly.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hoistcheck.version import __version__

if TYPE_CHECKING:
    from hoistcheck.analysis.records import Candidate, Placement
    from hoistcheck.api import analyze, compile, measure, report, tune
    from hoistcheck.artifacts.records import ParameterFile
    from hoistcheck.calling.entry_point import EntryPoint
    from hoistcheck.calling.module import Module, load
    from hoistcheck.calling.sequence import Sequence
    from hoistcheck.calling.tensors import TensorInfo
    from hoistcheck.frontend.options import OnnxOptions
    from hoistcheck.policy.loading import load_policy
    from hoistcheck.policy.model import Override, Policy
    from hoistcheck.policy.plan import Plan
    from hoistcheck.policy.rules import Rule, Verdict
    from hoistcheck.reporting.model.records import Report
    from hoistcheck.runtime.options import Input, RunOptions, Workload
    from hoistcheck.support.errors import CheckError, HoistcheckError, InputError, ToolError
    from hoistcheck.tuning.options import Limits, TuneOptions
    from hoistcheck.tuning.records import Tuning

__all__ = [
    "Candidate",
    "CheckError",
    "EntryPoint",
    "HoistcheckError",
    "Input",
    "InputError",
    "Limits",
    "Module",
    "OnnxOptions",
    "Override",
    "ParameterFile",
    "Placement",
    "Plan",
    "Policy",
    "Report",
    "Rule",
    "RunOptions",
    "Sequence",
    "TensorInfo",
    "ToolError",
    "TuneOptions",
    "Tuning",
    "Verdict",
    "Workload",
    "__version__",
    "analyze",
    "compile",
    "load",
    "load_policy",
    "measure",
    "report",
    "tune",
]

_HOMES = {
    "analysis.records": ("Candidate", "Placement"),
    "api": ("analyze", "compile", "measure", "report", "tune"),
    "support.errors": ("CheckError", "HoistcheckError", "InputError", "ToolError"),
    "runtime.options": ("Input", "RunOptions", "Workload"),
    "artifacts.records": ("ParameterFile",),
    "calling.entry_point": ("EntryPoint",),
    "calling.module": ("Module", "load"),
    "calling.sequence": ("Sequence",),
    "calling.tensors": ("TensorInfo",),
    "frontend.options": ("OnnxOptions",),
    "policy.loading": ("load_policy",),
    "policy.model": ("Override", "Policy"),
    "policy.plan": ("Plan",),
    "policy.rules": ("Rule", "Verdict"),
    "reporting.model.records": ("Report",),
    "tuning.options": ("Limits", "TuneOptions"),
    "tuning.records": ("Tuning",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for home, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{home}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
