"""Small modules, compiled by the real compiler, and archives to go with them."""

import json
import struct
import subprocess
from functools import cache
from pathlib import Path

import numpy as np

from hoistcheck.artifacts.module import CompiledModule
from hoistcheck.runtime.options import RunOptions
from hoistcheck.toolchain.compiler import Compiler

LOCAL = "--iree-hal-target-device=local"
LLVM = (LOCAL, "--iree-hal-local-target-device-backends=llvm-cpu")
CPU = (*LLVM, "--iree-llvmcpu-target-cpu=generic")
VMVX = (LOCAL, "--iree-hal-local-target-device-backends=vmvx")
NOT_ZIP = "--iree-vm-emit-polyglot-zip=false"
WEIGHT = np.random.default_rng(0).integers(-128, 128, (64, 64), dtype=np.int8)


@cache
def compiled(source, *flags):
    command = [Compiler.find().path, "-", *flags]
    return subprocess.run(command, input=source.encode(), stdout=subprocess.PIPE, check=True).stdout


def build(folder, source, *flags, name="module.vmfb"):
    path = folder / name
    path.write_bytes(compiled(source, *(flags or CPU)))
    return path


def with_functions(*functions):
    """A module that has nothing but signatures."""
    return CompiledModule(Path("m.vmfb"), 0, 0, 0, (), functions, (), (), (), (), (), (), None)


def quick(**options):
    return RunOptions(**{"rounds": 1, "sample_seconds": 0} | options)


def assert_rows_add_up(measurement):
    assert all(row.file_bytes >= 0 for row in measurement.rows)
    assert sum(row.file_bytes for row in measurement.rows) == measurement.file_bytes
    if measurement.constants_bytes is not None:
        assert sum(row.memory_bytes for row in measurement.rows) == measurement.constants_bytes


def dense(array):
    return f'dense<"0x{array.tobytes().hex()}">'


def scaled_by(weight):
    """x times a 64x64 f32 constant."""
    return f"""
    func.func @main(%x: tensor<64x64xf32>) -> tensor<64x64xf32> {{
      %w = arith.constant {dense(weight)} : tensor<64x64xf32>
      %y = arith.mulf %x, %w : tensor<64x64xf32>
      return %y : tensor<64x64xf32>
    }}"""


SCALED = scaled_by(WEIGHT.astype(np.float32))


def widened_at_load(value, extra=""):
    """Makes a 16,384-byte global at load, from a 4,096-byte `value`."""
    return f"""
    util.global private @w = {value} : tensor<64x64xi8>
    util.global private @wide : tensor<64x64xf32>
    util.initializer {{
      %w = util.global.load @w : tensor<64x64xi8>
      %held = util.optimization_barrier %w : tensor<64x64xi8>
      %wide = arith.sitofp %held : tensor<64x64xi8> to tensor<64x64xf32>
      util.global.store %wide, @wide : tensor<64x64xf32>
      util.return
    }}
    func.func @main(%x: tensor<64x64xf32>) -> tensor<64x64xf32> {{
      %wide = util.global.load @wide : tensor<64x64xf32>
      %y = arith.mulf %x, %wide : tensor<64x64xf32>
      return %y : tensor<64x64xf32>
    }}
    {extra}"""


PARAMETER = '#flow.parameter.named<"model"::"w">'
PARAMETER_DIES = widened_at_load(PARAMETER)
PARAMETER_STAYS = widened_at_load(
    PARAMETER,
    """
    func.func @other(%x: tensor<64x64xi8>) -> tensor<64x64xi8> {
      %w = util.global.load @w : tensor<64x64xi8>
      %y = arith.addi %x, %w : tensor<64x64xi8>
      return %y : tensor<64x64xi8>
    }""",
)

TORCH = """
!ids = !torch.vtensor<[?,8],si64>
!half = !torch.vtensor<[2],f16>
func.func @forward(%ids: !ids, %unused: !torch.vtensor<[3],i1>, %h: !half) -> (!ids, !half) {
  %0 = torch.aten.mul.Tensor %ids, %ids : !ids, !ids -> !ids
  %1 = torch.aten.neg %h : !half -> !half
  return %0, %1 : !ids, !half
}"""

FAULTS = """
func.func @fine(%x: i32) -> i32 {
  return %x : i32
}
func.func @spins(%x: i32) -> i32 {
  %zero = arith.constant 0 : i32
  %y = scf.while (%i = %x) : (i32) -> i32 {
    %seen = util.optimization_barrier %i : i32
    %go = arith.cmpi ne, %seen, %zero : i32
    scf.condition(%go) %seen : i32
  } do {
  ^bb0(%i: i32):
    scf.yield %i : i32
  }
  return %y : i32
}
func.func @fails(%x: i32) -> i32 {
  %zero = arith.constant 0 : i32
  %ok = arith.cmpi eq, %x, %zero : i32
  cf.assert %ok, "x must be zero"
  return %x : i32
}
func.func @crashes(%table: tensor<4xf32>, %i: tensor<i64>) -> tensor<f32> {
  %empty = tensor.empty() : tensor<f32>
  %y = linalg.map ins(%i : tensor<i64>) outs(%empty : tensor<f32>) (%n: i64, %o: f32) {
    %far = arith.constant 60 : i64
    %shifted = arith.shli %n, %far : i64
    %at = arith.index_cast %shifted : i64 to index
    %v = tensor.extract %table[%at] : tensor<4xf32>
    linalg.yield %v : f32
  }
  return %y : tensor<f32>
}"""


def write_irpa(path, arrays, splats=()):
    import iree.runtime

    index = iree.runtime.ParameterIndex()
    for key, array in arrays.items():
        index.add_buffer(key, array)
    for key, length in splats:
        index.add_splat(key, np.array([3], np.int8), length)
    index.create_archive_file(str(path))
    return path


def write_safetensors(path, arrays):
    """The data starts 8 bytes past a 64-byte boundary, so the runtime cannot map it."""
    index, data = {"__metadata__": {"format": "pt"}}, b""
    for key, array in arrays.items():
        ends = [len(data), len(data) + array.nbytes]
        index[key] = {"dtype": "I8", "shape": array.shape, "data_offsets": ends}
        data += array.tobytes()
    path.write_bytes(struct.pack("<Q", 256) + json.dumps(index).encode().ljust(256) + data)
    return path


def write_gguf(path, arrays, code=0, block=(1, 4), alignment=32):
    """Writes arrays' bytes as vectors of one type, whose `block` is its elements and bytes."""

    def text(word):
        return struct.pack("<Q", len(word.encode())) + word.encode()

    index, data = b"GGUF" + struct.pack("<IQQ", 3, len(arrays), 3), b""
    index += text("tokens") + struct.pack("<IIQ", 9, 8, 2) + text("a") + text("größe")
    index += text("scores") + struct.pack("<IIQ2f", 9, 6, 2, 0, 1)
    index += text("general.alignment") + struct.pack("<II", 4, alignment)
    for key, array in arrays.items():
        elements = array.nbytes // block[1] * block[0]
        index += text(key) + struct.pack("<IQIQ", 1, elements, code, len(data))
        data += array.tobytes() + bytes(-array.nbytes % alignment)
    path.write_bytes(index + bytes(-len(index) % alignment) + data)
    return path
