"""The seam: what each method answers, and a method that is defined here."""

import numpy as np
import pytest

import hoistcheck
from hoistcheck.analysis.records import Offer, Refusal
from hoistcheck.ir import builder
from hoistcheck.ir.types import element_of
from hoistcheck.methods import registry
from hoistcheck.methods.base import Match, Method
from tests.programs import Program, measured, policy_file

ARM = ["--iree-llvmcpu-target-triple=aarch64", "--iree-llvmcpu-target-cpu=cortex-a53"]
RISCV = ["--iree-llvmcpu-target-triple=riscv64", "--iree-llvmcpu-target-cpu=generic-rv64"]


class Doubled(Method):
    """Gives a matmul twice its weight, so that the result shows which method ran."""

    name = "doubled"

    def match(self, site):
        if not site.read.contraction:
            return Refusal(self.name, "it only serves matmuls")
        return Match(Offer(self.name, drawback="it is a toy"), site.read)

    def emit(self, choice, sources):
        weight = sources.inline(choice.found.node)
        result = builder.empty(builder.sizes_of(weight), element_of(weight))
        twice = builder.generic(
            [(weight, (0, 1))], (result, (0, 1)), 2, lambda a: builder.arithmetic("add", a[0], a[0])
        )
        choice.found.redirect(twice)


@pytest.fixture
def model(tmp_path):
    p = Program()
    weight = p.cast(p.constant(np.eye(32, dtype=np.int8)), "sitofp", "f32")
    x = p.argument((4, 32))
    rows = p.gather(p.dequantized(p.weight(32, 32)), p.argument((3,), "i32"))
    return p.save(tmp_path, x, p.matmul(x, weight), rows)


@pytest.fixture
def doubled():
    registry.METHODS.append(Doubled())
    yield
    registry.METHODS.pop()


@pytest.mark.compiles
def test_a_method_from_another_file_is_chosen_and_emitted(tmp_path, model, doubled):
    module = tmp_path / "model.vmfb"
    plan = hoistcheck.compile(model, module, policy_file(tmp_path, 'widen = "doubled"')).plan
    chosen = {w.consumer: w for entry in plan.entries for w in entry.decision.widening}
    assert chosen["matmul"].method == "doubled"
    assert Refusal("doubled", "it only serves matmuls") in chosen["gather"].passed_over
    x, y, _ = measured(module)[0].outputs
    assert x.any()
    np.testing.assert_array_equal(y, 2 * x)


def test_a_policy_names_only_registered_methods(tmp_path):
    with pytest.raises(hoistcheck.InputError, match=r"'doubled' is no method.* after-gather"):
        hoistcheck.load_policy(policy_file(tmp_path, 'widen = "doubled"'))


@pytest.mark.parametrize(
    ("flags", "method"),
    [
        (["--iree-hal-target-backends=llvm-cpu", *ARM], "packed"),
        (["--iree-hal-target-backends=llvm-cpu", *RISCV], "fused"),
        (
            [
                "--iree-hal-target-backends=llvm-cpu",
                "--iree-dispatch-creation-data-tiling",
                "--iree-opt-experimental-early-data-tiling=false",
            ],
            "just-in-time",
        ),
        (["--iree-hal-target-backends=vmvx"], "just-in-time"),
        (["--iree-hal-target-device=vulkan"], "compiler"),
    ],
)
def test_the_method_follows_consumer_and_target(model, flags, method):
    plan = hoistcheck.analyze(model, flags=flags, as_is=True)
    found = {w.consumer: w for entry in plan.entries for w in entry.decision.widening}
    assert (found["matmul"].method, found["gather"].method) == (method, "after-gather")
    named = {found["matmul"].method, *(each.method for each in found["matmul"].passed_over)}
    assert named == {each.name for each in registry.METHODS}
