import logging

import numpy as np
import onnx
import pytest
from iree.compiler import ir
from onnx import helper, numpy_helper

from hoistcheck.frontend.onnx import data_files, import_model
from hoistcheck.frontend.options import OnnxOptions
from hoistcheck.support.errors import InputError
from tests.frontend.onnx.support import (
    Net,
    assert_close,
    run_iree,
    run_onnxruntime,
)


def linear(kind="s4", dims=("batch", "rows", 64)):
    net = Net()
    weight = net.dq(net.weight(kind, (64, 64), "layer.0/weight é"), net.const(0.5, "f32", "scale"))
    net.output(net.op("MatMul", net.input("f32", (2, 3, 64), dims), weight))
    return net


def imported(path, **options):
    output = path.with_suffix(".mlirbc")
    return import_model(path, OnnxOptions(**options), output), output


def function_of(bytecode):
    module = ir.Module.parse(bytecode.read_bytes(), ir.Context())
    return module, module.body.operations[0]


def test_the_import_is_described_located_and_repeatable(tmp_path, caplog):
    net = linear()
    net.output(net.op("Constant", value=numpy_helper.from_array(np.ones(300, np.float32))))
    with caplog.at_level(logging.INFO):
        facts, bytecode = imported(net.save(tmp_path))
    assert facts.weight_bytes == 64 * 32 + 4 + 1200
    assert facts.input_names == tuple(net.feeds)
    assert facts.output_names == tuple(output.name for output in net.outputs)
    assert (facts.data_files, data_files(tmp_path / "model.onnx")) == ((), ())
    assert caplog.messages == []
    _, function = function_of(bytecode)
    names = [op.location.name_str for op in list(function.regions[0].blocks[0])[:-1]]
    assert {"layer.0/weight é", f"MatMul_{net.outputs[0].name}"} <= set(names)
    assert bytecode.read_bytes() == imported(net.save(tmp_path, "again.onnx"))[1].read_bytes()


@pytest.mark.parametrize(("name", "expected"), [("", "main"), ("tf2onnx", "tf2onnx")])
def test_the_function_is_named_after_the_graph(name, expected, tmp_path):
    model = linear().model()
    model.graph.name = name
    onnx.save(model, tmp_path / "model.onnx")
    facts, bytecode = imported(tmp_path / "model.onnx")
    assert facts.function == function_of(bytecode)[1].attributes["sym_name"].value == expected


@pytest.mark.parametrize("prepare", [True, False])
def test_a_named_dimension_is_fixed_and_the_others_stay_dynamic(prepare, tmp_path):
    _, bytecode = imported(linear("s8").save(tmp_path), dims={"rows": 3}, prepare=prepare)
    tensor = "tensor<?x3x64xf32>" if prepare else "!torch.vtensor<[?,3,64],f32>"
    assert str(function_of(bytecode)[1].attributes["function_type"]) == f"({tensor}) -> {tensor}"


def test_an_unknown_dimension_lists_the_real_ones(tmp_path):
    with pytest.raises(InputError, match=r"no dimension 'seq'\. Its inputs have 'batch', 'rows'"):
        imported(linear().save(tmp_path), dims={"seq": 3})


def test_no_prepare_changes_nothing_and_warns_of_sub_byte_tensors(tmp_path):
    facts, _ = imported(linear().save(tmp_path), prepare=False)
    assert facts.changes == ()
    assert "is int4, which IREE rejects or misreads" in facts.warnings[0]


@pytest.mark.compiles
def test_functions_unsorted_nodes_and_initializers_as_inputs_are_read(tmp_path):
    net = linear()
    expected = run_onnxruntime(net.model(), net.feeds)
    inner = helper.make_node("DequantizeLinear", ["a", "b"], ["c"])
    net.nodes[0].op_type, net.nodes[0].domain = "Widen", "local"
    net.nodes.reverse()
    net.inputs.append(helper.make_tensor_value_info("layer.0/weight é", 22, (64, 64)))
    model = net.model()
    opsets = model.opset_import[:1]
    model.functions.append(helper.make_function("local", "Widen", "ab", "c", [inner], opsets))
    model.opset_import.add(domain="local", version=1)
    onnx.save(model, tmp_path / "model.onnx")
    assert_close(run_iree(tmp_path / "model.onnx", net.feeds), expected)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: data[: len(data) // 2], "not an ONNX model, or is cut off"),
        (lambda data: b"<html>Not found</html>", "not an ONNX model"),
        (lambda data: b"\x08\x09", "not an ONNX model"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_a_file_that_is_no_model_is_refused_and_nothing_is_written(damage, message, tmp_path):
    path = linear().save(tmp_path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=f"model.onnx .*{message}"):
        imported(path)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda net: setattr(net.initializers[0], "raw_data", b"1"), "has 1 bytes where .* 2,048"),
        (lambda net: setattr(net.initializers[1], "data_type", 99), "'scale' is malformed"),
        (lambda net: net.initializers.pop(), "nothing produces tensor 'scale'"),
        (lambda net: net.nodes[0].input.append(net.nodes[1].output[0]), "cycle"),
    ],
)
def test_a_malformed_model_names_its_fault(damage, message, tmp_path):
    net = linear("u4")
    damage(net)
    with pytest.raises(InputError, match=message):
        imported(net.save(tmp_path))


@pytest.mark.parametrize(("level", "rounds"), [(0, False), (1, False), (4, True)])
def test_an_accuracy_level_says_that_the_reference_rounds(tmp_path, level, rounds):
    net = Net()
    inputs = net.input("f32", (2, 32)), net.weight("u8", (8, 1, 16)), net.scale((8, 1))
    net.output(net.ms("MatMulNBits", *inputs, K=32, N=8, block_size=32, accuracy_level=level))
    assert imported(net.save(tmp_path))[0].allows_rounding is rounds
