"""Users' text: read from bytes, and made safe to print."""

import re
from collections.abc import Iterable

_MOST_LISTED = 8
_STRAY_BYTE = re.compile("[\udc80-\udcff]")


def decode(data: bytes, errors: str = "strict") -> str:
    """Returns `data` as text: UTF-8, or what its byte order mark says."""
    import webencodings  # A device that only calls modules does not have it.

    return str(webencodings.decode(data, "utf-8", errors)[0])


def encode(text: str) -> bytes:
    """Returns `text` as valid UTF-8."""
    return spell_stray_bytes(text).encode(errors="backslashreplace")


def spell_stray_bytes(text: str) -> str:
    r"""Writes as `\xe9` each byte of a file name that is not UTF-8, which Python keeps apart."""
    return _STRAY_BYTE.sub(lambda found: f"\\x{ord(found[0]) & 0xFF:02x}", text)


def printable(text: str) -> str:
    """Returns `text` on one line, with control characters spelled out."""
    text = spell_stray_bytes(text)
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def listed(names: Iterable[str], separator: str = ", ") -> str:
    """Returns the first few of some names."""
    names = list(names)
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return (separator.join(names[:_MOST_LISTED]) or "none") + more
