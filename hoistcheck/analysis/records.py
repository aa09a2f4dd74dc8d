"""What the analysis finds, as plain data. Sizes are bytes."""

from dataclasses import dataclass, replace
from enum import StrEnum

from hoistcheck.toolchain.targets import TargetKind


class Placement(StrEnum):
    """When a candidate is computed."""

    FOLD = "fold"
    """At compile time. The result is stored in the module."""
    LOAD = "load"
    """At start-up. The result is resident from then on, beside its source."""
    INLINE = "inline"
    """In each call. Only its source is stored."""


class Precision(StrEnum):
    """A kind of type to which computed values are rounded."""

    F32 = "f32"
    F16 = "f16"
    BF16 = "bf16"
    INTEGER = "integer"
    F8 = "f8"


class Reason(StrEnum):
    """Why a candidate has its placement. The codes are stable."""

    HOISTED = "hoisted"
    HOISTED_LATE = "hoisted-late"
    HOISTING_OFF = "hoisting-off"
    BIT_EXTEND_GUARD = "bit-extend-guard"
    NOT_A_LEAF = "not-a-leaf"
    NO_ESCAPE = "no-escape"
    IN_BRANCH = "in-branch"
    TOO_LARGE = "too-large"
    DYNAMIC_SHAPE = "dynamic-shape"
    READS_PARAMETER = "reads-parameter"
    RUNTIME_VALUE = "runtime-value"
    UNSUPPORTED_TYPE = "unsupported-type"
    CONST_EVAL_OFF = "const-eval-off"
    GROWS_TOO_MUCH = "grows-too-much"
    WIDENED = "widened"
    SOURCE_STAYS_ALIVE = "source-stays-alive"
    MOSTLY_PADDING = "mostly-padding"
    CHEAP_TABLE = "cheap-table"
    COSTLY = "costly-to-make"
    FOLDED_EARLY = "folded-early"
    WITHIN_BUDGET = "within-budget"
    OVER_BUDGET = "over-budget"
    WITHIN_THRESHOLD = "within-threshold"
    OVERRIDDEN = "overridden"
    FALLBACK = "nothing-else-works"
    ABSORBED = "absorbed"
    NO_SOURCE = "no-source"
    ROOT = "root"


_MEANINGS = {
    Reason.HOISTED: "IREE's first hoisting run takes it",
    Reason.HOISTED_LATE: "a later hoisting run takes it, and no const-eval follows",
    Reason.HOISTING_OFF: "a flag turns hoisting off",
    Reason.BIT_EXTEND_GUARD: "its last op is a bit extension, which IREE leaves in place",
    Reason.NOT_A_LEAF: "IREE does not hoist this kind of op or type",
    Reason.NO_ESCAPE: "IREE hoists what is made from it instead",
    Reason.IN_BRANCH: "it is made inside a branch, which IREE's hoisting does not enter",
    Reason.TOO_LARGE: "it exceeds its roots by more than the threshold",
    Reason.DYNAMIC_SHAPE: "its size is not known at compile time",
    Reason.READS_PARAMETER: "it reads a parameter, so const-eval cannot fold it",
    Reason.RUNTIME_VALUE: "it needs control flow or a run-time value, so const-eval cannot fold it",
    Reason.UNSUPPORTED_TYPE: "const-eval does not support one of its types",
    Reason.CONST_EVAL_OFF: "a flag turns const-eval off",
    Reason.GROWS_TOO_MUCH: "it exceeds the growth ratio",
    Reason.WIDENED: "narrow data was widened in its chain",
    Reason.SOURCE_STAYS_ALIVE: "it would be a second form of a source that stays",
    Reason.MOSTLY_PADDING: "most of it is padding or repeats of its source",
    Reason.CHEAP_TABLE: "it is a table that is cheap to make from little or no data",
    Reason.COSTLY: "it is costly to make, so it is placed as stock IREE places it",
    Reason.FOLDED_EARLY: "MLIR folds it before any hoisting run",
    Reason.WITHIN_BUDGET: "the allowance pays for it",
    Reason.OVER_BUDGET: "the allowance is spent",
    Reason.WITHIN_THRESHOLD: "it is within the policy's threshold, though not IREE's",
    Reason.OVERRIDDEN: "an override says so",
    Reason.FALLBACK: "it could not be built as planned, so it is placed as stock IREE places it",
    Reason.ROOT: "it is stored as the model has it, and nothing is computed from it",
    Reason.ABSORBED: "only stored values are made from it, so it is not kept itself",
    Reason.NO_SOURCE: "it is a scalar, or a small tensor that is made from no data",
}


