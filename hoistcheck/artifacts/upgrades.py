"""Adds to the functions of an earlier release's module what their interface did not yet say."""

import re
from dataclasses import replace

from hoistcheck.artifacts.records import Function

_WINDOW = re.compile(r"'([^']{1,200})' holds a sliding window\. Give it at least (\d{1,9}) ")


def upgrade(function: Function, bytecode: str) -> Function:
    """Release 0.1.0 gave the length of a window only in the message of its check."""
    if all(port.source_element or port.updated_by is None for port in function.inputs):
        return function
    windows = {name: int(length) for name, length in _WINDOW.findall(bytecode)}
    inputs = (replace(port, window=windows.get(port.name, port.window)) for port in function.inputs)
    return replace(function, inputs=tuple(inputs))
