"""The executable around a kernel."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import jinja2

from hoistcheck.gpu.code import Code, Index
from hoistcheck.gpu.scalars import Scalars
from hoistcheck.ir import builder, mlir
from hoistcheck.ir.mlir import Operation, Value
from hoistcheck.ir.walking import children
from hoistcheck.toolchain.targets import Gpu

BINDING = "!stream.binding"
PREFIX = "hoistcheck_gpu_"
"""Starts the name of each executable."""

_ROW = 65535
_TEMPLATE = Path(__file__).with_name("templates") / "executable.mlir.jinja"


@dataclass(frozen=True)
class Function:
    """A kernel that is being written."""

    scalars: Scalars
    arguments: list[Value]
    workgroup: Index
    """It may lie past the last one that was asked for."""
    thread: Index


@contextmanager
def writing(
    module: Operation, gpu: Gpu, symbol: str, types: Sequence[str], threads: int
) -> Iterator[Function]:
    """Adds an executable whose kernel holds the ops that the block creates, unless that fails."""
    text = _template().render(symbol=symbol, types=types, threads=threads, row=_ROW)
    parsed = mlir.Module.parse(text)
    (executable,) = children(parsed.operation)
    (function,) = children(children(executable)[1])
    *ids, end = children(function)
    code = Code()
    x, y, thread = (code.index(each.result) for each in ids)
    with mlir.InsertionPoint(end):
        arguments = list(function.regions[0].blocks[0].arguments)
        yield Function(Scalars(code, gpu), arguments, y * _ROW + x, thread)
    with mlir.InsertionPoint.at_block_begin(module.regions[0].blocks[0]):
        builder.clone(executable, {})


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(undefined=jinja2.StrictUndefined)
    return environment.from_string(_TEMPLATE.read_text("utf-8"))
