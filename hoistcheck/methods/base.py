"""What every method provides.

The analysis asks each method to match each read of a candidate. The plain data of the answers goes
on the `Use`, where the policy chooses by cost. The chosen match is then handed back to be emitted.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Generic, TypeVar, cast

from hoistcheck.analysis.expressions import Expressions, Read
from hoistcheck.analysis.records import Candidate, Offer, Placement, Refusal, Use
from hoistcheck.ir.graph import Node, Op
from hoistcheck.ir.mlir import Block
from hoistcheck.lifting.formulas import Formula
from hoistcheck.methods.settings import Costs
from hoistcheck.methods.sources import Sources
from hoistcheck.toolchain.targets import Target, TargetKind

Found = TypeVar("Found")
"""Whatever a method keeps from `match` for `emit`. It may hold MLIR handles."""


class EmitError(Exception):
    """A method found, while emitting, that it cannot serve a use. The use then gets another."""


@dataclass(frozen=True)
class Site:
    """One read of a constant value, as a method sees it."""

    read: Read
    use: Use
    target: Target
    expressions: Expressions
    formulas: Callable[[Node], Formula | None]
    source: Node
    """The root or candidate. The op may read it through a view."""
    placement: Placement
    """Anything but `inline` says that the source is read as it is stored."""
    stored: Collection[Node]
    """The candidates that the module is known to store."""
    notes: dict[type, Any]
    """Shared by all the sites of a module."""

    def shared(self, kind: type[Found], make: Callable[[], Found]) -> Found:
        """Returns a method's notes on the whole module, which its first site makes."""
        if kind not in self.notes:
            self.notes[kind] = make()
        return cast(Found, self.notes[kind])

    def is_stored(self, node: Node) -> bool:
        kept = node is self.source and self.placement is not Placement.INLINE
        return kept or node in self.expressions.roots or node in self.stored

    @cached_property
    def formula(self) -> Formula | None:
        """The value that is read, in terms of the tensors that the module stores."""
        node = self.read.node
        return self.formulas(node) if self.expressions.has_data(node) else None

    @property
    def may_replace_consumer(self) -> bool:
        """Where a contraction multiplies two computed constants, only the second's method may."""
        contraction = self.read.contraction
        if not contraction or not contraction.only_casts:
            return False
        return contraction.weight == 1 or not self.expressions.is_computed(self.read.op.operands[1])

    @property
    def is_expansion(self) -> bool:
        """Is it a table or a broadcast, which IREE can often make inside its consumer?"""
        growth = self.expressions.growth[self.read.node]
        return not (growth.compact or growth.widened or self.use.consumer.contracts)

    @property
    def gpu_drawback(self) -> str:
        """The drawback of a method that is made for CPUs."""
        return "IREE's own fusion suits a GPU" if self.target.kind is TargetKind.GPU else ""


@dataclass(frozen=True)
class Match(Generic[Found]):
    offer: Offer
    found: Found


@dataclass(frozen=True)
class Choice(Generic[Found]):
    """A match that the plan chose."""

    site: Site
    found: Found
    candidate: Candidate
    panels: int
    shared: bool
    """Whether another read of the same value has the same method."""
    tile: str | None = None


class Method(ABC, Generic[Found]):
    """One way for a consumer to get at an inline weight."""

    name: ClassVar[str]
    """What a policy's `widen` calls it."""
    serves_stored: ClassVar[bool] = False
    """Whether it is also asked about tensors that need no widening, to change their layout."""

    @abstractmethod
    def match(self, site: Site) -> Match[Found] | Refusal:
        """Says whether it can serve a read. It must not change the IR."""

    def cost(self, candidate: Candidate, use: Use, offer: Offer, costs: Costs) -> float:
        """Estimates the nanoseconds that it adds to a call, from plain data alone."""
        return costs.through_scratch(candidate.elements)

    def anchor(self, choice: Choice[Found]) -> Op:
        """Returns the op before which `emit` inserts."""
        return choice.site.read.op

    def emit(self, choice: Choice[Found], sources: Sources) -> None:
        """Rewrites one read. The reads of all methods come in program order."""

    def emit_together(
        self, choices: Sequence[Choice[Found]], sources: Mapping[Block, Sources]
    ) -> None:
        """Rewrites all its reads in a module at once, after every other change to it.

        The choices are in program order, and there is no insertion point. `sources` has an entry
        for any block.
        """