def meaning(reason: str) -> str:
    """Returns a reason code in words. The code of a user's own rule stands for itself."""
    return _MEANINGS[Reason(reason)] if reason in _MEANINGS else reason


class Consumer(StrEnum):
    """The kind of op that reads a candidate in each call."""

    MATMUL = "matmul"
    CONV = "conv"
    GATHER = "gather"
    ELEMENTWISE = "elementwise"
    OTHER = "other"

    @property
    def contracts(self) -> bool:
        return self in (Consumer.MATMUL, Consumer.CONV)


@dataclass(frozen=True)
class Root:
    """A constant, an immutable global or a parameter that holds data."""

    name: str
    type: str
    bytes: int
    key: str
    """Its content's fingerprint, or its parameter's scope and key."""
    parameter: bool = False
    aliases: tuple[str, ...] = ()
    """Its other names. Equal constants are one root."""


@dataclass(frozen=True)
class Step:
    """One tensor in a candidate's chain."""

    op: str
    type: str
    bytes: int
    inputs: tuple[int, ...] = ()
    """Indices of earlier steps."""
    name: str | None = None
    """A root's name."""
    cut: bool = False
    """Whether this is the last compact value on its way to the candidate."""
    widens: bool = False


@dataclass(frozen=True)
class Offer:
    """A method's word that it can serve a use. A method may subclass it for facts of its own."""

    method: str
    detail: str = ""
    """Why it suits the use."""
    drawback: str = ""
    """Why `auto` passes it over, if it does. A policy can still ask for it."""
    panels: int = 1
    """The most slices of the weight that it can take one after another."""
    rescales: bool = False
    """Whether it moves the scale past the sum."""
    narrow: bool = False
    """Whether it promises that no dispatch writes the whole wide weight. The audit checks that."""
    own_loops: bool = False
    """Whether it brings a kernel, rather than leaving the consumer's loops to IREE."""
    repacks: bool = False
    """Whether it stores the weight in a layout of its own, in place of its roots."""
    tiles: tuple[str, ...] = ()
    """The tiles that are worth trying for its kernel, the likeliest first."""
    shares: str = ""
    """The same for all the offers that would read one set of panels."""
    why_exact: str = "only the method packed rounds"
    """Why it cannot round the consumer's input to 8 bits. Empty if it can."""
    skips: tuple[str, ...] = ()
    """The ids of the candidates in the chain that it computes itself, and so does not read."""


@dataclass(frozen=True)
class Refusal:
    """Why a use does not get a method."""

    method: str
    reason: str


@dataclass(frozen=True)
class Answers:
    """What the methods say of one use."""

    offers: tuple[Offer, ...] = ()
    refusals: tuple[Refusal, ...] = ()


@dataclass(frozen=True)
class Use:
    """One op that reads a candidate in each call."""

    consumer: Consumer
    reuse: int | None = 1
    """How many products each element takes part in. None if a dynamic size decides."""
    innermost: bool = False
    """Whether the weight spans the output's innermost dimension, which a CPU vectorizes."""
    packed: bool = False
    """Whether the consumer is data-tiled."""
    fusable: bool = False
    """Whether the consumer can be rewritten to read the narrow data."""
    rescales: bool = False
    """Whether that rewrite moves the scale past the sum, or else widens tile by tile."""
    panels: int = 1
    """The most slices of the weight that the consumer can take one after another."""
    offers: tuple[Offer, ...] = ()
    """For a candidate that is inline."""
    refusals: tuple[Refusal, ...] = ()
    when_folded: Answers = Answers()
    when_loaded: Answers = Answers()
    layer: str = ""
    """The consumer's name or place in the source."""
    id: str = ""
    """Tells it from the other uses in one lowering of the model."""

    def at(self, placement: Placement) -> "Use":
        """Returns the use with the offers and refusals for a candidate at some placement."""
        if placement is Placement.INLINE:
            return self
        answers = self.when_folded if placement is Placement.FOLD else self.when_loaded
        return replace(self, offers=answers.offers, refusals=answers.refusals)


