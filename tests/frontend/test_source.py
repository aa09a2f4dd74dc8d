"""Choosing the front end for a file."""

import io
import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest

import hoistcheck
from hoistcheck.frontend import source
from hoistcheck.frontend.base import Frontend, Source
from hoistcheck.frontend.options import OnnxOptions
from hoistcheck.support.errors import InputError
from tests.programs import Program, measured


class NpyFrontend(Frontend):
    """A toy format: a .npy file of i8 is one layer, whose weight is named after the file."""

    def recognises(self, head, path):
        return head.startswith(b"\x93NUMPY")

    def open(self, path, label, options, folder):
        weight, p = np.load(path), Program()
        wide = p.cast(p.constant(weight, name=path.stem), "sitofp", "f32")
        result = p.matmul(p.argument((1, len(weight))), wide)
        return Source(p.save(folder, result), label, self, imported=True)


@pytest.mark.compiles
def test_a_new_format_takes_one_class_and_one_line(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "FRONTENDS", [NpyFrontend(), *source.FRONTENDS])
    weight = np.random.default_rng(0).integers(-128, 128, (64, 64), np.int8)
    row = np.arange(64, dtype=np.float32)[None]
    np.save(tmp_path / "layer.npy", weight)

    build = hoistcheck.compile(tmp_path / "layer.npy", tmp_path / "layer.vmfb")

    (outcome,) = measured(build.output, inputs=[hoistcheck.Input(row)])
    np.testing.assert_array_equal(outcome.outputs[0], row @ weight)
    assert outcome.measurement.embedded_bytes == weight.nbytes
    assert [entry.candidate.name for entry in build.plan.entries] == ["layer"]


def archive(**files):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as writer:
        for name, text in files.items():
            writer.writestr(name, text)
    return content.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.pt", archive(**{"a/data.pkl": ""}), "PyTorch checkpoint.*torch.onnx.export"),
        ("old.pth", pickle.dumps(0x1950A86A20F9469CFC6C, 2), "PyTorch checkpoint"),
        ("a.pte", b"\x1c\0\0\0ET12", "ExecuTorch"),
        ("a.keras", archive(**{"metadata.json": '{"keras_version"'}), "Keras.*TFLiteConverter"),
        ("a.h5", b"\x89HDF\r\n\x1a\n", "HDF5.*TFLiteConverter"),
        ("a.safetensors", b"\2\0\0\0\0\0\0\0{}", "safetensors.*no graph.*--parameters"),
        ("renamed.onnx", b"tjgg\3\0\0\0", "GGML.*as GGUF"),
        ("page.gguf", b"<html>Not found</html>", "not a GGUF file"),
        ("frozen.PB", b"\x0a\x10\x0a\x01x\x12\x0bPlaceholder", "TensorFlow graph"),
        ("saved_model.pb", b"\x08\x01\x12\x02\x0a\x00", "TensorFlow graph"),
        ("a.task", archive(**{"face.tflite": ""}), "Unzip"),
        ("page.tflite", b"<html>Not found</html>", "not a TFLite model"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_file_of_another_kind_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name} is .*{message}"):
        source.open_source(tmp_path / name, OnnxOptions(), tmp_path)


def test_a_saved_model_is_named(tmp_path):
    (tmp_path / "saved_model.pb").touch()
    with pytest.raises(InputError, match="is a TensorFlow SavedModel"):
        source.open_source(tmp_path, OnnxOptions(), tmp_path)


@pytest.mark.parametrize(
    ("architecture", "command"),
    [
        ("LlamaForCausalLM", "builder -i 'my model' -o 'my model-onnx' -p int4"),
        ("BertModel", "onnx --model 'my model' --task feature-extraction 'my model-onnx'"),
        ("WhisperForConditionalGeneration", "--task automatic-speech-recognition-with-past"),
    ],
)
def test_a_hugging_face_folder_gets_its_export_command(
    tmp_path, monkeypatch, architecture, command
):
    monkeypatch.chdir(tmp_path)
    folder = Path("my model")
    (folder / "onnx").mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps({"architectures": [architecture]}, indent=2))
    with pytest.raises(InputError, match=f"(?s)my model is a Hugging Face checkpoint.*{command}"):
        source.open_source(folder, OnnxOptions(), tmp_path)
    (folder / "onnx" / "model.onnx").touch()
    with pytest.raises(InputError, match=r"Give a file in it: my model/onnx/model\.onnx"):
        source.open_source(folder, OnnxOptions(), tmp_path)
