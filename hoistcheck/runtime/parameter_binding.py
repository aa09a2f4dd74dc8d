"""Matches the parameters that a module reads with the archives that the user gave."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from hoistcheck.artifacts.archives import Archive
from hoistcheck.artifacts.indexes import Entry
from hoistcheck.artifacts.module import CompiledModule
from hoistcheck.artifacts.parameters import ParameterUse, used_bytes
from hoistcheck.runtime.options import ParameterFile
from hoistcheck.runtime.records import ArchiveUse
from hoistcheck.runtime.requests import ArchiveFile
from hoistcheck.support.errors import InputError

MAPPING_ALIGNMENT = 64
"""The CPU drivers use data in place only if it is aligned to this. Otherwise they copy it."""


@dataclass(frozen=True)
class Supply:
    """A module's parameters, and where they come from."""

    files: tuple[ArchiveFile, ...]
    archives: tuple[ArchiveUse, ...]
    parameter_bytes: int | None
    copied_bytes: int
    """What the module reads into buffers of its own."""
    unmappable: frozenset[tuple[str, str]]
    """The scope and key of entries that it would map, but that the runtime has to copy."""


def find_supply(
    module: CompiledModule,
    files: Sequence[ParameterFile],
    read: Callable[[Path], Archive],
    *,
    required: bool,
) -> Supply:
    """Checks that `files` hold what `module` reads. Unless `required`, there may be no files."""
    archives = [(_scope(module, file), read(file.path)) for file in files]
    # The runtime takes the first entry with a key.
    held = {
        (scope, entry.key): (index, entry)
        for index, (scope, archive) in reversed(list(enumerate(archives)))
        for entry in reversed(archive.entries)
    }
    uses = module.parameters
    if uses is None:
        uses = tuple(ParameterUse(*name, 0, e.length, False) for name, (_, e) in held.items())
    if files or required:
        for use in uses:
            _check(module, use, held.get((use.scope, use.key), (0, None))[1], bool(files))
    found = [(use, *held[use.scope, use.key]) for use in uses] if files else []
    return Supply(
        files=tuple(ArchiveFile(str(a.path), a.format, scope, a.entries) for scope, a in archives),
        archives=tuple(
            ArchiveUse(
                str(archive.path),
                scope,
                archive.file_bytes,
                used_bytes(use for use, source, _ in found if source == index),
                archive.overhead_bytes,
                archive.padding_bytes,
            )
            for index, (scope, archive) in enumerate(archives)
        ),
        parameter_bytes=used_bytes(uses) if files or module.parameters is not None else None,
        copied_bytes=used_bytes(use for use in uses if use.copied),
        unmappable=frozenset(
            (use.scope, use.key)
            for use, _, entry in found
            if not use.copied and (entry.offset is None or entry.offset % MAPPING_ALIGNMENT)
        ),
    )


def _scope(module: CompiledModule, file: ParameterFile) -> str:
    """A file without a scope serves the module's, if it has just one."""
    scopes = {use.scope for use in module.parameters or ()}
    return scopes.pop() if not file.scope and len(scopes) == 1 else file.scope


def _check(module: CompiledModule, use: ParameterUse, entry: Entry | None, given: bool) -> None:
    name = f"{use.scope}::{use.key}" if use.scope else use.key
    if entry is None:
        flag = f"--parameters {use.scope}=FILE" if use.scope else "--parameters FILE"
        lack = "none of the archives has it" if given else "no archive was given"
        raise InputError(f"{module.name} reads the parameter {name!r}, and {lack}. Add `{flag}`.")
    if entry.length < use.offset + use.length:
        raise InputError(
            f"{module.name} reads {use.offset + use.length:,} bytes of the parameter {name!r}, "
            f"which has {entry.length:,}. Give the archive that was made for this module."
        )
