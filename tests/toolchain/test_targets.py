"""The target, as the real compiler resolves it."""

import pytest

from hoistcheck.ir.mlir_io import opened, printed_devices
from hoistcheck.pipeline.workspace import open_workspace
from hoistcheck.toolchain.targets import target_of

pytestmark = pytest.mark.compiles

ARM = ["--iree-llvmcpu-target-triple=aarch64-linux-gnu", "--iree-llvmcpu-target-cpu=cortex-a76"]
X86 = ["--iree-llvmcpu-target-triple=x86_64-linux-gnu", "--iree-llvmcpu-target-cpu=haswell"]


@pytest.mark.parametrize(
    ("flags", "expected", "features"),
    [
        (X86, ("cpu", "x86_64", 32), {"avx2"}),
        (ARM, ("cpu", "aarch64", 16), {"dotprod"}),
        (["--iree-hal-local-target-device-backends=vmvx"], ("vmvx", "", 0), set()),
    ],
)
def test_the_target_is_what_the_compiler_resolved(tmp_path, flags, expected, features):
    model = tmp_path / "model.mlir"
    model.write_text("func.func @main() { return }")
    with open_workspace(model, flags) as workspace:
        flags = workspace.with_target(workspace.flags)
        with opened(workspace.lowered(flags)) as module:
            target = target_of(printed_devices(module), flags)
    assert (target.kind, target.architecture, target.vector_bytes) == expected
    assert target.features & {"avx2", "avx512f", "dotprod"} == features
