"""Sizes are followed through a graph: what is proved goes away, and the rest is checked."""

import numpy as np
import onnx_ir as ir
import pytest

from hoistcheck.frontend.onnx.reading import read_model
from hoistcheck.frontend.onnx.translation import Translation
from hoistcheck.frontend.options import OnnxOptions
from tests.frontend.onnx.support import Net, assert_close, run_iree, run_module, run_onnxruntime


def size(net, value, axis):
    return net.op("Gather", net.op("Shape", value), net.const([axis]))


def shape(net, *sizes):
    return net.op("Concat", *(net.const([s]) if isinstance(s, int) else s for s in sizes), axis=0)


def lowered(net):
    """Returns the module's text, and each output's sizes where they are numbers."""
    translation = Translation(ir.serde.deserialize_model(net.model()), OnnxOptions())
    text = translation.lower().text()
    shapes = (translation.forms[each][1] for each in translation.model.graph.outputs)
    return text, [[s if isinstance(s, int) else None for s in each] for each in shapes]


def test_the_arithmetic_of_splitting_heads_goes_away():
    net = Net()
    x, mask = net.input("f32", (2, 3, 8), ["b", "n", 8]), net.input("f32", (2, 3, 1), ["b", "n", 1])
    split = shape(net, size(net, mask, 0), size(net, mask, 1), -1, 4)
    net.output(net.op("Reshape", net.op("Add", x, mask), split))
    text, sizes = lowered(net)
    assert text.count("linalg.generic") == 1
    assert sizes == [[None, None, 2, 4]]


def test_sizes_are_followed_through_sums_and_equal_names_prove_nothing():
    net = Net()
    past, new = net.input("f32", (5, 4), ["n", 4]), net.input("f32", (2, 4), ["n", 4])
    both = net.op("Concat", past, new, axis=0)
    start, end = size(net, past, 0), size(net, both, 0)
    net.output(net.op("Slice", both, start, net.op("Add", start, net.const([0])), net.const([0])))
    net.output(net.op("Slice", both, start, end, net.const([0])))
    net.output(net.op("ConstantOfShape", net.op("Sub", start, size(net, new, 0))))
    rest = net.op("Sub", end, net.op("Add", start, size(net, new, 0)))
    net.output(net.op("Expand", net.const(1, "f32"), net.op("Add", rest, net.const([3]))))
    net.output(net.op("Reshape", both, shape(net, 2, -1, end)))
    assert lowered(net)[1] == [[0, 4], [None, 4], [None], [3], [2, 2, None]]


def random_arithmetic(net, a, b):
    numbers = [size(net, a, 0), size(net, b, 0), *(net.const([n]) for n in (-3, -1, 1, 2))]
    for _ in range(12):
        left, right = net.pick(*numbers), net.pick(*numbers)
        match net.pick("Add", "Sub", "Mul", "Min", "Max", "Div", "Where"):
            case "Div":
                numbers.append(net.op("Div", left, net.const([net.pick(-2, 2, 3)])))
            case "Where":
                test = net.op(net.pick("Equal", "Less", "GreaterOrEqual"), left, right)
                numbers.append(net.op("Where", test, left, net.pick(*numbers)))
            case name:
                numbers.append(net.op(name, left, right))
        net.output(net.op("Cast", numbers[-1], to=ir.DataType.FLOAT))
        net.output(net.op("Slice", net.pick(a, b), net.pick(*numbers), net.pick(*numbers)))
        numbers.append(size(net, net.outputs[-1].name, 0))


@pytest.mark.compiles
def test_random_arithmetic_gives_the_same_at_every_size(tmp_path):
    net = Net()
    a, b = (net.input("f32", (1,), [name]) for name in "ab")
    for _ in range(4):
        random_arithmetic(net, a, b)
    run_iree(net.save(tmp_path), net.feeds)
    for sizes in (0, 1), (1, 0), (2, 7), (5, 5), (9, 4):
        feeds = {name: net.random("f32", (n,)) for name, n in zip((a, b), sizes, strict=True)}
        actual = run_module(tmp_path / "model.vmfb", "main", feeds.values())
        assert_close(actual, run_onnxruntime(net.model(), feeds))


