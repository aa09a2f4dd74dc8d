"""The calls that a module makes to IREE's runtime, with their arguments where these are known.

A .vmfb does not label its data segments, and one made from torch or ONNX has no signatures. Both
show in the calls: a weight is what `hal.allocator.import` is given, and an input's type is what
`hal.buffer_view.assert` expects. The instruction set changes between releases, so the runtime's
own disassembler decodes it, and this module only follows constants through the registers.
"""

import mmap
import re
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from hoistcheck.artifacts.container import Container, damaged, write_skeleton
from hoistcheck.artifacts.runtime_tools import complaint, find_tool
from hoistcheck.support import processes

_TIME_LIMIT = 120
_REGISTER = re.compile(r"%([a-zA-Z]\d+)")
_INSTRUCTION = re.compile(r"  (?:(%[^=@]*) = )?(vm\.[\w.]+)(.*)")
_CALL = re.compile(r" @([^\s(]+)[^(]*\(([^)]*)\)")
_BRANCH = re.compile(r"\^(bb\d+)(?:\(([^)]*)\))?")
_MOVE = re.compile(r"%(\w+)[:\d]*->%(\w+)")
_FOREIGN = re.compile(r"version mismatch|features|no type registered", re.IGNORECASE)


@dataclass(frozen=True)
class Data:
    """A reference to a data segment."""

    index: int


@dataclass(frozen=True)
class Argument:
    """One of the calling function's own arguments."""

    index: int


@dataclass(frozen=True)
class Null:
    """The null reference."""


Value = int | Data | Argument | Null | None
"""What a register holds. None is a value computed at run time."""


@dataclass(frozen=True)
class Call:
    """A call, in the function with the ordinal `caller`."""

    caller: int
    callee: str
    arguments: tuple[Value, ...]

    def argument(self, index: int) -> Value:
        return self.arguments[index] if index < len(self.arguments) else None


class ForeignBytecodeError(Exception):
    """The module may be sound, but the installed runtime cannot decode it."""


def read_calls(path: Path, data: mmap.mmap, container: Container) -> list[Call]:
    """Returns every call in a module."""
    functions = _disassemble(path, data, container).split("\nvm.func ")[1:]
    return [call for ordinal, text in enumerate(functions) for call in _calls(ordinal, text)]


def _disassemble(path: Path, data: mmap.mmap, container: Container) -> str:
    # The tool prints every segment in hex, so it gets a copy without them.
    command = [str(find_tool("iree-dump-module")), "--output=disassembly"]
    if sys.platform == "win32":
        with tempfile.TemporaryDirectory() as folder:
            with Path(folder, "skeleton").open("wb") as named:
                write_skeleton(data, container, named)
            result = processes.run([*command, named.name], _TIME_LIMIT)
    else:
        # The copy has no name, so that nothing is left behind if this process is killed.
        with tempfile.TemporaryFile() as skeleton:
            write_skeleton(data, container, skeleton)
            skeleton.seek(0)
            result = processes.run([*command, "/dev/stdin"], _TIME_LIMIT, stdin=skeleton)
    if result.status == 0:
        return result.text
    cause = complaint(result.stderr.decode(errors="replace"))
    if _FOREIGN.search(cause):
        raise ForeignBytecodeError(cause)
    raise damaged(path, cause or f"IREE's disassembler {result.ending}")


def _calls(ordinal: int, text: str) -> Iterator[Call]:
    """Visits each block once. The code was in SSA form, so any path gives the same constants."""
    header, *parts = re.split(r"^\^(bb\d+).*$", text, flags=re.MULTILINE)
    blocks = dict(zip(parts[::2], parts[1::2], strict=True))
    entry: dict[str, Value] = {name: Argument(i) for i, name in enumerate(_registers(header))}
    pending = [("bb0", entry)]
    while pending:
        label, registers = pending.pop()
        for line in blocks.pop(label, "").split("\n"):
            match = _INSTRUCTION.match(line)
            if not match:
                continue
            results, op, rest = match[1] or "", match[2], match[3].partition('"')[0]
            if op.startswith("vm.call") and (call := _CALL.match(rest)):
                yield Call(ordinal, call[1], tuple(map(registers.get, _registers(call[2]))))
            for name in _registers(results):
                registers[name] = _value(op, rest, registers)
            if "^" in rest:
                for target, operands in _BRANCH.findall(rest):
                    if target in blocks:
                        pending.append((target, _after_branch(registers, operands)))


def _registers(text: str) -> list[str]:
    return [name.lower() for name in _REGISTER.findall(text)]


def _value(op: str, operands: str, registers: dict[str, Value]) -> Value:
    number = re.match(r" (-?\d+)", operands)
    if op in ("vm.const.i32.zero", "vm.const.i64.zero"):
        return 0
    if op == "vm.const.ref.zero":
        return Null()
    if op in ("vm.const.i32", "vm.const.i64") and number:
        return int(number[1])
    if op == "vm.const.ref.rodata" and number:
        return Data(int(number[1]))
    if op.startswith(("vm.assign.", "vm.cast.")) and "ref" in op:
        return next(map(registers.get, _registers(operands)), None)
    return None


def _after_branch(registers: dict[str, Value], operands: str) -> dict[str, Value]:
    """A block's integer arguments may differ by path, so only references are carried along."""
    after = registers | dict.fromkeys(() if "->" in operands else _registers(operands))
    for source, target in _MOVE.findall(operands):
        value = after.get(source.lower())
        after[target.lower()] = None if isinstance(value, int) else value
    return after
