"""What a user is told of a valid model that IREE cannot compile."""

import numpy as np
import pytest
from onnx import helper

from hoistcheck.frontend import blame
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
    """Only IREE's own importer gives its compiler forms that it is known to fail on."""
    with pytest.raises(HoistcheckError) as caught:
        run_iree(net.save(folder), net.feeds, prepare=False)
    assert caught.value.status == 2
    return str(caught.value).partition("\nTo reproduce")[0].splitlines()[1:]


def test_every_lacking_operator_is_named_at_once_with_a_node(tmp_path):
    net = Net(26)
    value = net.ms("Magic", net.ms("Magic", net.input("f32", (3, 3))))
    net.nodes[0].name = 'block "é"/magic'
    value = net.op("Relu", net.op("Sqrt", value), domain="mine")
    net.output(value, "f32", (3, 3))
    net.output(net.op("Mod", net.input("f64", (3,)), net.const(2, "f64"), fmod=1))
    model = net.model()
    model.opset_import.add(domain="mine", version=1)
    net.model = lambda: model
    assert import_refusal(net, tmp_path) == [
        """  com.microsoft.Magic, in node 'block "é"/magic' and 1 more: IREE lacks this operator""",
        "  mine.Relu, in node 'Relu_t5': IREE lacks this operator",
        "  Mod, in node 'Mod_t8': IREE has this operator in float32, but not in float64",
        "Replace these, or export the model without them.",
    ]


def sequence_input(net):
    net.inputs.append(helper.make_tensor_sequence_value_info("items", onnx_type("f32"), (2,)))
    return net.op("SequenceLength", "items")


REFUSED = {
    "passes only tensors": sequence_input,
    "its attribute novel is not supported": lambda net: net.op(
        "Relu", net.input("f32", (2,)), novel=1
    ),
    "2 must equal 3": lambda net: net.op("Add", net.input("f32", (2,)), net.input("f32", (3,))),
    "an index lies outside an axis of 2": lambda net: net.op(
        "Gather", net.input("f32", (2,)), net.const(2)
    ),
    "IREE lacks": lambda net: net.op("Identity", net.feed(np.array(["a"], object))),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_form_that_cannot_be_lowered_is_refused_with_its_cause(cause, tmp_path):
    net = Net(24)
    net.output(REFUSED[cause](net))
    line, _ = import_refusal(net, tmp_path)
    assert cause in line


@pytest.mark.compiles
def test_forms_that_fail_or_crash_in_the_compiler_are_all_named(tmp_path, caplog):
    net = Net()
    source = net.op("Relu", net.input("f32", (2, 3)))
    net.output(net.op("CumSum", source, net.feed(np.array(1))))
    net.output(net.op("Unique", net.op("Neg", source)))
    assert compile_refusal(net, tmp_path)[:-1] == [
        "  CumSum, in node 'CumSum_t4': IREE fails on it",
        "  Unique, in node 'Unique_t6': IREE crashes on it",
    ]
    assert "node 'CumSum_t4': IREE fails on it. Looking for others." in caplog.messages


@pytest.mark.compiles
def test_the_search_for_more_ends_in_time_and_advises_nothing_untried(tmp_path, monkeypatch):
    monkeypatch.setattr(blame, "SEARCH_SECONDS", 0)
    net = Net()
    source = net.input("f32", (2, 3), ["n", 3])
    net.output(net.op("CumSum", source, net.feed(np.array(1))))
    net.output(net.op("Unique", source))
    assert compile_refusal(net, tmp_path) == [
        "  Unique, in node 'Unique_t4': IREE lacks this form of it",
        "Replace these, or export the model without them.",
    ]


@pytest.mark.compiles
def test_fixed_sizes_are_not_advised_if_they_do_not_help(tmp_path):
    net = Net()
    net.output(net.op("CumSum", net.input("f32", (2, 3), ["n", 3]), net.feed(np.array(1))))
    assert "--dim" not in "".join(compile_refusal(net, tmp_path))


@pytest.mark.compiles
def test_a_failure_on_a_dynamic_size_suggests_fixing_it(tmp_path):
    net = Net()
    image = net.input("f32", (1, 2, 4, 4), (1, 2, "rows", "image width"))
    image = net.op("Resize", image, None, net.const([1, 1, 2, 2], "f32"))
    net.output(net.op("Pad", image, net.const([0, 0, 1, 1] * 2), mode="reflect"))
    assert compile_refusal(net, tmp_path)[-1] == (
        "It compiles with fixed sizes, such as --dim 'image width=64' --dim rows=64."
    )


@pytest.mark.compiles
def test_float64_ports_are_read_as_float64(tmp_path):
    net = Net()
    net.output(net.op("Add", net.feed(np.array([1.0, 2.0])), net.const(1e-10, "f64")))
    actual = run_iree(net.save(tmp_path), net.feeds, "compact")
    assert_close(actual, [np.array([1.0, 2.0]) + 1e-10])
