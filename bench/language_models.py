"""The models of `bench.language`, each built into the benchmark's cache on first use."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx

from bench.decoders import Config, write_decoder
from bench.models.originals import download_minilm

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "hoistcheck-bench")
ARCHITECTURES: dict[str, dict[str, Any]] = {
    "qwen3": {"head_dim": 64},
    "gemma2": {"head_dim": 64, "sliding_window": 24, "query_pre_attn_scalar": 64},
    "phi3": {"num_key_value_heads": 4, "pad_token_id": 0},
}
"""Each is built small, with random weights. These are its settings beyond the common ones."""
EXPORTERS = ("dynamo", "torchscript")
MINILM_FILES = ("quantized", "q4", "q4f16", "bnb4")

_SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _cached(name: str, build: Callable[[Path], object]) -> Path:
    """Returns model.onnx in the folder `name`, which appears only when it is complete."""
    if not (CACHE / name).exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        print(f"building {name}", file=sys.stderr)
        with tempfile.TemporaryDirectory(dir=CACHE) as drafts:
            folder = Path(drafts, name)
            folder.mkdir()
            build(folder / "model.onnx")
            folder.rename(CACHE / name)
    return CACHE / name / "model.onnx"


def _run_builder(load: Callable[[], Any], path: Path) -> None:
    from transformers import AutoTokenizer

    checkpoint = path.parent.with_name("checkpoint")
    load().save_pretrained(checkpoint)
    AutoTokenizer.from_pretrained(_SMOLLM2).save_pretrained(checkpoint)
    command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-p", "int4", "-e", "cpu"]
    folders = ["-i", checkpoint, "-o", path.parent, "-c", checkpoint / "cache"]
    done = subprocess.run([*command, *map(str, folders)], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"onnxruntime-genai's builder failed:\n{done.stderr[-2000:]}")


def _smollm2(**settings: Any) -> Any:
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(_SMOLLM2, **settings)


def smollm2_genai() -> Path:
    """SmolLM2-135M-Instruct through onnxruntime-genai's builder, at 4 bits."""
    return _cached("smollm2_genai", lambda path: _run_builder(_smollm2, path))


def architecture(name: str) -> Path:
    """One of `ARCHITECTURES` through the same builder."""

    def load() -> Any:
        import torch
        from transformers import AutoConfig, AutoModelForCausalLM

        torch.manual_seed(0)
        common = {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 1024}
        common |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
        settings = common | {"initializer_range": 0.1, "eos_token_id": 2} | ARCHITECTURES[name]
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(name, **settings))

    return _cached(f"{name}_genai", lambda path: _run_builder(load, path))


def torch_export(exporter: str, layers: int) -> Path:
    """SmolLM2's first layers through torch.onnx with a cache, and then MatMulNBitsQuantizer."""

    def build(path: Path) -> None:
        exported = path.parent.with_name("float.onnx")
        _export(exported, exporter == "dynamo", layers)
        onnx.save(
            _four_bits(onnx.load(exported)), path, save_as_external_data=True, location="data"
        )

    return _cached(f"smollm2_{exporter}_{layers}", build)


def _export(path: Path, dynamo: bool, layers: int) -> None:
    import torch
    from transformers import DynamicCache

    network = _smollm2(dtype=torch.float32, num_hidden_layers=layers)

    class WithFlatCache(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.network = network

        def forward(self, tokens: Any, mask: Any, positions: Any, past: list[Any]) -> Any:
            cache = DynamicCache()
            for layer in range(layers):
                cache.update(past[2 * layer], past[2 * layer + 1], layer)
            logits = self.network(tokens, mask, positions, cache, use_cache=True).logits
            return logits, *(each for layer in cache.layers for each in (layer.keys, layer.values))

    caches = [f"{layer}.{kind}" for layer in range(layers) for kind in ("key", "value")]
    new = {0: "batch_size", 1: "sequence_length"}
    axes = {"input_ids": new, "attention_mask": {0: "batch_size", 1: "total"}, "position_ids": new}
    axes |= {f"past_key_values.{name}": {0: "batch_size", 2: "past"} for name in caches}
    outputs = {"logits": new} | {f"present.{n}": {0: "batch_size", 2: "total"} for n in caches}
    shape = 2, network.config.num_key_value_heads, 5, network.config.head_dim
    tokens, positions = torch.ones(2, 3, dtype=torch.int64), torch.arange(5, 8).repeat(2, 1)
    mask, past = torch.ones(2, 8, dtype=torch.int64), [torch.randn(shape) for _ in caches]
    sizes = list(axes.values())
    dynamic = (
        {"dynamic_shapes": (*sizes[:3], sizes[3:])} if dynamo else {"dynamic_axes": axes | outputs}
    )
    torch.onnx.export(
        WithFlatCache().eval(),
        (tokens, mask, positions, past),
        path,
        input_names=list(axes),
        output_names=list(outputs),
        opset_version=18,
        dynamo=dynamo,
        verbose=False,
        **dynamic,
    )


def _four_bits(model: onnx.ModelProto) -> onnx.ModelProto:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(model, block_size=32, is_symmetric=True)
    quantizer.process()
    quantizer.model.topological_sort()
    result: onnx.ModelProto = quantizer.model.model
    return result


def minilm(kind: str) -> Path:
    """One of `MINILM_FILES`. Only `quantized` is the published file itself.

    The others are made from the published float file, with onnxruntime's tools for each format.
    """

    def build(path: Path) -> None:
        from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer
        from onnxruntime.transformers.float16 import convert_float_to_float16

        model = download_minilm("model_quantized.onnx" if kind == "quantized" else "model.onnx")
        if kind == "bnb4":
            quantizer = MatMulBnb4Quantizer(model, MatMulBnb4Quantizer.NF4, block_size=64)
            quantizer.process()
            model = quantizer.model.model
        elif kind != "quantized":
            model = _four_bits(model)
        if kind == "q4f16":
            model = convert_float_to_float16(model, keep_io_types=True, disable_shape_infer=True)
        onnx.save(model, path)

    return _cached(f"minilm_published_{kind}", build)


def large(gigabytes: float) -> Path:
    """A generated decoder with at least this much in 4-bit codes. Its scales add a quarter."""
    width, feed_forward, vocabulary = 4096, 8192, 8192
    per_layer = (2.5 * width + 3 * feed_forward) * width / 2
    layers = int(gigabytes * 1e9 / per_layer) + 1
    config = Config("GroupQueryAttention", layers, 32, 8, width // 32, feed_forward, vocabulary)
    return _cached(f"generated_{layers}_layers", lambda path: write_decoder(path, config))
