"""The variants of one policy under one set of flags.

Alike weights form a group, which has a few choices: a placement, or a way of widening. A point is
one choice for each group, and the first of each is what the policy does by itself. What a choice
adds in bytes and time comes from the planner and its cost model.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

from hoistcheck.analysis.records import Analysis, Candidate, Consumer, Placement
from hoistcheck.policy.model import Override, Policy
from hoistcheck.policy.plan import Decision, Entry
from hoistcheck.policy.planning import decide
from hoistcheck.policy.widening import Widen
from hoistcheck.support.errors import InputError
from hoistcheck.support.units import format_size
from hoistcheck.tuning.options import Limits
from hoistcheck.tuning.records import Recipe

Point = tuple[int, ...]

_MOST_GROUPS = 24
_SETTINGS = (Placement.FOLD, Placement.LOAD, Widen.FUSED, Widen.JUST_IN_TIME, Widen.COMPILER)
_ASSUMED_REUSE = 32


@dataclass(frozen=True)
class Sizes:
    """The planner's estimates, without code and activations."""

    constants: int = 0
    file: int = 0
    scratch: int = 0


@dataclass(frozen=True)
class Choice:
    """One thing to do with a group, and what it adds to the policy's own choice."""

    setting: Placement | Widen | None
    """None for the policy's own."""
    effects: tuple[Decision, ...]
    seconds: float
    constants: int
    file: int
    scratch: int
    """The group's own peak."""

    @property
    def methods(self) -> frozenset[Widen]:
        """How its weights are widened in a call. Empty if they are stored."""
        return frozenset(each.method for effect in self.effects for each in effect.widening)


@dataclass(frozen=True)
class Group:
    members: tuple[Candidate, ...]
    choices: tuple[Choice, ...]
    work: int
    """The products that its consumers take in a call."""

    @property
    def consumer(self) -> Consumer:
        return self.members[0].uses[0].consumer

    def describe(self) -> str:
        first, others = self.members[0], len(self.members) - 1
        size = format_size(sum(member.result_bytes for member in self.members))
        more = f" and {others} more like it" * bool(others)
        return (
            f"{first.name}{more}: {first.element_type} to {first.result_type} "
            f"for {self.consumer}, {size} if stored"
        )


def effect(decision: Decision) -> Decision:
    """Returns the part of a decision that bears on the build."""
    widening = tuple(replace(each, estimate_ns=0, detail="") for each in decision.widening)
    reason = decision.reason if decision.absorbed else ""
    return replace(decision, rule="", reason=reason, net_bytes=0, widening=widening, opinions=())


def estimate(analysis: Analysis, entries: Sequence[Entry]) -> Sizes:
    """Returns the sizes that a plan leads to."""
    embedded = sum(root.bytes for root in analysis.roots if not root.parameter)
    added = [(entry.decision.placement, entry.decision.net_bytes) for entry in entries]
    return Sizes(
        constants=analysis.weight_bytes + sum(size for _, size in added),
        file=embedded + sum(size for placement, size in added if placement is Placement.FOLD),
        scratch=_scratch(entries),
    )


