"""Sequences whose cache has a window or an encoder, and what a sequence refuses.

tests/frontend/onnx/test_language_models.py has those whose cache grows or is in place.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import hoistcheck
from hoistcheck import InputError
from hoistcheck.artifacts.interface import PortInfo, build_interface
from tests.calling import models
from tests.calling.models import WIDTH, WORDS, reflected
from tests.programs import command
from tests.runtime.support import VMVX, build

pytestmark = pytest.mark.compiles

TOKENS = np.random.default_rng(0).integers(0, WORDS, 14).tolist()
RELEASED = Path(__file__).parents[1] / "released" / "022a436"
STATES = {"encoder_hidden_states": np.zeros((1, 7, 1), np.int32)}


def compiled(net, folder, name):
    model = net.save(folder, f"{name}.onnx")
    module = hoistcheck.compile(model, model.with_suffix(".vmfb")).output
    return module, onnxruntime.InferenceSession(model)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * np.abs(expected).max())


def test_a_cache_with_a_window_in_todays_module_and_in_the_last_releases(tmp_path):
    module, session = compiled(models.windowed(), tmp_path, "model")
    expected = models.windowed_logits(session, TOKENS)
    for path in (module, RELEASED / "windowed.vmfb"):
        sequence = hoistcheck.load(path).sequence(piece_length=3)
        for tokens in (TOKENS[:7], TOKENS[7], np.array([TOKENS[8:]])):
            assert_close(sequence.feed(tokens), expected[sequence.length - 1])
        assert sequence.length == len(TOKENS)


@pytest.fixture(scope="module")
def halves(tmp_path_factory):
    folder = tmp_path_factory.mktemp("split")
    return [compiled(models.split_decoder(with_past=p), folder, str(p)) for p in (False, True)]


def as_past(results):
    return {n.replace("present", "past_key_values"): v for n, v in results.items() if n != "logits"}


def test_a_split_decoder_goes_on_from_its_first_half(halves):
    (first, _), (second, reference) = halves
    mask = {"encoder_attention_mask": np.array([[1, 1, 1, 0, 0]])}
    states = np.random.default_rng(0).random((1, 5, WIDTH), np.float32)
    start = {"input_ids": [TOKENS[:3]], "encoder_hidden_states": states}
    cache = as_past(hoistcheck.load(first).run(start | mask))
    module = hoistcheck.load(second)
    sequence, unmasked = module.sequence(cache | mask), module.sequence(cache)
    for token in TOKENS[3:6]:
        logits, present = reference.run(None, cache | mask | {"input_ids": np.array([[token]])})
        cache["past_key_values.0.decoder.key"] = present
    assert_close(sequence.feed(TOKENS[3:6]), logits[0, 0])
    assert sequence.length == 6
    assert not np.allclose(unmasked.feed(TOKENS[3:6]), logits[0, 0])
    with pytest.raises(InputError, match=r"also needs .*past_key_values\.0\.encoder\.key"):
        module.sequence()


def test_each_half_of_a_split_decoder_is_measured_at_its_own_step(halves, capsys):
    found = []
    for module, _ in halves:
        words = "--dim=encoder_sequence_length=9", "--rounds=1", "--sample-time=0", "--json"
        status, out, error = command(capsys, "measure", module, *words)
        assert status == 0, error
        found += [(w["name"], w["inputs"], w["state_bytes"]) for w in json.loads(out)["workloads"]]
    assert found == [
        ("prompt=16", ["1x9xi64", "1x16xi64", "1x9x8xf32"], 0),
        ("decode=16", ["1x9xi64", "1x1xi64", "1x1x16x8xf32", "1x1x9x8xf32"], 4 * 8 * (16 + 9)),
    ]


def merged(max_context=None):
    """Its logits are the first position, how many tokens it got, and its two caches' lengths.

    As in optimum's export, only its first call returns a cache of the encoder's output.
    """
    inputs = [
        PortInfo("input_ids", limit=WORDS),
        PortInfo("cache_position"),
        PortInfo("encoder_hidden_states"),
        PortInfo("past_key_values.0.decoder.key"),
        PortInfo("past_key_values.0.encoder.key"),
        PortInfo("use_cache_branch"),
    ]
    outputs = map(PortInfo, ("present.0.decoder.key", "logits", "present.0.encoder.key"))
    return f"""
    !rows = tensor<1x?x1xi32>
    func.func @main(%ids: tensor<1x?xi32>, %positions: tensor<?xi32>, %states: !rows, %own: !rows,
                    %cross: !rows, %later: tensor<1xi1>) -> (!rows, tensor<1x1x4xi32>, !rows)
        {reflected(build_interface(inputs, outputs, max_context))} {{
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %zero = arith.constant 0 : i32
      %new = tensor.dim %ids, %c1 : tensor<1x?xi32>
      %old = tensor.dim %own, %c1 : !rows
      %crossed = tensor.dim %cross, %c1 : !rows
      %encoded = tensor.dim %states, %c1 : !rows
      %all = arith.addi %old, %new : index
      %is_later = tensor.extract %later[%c0] : tensor<1xi1>
      %kept = arith.select %is_later, %c0, %encoded : index
      %present = flow.tensor.splat %zero : !rows{{%all}}
      %keys = flow.tensor.splat %zero : !rows{{%kept}}
      %a = tensor.extract %positions[%c0] : tensor<?xi32>
      %b = arith.index_cast %new : index to i32
      %c = arith.index_cast %old : index to i32
      %d = arith.index_cast %crossed : index to i32
      %row = tensor.from_elements %a, %b, %c, %d : tensor<4xi32>
      %logits = flow.tensor.reshape %row : tensor<4xi32> -> tensor<1x1x4xi32>
      return %present, %logits, %keys : !rows, tensor<1x1x4xi32>, !rows
    }}"""


def test_a_merged_decoder_keeps_the_encoders_cache_and_then_steps_singly(tmp_path):
    sequence = hoistcheck.load(build(tmp_path, merged(), *VMVX)).sequence(STATES)
    assert sequence.feed([1, 2, 3]).tolist() == [0, 3, 0, 0]
    assert sequence.feed([4, 5]).tolist() == [4, 1, 4, 7]


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        ([], "one or more token ids"),
        ([0.5], "not float64"),
        ([[1], [2]], r"not int64\[2, 1\]"),
        ("text", "one or more token ids"),
        ([1, WORDS], "has no token 20. Give 0 to 19."),
        ([-1], "has no token -1"),
        ([1] * 5, "has a cache for 6 tokens, and this sequence needs 7"),
    ],
)
def test_tokens_that_are_refused_change_nothing(tmp_path, tokens, message):
    sequence = hoistcheck.load(build(tmp_path, merged(6), *VMVX)).sequence(STATES)
    sequence.feed([1, 2])
    with pytest.raises(InputError, match=message):
        sequence.feed(tokens)
    assert sequence.feed(3).tolist() == [2, 1, 2, 7]


def test_a_sequence_may_be_the_last_owner_of_its_module():
    """A cache that is freed after its device kills the process."""
    code = f"""
import hoistcheck
def started():
    return hoistcheck.load({str(RELEASED / "windowed.vmfb")!r}, threads=2).sequence(piece_length=2)
started().feed([1, 2, 3])
kept = started()
kept.feed(1)
"""
    # glibc then overwrites what is freed.
    environment = os.environ | {"MALLOC_PERTURB_": "165"}
    assert subprocess.run([sys.executable, "-c", code], env=environment, timeout=60).returncode == 0
