"""Strings as MLIR prints them.

A name may be any bytes, and the bindings abort on one that is not UTF-8. The printed form escapes
such bytes, so names are read from that.
"""

import re

STRING = r'"(?:[^"\\]|\\.)*"'

_ESCAPE = re.compile(rb"\\([0-9A-F]{2}|\\)")


def unquoted(text: str) -> str:
    """Returns a printed string or bare name. A byte that is not UTF-8 is given as `\\xe9`."""
    inside = text[1:-1] if text.startswith('"') else text
    data = _ESCAPE.sub(_unescaped, inside.encode())
    return data.decode(errors="backslashreplace")


def first_string(printable: object) -> str:
    """Returns the first string in the printed form of a location or an attribute."""
    match = re.search(STRING, str(printable))
    return unquoted(match[0]) if match else ""


def _unescaped(match: re.Match[bytes]) -> bytes:
    return match[1] if match[1] == b"\\" else bytes.fromhex(match[1].decode())
