"""The parameter archives of a report's builds, and the parameters in them."""

import logging
import mmap
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from hoistcheck.artifacts.archives import read_archive
from hoistcheck.artifacts.indexes import Entry
from hoistcheck.artifacts.module import CompiledModule
from hoistcheck.artifacts.parameters import by_parameter
from hoistcheck.pipeline.workspace import Workspace
from hoistcheck.policy.model import Policy
from hoistcheck.reporting.model.accounting import Parameter
from hoistcheck.runtime.options import ParameterFile
from hoistcheck.runtime.records import ArchiveUse
from hoistcheck.support.identities import fingerprint, parameter_key
from hoistcheck.toolchain.flags import (
    ARCHIVE_EXPORTS,
    ARCHIVE_IMPORT,
    ARCHIVE_OUTPUTS,
    Flags,
    scoped_path,
)

_log = logging.getLogger(__name__)


def with_own_archives(
    workspace: Workspace, policy: Policy, folder: Path
) -> tuple[Workspace, Policy]:
    """Sends the archives that a build would write to `folder`, so that no two builds share one."""

    def redirected(flags: Flags) -> Flags:
        for name in ARCHIVE_OUTPUTS:
            if value := flags.value(name):
                scope, path = scoped_path(value)
                _log.info("each build gets its own copy of %s, which is not written", path)
                (folder / name).mkdir(exist_ok=True)
                prefix = f"{scope}=" if scope else ""
                flags = flags.plus(f"--{name}={prefix}{folder / name / path.name}")
        return flags

    return (
        replace(workspace, flags=redirected(workspace.flags)),
        replace(policy, flags=redirected(Flags(policy.flags)).words),
    )


def own_archives(
    module: CompiledModule, flags: Flags, given: Sequence[ParameterFile]
) -> tuple[ParameterFile, ...]:
    """Returns the archives that a build wrote, and the imported ones that it still reads."""
    values = [value for name in ARCHIVE_EXPORTS for value in flags.values(name)]
    values += [] if given else flags.values(ARCHIVE_IMPORT)
    files = [ParameterFile(path, scope) for scope, path in map(scoped_path, values)]
    wanted = {(use.scope, use.key) for use in module.parameters or ()}
    return tuple(
        file
        for file in files
        if file.path.is_file()
        and file.path.stat().st_size
        and any((file.scope, entry.key) in wanted for entry in read_archive(file.path).entries)
    )


def list_parameters(
    module: CompiledModule, archives: Sequence[ArchiveUse], flags: Flags
) -> list[Parameter]:
    """Returns each entry of the archives, and each parameter that is read but in none of them."""
    exported = {scoped_path(v)[1] for name in ARCHIVE_EXPORTS for v in flags.values(name)}
    uses = {(each.scope, each.key): each.bytes for each in by_parameter(module.parameters or ())}
    found = []
    for archive in archives:
        path = Path(archive.path)
        for entry, size, content in _entries(path, hashed=path in exported):
            # The runtime takes the first entry with a key.
            used = uses.pop((archive.scope, entry.key), 0)
            used = entry.length if module.parameters is None else used
            keys = (*filter(None, [content]), parameter_key(archive.scope, entry.key))
            found.append(Parameter(entry.key, keys, used, size))
    for (scope, key), used in uses.items():
        found.append(Parameter(key, (parameter_key(scope, key),), used, 0))
    return found


def _entries(path: Path, *, hashed: bool) -> Iterator[tuple[Entry, int, str | None]]:
    """Yields each entry with the bytes of the file that no earlier one holds, and its content."""
    reached = 0
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        for entry in sorted(read_archive(path).entries, key=lambda entry: entry.offset or 0):
            if entry.offset is None:
                yield entry, 0, None
                continue
            end = entry.offset + entry.length
            content = fingerprint(data[entry.offset : end]) if hashed else None
            yield entry, max(0, end - max(entry.offset, reached)), content
            reached = max(reached, end)
