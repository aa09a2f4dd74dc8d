"""Whole decoders, from the file to generated tokens."""

import json
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import tokenizers
from iree.compiler import ir

import hoistcheck
from bench.decoders import Config, write_decoder
from hoistcheck.artifacts.interface import ATTRIBUTE, PortInfo, read_interface
from hoistcheck.artifacts.module import read_module
from hoistcheck.frontend.onnx import import_model
from hoistcheck.support.errors import InputError
from tests.programs import CPU

LENGTH = 24
TOKENS = np.random.default_rng(0).integers(0, Config().vocabulary, LENGTH).tolist()
CALLS = [TOKENS[:17], TOKENS[17:18], TOKENS[18:23], TOKENS[23:]]
ONE_SHAPE = {"key_heads": 4, "feed_forward": 64}
"""All of a layer's weights are then 64 x 64, and so share their kernels."""
MODELS = {
    "builder, in place": (Config(**ONE_SHAPE), LENGTH, True),
    "multi-head, in place": (Config("MultiHeadAttention", layers=1, **ONE_SHAPE), LENGTH, False),
    "torch": (Config("torch", layers=1, feed_forward=64), None, False),
}
ROOT = Path(__file__).parents[3]
builder = pytest.mark.parametrize("compiled", ["builder, in place"], indirect=True)


@pytest.fixture(scope="module", params=MODELS)
def compiled(request, tmp_path_factory):
    config, length, last_token = MODELS[request.param]
    model = write_decoder(tmp_path_factory.mktemp("decoder") / "model.onnx", config)
    module = model.with_suffix(".vmfb")
    options = hoistcheck.OnnxOptions({"batch_size": 1}, cache_length=length, last_token=last_token)
    hoistcheck.compile(model, module, onnx=options)
    return model, module, config


def reference_logits(model, config, tokens=TOKENS):
    """All tokens in one call, so that the reference uses no cache."""
    session = onnxruntime.InferenceSession(model)
    empty = np.zeros((1, config.key_heads, 0, config.head_size), np.float32)
    feed = {each.name: empty for each in session.get_inputs()}
    feed |= {"input_ids": np.array([tokens]), "attention_mask": np.ones((1, len(tokens)), np.int64)}
    return session.run(["logits"], feed)[0][0]


@pytest.mark.compiles
@pytest.mark.parametrize("piece_length", [256, 5])
def test_one_module_serves_the_prompt_and_each_next_token(compiled, piece_length):
    model, module, config = compiled
    loaded, expected = hoistcheck.load(module), reference_logits(model, config)
    sequence, other = loaded.sequence(piece_length=piece_length), loaded.sequence()
    for tokens in CALLS:
        actual = sequence.feed(tokens)
        other.feed([7])
        wanted = expected[sequence.length - 1]
        np.testing.assert_allclose(actual, wanted, rtol=0, atol=2e-5 * np.abs(expected).max())
    assert sequence.length == LENGTH


@pytest.mark.compiles
def test_a_fixed_cache_is_written_where_it_lies_and_never_past_its_end(compiled):
    entry = hoistcheck.load(compiled[1]).function()
    length = entry.signature.max_context
    empty = [np.zeros((1, i.sizes[1], length or 0, 16), np.float32) for i in entry.inputs[2:]]
    cache = [entry.upload(index, zeros) for index, zeros in enumerate(empty, 2)]

    def filled_after(tokens):
        entry.call([entry.upload(0, [tokens]), entry.upload(1, [[1] * len(tokens)]), *cache])
        return entry.download(cache[0], entry.signature.inputs[2]).any(axis=(0, 1, 3)).tolist()

    assert filled_after(TOKENS[:5]) == [row < 5 for row in range(length or 0)]
    if length:
        with pytest.raises(InputError, match=f"longer than the cache's {LENGTH} positions"):
            filled_after([*TOKENS, 1])
        assert sum(filled_after(TOKENS[:1])) == 5


@pytest.mark.compiles
@builder
def test_the_logits_of_the_last_token_alone(compiled):
    logits = hoistcheck.load(compiled[1]).outputs[0]
    assert logits == ("logits", np.float32, (1, 1, Config().vocabulary))


@pytest.mark.compiles
def test_the_weights_are_stored_once(compiled):
    model, module, _ = compiled
    tensors = onnx.load(model).graph.initializer
    assert read_module(module).embedded_bytes <= 1.02 * sum(len(t.raw_data) for t in tensors)


@pytest.mark.compiles
@builder
def test_the_example_and_the_guide_stream_a_completion(compiled, capsys, monkeypatch):
    model, _, config = compiled
    words = tokenizers.models.WordLevel({f"w{n}": n for n in range(config.vocabulary)}, "w0")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(model.with_name("tokenizer.json")))
    settings = {"model": {"decoder": {"filename": model.name}, "eos_token_id": -1}}
    model.with_name("genai_config.json").write_text(json.dumps(settings))
    tokens = TOKENS[:4]
    prompt = " ".join(f"w{token}" for token in tokens)
    for _ in range(12):
        tokens.append(int(reference_logits(model, config, tokens)[-1].argmax()))
    expected = " ".join(f"w{token}" for token in tokens) + "\n"

    monkeypatch.setattr(sys, "argv", ["", str(model.parent), prompt, "--tokens=12"])
    runpy.run_path(str(ROOT / "examples" / "generate.py"))
    assert capsys.readouterr().out == expected

    page = (ROOT / "docs" / "language-models.md").read_text()
    code = re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0]
    assert len(code.splitlines()) <= 15
    exec(code.replace("smollm2", str(model.parent)).replace("The capital of France is", prompt), {})
    assert capsys.readouterr().out == expected.rstrip()


def test_the_module_describes_its_ports(tmp_path):
    model = write_decoder(tmp_path / "model.onnx", Config(layers=1))
    import_model(model, hoistcheck.OnnxOptions(cache_length=9, target=CPU), tmp_path / "out")
    module = ir.Module.parse((tmp_path / "out").read_bytes(), ir.Context())
    (function,) = (op for op in module.body.operations if "iree.reflection" in op.attributes)
    text = function.attributes["iree.reflection"][ATTRIBUTE].value
    interface = read_interface(text, "")
    assert interface.max_context == 9
    assert interface.inputs[0] == PortInfo(
        "input_ids", ("batch_size", "sequence_length"), limit=160, dtype="int64", shape=(None, None)
    )
    assert [port.updates for port in interface.outputs] == [
        None,
        "past_key_values.0.key",
        "past_key_values.0.value",
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dims": {"past_sequence_length": 4}}, "needs a key/value cache of dynamic length"),
        ({"prepare": False}, "Leave out --no-prepare"),
        ({"cache_length": 0}, "needs a length from 1"),
    ],
)
def test_a_cache_that_cannot_be_fixed_is_refused(options, message, tmp_path):
    model = write_decoder(tmp_path / "model.onnx", Config("torch", layers=1))
    with pytest.raises(InputError, match=message):
        import_model(model, hoistcheck.OnnxOptions(**{"cache_length": 8} | options), tmp_path / "o")
