"""Nodes of onnxruntime's operators in their many forms. Each function adds some to a `Net`."""

import numpy as np
from onnx import helper

from tests.frontend.onnx.support import MICROSOFT


def node(net, op_type, *inputs, outputs=(0,), domain=MICROSOFT, **attributes):
    """Adds a node, and makes the model return the results with these indices."""
    names = [net.name("y") if index in outputs else "" for index in range(max(outputs) + 1)]
    given = [name or "" for name in inputs]
    while not given[-1]:
        given.pop()
    net.nodes.append(helper.make_node(op_type, given, names, domain=domain, **attributes))
    return [net.output(name) for name in names if name]


def real(net, *shape, kind="f32", dynamic=0):
    """An input whose first `dynamic` sizes are left open."""
    dims = [net.name("d") if axis < dynamic else size for axis, size in enumerate(shape)]
    return net.feed((net.random("f32", shape) / 2).astype(net.random(kind, ()).dtype), dims)


def whole(net, elements, dtype=np.int32, dynamic=0):
    array = np.array(elements, dtype)
    dims = [net.name("d") if axis < dynamic else size for axis, size in enumerate(array.shape)]
    return net.feed(array, dims)


def small(net, *shape, kind="f32"):
    return net.const(net.rng.normal(0, 0.3, shape), kind)


def angles(net, rows, pairs, kind="f32"):
    turns = net.rng.uniform(0, 6, (rows, pairs))
    return net.const(np.cos(turns), kind), net.const(np.sin(turns), kind)


def activations(net):
    x = real(net, 2, 3, 8, dynamic=2)
    node(net, "Gelu", x)
    node(net, "BiasGelu", x, small(net, 8))
    node(net, "FastGelu", x)
    node(net, "FastGelu", x, small(net, 8))
    node(net, "QuickGelu", x)
    node(net, "QuickGelu", x, alpha=1.0)


def products(net):
    node(net, "FusedMatMul", real(net, 2, 3, 8, dynamic=2), real(net, 2, 4, 8), transB=1, alpha=0.5)
    node(net, "FusedMatMul", real(net, 3, 8), real(net, 8), transB=1)
    both = {"transBatchA": 1, "transBatchB": 1, "transB": 1}
    node(net, "FusedMatMul", real(net, 3, 2, 5, 8), real(net, 4, 2, 5, 8), **both)
    node(net, "TransposeMatMul", real(net, 8, 3), real(net, 8, 4), transA=1)
    x, w = real(net, 3, 8), small(net, 4, 8)
    leaky = {"activation": "LeakyRelu", "activation_alpha": 0.2}
    node(net, "FusedGemm", x, w, small(net, 4), transB=1, **leaky)
    node(net, "FusedGemm", x, w, transB=1, alpha=2.0, activation="Tanh")
    x, w = real(net, 1, 2, 5, 5), small(net, 3, 2, 3, 3)
    clip = {"activation": "Clip", "activation_params": [0.0, 0.5]}
    node(net, "FusedConv", x, w, small(net, 3), real(net, 1, 3, 5, 5), pads=[1] * 4, **clip)
    node(net, "FusedConv", x, w, activation="HardSigmoid", activation_params=[0.3, 0.4])


def normalizations(net):
    x, gain = real(net, 2, 3, 8, dynamic=2), small(net, 8)
    simplified = "SimplifiedLayerNormalization"
    node(net, simplified, x, gain, outputs=(0, 1), domain="")
    node(net, simplified, real(net, 2, 3, 8), small(net, 3, 8), axis=1, epsilon=0.1, domain="")
    shifted = net.op("Add", x, net.const(100, "f32"))
    skip = real(net, 2, 3, 8, dynamic=2)
    node(net, "SkipLayerNormalization", x, skip, gain, small(net, 8), small(net, 8), outputs=(0, 3))
    node(net, "SkipLayerNormalization", x, real(net, 3, 8), gain, outputs=(0, 1, 2, 3))
    node(net, f"Skip{simplified}", shifted, skip, gain, small(net, 8), outputs=(0, 1, 2, 3))
    half = real(net, 3, 8, kind="f16")
    large = net.op("Mul", half, net.const(300, "f16"))
    node(net, f"Skip{simplified}", large, half, small(net, 8, kind="f16"), outputs=(0, 3))


