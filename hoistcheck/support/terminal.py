"""The one terminal renderer. Lines fit the terminal's width, or 80 columns in a pipe."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rich.cells import cell_len, chop_cells
from rich.console import Console
from rich.text import Text

from hoistcheck.support.text import printable

_BREAK = re.compile(r" (?!(?:[kMG]?B|bytes)\b)")
"""A space, unless it is between a number and its unit."""
_GAP = "  "
_LEAST_NAME = 11
_WIDEST_CELL = 18


@dataclass(frozen=True)
class Grid:
    """A table of text. The first column names each line."""

    head: tuple[str, ...]
    lines: tuple[tuple[str, ...], ...]
    words: frozenset[int] = frozenset()
    """The columns after the first that hold words, not numbers."""


class Screen:
    """Prints to stdout, where users' text is never read as markup."""

    def __init__(self) -> None:
        self._console = Console()
        self._width = max(self._console.width, 40) if self._console.is_terminal else 80

    def line(self, text: str = "", style: str = "") -> None:
        # Under NO_COLOR, rich would keep bold and dim.
        style = "" if self._console.no_color else style
        encoding = self._console.encoding
        text = text.encode(encoding, "backslashreplace").decode(encoding)
        self._console.print(Text(text.rstrip(), style), soft_wrap=True)

    def paragraph(self, text: str, style: str = "", *, indent: str = "", hang: str = "") -> None:
        if not text:
            return
        room, lines = max(self._width - max(len(indent), len(hang)), _LEAST_NAME), list[str]()
        for word in _BREAK.split(printable(text)):
            if lines and cell_len(f"{lines[-1]} {word}") <= room:
                lines[-1] += f" {word}"
            else:
                lines += chop_cells(word, room)
        for number, line in enumerate(lines):
            self.line((hang or indent if number else indent) + line, style)

    def command(self, words: Sequence[str]) -> None:
        """Prints a shell command that can be pasted, however many lines it takes."""
        for line in command_lines(words, self._width):
            self.line(line, "cyan")

    def grid(self, grid: Grid) -> None:
        """Prints a table, in several if its columns do not fit beside one another."""
        lines = [[printable(cell) for cell in line] for line in (grid.head, *grid.lines)]
        widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
        widths[1:] = [min(width, _WIDEST_CELL) for width in widths[1:]]
        columns = [n for n in range(1, len(widths)) if any(line[n] for line in lines[1:])]
        while True:
            room, shown = self._width, list[int]()
            while columns and room - widths[columns[0]] - 2 >= min(widths[0], _LEAST_NAME):
                room -= widths[columns[0]] + len(_GAP)
                shown.append(columns.pop(0))
            # A name is never cut, as it is needed whole for `explain` and for overrides.
            room = min(room, widths[0])
            for number, line in enumerate(lines):
                name, style = line[0], "" if number else "bold"
                if cell_len(name) > room:
                    for piece in chop_cells(name, self._width):
                        self.line(piece, style)
                    name = ""
                cells = (_fit(line[n], widths[n], left=n in grid.words) for n in shown)
                self.line(_GAP.join((_fit(name, room, left=True), *cells)), style)
            if not columns:
                return
            self.line()


def command_lines(words: Sequence[str], width: int) -> Iterator[str]:
    """Breaks a command with backslashes. A long word goes on at the very start of the next line."""
    line = " "
    for word in words:
        quoted = quote(word)
        if cell_len(f"{line} {quoted} \\") > width and line.strip():
            yield f"{line} \\"
            line = "   "
        line += " "
        while cell_len(f"{line}{quote(word)} \\") > width:
            size = len(word) - 1
            while size > 1 and cell_len(f"{line}{quote(word[:size])}\\") > width:
                size -= 1
            yield f"{line}{quote(word[:size])}\\"
            line, word = "", word[size:]
        line += quote(word)
    yield line


def quote(word: str) -> str:
    """Quotes a word for a shell, with control characters spelled out."""
    if word.isprintable():
        return shlex.quote(word)
    data = os.fsencode(word)
    spelled = (chr(b) if 32 <= b < 127 and b not in b"\\'" else f"\\x{b:02x}" for b in data)
    return f"$'{''.join(spelled)}'"


def _fit(text: str, width: int, *, left: bool) -> str:
    if cell_len(text) > width:
        text = "..." + chop_cells(text[::-1], width - 3)[0][::-1]
    padding = " " * (width - cell_len(text))
    return text + padding if left else padding + text
