"""What a user is told of a valid model that IREE cannot compile."""

import numpy as np
import pytest
from onnx import helper

from hoistcheck.frontend.onnx import child_process
from hoistcheck.frontend.options import OnnxOptions
from hoistcheck.support.errors import HoistcheckError, InputError
from tests.frontend.onnx.support import Net, assert_close, onnx_type, run_iree


def import_refusal(net, folder, **options):
    with pytest.raises(InputError) as caught:
        child_process.import_file(net.save(folder), OnnxOptions(**options), folder / "out")
    assert "malformed" not in str(caught.value)
    return str(caught.value).splitlines()[1:]


def compile_refusal(net, folder):
    with pytest.raises(HoistcheckError) as caught:
        run_iree(net.save(folder), net.feeds)
    assert caught.value.status == 2
    return str(caught.value).partition("\nTo reproduce")[0].splitlines()[1:]


def test_every_lacking_operator_is_named_at_once_with_a_node(tmp_path):
    net = Net(26)
    value = net.ms("Magic", net.ms("Magic", net.input("f32", (3, 3))))
    net.nodes[0].name = 'block "é"/magic'
    value = net.op("CumProd", net.op("Relu", net.op("Sqrt", value), domain="mine"), net.const(0))
    net.output(value, "f32", (3, 3))
    net.output(net.op("Det", net.input("f32", (3, 3))))
    model = net.model()
    model.opset_import.add(domain="mine", version=1)
    net.model = lambda: model
    assert import_refusal(net, tmp_path) == [
        """  com.microsoft.Magic, in node 'block "é"/magic' and 1 more: IREE lacks this operator""",
        "  mine.Relu, in node 'Relu_t5': IREE lacks this operator",
        "  CumProd, in node 'CumProd_t7': IREE lacks this operator",
        "  Det, in node 'Det_t9': IREE eliminates without pivoting, "
        "so a 0 on the diagonal gives NaN",
        "Replace these, or export the model without them.",
    ]


def early_end(net):
    def body(number, going):
        return net.op("Less", number, net.const(3)), net.op("Identity", number)

    return net.op(
        "Loop", net.const(9), net.const(True), body=net.branch(body, ("s64", ()), ("bool", ()))
    )


def backward_scan(net):
    body = net.branch(lambda row: net.op("Neg", row), ("f32", (2,)))
    source = net.input("f32", (3, 2))
    return net.op("Scan", source, body=body, num_scan_inputs=1, scan_input_directions=[1])


def sequence_input(net):
    net.inputs.append(helper.make_tensor_sequence_value_info("items", onnx_type("f32"), (2,)))
    return net.op("SequenceLength", "items")


REFUSED = {
    "ignores a condition that would end it": early_end,
    "ignores scan_input_directions": backward_scan,
    "passes only tensors": sequence_input,
    "window of even size": lambda net: net.op("LRN", net.input("f32", (1, 4, 2, 2)), size=2),
    "training mode": lambda net: net.op(
        "Dropout", net.input("f32", (4,)), net.const(0.5, "f32"), net.const(True)
    ),
    "several axes": lambda net: net.op(
        "ReduceSum", net.input("f32", (2, 2, 2)), net.feed(np.array([0, 1]))
    ),
    "dynamic axis": lambda net: net.op(
        "ArgMax", net.input("f32", (4,), ["n"]), select_last_index=1
    ),
    "not in float64": lambda net: net.op("Exp", net.input("f64", (4,))),
    "lacks the type float8e8m0": lambda net: net.op(
        "Cast", net.input("f32", (4,)), to=onnx_type("e8m0")
    ),
    "lacks the type string": lambda net: net.op("Identity", net.feed(np.array(["a"], object))),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_form_that_cannot_be_repaired_is_refused_with_its_cause(cause, tmp_path):
    net = Net(24)
    net.output(REFUSED[cause](net))
    line, _ = import_refusal(net, tmp_path)
    assert cause in line


@pytest.mark.compiles
def test_forms_that_fail_or_crash_in_the_compiler_are_all_named(tmp_path):
    net = Net()
    source = net.op("Relu", net.input("f32", (2, 3)))
    net.output(net.op("CumSum", source, net.feed(np.array(1))))
    net.output(net.op("Unique", net.op("Neg", source)))
    assert compile_refusal(net, tmp_path)[:-1] == [
        "  CumSum, in node 'CumSum_t4': IREE lacks its form with inputs f32[2,3], si64[]",
        "  Unique, in node 'Unique_t6': IREE crashes on its form with inputs f32[2,3]",
    ]


@pytest.mark.compiles
def test_a_failure_on_a_dynamic_size_suggests_fixing_it(tmp_path):
    net = Net()
    image = net.input("f32", (1, 2, 4, 4), (1, 2, "rows", "image width"))
    image = net.op("Resize", image, None, net.const([1, 1, 2, 2], "f32"))
    net.output(net.op("Pad", image, net.const([0, 0, 1, 1] * 2), mode="reflect"))
    assert compile_refusal(net, tmp_path)[-1] == (
        "Dynamic sizes may be the cause. Fix them with --dim 'image width=N' --dim rows=N."
    )


@pytest.mark.compiles
def test_float64_ports_are_read_as_float64(tmp_path):
    net = Net()
    net.output(net.op("Add", net.feed(np.array([1.0, 2.0])), net.const(1e-10, "f64")))
    actual = run_iree(net.save(tmp_path), net.feeds, "compact")
    assert_close(actual, [np.array([1.0, 2.0]) + 1e-10])
