"""Tiny models for the real compiler, and a evaluator whose figures come from a formula."""

import math
import random
from dataclasses import dataclass, field, replace

import numpy as np

from hoistcheck.analysis.records import (
    Analysis,
    Consumer,
    Precision,
)
from hoistcheck.pipeline.layer_records import LayerShape
from hoistcheck.policy.planning import decide
from hoistcheck.toolchain.command_line import name_of
from hoistcheck.toolchain.flags import Flags
from hoistcheck.toolchain.targets import TargetKind
from hoistcheck.tuning.executors.cache import digest
from hoistcheck.tuning.options import TuneOptions
from hoistcheck.tuning.records import Status, Trial, Tuning
from hoistcheck.tuning.search import ranking
from hoistcheck.tuning.search.contenders import FLAGS, Survey
from hoistcheck.tuning.search.evaluator import Reading
from hoistcheck.tuning.search.study import Study, tolerance_for
from hoistcheck.tuning.search.trial_log import TrialLog
from hoistcheck.tuning.search.variants import Probe, add_up, describe_layers, with_times
from tests.policy.support import made_up_use, weight

QUICK = ("--rounds=1", "--sample-time=0")
WEIGHT_BYTES = 64 * 64 + 64 * 4


def dense(array):
    return f'dense<"0x{array.tobytes().hex()}">'


def layer(seed=0, rows=4):
    """x times a 64x64 weight, stored as i8 with a scale for each column."""
    rng = np.random.default_rng(seed)
    values = dense(rng.integers(-128, 128, (64, 64), dtype=np.int8))
    return f"""
    #all = affine_map<(i, j) -> (i, j)>
    #column = affine_map<(i, j) -> (j)>
    util.global private @w = {values} : tensor<64x64xi8>
    func.func @main(%x: tensor<{rows}x64xf32>) -> tensor<{rows}x64xf32> {{
      %w = util.global.load @w : tensor<64x64xi8>
      %scale = arith.constant {dense(rng.random(64, np.float32))} : tensor<64xf32>
      %empty = tensor.empty() : tensor<64x64xf32>
      %wide = linalg.generic
          {{indexing_maps = [#all, #column, #all], iterator_types = ["parallel", "parallel"]}}
          ins(%w, %scale : tensor<64x64xi8>, tensor<64xf32>) outs(%empty : tensor<64x64xf32>) {{
        ^bb0(%q: i8, %s: f32, %out: f32):
          %f = arith.sitofp %q : i8 to f32
          %r = arith.mulf %f, %s : f32
          linalg.yield %r : f32
      }} -> tensor<64x64xf32>
      %c0 = arith.constant 0 : index
      %rows = tensor.dim %x, %c0 : tensor<{rows}x64xf32>
      %nought = arith.constant 0.0 : f32
      %result = tensor.empty({"%rows" if rows == "?" else ""}) : tensor<{rows}x64xf32>
      %zero = linalg.fill ins(%nought : f32) outs(%result : tensor<{rows}x64xf32>)
          -> tensor<{rows}x64xf32>
      %y = linalg.matmul ins(%x, %wide : tensor<{rows}x64xf32>, tensor<64x64xf32>)
          outs(%zero : tensor<{rows}x64xf32>) -> tensor<{rows}x64xf32>
      return %y : tensor<{rows}x64xf32>
    }}"""


# Four groups of three weights, told apart by their rows.
WEIGHTS = tuple(
    weight(name, 100_000, made_up_use(Consumer.MATMUL, reuse=reuse, innermost=True), id=name)
    for group, reuse in zip("abcd", (8, 9, 10, 11), strict=True)
    for name in (f"{group}{n}" for n in range(3))
)
ALL_WEIGHTS = sum(each.source_bytes for each in WEIGHTS)
GROUP_FOLDED = 900_000
SHAPES = tuple(
    LayerShape((), f"shape {group}", group, tuple((f"{group}{n}",) for n in range(3)))
    for group in "abcd"
)
_METHODS, _LAYERS = {}, {}
"""What the planner made of each policy, kept across searches."""


