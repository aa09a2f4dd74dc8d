"""Compiles the layers of a model alone. A module holds one variant of each layer."""

import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from hoistcheck.analysis.records import Analysis, Candidate
from hoistcheck.pipeline.building import build
from hoistcheck.pipeline.layer_records import Call, LayerShape
from hoistcheck.policy.loading import load_policy
from hoistcheck.policy.model import Override, Policy
from hoistcheck.policy.planning import scratch_limit
from hoistcheck.toolchain.flags import ARCHIVE_IMPORT, ARCHIVE_OUTPUTS
from hoistcheck.tuning.executors.builder import Builder
from hoistcheck.tuning.executors.cache import digest
from hoistcheck.tuning.executors.jobs import MODULE, STAGE, Job
from hoistcheck.tuning.records import Recipe
from hoistcheck.tuning.search.variants import Probe, describe_layers, has_setting

Modules = dict[Path, list[Probe]]

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Cut(Job):
    """Writes the layers as STAGE, and answers their shapes."""

    analysis: Analysis
    calls: Sequence[Call]

    def do(self, folder: Path) -> list[LayerShape]:
        from hoistcheck.pipeline.layers import cut_layers

        assert self.lowered
        return cut_layers(self.lowered, self.analysis, self.calls, folder / STAGE)


@dataclass(frozen=True, kw_only=True)
class _ForEntryPoint(Override):
    """Matches a layer's weight by where it is and what it is, as cutting changes its id."""

    entry_point: str = ""
    weight: tuple[str, str] = ("", "")

    def matches(self, candidate: Candidate) -> bool:
        in_place = candidate.function == self.entry_point and bool(candidate.uses)
        return in_place and _types(candidate) == self.weight


@dataclass(frozen=True, kw_only=True)
class CompileLayers(Job):
    """Writes MODULE from a source of layers. Answers the probes that were built as asked."""

    policy: Policy
    probes: Sequence[Probe]
    """One for each of the policy's overrides."""

    def do(self, folder: Path) -> list[Probe]:
        from hoistcheck.pipeline.layers import keep_layers

        ir = folder / STAGE
        keep_layers(self.source.path, [probe.entry_point for probe in self.probes], ir)
        job = replace(self, source=replace(self.source, path=ir), converted=ir, lowered=ir)
        with job.workspace(folder, self.flags) as workspace:
            plan = build(workspace, self.policy, folder / MODULE).plan
        ir.unlink()
        assert plan
        return [
            probe
            for probe, override in zip(self.probes, self.policy.overrides, strict=True)
            if any(
                override.matches(e.candidate) and has_setting(e, probe.setting)
                for e in plan.entries
            )
        ]


class LayerBuilder:
    """The layers of one model under one recipe."""

    def __init__(
        self, builder: Builder, recipe: Recipe, calls: Sequence[Call], rounds: bool
    ) -> None:
        self._builder, self._policy = builder, recipe.policy
        self._analysis = builder.survey(recipe.flags).analysis
        lowered = builder.lowered(recipe.policy)
        folder = builder.folder(builder.key(lowered.flags, "layers"))
        cut = Cut(**vars(lowered), analysis=self._analysis, calls=calls)
        shapes: list[LayerShape] = builder.do_here(cut, folder).value
        self._job = Job(
            source=replace(lowered.source, path=folder / STAGE, from_stdin=False),
            flags=lowered.flags.without("compile-from", ARCHIVE_IMPORT, *ARCHIVE_OUTPUTS),
            compiler=lowered.compiler,
        )
        self.layers = describe_layers(self._analysis, self._policy, shapes, rounds)
        by_members = {shape.members: shape for shape in shapes}
        self._shapes = [by_members[layer.members] for layer in self.layers]

    def key(self, number: int, *more: object) -> str:
        """Returns a digest of all that a layer's timings depend on, in whatever model."""
        scratch = max(variant.shared_bytes for variant in self.layers[number].variants)
        return self._builder.flags_key(self._job.flags, self._shapes[number].digest, scratch, more)

    def build(self, numbers: Collection[int]) -> Modules:
        """Compiles all variants of some layers. One that does not compile is left out."""
        modules: Modules = {}
        batches = self._batches(numbers)
        if batches:
            _log.info("compiling %d shapes of layer in up to %d ways", len(numbers), len(batches))
        while batches:
            work = [self._work(batch) for batch in batches]
            failed = []
            for index, answer in self._builder.run(work):
                if answer.value:
                    modules[work[index][1] / MODULE] = answer.value
                elif answer.error:
                    failed += self._halves(batches[index], str(answer.error))
            batches = failed
        return modules

    def _batches(self, numbers: Collection[int]) -> list[list[Probe]]:
        """A batch has one method, so that a fault in it spoils no other."""
        batches: dict[tuple[str | None, int], list[Probe]] = defaultdict(list)
        for number in numbers:
            settings = {
                v.setting.timed_as: v.setting for v in reversed(self.layers[number].variants)
            }
            taken: Counter[str | None] = Counter()
            for setting in settings.values():
                taken[setting.widen] += 1
                names = self._shapes[number].entry_points
                batch = batches[setting.widen, taken[setting.widen]]
                batch.extend(Probe(name, number, setting) for name in names)
        return list(batches.values())

    def _halves(self, batch: list[Probe], error: str) -> list[list[Probe]]:
        numbers = list(dict.fromkeys(probe.layer for probe in batch))
        if len(numbers) == 1:
            name, label = self.layers[numbers[0]].name, batch[0].setting.label
            _log.info("the layer of %s does not compile as %s: %s", name, label, error[:200])
            return []
        halves = numbers[::2], numbers[1::2]
        return [[probe for probe in batch if probe.layer in half] for half in halves]

    def _work(self, batch: list[Probe]) -> tuple[Job, Path]:
        weights = {each.id: _types(each) for each in self._analysis.candidates}
        overrides = tuple(
            _ForEntryPoint(
                **vars(probe.setting.override(())),
                entry_point=probe.entry_point,
                weight=weights[self.layers[probe.layer].members[0][0]],
            )
            for probe in batch
        )
        limit = scratch_limit(self._analysis, self._policy)
        policy = replace(load_policy("compact"), overrides=overrides, scratch_limit=limit)
        job = CompileLayers(**vars(self._job), policy=policy, probes=batch)
        return job, self._builder.folder(digest(job.source.path, batch))


def _types(candidate: Candidate) -> tuple[str, str]:
    return candidate.source_type, candidate.result_type
