"""What the decoder cannot do, and files that are cut off or absurd, get a short error."""

import struct

import numpy as np
import pytest

from hoistcheck import InputError, OnnxOptions
from hoistcheck.frontend import gguf as frontend
from hoistcheck.frontend.gguf.checking import checked_settings
from hoistcheck.frontend.gguf.reading import read_model
from hoistcheck.frontend.source import open_source
from tests.frontend.gguf import cases
from tests.frontend.gguf.files import Tiny
from tests.runtime.support import WEIGHT, write_gguf


def settings_of(path, cache_length=None):
    return checked_settings(read_model(path, path.name), cache_length)


def refusal(path, cache_length=None):
    with pytest.raises(InputError) as raised:
        settings_of(path, cache_length)
    assert path.name in str(raised.value)
    assert len(str(raised.value)) < 1500
    return str(raised.value)


def with_unknown_formats(model):
    for name, kind, size in (("attn_q", "IQ2_XXS", 66), ("attn_k", "TQ1_0", 54)):
        rows = len(model.tensors[f"blk.0.{name}.weight"][0])
        model.tensors[f"blk.0.{name}.weight"] = np.zeros((rows, size), np.uint8), kind
    return model


def test_all_that_is_unknown_is_named_at_once(tmp_path):
    keys = {"expert_count": 8, "attention.causal": False, "attention.sliding_window": 64}
    model = with_unknown_formats(Tiny(width=256, keys=keys | {"rope.scaling.type": "spiral"}))
    model.add_vector("blk.0.ffn_gate_inp.weight", 8)
    message = refusal(model.write(tmp_path / "a.gguf", {"prism.hadamard.version": 1}))
    for part in (
        *("IQ2_XXS, in 'blk.0.attn_q.weight'", "TQ1_0", "'spiral'", "blk.0.ffn_gate_inp.weight"),
        *("llama.expert_count = 8", "causal = False", "--cache-length 64", "prism.hadamard"),
    ):
        assert part in message


def test_an_unknown_architecture_is_named_with_its_formats(tmp_path):
    model = with_unknown_formats(Tiny("mamba\x1b[2J", width=256))
    message = refusal(model.write(tmp_path / "a.gguf"))
    assert all(part in message for part in (r"'mamba\x1b[2J'", "IQ2_XXS", "TQ1_0", "qwen3"))


def test_a_format_from_the_future_is_named_by_its_number(tmp_path):
    path = Tiny().write(tmp_path / "a.gguf")
    entry = b"output_norm.weight" + struct.pack("<IQ", 1, 64)
    path.write_bytes(path.read_bytes().replace(entry + b"\0", entry + b"\xc8"))
    assert "the format type 200, in 'output_norm.weight'" in refusal(path)


def test_keys_that_change_nothing_pass(tmp_path):
    keys = {"expert_count": 0, "attention.causal": True, "attention.sliding_window": 64}
    model = Tiny(keys=keys | {"attention.head_count": [4]})
    path = model.write(tmp_path / "a.gguf", {"general.name": "größe", "anyone.note": 3})
    assert settings_of(path, 64).heads == 4


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"block_count": 2**31 - 1}, "has only 12 tensors"),
        ({"block_count": 2}, "missing tensors: blk.1."),
        ({"block_count": 0}, "block_count = 0"),
        ({"block_count": "one"}, "block_count = 'one'"),
        ({"embedding_length": 2**31 - 1}, "token_embd.weight is [96, 64] where [96, 2147483647]"),
        ({"attention.head_count": [4, 2]}, "one whole number"),
        ({"attention.head_count_kv": 3}, "must divide the 4 heads"),
        ({"attention.value_length": 8}, "a key's length"),
        ({"attention.layer_norm_rms_epsilon": float("nan")}, "epsilon = nan"),
        ({"feed_forward_length": None}, "llama.feed_forward_length is missing"),
        ({"rope.dimension_count": 18}, "at most a head's 16"),
        ({"rope.freq_base": 0.0}, "must be over 1"),
    ],
)
def test_metadata_that_cannot_be_right(tmp_path, keys, message):
    model = Tiny(keys=keys)
    model.keys = {name: value for name, value in model.keys.items() if value is not None}
    assert message in refusal(model.write(tmp_path / "a.gguf"))


def test_what_llama_cpp_does_without_being_told(tmp_path):
    deep = settings_of(cases.gemma3(62, None).write(tmp_path / "a.gguf"))
    assert deep.score_scale == (64 / 4) ** -0.5
    assert [layer.window for layer in deep.layers[:7]] == [7, 7, 7, 7, 7, 0, 7]
    (warning,) = settings_of(cases.phi3().write(tmp_path / "b.gguf")).warnings
    assert "window of 7 is not applied" in warning


