import numpy as np
import pytest

from tests.frontend.onnx.families import parameters
from tests.frontend.onnx.support import Net, repair_faithfully

THERE, BACK = [0, 2, 3, 1], [0, 3, 1, 2]


def sandwich(net, payload, real="f32", back=BACK, shape=(2, 3, 4, 5)):
    moved = net.op("Transpose", net.input(real, shape), perm=THERE)
    result = net.op("Sub", payload, moved)
    if back:
        net.output(net.op("Transpose", result, perm=back))
    return result


@pytest.mark.parametrize("real", ["f32", "f16"])
@pytest.mark.parametrize("shape", [(2, 4, 5, 3), (5, 3), (3,)])
def test_transposes_cancel_and_the_payload_keeps_its_type_and_name(real, shape, tmp_path):
    net = Net()
    elements = net.random(real, shape)
    sandwich(net, net.const(elements, name="w"), real)
    result = repair_faithfully(net, tmp_path)
    assert result.ops == ["Sub"]
    assert result.nodes("Sub")[0].input[0] == "w"
    expected = elements.reshape((1,) * (4 - len(shape)) + shape).transpose(BACK)
    np.testing.assert_array_equal(result.constants["w"], expected, strict=True)


def test_a_quantized_payload_stays_int8_and_its_axis_follows(tmp_path):
    net = Net()
    sandwich(net, net.dq(net.weight("s8", (5, 3), "w"), *parameters(net, "s8", (5,)), axis=0))
    result = repair_faithfully(net, tmp_path)
    assert result.ops == ["DequantizeLinear", "Sub"]
    assert (result.constants["w"].dtype, result.constants["w"].shape) == (np.int8, (1, 3, 1, 5))
    assert result.nodes("DequantizeLinear")[0].attribute[0].i == 3


def test_a_splat_stays_one(tmp_path):
    net = Net()
    sandwich(net, net.op("ConstantOfShape", net.const([4, 5, 3])))
    assert repair_faithfully(net, tmp_path).ops == ["ConstantOfShape", "Sub"]


def test_other_transposes_merge(tmp_path):
    net = Net()
    sandwich(net, net.weight("f32", (3,)), back=[1, 0, 2, 3])
    assert repair_faithfully(net, tmp_path).ops == ["Sub", "Transpose"]


def test_a_graph_of_two_transposes_keeps_its_output(tmp_path):
    net = Net()
    name = net.output(net.op("Transpose", net.op("Transpose", net.input("f32", (2, 3)))))
    assert repair_faithfully(net, tmp_path).nodes("Identity")[0].output == [name]


@pytest.mark.parametrize(("size", "copies"), [(5, 2), (500, 1)])
def test_only_a_small_shared_payload_is_copied(size, copies, tmp_path):
    net = Net()
    weight = net.weight("f32", (size, 3), "w")
    sandwich(net, weight, shape=(2, 3, 4, size))
    net.output(net.op("Mul", net.input("f32", (size, 3)), weight))
    result = repair_faithfully(net, tmp_path)
    assert sum(array.size == size * 3 for array in result.constants.values()) == copies
    assert result.nodes("Sub")[0].input[1] in net.feeds


@pytest.mark.parametrize("why", ["alone", "output", "reader", "input", "rank"])
def test_nothing_moves_unless_transposes_meet(why, tmp_path):
    net = Net()
    payload = (net.input if why == "input" else net.weight)(
        "f32", (1,) * 4 * (why == "rank") + (3,)
    )
    result = sandwich(net, payload, back={"alone": None, "rank": [4, 3, 2, 1, 0]}.get(why, BACK))
    if why in ("alone", "output", "reader"):
        net.output(net.op("Relu", result) if why == "reader" else result)
    assert repair_faithfully(net, tmp_path).repairs == set()
