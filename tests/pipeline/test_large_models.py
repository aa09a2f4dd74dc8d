"""With exported parameters, a large model's weights never enter the compiler."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import hoistcheck
from hoistcheck import Input, OnnxOptions, ParameterFile
from hoistcheck.artifacts.archives import read_archive
from hoistcheck.ir import mlir
from hoistcheck.ir.bytecode import find_blobs
from hoistcheck.pipeline import workspace
from hoistcheck.pipeline.building import build
from hoistcheck.policy.loading import load_policy
from tests.programs import measured, policy_file

SIZE = 512


def test_blobs_are_found_where_mlir_wrote_them(tmp_path):
    blobs = {"first": bytes(range(7)), "b": bytes(range(256)) * 70, "last one": b"xyz"}
    values = (
        f'x.{n} = dense_resource<"{k}"> : tensor<{len(blobs[k])}xi8>'
        for n, k in zip("abc", blobs, strict=True)
    )
    data = (f'"{key}": "0x{1 << 2 * n:02x}000000{blobs[key].hex()}"' for n, key in enumerate(blobs))
    text = f"module attributes {{{', '.join(values)}}} {{}}"
    text += f"{{-# dialect_resources: {{builtin: {{{', '.join(data)}}}}} #-}}"
    path = tmp_path / "model.mlirbc"
    with mlir.Context(), path.open("wb") as file:
        mlir.Module.parse(text).operation.write_bytecode(file)
    content = path.read_bytes()
    assert {k: content[at : at + size] for k, (at, size) in find_blobs(path).items()} == blobs


@pytest.fixture
def model(tmp_path):
    """Two quantized layers, and the matrix that they multiply by."""
    random, nodes, tensors, product = np.random.default_rng(0), [], [], np.eye(SIZE)
    for name, x, y in (("a", "x", "h"), ("b", "h", "y")):
        q = random.integers(-128, 128, (SIZE, SIZE), np.int8)
        scale = random.uniform(0.001, 0.002, SIZE).astype(np.float32)
        tensors += [numpy_helper.from_array(q, name), numpy_helper.from_array(scale, f"{name}.s")]
        nodes.append(helper.make_node("DequantizeLinear", [name, f"{name}.s"], [f"{name}.w"]))
        nodes.append(helper.make_node("MatMul", [x, f"{name}.w"], [y]))
        product = product @ (q * scale)
    x, y = (helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, ["rows", SIZE]) for n in "xy")
    graph = helper.make_graph(nodes, "layers", [x], [y], tensors)
    path = tmp_path / "model.onnx"
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)]), path)
    return path, product


def assert_multiplies(module, archive, product, rows):
    x = np.random.default_rng(1).normal(size=(rows, SIZE)).astype(np.float32)
    (found,) = measured(module, parameters=[ParameterFile(archive, "w")], inputs=(Input(x),))
    np.testing.assert_allclose(found.outputs[0], x @ product, atol=1e-5 * np.abs(x @ product).max())
    assert found.measurement.load_bytes == 0


@pytest.mark.compiles
def test_no_stage_holds_the_weights_and_two_modules_share_the_archive(tmp_path, monkeypatch, model):
    path, product = model
    archives = [tmp_path / f"{name}.irpa" for name in ("in memory", "on disk")]
    flags = [f"--iree-parameter-export=w={archives[0]}"]
    hoistcheck.compile(path, tmp_path / "5.vmfb", flags=flags, onnx=OnnxOptions({"rows": 5}))
    monkeypatch.setattr(workspace, "LARGE_MODEL_BYTES", 0)
    flags = [f"--iree-parameter-export=w={archives[1]}"]
    with workspace.open_workspace(path, flags, OnnxOptions({"rows": 2}), keep=tmp_path) as opened:
        built = build(opened, load_policy("compact"), tmp_path / "2.vmfb")
    stages = set(opened.folder.glob("*.mlirbc")) - {opened.source.path}
    assert max(stage.stat().st_size for stage in stages) < SIZE * SIZE // 4
    assert {each.name for each in built.stored if each.storage == "parameter"} >= {"a", "b"}
    assert sum(e.length for e in read_archive(archives[1]).entries) < 2.05 * SIZE * SIZE
    for rows in (2, 5):
        assert_multiplies(tmp_path / f"{rows}.vmfb", archives[1], product, rows)


@pytest.mark.compiles
def test_a_weight_on_disk_can_still_fold(tmp_path, monkeypatch, model):
    monkeypatch.setattr(workspace, "LARGE_MODEL_BYTES", 0)
    policy = policy_file(tmp_path, '[[override]]\nname = "a"\nplacement = "fold"')
    module, archive = tmp_path / "model.vmfb", tmp_path / "model.irpa"
    flags = [f"--iree-parameter-export=w={archive}"]
    hoistcheck.compile(model[0], module, policy, flags=flags, onnx=OnnxOptions({"rows": 2}))
    assert max(entry.length for entry in read_archive(archive).entries) == 4 * SIZE * SIZE
    assert_multiplies(module, archive, model[1], 2)
