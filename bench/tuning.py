"""Does `tune` recover from a bad policy, and does it ever lose against the default?

    python -m bench.tuning [MODEL...] [--no-tiles] [--rounds N]

A MODEL is a benchmark model's name or a file. It is tuned from a policy with bad tiles and costs,
with an empty cache and against the clock, and then from the default with the cache that this left.
Constants are capped at 1.15 times the weights. The two policy files are then built and timed afresh
beside the best known builds: the default, and the default with each tile for all layers.
It prints a Markdown table, and exits 1 if a target is missed.
"""

import argparse
import logging
import os
import sys
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

import hoistcheck
from bench.models import MODELS, get
from hoistcheck.pipeline.workspace import open_workspace
from hoistcheck.runtime.statistics import Ratio, Verdict, paired_ratio
from hoistcheck.support.files import temporary_folder
from hoistcheck.tuning.executors.evaluators import LocalEvaluator
from hoistcheck.tuning.executors.pool import Pool
from hoistcheck.tuning.records import Recipe, Trial
from hoistcheck.tuning.search.contenders import recipe_for
from hoistcheck.tuning.tuner import tune_model
from hoistcheck.tuning.views import wording
from hoistcheck.tuning.views.policy_file import write_policy

CAP, MAX_OVER_BEST, MAX_SECONDS = 1.15, 1.05, 300
BAD_POLICY = """\
version = 1
extends = "compact"
tile = "1x1"

# The cost model now shuns the kernels, and the small layers that must take one get the worst tile.
[costs]
packed-ns = 1000

[[override]]
consumer = ["matmul", "conv"]
min-size = "16 KiB"
max-size = "1 MiB"
widen = "packed"
"""
HEAD = """\
| model | shapes | tuning, s | bad policy, ms | tuned from it, ms | best known | tuned over best \
| tuned from the default, over the default |
|---|--:|--:|--:|--:|---|--:|--:|"""


def run(name: str, folder: Path, args: argparse.Namespace) -> list[str]:
    """Prints a model's row, and returns the targets that it misses."""
    path, onnx, options = Path(name), hoistcheck.OnnxOptions(), hoistcheck.RunOptions()
    weights = path.stat().st_size if name not in MODELS else 0
    if name in MODELS:
        model = get(name)
        path, onnx, weights = model.path, hoistcheck.OnnxOptions(model.dims), model.weight_bytes
        options = hoistcheck.RunOptions(inputs=[hoistcheck.Input(model.inputs)])
    limits = hoistcheck.Limits(constants_bytes=int(CAP * weights))
    search = hoistcheck.TuneOptions(trials=args.trials, jobs=args.jobs)
    os.environ["HOISTCHECK_CACHE_DIR"] = str(folder / "cache")
    os.environ.pop("HOISTCHECK_NO_CACHE", None)
    (folder / "bad.toml").write_text(BAD_POLICY)

    began = time.monotonic()
    with open_workspace(path, onnx=onnx) as workspace:
        recovery = tune_model(workspace, limits, search, options, start=folder / "bad.toml")
        seconds = time.monotonic() - began
        write_policy(recovery, folder / "recovered.toml")
        write_policy(tune_model(workspace, limits, search, options), folder / "tuned.toml")
        recipes = [recipe_for(folder / f"{stem}.toml") for stem in ("recovered", "tuned")]
        recipes.append(recipe_for("compact"))
        tiles = {v.setting.tile for layer in recovery.layers for v in layer.variants}
        for tile in sorted(tiles - {None, "1x1"}) if args.tiles else ():
            recipes.append(Recipe(f"compact, tile {tile}", recipes[2].table | {"tile": tile}))
        options = replace(options, rounds=args.rounds)
        evaluator = LocalEvaluator(workspace, Pool(args.jobs), search.compile_timeout, options)
        recovered, tuned, default, *uniform = _measure(evaluator, recipes)

    known = [default, *(trial for trial in uniform if trial.ok), tuned]
    best = min(known, key=lambda trial: median(trial.samples))
    over_best = paired_ratio(recovered.samples, best.samples)
    over_default = paired_ratio(tuned.samples, default.samples)
    bad = next(trial for trial in recovery.trials if trial.name == str(folder / "bad.toml"))
    cells = [
        path.stem,
        str(len(recovery.layers)),
        f"{seconds:.0f}",
        f"{bad.latency_seconds * 1000:.1f}",
        f"{median(recovered.samples) * 1000:.1f}",
        "tuned from the default" if best is tuned else best.name,
        _ratio(over_best, recovered, best),
        _ratio(over_default, tuned, default),
    ]
    print(f"| {' | '.join(cells)} |", flush=True)
    misses = {
        f"tuning took over {MAX_SECONDS} s": seconds > MAX_SECONDS,
        f"over {MAX_OVER_BEST} of the best known build": over_best.interval.median > MAX_OVER_BEST,
        "measurably slower than the default": over_default.verdict is Verdict.SLOWER,
    }
    return [f"{name}: {what}" for what, missed in misses.items() if missed]


def _measure(evaluator: LocalEvaluator, recipes: list[Recipe]) -> list[Trial]:
    """Policies that give one build share its samples."""
    distinct = {evaluator.fingerprint(recipe): recipe for recipe in recipes}
    evaluator.build(recipes)
    readings = evaluator.measure(list(distinct.values()))
    trials = {reading.trial.fingerprint: reading.trial for reading in readings}
    return [replace(trials[evaluator.fingerprint(recipe)], recipe=recipe) for recipe in recipes]


def _ratio(ratio: Ratio, trial: Trial, other: Trial) -> str:
    same = trial.fingerprint == other.fingerprint
    return "the same build" if same else wording.ratio(ratio, verdict=False)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("models", nargs="*", default=("minilm_w8", "resnet50_w8", "smollm2_w8"), metavar="MODEL")
    add("--no-tiles", dest="tiles", action="store_false", help="build no rival with one tile")
    add("--rounds", type=int, default=12, help="of the last comparison")
    add("--trials", type=int, default=hoistcheck.TuneOptions.trials, help="as for tune")
    add("--jobs", type=int, help="compilations at a time")
    args = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s", datefmt="%X")
    print(HEAD)
    missed = []
    for name in args.models:
        with temporary_folder() as folder:
            missed += run(name, folder, args)
    print("\n".join(missed))
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
