"""Runs the trials on one model: builds, measures, verifies and logs each."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from statistics import median

from hoistcheck.methods.settings import Activations
from hoistcheck.policy.loading import load_policy
from hoistcheck.policy.planning import decide
from hoistcheck.support.errors import ToolError
from hoistcheck.support.units import format_seconds, format_size
from hoistcheck.tuning.options import Limits, TuneOptions
from hoistcheck.tuning.records import Layer, Recipe, Skipped, Status, Trial
from hoistcheck.tuning.search import ranking
from hoistcheck.tuning.search.contenders import recipe_for
from hoistcheck.tuning.search.error_budget import ErrorBudget
from hoistcheck.tuning.search.evaluator import Evaluator, OutOfTimeError, Reading
from hoistcheck.tuning.search.proposals import Proposals
from hoistcheck.tuning.search.solver import Solver
from hoistcheck.tuning.search.trial_log import TrialLog
from hoistcheck.verify.outputs import compare_outputs
from hoistcheck.verify.tolerances import default_tolerance

_log = logging.getLogger(__name__)
_SEARCH_ROUNDS = 3
_LONG_SECONDS = 1
_MOST_ATTEMPTS = 4
_PLAN_TRIALS = 2
"""The trials that are kept for the plans under a new leader's flags."""
_ALWAYS_RUN = 2
"""The trials that no time limit stops: stock, and one to compare with it."""


def verified(reading: Reading, reference: Reading, tolerance: float) -> Trial:
    """Returns a reading's trial, marked as wrong if its outputs are not the reference's."""
    if reading.outputs is None or reference.outputs is None:
        return reading.trial
    comparison = compare_outputs(reading.outputs, reference.outputs, tolerance)
    trial = replace(reading.trial, output_error=comparison.error)
    if reading.held_out and comparison.error is not None:
        errors = dict(enumerate(each.error or 0 for each in comparison.outputs))
        held_out = max(errors.pop(position) for position in reading.held_out)
        searched = max(errors.values(), default=0)
        trial = replace(trial, searched_error=searched, held_out_error=held_out)
    if comparison.passed:
        return trial
    failure = f"against {reference.trial.name}, {comparison.summary}"
    return replace(trial, status=Status.WRONG, failure=failure)


def tolerance_for(evaluator: Evaluator, options: TuneOptions) -> float:
    """Returns the user's tolerance, or else the one that suits the model."""
    if options.tolerance is not None:
        return options.tolerance
    return default_tolerance(evaluator.survey(()).analysis.precisions)


def may_round(evaluator: Evaluator, options: TuneOptions) -> bool:
    """Has the user given a tolerance to spend, and can any layer round its input for that?"""
    if not options.tolerance:
        return False
    entries = decide(evaluator.survey(()).analysis, load_policy("fast"))
    return any(w.activations is Activations.INT8 for e in entries for w in e.decision.widening)


