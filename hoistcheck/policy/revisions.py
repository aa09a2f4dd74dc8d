"""What follows from the methods of several uses together."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from hoistcheck.analysis.records import Candidate, Offer, Placement, Reason, Use
from hoistcheck.codegen.schedules import Tile
from hoistcheck.methods.settings import Activations
from hoistcheck.policy.plan import Entry
from hoistcheck.policy.widening import Widening


def with_shared_panels(entries: Sequence[Entry], dynamic_reuse: int) -> list[Entry]:
    """A weight has one layout. So its use with the most rows sets the width of all its tiles.

    For the same reason, its uses round their inputs only if all of them do.
    """
    leaders: dict[str, tuple[int, str]] = {}
    exact: set[str] = set()
    for use, widening in (pair for entry in entries for pair in entry.choices):
        key, rows = widening.offer_in(use).shares, use.reuse or dynamic_reuse
        if key and widening.tile and (key not in leaders or rows > leaders[key][0]):
            leaders[key] = rows, widening.tile
        if key and widening.activations is Activations.EXACT:
            exact.add(key)

    def revised(use: Use, widening: Widening) -> Widening:
        offer = widening.offer_in(use)
        if offer.shares in exact and widening.activations is not Activations.EXACT:
            why = "another layer that reads its weight does not round"
            widening = replace(widening, activations=Activations.EXACT, why_exact=why)
        if offer.shares not in leaders or not widening.tile:
            return widening
        leader = leaders[offer.shares][1]
        width = Tile.parse(leader).vectors
        tiles = (
            each for each in (widening.tile, *offer.tiles) if Tile.parse(each).vectors == width
        )
        return replace(widening, tile=next(tiles, leader))

    return [entry.with_widening(revised(*pair) for pair in entry.choices) for entry in entries]


def without_bypassed(entries: Sequence[Entry]) -> list[Entry]:
    """A method may read through a candidate to its sources. If all do, it need not be stored."""
    candidates = {entry.candidate.id: entry.candidate for entry in entries}
    sources = {id_ for candidate in candidates.values() for id_ in candidate.sources}
    needed: set[str] = set()
    result = []
    for entry in reversed(entries):
        candidate, decision = entry.candidate, entry.decision
        offers = [widening.offer_in(use) for use, widening in entry.choices]
        if decision.read_at is Placement.INLINE and offers and candidate.id not in needed:
            needed.update(id_ for offer in offers for id_ in _read(candidate, offer, candidates))
        elif candidate.uses or candidate.id in needed or candidate.id not in sources:
            needed.update(candidate.sources)
        elif decision.stored:
            net_bytes = min(decision.net_bytes, 0)
            decision = replace(decision, reason=Reason.ABSORBED, net_bytes=net_bytes)
        result.append(Entry(candidate, decision))
    return result[::-1]


def _read(candidate: Candidate, offer: Offer, all_: Mapping[str, Candidate]) -> Iterator[str]:
    """Yields the candidates at which an offer starts. A packed weight is made from its roots."""
    for id_ in () if offer.repacks else (candidate.id, *offer.skips):
        yield from (source for source in all_[id_].sources if source not in offer.skips)
