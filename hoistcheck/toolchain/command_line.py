"""Reads a command line the way iree-compile does."""

import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from hoistcheck.support.errors import InputError
from hoistcheck.support.files import read_text

_DEEPEST_NESTING = 16
_MOST_WORDS = 100_000


def expand_response_files(words: Sequence[str]) -> list[str]:
    """Replaces each `@file` by the words in it. As in LLVM, one that does not exist stays."""
    expanded: list[str] = []
    pending = [(word, 0) for word in reversed(words)]
    while pending:
        word, depth = pending.pop()
        path = Path(word[1:])
        if not word.startswith("@") or not _is_readable(path):
            expanded.append(word)
        elif depth == _DEEPEST_NESTING or len(expanded) + len(pending) > _MOST_WORDS:
            raise InputError(f"{path} includes itself, or too many flags. Remove the loop.")
        elif not path.is_file() or path.stat().st_size:
            split = split_windows_words if sys.platform == "win32" else split_words
            inside = split(read_text(path, "flag file"))
            pending += [(each, depth + 1) for each in reversed(inside)]
    return expanded


def _is_readable(path: Path) -> bool:
    try:
        return path.exists() and not path.is_dir()
    except (OSError, ValueError):
        return False


def split_words(text: str) -> list[str]:
    """Splits as LLVM does, which unlike a shell takes a backslash as an escape in any quotes."""
    words, word, quote = [], "", ""
    characters = iter(text)
    for character in characters:
        if character == "\\":
            word += next(characters, "\\")
        elif character == quote:
            quote = ""
        elif not quote and character in "'\"":
            quote = character
        elif not quote and character in " \t\r\n":
            words.append(word)
            word = ""
        else:
            word += character
    return list(filter(None, [*words, word]))


def split_windows_words(text: str) -> list[str]:
    """Splits as LLVM does on Windows, where a backslash is plain unless it leads up to a quote."""
    words, word, quoted = [], "", False
    for piece in re.findall(r'\\*"+|\\+|.', text, re.DOTALL):
        if piece in (" ", "\t", "\r", "\n") and not quoted:
            words.append(word)
            word = ""
        elif not piece.endswith('"'):
            word += piece
        else:
            backslashes, escaped = divmod(piece.count("\\"), 2)
            word += "\\" * backslashes + '"' * escaped
            quotes = piece.count('"') - escaped
            while quotes:
                # Within quotes, two of them stand for one.
                is_pair = quoted and quotes > 1
                word += '"' * is_pair
                quoted, quotes = is_pair or not quoted, quotes - 1 - is_pair
    return list(filter(None, [*words, word]))


def join_values(words: Sequence[str], takes_value: Callable[[str], bool]) -> list[str]:
    """Makes one word of each `--flag value`. `takes_value` is asked only where it matters."""
    joined: list[str] = []
    for word in words:
        last = joined[-1] if joined else ""
        is_open = is_flag(last) and last != "--" and "=" not in last
        if is_open and not word.startswith("--") and takes_value(name_of(last)):
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


def name_of(flag: str) -> str:
    """Returns `a` for `--a=b` and `-a`."""
    return flag.lstrip("-").partition("=")[0]


def is_flag(word: str) -> bool:
    return word.startswith("-") and word != "-"
