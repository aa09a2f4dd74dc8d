"""A policy: overrides, rules in order, and how inline weights are widened."""

from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from hoistcheck.analysis.records import Candidate, Consumer, Placement
from hoistcheck.methods.settings import Activations, Costs, Widen
from hoistcheck.policy.rules import Rule

BUILT_IN = ("compact", "fast", "stock", "size-only", "small-file", "unpacked")


@dataclass(frozen=True, kw_only=True)
class Override:
    """Sets something for the candidates that meet all its conditions."""

    name: tuple[str, ...] = ()
    """Shell patterns for the weight's name."""
    id: tuple[str, ...] = ()
    type: tuple[str, ...] = ()
    """Element types of the weight, such as `i8`."""
    consumer: tuple[Consumer, ...] = ()
    min_size: int | None = None
    """The least bytes of the result."""
    max_size: int | None = None
    placement: Placement | None = None
    widen: str | None = None
    tile: str | None = None
    """For `packed`: the rows and vectors of sums that its kernel keeps in registers: `6x2`."""
    activations: Activations | None = None
    origin: str = "an override"
    """What messages call it."""

    def matches(self, candidate: Candidate) -> bool:
        if not candidate.has_source or (self.id and candidate.id not in self.id):
            return False
        if self.placement and candidate.is_root:
            return False
        names = (candidate.name, *(alias for root in candidate.roots[:1] for alias in root.aliases))
        named = (n == pattern or fnmatchcase(n, pattern) for n in names for pattern in self.name)
        size = candidate.result_bytes
        return (
            (not self.type or candidate.element_type.lower() in map(_signless, self.type))
            and (not self.consumer or any(use.consumer in self.consumer for use in candidate.uses))
            and (self.min_size is None or size >= self.min_size)
            and (self.max_size is None or size <= self.max_size)
            and (not self.name or any(named))
        )


def _signless(element: str) -> str:
    """IREE's integers have no sign, so `u8`, `si8` and `int8` all mean `i8`."""
    element = element.lower()
    kind, bits = element.rstrip("0123456789"), element.lstrip("abcdefghijklmnopqrstuvwxyz")
    return f"i{bits}" if kind in ("s", "u", "si", "ui", "int", "uint") else element


@dataclass(frozen=True, kw_only=True)
class Policy:
    """Decides the placement of each candidate. `load_policy` reads one from a file."""

    name: str
    description: str = ""
    overrides: tuple[Override, ...] = ()
    """For each setting, the first that matches and sets it decides."""
    rules: tuple[Rule, ...] = ()
    """The first with an opinion decides. If none has one, the candidate is placed as by stock."""
    widen: str = Widen.AUTO
    tile: str | None = None
    """The tile of every kernel. By default each gets the one that suits its weight."""
    activations: Activations = Activations.EXACT
    """With `int8`, each layer that can rounds its input."""
    simulates: bool = False
    """For `tune`: such a layer multiplies in floats, and a parameter switches its rounding on."""
    scratch_limit: int | None = None
    """A larger weight goes through scratch in slices. By default an eighth of all weights."""
    costs: Costs = field(default_factory=Costs)
    flags: tuple[str, ...] = ()
    """For iree-compile. A flag that the user gives takes precedence."""

    @property
    def is_stock(self) -> bool:
        """Does it leave IREE's hoisting alone?"""
        return not self.rules and not self.overrides
