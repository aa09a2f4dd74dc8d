"""The float originals: Hugging Face checkpoints as ONNX with static shapes, and inputs for them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

Feed = dict[str, NDArray[Any]]

MINILM_DIMS = {"batch_size": 1, "sequence_length": 32}

_MINILM = "Xenova/all-MiniLM-L6-v2"
_IMAGE_SIDE = 224
_IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
_IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)

# Each is longer than any model's window, so that no input is padded.
_TEXTS = (
    "The ferry leaves the harbour at seven in the morning and reaches the island two hours later, "
    "unless the wind is strong enough to keep every boat in port until the tide has turned again.",
    "A compiler may evaluate an expression ahead of time when all of its operands are constants, "
    "which saves work on each call but can make the program far larger than its source suggests.",
    "Heat the oil in a wide pan, add the onions with a pinch of salt, and stir them for about ten "
    "minutes, until they are soft and golden; then pour in the stock and bring it to the boil.",
    "Why did sales fall by 12% in the third quarter? Most shops had ordered too much in the "
    "spring, and they spent the summer selling what they already had instead of buying more.",
)


@dataclass(frozen=True)
class Original:
    """A float model. The first sample is the benchmark's input; the rest are for calibration."""

    model: onnx.ModelProto
    samples: tuple[Feed, ...]


def download_minilm(file: str) -> onnx.ModelProto:
    """Returns one of the published ONNX files of all-MiniLM-L6-v2."""
    from huggingface_hub import hf_hub_download

    return onnx.load(hf_hub_download(_MINILM, f"onnx/{file}"))


def minilm() -> Original:
    """The published float model at opset 17: IREE cannot compile it at its own, 11."""
    model = onnx.version_converter.convert_version(download_minilm("model.onnx"), 17)
    model.ir_version = onnx.helper.find_min_ir_version_for(model.opset_import)
    del model.graph.value_info[:]
    for value in (*model.graph.input, *model.graph.output):
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param in MINILM_DIMS:
                dim.dim_value = MINILM_DIMS[dim.dim_param]
    samples = tuple(
        {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "token_type_ids": np.zeros_like(ids),
        }
        for ids in _token_ids(_MINILM, MINILM_DIMS["sequence_length"])
    )
    return Original(model, samples)


def smollm2() -> Original:
    return _language_model("HuggingFaceTB/SmolLM2-135M-Instruct", tokens=8)


def distilgpt2() -> Original:
    return _language_model("distilbert/distilgpt2", tokens=16)


def resnet50() -> Original:
    return _image_classifier("microsoft/resnet-50")


def resnet18() -> Original:
    return _image_classifier("microsoft/resnet-18")


def mobilenet_v2() -> Original:
    """The published architecture with seeded weights, which take as long as trained ones."""
    import torch
    from transformers import MobileNetV2Config, MobileNetV2ForImageClassification

    torch.manual_seed(0)
    config = MobileNetV2Config(tf_padding=False, num_labels=1000)
    network, images = MobileNetV2ForImageClassification(config), _images()
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():  # One pass in training mode sets the normalizations' statistics.
        network.train()(torch.cat([torch.from_numpy(each["pixel_values"]) for each in images]))
    return _export(network, images, "logits")


def dinov2(side: int = _IMAGE_SIDE) -> Original:
    """With the position table resampled to the image's size once, not on every call."""
    import torch
    from transformers import AutoModel

    network = AutoModel.from_pretrained("facebook/dinov2-small", attn_implementation="eager")
    embeddings = network.embeddings
    patches = (side // network.config.patch_size) ** 2
    tokens = torch.empty(1, 1 + patches, network.config.hidden_size)
    positions = embeddings.interpolate_pos_encoding(tokens, side, side)
    embeddings.position_embeddings = torch.nn.Parameter(positions.detach())
    return _export(network, _images(side), "last_hidden_state")


def _image_classifier(repo: str) -> Original:
    from transformers import AutoModelForImageClassification

    return _export(AutoModelForImageClassification.from_pretrained(repo), _images(), "logits")


def _language_model(repo: str, tokens: int) -> Original:
    import torch
    from transformers import AutoModelForCausalLM

    network = AutoModelForCausalLM.from_pretrained(
        repo, dtype=torch.float32, attn_implementation="eager", use_cache=False
    )
    samples = tuple({"input_ids": ids} for ids in _token_ids(repo, tokens))
    return _export(network, samples, "logits")


def _export(network: Any, samples: tuple[Feed, ...], output: str) -> Original:
    """Exports the first result of a torch module that takes the samples' arrays in order."""
    import torch

    class FirstResult(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.network = network

        def forward(self, *inputs: Any) -> Any:
            results = self.network(*inputs)
            return results if isinstance(results, torch.Tensor) else results[0]

    program = torch.onnx.export(
        FirstResult().eval(),
        tuple(map(torch.from_numpy, samples[0].values())),
        input_names=list(samples[0]),
        output_names=[output],
        opset_version=18,
        dynamo=True,
        verbose=False,
    )
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # Stack traces, with the paths of the machine that exported it.
    return Original(model, samples)


def _token_ids(repo: str, tokens: int) -> list[NDArray[np.int64]]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(repo)
    rows = tokenizer(list(_TEXTS), truncation=True, max_length=tokens)["input_ids"]
    return [np.array(row, np.int64).reshape(1, tokens) for row in rows]


def _images(pixels_across: int = _IMAGE_SIDE) -> tuple[Feed, ...]:
    """Square crops of matplotlib's sample photograph, normalized as for ImageNet."""
    from matplotlib.cbook import get_sample_data
    from PIL import Image

    with get_sample_data("grace_hopper.jpg") as file:
        photo = Image.open(file).convert("RGB")
    samples = []
    for share in (0.875, 1.0, 0.75, 0.6, 0.45):
        side = share * min(photo.size)
        left, top = (photo.width - side) / 2, (photo.height - side) / 2
        crop = photo.resize((pixels_across,) * 2, box=(left, top, left + side, top + side))
        pixels = (np.asarray(crop, np.float32) / 255 - _IMAGENET_MEAN) / _IMAGENET_STD
        samples.append({"pixel_values": np.ascontiguousarray(pixels.transpose(2, 0, 1)[None])})
    return tuple(samples)
