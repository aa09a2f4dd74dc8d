"""Parameter archives that the compiler reads or writes, as far as they bear on weights' names."""

import mmap
from collections.abc import Iterator

from hoistcheck.analysis.constants import fingerprint, parameter_key
from hoistcheck.footprint.archives import read_archive
from hoistcheck.toolchain.flags import ARCHIVE_EXPORTS, ARCHIVE_IMPORT, Flags, scoped_path


def imported_names(flags: Flags) -> dict[str, tuple[str, ...]]:
    """Returns the key of each parameter that may become a constant, by its content."""
    found = (entry for value in flags.values(ARCHIVE_IMPORT) for entry in _contents(value))
    return {content: (key,) for _, key, content in found}


def exported_keys(flags: Flags) -> dict[str, str]:
    """Returns the content of each constant that became a parameter, by that parameter."""
    values = (value for name in ARCHIVE_EXPORTS for value in flags.values(name))
    found = (entry for value in values for entry in _contents(value))
    return {parameter_key(scope, key): content for scope, key, content in found}


def _contents(value: str) -> Iterator[tuple[str, str, str]]:
    scope, path = scoped_path(value)
    if not path.is_file() or not path.stat().st_size:
        return
    entries = read_archive(path).entries
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        for entry in entries:
            if entry.offset is not None:
                yield (
                    scope,
                    entry.key,
                    fingerprint(data[entry.offset : entry.offset + entry.length]),
                )
