"""How one use of an inline weight is widened, and why."""

from dataclasses import dataclass

from hoistcheck.analysis.records import Consumer, Offer, Refusal, Use
from hoistcheck.methods.settings import Activations


@dataclass(frozen=True)
class Widening:
    """The choice for one use."""

    consumer: Consumer
    method: str
    panels: int = 1
    """The slices in which a weight goes through scratch."""
    estimate_ns: float = 0
    """What the cost model says that it adds to a call."""
    detail: str = ""
    tile: str | None = None
    """The tile of the method's kernel."""
    repacks: bool = False
    """Whether the weight is stored in the method's own layout."""
    activations: Activations = Activations.EXACT
    why_exact: str = ""
    """Why it does not round its input, if the policy asks for that."""
    passed_over: tuple[Refusal, ...] = ()
    """Each other method, and why it was not taken."""

    def offer_in(self, use: Use) -> Offer:
        """Returns the offer that it took."""
        return next(offer for offer in use.offers if offer.method == self.method)
