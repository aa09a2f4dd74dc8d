"""Asks every method about every read of a weight, once for each placement that it can get."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from hoistcheck.analysis.expressions import Expressions, Read
from hoistcheck.analysis.records import Answers, Candidate, Placement, Refusal, Use
from hoistcheck.ir.graph import Node
from hoistcheck.methods.base import Match, Method, Scope, Site
from hoistcheck.methods.registry import METHODS
from hoistcheck.toolchain.targets import Target

Barred = Mapping[tuple[str, str], str]
"""For a use's id and a method that failed on it, the reason."""


class Matches:
    """Keeps each read's matches, so that the one that a plan chose can be carried out."""

    def __init__(
        self,
        expressions: Expressions,
        candidates: Mapping[Node, Candidate],
        target: Target,
        barred: Barred,
    ) -> None:
        self._scope, self._barred = Scope(expressions, candidates, target), barred
        self._found: dict[tuple[Read, Placement, str], tuple[Site, object]] = {}
        self.candidates = {node: self._answered(node, each) for node, each in candidates.items()}
        """The same, with the answers on their uses."""

    def of(self, read: Read, placement: Placement, method: str) -> tuple[Site, object]:
        """Returns the site that a method matched, and what it found there."""
        return self._found[read, placement, method]

    def _answered(self, node: Node, candidate: Candidate) -> Candidate:
        reads, uses = self._scope.expressions.reads.get(node, ()), []
        for read, use in zip(reads, candidate.uses, strict=True):
            sites = {each: Site(self._scope, read, use, node, each) for each in Placement}
            if candidate.is_contracted:
                use = replace(use, when_folded=self._ask(sites[Placement.FOLD]))
            if candidate.is_contracted and not candidate.is_root:
                use = replace(use, when_loaded=self._ask(sites[Placement.LOAD]))
            uses.append(use if candidate.is_root else self._inline(use, sites[Placement.INLINE]))
        return replace(candidate, uses=tuple(uses))

    def _inline(self, use: Use, site: Site) -> Use:
        answers = self._ask(site)
        return replace(
            use,
            offers=answers.offers,
            refusals=answers.refusals,
            fusable=any(offer.narrow for offer in answers.offers),
            rescales=any(offer.rescales for offer in answers.offers),
            panels=max(offer.panels for offer in answers.offers),
        )

    def _ask(self, site: Site) -> Answers:
        inline = site.placement is Placement.INLINE
        answers = [self._match(each, site) for each in METHODS if inline or each.serves_stored]
        matches = [answer for answer in answers if isinstance(answer, Match)]
        for match in matches:
            self._found[site.read, site.placement, match.offer.method] = site, match.found
        refusals = tuple(answer for answer in answers if isinstance(answer, Refusal))
        return Answers(tuple(match.offer for match in matches), refusals)

    def _match(self, method: Method[Any], site: Site) -> Match[Any] | Refusal:
        reason = self._barred.get((site.use.id, method.name))
        return Refusal(method.name, reason) if reason else method.match(site)
