"""The ways in which each shape of layer can be built, and what each adds to the model's sizes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from hoistcheck.analysis.records import Analysis, Placement
from hoistcheck.methods.settings import Activations, Widen
from hoistcheck.pipeline.layer_records import LayerShape
from hoistcheck.policy.model import Policy
from hoistcheck.policy.plan import Entry
from hoistcheck.policy.planning import decide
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


def describe_layers(
    analysis: Analysis, base: Policy, shapes: Sequence[LayerShape], rounds: bool = False
) -> list[Layer]:
    """Returns the layers that have a choice, with their variants but no timings yet."""
    own, layers = {entry.candidate.id: entry for entry in decide(analysis, base)}, []
    for shape in shapes:
        ids = [id_ for member in shape.members for id_ in member]
        present = tuple(_setting(own[member[0]]) for member in shape.members)
        first, part = own[ids[0]].candidate, _part(analysis, ids)
        variants = []
        for setting in dict.fromkeys([*_settings(own[first.id], present[0], rounds), *present]):
            overrides = (setting.override(ids),)
            policy = replace(base, overrides=overrides, activations=Activations.EXACT)
            with suppress(InputError):
                entry = next(each for each in decide(part, policy) if each.candidate.id == first.id)
                if has_setting(entry, setting):
                    variants.append(_variant(setting, entry))
        if len(variants) > 1:
            layers.append(
                Layer(first.name, shape.description, shape.members, present, tuple(variants))
            )
    return layers


def has_setting(entry: Entry, setting: Setting) -> bool:
    """Does a plan do for a weight's main consumer what a setting asks for?"""
    if setting.placement in (Placement.FOLD, Placement.LOAD):
        return entry.decision.placement is setting.placement
    return _setting(entry) == setting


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


def _setting(entry: Entry) -> Setting:
    """A weight that is narrow, and stored as it is, has no placement to choose."""
    as_it_is = entry.is_read_as_stored and not entry.candidate.widened
    placement = None if as_it_is else entry.decision.placement
    main = max(entry.decision.widening, key=lambda each: each.consumer.contracts, default=None)
    if not main or placement in (Placement.FOLD, Placement.LOAD):
        return Setting(placement)
    rounds = main.activations is not Activations.EXACT
    return Setting(placement, str(main.method), main.tile, main.activations if rounds else None)


def _settings(entry: Entry, own: Setting, rounds: bool) -> Iterator[Setting]:
    """Where a kernel with tiles can serve a layer, no other method is worth timing."""
    use = max(entry.candidate.uses, key=lambda each: each.consumer.contracts)
    use = use if own.placement else use.at(entry.decision.read_at)
    for offer in [each for each in use.offers if each.tiles] or use.offers:
        can_round = (rounds or own.activations) and not offer.why_exact
        for activations in [None, Activations.INT8] if can_round else [None]:
            for tile in offer.tiles or [None]:
                placement = own.placement and Placement.INLINE
                yield Setting(placement, str(offer.method), tile, activations)
    if own.placement:
        yield Setting(Placement.FOLD)
        yield Setting(Placement.LOAD)


def _part(analysis: Analysis, ids: Sequence[str]) -> Analysis:
    """Keeps some weights and their sources. The planner's work grows with what it is given."""
    wanted = set(ids)
    for candidate in reversed(analysis.candidates):
        if candidate.id in wanted:
            wanted.update(candidate.sources)
    candidates = tuple(each for each in analysis.candidates if each.id in wanted)
    return replace(analysis, candidates=candidates)


def _variant(setting: Setting, entry: Entry) -> Variant:
    size, widening = entry.candidate.result_bytes, entry.decision.widening
    if not setting.placement:
        return Variant(setting=setting)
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
