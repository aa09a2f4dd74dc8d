"""`compile` holds a module to its source's runtime, and stops only a wrong one."""

import re

import numpy as np
import onnx
import pytest

import hoistcheck
from hoistcheck.cli import compile_main, main
from hoistcheck.frontend.onnx import original
from hoistcheck.frontend.onnx.rows import TABLE as ONNX_TABLE
from hoistcheck.frontend.tflite.rows import TABLE as TFLITE_TABLE
from hoistcheck.support.errors import CheckError
from tests.frontend.onnx.support import HOST, Net, run_onnxruntime
from tests.frontend.tflite.models import Model

pytestmark = pytest.mark.compiles


def verification(net, folder, *flags):
    output = folder / "model.vmfb"
    return hoistcheck.compile(net.save(folder), output, flags=flags or HOST).verification


def scrambled():
    """IREE's own importer gets this DepthToSpace wrong."""
    net = Net()
    image = net.op("Conv", net.input("f32", (1, 2, 4, 4)), net.weight("f32", (12, 2, 1, 1)))
    image = net.op("DepthToSpace", net.op("Tanh", image), blocksize=2, mode="CRD")
    net.nodes[-1].name = "shuffle"
    net.output(net.op("Conv", net.op("Neg", image), net.weight("f32", (2, 3, 1, 1))))
    return net


def test_a_wrong_module_is_not_written_and_its_first_wrong_node_is_named(tmp_path, capsys):
    output = tmp_path / "model.vmfb"
    output.write_text("the last build")
    words = [str(scrambled().save(tmp_path)), "--no-prepare", "-o", str(output), *HOST]
    assert main(["compile", *words]) == 1
    assert "node 'shuffle' (DepthToSpace) is the first that is wrong" in capsys.readouterr().err
    assert output.read_text() == "the last build"
    assert main(["compile", "--no-verify", *words]) == 0
    assert "not verified, as asked" in capsys.readouterr().err
    assert compile_main(words) == 0


def test_a_fault_at_only_the_second_size_is_found(tmp_path, monkeypatch):
    """A sum takes the place of a mean, which is the same in a batch of 1."""
    net = Net()
    x = net.input("f32", (1, 4), ["n", 4])
    net.output(net.op("Mul", net.op("ReduceMean", x, net.const([0])), net.scale((4,))))
    monkeypatch.setitem(ONNX_TABLE, "ReduceMean", ONNX_TABLE["ReduceSum"])
    with pytest.raises(CheckError, match=r"inputs of \[2, 4\].* node 'ReduceMean_t3'"):
        verification(net, tmp_path)


def test_a_wrong_tflite_layer_is_named(tmp_path, monkeypatch):
    model = Model()
    graph = model.graph()
    x = graph.op("TANH", [graph.op("NEG", [graph.input(2, 8)])], graph.activation(name="squash"))
    graph.output(graph.op("ABS", [x]))
    monkeypatch.setitem(TFLITE_TABLE, "TANH", TFLITE_TABLE["EXP"])
    with pytest.raises(CheckError, match=r"disagrees with LiteRT.* node 'squash' \(TANH\)"):
        hoistcheck.compile(model.save(tmp_path / "model.tflite"), tmp_path / "out", flags=HOST)


def test_flipped_steps_and_ties_stop_nothing(tmp_path):
    """The sums differ in their last bits, which the comparison and the fine grid blow up."""
    net = Net()
    x, weight = net.input("f32", (16, 512)), net.weight("f32", (512, 64))
    sums = net.op("MatMul", x, weight)
    halves = net.results("Split", 2, x, axis=1, num_outputs=2)
    parts = zip(halves, net.results("Split", 2, weight, axis=0, num_outputs=2), strict=True)
    again = net.op("Add", *(net.op("MatMul", *pair) for pair in parts))
    net.output(net.op("Where", net.op("Greater", sums, again), sums, net.op("Neg", sums)))
    grid = net.const(2e-6, "f32"), net.const(0, "s8")
    net.output(net.dq(net.q(net.op("Sub", sums, again), *grid), *grid))
    found = verification(net, tmp_path)
    assert found.verified and found.error > 0.1
    assert "each layer is right" in found.summary


def test_the_error_of_rounded_inputs_is_given_and_is_no_fault(tmp_path):
    """The sums are large, so a sine of them blows their error up."""
    net = Net()
    weight = net.dq(net.weight("s8", (64, 16)), net.const(1, "f32"))
    net.output(sums := net.op("MatMul", net.input("f32", (6, 64)), weight))
    net.output(net.op("Sin", sums))
    found = hoistcheck.compile(net.save(tmp_path), tmp_path / "out", "fast", flags=HOST)
    assert found.verification.verified and found.verification.error > 0.1
    ending = r"within [\d.]+ of the largest value, as 1 layer rounds its input to 8 bits$"
    assert re.search(ending, found.verification.summary)


def test_random_outputs_are_left_out(tmp_path):
    net = Net()
    x = net.input("f32", (3, 4), ["n", 4])
    net.output(net.op("Add", x, net.op("RandomNormalLike", x)))
    found = verification(net, tmp_path)
    assert not found.verified and "random, from node 'RandomNormalLike_t2'" in found.summary
    net.output(net.op("Cos", x))
    found = verification(net, tmp_path)
    assert found.verified and found.error < 1e-6 and "in 2 calls" in found.summary


def test_what_cannot_be_run_is_written_and_says_why(tmp_path):
    net = Net()
    net.output(net.op("Reshape", net.input("f32", (77, 13), ["n", "m"]), net.const([7, 11, 13])))
    assert re.match(r"not verified: onnxruntime takes none", verification(net, tmp_path).summary)
    other = "--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu"
    found = verification(net, tmp_path, *other, "--iree-llvmcpu-target-triple=riscv64")
    assert not found.verified and "riscv" in found.summary.lower()
    assert (tmp_path / "model.vmfb").exists()


def test_signed_weights_become_unsigned_ones_with_the_same_products(tmp_path):
    net = Net()
    codes, _, zero = net.results("DynamicQuantizeLinear", 3, net.input("f32", (3, 8)))
    net.output(net.op("MatMulInteger", codes, net.kernel("s8", (8, 4)), zero))
    model = net.model()
    original._make_weights_unsigned(model, tmp_path)
    types = {each.name: each.data_type for each in model.graph.initializer}
    assert types[model.graph.node[1].input[1]] == onnx.TensorProto.UINT8
    np.testing.assert_array_equal(*(run_onnxruntime(m, net.feeds) for m in (model, net.model())))
