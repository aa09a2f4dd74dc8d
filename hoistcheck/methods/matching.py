"""Asks every method about every read of a candidate."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from hoistcheck.analysis.expressions import Expressions, Read, moves_data
from hoistcheck.analysis.records import Candidate, Placement, Refusal, Use
from hoistcheck.ir.graph import Node
from hoistcheck.lifting.formulas import Formula, formula_of
from hoistcheck.lifting.tensors import Tensors
from hoistcheck.methods.base import Match, Method, Site
from hoistcheck.methods.registry import METHODS
from hoistcheck.toolchain.targets import Target

Barred = Mapping[tuple[str, str], str]
"""For a use's id and a method that failed on it, the reason."""


class Matches:
    """Keeps each read's latest matches, so that the one that a plan chose can be emitted."""

    def __init__(self, expressions: Expressions, target: Target, barred: Barred) -> None:
        self.expressions = expressions
        self._target, self._tensors = target, Tensors(expressions.graph)
        self._notes: dict[type, object] = {}
        self._barred = barred
        self._found: dict[tuple[Read, str], tuple[Site, object]] = {}

    def add(
        self, records: dict[Node, Candidate], stored: Collection[Node] = ()
    ) -> dict[Node, Candidate]:
        """Returns the candidates with the answers on their uses. Chains start at `stored` ones."""
        formulas = self._formulas(stored)
        return {
            node: self._answer(node, candidate, Placement.INLINE, formulas, stored)
            for node, candidate in records.items()
        }

    def add_stored(self, node: Node, candidate: Candidate, placement: Placement) -> Candidate:
        """The same for a tensor that its consumers read as it is."""
        return self._answer(node, candidate, placement, self._formulas(()), ())

    def _formulas(self, stored: Collection[Node]) -> Callable[[Node], Formula | None]:
        """Their leaves are roots, cuts that compute, and `stored` values."""
        expressions = self.expressions

        def is_leaf(node: Node) -> bool:
            computes = node in expressions.cuts and not moves_data(node)
            return computes or node in expressions.hoisting.roots or node in stored

        return partial(formula_of, self._tensors, is_leaf=is_leaf)

    def _answer(
        self,
        node: Node,
        candidate: Candidate,
        placement: Placement,
        formulas: Callable[[Node], Formula | None],
        stored: Collection[Node],
    ) -> Candidate:
        rest = formulas, node, placement, stored, self._notes
        pairs = zip(self.expressions.reads.get(node, ()), candidate.uses, strict=True)
        sites = (Site(read, use, self._target, self.expressions, *rest) for read, use in pairs)
        return replace(candidate, uses=tuple(map(self._ask, sites)))

    def of(self, read: Read, method: str) -> tuple[Site, object]:
        """Returns the site that a method matched, and what it found there."""
        return self._found[read, method]

    def _ask(self, site: Site) -> Use:
        inline = site.placement is Placement.INLINE
        answers = [self._match(each, site) for each in METHODS if inline or each.serves_stored]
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

    def _match(self, method: Method[Any], site: Site) -> Match[Any] | Refusal:
        reason = self._barred.get((site.use.id, method.name))
        return Refusal(method.name, reason) if reason else method.match(site)
