"""A key/value cache that `--cache-length` has fixed."""

import iree.runtime as rt
import numpy as np
import pytest

from tests.frontend.onnx.support import Net, assert_close, run_iree, run_onnxruntime


@pytest.mark.compiles
@pytest.mark.parametrize("appends", [True, False], ids=["appended to", "written back"])
def test_a_fixed_cache_takes_new_rows_only_if_they_fit(appends, tmp_path):
    net = Net()
    tokens, mask = np.zeros((1, 2), np.float32), np.ones((1, 5), np.int64)
    cache = net.random("f32", (1, 6, 4))
    for name, array in {"inputs_embeds": tokens, "attention_mask": mask, "past": cache}.items():
        net.feeds[name] = net.feeds.pop(net.feed(array, [1, f"{name} length", *array.shape[2:]]))
        net.inputs[-1].name = name
    rows = net.op("Mul", net.op("Unsqueeze", "inputs_embeds", net.const([2])), net.scale((4,)))
    joined = net.op("Concat", "past", net.op("Cos", rows), axis=1)
    if not appends:
        net.op("Cos", joined)
    net.nodes[-1].output[0] = net.output("present")
    (expected,) = run_onnxruntime(net.model(), net.feeds | {"past": cache[:, :3]})
    actual = run_iree(net.save(tmp_path), net.feeds, cache_length=6)
    assert_close(actual, [np.concatenate([expected, cache[:, 5:]], axis=1)])

    config = rt.Config("local-sync")
    module = rt.VmModule.copy_buffer(config.vm_instance, (tmp_path / "model.vmfb").read_bytes())
    on_device = rt.asdevicearray(config.device, cache)
    with pytest.raises(RuntimeError, match="longer than the cache's 6 positions"):
        rt.load_vm_module(module, config).main(tokens, np.ones((1, 7), np.int64), on_device)
    np.testing.assert_array_equal(on_device.to_host(), cache)
