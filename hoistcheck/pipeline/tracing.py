"""Finds the first node that a module gets wrong on the reference's own values."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hoistcheck.frontend.base import Source
from hoistcheck.frontend.originals import Array, Behaviour, Dataflow, RejectedError, load_original
from hoistcheck.pipeline import trying
from hoistcheck.pipeline.trying import Tried, UnverifiableError
from hoistcheck.pipeline.workspace import Workspace
from hoistcheck.policy.model import Policy
from hoistcheck.support.isolation import call_isolated
from hoistcheck.toolchain.flags import Stage
from hoistcheck.toolchain.side_files import without_outputs
from hoistcheck.verify import segments
from hoistcheck.verify.segments import Segment

Compile = Callable[[Workspace, Policy, Path], object]

_ROUNDED_ACTIVATIONS = 0.06
_FLIPPING = (Behaviour.ROUNDS, Behaviour.JUMPS, Behaviour.HIDES, Behaviour.RANDOM)
_GROSS = 0.1
"""Without a step that can flip, right layers do not add up to this share of the largest value."""
_TIMES_NOISE = 3
_AMPLIFICATION = 1000
"""Rounding in every layer may move the outputs this many times as far as rounding the inputs."""


@dataclass
class Tracer:
    """Compiles the model again, cut into segments that each get the reference's values."""

    workspace: Workspace
    policy: Policy
    compile: Compile
    tried: Tried
    rounds: bool
    """Whether the module or the reference rounds activations that the model does not."""

    def fault(self) -> str | None:
        """Says where the module goes wrong, or None if rounding and ties explain its outputs."""
        self._flow, self._values = self._call(_record, self.tried, None)
        cuts = [key for key in segments.natural_cuts(self._flow) if key in self._values]
        if not (found := self._first_wrong(cuts, cuts, self.policy)):
            return self._unexplained()
        segment, how = found
        if hiding := next((s for s in segment.steps if s.behaviour is Behaviour.HIDES), None):
            raise UnverifiableError(
                f"its outputs differ, maybe by rounding in node {hiding.name!r}"
            )
        if len(segment.steps) > 1:
            made = [key for step in segment.steps for key in step.outputs]
            self._values |= self._call(_record, self.tried, made)[1]
            inner = self._values.keys() & made
            order = list(segments.computed_values(self._flow))
            every, own = (
                [key for key in order if key in keys] for keys in ({*cuts, *inner}, inner)
            )
            # An override has to match a weight, and the rest of the model is left out.
            plain = replace(self.policy, overrides=())
            segment, how = self._first_wrong(every, own, plain) or found
        first, last = segment.steps[0].name, segment.steps[-1].name
        operator = self.workspace.source.operators.get(last)
        node = f"node {last!r}" + (f" ({operator})" if operator else "")
        node += f", compiled together with those from {first!r} on," if first != last else ""
        return f"{node} is the first that is wrong: {how}"

    def is_noise(self) -> bool:
        """Do inputs that are rounded otherwise move the reference far, or about this far?"""
        assert self.tried.comparison
        error = self.tried.comparison.error
        noise: float = self._call(trying.moves_by, self.tried)
        return noise > _GROSS or (error is not None and error < _TIMES_NOISE * noise)

    def _first_wrong(
        self, cuts: Sequence[str], wanted: Sequence[str], policy: Policy
    ) -> tuple[Segment, str] | None:
        workspace, source = self.workspace, self.workspace.source
        parts = [each for each in segments.segments(self._flow, cuts) if each.key in wanted]
        if not parts:
            return None
        folder = Path(tempfile.mkdtemp(dir=workspace.folder, prefix="segments-"))
        fed = {key: self._values[key] for key in cuts}
        self._call(_import_cut, self.tried.function, fed, list(wanted), folder / "cut.mlirbc")
        cut = replace(
            source, path=folder / "cut.mlirbc", label=f"{source.label} in segments", operators={}
        )
        flags = without_outputs(workspace.flags.for_stage(Stage.OBSERVE))
        self.compile(Workspace(cut, flags, workspace.compiler, folder), policy, folder / "cut.vmfb")
        inputs = [*self.tried.inputs, *fed.values()]
        results = call_isolated(
            f"{trying.__name__}:run_cut", (folder / "cut.vmfb", inputs), source.label, "IREE"
        )
        least = _ROUNDED_ACTIVATIONS if self.rounds else 0
        faults = (
            (part, segments.fault(part, result, self._values, least))
            for part, result in zip(parts, results, strict=True)
        )
        return next(((part, how) for part, how in faults if how), None)

    def _unexplained(self) -> str | None:
        assert self.tried.comparison
        error = self.tried.comparison.error
        steps = segments.computed_values(self._flow).values()
        can_flip = any(step.behaviour in _FLIPPING for step in steps)
        if can_flip or self.rounds or error is None or error < _GROSS:
            return None
        if error < _AMPLIFICATION * self._call(trying.moves_by, self.tried):
            return None
        return "each layer is right by itself, so the fault is in how they are put together"

    def _call(self, function: Callable[..., Any], *arguments: object) -> Any:
        source = self.workspace.source
        job = f"{function.__module__}:{function.__name__}"
        return call_isolated(
            job, (source, *arguments), source.label, str(source.frontend.reference)
        )


def _record(
    source: Source, tried: Tried, keys: Sequence[str] | None
) -> tuple[Dataflow, dict[str, Array]]:
    """By default only the values at the cuts are kept. All of them could take gigabytes."""
    original = load_original(source, tried.function)
    flow = original.dataflow()
    try:
        values = original.values(tried.inputs, keys or segments.natural_cuts(flow))
    except RejectedError as error:
        raise UnverifiableError(
            f"its outputs differ, and its layers' values cannot be had ({error})"
        ) from None
    return flow, values | dict(zip(flow.inputs, tried.inputs, strict=True))


def _import_cut(
    source: Source, function: str, fed: Mapping[str, Array], wanted: Sequence[str], output: Path
) -> None:
    load_original(source, function).import_cut(fed, wanted, output)
