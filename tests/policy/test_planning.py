"""Decisions on made-up candidates, with no compiler."""

from dataclasses import replace

import pytest

from hoistcheck import InputError, Placement, Rule, Verdict, load_policy
from hoistcheck.analysis.records import Analysis, Consumer, Reason, Root
from hoistcheck.policy.loading import policy_from_table
from hoistcheck.policy.planning import decide
from hoistcheck.toolchain.targets import TargetKind
from tests.policy.support import CONV, MATMUL, made_up_use, weight


def decisions(*candidates, policy=None, **table):
    policy = policy or policy_from_table({"version": 1, "extends": "compact"} | table, "p.toml")
    roots = tuple(root for candidate in candidates for root in candidate.roots)
    analysis = Analysis(
        candidates=candidates, roots=roots, target=TargetKind.CPU, threshold=1 << 20
    )
    return [entry.decision for entry in decide(analysis, policy)]


def placements(*candidates, **table):
    return [decision.placement for decision in decisions(*candidates, **table)]


def test_the_first_rule_with_an_opinion_decides_and_all_are_recorded():
    small, large = decisions(weight("small"), weight("large", 400_000))
    assert (small.rule, large.rule) == ("bit-extension", "size")
    assert [opinion.placement for opinion in large.opinions] == ["inline", "inline", None]


def test_a_growth_ratio_catches_what_a_threshold_misses():
    (found,) = decisions(weight("w"), extends="size-only", rules={"size": {"max-growth": 3.9}})
    assert (found.placement, found.reason) == ("inline", "grows-too-much")
    assert placements(weight("w"), extends="size-only", rules={"size": {"max-growth": 4}}) == [
        "fold"
    ]


def test_a_widened_value_that_costs_nothing_folds():
    assert placements(weight("slice", net_bytes=-5), weight("scale", 16)) == ["fold", "fold"]


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ({"name": "enc.*"}, "ab"),
        ({"name": ["enc.0", "dec[0]"]}, "ac"),
        ({"name": "alias"}, "c"),
        ({"id": "id-enc.1"}, "b"),
        ({"type": "uint8"}, "ab"),
        ({"type": "F16"}, "c"),
        ({"consumer": "Conv"}, "b"),
        ({"min-size": "800 kB"}, "b"),
        ({"max_size": 400_000, "name": "enc.*"}, "a"),
    ],
)
def test_an_override_matches_by_each_condition(condition, expected):
    half = weight(
        "dec[0]", element_type="f16", roots=(Root("dec[0]", "", 1, "k", False, ("alias",)),)
    )
    candidates = weight("enc.0"), weight("enc.1", 200_000, CONV), half
    found = placements(*candidates, override=[condition | {"placement": "load"}])
    assert (
        "".join(n for n, placement in zip("abc", found, strict=True) if placement == "load")
        == expected
    )


def test_the_first_override_wins_for_each_setting():
    overrides = [
        {"name": "a", "widen": "just-in-time"},
        {"name": ["a", "b"], "placement": "inline"},
        {"placement": "fold"},
    ]
    a, b, c = decisions(weight("a"), weight("b"), weight("c"), override=overrides)
    assert (a.widening[0].method, b.widening[0].method, c.placement) == (
        "just-in-time",
        "fused",
        "fold",
    )


def test_every_override_that_matches_nothing_is_reported():
    overrides = [{"name": "encodr", "placement": "fold"}, {"type": "i4", "placement": "fold"}]
    with pytest.raises(InputError, match=r"override 1 .*mean 'encoder'\?\np.toml: override 2 "):
        decisions(weight("encoder"), override=overrides)


def test_what_cannot_fold_is_loaded_with_that_reason():
    (found,) = decisions(weight("w", cannot_fold=Reason.UNSUPPORTED_TYPE), extends="unpacked")
    assert (found.placement, found.reason, found.net_bytes) == ("load", "unsupported-type", 400_000)


def test_a_budget_buys_the_most_time_for_each_byte():
    candidates = weight("fused"), weight("big", 300_000, CONV), weight("conv", 100_000, CONV)
    for allowance, expected in [
        (299_999, ["inline", "inline", "inline"]),
        (300_000, ["inline", "inline", "fold"]),
        (1_200_000, ["inline", "fold", "fold"]),
        (1_500_000, ["fold", "fold", "fold"]),
    ]:
        found = decisions(*candidates, rules={"budget": {"allowance": allowance}})
        assert [decision.placement for decision in found] == expected
        assert sum(decision.net_bytes for decision in found) <= allowance


def test_overrides_spend_the_budget_first_and_shared_sources_are_not_counted_on():
    rules, override = {"budget": {"allowance": 650_000}}, [{"name": "a", "placement": "fold"}]
    assert placements(weight("a"), weight("b"), rules=rules, override=override) == ["fold"] * 2
    shared = weight("b", sources_die=False)
    assert placements(weight("a"), shared, rules=rules, override=override) == ["fold", "inline"]


def test_a_cut_is_absorbed_when_all_that_is_made_from_it_folds():
    cut = weight("w", widened=False, uses=(), net_bytes=0, id="cut")
    head = weight("w", sources=("cut",))
    assert [d.absorbed for d in decisions(cut, head, extends="unpacked")] == [True, False]
    assert [d.absorbed for d in decisions(cut, head)] == [False, False]


@pytest.mark.parametrize(
    ("use", "method"),
    [
        (MATMUL, "fused"),
        (made_up_use(Consumer.MATMUL, reuse=196), "just-in-time"),
        (made_up_use(Consumer.MATMUL, reuse=4096, innermost=True, rescales=False), "just-in-time"),
        (CONV, "just-in-time"),
    ],
)
def test_the_cheapest_offer_is_taken_and_each_other_has_a_reason(use, method):
    (widening,) = decisions(weight("w", use=use))[0].widening
    assert widening.method == method
    reasons = {each.method: each.reason for each in widening.passed_over}
    assert reasons.pop("compiler") == "it is slow"
    assert [reason[:12] for reason in reasons.values()] == ["an estimated"]


def test_a_policy_can_replace_the_cost_models_constants():
    assert decisions(weight("w"), costs={"fused-ns": 1})[0].widening[0].method == "just-in-time"


def test_a_rule_from_python():
    class FoldHeads(Rule):
        name = "heads"

        def judge(self, candidate):
            return Verdict(Placement.FOLD, "is-a-head") if "head" in candidate.name else None

    compact = load_policy("compact")
    policy = replace(compact, rules=(FoldHeads(), *compact.rules))
    head, body = decisions(weight("head"), weight("body"), policy=policy)
    assert (head.placement, head.rule, head.reason) == ("fold", "heads", "is-a-head")
    assert body.rule == "bit-extension"
