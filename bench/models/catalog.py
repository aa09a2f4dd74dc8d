"""What each benchmark model is made of: a float original and a way to store its weights."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from onnx import ModelProto

from bench.models import originals, storage
from bench.models.originals import Original


@dataclass(frozen=True)
class Recipe:
    """How to build one model. `dims` are the symbolic dimensions that its file leaves open.

    `min_correlation`, with the original's outputs, catches a broken build. It grades no quantizer.
    """

    description: str
    original: Callable[[], Original]
    store: Callable[[Original], ModelProto]
    dims: Mapping[str, int] = field(default_factory=dict)
    min_correlation: float = 0.9


MODELS: dict[str, Recipe] = {
    "minilm_dynamic": Recipe(
        "all-MiniLM-L6-v2 as published, with dynamic quantization",
        originals.minilm,
        lambda _: originals.download_minilm("model_quantized.onnx"),
        originals.MINILM_DIMS,
    ),
    "minilm_w8": Recipe("all-MiniLM-L6-v2, i8 weights", originals.minilm, storage.int8),
    "minilm_f16": Recipe("all-MiniLM-L6-v2, f16 weights", originals.minilm, storage.float16),
    "minilm_qdq": Recipe(
        "all-MiniLM-L6-v2, static QDQ on MatMul and Gather",
        originals.minilm,
        lambda original: storage.qdq(original, op_types=["MatMul", "Gather"]),
        min_correlation=0.8,  # The quantizer's default, one scale a tensor, gives about 0.88.
    ),
    "resnet50_w8": Recipe("ResNet-50, i8 weights", originals.resnet50, storage.int8),
    "smollm2_w8": Recipe(
        "SmolLM2-135M-Instruct, i8 weights, tied embedding", originals.smollm2, storage.int8
    ),
    "minilm_nbits4": Recipe(
        "all-MiniLM-L6-v2, 4-bit MatMulNBits", originals.minilm, storage.matmul_nbits
    ),
    "minilm_q4": Recipe(
        "all-MiniLM-L6-v2, symmetric 4-bit MatMulNBits in blocks of 32",
        originals.minilm,
        lambda original: storage.matmul_nbits(original, block_size=32, is_symmetric=True),
    ),
    "mobilenet_v2_w8": Recipe(
        "MobileNetV2, seeded i8 weights", originals.mobilenet_v2, storage.int8
    ),
    "dinov2_1370_w8": Recipe(
        "DINOv2 small at 1,370 tokens, i8 weights", lambda: originals.dinov2(518), storage.int8
    ),
    "minilm_int4": Recipe("all-MiniLM-L6-v2, blocked i4 weights", originals.minilm, storage.int4),
    "distilgpt2_w8": Recipe(
        "DistilGPT2, i8 weights, tied embedding", originals.distilgpt2, storage.int8
    ),
    "resnet18_w8": Recipe("ResNet-18, i8 weights", originals.resnet18, storage.int8),
    "dinov2_w8": Recipe("DINOv2 small, i8 weights", originals.dinov2, storage.int8),
    "resnet50_qdq": Recipe(
        "ResNet-50, static QDQ per channel",
        originals.resnet50,
        lambda original: storage.qdq(original, per_channel=True),
    ),
}

HEADLINE = (
    *("minilm_w8", "minilm_f16", "minilm_qdq", "minilm_q4", "minilm_dynamic"),
    *("resnet50_w8", "resnet50_qdq", "mobilenet_v2_w8", "dinov2_1370_w8", "smollm2_w8"),
)
