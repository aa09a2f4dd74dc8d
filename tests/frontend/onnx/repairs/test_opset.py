import pytest

from hoistcheck.support.errors import InputError
from tests.frontend.onnx.families import kernel, shape_of
from tests.frontend.onnx.support import Net, repair, repair_faithfully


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
    assert result.repairs == {"opset"}
    assert {each.domain: each.version for each in result.model.opset_import}[""] == 17


@pytest.mark.parametrize("opset", [17, 21, 25])
def test_a_recent_opset_stays(opset, tmp_path):
    net = Net(opset)
    net.output(net.op("Relu", net.input("f32", (2,))))
    assert repair(net, tmp_path).repairs == set()


def test_an_opset_that_cannot_be_raised_is_an_error(tmp_path):
    net = Net(11)
    net.output(net.op("NoSuchOperator", net.input("f32", (2,))), "f32", (2,))
    with pytest.raises(InputError, match=r"opset 11 cannot be raised to 17: .*NoSuchOperator"):
        repair(net, tmp_path)
