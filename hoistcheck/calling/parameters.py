"""Matches the parameters that a module reads with the archives that the user gave."""

from collections.abc import Callable, Sequence
from pathlib import Path

from hoistcheck.artifacts.archives import Archive
from hoistcheck.artifacts.indexes import Entry
from hoistcheck.artifacts.module import CompiledModule
from hoistcheck.artifacts.parameters import ParameterUse
from hoistcheck.artifacts.records import ArchiveFile, ParameterFile
from hoistcheck.support.errors import InputError

Held = dict[tuple[str, str], tuple[int, Entry]]
"""By scope and key, the position of the archive that serves a parameter, and its entry there."""


def bind_archives(
    module: CompiledModule, files: Sequence[ParameterFile], read: Callable[[Path], Archive]
) -> tuple[ArchiveFile, ...]:
    """Reads each file's index. One without a scope serves the module's, if that has just one."""
    scopes = {use.scope for use in module.parameters or ()}
    default = scopes.pop() if len(scopes) == 1 else ""
    archives = ((file.scope or default, read(file.path)) for file in files)
    return tuple(ArchiveFile(str(a.path), a.format, scope, a.entries) for scope, a in archives)


def held_by(archives: Sequence[ArchiveFile]) -> Held:
    """Returns where each parameter is. The runtime takes the first entry with a key."""
    return {
        (archive.scope, entry.key): (index, entry)
        for index, archive in reversed(list(enumerate(archives)))
        for entry in reversed(archive.entries)
    }


def require_parameters(module: CompiledModule, archives: Sequence[ArchiveFile], way: str) -> None:
    """Refuses archives that lack what a module reads. `way` gives one, with `{}` for `SCOPE=`."""
    held = held_by(archives)
    for use in module.parameters or ():
        _, entry = held.get((use.scope, use.key), (0, None))
        if entry is None:
            lack = "none of the archives has it" if archives else "no archive was given"
            remedy = way.format(f"{use.scope}=" if use.scope else "")
            raise InputError(
                f"{module.name} reads the parameter {_name(use)!r}, and {lack}. Add `{remedy}`."
            )
        if entry.length < use.offset + use.length:
            raise InputError(
                f"{module.name} reads {use.offset + use.length:,} bytes of the parameter "
                f"{_name(use)!r}, which has {entry.length:,}. "
                "Give the archive that was made for this module."
            )


def _name(use: ParameterUse) -> str:
    return f"{use.scope}::{use.key}" if use.scope else use.key
