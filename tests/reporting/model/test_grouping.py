import random

import pytest

from hoistcheck.reporting.model.grouping import SIZES, by_growth, grouped, largest, layer_of
from hoistcheck.reporting.model.settings import By, View
from hoistcheck.reporting.render.treemap import lay_out, parts_of
from tests.reporting.support import build, weight


def random_build(seed):
    rng = random.Random(seed)
    places = ("fold", "load", "inline")
    count = rng.choice((0, 1, 2, 30, 700))
    names = (f"net.{rng.randrange(5)}.w{number}" for number in range(count))
    return build("p", [weight(name, rng.randrange(1, 900), rng.choice(places)) for name in names])


@pytest.mark.parametrize("by", By)
def test_groups_and_the_others_row_keep_every_byte(by):
    for seed in range(12):
        rows = random_build(seed).rows
        top = seed % 4
        shown = largest(grouped(rows, View(by)), top, by_growth)
        assert not top or len([row for row in shown if not row.made_up]) <= top + 1
        for size in SIZES:
            assert sum(getattr(r, size) for r in shown) == sum(getattr(r, size) for r in rows)


@pytest.mark.parametrize(
    ("by", "expected"),
    [
        (By.LAYER, {"a.0": 50_000, "a.1": 50_000}),
        (By.TYPE, {"i8>f32": 90_000, "i8": 10_000}),
        (By.PLACEMENT, {"fold": 40_000, "inline": 10_000, "load": 50_000}),
        (By.RULE, {"default": 90_000, "bit-extension": 10_000}),
    ],
)
def test_groups(by, expected):
    rows = [weight("a.0.q", 100, "fold"), weight("a.0.k"), weight("a.1.q", 100, "load")]
    assert {row.name: row.memory_bytes for row in grouped(rows, View(by))} == expected


@pytest.mark.parametrize(
    ("name", "depth", "layer"),
    [
        ("encoder.layer.10.attention.query.weight", None, "encoder.layer.10"),
        ("encoder.layer.10.attention.query.weight", 1, "encoder"),
        ("/model/layers.3/mlp/up", None, "/model/layers.3"),
        ("block_2/conv/kernel", None, "block_2"),
        ("layer1.0.conv1.weight", None, "layer1.0"),
        ("embeddings.word_embeddings.weight", None, "embeddings"),
        ("onnx::MatMul_812_quantized", None, "onnx"),
        ("val_17_scale", None, "val"),
        ("...", None, "..."),
    ],
)
def test_layers(name, depth, layer):
    assert layer_of(name, depth) == layer


def test_a_treemap_gives_each_byte_the_same_area():
    for seed in range(12):
        made = random_build(seed)
        total = made.file_bytes + made.load_bytes
        cells = lay_out(list(parts_of(made)), 500, 200)
        assert sum(part.bytes for part, _ in cells) == total
        assert len(cells) <= 305
        for part, (x, y, width, height) in cells:
            assert width * height == pytest.approx(100_000 * part.bytes / total, rel=1e-6)
            assert min(x, y) >= 0 and x + width < 500.001 and y + height < 200.001
