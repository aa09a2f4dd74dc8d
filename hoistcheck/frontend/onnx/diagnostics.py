"""Turning iree-compile's complaints about an imported model into the model's own terms.

Each op is located by its node's name, which the compiler prints as `loc("name")`.
"""

import re

from hoistcheck.support.text import printable

_STRING = r'"((?:[^"\\]|\\.)*)"'
_ERROR = re.compile(rf"error: loc\([a-z(\[]*{_STRING}.*?\): (.*)")
_OPERATOR = re.compile(r"failed to legalize operation 'torch\.operator'.*?\"onnx\.([^\"]+)\"(.*)")
_TENSOR = re.compile(r"!torch\.vtensor<(\[[^\]]*\]),(\w+)>")
_LONGEST_LINE = 20_000
"""A diagnostic can hold a whole weight."""


def explain_failure(diagnostics: str) -> str | None:
    """Returns a short message that names the node that iree-compile rejected, if it names one."""
    for line in diagnostics.splitlines():
        error = _ERROR.search(line[:_LONGEST_LINE])
        if error is None or not error[1]:
            continue
        node, operator = _unescape(error[1]), _OPERATOR.match(error[2])
        if operator is None:
            cause = error[2].partition(" that was explicitly marked illegal")[0]
            return printable(f"IREE cannot compile node {node!r}: {cause[:200].rstrip('.: ')}.")
        inputs = _TENSOR.findall(operator[2].partition(") ->")[0])
        given = ", ".join(element + shape for shape, element in inputs[:6])
        return printable(
            f"IREE cannot compile node {node!r}: it lacks the operator {_unescape(operator[1])}"
            f"{f', or its form with inputs {given}' if given else ''}. "
            "Replace the node, or export the model without that operator."
        )
    return None


def _unescape(text: str) -> str:
    """MLIR writes a quote, and each byte outside ASCII, as a backslash and two hex digits."""
    data = re.sub(
        rb"\\([0-9A-Fa-f]{2}|.)",
        lambda match: bytes.fromhex(match[1].decode()) if len(match[1]) == 2 else match[1],
        text.encode(errors="replace"),
    )
    return data.decode(errors="replace")
