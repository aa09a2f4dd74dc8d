import numpy as np
import pytest
from onnx import TensorProto, helper

from hoistcheck.support.errors import InputError
from tests.frontend.onnx.families import activation, parameters, shape_of
from tests.frontend.onnx.support import Net, assert_close, repair, run_iree, run_onnxruntime


def declare(net, name, dims, dtype=TensorProto.FLOAT):
    net.value_info.append(helper.make_tensor_value_info(name, dtype, dims))
    return name


def shapes(result):
    graph = result.model.graph
    return {
        info.name: [d.dim_param or d.dim_value or None for d in info.type.tensor_type.shape.dim]
        for info in (*graph.value_info, *graph.output)
    }


@pytest.mark.parametrize(
    ("real", "stale", "spelled"),
    [
        ([2, 4, 8], [2, 8, 4], "float[2, 4, 8]"),
        ([2, 4, 8], [2, 32], "float[2, 4, 8]"),
        (["B", 4, 8], [1, 4, 8], "float[B, 4, 8]"),
        ([None, 4, 8], [1, 4, 8], "float[?, 4, 8]"),
    ],
)
def test_a_stale_shape_gives_way_with_a_warning(real, stale, spelled, tmp_path):
    net = Net()
    middle = declare(net, net.dq(*activation(net, "s8", (2, 4, 8), real)), stale)
    last = net.output(net.op("Relu", middle), "f32", stale)
    result = repair(net, tmp_path)
    assert shapes(result) == {middle: real, last: real}
    assert result.warnings[0] == (
        f"tensor '{middle}' is declared float{stale}, but DequantizeLinear gives {spelled}. "
        f"Using {spelled}."
    )


def test_an_initializer_has_the_shape_of_its_data(tmp_path):
    net = Net()
    weight = declare(net, net.weight("s8", (2, 4), "w"), (4, 2), TensorProto.INT8)
    last = net.output(net.dq(weight, net.scale()), "f32", (4, 2))
    result = repair(net, tmp_path)
    assert shapes(result) == {last: [2, 4]}
    assert "'w' is declared int8[4, 2], but its data is int8[2, 4]" in result.warnings[0]


def test_strict_refuses_a_stale_shape(tmp_path):
    net = Net()
    net.output(net.q(net.input("f32", (2, 3)), *parameters(net, "u8")), "u8", (3, 2))
    with pytest.raises(InputError, match=r"uint8\[3, 2\], but QuantizeLinear gives uint8\[2, 3\]"):
        repair(net, tmp_path, strict=True)


def test_a_looser_shape_is_tightened_without_a_warning(tmp_path):
    net = Net()
    last = net.output(net.dq(*activation(net, "s8", (2, 4))), "f32", ("B", 4))
    result = repair(net, tmp_path, strict=True)
    assert (shapes(result), result.warnings) == ({last: [2, 4]}, ())


def test_a_sound_model_is_saved_as_it_is(tmp_path):
    net = Net()
    net.output(net.op("Relu", net.dq(*activation(net, "s8", (2, 4), ("B", 4)))), "f32", ("B", 4))
    result = repair(net, tmp_path, strict=True)
    assert result.changes == ()
    assert list(result.model.graph.value_info) == []


def test_a_declaration_that_knows_more_than_inference_is_kept(tmp_path):
    net = Net()
    flat = net.op("Reshape", net.input("s8", (2, 6)), net.feed(np.array([3, 4])))
    declare(net, flat, (3, 4), TensorProto.INT8)
    middle = declare(net, net.dq(flat, *parameters(net, "s8")), (4, 3))
    last = net.output(net.op("Relu", middle), "f32", (4, 3))
    assert shapes(repair(net, tmp_path)) == {flat: [3, 4], middle: [3, 4], last: [3, 4]}


def test_a_stale_shape_in_a_branch_is_found(tmp_path):
    net = Net()
    source = activation(net, "u8", (2, 4))
    branches = [net.branch(lambda: net.dq(*source)) for _ in range(2)]
    for graph in branches:
        graph.output[0].type.CopyFrom(helper.make_tensor_type_proto(TensorProto.FLOAT, (1, 4)))
    chosen = net.op(
        "If", net.feed(np.array(True)), then_branch=branches[0], else_branch=branches[1]
    )
    net.output(chosen, "f32", (1, 4))
    result = repair(net, tmp_path)
    assert len(result.warnings) == 3
    assert shapes(result)[chosen] == [2, 4]


@pytest.mark.compiles
def test_random_stale_shapes_do_not_change_what_iree_computes(tmp_path):
    net = Net()
    for _ in range(8):
        shape = shape_of(net, net.pick(1, 2, 3))
        steps = net.q(net.input("f32", shape, ("B" + net.name(""), *shape[1:])), net.scale())
        net.output(net.op("Relu", net.dq(steps, net.scale())))
    expected = run_onnxruntime(net.model(), net.feeds)
    for node in net.nodes:
        dtype = TensorProto.UINT8 if node.op_type == "QuantizeLinear" else TensorProto.FLOAT
        declare(net, node.output[0], shape_of(net, net.pick(1, 2, 3)), dtype)
    assert_close(run_iree(net.save(tmp_path), net.feeds), expected)


@pytest.mark.compiles
def test_a_pool_that_rounds_up_and_a_loop_get_their_real_shapes(tmp_path):
    net = Net(17)
    window = {"kernel_shape": [2, 2], "strides": [2, 2], "pads": [1] * 4, "ceil_mode": 1}
    net.output(net.op("MaxPool", net.input("f32", (1, 1, 5, 5)), **window), "f32", (1, 1, 3, 3))
    weight = net.weight("s4", (16, 16))
    body = net.branch(
        lambda: net.op("MatMul", "state", net.ms("DequantizeLinear", weight, net.scale()))
    )
    info = helper.make_tensor_value_info
    body.input.extend([info("i", 7, []), info("go", 9, []), info("state", 1, [2, 16])])
    body.node.append(helper.make_node("Identity", ["go"], ["again"]))
    body.output.insert(0, info("again", 9, []))
    last = net.op("Loop", net.const(3), net.const(True), net.input("f32", (2, 16)), body=body)
    net.output(net.op("Relu", last))
    actual = run_iree(net.save(tmp_path), net.feeds, strict=True)
    assert_close(actual, run_onnxruntime(net.model(), net.feeds))
