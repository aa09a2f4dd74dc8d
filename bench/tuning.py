"""What does `tune` gain with a tolerance? Without one, does it recover from a bad policy?

    python -m bench.tuning [MODEL...] [--tolerance X] [--no-tiles] [--rounds N]

A MODEL is a benchmark model's name or a file. It is tuned with an empty cache and against the
clock, and its constants are capped at 1.15 times the weights. The policy file is then built and
timed afresh. It prints a Markdown table, and exits 1 if a target is missed.

With a tolerance, the search starts from the default, which is also the rival. Without one, it
starts from a policy with bad tiles and costs, and then from the default with the cache that this
left. The rivals are then the default, and the default with each tile for all layers.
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
from hoistcheck.policy.planning import decide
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
MAX_OVER_DEFAULT, MAX_SECONDS_WITH_TOLERANCE = 0.75, 600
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
TOLERANCE_HEAD = """\
| model | tuning, s | layers that round | error | under `fast` | default, ms | tuned over it |
|---|--:|--:|--:|--:|--:|--:|"""


def _case(name: str, folder: Path, args: argparse.Namespace) -> tuple:
    """Returns a model's file and options, the limits and the search's options."""
    path, onnx, options = Path(name), hoistcheck.OnnxOptions(), hoistcheck.RunOptions()
    weights = path.stat().st_size if name not in MODELS else 0
    if name in MODELS:
        model = get(name)
        path, onnx, weights = model.path, hoistcheck.OnnxOptions(model.dims), model.weight_bytes
        options = hoistcheck.RunOptions(inputs=[hoistcheck.Input(model.inputs)])
    limits = hoistcheck.Limits(constants_bytes=int(CAP * weights))
    search = hoistcheck.TuneOptions(trials=args.trials, jobs=args.jobs, tolerance=args.tolerance)
    os.environ["HOISTCHECK_CACHE_DIR"] = str(folder / "cache")
    os.environ.pop("HOISTCHECK_NO_CACHE", None)
    return path, onnx, options, limits, search


def spend(name: str, folder: Path, args: argparse.Namespace) -> list[str]:
    """Prints a model's row, and returns the targets that it misses."""
    path, onnx, options, limits, search = _case(name, folder, args)
    began = time.monotonic()
    with open_workspace(path, onnx=onnx) as workspace:
        tuning = tune_model(workspace, limits, search, options)
        seconds = time.monotonic() - began
        write_policy(tuning, folder / "tuned.toml")
        recipes = [recipe_for(each) for each in (folder / "tuned.toml", "compact", "fast")]
        options = replace(options, rounds=args.rounds)
        evaluator = LocalEvaluator(workspace, Pool(args.jobs), search.compile_timeout, options)
        tuned, default = _measure(evaluator, recipes[:2])
        plans = (decide(evaluator.survey(()).analysis, each.policy) for each in recipes[::2])
        counts = [
            sum(w.activations == "int8" for e in p for w in e.decision.widening) for p in plans
        ]
    ratio, errors = (
        paired_ratio(tuned.samples, default.samples),
        {t.name: t.output_error for t in tuning.trials},
    )
    cells = [
        path.stem,
        f"{seconds:.0f}",
        " of ".join(map(str, counts)),
        *(f"{errors.get(each) or 0:.3f}" for each in (tuning.winner.name, "fast")),
        f"{median(default.samples) * 1000:.1f}",
        _ratio(ratio, tuned, default),
    ]
    print(f"| {' | '.join(cells)} |", flush=True)
    misses = {
        f"tuning took over {MAX_SECONDS_WITH_TOLERANCE} s": seconds > MAX_SECONDS_WITH_TOLERANCE,
        f"over {MAX_OVER_DEFAULT} of the default": ratio.interval.median > MAX_OVER_DEFAULT,
    }
    return [f"{name}: {what}" for what, missed in misses.items() if missed]


def recover(name: str, folder: Path, args: argparse.Namespace) -> list[str]:
    """The same without a tolerance."""
    path, onnx, options, limits, search = _case(name, folder, args)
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
    add("--tolerance", type=float, help="as for tune")
    add("--no-tiles", dest="tiles", action="store_false", help="build no rival with one tile")
    add("--rounds", type=int, default=12, help="of the last comparison")
    add("--trials", type=int, default=hoistcheck.TuneOptions.trials, help="as for tune")
    add("--jobs", type=int, help="compilations at a time")
    args = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s", datefmt="%X")
    print(TOLERANCE_HEAD if args.tolerance else HEAD)
    missed = []
    for name in args.models:
        with temporary_folder() as folder:
            missed += (spend if args.tolerance else recover)(name, folder, args)
    print("\n".join(missed))
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
