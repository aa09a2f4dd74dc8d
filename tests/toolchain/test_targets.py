"""The target, as the real compiler resolves it."""

import pytest

from hoistcheck.pipeline.workspace import open_workspace
from tests.programs import policy_file

ARM = ["--iree-llvmcpu-target-triple=aarch64-linux-gnu", "--iree-llvmcpu-target-cpu=cortex-a76"]
X86 = ["--iree-llvmcpu-target-triple=x86_64-linux-gnu", "--iree-llvmcpu-target-cpu=haswell"]


def target_of(text, flags, folder):
    model = folder / "model.mlir"
    model.write_text(text)
    with open_workspace(model, flags) as workspace:
        return workspace.target(workspace.with_target(workspace.flags))


@pytest.mark.parametrize(
    ("flags", "expected", "features"),
    [
        (X86, ("cpu", "x86_64"), {"avx2"}),
        (ARM, ("cpu", "aarch64"), {"dotprod"}),
        (["--iree-hal-local-target-device-backends=vmvx"], ("vmvx", ""), set()),
        (["--iree-hal-target-device=vulkan"], ("gpu", ""), set()),
    ],
)
def test_the_target_is_what_the_compiler_resolved(tmp_path, flags, expected, features):
    target = target_of("func.func @main() { return }", flags, tmp_path)
    assert (target.kind, target.architecture) == expected
    assert target.features & {"avx2", "avx512f", "dotprod"} == features


@pytest.mark.compiles
def test_a_module_may_name_its_own_device(tmp_path):
    text = 'module attributes {hal.device.targets = [#hal.device.alias<"local"> : !hal.device]} {}'
    flags = ["--iree-hal-local-target-device-backends=llvm-cpu", *ARM]
    assert target_of(text, flags, tmp_path).architecture == "aarch64"


def test_a_model_is_imported_for_the_target_that_its_policy_names(tmp_path, monkeypatch):
    def open_source(model, options, folder):
        raise LookupError(options.target.architecture)

    monkeypatch.setattr("hoistcheck.pipeline.workspace.open_source", open_source)
    policy = str(policy_file(tmp_path, f"flags = {ARM}"))
    with pytest.raises(LookupError, match="aarch64"), open_workspace("model.onnx", policy=policy):
        pass
