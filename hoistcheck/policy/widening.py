"""How an inline weight is widened for each consumer, and the cost model that chooses."""

from dataclasses import dataclass
from enum import StrEnum

from hoistcheck.analysis.records import Candidate, Consumer, Target, Use

_MOST_PANELS = 32
_CONTRACTIONS = (Consumer.MATMUL, Consumer.CONV)


class Widen(StrEnum):
    """A way to get from narrow data to what a consumer needs."""

    AUTO = "auto"
    """Whichever of the others the cost model picks."""
    FUSED = "fused"
    """The consumer reads the narrow data itself."""
    JUST_IN_TIME = "just-in-time"
    """Into scratch, right before the consumer. The next layer reuses the space."""
    AFTER_GATHER = "after-gather"
    """Only the elements that a look-up takes."""
    COMPILER = "compiler"
    """As IREE's own fusion decides."""


@dataclass(frozen=True)
class Costs:
    """What widening adds to a call on a CPU, in nanoseconds. `bench.calibrate` measures them."""

    scratch_ns: float = 0.25
    """For each element that is widened into scratch."""
    dispatch_ns: float = 270
    """For each further dispatch."""
    fused_ns: float = 0.0005
    """For each product with a weight that is converted a vector at a time.

    It measures as zero. A little more lets a budget rank such weights, by their reuse.
    """
    fused_tile_ns: float = 0.0014
    """For each product of a matmul whose weight is also scaled, a tile at a time."""
    fused_scalar_ns: float = 0.037
    """For each product of a matmul whose weight is converted an element at a time."""
    fused_conv_ns: float = 2.2
    """The same for a convolution, as with NCHW images."""
    dynamic_reuse: int = 32
    """The rows that a matmul is taken to have when their number is dynamic."""

    def just_in_time(self, candidate: Candidate) -> float:
        return candidate.elements * self.scratch_ns + self.dispatch_ns

    def fused(self, candidate: Candidate, use: Use) -> float:
        if use.rescales and not candidate.widened:
            return 0
        # With one row there is nothing to vectorize but the weight.
        if use.innermost or use.reuse == 1:
            rate = self.fused_ns if use.rescales else self.fused_tile_ns
        else:
            rate = self.fused_conv_ns if use.consumer is Consumer.CONV else self.fused_scalar_ns
        return candidate.elements * (use.reuse or self.dynamic_reuse) * rate


@dataclass(frozen=True)
class Widening:
    """The choice for one use."""

    consumer: Consumer
    method: Widen
    panels: int = 1
    """The slices in which a weight goes through scratch."""
    estimate_ns: float = 0
    """What the cost model says that it adds to a call."""
    detail: str = ""


def is_possible(method: Widen, use: Use) -> bool:
    """Can a consumer be given its weight in this way?"""
    if method is Widen.FUSED:
        return use.consumer is Consumer.ELEMENTWISE or (
            use.fusable and use.consumer in _CONTRACTIONS
        )
    return method is not Widen.AFTER_GATHER or (use.fusable and use.consumer is Consumer.GATHER)


@dataclass(frozen=True)
class Chooser:
    """Chooses for one model."""

    target: Target
    preference: Widen
    """The policy's method for matmuls and convolutions, where it is possible."""
    costs: Costs
    scratch_limit: int

    def choose(self, candidate: Candidate, use: Use, demand: Widen = Widen.AUTO) -> Widening:
        method: Widen
        if demand is not Widen.AUTO and is_possible(demand, use):
            method, detail = demand, "an override says so"
        else:
            method, detail = self._pick(candidate, use)
        panels, estimate = 1, 0.0
        if method is Widen.JUST_IN_TIME:
            wanted = -(-candidate.result_bytes // max(self.scratch_limit, 1))
            panels = max(min(wanted, use.panels, _MOST_PANELS), 1)
        if method is Widen.FUSED and use.consumer in _CONTRACTIONS:
            estimate = self.costs.fused(candidate, use)
        elif method is not Widen.AFTER_GATHER:
            estimate = self.costs.just_in_time(candidate)
        return Widening(use.consumer, method, panels, round(estimate, 1), detail)

    def _pick(self, candidate: Candidate, use: Use) -> tuple[Widen, str]:
        if self.preference is Widen.COMPILER:
            return Widen.COMPILER, "the policy leaves it to IREE"
        if is_possible(Widen.AFTER_GATHER, use):
            return Widen.AFTER_GATHER, "a look-up reads only a part of it"
        prefers = use.consumer in _CONTRACTIONS and self.preference is not Widen.AUTO
        if prefers and is_possible(self.preference, use):
            return self.preference, "the policy prefers it"
        if self.target is Target.GPU:
            return Widen.COMPILER, "IREE's own fusion suits a GPU"
        if use.consumer is Consumer.ELEMENTWISE:
            return Widen.FUSED, "IREE fuses elementwise ops"
        if use.packed:
            return Widen.JUST_IN_TIME, "a data-tiled kernel needs the wide type"
        if not is_possible(Widen.FUSED, use):
            why = "its chain cannot be fused" if use.consumer in _CONTRACTIONS else ""
            return Widen.JUST_IN_TIME, why or "its consumer needs the wide tensor"
        if self.target is Target.VMVX:
            return Widen.JUST_IN_TIME, "VMVX would interpret a conversion for each product"
        fused, scratch = self.costs.fused(candidate, use), self.costs.just_in_time(candidate)
        reuse = use.reuse or f"an assumed {self.costs.dynamic_reuse}"
        return Widen.FUSED if fused <= scratch else Widen.JUST_IN_TIME, (
            f"at {reuse} products an element, an estimated {fused / 1000:,.1f} us fused "
            f"and {scratch / 1000:,.1f} us through scratch"
        )
