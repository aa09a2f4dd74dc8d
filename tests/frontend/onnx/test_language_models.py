"""Whole decoders, from the file to generated tokens."""

import json
import sys

import iree.runtime as rt
import numpy as np
import onnx
import onnxruntime
import pytest
from iree.compiler import ir

import hoistcheck
from bench.decoders import Config, write_decoder
from examples import generate
from examples.generate import Decoder
from hoistcheck.artifacts.interface import ATTRIBUTE, PortInfo, read_interface
from hoistcheck.artifacts.module import read_module
from hoistcheck.frontend.onnx import import_model
from hoistcheck.support.errors import InputError

LENGTH = 24
TOKENS = np.random.default_rng(0).integers(0, Config().vocabulary, LENGTH).tolist()
CALLS = [TOKENS[:17], TOKENS[17:18], TOKENS[18:23], TOKENS[23:]]
ONE_SHAPE = {"key_heads": 4, "feed_forward": 64}
"""All of a layer's weights are then 64 x 64, and so share their kernels."""
MODELS = {
    "builder, in place": (Config(**ONE_SHAPE), LENGTH),
    "multi-head, in place": (Config("MultiHeadAttention", layers=1, **ONE_SHAPE), LENGTH),
    "torch": (Config("torch", layers=1, feed_forward=64), None),
}


def empty_cache(config, length):
    return np.zeros((1, config.key_heads, length or 0, config.head_size), np.float32)


@pytest.fixture(scope="module", params=MODELS)
def compiled(request, tmp_path_factory):
    config, length = MODELS[request.param]
    model = write_decoder(tmp_path_factory.mktemp("decoder") / "model.onnx", config)
    module = model.with_suffix(f".{length}.vmfb")
    options = hoistcheck.OnnxOptions({"batch_size": 1}, cache_length=length)
    hoistcheck.compile(model, module, onnx=options)
    names = [each.name for each in onnx.load(model, load_external_data=False).graph.input]
    return model, module, names, empty_cache(config, length)


def reference_logits(model, names, empty):
    """All tokens in one call, so that the reference uses no cache."""
    feed = dict.fromkeys(names, empty[:, :, :0])
    feed |= {"input_ids": np.array([TOKENS]), "attention_mask": np.ones((1, LENGTH), np.int64)}
    return onnxruntime.InferenceSession(model).run(["logits"], feed)[0][0]


def first_cache(decoder):
    view = decoder._cache[0].deref(rt.HalBufferView)
    return rt.DeviceArray(decoder._device, view).to_host().copy()


@pytest.mark.compiles
def test_one_module_serves_the_prompt_and_each_next_token(compiled):
    model, module, names, empty = compiled
    decoder, expected = Decoder(module, names, empty), reference_logits(model, names, empty)
    actual = np.concatenate([decoder(tokens) for tokens in CALLS])
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-5 * np.abs(expected).max())
    if empty.size:
        full = first_cache(decoder)
        with pytest.raises(RuntimeError, match=f"longer than the cache's {LENGTH} positions"):
            decoder([1])
        np.testing.assert_array_equal(first_cache(decoder), full)


@pytest.mark.compiles
def test_a_fixed_cache_is_written_where_it_lies(compiled):
    _, module, names, empty = compiled
    decoder = Decoder(module, names, empty)
    given = decoder._cache[0].deref(rt.HalBufferView)
    decoder(TOKENS[:5])
    filled = rt.DeviceArray(decoder._device, given).to_host().any(axis=(0, 1, 3))
    assert filled.tolist() == [row < 5 for row in range(empty.shape[2])]


@pytest.mark.compiles
def test_the_weights_are_stored_once(compiled):
    model, module, _, _ = compiled
    tensors = onnx.load(model).graph.initializer
    assert read_module(module).embedded_bytes <= 1.02 * sum(len(t.raw_data) for t in tensors)


@pytest.mark.compiles
@pytest.mark.parametrize("compiled", ["builder, in place"], indirect=True)
def test_the_example_prints_a_completion(compiled, capsys, monkeypatch):
    tokenizers = pytest.importorskip("tokenizers")
    model, _, names, empty = compiled
    words = tokenizers.models.WordLevel({f"w{n}": n for n in range(Config().vocabulary)}, "w0")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(model.with_name("tokenizer.json")))
    decoder = {"filename": model.name, "num_key_value_heads": 4, "head_size": 16}
    config = {"model": {"decoder": decoder, "eos_token_id": -1}}
    model.with_name("genai_config.json").write_text(json.dumps(config))
    prompt = " ".join(f"w{token}" for token in TOKENS[:20])
    monkeypatch.setattr(sys, "argv", ["", str(model.parent), prompt, f"--cache-length={LENGTH}"])
    generate.main()
    text, speed = capsys.readouterr().out.splitlines()
    assert text.startswith(f"{prompt} w{reference_logits(model, names, empty)[19].argmax()} ")
    assert len(text.split()) == LENGTH
    assert speed.endswith("tokens a second]")


def test_the_module_describes_its_ports(tmp_path):
    model = write_decoder(tmp_path / "model.onnx", Config(layers=1))
    import_model(model, hoistcheck.OnnxOptions(cache_length=9, for_cpu=True), tmp_path / "out")
    module = ir.Module.parse((tmp_path / "out").read_bytes(), ir.Context())
    text = module.body.operations[0].attributes["iree.reflection"][ATTRIBUTE].value
    interface = read_interface(text, "")
    assert interface.max_context == 9
    assert interface.inputs[0] == PortInfo(
        "input_ids", ("batch_size", "sequence_length"), limit=160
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
