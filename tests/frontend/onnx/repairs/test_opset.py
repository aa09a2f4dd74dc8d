import numpy as np
import pytest

from hoistcheck.support.errors import InputError
from tests.frontend.onnx.families import kernel, shape_of
from tests.frontend.onnx.support import (
    Net,
    assert_close,
    repair,
    repair_faithfully,
    run_onnxruntime,
)


@pytest.mark.parametrize("seed", range(12))
def test_an_old_model_computes_the_same_in_opset_17(seed, tmp_path):
    net = Net(10 + seed % 7, seed)
    shape = (2, *shape_of(net, 2, 4, 9), 40)
    value = net.op("MatMul", net.input("f32", shape), net.dq(*kernel(net, "s8", (40, 30))))
    value = net.op("Softmax", value, axis=net.pick(1, 2, 3))
    scales = net.const([1, 1, *net.pick((2, 1.5), (0.7, 0.6))], "f32")
    region = [] if net.opset == 10 else [net.const([], "f32")]
    net.output(net.op("Resize", value, *region, scales, mode=net.pick("nearest", "linear")))
    result = repair_faithfully(net, tmp_path)
    assert result.repairs - {"resize"} == {"opset"}
    assert {each.domain: each.version for each in result.model.opset_import}[""] == 17


@pytest.mark.parametrize("opset", [17, 21, 25])
def test_a_recent_opset_stays(opset, tmp_path):
    net = Net(opset)
    net.output(net.op("Relu", net.input("f32", (2,))))
    assert repair(net, tmp_path).repairs == set()


@pytest.mark.parametrize("kind", ["f16", "f32"])
def test_attributes_that_become_inputs_take_the_type_of_the_data(kind, tmp_path):
    net = Net(10)
    clipped = net.op("Clip", net.input(kind, (2, 5)), min=-1.0, max=1e30)
    net.output(net.op("Pad", clipped, pads=[0, 1, 0, 1], value=0.5))
    assert repair_faithfully(net, tmp_path).repairs == {"opset"}


def test_an_operator_from_a_later_opset_stays_while_the_rest_is_raised(tmp_path):
    net = Net(12)
    inputs = net.input("f32", (2, 3, 8)), net.weight("f32", (8,)), net.weight("f32", (8,))
    net.output(net.op("Softmax", net.op("LayerNormalization", *inputs), axis=1))
    assert "LayerNormalization" in repair_faithfully(net, tmp_path).ops


def test_an_operator_that_the_converter_lacks_stays_if_its_form_is_the_same(tmp_path):
    net = Net(1)
    net.output(net.op("Sigmoid", net.op("Tanh", net.input("f32", (3,)), consumed_inputs=[0])))
    (actual,) = run_onnxruntime(repair(net, tmp_path).model, net.feeds)
    assert_close([actual], [1 / (1 + np.exp(-np.tanh(*net.feeds.values())))])


def test_a_node_that_cannot_be_raised_is_named(tmp_path):
    net = Net(1)
    net.output(net.op("Pad", net.input("f32", (2,)), paddings=[1, 1]), "f32", (4,))
    with pytest.raises(InputError, match=r"node 'Pad_t2' \(Pad\) cannot be raised from opset 1"):
        repair(net, tmp_path)
