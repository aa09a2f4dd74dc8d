"""Tiny language models, as their exporters lay out their ports."""

import json

import numpy as np
from onnx import helper

from hoistcheck.artifacts.interface import ATTRIBUTE
from tests.frontend.onnx.support import MICROSOFT, Net, onnx_type

WORDS, WIDTH, WINDOW = 20, 8, 4


def reflected(interface):
    """Returns the attributes that give an MLIR function an interface."""
    return f'attributes {{iree.reflection = {{"{ATTRIBUTE}" = {json.dumps(interface.to_text())}}}}}'


class Named(Net):
    """A model whose ports have the names that they are given."""

    def port(self, name, kind, *dims):
        self.inputs.append(helper.make_tensor_value_info(name, onnx_type(kind), dims))
        return name

    def give(self, name, value, *dims):
        self.nodes.append(helper.make_node("Identity", [value], [name]))
        self.output(name, "f32", dims)

    def linear(self, x, outputs=WIDTH):
        return self.op("MatMul", x, self.const(self.random("f32", (WIDTH, outputs)) / 4))

    def embedded(self, *dims, words=WORDS):
        ids = self.port("input_ids", "s64", *dims)
        return self.op("Gather", self.weight("f32", (words, WIDTH)), ids)


def windowed():
    """One layer whose cache keeps only the latest positions."""
    net, i32 = Named(), onnx_type("s32")
    x = net.embedded(1, "sequence_length")
    mask = net.port("attention_mask", "s64", 1, "total_sequence_length")
    names, sizes = ("0.key", "0.value"), (1, 1, "past_sequence_length", WIDTH)
    past = [net.port(f"past_key_values.{name}", "f32", *sizes) for name in names]
    count = net.op("ReduceSum", mask, net.const([1]), keepdims=0)
    last = net.op("Cast", net.op("Sub", count, net.const(1)), to=i32)
    total = net.op("Cast", net.op("Gather", net.op("Shape", mask), net.const(1)), to=i32)
    options = {"num_heads": 1, "kv_num_heads": 1, "local_window_size": WINDOW}
    inputs = *(net.linear(x) for _ in range(3)), *past, last, total
    mixed, *present = net.results(
        "GroupQueryAttention", 3, *inputs, domain=MICROSOFT, sliding_window_cache=1, **options
    )
    net.give("logits", net.linear(mixed, WORDS), 1, "sequence_length", WORDS)
    for name, value in zip(names, present, strict=True):
        net.give(f"present.{name}", value, 1, 1, None, WIDTH)
    return net


def windowed_logits(session, tokens):
    """Returns onnxruntime's logits after each token, with the window's cache kept by hand."""
    cache = [np.zeros((1, 1, WINDOW, WIDTH), np.float32)] * 2
    rows = []
    for count, token in enumerate(tokens, 1):
        feed = [np.array([[token]]), np.ones((1, count), np.int64), *cache]
        names = [each.name for each in session.get_inputs()]
        logits, *cache = session.run(None, dict(zip(names, feed, strict=True)))
        rows.append(logits[0, 0])
    return rows


def split_decoder(*, with_past):
    """One half of a decoder that attends to its own tokens and to an encoder's output.

    Both halves draw their weights in the same order. Each cache holds keys that are values too.
    """
    net = Named()
    length = 1 if with_past else "decoder_sequence_length"
    mask = net.port("encoder_attention_mask", "s64", "batch_size", "encoder_sequence_length")
    x = net.op("Unsqueeze", net.embedded("batch_size", length), net.const([1]))
    own = net.linear(x)
    crossing = net.const(net.random("f32", (WIDTH, WIDTH)) / 4)
    if with_past:
        sizes = {
            "decoder": "past_decoder_sequence_length",
            "encoder": "encoder_sequence_length_out",
        }
        past, encoded = (
            net.port(f"past_key_values.0.{side}.key", "f32", "batch_size", 1, size, WIDTH)
            for side, size in sizes.items()
        )
        own = net.op("Concat", past, own, axis=2)
    else:
        sizes = "batch_size", "encoder_sequence_length", WIDTH
        states = net.port("encoder_hidden_states", "f32", *sizes)
        encoded = net.op("Unsqueeze", net.op("MatMul", states, crossing), net.const([1]))
    seen = net.op("Unsqueeze", net.op("Cast", mask, to=onnx_type("f32")), net.const([1, 2]))
    for keys, factor in ((own, net.const(1, "f32")), (encoded, seen)):
        scores = net.op("MatMul", x, net.op("Transpose", keys, perm=[0, 1, 3, 2]))
        x = net.op("MatMul", net.op("Mul", net.op("Softmax", scores, axis=-1), factor), keys)
    logits = net.linear(net.op("Squeeze", x, net.const([1])), WORDS)
    net.give("logits", logits, "batch_size", length, WORDS)
    net.give("present.0.decoder.key", own, "batch_size", 1, None, WIDTH)
    if not with_past:
        net.give("present.0.encoder.key", encoded, "batch_size", 1, None, WIDTH)
    return net
