"""Chooses each use's method among its offers: an override's, the policy's, or the cheapest."""

from dataclasses import dataclass

from hoistcheck.analysis.records import Candidate, Consumer, Offer, Refusal, Use
from hoistcheck.methods.registry import method_named
from hoistcheck.methods.settings import Activations, Costs, Widen
from hoistcheck.policy.widening import Widening

_MOST_PANELS = 32


@dataclass(frozen=True)
class Chooser:
    """Chooses for one model."""

    preference: str
    """The policy's method for matmuls and convolutions, where it is possible."""
    costs: Costs
    scratch_limit: int
    tile: str | None = None
    activations: Activations = Activations.EXACT

    def choose(self, candidate: Candidate, use: Use, demand: str = Widen.AUTO) -> Widening:
        offers = {offer.method: offer for offer in use.offers}
        costs = {
            name: method_named(name).cost(candidate, use, offer, self.costs)
            + self._for_loops(candidate, use, offer)
            for name, offer in offers.items()
        }
        prefers = use.consumer.contracts or self.preference == Widen.COMPILER
        if demand in offers:
            chosen, detail, instead = offers[demand], "an override says so", "an override"
        elif prefers and self.preference in offers:
            chosen, detail, instead = offers[self.preference], "the policy prefers it", "the policy"
        else:
            chosen = min(use.offers, key=lambda offer: (bool(offer.drawback), costs[offer.method]))
            detail, instead = chosen.detail, ""

        def why_not(offer: Offer) -> str:
            if instead:
                return f"{instead} asks for {chosen.method}"
            theirs, ours = costs[offer.method] / 1000, costs[chosen.method] / 1000
            return offer.drawback or f"an estimated {theirs:,.1f} us against {ours:,.1f} us"

        others = (Refusal(each.method, why_not(each)) for each in use.offers if each is not chosen)
        wanted = -(-candidate.result_bytes // max(self.scratch_limit, 1))
        asks = self.activations == Activations.INT8 and use.consumer.contracts
        return Widening(
            use.consumer,
            chosen.method,
            panels=max(min(wanted, chosen.panels, _MOST_PANELS), 1),
            estimate_ns=round(costs[chosen.method], 1),
            detail=detail,
            tile=(self.tile or chosen.tiles[0]) if chosen.tiles else None,
            repacks=chosen.repacks,
            activations=Activations.INT8 if asks and not chosen.why_exact else Activations.EXACT,
            why_exact=chosen.why_exact if asks else "",
            passed_over=(*others, *use.refusals),
        )

    def _for_loops(self, candidate: Candidate, use: Use, offer: Offer) -> float:
        """Where a kernel is on offer, IREE's own loops count as time that is added."""
        if offer.own_loops or not any(each.own_loops for each in use.offers):
            return 0
        costs = self.costs
        rate = costs.loops_conv_ns if use.consumer is Consumer.CONV else costs.loops_ns
        return candidate.elements * (use.reuse or costs.dynamic_reuse) * rate
