"""What every method provides.

The analysis asks each method to match each read of a candidate. The plain data of the answers goes
on the `Use`, where the policy chooses by cost. The chosen match is then handed back to be emitted.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Generic, TypeVar, cast

from hoistcheck.analysis.expressions import Expressions, Read, moves_data
from hoistcheck.analysis.records import Candidate, Offer, Placement, Reason, Refusal, Use
from hoistcheck.expr.terms import buffers_in
from hoistcheck.ir.graph import Node, Op
from hoistcheck.lifting.formulas import Formula, formula_of
from hoistcheck.lifting.tensors import Tensors
from hoistcheck.methods.settings import Costs
from hoistcheck.methods.sources import Sources
from hoistcheck.toolchain.targets import Target, TargetKind

Found = TypeVar("Found")
"""Whatever a method keeps from `match` for `emit`. It may hold MLIR handles."""


class EmitError(Exception):
    """A method found, while emitting, that it cannot serve a use. The use then gets another."""


class Scope:
    """What the sites of one module share."""

    def __init__(
        self, expressions: Expressions, candidates: Mapping[Node, Candidate], target: Target
    ) -> None:
        self.expressions, self.candidates, self.target = expressions, candidates, target
        self._tensors, self._notes = Tensors(expressions.graph), dict[object, Any]()

    def notes(self, kind: Callable[["Scope"], Found]) -> Found:
        """Returns a method's notes on the whole module, which its first site makes."""
        if kind not in self._notes:
            self._notes[kind] = kind(self)
        return cast(Found, self._notes[kind])

    def is_start(self, node: Node) -> bool:
        """Do methods read a chain from here on? It is a root, or a candidate that is free to store.

        That holds under any policy, so the methods are asked before anything is placed.
        """
        found = self.candidates.get(node)
        hoistable = found and found.stock.first_run in (Reason.HOISTED, Reason.NO_ESCAPE)
        is_free = found and hoistable and found.is_compact and found.sources_die
        return bool(is_free) or node in self.expressions.hoisting.roots

    def formula(self, node: Node) -> Formula | None:
        """Returns a value in terms of the starts of its chain, and of the cuts that compute."""

        def is_leaf(each: Node) -> bool:
            computes = each in self.expressions.cuts and not moves_data(each)
            return computes or (each is not node and self.is_start(each))

        computed = self.expressions.has_data(node) and node not in self.expressions.roots
        return formula_of(self._tensors, node, is_leaf) if computed else None


@dataclass(frozen=True)
class Site:
    """One read of a constant value, as a method sees it."""

    scope: Scope
    read: Read
    use: Use
    source: Node
    """The root or candidate. The op may read it through a view."""
    placement: Placement
    """Anything but `inline` says that the source is read as it is stored."""

    @cached_property
    def formula(self) -> Formula | None:
        """The value that is read, in terms of the tensors that the module stores."""
        return self.scope.formula(self.read.node)

    @cached_property
    def skips(self) -> tuple[str, ...]:
        """The ids of the other candidates that the formula reads through."""
        candidates = self.scope.candidates
        if not self.formula or not candidates[self.source].sources:
            return ()
        leaves = {self.formula.nodes[each] for each in buffers_in(self.formula.term)}
        chain = self.scope.expressions.chain(self.source, leaves.__contains__)[:-1]
        return tuple(candidates[n].id for n in chain if n in candidates and n not in leaves)

    @property
    def may_replace_consumer(self) -> bool:
        """Where a contraction multiplies two computed constants, only the second's method may."""
        contraction = self.read.contraction
        if not contraction or not contraction.only_casts:
            return False
        return contraction.weight == 1 or not self.scope.expressions.is_computed(
            self.read.op.operands[1]
        )

    @property
    def is_expansion(self) -> bool:
        """Is it a table or a broadcast, which IREE can often make inside its consumer?"""
        growth = self.scope.expressions.growth[self.read.node]
        return not (growth.compact or growth.widened or self.use.consumer.contracts)

    @property
    def gpu_drawback(self) -> str:
        """The drawback of a method that is made for CPUs."""
        return "IREE's own fusion suits a GPU" if self.scope.target.kind is TargetKind.GPU else ""


@dataclass(frozen=True)
class Match(Generic[Found]):
    offer: Offer
    found: Found


@dataclass(frozen=True)
class Choice(Generic[Found]):
    """A match that the plan chose."""

    method: str
    site: Site
    found: Found
    candidate: Candidate
    panels: int
    shared: bool
    """Whether another read of the same value has the same method."""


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
        """Rewrites one read of an inline weight. The reads of all methods come in program order."""
