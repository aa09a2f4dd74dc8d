"""Does `tune` find the fastest build that fits?

    python -m bench.tuning [MODEL...] [--step search|rivals|confirm]

`search` tunes with constants capped at 1.15 times the weights and 12 trials, and compiles the
policy that it wrote. `rivals` builds the contenders that the analysis does not rule out, tried or
not, and the flags that turn hoisting off. `confirm` times them afresh, and needs an idle machine.
It exits 1 if a target is missed.
"""

import argparse
import filecmp
import json
import logging
import shutil
import sys
from pathlib import Path

import hoistcheck
from bench.models import BenchModel, get
from hoistcheck.pipeline.workspace import open_workspace
from hoistcheck.runtime.measuring import Subject, measure_side_by_side
from hoistcheck.runtime.statistics import latency_ratio
from hoistcheck.support.files import write_text
from hoistcheck.toolchain.flags import HOISTING
from hoistcheck.tuning.executors.builder import Built
from hoistcheck.tuning.executors.evaluators import LocalEvaluator
from hoistcheck.tuning.executors.pool import Pool
from hoistcheck.tuning.records import Recipe
from hoistcheck.tuning.search.contenders import FLAGS, contenders
from hoistcheck.tuning.views.plot import to_html

MODELS = ("minilm_w8", "minilm_dynamic", "resnet50_w8")
CAP, TRIALS, MAX_OVER_RIVAL = 1.15, 12, 1.05
MIN_SPEEDUP = {"resnet50_w8": 2}
OFF = f"--{HOISTING}=false"
UNHOISTED = (
    Recipe("stock+off", {"version": 1, "flags": [OFF]}),
    Recipe("stock+off+fuse", {"version": 1, "flags": [OFF, *FLAGS["fuse"]]}),
)
OUT_OF_REACH = 2
"""A rival that takes this many times as long as the tuned build in one round is timed no more."""


def search(model: BenchModel, folder: Path, jobs: int | None) -> None:
    """Resumes from the folder's log, if that is of the same code and machine."""
    folder.mkdir(parents=True, exist_ok=True)
    for module in folder.glob("*.vmfb"):
        module.unlink()
    onnx, policy = hoistcheck.OnnxOptions(model.dims), folder / "tuned.toml"
    limits = hoistcheck.Limits(constants_bytes=int(CAP * model.weight_bytes))
    how = hoistcheck.TuneOptions(trials=TRIALS, jobs=jobs, log=folder / "tuned.trials.jsonl")
    tuning = hoistcheck.tune(model.path, policy, limits, onnx=onnx, options=_run(model), search=how)
    document = tuning.to_json()
    write_text(folder / "search.json", json.dumps(document, indent=2))
    write_text(folder / "search.html", to_html([tuning], model.name, verdicts=True))
    if not tuning.winner:
        sys.exit(f"{model.name}: nothing fits")
    hoistcheck.compile(model.path, folder / "tuned.vmfb", policy, onnx=onnx)


def build_rivals(model: BenchModel, folder: Path, jobs: int | None) -> None:
    searched = json.loads((folder / "search.json").read_text())
    ruled_out = {s["name"] for s in searched["skipped"] if s["reason"].startswith("an estimated")}
    ruled_out |= {trial["name"] for trial in searched["trials"] if trial["status"] != "ok"}
    with open_workspace(model.path, onnx=hoistcheck.OnnxOptions(model.dims)) as workspace:
        evaluator = LocalEvaluator(
            workspace, Pool(jobs), hoistcheck.TuneOptions.compile_timeout, _run(model)
        )
        offered = contenders(evaluator.survey(()), evaluator.flags, evaluator.known_flags)
        rivals = [recipe for recipe in (*offered, *UNHOISTED) if recipe.name not in ruled_out]
        evaluator.build(rivals)
        for recipe in rivals:
            if isinstance(built := evaluator.built(recipe), Built):
                shutil.copyfile(built.module, folder / f"{recipe.name}.vmfb")
            else:
                logging.warning("%s did not compile: %s", recipe.name, built)


def confirm(model: BenchModel, folder: Path, rounds: int) -> list[str]:
    """Prints a model's row, and returns the targets that it misses."""
    cap, paths = CAP * model.weight_bytes, sorted(folder.glob("*.vmfb"))
    first = _measure(model, paths, 1)
    reach = OUT_OF_REACH * first["tuned"].latency_seconds.median
    fit = {n: m.latency_seconds.median for n, m in first.items() if m.constants_bytes <= cap}
    rivals = sorted(fit.keys() - {"tuned"}, key=fit.get)
    rivals = rivals[:1] + [name for name in rivals[1:] if fit[name] < reach]
    names = dict.fromkeys(["tuned", "stock", *rivals])
    final = _measure(model, [folder / f"{name}.vmfb" for name in names], rounds)
    tuned = final["tuned"]
    ratios = {name: latency_ratio(tuned, other).interval for name, other in final.items()}
    best = max(rivals, key=lambda name: ratios[name].median)
    searched = json.loads((folder / "search.json").read_text())
    same = filecmp.cmp(folder / "tuned.vmfb", folder / f"{best}.vmfb", shallow=False)
    cells = [
        model.name,
        searched["winner"],
        f"{tuned.constants_bytes / 1e6:.1f} ({cap / 1e6:.1f})",
        f"{tuned.latency_seconds.median * 1000:.1f}",
        f"{best} (the same bytes)" if same else best,
        *(f"{r.median:.2f} ({r.low:.2f} to {r.high:.2f})" for r in (ratios[best], ratios["stock"])),
    ]
    print(f"| {' | '.join(cells)} |")
    for name, each in (first | final).items():
        timing = each.latency_seconds.median * 1000
        logging.info("%-36s %6.1f MB %8.1f ms", name, each.constants_bytes / 1e6, timing)
    checks = [
        ("constants", tuned.constants_bytes, cap),
        (f"latency over {best}", ratios[best].median, MAX_OVER_RIVAL),
    ]
    if model.name in MIN_SPEEDUP:
        checks.append(("latency over stock", ratios["stock"].median, 1 / MIN_SPEEDUP[model.name]))
    return [
        f"{model.name}: {what} is {x:.3g}, over {most:g}" for what, x, most in checks if x > most
    ]


def _run(model: BenchModel, **options) -> hoistcheck.RunOptions:
    return hoistcheck.RunOptions(inputs=[hoistcheck.Input(model.inputs)], **options)


def _measure(model: BenchModel, paths: list[Path], rounds: int) -> dict:
    subjects = [Subject(path) for path in paths]
    outcomes = measure_side_by_side(subjects, _run(model, rounds=rounds), keep_going=True)
    found = zip(paths, (outcome.measurement for outcome in outcomes), strict=True)
    return {path.stem: measurement for path, measurement in found if not measurement.failure}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=MODELS, metavar="MODEL")
    parser.add_argument("--step", choices=("search", "rivals", "confirm"), help="default: all")
    parser.add_argument("--rounds", type=int, default=12, help="of the confirmation")
    parser.add_argument("--jobs", type=int, help="compilations at a time")
    args = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s", datefmt="%X")
    missed = []
    for model in map(get, args.models):
        folder = model.path.parent / "tuning" / model.name
        if args.step in (None, "search"):
            search(model, folder, args.jobs)
        if args.step in (None, "rivals"):
            build_rivals(model, folder, args.jobs)
        if args.step in (None, "confirm"):
            missed += confirm(model, folder, args.rounds)
    print("\n".join(missed))
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