def embeddings(net):
    words = whole(net, [[1, 9, 3], [0, 4, 4]], dynamic=2)
    segments = whole(net, [[0, 1, 1], [0, 0, 1]], dynamic=2)
    mask = whole(net, [[1, 1, 1], [1, 1, 0]], dynamic=2)
    shapes = [(10, 8), (5, 8), (2, 8), (8,), (8,)]
    tables = [small(net, *shape) for shape in shapes]
    node(net, "EmbedLayerNormalization", words, segments, *tables, mask, outputs=(0, 1, 2))
    tables[2] = None
    positions = whole(net, [[4, 0, 2]])
    node(net, "EmbedLayerNormalization", words, None, *tables, None, positions, outputs=(0, 1))
    codes = [net.weight("u8", shape) for shape in shapes]
    parameters = [net.scale() for _ in shapes] + [net.zero("u8") for _ in shapes]
    node(
        net, "QEmbedLayerNormalization", words, segments, *codes, mask, *parameters, outputs=(0, 1)
    )


def rotary(net):
    flat, heads = real(net, 2, 3, 16, dynamic=2), real(net, 2, 2, 3, 8)
    positions = whole(net, [[5, 1, 2], [0, 9, 3]], np.int64, dynamic=2)
    for interleaved in (0, 1):
        node(net, "RotaryEmbedding", flat, positions, *angles(net, 10, 4), interleaved=interleaved)
        partly = {"rotary_embedding_dim": 4, "num_heads": 2, "interleaved": interleaved}
        node(net, "RotaryEmbedding", heads, positions, *angles(net, 10, 2), **partly)
        node(net, "RotaryEmbedding", flat, *angles(net, 10, 2), positions, domain="", **partly)
    node(net, "RotaryEmbedding", flat, whole(net, [4], np.int64), *angles(net, 10, 4), num_heads=2)
    node(net, "RotaryEmbedding", flat, positions, *angles(net, 10, 4), **partly)
    node(net, "RotaryEmbedding", heads, real(net, 2, 3, 4), real(net, 2, 3, 4), domain="")


def attention(net):
    x, w, b = real(net, 2, 3, 8, dynamic=2), small(net, 8, 24), small(net, 24)
    masks = [
        whole(net, [3, 2], dynamic=1),
        whole(net, [3, 3, 0, 1], dynamic=1),
        whole(net, [[1, 0, 1], [1, 1, 0]], dynamic=2),
        whole(net, net.rng.integers(0, 2, (2, 3, 3)) | np.eye(3, dtype=int)),
    ]
    for mask in masks:
        node(net, "Attention", x, w, b, mask, num_heads=2)
    past, mask = real(net, 2, 2, 2, 4, 4), whole(net, [[0] + [1] * 6, [1] * 7])
    causal = {"num_heads": 2, "unidirectional": 1, "outputs": (0, 1)}
    node(net, "Attention", x, w, b, mask, past, scale=0.3, mask_filter_value=-1.5, **causal)
    uneven, bias = {"qkv_hidden_sizes": [6, 6, 12]}, real(net, 1, 2, 3, 3)
    node(net, "Attention", x, w, b, None, None, bias, num_heads=2, **uneven)
    steps, codes = net.input("u8", (2, 3, 8)), net.kernel("s8", (8, 24))
    scales = net.scale(around=0.01), net.scale((24,), around=0.01)
    node(net, "QAttention", steps, codes, b, *scales, masks[0], net.zero("u8"), num_heads=2)
    zeros = net.zero("u8"), net.const(np.arange(24) - 12, "s8")
    node(net, "QAttention", steps, codes, b, *scales, None, *zeros, past, **causal)


def multi_head(net):
    name, q = "MultiHeadAttention", real(net, 2, 3, 8, dynamic=2)
    k, v, b = real(net, 2, 5, 8, dynamic=2), real(net, 2, 5, 12, dynamic=2), small(net, 28)
    node(net, name, q, k, v, b, whole(net, [5, 2]), num_heads=2)
    node(
        net,
        name,
        q,
        k,
        v,
        None,
        whole(net, [[1, 0, 1, 1, 0]] * 2),
        real(net, 2, 1, 3, 5),
        num_heads=2,
    )
    node(net, name, q, real(net, 2, 2, 5, 4), real(net, 2, 2, 5, 4), num_heads=2, scale=0.2)
    new, past = [real(net, 2, 3, 8) for _ in "kv"], [real(net, 2, 2, 4, 4, dynamic=3) for _ in "kv"]
    past = [net.feed(net.feeds[name], ["b", 2, "p", 4]) for name in past]
    causal = {"num_heads": 2, "unidirectional": 1, "outputs": (0, 1, 2, 3)}
    node(net, name, q, *new, small(net, 24), None, None, *past, **causal)
    net.output(net.outputs.pop().name, "f32")


