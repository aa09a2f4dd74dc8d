"""Parameter archives that the compiler reads or writes."""

import hashlib
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from hoistcheck.artifacts.archives import read_archive
from hoistcheck.ir import constants, set_aside
from hoistcheck.ir.mlir import Operation
from hoistcheck.ir.stand_ins import brought_back
from hoistcheck.ir.walking import DISPATCHES, nested_ops, symbol_name
from hoistcheck.support.errors import ToolError
from hoistcheck.support.files import atomic_output, utf8_name
from hoistcheck.support.identities import fingerprint, parameter_key
from hoistcheck.toolchain.flags import ARCHIVE_IMPORT, EXPORT_MINIMUM, Flags, scoped_path

_HOLDERS = {"util.global": "initial_value", "flow.tensor.constant": "value"}
_MADE_UP = "__"
"""Starts each symbol that IREE or hoistcheck makes up."""


@dataclass(frozen=True)
class _Span:
    """A parameter's bytes in some file."""

    path: Path
    offset: int
    size: int

    def read(self) -> bytes:
        with self.path.open("rb") as file:
            file.seek(self.offset)
            return file.read(self.size)


def imported_names(flags: Flags) -> dict[str, tuple[str, ...]]:
    """Returns the key of each parameter that becomes a constant, by its content."""
    keys = flags.values(f"{ARCHIVE_IMPORT}-keys")
    largest = flags.number(f"{ARCHIVE_IMPORT}-maximum-size", 0)
    return {
        fingerprint(span.read()): (key,)
        for value in flags.values(ARCHIVE_IMPORT)
        for key, span in _spans(scoped_path(value)[1]).items()
        if key in keys or span.size <= largest
    }


def complete_export(module: Operation, flags: Flags) -> dict[str, str]:
    """Returns the identity that each exported parameter had as a constant, by that parameter.

    Where it can, it writes the archive again. That adds the weights which were set aside, and
    replaces each made-up key by one of the content, so that two modules can share an archive.
    """
    if not flags.export:
        return {}
    scope, path = scoped_path(flags.export)
    written = _spans(path)
    spans, identities = {}, {}
    for op in nested_ops(module, skip=DISPATCHES):
        if (label := _HOLDERS.get(op.name)) is None or label not in op.attributes:
            continue
        value = op.attributes[label]
        place, name = constants.place_of(value), constants.parameter_name(value)
        if place and place.size < flags.number(EXPORT_MINIMUM, 0):
            op.attributes[label] = brought_back(place, value.type)
            continue
        if place:
            key = symbol_name(op) if op.name == "util.global" else _MADE_UP
            span = _Span(set_aside.path_of(place), place.offset, place.size)
        elif name and name[0] == scope and name[1] in written:
            key, span = name[1], written[name[1]]
        else:
            continue
        data = span.read()
        if flags.owns_export and key.startswith(_MADE_UP):
            key = f"{_MADE_UP}{hashlib.sha256(data).hexdigest()[:32]}"
        if (scope, key) != name:
            op.attributes[label] = constants.parameter(scope, key, value.type)
        spans[key] = span
        identity = place.identity if place else fingerprint(data)
        identities[parameter_key(scope, key)] = identity
    if flags.owns_export and spans:
        _write_archive(spans, path)
    return identities


def add_to(path: Path, other: Path) -> None:
    """Gives an archive the entries of another that it lacks."""
    held, more = _spans(path), _spans(other)
    if more.keys() - held.keys():
        _write_archive(more | held, path)


def _spans(path: Path) -> dict[str, _Span]:
    if not path.is_file() or not path.stat().st_size:
        return {}
    entries = read_archive(path).entries
    return {e.key: _Span(path, e.offset, e.length) for e in entries if e.offset is not None}


def _write_archive(spans: dict[str, _Span], path: Path) -> None:
    """Keeps the splats that are there. The runtime copies file to file, a little at a time."""
    from iree._runtime.libs import _runtime

    with atomic_output(path) as draft, ExitStack() as stack:
        paths = {span.path for span in spans.values()}
        files = {each: stack.enter_context(each.open("rb")) for each in paths}
        handles = {each: _runtime.FileHandle.wrap_fd(f.fileno()) for each, f in files.items()}
        index = _runtime.ParameterIndex()
        old = _runtime.ParameterIndex()
        if path.is_file():
            old.load(stack.enter_context(utf8_name(path)), format="irpa", mmap=False)
        for key, entry in old.items():
            if entry.is_splat:
                index.add_splat(key, entry.splat_pattern, entry.length)
        for key, span in spans.items():
            index.add_from_file_handle(key, handles[span.path], span.size, offset=span.offset)
        try:
            draft.touch()
            index.create_archive_file(stack.enter_context(utf8_name(draft)))
        except (RuntimeError, ValueError) as error:
            raise ToolError(f"cannot write the archive {path.name}: {error}") from None