@dataclass
class Formula:
    """`times` gives a group's milliseconds under each method. The rest of a call takes one."""

    times: dict = field(default_factory=dict)
    tiling: float = 1.3
    """What data tiling multiplies the latency by."""
    noise: float = 0
    drift: float = 0
    seed: int = 0
    width: int = 1
    flags: Flags = field(default_factory=Flags)
    target: TargetKind = TargetKind.CPU
    quantizes: bool = False
    spoil: object = None
    """Given a recipe and its reading, returns the reading to report."""
    deadline: float | None = None

    def __post_init__(self):
        self.known_flags = {name_of(word) for words in FLAGS.values() for word in words}
        self.analysis = Analysis(
            candidates=WEIGHTS,
            roots=tuple(each.roots[0] for each in WEIGHTS),
            target=self.target,
            threshold=1 << 20,
            precisions=frozenset([Precision.INTEGER] if self.quantizes else []),
        )
        self.random, self.speed = random.Random(self.seed), 1.0
        self.measured, self.finals, self.refined = [], [], []

    def survey(self, flags):
        return Survey(self.analysis)

    def methods(self, recipe):
        if (key := repr(recipe.table)) not in _METHODS:
            _METHODS[key] = self._decide(recipe)
        return _METHODS[key]

    def _decide(self, recipe):
        if FLAGS["zero"][0] in recipe.flags:
            return {each.id: "compiler" for each in WEIGHTS}
        decisions = {e.candidate.id: e.decision for e in decide(self.analysis, recipe.policy)}
        return {
            name: str(
                decision.placement
                if decision.stored or not decision.widening
                else decision.widening[0].method
            )
            for name, decision in decisions.items()
        }

    def fingerprint(self, recipe):
        return digest(recipe.flags, recipe.policy.is_stock, self.methods(recipe))

    def layer_seconds(self, group, method):
        usual = {"fold": 1.0, "load": 1.0, "fused": 1.1, "just-in-time": 1.2, "compiler": 1.5}
        return (usual | self.times.get(group, {}))[method] / 3000

    def seconds(self, recipe):
        parts = (self.layer_seconds(name[0], how) for name, how in self.methods(recipe).items())
        return (0.001 + sum(parts)) * self._scale(recipe)

    def _scale(self, recipe):
        return self.tiling if FLAGS["tiling"][0] in recipe.flags else 1

    def _samples(self, seconds, count):
        return tuple(seconds * math.exp(self.random.gauss(0, self.noise)) for _ in range(count))

    def time_layers(self, recipe, rounds=False):
        self.refined.append(recipe.name)
        layers, scale = self._described(recipe), self._scale(recipe) * self.speed
        timed = (
            (Probe("", number, variant.setting), layer.name[0], variant.setting.label)
            for number, layer in enumerate(layers)
            for variant in layer.variants
            if variant.setting.label != "load"
        )
        samples = ((p, self._samples(self.layer_seconds(*how) * scale, 20)) for p, *how in timed)
        return with_times(layers, add_up(samples))

    def _described(self, recipe):
        if (key := repr(recipe.table)) not in _LAYERS:
            _LAYERS[key] = describe_layers(self.analysis, recipe.policy, SHAPES)
        return _LAYERS[key]

    def build(self, recipes):
        pass

    def measure(self, recipes, rounds=None):
        (self.measured if rounds else self.finals).append([recipe.name for recipe in recipes])
        self.speed *= math.exp(self.random.gauss(0, self.drift))
        return [self._read(recipe, rounds or 6) for recipe in recipes]

    def _read(self, recipe, rounds):
        methods, seconds = list(self.methods(recipe).values()), self.seconds(recipe) * self.speed
        file = ALL_WEIGHTS + 300_000 * methods.count("fold")
        constants = file + 400_000 * methods.count("load")
        scratch = 400_000 * (methods.count("compiler") + ("just-in-time" in methods))
        trial = Trial(
            recipe=recipe,
            fingerprint=self.fingerprint(recipe),
            file_bytes=file + 5000,
            constants_bytes=constants,
            footprint_bytes=constants + scratch + 1000,
            samples=self._samples(seconds, rounds),
        )
        reading = Reading(trial, (np.ones(4),))
        return self.spoil(recipe, reading) if self.spoil else reading


def failed(reading):
    trial = reading.trial
    bare = Trial(recipe=trial.recipe, fingerprint=trial.fingerprint)
    return Reading(replace(bare, status=Status.FAILED, failure="it crashed"))


def search(evaluator, limits, log=None, started=0, start=None, **options):
    """Runs a search as `tune` does."""
    options = TuneOptions(**{"trials": 12} | options)
    study = Study(evaluator, limits, options, log or TrialLog(), started)
    skipped = study.search(start)
    finals = study.confirm(ranking.finalists(study.trials, limits))
    tuning = Tuning(
        model="model.mlir",
        flags=evaluator.flags.words,
        machine="a formula",
        limits=limits,
        tolerance=tolerance_for(evaluator, options),
        trials=tuple(study.trials),
        skipped=skipped,
        reference=study.reference.name,
        layers=tuple(study.layers),
        layers_of=study.layers_of,
    )
    return ranking.conclude(tuning, finals)
