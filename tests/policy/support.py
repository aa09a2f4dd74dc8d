"""Made-up candidates, for decisions with no compiler."""

from dataclasses import replace

from hoistcheck import Candidate, Placement
from hoistcheck.analysis.records import Answers, Consumer, Offer, Reason, Root, Stock, Use


def made_up_use(consumer, *, rescales=True, panels=64, **facts):
    """A use on a CPU that can be fused, widened just in time or left to the compiler."""
    offers = (
        Offer("fused", rescales=rescales),
        Offer("just-in-time", panels=panels),
        Offer("compiler", drawback="it is slow"),
    )
    stored = Answers(offers[-1:])
    facts |= {"when_folded": stored, "when_loaded": stored}
    return Use(consumer, fusable=True, rescales=rescales, panels=panels, offers=offers, **facts)


MATMUL = made_up_use(Consumer.MATMUL, reuse=32, innermost=True, panels=512)
CONV = made_up_use(Consumer.CONV, reuse=196)


def weight(name, elements=100_000, use=MATMUL, **changes):
    """An i8 weight that is widened to f32."""
    candidate = Candidate(
        id=f"id-{name}",
        name=name,
        function="main",
        location="",
        source_type=f"{elements}xi8",
        result_type=f"{elements}xf32",
        element_type="i8",
        elements=elements,
        source_bytes=elements,
        result_bytes=4 * elements,
        net_bytes=3 * elements,
        compact_bytes=elements,
        widened=True,
        sources_die=True,
        cannot_fold=None,
        stock=Stock(Placement.FOLD, Reason.HOISTED, Reason.HOISTED, 3 * elements),
        roots=(Root(name, f"{elements}xi8", elements, name),),
        uses=(use,),
    )
    return replace(candidate, **changes)