def test_a_file_that_is_cut_off_anywhere(tmp_path):
    whole = Tiny().write(tmp_path / "a.gguf").read_bytes()
    for length in (*range(4, 1400, 13), len(whole) // 2, len(whole) - 1):
        (tmp_path / "cut.gguf").write_bytes(whole[:length])
        assert "cut off or damaged" in refusal(tmp_path / "cut.gguf")


def test_a_damaged_header_gives_an_error_or_a_model(tmp_path):
    path, random = cases.phi3().write(tmp_path / "a.gguf"), np.random.default_rng(0)
    whole, refused = np.fromfile(path, np.uint8), 0
    end = min(each.offset for each in read_model(path, "").tensors.values())
    for _ in range(400):
        damaged = whole.copy()
        damaged[random.integers(4, end)] = random.choice([0, 1, 9, 127, 255])
        damaged.tofile(path)
        try:
            settings_of(path)
        except InputError:
            refused += 1
    assert refused > 200


KEY = struct.pack("<Q", 1) + b"k"


@pytest.mark.parametrize(
    ("header", "message"),
    [
        (struct.pack("<QQ", 2**27, 0), "134,217,728 tensors"),
        (struct.pack("<QQ", 0, 2**27), "134,217,728 keys"),
        (struct.pack("<QQQ", 0, 1, 2**27), "134,217,728 bytes for one name"),
        (struct.pack("<QQ", 0, 1) + KEY + struct.pack("<IIQ", 9, 8, 2**27), "134,217,728 strings"),
        (struct.pack("<QQ", 0, 1) + KEY + struct.pack("<IIQ", 9, 0, 2**62), "past its end"),
        (struct.pack("<QQ", 0, 1) + KEY + b"\t\0\0\0" + struct.pack("<IQ", 9, 1) * 9999, "nested"),
        (struct.pack("<QQ", 1, 0) + KEY + struct.pack("<I", 2**27), "134,217,728 axes"),
        (struct.pack("<QQ", 1, 0) + KEY + struct.pack("<IQQ", 2, 2**63, 2**63), "past its end"),
        (struct.pack("<QQ", 2, 0) + (KEY + struct.pack("<IQIQ", 1, 8, 0, 0)) * 2, "runs into"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_an_absurd_header(tmp_path, header, message):
    """Zeros follow, which read as any number of empty names and values."""
    with (tmp_path / "a.gguf").open("wb") as file:
        file.write(b"GGUF\3\0\0\0" + header)
        file.truncate(1 << 24)
    assert message in refusal(tmp_path / "a.gguf")


def test_the_parts_of_a_split_model_must_all_be_there(tmp_path):
    first = Tiny().write(tmp_path / "a.gguf", split_max_tensors=5)
    _, second, third = sorted(tmp_path.glob("a-*.gguf"))
    assert "Keep the names" in refusal(third.rename(tmp_path / "renamed.gguf"))
    assert f"{third} is missing" in refusal(first)
    third.write_bytes(second.read_bytes())
    with pytest.raises(InputError, match=f"{third.name} is not part 3 of 3"):
        settings_of(first)


def test_a_parameter_archive_is_not_a_model(tmp_path):
    assert "no graph. --parameters" in refusal(write_gguf(tmp_path / "a.gguf", {"w": WEIGHT}))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (OnnxOptions({"batch_size": 2}), "batch_size=2. It takes one sequence"),
        (OnnxOptions({"sequence_length": 9}, cache_length=8), "longer than the cache's 8"),
        (OnnxOptions(cache_length=2**40), "a length from 1 to"),
        (OnnxOptions(cache_type="q8_0"), "Give f32 or f16"),
    ],
)
def test_options_that_do_not_fit(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        open_source(Tiny().write(tmp_path / "a.gguf"), options, tmp_path)


def test_another_format_has_no_cache_type(tmp_path):
    (tmp_path / "a.mlir").write_text("module {}")
    with pytest.raises(InputError, match="Leave out --cache-type"):
        open_source(tmp_path / "a.mlir", OnnxOptions(cache_type="f16"), tmp_path)


def test_the_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(frontend, "find_spec", lambda _: None)
    with pytest.raises(InputError, match=r"hoistcheck\[gguf\]"):
        open_source(Tiny().write(tmp_path / "a.gguf"), OnnxOptions(), tmp_path)