@pytest.mark.compiles
def test_sizes_that_must_be_equal_are_checked_in_each_call(tmp_path):
    net = Net()
    x = net.input("f32", (3, 4), ["n", 4])
    table = net.op("Slice", net.weight("f32", (5, 4)), net.const([0]), size(net, x, 0))
    net.output(net.op("Add", x, table))
    net.nodes[-1].name = 'add "@self"\n'
    assert_close(run_iree(net.save(tmp_path), net.feeds), run_onnxruntime(net.model(), net.feeds))
    with pytest.raises(RuntimeError, match=r"""node 'add "@self"\\n': axis 0 of 'x1' must equal"""):
        run_module(tmp_path / "model.vmfb", "main", [np.ones((6, 4), np.float32)])


@pytest.mark.compiles
def test_slices_of_a_widened_tensor_are_not_made_on_the_stack(tmp_path):
    net = Net()
    x = net.op("Cast", net.input("f16", (5, 8), ["n", 8]), to=1)
    start, end, axis = (net.const([each]) for each in (1, 8, 1))
    net.output(net.op("Neg", net.op("Slice", x, start, end, axis, net.const([2]))))
    net.output(net.op("Gather", net.op("Slice", x, start, end, axis), net.feed(np.array([4, 0]))))
    found = run_iree(net.save(tmp_path), net.feeds, "compact")
    assert_close(found, run_onnxruntime(net.model(), net.feeds))


@pytest.mark.compiles
def test_partial_vectors_and_empty_tensors_trap_nowhere(tmp_path):
    """Each output stands for a fault: a division by padding, a slice of nothing, a lost reshape."""
    net = Net()
    counts = net.feed(np.arange(100, 121).reshape(3, 7), ["n", "m"])
    powers = net.op("Slice", net.const(3 ** np.arange(11)), net.const([0]), size(net, counts, 1))
    net.output(net.op("Div", counts, powers))
    net.output(
        net.op("Div", net.feed(np.array([[242], [102]]), ["k", 1]), net.const(3 ** np.arange(5)))
    )
    lengths = net.feed(np.array([0, 0]))
    net.output(net.results("Split", 2, net.feed(np.zeros(0, np.float32)), lengths)[1])
    nothing = net.feed(np.zeros((0, 0), np.float32), ["a", "b"])
    shape = net.op("Concat", size(net, nothing, 0), size(net, counts, 1), axis=0)
    rows = net.op("Reshape", nothing, shape, allowzero=1)
    net.output(net.op("Concat", rows, net.op("Cast", counts, to=1), axis=0))
    found = run_iree(net.save(tmp_path), net.feeds, "compact")
    assert_close(found, run_onnxruntime(net.model(), net.feeds))


@pytest.mark.compiles
def test_a_slice_takes_the_ends_of_int64_where_a_call_names_its_axes(tmp_path):
    net, least, most = Net(), -(2**63), 2**63 - 1
    values = np.arange(7, dtype=np.float32)
    x, axis = net.feed(values, ["n"]), net.feed(np.array([-1]))
    spans = [(least, 5, 3), (1, most, most), (most, least, least), (most, least, -2)]
    for start, end, step in spans:
        net.output(
            net.op("Slice", x, net.const([start]), net.const([end]), axis, net.const([step]))
        )
    found = run_iree(net.save(tmp_path), net.feeds, "compact")
    assert [each.tolist() for each in found] == [values[slice(*s)].tolist() for s in spans]


def test_an_input_keeps_its_type_where_it_is_an_output_without_one(tmp_path):
    net = Net()
    net.output(net.input("f32", (3, 4), ["n", 4]))
    (port,) = read_model(net.save(tmp_path)).model.graph.inputs
    assert (port.dtype, port.shape[1]) == (ir.DataType.FLOAT, 4)
