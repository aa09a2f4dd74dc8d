"""A limit on the nesting of MLIR text, whose parser recurses until the stack runs out."""

import re
from collections.abc import Iterable
from functools import partial
from itertools import accumulate
from pathlib import Path

from hoistcheck.support.errors import InputError

DEEPEST = 500
STRINGS_AND_COMMENTS = re.compile(rb'"[^"\\\n]*(?:\\.[^"\\\n]*)*"?|//[^\r\n]*')

_OTHERS = bytes(sorted(set(range(256)) - set(b"([{}])")))


def refuse_deep_nesting(path: Path, label: str) -> None:
    """Strings and comments are slow to tell from code, so only a second look leaves them out."""
    with path.open("rb") as file:
        if not _is_too_deep(iter(partial(file.read, 1 << 20), b"")):
            return
        file.seek(0)
        if _is_too_deep(STRINGS_AND_COMMENTS.sub(b"", line) for line in file):
            raise InputError(f"{label} nests brackets over {DEEPEST} deep, the limit. Flatten it.")


def _is_too_deep(pieces: Iterable[bytes]) -> bool:
    depth = 0
    for piece in pieces:
        steps = (1 if bracket in b"([{" else -1 for bracket in piece.translate(None, _OTHERS))
        depths = list(accumulate(steps, initial=depth))
        if max(depths) > DEEPEST:
            return True
        depth = depths[-1]
    return False
