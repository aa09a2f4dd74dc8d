"""Asks every method about every read of a candidate."""

from collections.abc import Collection
from dataclasses import replace

from hoistcheck.analysis.expressions import Expressions, Read
from hoistcheck.analysis.records import Candidate, Refusal, Use
from hoistcheck.ir.graph import Node
from hoistcheck.methods.base import Match, Site
from hoistcheck.methods.registry import METHODS
from hoistcheck.toolchain.targets import Target


class Matches:
    """Keeps each read's latest matches, so that the one that a plan chose can be emitted."""

    def __init__(self, expressions: Expressions, target: Target) -> None:
        self.expressions = expressions
        self._target = target
        self._found: dict[tuple[Read, str], tuple[Site, object]] = {}

    def add(
        self, records: dict[Node, Candidate], stored: Collection[Node] = ()
    ) -> dict[Node, Candidate]:
        """Returns the candidates with the answers on their uses. Chains start at `stored` ones."""
        formulas = self.expressions.formulas(stored.__contains__)
        answered = {}
        for node, candidate in records.items():
            pairs = zip(self.expressions.reads.get(node, ()), candidate.uses, strict=True)
            sites = (Site(*pair, self._target, self.expressions, formulas) for pair in pairs)
            answered[node] = replace(candidate, uses=tuple(map(self._ask, sites)))
        return answered

    def of(self, read: Read, method: str) -> tuple[Site, object]:
        """Returns the site that a method matched, and what it found there."""
        return self._found[read, method]

    def _ask(self, site: Site) -> Use:
        answers = [method.match(site) for method in METHODS]
        matches = [answer for answer in answers if isinstance(answer, Match)]
        self._found |= {(site.read, each.offer.method): (site, each.found) for each in matches}
        offers = tuple(match.offer for match in matches)
        return replace(
            site.use,
            offers=offers,
            refusals=tuple(answer for answer in answers if isinstance(answer, Refusal)),
            fusable=any(offer.narrow for offer in offers),
            rescales=any(offer.rescales for offer in offers),
            panels=max(offer.panels for offer in offers),
        )