@dataclass(frozen=True)
class Stock:
    """What unmodified IREE does with a candidate."""

    placement: Placement
    reason: Reason
    first_run: Reason
    """What its first hoisting run does, which differs from `reason` if a later run takes it."""
    net_bytes: int = 0


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """A value, computed only from roots, that IREE or a policy could turn into a global."""

    id: str
    name: str
    function: str
    location: str
    source_type: str
    result_type: str
    element_type: str
    """The element type of its largest root."""
    elements: int
    source_bytes: int
    """All its roots, as IREE's size test counts them."""
    result_bytes: int
    net_bytes: int
    """What storing it adds, less the sources that die with it if it can fold.

    A source that several candidates need is shared among them by their sizes.
    """
    compact_bytes: int
    """The least data that it can be computed from, or its own size if that is less."""
    widened: bool
    """Whether it is larger than that because narrow data was widened in its chain."""
    padded: bool = False
    """Whether it is over twice that, and all the rest is padding or repeats."""
    generated: bool = False
    """Whether it is a table, such as a mask, that is cheap to make from little or no data."""
    costly: bool = False
    """Whether it grew through a long sum, a transform or a function such as `sin`."""
    sources_die: bool
    """Whether folding it alone frees its largest source."""
    cannot_fold: Reason | None
    stock: Stock
    has_source: bool = True
    """Whether a policy can place it: it has data behind it, or is a large table."""
    twin_of: str | None = None
    """An earlier candidate with the same value, as in another function."""
    sources: tuple[str, ...] = ()
    """The candidates that it is made from."""
    roots: tuple[Root, ...] = ()
    """Its largest roots, largest first."""
    uses: tuple[Use, ...] = ()
    chain: tuple[Step, ...] = ()
    """The tensors that lead to it, ending with itself. A long chain keeps its last steps."""

    @property
    def is_root(self) -> bool:
        """Is it a weight from which nothing is computed, so that there is nothing to place?"""
        return self.stock.reason is Reason.ROOT

    @property
    def is_compact(self) -> bool:
        return self.has_source and self.result_bytes <= self.compact_bytes

    @property
    def is_contracted(self) -> bool:
        return any(use.consumer.contracts for use in self.uses)

    def net_bytes_at(self, placement: Placement) -> int:
        """Returns what a placement adds. A value made at load never frees its source."""
        if placement is Placement.INLINE:
            return 0
        return self.net_bytes if placement is Placement.FOLD else self.result_bytes


class Storage(StrEnum):
    """Where a tensor of a compiled module lives."""

    EMBEDDED = "embedded"
    PARAMETER = "parameter"
    LOAD = "load"


@dataclass(frozen=True, kw_only=True)
class Stored:
    """A tensor that a compiled module keeps, as the compiler's own IR shows it."""

    name: str | None
    """The source weight's name, or None if it could not be traced."""
    storage: Storage
    type: str
    bytes: int
    key: str
    source_type: str
    source_bytes: int
    derived: bool = False
    """Whether the compiler made it from the source weight."""
    candidate: str | None = None
    mutable: bool = False
    """Whether calls can change it."""


@dataclass(frozen=True, kw_only=True)
class Analysis:
    """The candidates of one module, each after those that it is made from.

    The roots that a contraction reads as they are count as candidates, as they too get a method.
    """

    candidates: tuple[Candidate, ...]
    roots: tuple[Root, ...]
    target: TargetKind
    threshold: int
    """IREE's own size threshold, under the user's flags."""
    stock: tuple[Stored, ...] | None = None
    """What stock IREE keeps. None if its later hoisting runs were not observed."""
    precisions: frozenset[Precision] = frozenset()
    """The types coarser than f32 to which a call rounds."""

    @property
    def weight_bytes(self) -> int:
        return sum(root.bytes for root in self.roots)
