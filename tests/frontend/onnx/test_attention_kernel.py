"""The kernel of GroupQueryAttention at many sizes, and on inputs that do not fit."""

import numpy as np
import pytest

from hoistcheck.frontend.onnx import child_process
from hoistcheck.frontend.options import OnnxOptions
from hoistcheck.toolchain.targets import Target, TargetKind
from tests.frontend.onnx.operators import cases
from tests.frontend.onnx.support import Net, assert_close, run_iree, run_module, run_onnxruntime
from tests.programs import CPU

pytestmark = pytest.mark.compiles
FORM = {"heads": (6, 2, 16), "pairs": 8, "local_window_size": 21}


def net_of(lasts, length, past, seed=0):
    net = Net()
    cases.group_query(net, lasts, length, past, **FORM)
    random = np.random.default_rng(seed)
    for array in list(net.feeds.values())[:5]:
        array *= random.choice([0.01, 1, 4], array.shape).astype(np.float32)
    return net


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    net = net_of([3], 1, 3)
    path = net.save(tmp_path_factory.mktemp("attention"))
    run_iree(path, net.feeds)
    return net.model(), lambda feeds: run_module(path.with_suffix(".vmfb"), "main", feeds.values())


def test_every_partial_tile_and_block(compiled):
    model, run = compiled
    sizes = [([length - 1], length, 0) for length in (1, 2, 10, 11, 16, 17, 33, 80)]
    sizes += [([past, past // 2], 1, past) for past in (1, 15, 16, 31, 32, 79)]
    sizes += [([past + 11], 12, past) for past in (1, 9, 20, 37)]
    for seed, size in enumerate(sizes):
        feeds = net_of(*size, seed).feeds
        assert_close(run(feeds), run_onnxruntime(model, feeds))


@pytest.mark.parametrize("last", [-(2**31), -1, 9, 2**31 - 1])
def test_a_contradictory_length_fails_the_call(last, compiled):
    feeds = net_of([8, 8], 1, 8).feeds
    list(feeds.values())[5][0] = last
    with pytest.raises(RuntimeError, match=r"node 'GroupQuery.* its seqlens_k contradicts"):
        compiled[1](feeds)


def test_sizes_that_do_not_fit_are_an_error(compiled):
    with pytest.raises(RuntimeError, match="longer than the model's table of rotary positions"):
        compiled[1](net_of([80], 1, 80).feeds)
    feeds = net_of([8, 8], 1, 8).feeds
    name = list(feeds)[4]
    with pytest.raises(RuntimeError, match=r"at node 'GroupQuery.* must equal axis 0"):
        compiled[1](feeds | {name: feeds[name][:1]})


@pytest.mark.parametrize("target", [CPU, Target(TargetKind.GPU)])
def test_only_a_cpu_gets_the_kernel(target, tmp_path):
    path = net_of([3], 1, 3).save(tmp_path)
    child_process.import_file(path, OnnxOptions(target=target), tmp_path / "out")
    assert (b"executable" in (tmp_path / "out").read_bytes()) == target.is_cpu
