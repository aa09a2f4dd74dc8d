"""The message that names the parts of a model that cannot be compiled."""

from collections.abc import Sequence
from dataclasses import dataclass

from hoistcheck.support.text import printable


@dataclass(frozen=True)
class Refusal:
    """A part of a model that cannot be compiled."""

    subject: str
    """Such as `node 'head'`."""
    kind: str
    """The node's operator, or the tensor's type."""
    cause: str


def describe(refusals: Sequence[Refusal], advice: str = "") -> str:
    """Returns a message with a line for each kind and cause."""
    groups: dict[tuple[str, str], list[str]] = {}
    for refusal in refusals:
        groups.setdefault((refusal.kind, refusal.cause), []).append(refusal.subject)
    lines = ["IREE cannot compile this model:"]
    for (kind, cause), (first, *others) in groups.items():
        more = f" and {len(others)} more" if others else ""
        lines.append(printable(f"  {kind}, in {first}{more}: {cause}"))
    return "\n".join([*lines, advice or "Replace these, or export the model without them."])
