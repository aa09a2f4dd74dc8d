"""Chooses the next trials from those so far.

It opens with the contenders that the analysis cannot rule out, and then refines those that are
built on `compact`. It keeps no state but what it can work out again, so a run resumes from its log.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import count

from hoistcheck.policy.planning import decide
from hoistcheck.support.errors import HoistcheckError
from hoistcheck.support.units import format_size
from hoistcheck.toolchain.flags import Flags
from hoistcheck.tuning import ranking
from hoistcheck.tuning.contenders import FLAGS, contenders
from hoistcheck.tuning.lab import Lab
from hoistcheck.tuning.options import Limits
from hoistcheck.tuning.records import Recipe, Skipped, Trial
from hoistcheck.tuning.refining import Prospect, Refiner
from hoistcheck.tuning.space import Point, Space, estimate

_ALWAYS_TRIED = ("stock", "compact")
_ESTIMATE_ERROR = 1.05
_CLEAR_LOSS = 1.25
_LEAST_PROMISE = 0.002
_PROMISE_OF_A_CONTENDER = 0.02
_SECONDS_A_PRODUCT = 1e-10
"""Stands in for timings where trials are only exported."""


class Search:
    """The search for one model under some limits."""

    def __init__(self, lab: Lab, limits: Limits, budget: int) -> None:
        self._lab, self._limits = lab, limits
        self._opening = max(budget - budget // 3, len(_ALWAYS_TRIED))
        self._spaces: dict[str, Space] = {}
        self._points: dict[tuple[str, str], Point | None] = {}

    def propose(self, trials: Sequence[Trial], made: int, left: int) -> list[Recipe]:
        """Returns the next builds, when this search has `made` some of `trials` itself."""
        if made < self._opening and (
            recipes := self._untried(
                trials, min(left, self._opening - made, self._lab.width), opening=True
            )
        ):
            return recipes
        # Each measurement improves the next choice, so refining never takes all trials at once.
        recipes, expected = [], list(trials)
        for _ in range(min(self._lab.width, max(left // 3, 1))):
            if not (trial := self._next(expected)):
                break
            recipes.append(trial.recipe)
            expected.append(trial)
        return recipes

    def skipped(self, trials: Sequence[Trial]) -> Iterator[Skipped]:
        """Yields the contenders that have had no trial, and why."""
        builds = {trial.fingerprint: trial.name for trial in trials}
        surveyed = {trial.recipe.flags for trial in trials if trial.ok}
        for recipe in self._contenders:
            if recipe.name in builds.values():
                continue
            reason = self._too_large[recipe.name]
            if not reason and (recipe.flags in surveyed or recipe.policy.is_stock):
                twin = builds.get(self._lab.fingerprint(recipe))
                reason = twin and f"the same build as {twin}"
            yield Skipped(recipe.name, reason or "no trial was left")

    @cached_property
    def _contenders(self) -> list[Recipe]:
        return contenders(self._lab.survey(()), self._lab.flags, self._lab.known_flags)

    def _untried(
        self, trials: Sequence[Trial], most: int, *, opening: bool = False
    ) -> list[Recipe]:
        recipes: list[Recipe] = []
        names, builds = {t.name for t in trials}, {t.fingerprint for t in trials}
        for recipe in self._contenders:
            if len(recipes) == most or recipe.name in names or self._too_large[recipe.name]:
                continue
            if opening and _can_wait(recipe, trials):
                continue
            if (build := self._lab.fingerprint(recipe)) not in builds:
                builds.add(build)
                recipes.append(recipe)
        return recipes

    @cached_property
    def _too_large(self) -> dict[str, str | None]:
        return {recipe.name: self._why_too_large(recipe) for recipe in self._contenders}

    def _why_too_large(self, recipe: Recipe) -> str | None:
        """Goes by the analysis without the recipe's flags, and by stock's first hoisting run."""
        if recipe.name in _ALWAYS_TRIED or not self._limits.sizes:
            return None
        analysis = self._lab.survey(()).analysis
        compact = next(each for each in self._contenders if each.name == "compact")
        least = estimate(analysis, decide(analysis, compact.policy))
        sizes = estimate(analysis, decide(analysis, recipe.policy))
        if set(FLAGS["zero"]) <= set(recipe.flags):
            sizes = least
        for name, limit in self._limits.sizes.items():
            size, where = (sizes.file, "file") if name == "file_bytes" else (sizes.constants, "")
            if size > limit * _ESTIMATE_ERROR:
                return f"an estimated {format_size(size)} of {where or 'constants'}"
        return None

    def _next(self, trials: Sequence[Trial]) -> Trial | None:
        """Returns what the most promising build is expected to give."""
        builds, names = {t.fingerprint for t in trials}, {t.name for t in trials}
        likely = self._untried(trials, 1, opening=True)
        for space, prospect in sorted(self._prospects(trials), key=lambda pair: -pair[1].promise):
            if prospect.promise < (_PROMISE_OF_A_CONTENDER if likely else _LEAST_PROMISE):
                break
            name = next(n for i in count(1) if (n := f"{space.base.name}/{i}") not in names)
            recipe = space.recipe(prospect.point, name)
            if (build := self._lab.fingerprint(recipe)) not in builds:
                alike = (each for each in self._contenders if each.flags == recipe.flags)
                recipe = next((r for r in alike if self._lab.fingerprint(r) == build), recipe)
                return replace(prospect.forecast, recipe=recipe, fingerprint=build)
        for recipe in likely or self._untried(trials, 1):
            return Trial(recipe=recipe, fingerprint=self._lab.fingerprint(recipe))
        return None

    def _prospects(self, trials: Sequence[Trial]) -> Iterator[tuple[Space, Prospect]]:
        sized = [trial for trial in trials if trial.ok and trial.file_bytes is not None]
        timed = [trial for trial in sized if trial.latency_seconds is not None]
        for base in self._contenders:
            alike = [trial for trial in sized if trial.recipe.flags == base.flags]
            if base.table["extends"] != "compact" or all(t.recipe.policy.is_stock for t in alike):
                continue
            # IREE's fusion bears only on weights that are left to it, so it must have shown a gain.
            if "widen" in base.table and ranking.best(timed, self._limits) not in alike:
                continue
            if base.name not in self._spaces:
                analysis = self._lab.survey(base.flags).analysis
                self._spaces[base.name] = Space(base, analysis, self._limits)
            space = self._spaces[base.name]
            located = [(p, t) for t in trials if (p := self._locate(space, t)) is not None]
            seen = [(point, _timed(space, point, t)) for point, t in located if t in sized]
            if space.groups and seen:
                own = [trial for _, trial in seen]
                rivals = timed if len(timed) == len(sized) else own
                refiner = Refiner(space, seen, self._limits)
                prospects = refiner.prospects(rivals, {point for point, _ in located})
                yield from ((space, prospect) for prospect in prospects)

    def _locate(self, space: Space, trial: Trial) -> Point | None:
        key = space.base.name, trial.fingerprint
        if key not in self._points:
            try:
                self._points[key] = space.locate(trial.recipe)
            except HoistcheckError:
                self._points[key] = None
        return self._points[key]


def _can_wait(recipe: Recipe, trials: Sequence[Trial]) -> bool:
    """Do the trials so far speak against a contender's flags?"""

    def fastest(tiled: bool) -> float | None:
        times = (t.latency_seconds for t in trials if t.ok and _is_tiled(t.recipe) == tiled)
        return min(filter(None, times), default=None)

    if not recipe.flags:
        return False
    if "widen" in recipe.table:
        # `compact` with IREE's fusion is worth an early trial if that fusion served stock.
        alike = (t for t in trials if t.ok and _is_tiled(t.recipe) == _is_tiled(recipe))
        fused = [trial for trial in alike if set(recipe.flags) <= set(trial.recipe.flags)]
        lead = min((ranking.latency(t) for t in trials if t.ok), default=0)
        return all(ranking.latency(trial) >= lead * _CLEAR_LOSS for trial in fused)
    own, other = fastest(_is_tiled(recipe)), fastest(not _is_tiled(recipe))
    is_plain = recipe.table["extends"] == "stock"
    return bool(is_plain and own and other and own > other * _CLEAR_LOSS)


def _is_tiled(recipe: Recipe) -> bool:
    return Flags(recipe.flags).data_tiling


def _timed(space: Space, point: Point, trial: Trial) -> Trial:
    """Gives a trial that was not run the latency that the cost model expects."""
    if ranking.latency(trial) < float("inf"):
        return trial
    call = sum(
        group.work * _SECONDS_A_PRODUCT - min(choice.seconds for choice in group.choices)
        for group in space.groups
    )
    return replace(trial, latency_seconds=call + sum(c.seconds for c in space.choices(point)))
