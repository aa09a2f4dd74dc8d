"""Makes a plan: legality first, then overrides, then the rules in order, then what stock does."""

from collections import defaultdict
from dataclasses import replace

from hoistcheck.analysis.records import Analysis, Candidate, Placement, Reason, meaning
from hoistcheck.methods.settings import Widen
from hoistcheck.policy.choosing import Chooser
from hoistcheck.policy.model import Override, Policy
from hoistcheck.policy.plan import Decision, Entry, Opinion
from hoistcheck.policy.revisions import with_shared_panels, without_bypassed
from hoistcheck.policy.rules import Model, Rule, Size
from hoistcheck.support.errors import InputError
from hoistcheck.support.toml_schema import suggest

_LEAST_SCRATCH_LIMIT = 1 << 20
_HOISTABLE = (Reason.HOISTED, Reason.NO_ESCAPE, Reason.IN_BRANCH)


def decide(analysis: Analysis, policy: Policy) -> tuple[Entry, ...]:
    """Returns a placement for each candidate and a method for each use, in the analysis's order."""
    if policy.is_stock:
        return tuple(Entry(candidate, _as_stock(candidate)) for candidate in analysis.candidates)
    entries = without_bypassed(_Planner(analysis, policy).entries())
    return tuple(with_shared_panels(entries, policy.costs.dynamic_reuse))


