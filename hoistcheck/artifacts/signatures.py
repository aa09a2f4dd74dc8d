"""What an exported function takes and returns.

The calling convention tells scalars from references. The types that the function asserts on its
inputs are the authority on tensors. The source declaration, where there is one, adds names,
signedness, results, and inputs that are never looked at.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from hoistcheck.artifacts import elements
from hoistcheck.artifacts.bytecode import Argument, Call
from hoistcheck.artifacts.container import Export

_SCALARS = {"i": "i32", "I": "i64", "f": "f32", "F": "f64"}
_DECLARED = re.compile(r"(?:\(|, )%([^:]*): (tensor<(?:[^<>,]|<[^<>]*>)*|[^\s,)]+)")
_TENSOR = re.compile(r"tensor<((?:(?:\d{1,18}|\?)x)*)(.+)")
_ASYNC = "$async"
_MAX_RANK = 64


@dataclass(frozen=True)
class Port:
    """One input or result."""

    name: str
    kind: Literal["tensor", "scalar", "other"]
    element: str | None = None
    """The MLIR type of a scalar or of a tensor's elements; None if the module does not tell."""
    shape: tuple[int | None, ...] = ()
    """None stands for a dynamic size."""

    @property
    def type(self) -> str:
        """The type as iree-run-module spells it, such as `?x32xi64`."""
        sizes = ["?" if size is None else str(size) for size in self.shape]
        return "x".join([*sizes, self.element]) if self.element else self.kind


@dataclass(frozen=True)
class Function:
    """An exported function. An asynchronous one also takes two fences, which are not listed."""

    name: str
    inputs: tuple[Port, ...]
    results: tuple[Port, ...]
    asynchronous: bool


def read_functions(exports: Sequence[Export], calls: Sequence[Call]) -> tuple[Function, ...]:
    """Returns the functions that a user can call."""
    ordinals = {export.name: export.ordinal for export in exports}
    on_arguments: dict[int, list[Call]] = {}
    for call in calls:
        if isinstance(call.argument(0), Argument):
            on_arguments.setdefault(call.caller, []).append(call)
    return tuple(
        # A torch function only forwards its arguments to its asynchronous twin.
        _function(export, on_arguments.get(ordinals.get(export.name + _ASYNC, export.ordinal), []))
        for export in exports
        if export.name not in ("__init", "__deinit")
    )


def _function(export: Export, calls: Sequence[Call]) -> Function:
    takes, _, returns = export.convention[1:].replace("v", "").partition("_")
    before, _, after = export.declaration.partition(") -> ")
    asynchronous = takes.endswith("rr") and (
        export.name.endswith(_ASYNC) or export.declaration.startswith("async ")
    )
    inputs = _ports(takes[:-2] if asynchronous else takes, before, "input")
    for call in calls:
        subject = call.argument(0)
        if isinstance(subject, Argument) and subject.index < len(inputs):
            inputs[subject.index] = _refined(inputs[subject.index], call)
    return Function(
        export.name, tuple(inputs), tuple(_ports(returns, after, "output")), asynchronous
    )


def _ports(convention: str, declaration: str, stem: str) -> list[Port]:
    declared = _DECLARED.findall(declaration)
    if len(declared) != len(convention):
        declared = [(f"{stem}{index}", "!hal.buffer_view") for index in range(len(convention))]
    return [_port(code, *pair) for code, pair in zip(convention, declared, strict=True)]


def _port(code: str, name: str, declared: str) -> Port:
    if code in _SCALARS:
        return Port(name, "scalar", _SCALARS[code])
    if tensor := _TENSOR.fullmatch(declared):
        shape = tuple(None if size == "?" else int(size) for size in tensor[1].split("x")[:-1])
        return Port(name, "tensor", "i64" if tensor[2] == "index" else tensor[2], shape)
    return Port(name, "tensor" if declared == "!hal.buffer_view" else "other")


def _refined(port: Port, call: Call) -> Port:
    code, axis = call.argument(2), call.argument(1)
    if call.callee.endswith(".buffer_view.assert") and isinstance(code, int):
        element = elements.from_code(code)
        if port.element and port.element in (f"u{element}", f"s{element}"):
            element = port.element
        shape = tuple(size if isinstance(size, int) else None for size in call.arguments[4:])
        return Port(port.name, "tensor", element, shape)
    if call.callee.endswith(".buffer_view.dim") and isinstance(axis, int) and not port.element:
        return replace(port, shape=(None,) * max(len(port.shape), min(axis + 1, _MAX_RANK)))
    return port
