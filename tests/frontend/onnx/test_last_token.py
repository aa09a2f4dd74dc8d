"""The rewritten graph gives the last row of the original's logits, under onnxruntime."""

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest

from hoistcheck.frontend.onnx.graphs import UnsupportedError
from hoistcheck.frontend.onnx.last_token import keep_last_token
from tests.frontend.onnx.support import Net, onnx_type


def plain(net, x):
    return net.op("MatMul", x, net.op("Transpose", net.weight("f32", (6, 4))))


def capped(net, x):
    biased = net.op("Add", net.weight("f32", (6,)), plain(net, x))
    return net.op("Mul", net.op("Tanh", net.op("Div", biased, net.scale(around=9))), net.scale())


def dynamically_quantized(net, x):
    """The scale comes from every token, so it must be found before any is dropped."""
    codes, scale, zero = net.results("DynamicQuantizeLinear", 3, x)
    sums = net.op("MatMulInteger", codes, net.weight("u8", (4, 6)), zero, net.zero("u8"))
    return net.op(
        "Mul", net.op("Cast", sums, to=onnx_type("f32")), net.op("Mul", scale, net.scale())
    )


def qdq(net, x):
    grid = net.scale(around=0.1), net.zero("u8")
    return net.dq(net.q(plain(net, net.dq(net.q(x, *grid), *grid)), *grid), *grid)


def merged(net, x):
    heads = {
        f"{name}_branch": net.branch(lambda head=head: head(net, net.op("Neg", x)))
        for name, head in (("then", plain), ("else", capped))
    }
    return net.op("If", net.feed(np.array(False)), **heads)


def with_hidden_states(net, x):
    return plain(net, net.output(net.op("Tanh", x)))


def mixing_tokens(net, x):
    return net.op("Softmax", plain(net, x), axis=1)


def with_a_bias_for_each_token(net, x):
    return net.op("Add", plain(net, x), net.weight("f32", (5, 6)))


def read_twice(net, x):
    logits = plain(net, x)
    net.output(net.op("ArgMax", logits, axis=-1))
    return logits


BEFORE = (plain, capped, dynamically_quantized, qdq, merged, with_hidden_states)


@pytest.mark.parametrize("head", [*BEFORE, mixing_tokens, with_a_bias_for_each_token, read_twice])
def test_the_last_row_is_the_same_and_other_outputs_stay_whole(head):
    net = Net()
    last = head(net, net.input("f32", (2, 5, 4), ("batch", "tokens", 4)))
    for node in net.nodes:
        for names in (node.input, node.output):
            names[:] = ["logits" if name == last else name for name in names]
    net.output("logits", "f32", ("batch", "tokens", 6))
    model = ir.from_proto(net.model())
    assert ("from before the head" in keep_last_token(model)) == (head in BEFORE)
    assert model.graph.outputs[-1].shape == ir.Shape(["batch", 1, 6])
    (*whole, logits), (*others, row) = (
        onnxruntime.InferenceSession(each.SerializeToString()).run(None, net.feeds)
        for each in (net.model(), ir.to_proto(model))
    )
    np.testing.assert_allclose(row, logits[:, -1:], rtol=1e-5, atol=1e-6)
    np.testing.assert_equal(others, whole)


def test_a_model_without_logits_is_refused():
    net = Net()
    net.output(plain(net, net.input("f32", (2, 5, 4))))
    with pytest.raises(UnsupportedError, match="needs an output named logits"):
        keep_last_token(ir.from_proto(net.model()))
