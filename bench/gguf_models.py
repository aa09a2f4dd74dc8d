"""The models of `bench.gguf`, each built into the benchmark's cache on first use."""

import json
import sys
from collections.abc import Callable
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401  (It lets NumPy read the checkpoint's bfloat16.)
import numpy as np

from bench import gguf_peer
from bench.language_models import CACHE
from hoistcheck.support.files import atomic_output
from tests.frontend.gguf.files import Tiny

FOLDER = CACHE / "gguf"
CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
KINDS = ("Q4_0", "Q4_K_M", "Q8_0")


def smollm2(kind: str) -> Path:
    def build(path: Path) -> None:
        gguf_peer.quantize(_cached("smollm2-F16", _convert), path, kind)

    return _cached(f"smollm2-{kind}", build)


def large() -> Path:
    """Llama 3.2 1B's sizes, which come to 1.24 billion weights, with random values."""

    def build(path: Path) -> None:
        sizes = {"width": 2048, "hidden": 8192, "heads": 32, "key_heads": 8, "head_size": 64}
        keys = {"rope.freq_base": 500000.0, "attention.layer_norm_rms_epsilon": 1e-5}
        model = Tiny("llama", ("F16",), 16, vocabulary=128256, tied=True, keys=keys, **sizes)
        wide = model.write(FOLDER / "large-F16.gguf")
        del model
        gguf_peer.quantize(wide, path, "Q4_K_M")
        wide.unlink()

    return _cached("large-Q4_K_M", build)


def _cached(name: str, build: Callable[[Path], None]) -> Path:
    if not (path := FOLDER / f"{name}.gguf").exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        print(f"building {name}", file=sys.stderr)
        with atomic_output(path) as draft:
            build(draft)
    return path


def _convert(path: Path) -> None:
    from huggingface_hub import snapshot_download
    from safetensors.numpy import load_file

    folder = Path(snapshot_download(CHECKPOINT, allow_patterns=["*.json", "model.safetensors"]))
    config = json.loads((folder / "config.json").read_bytes())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // heads["q_proj"])
    _add_tokenizer(writer, folder)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weight in load_file(folder / "model.safetensors").items():
        if count := heads.get(name.split(".")[-2]):
            # A pair is one row of each half of a head in the checkpoint, and neighbours in GGUF.
            halves = weight.reshape(count, 2, -1, weight.shape[1])
            weight = halves.transpose(0, 2, 1, 3).reshape(weight.shape)
        stored = weight.astype(np.float16 if weight.ndim == 2 else np.float32)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_tokenizer(writer: gguf.GGUFWriter, folder: Path) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    ids, added = tokenizer["model"]["vocab"], {each["id"] for each in tokenizer["added_tokens"]}
    kinds = gguf.TokenType.NORMAL, gguf.TokenType.CONTROL
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(ids, key=ids.get))
    writer.add_token_types([kinds[number in added] for number in range(len(ids))])
    writer.add_add_bos_token(False)
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)
