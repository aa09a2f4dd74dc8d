"""Users' text, made safe to print."""


def printable(text: str) -> str:
    """Returns `text` on one line, with control characters spelled out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
