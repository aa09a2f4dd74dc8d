"""Seeded property tests of every family of models, against onnxruntime."""

import numpy as np
import pytest

from tests.frontend.onnx.families import FAMILIES
from tests.frontend.onnx.support import (
    Net,
    assert_close,
    repair_faithfully,
    run_iree,
    run_onnxruntime,
)

each_family = pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)


def build(family, seeds):
    net = Net(FAMILIES[family][0])
    for seed in seeds:
        net.rng = np.random.default_rng(seed)
        net.output(family(net))
    return net


@each_family
def test_a_repaired_model_is_valid_stable_and_computes_the_same(family, tmp_path):
    results = [repair_faithfully(build(family, [seed]), tmp_path) for seed in range(20)]
    assert any(FAMILIES[family][1] in result.repairs for result in results)


@each_family
def test_iree_computes_what_onnxruntime_does(family, tmp_path):
    net = build(family, range(4))
    assert_close(run_iree(net.save(tmp_path), net.feeds), run_onnxruntime(net.model(), net.feeds))
