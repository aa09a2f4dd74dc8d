"""Branches and loops as exporters write them. The generators try many more forms."""

import numpy as np
import pytest

import hoistcheck
from tests.frontend.onnx.support import HOST, Net, assert_close, run_module, run_onnxruntime
from tests.frontend.onnx.test_sizes import lowered, size


def either(net, condition, then, otherwise):
    return net.op("If", condition, then_branch=net.branch(then), else_branch=net.branch(otherwise))


def holds_for(net, folder, calls):
    """Compiles under the default policy, and compares each call with onnxruntime's."""
    result = hoistcheck.compile(net.save(folder), folder / "model.vmfb", flags=HOST)
    for arrays in calls:
        expected = run_onnxruntime(net.model(), dict(zip(net.feeds, arrays, strict=True)))
        assert_close(run_module(folder / "model.vmfb", "main", arrays), expected)
    return result


@pytest.mark.parametrize("decider", ["a constant", "a size"])
def test_a_decided_branch_disappears(decider):
    net = Net()
    x = net.input("f32", (3, 4), ["n", 4])
    width = net.const([4]) if decider == "a constant" else size(net, x, 1)
    is_four = net.op("Equal", width, net.const([4]))
    net.output(either(net, is_four, lambda: net.op("Neg", x), lambda: net.op("Sqrt", x)))
    text, sizes = lowered(net)
    assert "negf" in text and "sqrt" not in text and "scf.if" not in text
    assert sizes == [[None, 4]]


@pytest.mark.compiles
def test_branches_store_a_shared_weight_once_and_get_their_kernels(tmp_path):
    net = Net()
    x, flag = net.input("f32", (3, 512), ["n", 512]), net.feed(np.array([True]))
    codes, scale = net.weight("s8", (512, 512)), net.scale((512,))

    def layer(rows):
        return net.op("MatMul", rows, net.op("Mul", net.op("Cast", codes, to=1), scale))

    def last_row():
        return layer(net.op("Slice", x, net.const([-1]), net.const([2**62])))

    net.output(either(net, flag, lambda: net.op("Relu", layer(x)), last_row))
    calls = [(net.random("f32", (n, 512)), np.array([b])) for n in (1, 9) for b in (True, False)]
    plan = (result := holds_for(net, tmp_path, calls)).plan
    assert sum(each.bytes for each in result.stored) < 1.03 * 512 * 512
    assert [each.method for _, _, each in plan.choices] == ["packed", "packed"]
    assert "in-branch" in {entry.candidate.stock.reason for entry in plan.placed}


@pytest.mark.compiles
def test_a_merged_decoder_looks_up_and_multiplies_its_tied_weight_in_both_branches(tmp_path):
    net = Net()
    ids, flag = net.feed(np.array([3, 999]), ["n"]), net.feed(np.array([True]))
    codes, scale, zero = net.weight("u8", (1000, 256)), net.scale(), net.zero("u8")

    def decoder(ids):
        rows = net.dq(net.op("Gather", codes, ids), scale, zero)
        bytes_, _, centre = net.results("DynamicQuantizeLinear", 3, rows)
        return net.op("MatMulInteger", bytes_, net.op("Transpose", codes), centre, zero)

    def last():
        return decoder(net.op("Slice", ids, net.const([-1]), net.const([2**62])))

    net.output(either(net, flag, lambda: decoder(ids), last))
    calls = [(np.array(each), np.array([b])) for each in ([7], [0, 999, 5]) for b in (True, False)]
    result = holds_for(net, tmp_path, calls)
    assert sum(each.bytes for each in result.stored) < 1.03 * 1000 * 256
    assert sum(kernel.use is not None for kernel in result.plan.kernels) == 2


@pytest.mark.compiles
def test_branches_that_give_nothing_or_differ_in_rank(tmp_path):
    net = Net()
    x, flag = net.input("f32", (2, 3, 1), ["n", 3, "m"]), net.feed(np.array(True))
    nothing = net.const(np.zeros((0, 3, 1), np.float32))
    net.output(either(net, flag, lambda: net.op("Identity", nothing), lambda: net.op("Neg", x)))
    is_one = net.op("Equal", size(net, x, 2), net.const([1]))
    squeezed = either(
        net, is_one, lambda: net.op("Squeeze", x, net.const([2])), lambda: net.op("Identity", x)
    )
    net.output(net.op("Flatten", net.op("Softmax", squeezed, axis=-1)))
    shapes = (2, 3, 1), (1, 3, 5)
    calls = [(net.random("f32", shape), np.array(b)) for shape in shapes for b in (True, False)]
    holds_for(net, tmp_path, calls)


@pytest.mark.compiles
def test_a_loop_ends_early_and_its_states_grow(tmp_path):
    net = Net()
    x, limit = net.input("f32", (2, 3), ["n", 3]), net.feed(np.array(4))

    def body(number, _, grown, turned):
        grown = net.op("Concat", grown, turned, axis=0)
        return net.op("Less", number, limit), grown, net.op("Cos", turned), net.op("Neg", turned)

    graph = net.branch(body, ("s64", ()), ("bool", ()), *[("f32", (None, 3))] * 2)
    for result in net.results("Loop", 3, net.const(6), net.const(True), x, x, body=graph):
        net.output(result)
    calls = [(net.random("f32", (n, 3)), np.array(last)) for n, last in ((1, 0), (5, 3), (2, 99))]
    holds_for(net, tmp_path, calls)


@pytest.mark.compiles
def test_a_size_that_one_branch_needs_is_not_asked_of_the_other(tmp_path):
    net = Net()
    past, flag = net.input("f32", (3, 4), ["n", "m"]), net.feed(np.array(True))
    table = net.weight("f32", (4, 2))
    product = net.branch(lambda: net.op("MatMul", past, table))
    net.output(
        net.op(
            "If", flag, then_branch=product, else_branch=net.branch(lambda: net.op("Neg", table))
        )
    )
    shapes = {True: (3, 4), False: (0, 7)}
    holds_for(net, tmp_path, [(net.random("f32", s), np.array(b)) for b, s in shapes.items()])
    with pytest.raises(RuntimeError, match=r"at node 'MatMul_t4': axis 1 of 'x1' must equal 4"):
        run_module(tmp_path / "model.vmfb", "main", [net.random("f32", (3, 5)), np.array(True)])


@pytest.mark.compiles
def test_work_on_both_sides_of_a_check_is_kept_in_a_branch_and_in_a_loop(tmp_path):
    """The inner branch parts two runs of dispatches, of which the second also reads a constant."""
    net = Net()
    x, other = net.input("f32", (3, 80), ["n", 80]), net.input("f32", (3, 80), ["m", 80])
    flag, bias = net.feed(np.array([True])), net.weight("f32", (80,))

    def work(rows):
        before = net.op("CumSum", rows, net.const(1))
        is_long = net.op("Greater", size(net, x, 0), net.const([2]))
        inner = either(
            net, is_long, lambda: net.op("Concat", x, other, axis=1), lambda: net.op("Abs", x)
        )
        return net.op("Sum", before, bias, net.op("ReduceMax", inner))

    net.output(either(net, flag, lambda: work(x), lambda: net.op("Relu", x)))
    arguments = ("s64", []), ("bool", []), ("f32", None)
    body = net.branch(lambda _, going, rows: [net.op("Identity", going), work(rows)], *arguments)
    net.output(net.op("Loop", net.feed(np.array(3)), net.const(True), x, body=body))
    holds_for(net, tmp_path, [list(net.feeds.values())])
