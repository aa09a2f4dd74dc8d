import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from hoistcheck.frontend.onnx import import_model
from hoistcheck.frontend.options import OnnxOptions
from tests.frontend.onnx.families import dequantized_weight, quantized_activation
from tests.frontend.onnx.support import (
    TYPES,
    Net,
    assert_close,
    compile_bytecode,
    onnx_type,
    repair,
    repair_faithfully,
    run_iree,
    run_onnxruntime,
    run_reference,
)


@pytest.mark.parametrize("kind", ["s4", "u4", "s2", "u2", "fp4"])
@pytest.mark.parametrize("shape", [(64, 32), (64, 33), (63, 33)])
def test_a_weight_keeps_its_size_and_its_name_and_scales_are_not_spread(kind, shape, tmp_path):
    net = Net(25)
    weight, scale = net.weight(kind, shape, "w"), net.scale((4, shape[1]))
    net.output(net.dq(weight, scale, axis=0, block_size=16))
    result = repair(net, tmp_path)
    assert result.constants["w"].nbytes == len(net.initializers[0].raw_data)
    assert "Pad" not in result.ops
    others = sum(
        array.nbytes for name, array in result.constants.items() if name not in ("w", scale)
    )
    assert others < 500
    assert_close(run_onnxruntime(result.model, {}), run_reference(net.model(), {}))


def test_a_shared_weight_is_stored_once(tmp_path):
    net = Net()
    weight = net.weight("s4", (64, 64), "w")
    for _ in range(2):
        net.output(net.dq(weight, net.scale()))
    constants = repair_faithfully(net, tmp_path).constants
    assert [name for name, array in constants.items() if array.size > 64] == ["w"]


def test_a_constant_node_is_packed_too(tmp_path):
    net = Net()
    weight = net.op("Constant", value=numpy_helper.from_array(net.random("u4", (64, 64))))
    net.output(net.dq(weight, net.scale()))
    assert repair_faithfully(net, tmp_path).constants[weight].nbytes == 2048


@pytest.mark.compiles
def test_a_weight_stays_packed_in_the_module(tmp_path):
    net = Net()
    weight = net.dq(net.weight("s4", (512, 512)), net.scale((16, 512)), axis=0, block_size=32)
    net.output(net.op("MatMul", net.input("f32", (1, 512)), weight))
    imported = import_model(net.save(tmp_path), OnnxOptions(), tmp_path / "model.mlirbc")
    _, module = compile_bytecode(tmp_path / "model.mlirbc", "--iree-opt-const-expr-hoisting=false")
    assert imported.weight_bytes == 512 * 256 + 16 * 512 * 4
    assert module.stat().st_size < imported.weight_bytes + 40_000


@pytest.mark.compiles
def test_float4_and_power_of_two_scales_match_the_reference(tmp_path):
    net = Net(24)
    for _ in range(3):
        net.output(dequantized_weight(net, ["fp4"]))
        net.output(quantized_activation(net, ["fp4"]))
    ties, one = net.feed(np.arange(-7, 7, 0.25, np.float32)), net.const(1, "f32")
    net.output(net.dq(net.q(ties, one, output_dtype=onnx_type("fp4")), one))
    powers = net.const(2.0 ** net.rng.integers(-4, 4, (16, 8)), "e8m0")
    net.output(net.dq(net.weight("fp4", (16, 64)), powers, block_size=8, output_dtype=1))
    assert_close(run_iree(net.save(tmp_path), net.feeds), run_reference(net.model(), net.feeds))


@pytest.mark.compiles
def test_a_cast_from_a_float_rounds_and_wraps_as_under_onnxruntime(tmp_path):
    net = Net(25)
    hostile = [0.49999997, 2**23 + 1, 1e6 + 3, 3e9, np.inf, np.nan]
    reals = np.concatenate([np.arange(0, 20, 0.25), hostile])
    source = net.feed(np.concatenate([reals, -reals]).astype(np.float32))
    for kind in ("s4", "u4", "s2", "u2"):
        narrow = net.op("Cast", source, to=onnx_type(kind))
        net.output(net.op("Cast", narrow, to=onnx.TensorProto.FLOAT))
    expected = run_onnxruntime(net.model(), net.feeds)
    np.testing.assert_array_equal(run_iree(net.save(tmp_path), net.feeds), expected)


def test_inputs_and_outputs_become_bytes_with_a_warning(tmp_path):
    net = Net()
    source, scale = net.input("s4", (5,)), net.const(1, "f32")
    last = net.q(net.dq(source, scale), scale, net.const(0, "u4"))
    net.output(last, "u4", (5,))
    result = repair(net, tmp_path)
    assert result.warnings == (
        f"IREE cannot pass int4 in or out, so '{source}' is now int8, with the same values.",
        f"IREE cannot pass uint4 in or out, so '{last}' is now uint8, with the same values.",
    )
    (actual,) = run_onnxruntime(result.model, {source: np.array([-8, -1, 0, 3, 7], np.int8)})
    assert actual.tolist() == [0, 0, 0, 3, 7]


@pytest.mark.parametrize("size", [3, 2001])
@pytest.mark.parametrize("kind", ["f16", "bf16", "u16", "s4", "u2", "e4m3", "s8", "f32"])
def test_typed_fields_are_converted_where_iree_cannot_read_them(kind, size, tmp_path):
    net = Net(25)
    elements = net.random(kind, (size,))
    net.initializers.append(helper.make_tensor("w", onnx_type(kind), [size], elements))
    assert not net.initializers[0].HasField("raw_data")
    net.output(net.op("Cast", "w", to=onnx.TensorProto.FLOAT))
    result = repair_faithfully(net, tmp_path)
    assert ("typed-fields" in result.repairs) == (TYPES[kind] not in (np.int8, np.float32))
    import_model(tmp_path / "model.onnx", OnnxOptions(), tmp_path / "model.mlirbc")
