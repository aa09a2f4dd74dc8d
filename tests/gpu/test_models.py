"""Imported models on Vulkan, held to their own runtimes."""

import re

import pytest

import hoistcheck
from tests.frontend.onnx.support import Net
from tests.generators import running
from tests.generators.cases import Tolerance
from tests.generators.catalog import case
from tests.gpu.support import VULKAN, require_vulkan
from tests.runtime.support import quick

pytestmark = pytest.mark.compiles

CASES = [
    ("onnx/MatMulInteger", 0),
    ("onnx/com.microsoft.MatMulNBits", 0),
    ("onnx/Mod", 0),
    ("onnx/Mod", 4),
    ("onnx/Scatter", 5),
    ("tflite/FULLY_CONNECTED", 2),
]


def test_generated_cases_are_right(tmp_path):
    require_vulkan()
    cases = [case(*each) for each in CASES]
    cases[-1].tolerance = Tolerance(steps=1, share=0.01)  # Cutting off a fraction is not rounding.
    outcomes = running.run(cases, tmp_path, VULKAN, "vulkan")
    assert dict(zip(CASES, outcomes, strict=True)) == dict.fromkeys(CASES, ("right", ""))


def test_compile_verifies_and_report_compares(tmp_path):
    require_vulkan()
    net = Net()
    weight = net.op("DequantizeLinear", net.weight("s8", (32, 48)), net.scale((48,)))
    net.output(net.op("MatMul", net.input("f32", (16, 32)), weight))
    model = net.save(tmp_path)
    assert hoistcheck.compile(model, tmp_path / "out", flags=VULKAN).verification.verified
    stock, ours = hoistcheck.report(model, flags=VULKAN, options=quick()).builds
    assert (stock.driver, ours.driver) == ("vulkan", "vulkan")
    assert [(each.reference, each.passed) for each in ours.outputs] == [("stock", True)]


def test_a_module_for_another_gpu_is_written_and_not_run(tmp_path):
    """Its subgroups have 32 threads, and it needs AMD's matrix instructions."""
    require_vulkan()
    net, output = Net(), tmp_path / "out"
    net.output(net.op("MatMul", net.input("f16", (64, 64)), net.weight("f16", (64, 64))))
    flags = *VULKAN, "--iree-vulkan-target=rdna3"
    verification = hoistcheck.compile(net.save(tmp_path), output, flags=flags).verification
    if verification.verified:
        pytest.skip("this machine has such a GPU")
    assert re.match("not verified: this machine's device cannot load it: .", verification.summary)
    (note,) = hoistcheck.measure(output, quick()).notes
    assert note.startswith("It was not run, because this machine's device cannot load it")
