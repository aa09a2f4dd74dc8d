"""All that a .vmfb tells without being run: its code, constants, functions and targets.

A data segment is classed by the runtime call that receives it. One that no known call receives is
classed by its first bytes, as are all segments of a module whose bytecode cannot be decoded here.
"""

import mmap
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from hoistcheck.artifacts.bytecode import Call, Data, ForeignBytecodeError, read_calls
from hoistcheck.artifacts.container import Container, Span, open_container
from hoistcheck.artifacts.devices import Need, read_needs
from hoistcheck.artifacts.parameters import ParameterUse, read_uses
from hoistcheck.artifacts.records import Function, Row
from hoistcheck.artifacts.signatures import read_functions
from hoistcheck.artifacts.upgrades import upgrade
from hoistcheck.support.cpus import find_cpus

_Role = Literal["code", "mapped", "copied", "metadata"]

_TAKES_CONSTANTS = ("hal.allocator.import", "hal_inline.buffer.wrap")
_COPIES_CONSTANTS = ("hal.ex.file.from_memory", "hal_inline.buffer.allocate.initialized")
_EXECUTABLE_DATA_ARGUMENT = {"hal.executable.create": 3, "hal_loader.executable.load": 1}
_EXECUTABLE_MAGIC = (
    b"\x7fELF",
    b"PK\x03\x04",
    b"\xcf\xfa\xed\xfe",
    b"\0asm",
    b"MZ\x78\0",
    b"MZ\x90\0",
)
_FLATBUFFER_MAGIC = re.compile(
    rb"(?:.{4}){0,2}(?:IREE|(?:CDA|HIP|VKE|MTL|AMD|WGS)[\dL])", re.DOTALL
)
_FORMAT = re.compile(r"(?:embedded-elf|system-(?:elf|dll|dylib|wasm))-\w+|\w+-\w+-fb(?:-ptr)?")
_MAX_TEXT_BYTES = 4096


@dataclass(frozen=True)
class Segment:
    """Constant data: tensors packed one after another, each padded to the target's alignment."""

    offset: int
    length: int
    copied: bool
    """Whether the module always copies it at load, as it does a variable's initial value."""


@dataclass(frozen=True)
class CompiledModule:
    """The contents of a .vmfb."""

    path: Path
    file_bytes: int
    code_bytes: int
    """The VM's bytecode and the executables."""
    padding_bytes: int
    constants: tuple[Segment, ...]
    """In the order in which the module declares them."""
    functions: tuple[Function, ...]
    formats: tuple[str, ...]
    """The executable formats, such as `embedded-elf-x86_64`."""
    devices: tuple[str, ...]
    """The patterns of the HAL devices that it looks for, such as `local*`."""
    needs: tuple[Need, ...]
    """What each of its devices may be."""
    cpu_features: tuple[tuple[str, ...], ...]
    """For each CPU target, the features that it was compiled for."""
    dependencies: tuple[str, ...]
    parameters: tuple[ParameterUse, ...] | None
    """None if it reads parameters, but which cannot be told."""
    undecodable: str | None
    """Why the installed runtime cannot decode its bytecode, if it cannot."""
    label: str | None = None

    @property
    def name(self) -> str:
        """What messages call it."""
        return self.label or str(self.path)

    @property
    def entry_points(self) -> tuple[Function, ...]:
        """Its functions, without the asynchronous twins that torch gives them."""
        twins = {f"{function.name}$async" for function in self.functions}
        return tuple(function for function in self.functions if function.name not in twins)

    @property
    def embedded_bytes(self) -> int:
        return sum(segment.length for segment in self.constants)

    @property
    def metadata_bytes(self) -> int:
        return self.file_bytes - self.embedded_bytes - self.code_bytes - self.padding_bytes

    def rows(self, constants_bytes: int | None = None) -> tuple[Row, ...]:
        """Returns rows that add up to the file's size, and in memory to `constants_bytes`."""
        return (
            Row("[unattributed]", self.embedded_bytes, constants_bytes),
            Row("[code]", self.code_bytes, 0),
            Row("[metadata]", self.metadata_bytes, 0),
            Row("[padding]", self.padding_bytes, 0),
        )


