"""Users' text: read from bytes, and made safe to print."""

import webencodings


def decode(data: bytes, errors: str = "strict") -> str:
    """Returns `data` as text: UTF-8, or what its byte order mark says."""
    return str(webencodings.decode(data, "utf-8", errors)[0])


def printable(text: str) -> str:
    """Returns `text` on one line, with control characters spelled out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