def group_query(net, lasts, length, past, *, heads=(4, 2, 8), kind="f32", **options):
    """`lasts` is each entry's last position. The other options are attributes, or these keys."""
    (queries, keys, size), batch, total = heads, len(lasts), max(max(lasts) + 1, length)
    widths = [queries * size, keys * size, keys * size]
    if options.pop("packed", False):
        new = [real(net, batch, length, sum(widths), kind=kind, dynamic=2), None, None]
    else:
        new = [real(net, batch, length, width, kind=kind, dynamic=2) for width in widths]
    shape, dims = (batch, keys, past, size), [net.name("b"), keys, net.name("p"), net.name("h")]
    cache = [net.feed(net.random(kind, shape), dims) for _ in "kv"]
    lengths = [whole(net, lasts, dynamic=1), whole(net, total)]
    tables = [None, None]
    if pairs := options.pop("pairs", 0):
        tables, options["do_rotary"] = angles(net, 80, pairs, kind), 1
    extras = [None] * 3
    if options.pop("positions", False):
        extras[0] = whole(net, net.rng.integers(0, 80, (batch, length)), np.int64, dynamic=2)
    if options.pop("bias", False):
        extras[1] = real(net, 1, queries, length, total, kind=kind)
    if options.pop("sink", False):
        extras[2] = net.weight(kind, (queries,))
    if counts := options.pop("counts", None):
        extras += [None] * 4 + [whole(net, counts)]
    options = {"num_heads": queries, "kv_num_heads": keys, "outputs": (0, 1, 2)} | options
    node(net, "GroupQueryAttention", *new, *cache, *lengths, *tables, *extras, **options)


def group_query_on_cpus(net):
    """The forms that get the hand-made dispatch. Heads of 8 have narrower vectors than the rest."""
    group_query(net, [36, 20], 37, 0, heads=(3, 1, 16), pairs=8, packed=True)
    group_query(net, [40, 17], 1, 40, heads=(4, 2, 32), pairs=8, rotary_interleaved=1)
    group_query(net, [24], 20, 5, local_window_size=7, softcap=1.5, scale=0.4)
    group_query(net, [8], 3, 6, heads=(2, 1, 16), kind="f16", pairs=8, smooth_softmax=1)
    for sizes in ([6, 3], 1, 20), ([2, 2], 3, 0):
        group_query(net, *sizes, heads=(2, 2, 16), pairs=8, positions=True, sink=True)


def group_query_in_graph(net):
    group_query(net, [6], 3, 4, heads=(4, 2, 16), pairs=8, bias=True, softcap=2.0)


def group_query_rarities(net):
    group_query(net, [6], 3, 4, causal=0)
    group_query(net, [6], 3, 4, qk_output=1, softcap=2.0, outputs=(0, 1, 2, 3))
    group_query(net, [6], 3, 4, qk_output=2, outputs=(0, 1, 2, 3))
    group_query(net, [6, 4], 3, 4, counts=[3, 3])


def blocked_weights(net):
    for bits, width, zero in (
        (4, 64, None),
        (8, 64, "u8"),
        (4, 96, "u8"),
        (4, 40, "f32"),
        (2, 64, None),
    ):
        blocks = -(-width // 32)
        x = net.feed(net.random("f32", (2, 3, width)), [net.name("d") for _ in range(3)])
        zeros = zero and net.weight(zero, (8, blocks if zero == "f32" else -(-blocks * bits // 8)))
        weight = net.weight("u8", (8, blocks, 4 * bits)), net.scale((8, blocks)), zeros
        sizes = {"K": width, "N": 8, "bits": bits, "block_size": 32}
        node(net, "MatMulNBits", x, *weight, None, small(net, 8), **sizes)
    rows = whole(net, [[0, 39, 40], [-40, -41, 2**40]], np.int64, dynamic=2)
    for table in net.weight("u8", (40, 32)), net.weight("e4m3", (40, 64)):
        node(net, "GatherBlockQuantized", table, rows, net.scale((40, 2)), block_size=32)
    node(net, "GatherBlockQuantized", table, rows, net.scale((1, 1)), block_size=0)