class Space:
    """The points around a `base` policy."""

    def __init__(self, base: Recipe, analysis: Analysis, limits: Limits) -> None:
        self.base, self._analysis, self._policy = base, analysis, base.policy
        self._entries = decide(analysis, self._policy)
        self._sizes = estimate(analysis, self._entries)
        self._saves_file = limits.file_bytes is not None
        alike = sorted(self._alike(), key=lambda members: -_work(members))[:_MOST_GROUPS]
        parts = (part for members in alike for part in _affordable(members, self._room(limits)))
        self.groups = tuple(group for group in map(self._group, parts) if len(group.choices) > 1)

    @property
    def origin(self) -> Point:
        return (0,) * len(self.groups)

    def choices(self, point: Point) -> list[Choice]:
        return [group.choices[index] for group, index in zip(self.groups, point, strict=True)]

    def sizes(self, point: Point) -> Sizes:
        choices = self.choices(point)
        return Sizes(
            constants=self._sizes.constants + sum(choice.constants for choice in choices),
            file=self._sizes.file + sum(choice.file for choice in choices),
            scratch=max((choice.scratch for choice in choices), default=0),
        )

    def locate(self, recipe: Recipe) -> Point | None:
        """Returns the point that a policy amounts to, if it is one."""
        if recipe.flags != self.base.flags or (policy := recipe.policy).is_stock:
            return None
        effects = {e.candidate.id: effect(e.decision) for e in decide(self._analysis, policy)}
        point = []
        for group in self.groups:
            known = [choice.effects for choice in group.choices]
            found = tuple(effects[member.id] for member in group.members)
            if found not in known:
                return None
            point.append(known.index(found))
        return tuple(point)

    def recipe(self, point: Point, name: str) -> Recipe:
        overrides, notes = [], []
        for group, choice in zip(self.groups, self.choices(point), strict=True):
            if choice.setting:
                override = _override(group.members, choice.setting)
                widen = {"widen": str(override.widen)} if override.widen else {}
                placement = str(override.placement)
                overrides.append({"id": list(override.id), "placement": placement} | widen)
                notes.append(group.describe())
        return Recipe(name, self.base.table | {"override": overrides}, tuple(notes))

    def _room(self, limits: Limits) -> float | None:
        sizes = self._sizes
        used = {
            "constants_bytes": sizes.constants,
            "file_bytes": sizes.file,
            "footprint_bytes": sizes.constants + sizes.scratch,
        }
        return min((limit - used[name] for name, limit in limits.sizes.items()), default=None)

    def _alike(self) -> list[list[Candidate]]:
        groups: dict[Hashable, list[Candidate]] = defaultdict(list)
        for entry in self._entries:
            c, decision = entry.candidate, entry.decision
            at_stake = decision.placement is Placement.INLINE or decision.net_bytes > 0
            if c.has_source and c.uses and not c.scalar and decision.enforced and at_stake:
                uses = frozenset(replace(use, panels=1) for use in c.uses)
                types = c.element_type, c.result_type.rpartition("x")[2]
                magnitude = c.result_bytes.bit_length() // 2
                groups[types, uses, magnitude, c.cannot_fold, decision.placement].append(c)
        return list(groups.values())

    def _group(self, members: Sequence[Candidate]) -> Group:
        choices = [self._choice(members, None, self._policy)]
        for setting in _SETTINGS:
            # Where a value can fold, making it at load saves only file size.
            if setting is Placement.LOAD and not (self._saves_file or members[0].cannot_fold):
                continue
            policy = replace(self._policy, overrides=(_override(members, setting),))
            try:
                choice = self._choice(members, setting, policy)
            except InputError:
                continue
            if all(choice.effects != other.effects for other in choices):
                choices.append(choice)
        return Group(tuple(members), tuple(choices), _work(members))

    def _choice(
        self, members: Sequence[Candidate], setting: Placement | Widen | None, policy: Policy
    ) -> Choice:
        entries = decide(self._analysis, policy) if setting else self._entries
        ids = {member.id for member in members}
        own = [entry for entry in entries if entry.candidate.id in ids]
        sizes = estimate(self._analysis, entries)
        return Choice(
            setting,
            effects=tuple(effect(entry.decision) for entry in own),
            seconds=_seconds(entries) - _seconds(self._entries),
            constants=sizes.constants - self._sizes.constants,
            file=sizes.file - self._sizes.file,
            scratch=_scratch(own),
        )


def _override(members: Sequence[Candidate], setting: Placement | Widen) -> Override:
    ids = tuple(member.id for member in members)
    if isinstance(setting, Placement):
        return Override(id=ids, placement=setting)
    return Override(id=ids, placement=Placement.INLINE, widen=setting)


def _affordable(members: list[Candidate], room: float | None) -> Iterator[list[Candidate]]:
    """Splits a group of which there is room to store only a part."""
    count, total = 0, 0
    for member in members:
        total += member.result_bytes if member.cannot_fold else member.net_bytes
        count += room is None or total <= room
    yield from filter(None, (members[:count], members[count:]))


def _work(members: Sequence[Candidate]) -> int:
    """A look-up reads few of a table's elements, so it counts for next to nothing."""
    return sum(
        1 if use.consumer is Consumer.GATHER else member.elements * (use.reuse or _ASSUMED_REUSE)
        for member in members
        for use in member.uses
    )


def _seconds(entries: Sequence[Entry]) -> float:
    return sum(each.estimate_ns for entry in entries for each in entry.decision.widening) / 1e9


def _scratch(entries: Sequence[Entry]) -> int:
    """Weights that are widened just in time take turns. Left to IREE, they may all be live."""
    uses = [(e.candidate.result_bytes, each) for e in entries for each in e.decision.widening]
    in_turn = (size // each.panels for size, each in uses if each.method is Widen.JUST_IN_TIME)
    at_once = (size for size, each in uses if each.method is Widen.COMPILER)
    return max(in_turn, default=0) + sum(at_once)
