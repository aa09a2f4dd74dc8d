"""A method that fails costs one use that method, and the plan says so."""

import pytest

import hoistcheck
from hoistcheck import CheckError, ToolError
from hoistcheck.analysis.records import Offer
from hoistcheck.ir import builder, mlir
from hoistcheck.ir.types import element_of
from hoistcheck.methods import registry
from hoistcheck.methods.base import Match, Method
from hoistcheck.pipeline import retrying
from tests.programs import against_stock, layers, policy_file

pytestmark = pytest.mark.compiles


class Faulty(Method):
    """The cheapest method of all. For the weight named `bad`, it has a fault."""

    name = "faulty"

    def __init__(self, fault):
        self.fault = fault

    def match(self, site):
        return Match(Offer(self.name, narrow=self.fault == "a whole copy", own_loops=True), site)

    def cost(self, candidate, use, offer, costs):
        return -1

    def emit(self, choice, sources):
        site, fused = choice.found, registry.method_named("fused")
        if choice.candidate.name != "bad":
            fused.match(site).found(sources)
        elif self.fault == "a whole copy":
            site.read.redirect(sources.in_scratch(site.read.node))
        else:
            weight = sources.in_scratch(site.read.node)
            output = builder.empty(builder.sizes_of(weight), element_of(weight)), (0, 1)
            site.read.redirect(builder.generic([(weight, (0, 1))], output, 2, needs_a_gpu))


def needs_a_gpu(arguments):
    lane = builder.create("gpu.lane_id", mlir.IndexType.get())
    number = builder.create("arith.index_cast", mlir.IntegerType.get_signless(32), lane)
    return builder.arithmetic("add", arguments[0], builder.convert(number, arguments[0].type))


@pytest.fixture
def faulty(request):
    registry.METHODS.append(Faulty(request.param))
    yield request.param
    registry.METHODS.pop()


@pytest.mark.parametrize(
    ("faulty", "located", "reason"),
    [
        ("bad code", True, "could not generate code"),
        ("bad code", False, "could not generate code"),
        ("a whole copy", True, "writes the whole weight"),
    ],
    indirect=["faulty"],
)
def test_only_the_use_at_fault_loses_its_method(
    tmp_path, monkeypatch, caplog, faulty, located, reason
):
    monkeypatch.setattr(retrying, "_bisect" if located else "_named_in", lambda *_: [])
    plan, ours, _ = against_stock(layers(tmp_path, "a", "bad", "c"))
    a, bad, c = (entry.decision.widening[0] for entry in plan.entries)
    assert a.method == c.method == "faulty" != bad.method
    assert reason in {each.method: each.reason for each in bad.passed_over}["faulty"]
    assert "bad got another method than `faulty`" in caplog.text
    assert ours.load_bytes == 0


@pytest.mark.parametrize(
    ("faulty", "error"),
    [("bad code", ToolError), ("a whole copy", CheckError)],
    indirect=["faulty"],
)
def test_a_method_that_the_policy_asks_for_is_not_replaced(tmp_path, faulty, error):
    policy = policy_file(tmp_path, 'widen = "faulty"')
    with pytest.raises(error):
        hoistcheck.compile(layers(tmp_path, "bad"), tmp_path / "model.vmfb", policy)
    assert not (tmp_path / "model.vmfb").exists()
