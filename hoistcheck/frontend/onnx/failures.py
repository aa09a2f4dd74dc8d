"""Says in a model's own terms what IREE cannot compile.

Each op is located by its node's name, which the compiler prints as `loc("name")`.
"""

import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from hoistcheck.frontend.onnx import probing
from hoistcheck.frontend.onnx.probing import Node
from hoistcheck.support.compiler_messages import shorten
from hoistcheck.support.processes import Finished
from hoistcheck.support.text import printable

_STRING = r'"((?:[^"\\]|\\.)*)"'
_ERROR = re.compile(rf"error: (?:loc\([a-z(\[]*{_STRING}.*?\): )?(.*)")
_UNCONVERTED = re.compile(r"failed to legalize operation '(torch[\w.]*)'")
_SHARED = ("torch.constant.", "torch.vtensor.literal", "torch.prim.ListConstruct")
"""Many nodes may share one of these ops, so its location does not tell which node failed."""
_LONGEST_LINE = 20_000
"""A diagnostic can hold a whole weight."""
_ABOUT_THE_MODEL = re.compile(r"^<unknown>:0: error|^Stack dump|error: loc\(", re.MULTILINE)
"""A located error or a crash, as opposed to a complaint about a flag."""
_MOST_TO_COMPILE_AGAIN = 200
"""The search for a node that breaks code generation takes several whole compilations."""

_Failure = tuple[Node, str]


@dataclass(frozen=True)
class Refusal:
    """A part of a model that cannot be compiled."""

    subject: str
    """Such as `node 'head'`."""
    kind: str
    """The node's operator, or the tensor's type."""
    cause: str


def describe(refusals: Sequence[Refusal], dimensions: Sequence[str] = ()) -> str:
    """Returns a message with a line for each kind and cause. `dimensions` may be to blame."""
    groups: dict[tuple[str, str], list[str]] = {}
    for refusal in refusals:
        groups.setdefault((refusal.kind, refusal.cause), []).append(refusal.subject)
    lines = ["IREE cannot compile this model:"]
    for (kind, cause), (first, *others) in groups.items():
        more = f" and {len(others)} more" if others else ""
        lines.append(printable(f"  {kind}, in {first}{more}: {cause}"))
    return "\n".join([*lines, _advice(dimensions)])


def explain(imported: Path, stderr: str) -> str | None:
    """Names the nodes that make iree-compile fail or crash, if any do."""
    if not _ABOUT_THE_MODEL.search(stderr):
        return None
    nodes, dimensions = probing.read(imported)
    failures = list(_failures(imported, nodes, _located(nodes, stderr), whole=False))
    if not failures and len(nodes) <= _MOST_TO_COMPILE_AGAIN:
        failures = list(_failures(imported, nodes, None, whole=True))
    refusals = [Refusal(f"node {node.name!r}", node.operator, cause) for node, cause in failures]
    if not failures:
        return f"{shorten(stderr)}\n{_advice(dimensions)}" if dimensions else None
    is_dynamic = any("?" in each for node, _ in failures for each in node.inputs + node.outputs)
    return describe(refusals, dimensions if is_dynamic else ())


def _failures(
    imported: Path, nodes: Sequence[Node], failure: _Failure | None, *, whole: bool
) -> Iterator[_Failure]:
    """Yields a node that fails and why, cuts out all those of its operator, and looks again."""
    cut: set[int] = set()

    def attempt(*more: int) -> Finished:
        return probing.compile_without(imported, cut.union(more), whole=whole)

    while True:
        if failure is not None:
            yield failure
            cut.update(node.position for node in nodes if node.operator == failure[0].operator)
        left = [node for node in nodes if node.position not in cut]
        if not left or not (ended := attempt()).status:
            return
        failure = _located(left, ended.stderr.decode(errors="replace"))
        failure = failure or _first_to_fail(left, attempt, ended)


def _located(nodes: Sequence[Node], stderr: str) -> _Failure | None:
    errors = (_ERROR.search(line[:_LONGEST_LINE]) for line in stderr.splitlines())
    error = next(filter(None, errors), None)
    if error is None or not error[1]:
        return None
    name, unconverted = _unescape(error[1]), _UNCONVERTED.match(error[2])
    # The nodes that a repair makes of one all have its name.
    named = [node for node in nodes if node.name == name]
    if len(named) != 1 or (unconverted and unconverted[1].startswith(_SHARED)):
        return None
    if unconverted:
        return named[0], f"IREE lacks {_form(named[0])}"
    cause = error[2].partition(" that was explicitly marked illegal")[0]
    return named[0], f"IREE fails on {_form(named[0])} ({cause[:200].rstrip('.: ')})"


def _first_to_fail(
    nodes: Sequence[Node], attempt: Callable[..., Finished], ended: Finished
) -> _Failure:
    """Blames the last node of the shortest start of the model that fails. The whole has `ended`."""
    positions = sorted({node.position for node in nodes})
    works, fails = 0, len(positions)
    while fails - works > 1:
        middle = (works + fails) // 2
        if (part := attempt(*positions[middle:])).status:
            fails, ended = middle, part
        else:
            works = middle
    node = next(node for node in nodes if node.position == positions[fails - 1])
    return node, f"IREE {'lacks' if 0 < ended.status < 128 else 'crashes on'} {_form(node)}"


def _advice(dimensions: Sequence[str]) -> str:
    if not dimensions:
        return "Replace these, or export the model without them."
    flags = shlex.join(word for name in dimensions for word in ("--dim", f"{name}=N"))
    return printable(f"Dynamic sizes may be the cause. Fix them with {flags}.")


def _form(node: Node) -> str:
    return f"its form with inputs {', '.join(node.inputs[:6])}" if node.inputs else "this form"


def _unescape(text: str) -> str:
    """MLIR writes a quote, and each byte outside ASCII, as a backslash and two hex digits."""
    data = re.sub(
        rb"\\([0-9A-Fa-f]{2}|.)",
        lambda match: bytes.fromhex(match[1].decode()) if len(match[1]) == 2 else match[1],
        text.encode(errors="replace"),
    )
    return data.decode(errors="replace")
