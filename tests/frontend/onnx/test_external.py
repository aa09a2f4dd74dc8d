import tracemalloc

import onnx
import pytest

from hoistcheck.frontend.onnx import child_process, data_files, import_model, prepare_model
from hoistcheck.frontend.onnx.records import DataFile
from hoistcheck.frontend.options import OnnxOptions
from hoistcheck.support.errors import InputError
from tests.frontend.onnx.support import Net, assert_close, run_iree, run_onnxruntime

OPTIONS = OnnxOptions()


def saved(folder, size=64):
    """A model whose tensors all lie in `weights.bin`, the float ones at odd offsets."""
    net = Net()
    net.output(net.op("Add", net.input("s8", (3,)), net.weight("s8", (3,))))
    weight = net.dq(net.weight("s4", (size, size), "w"), net.scale((size, 8)), block_size=size // 8)
    net.output(net.op("MatMul", net.input("f32", (2, size)), weight))
    folder.mkdir(exist_ok=True)
    external = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
    return net, net.save(folder, **external)


def edit(path, **entries):
    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer:
        for entry in tensor.external_data:
            entry.value = entries.get(entry.key, entry.value)
    path.write_bytes(model.SerializeToString())


@pytest.mark.compiles
def test_external_data_is_compiled_and_listed(tmp_path):
    net, path = saved(tmp_path)
    assert data_files(path) == (tmp_path / "weights.bin",)
    assert_close(run_iree(path, net.feeds), run_onnxruntime(net.model(), net.feeds))


@pytest.mark.parametrize("name", ["out/ready.onnx", "model.onnx"])
def test_external_data_stays_external(name, tmp_path):
    (net, path), output = saved(tmp_path), tmp_path / name
    output.parent.mkdir(exist_ok=True)
    prepare_model(path, OPTIONS, output)
    (tmp_path / "weights.bin").unlink()
    (data,) = data_files(output)
    first = output.read_bytes(), data.read_bytes()
    assert prepare_model(output, OPTIONS, output).changes == ()
    assert (output.read_bytes(), data.read_bytes()) == first
    onnx.checker.check_model(output, full_check=True)
    assert_close(run_onnxruntime(output, net.feeds), run_onnxruntime(net.model(), net.feeds))


def test_weights_are_mapped_and_never_copied(tmp_path):
    _, path = saved(tmp_path, 4096)
    tracemalloc.start()
    try:
        child_process.prepare_file(
            path, OPTIONS, tmp_path / "out.onnx", DataFile(tmp_path / "data", "data")
        )
        facts = child_process.import_file(path, OPTIONS, tmp_path / "out.mlirbc")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (tmp_path / "out.mlirbc").stat().st_size > facts.weight_bytes > 8_000_000
    assert peak < facts.weight_bytes / 4


def test_the_source_s_data_is_not_overwritten(tmp_path):
    _, path = saved(tmp_path)
    with pytest.raises(InputError, match=r"weights\.bin is part of"):
        prepare_model(path, OPTIONS, tmp_path / "weights.bin")


def test_hugging_face_s_cache_is_read(tmp_path):
    _, path = saved(tmp_path / "blobs")
    snapshot = tmp_path / "snapshots" / "main"
    snapshot.mkdir(parents=True)
    for number, name in enumerate(("model.onnx", "weights.bin")):
        path.with_name(name).rename(path.with_name(f"{number}"))
        (snapshot / name).symlink_to(f"../../blobs/{number}")
    facts = import_model(snapshot / "model.onnx", OPTIONS, tmp_path / "out.mlirbc")
    assert facts.data_files == (snapshot / "weights.bin",)


@pytest.mark.parametrize("way", ["parent", "absolute", "link", "linked folder"])
def test_data_outside_the_model_s_folder_is_refused(way, tmp_path):
    _, path = saved(tmp_path / "model")
    outside = path.with_name("weights.bin").rename(tmp_path / "weights.bin")
    path.with_name("link").symlink_to(outside)
    path.with_name("up").symlink_to(tmp_path)
    names = {"parent": "../weights.bin", "absolute": str(outside), "link": "link"}
    edit(path, location=names.get(way, "up/weights.bin"))
    with pytest.raises(InputError, match="leads out of the model's folder"):
        import_model(path, OPTIONS, tmp_path / "out.mlirbc")
    with pytest.raises(InputError, match="leads out of the model's folder"):
        data_files(path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path, data: data.unlink(), r"weights\.bin is missing"),
        (lambda path, data: data.write_bytes(b""), r"weights\.bin is cut off"),
        (lambda path, data: data.write_bytes(bytes(100)), "has 100 bytes, but tensor 'w' ends"),
        (lambda path, data: data.write_bytes(b"version https://git-lfs.github"), "Git LFS"),
        (lambda path, data: edit(path, offset="-1"), "offset '-1'"),
        (lambda path, data: edit(path, length="7"), "takes 3 bytes"),
        (lambda path, data: edit(path, location=""), "not a file name"),
    ],
)
def test_bad_data_names_its_file(damage, message, tmp_path):
    _, path = saved(tmp_path)
    damage(path, tmp_path / "weights.bin")
    with pytest.raises(InputError, match=message):
        prepare_model(path, OPTIONS, tmp_path / "out.onnx")
    assert not list(tmp_path.glob("*out.onnx*"))
