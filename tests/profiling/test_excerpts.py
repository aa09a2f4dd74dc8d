import re
import shlex
import subprocess

import numpy as np
import pytest

import hoistcheck
from hoistcheck.ir.constants import fingerprint
from hoistcheck.profiling.excerpts import write_excerpt
from hoistcheck.toolchain.compiler import Compiler
from tests.programs import Program, command
from tests.runtime.support import quick

SCALE = 0.0123456


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    p = Program("private_function")
    x = p.argument((4, 256))
    folded = p.matmul(x, p.dequantized(p.weight(256, 384, name="private.folded")))
    body = f"%f = arith.sitofp %a : i8 to f32\n%s = arith.constant {SCALE} : f32\n"
    body += "%r = arith.mulf %f, %s : f32"
    late = p.generic("ij->ij", [p.weight(256, 200, name="private.loaded")], "f32", body)
    table = p.weight(300, 256, name="private.tied", dtype=np.float32)
    rows = p.gather(table, p.argument((4,), "i32"))
    tied = p.matmul(rows, p.transpose(p.binary("mulf", table, p.scale(256))))
    large = p.matmul(x, p.dequantized(p.weight(256, 2048, name="private.large")))
    return p.save(tmp_path_factory.mktemp("model"), folded, p.matmul(x, late), tied, large)


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("name", "embedded", "load"),
    [("folded", 4096, 0), ("loaded", 1024, 4096), ("tied", 8192, 0)],
)
def test_a_reproducer_shows_the_fault_under_plain_iree_compile(
    model, tmp_path, capsys, name, embedded, load
):
    path = tmp_path / "a bug.mlir"
    status, out, _ = command(capsys, "explain", model, name, "--reproducer", path)
    assert (status, f"growth of private.{name}." in " ".join(out.split())) == (0, True)
    text = path.read_text()
    assert len(text) < 12_000
    assert not re.search(
        "private[._]|model.mlir|1.2345|loc", text.replace("local", "").replace("alloc", "")
    )
    assert not any(data in text.lower() for data in re.findall('"0x(.{32})', model.read_text()))

    words = shlex.split(re.search(r"//   iree-compile (.*)", text)[1])
    subprocess.run([Compiler.find(None).path, *words], cwd=tmp_path, check=True)
    found = hoistcheck.measure(tmp_path / "reproducer.vmfb", quick())
    assert (found.embedded_bytes, found.load_bytes) == (embedded, load)
    assert f"Expect {embedded + load:,} bytes of constants" in text


@pytest.mark.compiles
def test_no_reproducer_without_a_fault_or_over_the_model(model, tmp_path, capsys):
    status, _, error = command(capsys, "explain", model, "large", "--reproducer", tmp_path / "r")
    assert (status, "nothing to reproduce" in error, [*tmp_path.iterdir()]) == (2, True, [])
    assert command(capsys, "explain", model, "folded", "--reproducer", model)[0] == 2


def excerpt(folder, program, data, *results):
    return write_excerpt(program.save(folder, *results), fingerprint(data.tobytes()), shrink=True)


def test_shrinking_keeps_windows_and_the_products_of_a_reshape(tmp_path):
    p = Program()
    data = p.random.integers(-9, 9, (3, 3, 96, 128), np.int8)
    image = p.conv(p.argument((1, 58, 58, 96)), p.dequantized(p.constant(data)))
    text = excerpt(tmp_path, p, data, image)
    assert "tensor<1x58x58x32xf32>) -> tensor<1x56x56x32xf32>" in text

    p = Program()
    data = p.random.integers(-9, 9, (6, 64, 100), np.int8)
    weight = p.collapse(p.dequantized(p.constant(data)), [[0, 1], [2]])
    text = excerpt(tmp_path, p, data, p.matmul(p.argument(("?", 384)), weight))
    assert "tensor<6x32x32xf32> into tensor<192x32xf32>" in text
    assert excerpt(tmp_path, p, data + 1, weight) is None
