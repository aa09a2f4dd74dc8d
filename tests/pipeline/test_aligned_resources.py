"""LLVM reads a small file into memory that is aligned to 16 bytes only."""

import numpy as np
import pytest

import hoistcheck

SOURCE = """
func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> {
  %w = arith.constant dense_resource<w> : tensor<2xf32>
  %y = arith.addf %x, %w : tensor<2xf32>
  return %y : tensor<2xf32>
}
{-# dialect_resources: { builtin: { w: "0x000100000000803F00000040" } } #-}
"""


@pytest.mark.compiles
def test_a_small_model_may_align_a_resource_to_256_bytes(tmp_path):
    (tmp_path / "model.mlir").write_text(SOURCE)
    hoistcheck.compile(tmp_path / "model.mlir", tmp_path / "model.vmfb")
    (found,) = hoistcheck.load(tmp_path / "model.vmfb").run([np.array([10, 20], np.float32)])
    assert found.tolist() == [11, 22]
