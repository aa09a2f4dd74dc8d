import csv
from pathlib import Path

import pytest

from hoistcheck.cli import main
from hoistcheck.tuning.experiment_file import read_grid
from tests.tuning.fixtures import in_process, run_json, sandbox, spy_on_compiler  # noqa: F401
from tests.tuning.support import QUICK, WEIGHT_BYTES

MODEL = '[[model]]\npath = "model.mlir"\n'


def write(text):
    Path("grid.toml").write_text(f"version = 1\n{text}")
    return Path("grid.toml")


@pytest.mark.compiles
@pytest.mark.usefixtures("in_process")
def test_a_sweep_gives_json_csv_and_a_plot(capsys):
    write(f"""
        baselines = ["stock"]
        policies = ["size-only"]
        {MODEL}
        [vary]
        rules.size.threshold = [0, "1 MiB"]
        rules.bit-extension.enabled = [false, true]
    """)
    result = run_json(capsys, "experiment", "grid.toml", *QUICK, "--csv=a.csv", "--html=a.html")
    [model] = result["models"]
    assert {trial["name"]: trial["constants_bytes"] for trial in model["trials"][1:]} == {
        "size-only, threshold 0, bit-extension off": WEIGHT_BYTES,
        "size-only, threshold 0, bit-extension on": WEIGHT_BYTES,
        "size-only, threshold 1 MiB, bit-extension off": (1 + 4) * 64 * 64,
        "size-only, threshold 1 MiB, bit-extension on": WEIGHT_BYTES,
    }
    assert model["front"][:3] == [model["trials"][number]["name"] for number in (1, 2, 4)]
    assert len(Path("grid.trials.jsonl").read_text().splitlines()) == 3
    assert Path("a.html").read_text().count("<circle") == 3
    with Path("a.csv").open(newline="") as file:
        thresholds = [row["rules.size.threshold"] for row in csv.DictReader(file)]
    assert thresholds == ["", "0", "0", "1 MiB", "1 MiB"]


@pytest.mark.compiles
def test_a_point_that_is_refused_or_killed_fails_alone(tmp_path, monkeypatch, capsys):
    spy_on_compiler(tmp_path, monkeypatch, "*level=O1*) kill -s KILL $PPID; exit;;")
    write(f"""
        policies = ["stock"]
        {MODEL}
        [flags]
        refused = ["--iree-opt-level=O9"]
        killed = ["--iree-opt-level=O1"]
        plain = []
    """)
    [model] = run_json(capsys, "experiment", "grid.toml", *QUICK, status=1)["models"]
    refused, killed, plain = model["trials"]
    assert "iree-compile rejected" in refused["failure"]
    assert "may have run out of memory" in killed["failure"]
    assert (plain["status"], model["front"]) == ("ok", ["stock, plain"])


def test_the_grid_is_the_product_of_its_axes():
    Path("mine.toml").write_text('version = 1\nextends = "compact"')
    path = write(f"""
        baselines = "stock"
        policies = ["compact", "mine.toml"]
        {MODEL}
        [vary]
        widen = ["fused", "just-in-time"]
        "Rules.Budget.Allowance" = ["1 MB", "2 MB", "3 MB"]
        [flags]
        plain = []
        tiled = ["--iree-opt-data-tiling"]
    """)
    recipes = read_grid(path).recipes
    assert len(recipes) == (1 + 2 * 2 * 3) * 2
    assert recipes[-1].name == "mine.toml, widen just-in-time, allowance 3 MB, tiled"
    policy = recipes[-1].policy
    assert (policy.rules[0].allowance, policy.flags) == (3_000_000, ("--iree-opt-data-tiling",))


def test_the_shipped_sweep_is_valid():
    grid = read_grid(Path(__file__).parents[2] / "bench" / "sweep.toml")
    assert {recipe.axes.get("rules.bit-extension.enabled") for recipe in grid.recipes} == {
        None,
        False,
        True,
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f'polices = ["stock"]\n{MODEL}', "Did you mean 'policies'?"),
        (f'policies = ["compakt"]\n{MODEL}', "Did you mean 'compact'?"),
        ('policies = ["stock"]', "model is missing"),
        (f'policies = ["stock"]\n{MODEL}[[model]]\npath = "absent.onnx"', "does not exist"),
        (f'policies = ["compact"]\n{MODEL}[vary]\nrules.size.treshold = [0]', "'threshold'?"),
        (f'policies = ["compact"]\n{MODEL}[vary]\nrules.size.threshold = ["big"]', "not a size"),
        (f'policies = ["compact"]\n{MODEL}[vary]\nwiden = []', "needs a list"),
        (f'policies = ["compact"]\n{MODEL}[vary]\nenabled = [true]', "not an option"),
        (
            f'policies = ["compact"]\n{MODEL}[vary]\nscratch-limit = {[*range(1001)]}',
            "1,001 points",
        ),
    ],
    ids=range(9),
)
def test_a_mistake_is_named_before_anything_is_compiled(text, message, capsys):
    write(text)
    assert main(["experiment", "grid.toml"]) == 2
    error = capsys.readouterr().err
    assert message in error
    assert "compiling" not in error
