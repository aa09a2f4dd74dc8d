"""A model's local functions."""

import onnx.parser
import pytest

from tests.frontend.onnx.support import Net, assert_close, repair, run_onnxruntime

HEADER = '<domain: "local", opset_import: [{}]>'


def calling(opset, function):
    net = Net(opset)
    net.output(net.op("F", net.input("f32", (2, 3, 4)), domain="local"))
    model = net.model()
    del model.opset_import[1:]
    model.opset_import.add(domain="local", version=1)
    model.functions.append(onnx.parser.parse_function(function))
    net.model = lambda: model
    return net


@pytest.mark.parametrize(
    ("opsets", "function"),
    [
        (
            '"": 18',
            "F <slope: float = 0.3> (a) => (r) { r = LeakyRelu <alpha: float = @slope> (a) }",
        ),
        ('"": 17', "F (a) => (r) { r = LeakyRelu (a) }"),
        ('"": 18, "com.microsoft": 1', "F (a) => (r) { r = com.microsoft.Trilu (a) }"),
    ],
)
def test_defaults_opsets_and_domains_survive_inlining(opsets, function, tmp_path):
    net = calling(18, HEADER.format(opsets) + function)
    net.model().graph.output[0].type.CopyFrom(net.inputs[0].type)
    result = repair(net, tmp_path)
    assert not result.model.functions
    assert_close(run_onnxruntime(result.model, net.feeds), run_onnxruntime(net.model(), net.feeds))


def test_a_node_keeps_the_meaning_of_its_function_s_opset(tmp_path):
    """Until opset 13, Softmax took all the axes from `axis` on as one."""
    net = calling(18, HEADER.format('"": 11') + "F (a) => (r) { r = Softmax <axis = 1> (a) }")
    old = Net(11)
    old.output(old.op("Softmax", old.input("f32", (2, 3, 4)), axis=1))
    actual = run_onnxruntime(repair(net, tmp_path).model, net.feeds)
    assert_close(actual, run_onnxruntime(old.model(), old.feeds))
