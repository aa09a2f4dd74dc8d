"""What follows from the methods of several uses together."""

from hoistcheck import load_policy
from hoistcheck.analysis.records import Analysis, Consumer, Offer, Use
from hoistcheck.policy.planning import decide
from hoistcheck.toolchain.targets import TargetKind
from tests.policy.support import weight


def decisions(*candidates):
    analysis = Analysis(candidates=candidates, roots=(), target=TargetKind.CPU, threshold=1 << 20)
    return [entry.decision for entry in decide(analysis, load_policy("compact"))]


def use_with(offer, reuse=32):
    return Use(Consumer.MATMUL, reuse=reuse, offers=(offer,))


def test_the_use_with_the_most_rows_sets_the_width_of_shared_panels():
    def kernel(shares, reuse, *tiles):
        return use_with(Offer("packed", repacks=True, shares=shares, tiles=tiles), reuse)

    uses = (
        kernel("a", 8, "8x3", "6x4"),
        kernel("a", 120, "6x4", "8x3"),
        kernel("b", 8, "8x3", "6x4"),
    )
    found = decisions(*(weight(f"w{n}", use=use) for n, use in enumerate(uses)))
    assert [each.widening[0].tile for each in found] == ["6x4", "6x4", "8x3"]


def test_a_source_is_stored_only_if_some_method_reads_it():
    cut = weight("cut", uses=(), widened=False, result_bytes=100_000, net_bytes=0)
    reads, skips = Offer("fused"), Offer("fused", skips=(cut.id,))

    def is_stored(*offers):
        made = (
            weight(f"w{n}", use=use_with(each), sources=(cut.id,)) for n, each in enumerate(offers)
        )
        return decisions(cut, *made)[0].stored

    assert (is_stored(reads), is_stored(skips, reads)) == (True, True)
    assert (is_stored(skips), is_stored(Offer("packed", repacks=True))) == (False, False)
