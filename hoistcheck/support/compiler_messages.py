"""The compiler's messages, cut down to size: it can print a whole weight in one."""

import re

_LONGEST_LINE = 240
_MOST_LINES = 24
_LONGEST_PLACE = 100_000
_PLACE = re.compile(r".*?error:(?: loc\(.*?\): )?")
_STACK_FRAME = re.compile(r"\s*#?\d+ +(0x[0-9a-f]+|\S+ +0x[0-9a-f]{8})")


def clip_lines(text: str) -> list[str]:
    """Returns the lines of `text`, with the middle of each long one left out."""
    half = _LONGEST_LINE // 2
    return [
        line if len(line) <= _LONGEST_LINE else f"{line[:half]} [...] {line[-half:]}".rstrip()
        for line in text.splitlines()
    ]


def shorten(text: str) -> str:
    """Returns the start of a failure's output, from its first error on, without stack frames."""
    lines = [line for line in clip_lines(text) if line.strip() and not _STACK_FRAME.match(line)]
    first = next((number for number, line in enumerate(lines) if "error" in line), 0)
    kept = []
    for line in lines[first : first + _MOST_LINES]:
        if "note: see current operation" in line:
            break
        kept.append(line)
    if omitted := len(lines) - len(kept):
        kept.append(f"[{omitted} more lines]")
    return "\n".join(kept)


def places_of_errors(messages: str) -> str:
    """Returns the part of each error that says where it is."""
    found = (_PLACE.match(line[:_LONGEST_PLACE]) for line in messages.splitlines())
    return "".join(f"{each[0]}\n" for each in found if each)


def is_blamed(place: str, places: str) -> bool:
    """Is a name, or a file with its line and column, among the places of some errors?"""
    return bool(place) and (f'"{place}"' in places or (":" in place and f"{place}:" in places))
