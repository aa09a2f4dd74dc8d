"""Chooses the next trials from those so far.

It tries the contenders that the analysis cannot rule out. It keeps no state but what it can work
out again, so a run resumes from its log.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property

from hoistcheck.policy.planning import decide
from hoistcheck.support.units import format_size
from hoistcheck.toolchain.flags import Flags
from hoistcheck.tuning.options import Limits
from hoistcheck.tuning.records import Recipe, Skipped, Trial
from hoistcheck.tuning.search import ranking
from hoistcheck.tuning.search.contenders import FLAGS, contenders
from hoistcheck.tuning.search.evaluator import Evaluator
from hoistcheck.tuning.search.plan_sizes import estimate

_ALWAYS_TRIED = ("stock", "compact")
_ESTIMATE_ERROR = 1.05
_CLEAR_LOSS = 1.25


class Search:
    """The search for one model under some limits."""

    def __init__(self, evaluator: Evaluator, limits: Limits) -> None:
        self._evaluator, self._limits = evaluator, limits

    def propose(self, trials: Sequence[Trial], left: int) -> list[Recipe]:
        """Returns the next builds. Flags that have clearly lost wait until the rest are tried."""
        most = min(left, self._evaluator.width)
        return self._untried(trials, most, opening=True) or self._untried(trials, most)

    def skipped(self, trials: Sequence[Trial]) -> Iterator[Skipped]:
        """Yields the contenders that have had no trial, and why."""
        builds = {trial.fingerprint: trial.name for trial in trials}
        surveyed = {trial.recipe.flags for trial in trials if trial.ok}
        for recipe in self._contenders:
            if recipe.name in builds.values():
                continue
            reason = self._too_large[recipe.name]
            if not reason and (recipe.flags in surveyed or recipe.policy.is_stock):
                twin = builds.get(self._evaluator.fingerprint(recipe))
                reason = twin and f"the same build as {twin}"
            yield Skipped(recipe.name, reason or "no trial was left")

    @cached_property
    def _contenders(self) -> list[Recipe]:
        return contenders(
            self._evaluator.survey(()), self._evaluator.flags, self._evaluator.known_flags
        )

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
            if (build := self._evaluator.fingerprint(recipe)) not in builds:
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
        analysis = self._evaluator.survey(()).analysis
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
