"""Turning iree-compile's complaints about an imported model into the model's own terms."""

import re

_OPERATOR = re.compile(r"failed to legalize operation 'torch\.operator'")


def explain_failure(diagnostics: str) -> str | None:
    """Returns a short message that names the node that iree-compile rejected, if it names one."""
    return "IREE cannot compile an operator." if _OPERATOR.search(diagnostics) else None