class Study:
    """The trials so far, those in the log included."""

    def __init__(
        self,
        evaluator: Evaluator,
        limits: Limits,
        options: TuneOptions,
        log: TrialLog,
        started: float,
    ) -> None:
        self._evaluator, self._limits, self._options, self._log = evaluator, limits, options, log
        self.trials, self._made = log.read()
        self._end = None if options.time_limit is None else started + options.time_limit
        self._reference: Reading | None = None
        self.layers: Sequence[Layer] = ()
        self.layers_of: str | None = None
        self._refined: set[tuple[str, ...]] = set()

    @property
    def reference(self) -> Trial | None:
        """The first trial that ran, which is stock unless that failed."""
        return next((trial for trial in self.trials if trial.ok), None)

    def search(self, start: Recipe | None = None) -> tuple[Skipped, ...]:
        """Makes the trials of a search from `start`. Returns the contenders that it left out."""
        proposals = Proposals(self._evaluator, self._limits)
        opening = [recipe_for("stock"), recipe_for("compact"), *filter(None, [start])]
        with self._until_time_is_up():
            _, *own = self._try(opening)
            if bases := [trial for trial in own if trial and _can_be_refined(trial)]:
                self._refine(bases[-1])
            if may_round(self._evaluator, self._options):
                self._try([recipe_for("fast")])
            proposals.layers = self.layers
            while (left := self._left - (_PLAN_TRIALS if self._new_leader() else 0)) > 0:
                self._check_time()
                if not (recipes := proposals.next(self.trials, min(left, self._evaluator.width))):
                    break
                self._try(recipes)
            if leader := self._new_leader():
                self._refine(leader)
        return tuple(proposals.skipped(self.trials))

    def go_on(self, trials: Sequence[Trial], base: Trial, layers: Sequence[Layer]) -> list[Trial]:
        """Returns the trials of the plans that follow from timings which were made elsewhere."""
        self.trials = list(trials)
        with self._until_time_is_up():
            self._try_plans(base, layers)
        return self.trials[len(trials) :]

    def run_all(self, recipes: Sequence[Recipe]) -> list[Trial | None]:
        """Returns a trial for each recipe, or None if time ran out. Like builds share one."""
        builds = [self._evaluator.fingerprint(recipe) for recipe in recipes]
        wanted: dict[str, Recipe] = {}
        for build, recipe in zip(builds, recipes, strict=True):
            wanted.setdefault(build, recipe)
        # The log may hold points of an earlier grid, and other names for those of this one.
        logged = (trial for trial in self.trials if trial.fingerprint in wanted)
        self.trials = [replace(trial, recipe=wanted.pop(trial.fingerprint)) for trial in logged]
        self._made = len(self.trials)
        with self._until_time_is_up():
            self._run(list(wanted.values()), len(set(builds)))
        made = {trial.fingerprint: trial for trial in self.trials}
        return [
            replace(made[build], recipe=recipe) if build in made else None
            for recipe, build in zip(recipes, builds, strict=True)
        ]

    def confirm(self, trials: Sequence[Trial]) -> list[Trial]:
        """Measures trials again, side by side."""
        recipes = list({trial.fingerprint: trial.recipe for trial in trials}.values())
        if not recipes:
            return []
        self._evaluator.build(recipes)
        _log.info("measuring again, in turns: %s", "; ".join(recipe.name for recipe in recipes))
        return [reading.trial for reading in self._evaluator.measure(recipes)]

    @property
    def _left(self) -> int:
        return self._options.trials - self._made

    def _new_leader(self) -> Trial | None:
        """Returns the leader, if it has flags under which no layers were timed."""
        leader = ranking.best([trial for trial in self.trials if trial.samples], self._limits)
        is_new = leader and _can_be_refined(leader) and leader.recipe.flags not in self._refined
        return leader if is_new else None

    def _refine(self, base: Trial) -> None:
        self._refined.add(base.recipe.flags)
        if self._left <= 0:
            return
        self._check_time()
        try:
            rounds = may_round(self._evaluator, self._options)
            layers = self._evaluator.time_layers(base.recipe, rounds)
        except ToolError as error:
            _log.warning("the layers of %s cannot be timed alone: %s", base.name, error)
            return
        self.layers, self.layers_of = layers, base.name
        if layers:
            self._try_plans(base, layers)

    def _try_plans(self, base: Trial, layers: Sequence[Layer]) -> None:
        """Tries the best plans for a trial's layers. Its sizes and error correct the next."""
        budget = ErrorBudget.of(layers, tolerance_for(self._evaluator, self._options))
        anchor, anchored = base, Solver(layers, self._limits).origin
        for _ in range(_MOST_ATTEMPTS):
            solver = Solver(layers, self._limits, budget.exact)
            plans, taken = solver.solve(anchor, anchored), {trial.name for trial in self.trials}
            names = (name for n in count(1) if (name := f"{base.name}/{n}") not in taken)
            first, *_ = self._try([solver.recipe(base.recipe, p, next(names)) for p in plans])
            if not (first and first.samples):
                return
            is_over = first.ok and first is not anchor and ranking.excess(first, self._limits.given)
            corrected = budget.after(first)
            if not (is_over or corrected):
                return
            budget = corrected or budget
            if is_over:
                anchor, anchored = first, plans[0]

    def _try(self, recipes: Sequence[Recipe]) -> list[Trial | None]:
        """Returns each recipe's trial, which it makes unless there is one or none is left."""
        builds = [self._evaluator.fingerprint(recipe) for recipe in recipes]
        made = {trial.fingerprint for trial in self.trials}
        missing: dict[str, Recipe] = {}
        for build, recipe in zip(builds, recipes, strict=True):
            if build not in made and len(missing) < self._left:
                missing.setdefault(build, recipe)
        self._run(list(missing.values()), self._options.trials)
        trials = {trial.fingerprint: trial for trial in self.trials}
        return [trials.get(build) for build in builds]

    @contextmanager
    def _until_time_is_up(self) -> Iterator[None]:
        try:
            yield
        except OutOfTimeError:
            _log.warning("the time limit is reached, after %d trials.", len(self.trials))
        finally:
            self._evaluator.deadline = None

    def _check_time(self) -> None:
        if self._end is not None and len(self.trials) >= _ALWAYS_RUN:
            self._evaluator.deadline = self._end
            if time.monotonic() >= self._end:
                raise OutOfTimeError

    def _run(self, recipes: Sequence[Recipe], total: int) -> None:
        width = self._evaluator.width
        for position, recipe in enumerate(recipes):
            self._check_time()
            if position % width == 0:
                self._evaluator.build(recipes[position : position + width])
            trial = self._measure(recipe)
            self._log.append(trial)
            self.trials.append(trial)
            self._made += 1
            _log.info("trial %d/%d: %s%s", self._made, total, _describe(trial), self._leader())

    def _measure(self, recipe: Recipe) -> Trial:
        """A trial takes turns with the leader, so that the machine's drift cancels."""
        sized = ranking.fitting(self.trials, self._limits.sizes)
        pace = min(sized, key=ranking.latency, default=self.reference)
        # After a resumption, the reference runs once more for its outputs.
        others = [pace, None if self._reference else self.reference]
        recipes = list({t.fingerprint: t.recipe for t in others if t and t.samples}.values())
        self._evaluator.build(recipes)
        # With no pacemaker a timing only sets the scale, and a long call evens out its own noise.
        once = not pace or ranking.latency(pace) > _LONG_SECONDS
        rounds = 1 if once else _SEARCH_ROUNDS
        reading, *rest = self._evaluator.measure([recipe, *recipes], rounds)
        if not self._reference and (first := rest[-1] if rest else reading).trial.ok:
            self._reference = first
        if not reading.trial.ok or not reading.trial.samples:
            return reading.trial
        if not self._reference:
            failure = f"its outputs cannot be verified: {rest[-1].trial.failure}"
            return replace(reading.trial, status=Status.FAILED, failure=failure)
        trial = verified(reading, self._reference, tolerance_for(self._evaluator, self._options))
        seconds = median(trial.samples)
        if pace and rest and rest[0].trial.ok:
            pairs = zip(trial.samples, rest[0].trial.samples, strict=True)
            seconds = ranking.latency(pace) * median(own / other for own, other in pairs)
        return replace(trial, latency_seconds=seconds)

    def _leader(self) -> str:
        leader = ranking.best(self.trials, self._limits)
        if not leader:
            return "; nothing fits yet" if self._limits.given and self.trials[-1].samples else ""
        if not leader.latency_seconds:
            return ""
        return f"; best so far: {leader.name}, {format_seconds(leader.latency_seconds)}"


def _can_be_refined(trial: Trial) -> bool:
    return trial.ok and not trial.recipe.policy.is_stock and "override" not in trial.recipe.table


def _describe(trial: Trial) -> str:
    if trial.failure:
        return f"{trial.name} {trial.status}: {trial.failure.splitlines()[0].rstrip('.:')}"
    figures = [format_seconds(trial.latency_seconds)] if trial.latency_seconds else []
    figures.append(f"{format_size(trial.constants_bytes or 0)} of constants")
    if trial.output_error:
        figures.append(f"an error of {trial.output_error:.2g}")
    return f"{trial.name}, {', '.join(figures)}"
