"""Sizes and times, as people write them."""

import re
from decimal import Decimal

_PREFIXES = ("", "k", "m", "g", "t")
_UNITS = (
    {"": 1, "byte": 1, "bytes": 1}
    | {f"{prefix}b": 1000**power for power, prefix in enumerate(_PREFIXES)}
    | {f"{prefix}ib": 1024**power for power, prefix in enumerate(_PREFIXES) if prefix}
)
_SIZE = re.compile(r"([0-9]{1,19}(?:_[0-9]{1,19}){0,6}(?:\.[0-9]{1,19})?)\s*([a-z]*)")
_SECONDS = {"ns": 1e-9, "us": 1e-6, "\N{MICRO SIGN}s": 1e-6, "\N{GREEK SMALL LETTER MU}s": 1e-6}
_SECONDS |= {"ms": 1e-3, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
_DURATION = re.compile(r"([0-9]{1,12}\.?[0-9]{0,12}|\.[0-9]{1,12})\s*(\D*)")


def parse_size(value: object) -> int:
    """Returns the bytes in `4096`, `"1_000"`, `"24MB"` or `"1.5 MiB"`, or raises ValueError."""
    match = _SIZE.fullmatch(str(value).strip().lower())
    if not match or match[2] not in _UNITS:
        raise ValueError(
            f"{str(value)[:40]!r} is not a size. Write bytes, or a number with a unit, "
            "such as '24 MB' or '1.5 MiB'"
        )
    size = Decimal(match[1]) * _UNITS[match[2]]
    if _UNITS[match[2]] == 1 and size != int(size):
        raise ValueError(f"{value!r} is not a whole number of bytes. Add a unit, such as 'MB'")
    return int(size)


def parse_duration(text: str, default_unit: str = "") -> float:
    """Returns the seconds in `20ms` or `1.5 min`, or raises ValueError."""
    match = _DURATION.fullmatch(text.strip().lower())
    if not match or (unit := match[2] or default_unit) not in _SECONDS:
        raise ValueError(
            f"{text[:40]!r} is not a time. Write a number with a unit, such as 20ms, 1.5s or 10min"
        )
    return float(match[1]) * _SECONDS[unit]


def format_size(size: int, *, signed: bool = False) -> str:
    """Returns `992 B`, `16.9 kB` or `22.8 MB`."""
    sign = "-" if size < 0 else "+" if signed and size else ""
    size = abs(size)
    if size < 10_000:
        return f"{sign}{size:,} B"
    for unit, step in (("kB", 1e3), ("MB", 1e6)):
        if round(size / step, 1) < 1000:
            return f"{sign}{size / step:.1f} {unit}"
    return f"{sign}{size / 1e9:.2f} GB"


def format_seconds(seconds: float) -> str:
    """Returns `4.20 us`, `12.3 ms` or `1.50 s`."""
    for unit, scale in (("us", 1e6), ("ms", 1e3), ("s", 1)):
        value = seconds * scale
        if value < 999.5 or unit == "s":
            break
    return f"{value:.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f} {unit}"


def exact_size(size: int) -> str:
    """Returns `1 MiB`, `24 MB` or `2,464 bytes`, never rounded."""
    for unit in ("GiB", "GB", "MiB", "MB", "KiB", "kB"):
        if size and size % _UNITS[unit.lower()] == 0:
            return f"{size // _UNITS[unit.lower()]:,} {unit}"
    return f"{size:,} bytes"
