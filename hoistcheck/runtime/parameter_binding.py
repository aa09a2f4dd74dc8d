"""How many bytes of parameters a module reads, and from which archives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from hoistcheck.artifacts.archives import Archive
from hoistcheck.artifacts.module import CompiledModule
from hoistcheck.artifacts.parameters import ParameterUse, used_bytes
from hoistcheck.artifacts.records import ArchiveFile, ParameterFile
from hoistcheck.calling.parameters import bind_archives, held_by, require_parameters
from hoistcheck.runtime.records import ArchiveUse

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
    read = cache(read)
    bound = bind_archives(module, files, read)
    archives = [(each.scope, read(Path(each.path))) for each in bound]
    held = held_by(bound)
    uses = module.parameters
    if uses is None:
        uses = tuple(ParameterUse(*name, 0, e.length, False) for name, (_, e) in held.items())
    if files or required:
        require_parameters(module, bound, "--parameters {}FILE")
    found = [(use, *held[use.scope, use.key]) for use in uses] if files else []
    return Supply(
        files=bound,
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
