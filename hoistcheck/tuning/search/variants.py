"""The ways in which each shape of layer can be built, and what each adds to the model's sizes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from hoistcheck.analysis.records import Analysis, Candidate, Placement
from hoistcheck.pipeline.layer_records import LayerShape
from hoistcheck.policy.model import Policy
from hoistcheck.policy.plan import Decision, Entry
from hoistcheck.policy.planning import decide
from hoistcheck.policy.widening import Widen
from hoistcheck.runtime.records import Interval
from hoistcheck.runtime.statistics import median_interval
from hoistcheck.support.errors import InputError
from hoistcheck.tuning.records import Layer, Setting, Variant

Times = dict[tuple[int, str], Interval]
"""The time of each variant, by its layer's position and its setting's `timed_as`."""


@dataclass(frozen=True)
class Probe:
    """An entry point of a module of layers, and the variant that it times."""

    entry_point: str
    layer: int
    setting: Setting


def describe_layers(analysis: Analysis, base: Policy, shapes: Sequence[LayerShape]) -> list[Layer]:
    """Returns the layers with every variant that the planner accepts, as yet without timings."""
    own = {entry.candidate.id: entry for entry in decide(analysis, base)}
    layers = []
    for shape in shapes:
        first = own[shape.members[0][0]].candidate
        ids = [id_ for member in shape.members for id_ in member]
        present = tuple(setting_of(own[member[0]].decision) for member in shape.members)
        # The planner's work grows with the model, and no other layer bears on this one's variants.
        part = replace(analysis, candidates=_with_sources(ids, analysis))
        variants = []
        for setting in dict.fromkeys([*_settings(first), *present]):
            policy = replace(base, overrides=(setting.override(ids),))
            try:
                entry = next(e for e in decide(part, policy) if e.candidate.id == first.id)
            except InputError:
                continue
            if setting_of(entry.decision) == setting:
                variants.append(_variant(setting, entry))
        layers.append(Layer(first.name, shape.description, shape.members, present, tuple(variants)))
    return layers


def add_up(timed: Iterable[tuple[Probe, Sequence[float]]]) -> Times:
    """Returns each variant's time in all calls together, given the samples of its entry points."""
    parts: dict[tuple[int, str], list[Interval]] = defaultdict(list)
    for probe, samples in timed:
        parts[probe.layer, probe.setting.timed_as].append(median_interval(samples))
    return {
        key: Interval(
            median=sum(each.median for each in intervals),
            low=sum(each.low for each in intervals),
            high=sum(each.high for each in intervals),
            confidence=min(each.confidence for each in intervals),
        )
        for key, intervals in parts.items()
    }


def with_times(layers: Sequence[Layer], times: Times) -> list[Layer]:
    """Keeps the variants that were timed, and the layers whose present settings are among them."""
    found = []
    for number, layer in enumerate(layers):
        variants = tuple(
            replace(variant, seconds=seconds)
            for variant in layer.variants
            if (seconds := times.get((number, variant.setting.timed_as)))
        )
        if set(layer.own) <= {variant.setting for variant in variants}:
            found.append(replace(layer, variants=variants))
    return found


def setting_of(decision: Decision) -> Setting:
    """Returns what a decision does with a layer's main consumer."""
    main = max(decision.widening, key=lambda each: each.consumer.contracts, default=None)
    if not main:
        return Setting(decision.placement)
    return Setting(decision.placement, str(main.method), getattr(main, "tile", None))


def _settings(candidate: Candidate) -> Iterator[Setting]:
    use = max(candidate.uses, key=lambda each: each.consumer.contracts)
    for offer in use.offers:
        for tile in getattr(offer, "tiles", ()) or [None]:
            yield Setting(Placement.INLINE, str(offer.method), tile)
    yield Setting(Placement.FOLD)
    yield Setting(Placement.LOAD)


def _with_sources(ids: Sequence[str], analysis: Analysis) -> tuple[Candidate, ...]:
    wanted = set(ids)
    for candidate in reversed(analysis.candidates):
        if candidate.id in wanted:
            wanted.update(candidate.sources)
    return tuple(each for each in analysis.candidates if each.id in wanted)


def _variant(setting: Setting, entry: Entry) -> Variant:
    size, widening = entry.candidate.result_bytes, entry.decision.widening
    added = entry.candidate.net_bytes_at(setting.placement)
    return Variant(
        setting=setting,
        constants_bytes=added,
        file_bytes=added if setting.placement is Placement.FOLD else 0,
        # Weights that are widened just in time take turns. Left to IREE, they may all be live.
        held_bytes=size if setting.widen == Widen.COMPILER else 0,
        shared_bytes=max(
            (size // each.panels for each in widening if each.method == Widen.JUST_IN_TIME),
            default=0,
        ),
    )
