import numpy as np
import pytest

from tests.frontend.onnx.support import Net, repair, repair_faithfully, run_onnxruntime

Q, DQ = "QuantizeLinear", "DequantizeLinear"


def grid(net, scale, zero, kind="u8"):
    return net.const(scale, "f32"), net.const(zero, kind)


def chain(net, grids, readers=1):
    """Q1, DQ1, Q2 and DQ2, each with its own grid. Returns the first three results."""
    one = net.q(net.input("f32", (16, 16)), *grids[0])
    two = net.dq(one, *grids[1])
    three = net.q(two, *grids[2])
    for _ in range(readers):
        net.output(net.dq(three, *grids[3]))
    return one, two, three


@pytest.mark.parametrize("readers", [1, 3])
def test_equal_pairs_lose_their_middle(readers, tmp_path):
    net = Net()
    chain(net, [grid(net, 0.02, 128) for _ in range(4)], readers)
    result = repair_faithfully(net, tmp_path)
    assert result.ops == [Q, *[DQ] * readers]
    assert len(result.constants) == 4


def test_a_zero_point_that_is_left_out_is_zero(tmp_path):
    net = Net()
    whole = grid(net, 0.02, 0)
    chain(net, [whole, whole, whole[:1], whole[:1]])
    assert repair_faithfully(net, tmp_path).ops == [Q, DQ]


def test_unequal_pairs_need_lossy_and_get_the_intersection(tmp_path):
    net = Net()
    first, second = grid(net, 0.02, 128), grid(net, 0.031, 60)
    chain(net, [first, first, second, second], readers=2)
    net.output(net.dq(net.input("u8", (4,)), *first))
    assert repair(net, tmp_path).repairs == set()
    result = repair(net, tmp_path, lossy=True)
    assert result.ops == [Q, DQ, DQ, DQ]
    grids = [
        [result.constants[name] for name in node.input[1:]] for node in result.model.graph.node
    ]
    assert grids == [[pytest.approx(0.0172549), 108]] * 3 + [[pytest.approx(0.02), 128]]


@pytest.mark.parametrize("seed", range(20))
def test_a_lossy_merge_stays_within_the_steps_of_its_grids(seed, tmp_path):
    net = Net(seed=seed)
    kind, scales = net.pick("u8", "s8", "s16", "u16", "s4"), net.rng.uniform(0.01, 0.05, 2)
    zeros = [net.random(kind, ()).astype(int) // 2 + (kind[0] == "u") for _ in scales]
    first, second = (grid(net, *each, kind) for each in zip(scales, zeros, strict=True))
    chain(net, [first, first, second, second])
    result = repair(net, tmp_path, lossy=True)
    assert "double-qdq" in result.repairs
    (before,), (after,) = (run_onnxruntime(m, net.feeds) for m in (net.model(), result.model))
    assert np.abs(before - after).max() <= (scales.sum() + scales.min()) / 2 + 1e-6


@pytest.mark.parametrize("exposed", range(3))
@pytest.mark.parametrize("how", ["output", "reader"])
def test_a_value_that_something_else_sees_stays(exposed, how, tmp_path):
    net = Net()
    value = chain(net, [grid(net, 0.02, 128)] * 4)[exposed]
    net.output(value if how == "output" else net.op("Transpose", value))
    assert repair(net, tmp_path, lossy=True).repairs == set()


@pytest.mark.parametrize(
    "grids",
    [
        lambda net, same: [same, same, *[grid(net, 0.02, 0, "s8")] * 2],
        lambda net, same: [same, grid(net, 0.03, 128), same, same],
        lambda net, same: [same, same, same, grid(net, 0.02, 127)],
        lambda net, same: [grid(net, [0.02] * 16, [128] * 16)] * 4,
        lambda net, same: [(net.feed(np.array(0.02, np.float32)), same[1])] * 4,
        lambda net, same: [grid(net, 0.02, 0, "e4m3")] * 4,
        lambda net, same: [*[grid(net, 0.02, 0)] * 2, *[grid(net, 0.02, 255)] * 2],
    ],
    ids=["types", "first pair", "second pair", "per axis", "input", "float8", "no overlap"],
)
def test_other_pairs_stay(grids, tmp_path):
    net = Net()
    chain(net, grids(net, grid(net, 0.02, 128)))
    assert "double-qdq" not in repair(net, tmp_path, lossy=True).repairs
