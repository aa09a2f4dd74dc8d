"""Parameter archives that the compiler reads or writes, as far as they bear on weights' names."""

from collections.abc import Callable, Iterator

from hoistcheck.artifacts.archives import Entry, read_archive
from hoistcheck.ir.constants import fingerprint, parameter_key
from hoistcheck.toolchain.flags import ARCHIVE_EXPORTS, ARCHIVE_IMPORT, Flags, scoped_path


def imported_names(flags: Flags) -> dict[str, tuple[str, ...]]:
    """Returns the key of each parameter that becomes a constant, by its content."""
    keys = flags.values(f"{ARCHIVE_IMPORT}-keys")
    largest = flags.number(f"{ARCHIVE_IMPORT}-maximum-size", 0)
    return {
        content: (key,)
        for value in flags.values(ARCHIVE_IMPORT)
        for _, key, content in _contents(value, lambda e: e.key in keys or e.length <= largest)
    }


def exported_keys(flags: Flags) -> dict[str, str]:
    """Returns the content of each constant that became a parameter, by that parameter."""
    values = (value for name in ARCHIVE_EXPORTS for value in flags.values(name))
    found = (entry for value in values for entry in _contents(value, lambda _: True))
    return {parameter_key(scope, key): content for scope, key, content in found}


def _contents(value: str, wanted: Callable[[Entry], bool]) -> Iterator[tuple[str, str, str]]:
    scope, path = scoped_path(value)
    if not path.is_file() or not path.stat().st_size:
        return
    with path.open("rb") as file:
        for entry in filter(wanted, read_archive(path).entries):
            if entry.offset is not None:
                file.seek(entry.offset)
                yield scope, entry.key, fingerprint(file.read(entry.length))
