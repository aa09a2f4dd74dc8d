"""MLIR as people save it, and --dim on its inputs."""

import codecs

import numpy as np
import pytest

import hoistcheck
from hoistcheck.frontend.mlir import MlirFrontend
from hoistcheck.frontend.options import OnnxOptions
from hoistcheck.frontend.source import open_source
from hoistcheck.ir import mlir_io
from hoistcheck.ir.walking import children
from hoistcheck.support.errors import InputError
from tests.programs import Program, measured

FUNCTIONS = """
func.func @first(%a: tensor<?x?xf32> {iree.abi.name = "image"}, %b: tensor<?x3xi8>)
    -> tensor<?x?xf32> { return %a : tensor<?x?xf32> }
func.func @second(%a: !torch.vtensor<[?,?],f32>) -> !torch.vtensor<[?,?],f32> {
  return %a : !torch.vtensor<[?,?],f32>
}
func.func private @inner(%a: tensor<?x?x?xf32>) { return }
"""


def opened(folder, content, **dims):
    (folder / "model.mlir").write_bytes(content)
    return open_source(folder / "model.mlir", OnnxOptions(dims), folder)


@pytest.mark.parametrize(
    "start",
    [b"// \x1b[1m \x01\x00\n", b"// caf\xe9\n", b'#name = "\x07\xff"\n', b"// \x08" + b"x" * 9999],
)
@pytest.mark.parametrize("mark", [b"", codecs.BOM_UTF8])
def test_any_byte_in_a_comment_or_a_string_reaches_the_compiler(tmp_path, mark, start):
    content = start + FUNCTIONS.encode()
    source = opened(tmp_path, mark + content)
    assert isinstance(source.frontend, MlirFrontend)
    assert source.path.read_bytes() == content


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16(tmp_path, encoding):
    text = f"// \x01 模{FUNCTIONS}"
    assert opened(tmp_path, f"\ufeff{text}".encode(encoding)).path.read_bytes() == text.encode()


@pytest.mark.parametrize(
    ("dims", "expected"),
    [
        ({"batch": 2}, ["2x?xf32", "2x3xi8", "[2,?]"]),
        ({"0.1": 5}, ["?x5xf32", "?x3xi8", "[?,5]"]),
        ({"batch": 2, "1.0": 4, "image.1": 5}, ["2x5xf32", "4x3xi8", "[2,?]"]),
    ],
)
def test_dim_fixes_what_it_names_in_every_public_function(tmp_path, dims, expected):
    with mlir_io.opened(opened(tmp_path, FUNCTIONS.encode(), **dims).path) as module:
        bodies = (op.regions[0].blocks[0] for op in children(module))
        types = [str(argument.type) for body in bodies for argument in body.arguments]
    for found, sizes in zip(types, [*expected, "?x?x?"], strict=True):
        assert f"<{sizes}" in found


def test_an_unknown_dimension_gets_the_names_that_there_are(tmp_path):
    names = "'batch', 'image.0', 'image.1', '1.0', '0.0', '0.1'"
    with pytest.raises(InputError, match=f"has no dimension '1.1'. Its inputs have {names}."):
        opened(tmp_path, FUNCTIONS.encode(), **{"1.1": 3})


def test_a_function_that_is_also_called_is_refused(tmp_path):
    text = """func.func @f(%a: tensor<?xf32>) { return }
        func.func @g(%a: tensor<?xf32>) { call @f(%a) : (tensor<?xf32>) -> () return }"""
    with pytest.raises(InputError, match="a function that another one calls"):
        opened(tmp_path, text.encode(), batch=2)


@pytest.mark.compiles
def test_a_fixed_model_runs_at_its_size_and_keeps_its_weights_names(tmp_path):
    p = Program()
    weight = p.random.integers(-128, 128, (64, 64), np.int8)
    wide = p.cast(p.constant(weight), "sitofp", "f32")
    model = p.save(tmp_path, p.matmul(p.argument(("?", 64)), wide))
    build = hoistcheck.compile(model, tmp_path / "model.vmfb", onnx=OnnxOptions({"0.0": 3}))
    assert build.plan.entries[0].candidate.name.startswith("model.mlir:2:")
    assert measured(build.output)[0].outputs[0].shape == (3, 64)
