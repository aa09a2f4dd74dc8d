"""Attention as exporters spell it, against onnxruntime. Its scores must not be stored whole."""

import numpy as np
import pytest

from hoistcheck import Input
from tests.codegen.layers import Layers, stored, uniform
from tests.frontend.onnx.support import Net, mismatch, run_iree, run_module, run_onnxruntime
from tests.programs import measured

pytestmark = pytest.mark.compiles
HEADS, SIZE = 3, 20


def attention(net, x, mask):
    """Returns the result and the softmax. A row that is all masked has NaN, which becomes 0."""

    def heads(order):
        weight = net.dq(net.weight("s8", (8, HEADS * SIZE)), net.scale(around=0.003))
        split = net.op("Reshape", net.op("MatMul", x, weight), net.const([0, 0, HEADS, SIZE]))
        return net.op("Transpose", split, perm=order)

    scores = net.op("MatMul", heads([0, 2, 1, 3]), heads([0, 2, 3, 1]))
    scores = net.op("Add", net.op("Mul", scores, net.const(0.3, "f32")), mask)
    shares = net.op("Softmax", scores, axis=-1)
    kept = net.op("Where", net.op("IsNaN", shares), net.const(0, "f32"), shares)
    mixed = net.op("Transpose", net.op("MatMul", kept, heads([0, 2, 1, 3])), perm=[0, 2, 1, 3])
    return mixed, shares


def feeds(net, batch, length):
    mask = np.where(net.rng.random((batch, 1, 1, length)) < 0.2, -np.inf, 0).astype(np.float32)
    mask[-1] = -np.inf if batch > 2 else mask[-1]
    return net.random("f32", (batch, length, 8)), mask


def scratch_bytes(folder, net):
    np.savez(folder / "inputs.npz", **net.feeds)
    (outcome,) = measured(folder / "model.vmfb", inputs=[Input(folder / "inputs.npz")])
    return outcome.measurement.scratch_bytes


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_the_scores_are_made_a_few_rows_at_a_time(dynamic, tmp_path):
    net, batch, length = Net(17), 3, 701
    x, mask = feeds(net, batch, length)
    dims = (["b", "s", 8], ["b", 1, 1, "s"]) if dynamic else (None, None)
    net.output(attention(net, net.feed(x, dims[0]), net.feed(mask, dims[1]))[0])
    (actual,) = run_iree(net.save(tmp_path), net.feeds, "compact")
    assert not mismatch(actual, *run_onnxruntime(net.model(), net.feeds))
    assert scratch_bytes(tmp_path, net) < batch * HEADS * length**2 * 4 / 2
    # One row, fewer rows than are held, and just as many or a few more.
    for sizes in [(1, 1), (7, 5), (1, 49), (2, 128), (1, 257)] if dynamic else []:
        given = feeds(net, *sizes)
        expected = run_onnxruntime(net.model(), dict(zip(net.feeds, given, strict=True)))
        assert not mismatch(*run_module(tmp_path / "model.vmfb", "main", given), *expected)


def test_a_softmax_that_is_returned_too_is_kept(tmp_path):
    net = Net(17)
    for result in attention(net, *map(net.feed, feeds(net, 2, 300))):
        net.output(result)
    actual = run_iree(net.save(tmp_path), net.feeds, "compact")
    for pair in zip(actual, run_onnxruntime(net.model(), net.feeds), strict=True):
        assert not mismatch(*pair)
    assert b"attention_" not in (tmp_path / "model.vmfb").read_bytes()


def test_hostile_scores_and_values(tmp_path):
    """Unless its weights were normalized first, a sum of these values would overflow."""
    cases = Layers()
    p = cases.program("main")
    x, keys, mask, values = map(p.argument, [(7, 16), (16, 150), (7, 150), (150, 3)])
    identity = p.cast(stored(p, np.eye(16, dtype=np.int8)), "sitofp", "f32")
    scores = p.binary("addf", p.matmul(p.matmul(x, identity), keys), mask)
    cases.add(p, p.matmul(p.softmax(scores), values), [])
    built = cases.compile(tmp_path)
    assert [kernel.kind for kernel in built.build.plan.kernels] == ["matmul", "attention"]
    given = [np.zeros((7, 16), "f4"), uniform(p, 16, 150), uniform(p, 7, 150), uniform(p, 150, 3)]
    masks, given[3][:] = given[2], given[3] * [3e37, 1e-30, 1]
    masks[0], masks[1], masks[2] = np.arange(150) * 3, np.arange(150) * -1e30, -3.4e38
    masks[3, :140], masks[4], masks[5, 99], masks[6, 149] = -np.inf, -np.inf, np.nan, np.inf
    with np.errstate(invalid="ignore"):
        powers = np.exp(masks.astype(float) - masks.max(1, keepdims=True))
    expected = powers / powers.sum(1, keepdims=True) @ given[3]
    assert np.isnan(expected).all(1).tolist() == [False] * 4 + [True] * 3
    np.testing.assert_allclose(built.runner()("main", given), expected, rtol=3e-6)