def read_module(path: Path, *, quickly: bool = False) -> CompiledModule:
    """Reads a .vmfb, without reading its weights.

    `quickly` is for a caller that needs no sizes. The bytecode is then decoded only if nothing else
    tells the functions' types, or if the module reads parameters.
    """
    with open_container(path) as (data, container):
        calls, undecodable = [], None
        exports = (each for each in container.exports if each.name not in ("__init", "__deinit"))
        is_declared = all(export.declaration for export in exports)
        try:
            if not (quickly and is_declared) or "io_parameters" in container.dependencies:
                calls = read_calls(path, data, container)
        except ForeignBytecodeError as error:
            undecodable = str(error)
        return _describe(path, data, container, calls, undecodable)


def _describe(
    path: Path, data: mmap.mmap, container: Container, calls: list[Call], undecodable: str | None
) -> CompiledModule:
    spans = container.segments
    known = _roles_by_use(calls)
    roles = [known.get(index) or _role_by_content(data, span) for index, span in enumerate(spans)]
    by_role = list(zip(spans, roles, strict=True))
    texts = {
        index: data[span.offset : span.end].decode(errors="replace")
        for index, (span, role) in enumerate(by_role)
        if role == "metadata" and span.length <= _MAX_TEXT_BYTES
    }
    formats = _queried(calls, texts, "hal.executable.format")
    parameters = read_uses(calls, lambda index: data[spans[index].offset : spans[index].end])
    # The target is spelled out in the message for a device that is not found.
    messages = data[container.bytecode.offset : container.bytecode.end].decode("latin-1")
    needs, functions = read_needs(messages), read_functions(container.exports, calls, str(path))
    kinds = tuple(dict.fromkeys(f"{choice.kind}*" for need in needs for choice in need))
    return CompiledModule(
        path=path,
        file_bytes=len(data),
        code_bytes=container.bytecode.length + sum(s.length for s, r in by_role if r == "code"),
        padding_bytes=container.padding_bytes,
        constants=tuple(
            Segment(span.offset, span.length, role == "copied")
            for span, role in by_role
            if role in ("mapped", "copied")
        ),
        functions=tuple(upgrade(function, messages) for function in functions),
        formats=formats or tuple(dict.fromkeys(filter(_FORMAT.fullmatch, texts.values()))),
        devices=_queried(calls, texts, "hal.device.id") or kinds,
        cpu_features=tuple(cpu.enabled for cpu in find_cpus(messages)),
        needs=needs,
        dependencies=container.dependencies,
        parameters=None
        if undecodable and "io_parameters" in container.dependencies
        else parameters,
        undecodable=undecodable,
    )


def _roles_by_use(calls: Sequence[Call]) -> dict[int, _Role]:
    roles: dict[int, _Role] = {}
    for call in calls:
        for position, value in enumerate(call.arguments):
            if not isinstance(value, Data):
                continue
            if call.callee in _TAKES_CONSTANTS:
                roles[value.index] = "mapped"
            elif call.callee in _COPIES_CONSTANTS:
                if roles.get(value.index) != "mapped":
                    roles[value.index] = "copied"
            elif _EXECUTABLE_DATA_ARGUMENT.get(call.callee) == position:
                roles[value.index] = "code"
            elif call.callee.startswith(("hal.", "io_parameters.")):
                roles.setdefault(value.index, "metadata")
    return roles


def _role_by_content(data: mmap.mmap, span: Span) -> _Role:
    head = data[span.offset : min(span.end, span.offset + _MAX_TEXT_BYTES)]
    if head.startswith(_EXECUTABLE_MAGIC) or _FLATBUFFER_MAGIC.match(head):
        return "code"
    is_text = span.length < _MAX_TEXT_BYTES and head.isascii() and head.decode().isprintable()
    return "metadata" if is_text else "mapped"


def _queried(calls: Sequence[Call], texts: dict[int, str], category: str) -> tuple[str, ...]:
    """Returns the keys for which the module asks its devices about `category`."""
    keys = []
    for call in calls:
        if call.callee == "hal.device.query.i64":
            words = [texts.get(v.index, "") for v in call.arguments if isinstance(v, Data)]
            if words[:1] == [category]:
                keys += words[1:]
    return tuple(dict.fromkeys(keys))