def scratch_limit(analysis: Analysis, policy: Policy) -> int:
    """Returns the size above which a weight goes through scratch in panels."""
    default = max(analysis.weight_bytes // 8, _LEAST_SCRATCH_LIMIT)
    return default if policy.scratch_limit is None else policy.scratch_limit


def _as_stock(candidate: Candidate) -> Decision:
    stock = candidate.stock
    return Decision(stock.placement, "default", stock.reason, stock.net_bytes, enforced=False)


class _Planner:
    def __init__(self, analysis: Analysis, policy: Policy) -> None:
        self._candidates = analysis.candidates
        self._placing, self._widening = _match_overrides(policy.overrides, analysis)
        limit = scratch_limit(analysis, policy)
        self._default_chooser = Chooser(
            policy.widen, policy.costs, limit, policy.tile, policy.activations
        )
        self._choosers: dict[str, Chooser] = {}
        for override in reversed([o for o in policy.overrides if o.tile or o.activations]):
            for candidate in filter(override.matches, analysis.candidates):
                before = self._chooser(candidate)
                self._choosers[candidate.id] = replace(
                    before,
                    tile=override.tile or before.tile,
                    activations=override.activations or before.activations,
                )
        overridden = {id_: o.placement for id_, o in self._placing.items() if o.placement}
        model = Model(analysis, overridden, self._inline_ns)
        self._rules = [rule.for_model(model) for rule in policy.rules]

    def entries(self) -> tuple[Entry, ...]:
        decisions: dict[str, Decision] = {}
        # For each candidate, the placements of those made from it.
        wanted: dict[str, set[Placement]] = defaultdict(set)
        for candidate in reversed(self._candidates):
            decision = self._absorb(candidate, self._judge(candidate), wanted[candidate.id])
            decisions[candidate.id] = decision = self._make_legal(candidate, decision)
            for source in candidate.sources:
                wanted[source].add(decision.placement)
        entries = []
        first: dict[tuple[str, Placement], str] = {}
        for candidate in self._candidates:
            decision = decisions[candidate.id]
            sources = (decisions[source] for source in candidate.sources)
            if not decision.enforced and candidate.has_source and any(map(_is_cut_off, sources)):
                # Left alone, it would make IREE hoist the source that must stay inline.
                decision = replace(decision, placement=Placement.INLINE, enforced=True)
            if decision.enforced:
                value = candidate.twin_of or candidate.id, decision.placement
                is_first = first.setdefault(value, candidate.id) == candidate.id
                counts = is_first and not decision.absorbed
                net_bytes = candidate.net_bytes_at(decision.placement) if counts else 0
                decision = self._with_methods(candidate, replace(decision, net_bytes=net_bytes))
            decisions[candidate.id] = decision
            entry = Entry(candidate, decision)
            entries.append(self._for_stored(entry) if entry.is_read_as_stored else entry)
        return tuple(entries)

    def _judge(self, candidate: Candidate) -> Decision:
        if candidate.is_root:
            return _as_stock(candidate)
        opinions = [_ask(rule, candidate) for rule in self._rules]
        if override := self._placing.get(candidate.id):
            said = Opinion("override", override.placement, Reason.OVERRIDDEN, override.origin)
            opinions.insert(0, said)
        for opinion in opinions:
            if opinion.placement and opinion.reason:
                decision = Decision(opinion.placement, opinion.rule, opinion.reason)
                break
        else:
            decision = self._default(candidate)
        return replace(decision, opinions=tuple(opinions))

    def _default(self, candidate: Candidate) -> Decision:
        reason = candidate.stock.first_run
        if not candidate.has_source:
            return _as_stock(candidate)
        if reason in _HOISTABLE:
            reason = Reason.COSTLY if candidate.costly else Reason.HOISTED
            return Decision(Placement.FOLD, "default", reason)
        if reason is Reason.TOO_LARGE and any(isinstance(rule, Size) for rule in self._rules):
            return Decision(Placement.FOLD, Size.name, Reason.WITHIN_THRESHOLD)
        return _as_stock(candidate)

    def _absorb(self, candidate: Candidate, decision: Decision, wanted: set[Placement]) -> Decision:
        """A value that no call needs is computed along with the stored values made from it."""
        if candidate.uses or not wanted or Placement.INLINE in wanted:
            return decision
        placement = Placement.LOAD if Placement.LOAD in wanted else Placement.FOLD
        shrinks_file = not candidate.cannot_fold and candidate.net_bytes <= 0
        if placement is Placement.LOAD and shrinks_file:
            return replace(decision, placement=Placement.FOLD, enforced=True)
        return replace(decision, placement=placement, reason=Reason.ABSORBED, enforced=True)

    def _make_legal(self, candidate: Candidate, decision: Decision) -> Decision:
        if not decision.enforced or decision.absorbed:
            return decision
        if not candidate.has_source:
            reason = Reason.NO_SOURCE
            return replace(_as_stock(candidate), reason=reason, opinions=decision.opinions)
        dynamic = "?" in candidate.result_type and decision.placement is not Placement.INLINE
        obstacle = candidate.cannot_fold if decision.placement is Placement.FOLD else None
        if not (obstacle := Reason.DYNAMIC_SHAPE if dynamic else obstacle):
            return decision
        placement = Placement.INLINE if dynamic else Placement.LOAD
        if decision.rule == "override":
            raise InputError(
                f"{self._placing[candidate.id].origin} wants {candidate.name} at "
                f'{decision.placement}, but {meaning(obstacle)}. Use placement = "{placement}".'
            )
        return replace(decision, placement=placement, reason=obstacle)

    def _with_methods(self, candidate: Candidate, decision: Decision) -> Decision:
        uses = candidate.uses if decision.placement is Placement.INLINE else ()
        override = self._widening.get(candidate.id)
        demand = override.widen if override and override.widen else Widen.AUTO
        widening = tuple(self._chooser(candidate).choose(candidate, use, demand) for use in uses)
        if override and uses and demand not in (Widen.AUTO, *(each.method for each in widening)):
            reasons = (each.reason for each in uses[0].refusals if each.method == demand)
            raise InputError(
                f"{override.origin} wants {candidate.name} widened as '{demand}', which its "
                f"{uses[0].consumer} consumer does not allow: {next(reasons, 'it is no method')}. "
                'Use widen = "just-in-time".'
            )
        return replace(decision, widening=widening)

    def _for_stored(self, entry: Entry) -> Entry:
        """No other method has anything to widen here, so a wish for one leaves the use to IREE."""
        candidate, chooser = entry.candidate, self._chooser(entry.candidate)
        override = self._widening.get(candidate.id)
        wish = override.widen if override and override.widen else chooser.preference
        widening = []
        for use in (each.at(entry.decision.read_at) for each in candidate.uses):
            offered = wish == Widen.AUTO or any(offer.method == wish for offer in use.offers)
            chosen = chooser.choose(candidate, use, wish if offered else Widen.COMPILER)
            widening.append(chosen if offered else replace(chosen, detail="it is not widened"))
        return entry.with_widening(widening)

    def _inline_ns(self, candidate: Candidate) -> float:
        chooser = self._chooser(candidate)
        return sum(chooser.choose(candidate, use).estimate_ns for use in candidate.uses)

    def _chooser(self, candidate: Candidate) -> Chooser:
        return self._choosers.get(candidate.id, self._default_chooser)


def _is_cut_off(decision: Decision) -> bool:
    return decision.enforced and (decision.placement is Placement.INLINE or decision.absorbed)


def _ask(rule: Rule, candidate: Candidate) -> Opinion:
    verdict = rule.judge(candidate)
    placement, reason = (Placement(verdict.placement), verdict.reason) if verdict else (None, None)
    return Opinion(rule.name, placement, reason, rule.describe(candidate))


def _match_overrides(
    overrides: tuple[Override, ...], analysis: Analysis
) -> tuple[dict[str, Override], dict[str, Override]]:
    """Returns, by candidate, the override that places it and the one that says how to widen it."""
    placing: dict[str, Override] = {}
    widening: dict[str, Override] = {}
    idle = []
    for override in overrides:
        matched = [each.id for each in analysis.candidates if override.matches(each)]
        if not matched:
            idle.append(f"{override.origin} matches no candidate.{_hint(override, analysis)}")
        for id_ in matched:
            if override.placement:
                placing.setdefault(id_, override)
            if override.widen:
                widening.setdefault(id_, override)
    if idle:
        raise InputError("\n".join(idle))
    return placing, widening


def _hint(override: Override, analysis: Analysis) -> str:
    names = list(dict.fromkeys(each.name for each in analysis.candidates if not each.is_root))
    for name in override.name:
        if name not in names and any(root.name == name for root in analysis.roots):
            return f" Nothing is computed from {name} alone, so there is nothing to place."
        if name not in names and (close := suggest(name, names)):
            return f" Its name is '{name}'.{close}"
    named = f" Its name is '{override.name[0]}'." if override.name else ""
    return f"{named} `hoistcheck analyze` lists the candidates."
