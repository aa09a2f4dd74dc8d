"""Chooses the next contenders from the trials so far.

It keeps no state but what it can work out again, so a run resumes from its log.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property

from hoistcheck.policy.planning import decide
from hoistcheck.support.units import format_size
from hoistcheck.toolchain.flags import Flags
from hoistcheck.tuning.options import Limits
from hoistcheck.tuning.records import Layer, Recipe, Skipped, Trial
from hoistcheck.tuning.search import ranking
from hoistcheck.tuning.search.contenders import FLAGS, contenders, recipe_for
from hoistcheck.tuning.search.evaluator import Evaluator
from hoistcheck.tuning.search.plan_sizes import estimate

_ESTIMATE_ERROR = 1.05
_NEARLY_ALL = 0.8


class Proposals:
    """The contenders for one model under some limits."""

    def __init__(self, evaluator: Evaluator, limits: Limits) -> None:
        self._evaluator, self._limits = evaluator, limits
        self.layers: Sequence[Layer] = ()
        """Those that were timed alone."""

    def next(self, trials: Sequence[Trial], most: int) -> list[Recipe]:
        """Returns builds that could win. The first of a family goes without its relatives."""
        recipes: list[Recipe] = []
        names, builds = {t.name for t in trials}, {t.fingerprint for t in trials}
        families = {_family(trial.recipe) for trial in trials}
        for recipe in self._contenders:
            if len(recipes) == most or recipe.name in names or self._objection(recipe, trials):
                continue
            if _family(recipe) in set(map(_family, recipes)) - families:
                continue
            if (build := self._evaluator.fingerprint(recipe)) not in builds:
                builds.add(build)
                recipes.append(recipe)
        return recipes

    def skipped(self, trials: Sequence[Trial]) -> Iterator[Skipped]:
        """Yields the contenders that have had no trial, and why."""
        builds = {trial.fingerprint: trial.name for trial in trials}
        surveyed = {trial.recipe.flags for trial in trials if trial.ok}
        for recipe in self._contenders:
            if recipe.name in builds.values():
                continue
            reason = self._objection(recipe, trials)
            if not reason and (recipe.flags in surveyed or recipe.policy.is_stock):
                twin = builds.get(self._evaluator.fingerprint(recipe))
                reason = twin and f"the same build as {twin}"
            yield Skipped(recipe.name, reason or "no trial was left")

    @cached_property
    def _contenders(self) -> list[Recipe]:
        evaluator = self._evaluator
        return contenders(evaluator.survey(()), evaluator.flags, evaluator.known_flags)

    def _objection(self, recipe: Recipe, trials: Sequence[Trial]) -> str | None:
        if too_large := self._too_large[recipe.name]:
            return too_large
        family = _family(recipe)
        if family == "placements":
            return "its placements were timed layer by layer" if self.layers else None
        if family == "layouts" and _kernels_lead(self.layers):
            return (
                "its flags would turn off the kernels, which serve nearly all of the layers' time"
            )
        # Plain stock says little of its flags, unless IREE's fusion was timed on each layer.
        judges = [t for t in trials if t.ok and (t.recipe.flags or self.layers)]
        best = min(
            (t for t in judges if _family(t.recipe) == family), key=ranking.latency, default=None
        )
        lead = min(map(ranking.latency, ranking.fitting(trials, self._limits.sizes)), default=None)
        if best and lead and ranking.latency(best) > lead * ranking.FAR_APART:
            return f"{best.name}, which is like it, was far slower"
        return None

    @cached_property
    def _too_large(self) -> dict[str, str | None]:
        return {recipe.name: self._why_too_large(recipe) for recipe in self._contenders}

    def _why_too_large(self, recipe: Recipe) -> str | None:
        """Goes by the analysis without the recipe's flags, and by stock's first hoisting run."""
        if not self._limits.sizes:
            return None
        analysis = self._evaluator.survey(()).analysis
        like = recipe_for("compact") if set(FLAGS["zero"]) <= set(recipe.flags) else recipe
        sizes = estimate(analysis, decide(analysis, like.policy))
        for name, limit in self._limits.sizes.items():
            size, where = (sizes.file, "file") if name == "file_bytes" else (sizes.constants, "")
            if size > limit * _ESTIMATE_ERROR:
                return f"an estimated {format_size(size)} of {where or 'constants'}"
        return None


def _kernels_lead(layers: Sequence[Layer]) -> bool:
    """Do layers that a kernel serves take nearly all the time? Only a kernel has tiles."""
    total = served = 0.0
    for layer in layers:
        time = len(layer.own) * layer.seconds(layer.fastest)
        total += time
        if any(variant.setting.tile for variant in layer.variants):
            served += time
    return served > _NEARLY_ALL * total


def _family(recipe: Recipe) -> str:
    """Says what a recipe leaves to IREE: the weights' layouts, their widening, or neither."""
    if Flags(recipe.flags).data_tiling or FLAGS["im2col"][0] in recipe.flags:
        return "layouts"
    return "widening" if recipe.table.get("extends") == "stock" else "placements"
