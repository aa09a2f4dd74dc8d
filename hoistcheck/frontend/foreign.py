"""Files that people take for a model that IREE can compile, each with its way out."""

import re
from pathlib import Path
from shlex import quote

from hoistcheck.support.errors import InputError
from hoistcheck.support.files import read_text

_ZIP = b"PK\x03\x04"
_LEGACY_TORCH = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"
_TORCH = "Export the model with `torch.onnx.export`, or to MLIR with iree-turbine"
_TENSORFLOW = "Convert it with `tf.lite.TFLiteConverter`, or to ONNX with tf2onnx"
_AS_PARAMETERS = "--parameters takes this file as the weights of a module that has none of its own"
_SUFFIXES = (".onnx", ".tflite", ".gguf")
_TASKS = {
    "ForAudioClassification": "audio-classification",
    "ForCTC": "automatic-speech-recognition",
    "WhisperForConditionalGeneration": "automatic-speech-recognition-with-past",
    "ForConditionalGeneration": "text2text-generation-with-past",
    "ForDepthEstimation": "depth-estimation",
    "ForImageClassification": "image-classification",
    "ForMaskedLM": "fill-mask",
    "ForObjectDetection": "object-detection",
    "ForQuestionAnswering": "question-answering",
    "ForSemanticSegmentation": "semantic-segmentation",
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
    "LMHeadModel": "text-generation-with-past",
    "MTModel": "text2text-generation-with-past",
    "VisionEncoderDecoderModel": "image-to-text-with-past",
    "Model": "feature-extraction",
}
"""optimum's task for each ending of a class's name in transformers. The first that fits counts."""


def refuse_foreign_folder(path: Path, label: str) -> None:
    """Raises InputError if a folder holds a model, with the file to give or the way to get one."""
    if (path / "saved_model.pb").is_file():
        raise InputError(f"{label} is a TensorFlow SavedModel. {_TENSORFLOW}.")
    inside = (file for pattern in ("*", "onnx/*") for file in sorted(path.glob(pattern)))
    if models := [str(file) for file in inside if file.suffix.lower() in _SUFFIXES]:
        more = f" and {len(models) - 3} more" if len(models) > 3 else ""
        raise InputError(f"{label} is a folder. Give a file in it: {', '.join(models[:3])}{more}.")
    if (path / "config.json").is_file():
        raise InputError(
            f"{label} is a Hugging Face checkpoint, which holds weights but no graph. "
            f"Export it to ONNX, and give the .onnx file:\n{_export_commands(path)}"
        )


def _export_commands(folder: Path) -> str:
    """optimum cannot tell a local folder's task, so that is taken from the model's class."""
    config = read_text(folder / "config.json", "configuration")
    named = re.search(r'"architectures"\s*:\s*\[\s*"(\w+)"', config)
    kind = named[1] if named else ""
    source, output = quote(str(folder)), quote(f"{folder.resolve().name}-onnx")
    if kind.endswith("ForCausalLM"):
        return (
            "  pip install onnxruntime-genai onnx-ir torch transformers\n"
            f"  python -m onnxruntime_genai.models.builder -i {source} -o {output} -p int4 -e cpu"
        )
    task = next((task for end, task in _TASKS.items() if kind.endswith(end)), "TASK")
    return (
        "  pip install 'optimum-onnx[onnxruntime]'\n"
        f"  optimum-cli export onnx --model {source} --task {task} {output}"
    )


def refuse_foreign_file(head: bytes, path: Path, label: str) -> None:
    """Raises InputError if a file that starts with these bytes is of a known other kind."""
    if found := _describe_zip(head) if head.startswith(_ZIP) else _describe(head, path):
        raise InputError(f"{label} is {found}.")


def _describe(head: bytes, path: Path) -> str | None:
    if b"IREE" in (head[4:8], head[8:12]):
        return _describe_zip(b"")
    if head[:4] in (b"lmgg", b"fmgg", b"tjgg"):
        return "a GGML file, of the format before GGUF. Get the model as GGUF"
    if head[4:9] == b"\0\0\0\0{":
        return f"a safetensors file, which holds weights but no graph. {_TORCH}. {_AS_PARAMETERS}"
    if head.startswith(b"IRPA"):
        return f"a parameter archive, which holds weights but no graph. {_AS_PARAMETERS}"
    if head.startswith(b"\x80") and _LEGACY_TORCH in head[:32]:
        return f"a PyTorch checkpoint. {_TORCH}"
    if head[4:8] == b"ET12":
        return f"an ExecuTorch program. {_TORCH}"
    if head.startswith(b"\x89HDF"):
        return f"an HDF5 file, as Keras saves. {_TENSORFLOW}"
    # Protobuf has no signature, and ONNX is sometimes named .pb too. A GraphDef starts with a
    # node, a SavedModel with the version 1, and ONNX with a later version.
    if path.suffix.lower() == ".pb" and head.startswith((b"\x0a", b"\x08\x01\x12")):
        return f"a TensorFlow graph. {_TENSORFLOW}"
    return None


def _describe_zip(head: bytes) -> str:
    """The names of an archive's first files tell what wrote it."""
    if any(name in head for name in (b"/data.pkl", b"/data/", b"/archive_format")):
        return f"a PyTorch checkpoint or program. {_TORCH}"
    if b"metadata.json" in head and b"keras_version" in head:
        return f"a Keras model. {_TENSORFLOW}"
    if b".tflite" in head[:256]:
        return "a zip archive of TFLite models. Unzip it, and give one of them"
    return (
        "a compiled module or an archive, not a model. "
        "Give MLIR, ONNX, TFLite or GGUF; `hoistcheck measure` reads a .vmfb"
    )
