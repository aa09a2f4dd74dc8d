"""Seeded property tests of every family of models, against onnxruntime."""

import numpy as np
import pytest

from tests.frontend.onnx.families import FAMILIES
from tests.frontend.onnx.support import (
    Net,
    mismatch,
    repair_faithfully,
    run_iree,
    run_onnxruntime,
)

OPSETS = sorted({opset for opset, _ in FAMILIES.values()})
SEEDS = {"compact": range(3), "stock": range(3, 4)}


def build(families, seeds):
    """Returns one model of all the cases, and the name of each output's case."""
    net, names = Net(FAMILIES[families[0]][0]), []
    for family in families:
        for seed in seeds:
            net.rng = np.random.default_rng(seed)
            net.output(family(net))
            names.append(f"{family.__name__}, seed {seed}")
    return net, names


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
def test_a_repaired_model_is_valid_stable_and_computes_the_same(family, tmp_path):
    net, _ = build([family], range(20))
    assert FAMILIES[family][1] in repair_faithfully(net, tmp_path).repairs


@pytest.mark.compiles
@pytest.mark.parametrize("opset", OPSETS)
@pytest.mark.parametrize("policy", SEEDS)
def test_iree_computes_what_onnxruntime_does(policy, opset, tmp_path):
    net, names = build([each for each in FAMILIES if FAMILIES[each][0] == opset], SEEDS[policy])
    actual = run_iree(net.save(tmp_path), net.feeds, policy)
    cases = zip(names, actual, run_onnxruntime(net.model(), net.feeds), strict=True)
    assert {name: why for name, *pair in cases if (why := mismatch(*pair))} == {}
