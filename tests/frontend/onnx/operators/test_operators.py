import numpy as np
import pytest

from hoistcheck.frontend.onnx.operators import REGISTRY
from hoistcheck.support.errors import InputError
from tests.frontend.onnx.operators import cases
from tests.frontend.onnx.support import (
    Net,
    assert_close,
    repair,
    repair_faithfully,
    run_iree,
    run_onnxruntime,
)

COMPILED = [
    cases.activations,
    cases.attention,
    cases.blocked_weights,
    cases.embeddings,
    cases.group_query_in_graph,
    cases.group_query_on_cpus,
    cases.multi_head,
    cases.normalizations,
    cases.products,
    cases.rotary,
]
OWN_MLIR = ("GroupQueryAttention", "MatMulNBits")


def net_of(*families, opset=23):
    net = Net(opset)
    for family in families:
        family(net)
    return net


@pytest.mark.parametrize("family", [*COMPILED, cases.group_query_rarities])
def test_standard_operators_compute_the_same(family, tmp_path):
    result = repair_faithfully(net_of(family), tmp_path)
    assert {node.domain for node in result.model.graph.node} == {""}
    assert result.warnings == ()


@pytest.mark.compiles
def test_iree_computes_the_same(tmp_path):
    """To save time, of each operator's forms only the first: but all that have MLIR of our own."""
    net, seen = net_of(*COMPILED), set()
    for node in [node for node in net.nodes if node.output[0].startswith("y")]:
        if (node.domain, node.op_type) in seen and node.op_type not in OWN_MLIR:
            net.nodes.remove(node)
            net.outputs = [each for each in net.outputs if each.name not in node.output]
        seen.add((node.domain, node.op_type))
    assert_close(run_iree(net.save(tmp_path), net.feeds), run_onnxruntime(net.model(), net.feeds))


def test_every_operator_has_a_case():
    found = {node.op_type for node in net_of(*COMPILED).nodes}
    assert {name for _, name in REGISTRY} <= found


def test_an_old_opset_is_raised_around_them(tmp_path):
    repair_faithfully(net_of(cases.normalizations, opset=12), tmp_path)


def test_packed_heads_are_like_separate_ones(tmp_path):
    """onnxruntime has these two forms only for GPUs."""
    packed, separate = Net(), Net()
    heads = packed.random("f32", (2, 3, 2, 3, 4))
    flat = [heads[:, :, :, index].reshape(2, 3, 8) for index in range(3)]
    for inputs in [heads], [flat[0], np.ascontiguousarray(heads[:, :, :, 1:])]:
        cases.node(packed, "MultiHeadAttention", *map(packed.feed, inputs), num_heads=2)
        cases.node(separate, "MultiHeadAttention", *map(separate.feed, flat), num_heads=2)
    actual = run_onnxruntime(repair(packed, tmp_path).model, packed.feeds)
    assert_close(actual, run_onnxruntime(separate.model(), separate.feeds))


def test_gains_normalize_each_head_of_queries_and_keys(tmp_path):
    fused, plain = Net(), Net()
    for net in fused, plain:
        cases.group_query(net, [6], 3, 4, heads=(1, 1, 16), pairs=8)
        gains = [cases.small(net, 16) for _ in "qk"]
    fused.nodes[0].input.extend([""] * 5 + gains)
    attention = plain.nodes.pop()
    for index, gain in enumerate(gains):
        given = attention.input[index]
        attention.input[index] = plain.op("SimplifiedLayerNormalization", given, gain, epsilon=1e-6)
    plain.nodes.append(attention)
    actual = run_onnxruntime(repair(fused, tmp_path).model, fused.feeds)
    assert_close(actual, run_onnxruntime(plain.model(), plain.feeds))


@pytest.mark.parametrize("capacity", [5, 8])
def test_a_windowed_cache_keeps_the_rows_that_onnxruntime_does(capacity, tmp_path):
    def net_at(lasts, length):
        net, window = Net(), {"sliding_window_cache": 1, "local_window_size": 5}
        cases.group_query(net, lasts, length, capacity, heads=(4, 2, 16), pairs=8, **window)
        return net

    models = repair(net_at([3], 1), tmp_path).model, net_at([3], 1).model()
    for lasts, length in ([2], 3), ([19], 20), ([30], 12), *(([n, n + 4], 1) for n in range(1, 9)):
        net = net_at(lasts, length)
        actual, expected = (run_onnxruntime(model, net.feeds) for model in models)
        step = capacity - 4
        for entry, last in enumerate(lasts):
            held = last + 1 - step * -(-max(last + 1 - capacity, 0) // step)
            for cache in *actual[1:], *expected[1:]:
                cache[entry, :, held:] = 0
        assert_close(actual, expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sliding_window_cache": 1, "bias": True}, "cannot be compiled: it has sliding_window"),
        ({"sliding_window_cache": 1, "local_window_size": 0}, "is malformed: its cache cannot"),
        ({"kv_num_heads": 3}, "is malformed: 4 heads with 3 for keys do not fit"),
    ],
)
def test_a_refusal_names_the_node_and_the_cause(options, message, tmp_path):
    net = Net()
    cases.group_query(net, [6], 3, 4, **options)
    net.nodes[0].name = "layer 0"
    with pytest.raises(InputError, match=rf"'layer 0' \(GroupQueryAttention\) {message}"):
        repair(net, tmp_path)
