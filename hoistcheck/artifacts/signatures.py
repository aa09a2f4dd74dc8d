"""What an exported function takes and returns.

The calling convention tells scalars from references. The types that the function asserts on its
inputs are the authority on tensors. The source declaration, where there is one, adds names,
signedness, results, and inputs that are never looked at. A front end's interface adds the source
model's names for ports and dimensions, and its element types.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from hoistcheck.artifacts import elements
from hoistcheck.artifacts.bytecode import Argument, Call
from hoistcheck.artifacts.container import Export
from hoistcheck.artifacts.interface import Interface, PortInfo, read_interface
from hoistcheck.artifacts.records import Function, Port

_SCALARS = {"i": "i32", "I": "i64", "f": "f32", "F": "f64"}
_DECLARED = re.compile(r"(?:\(|, )%([^:]*): (tensor<(?:[^<>,]|<[^<>]*>)*|[^\s,)]+)")
_TENSOR = re.compile(r"tensor<((?:(?:\d{1,18}|\?)x)*)(.+)")
_INTERNAL = re.compile(r"[^:]*:(\d{1,9})")
"""How the disassembler names a function of the module itself: by its ordinal."""
_ASYNC = "$async"
_MAX_RANK = 64


def read_functions(
    exports: Sequence[Export], calls: Sequence[Call], label: str
) -> tuple[Function, ...]:
    """Returns the functions that a user can call, in the module that messages call `label`."""
    ordinals = {export.name: export.ordinal for export in exports}
    on_arguments: dict[int, list[Call]] = {}
    for call in calls:
        if isinstance(call.argument(0), Argument):
            on_arguments.setdefault(call.caller, []).append(call)
    texts = {each.name.removesuffix(_ASYNC): each.interface for each in exports if each.interface}
    functions = []
    for export in exports:
        if export.name in ("__init", "__deinit"):
            continue
        # A torch function only forwards its arguments to its asynchronous twin.
        ordinal = ordinals.get(export.name + _ASYNC, export.ordinal)
        function = _function(export, list(_calls_on_arguments(ordinal, on_arguments)))
        text = texts.get(export.name.removesuffix(_ASYNC))
        interface = read_interface(text, label) if text else None
        functions.append(_named(function, interface) if interface else function)
    return tuple(functions)


def _calls_on_arguments(ordinal: int, by_caller: Mapping[int, list[Call]]) -> Iterator[Call]:
    """Includes those of the functions that it calls, as one for several CPUs calls each build."""
    for call in by_caller.get(ordinal, []):
        yield call
        callee = _INTERNAL.fullmatch(call.callee)
        for inner in by_caller.get(int(callee[1]), []) if callee else ():
            subject, *rest = inner.arguments
            if isinstance(subject, Argument):
                yield replace(inner, arguments=(call.argument(subject.index), *rest))


def _named(function: Function, interface: Interface) -> Function:
    def described(ports: Sequence[Port], infos: Sequence[PortInfo]) -> tuple[Port, ...]:
        if len(ports) != len(infos):
            return tuple(ports)
        return tuple(map(_described, ports, infos))

    updates = {info.updates: index for index, info in enumerate(interface.outputs)}
    inputs = described(function.inputs, interface.inputs)
    if len(inputs) == len(interface.inputs):
        inputs = tuple(map(_sized, inputs, interface.inputs))
    return replace(
        function,
        inputs=tuple(replace(port, updated_by=updates.get(port.name)) for port in inputs),
        results=described(function.results, interface.outputs),
        max_context=interface.max_context,
        last_token=interface.last_token,
    )


def _described(port: Port, info: PortInfo) -> Port:
    source = elements.from_numpy_name(info.dtype or "")
    if port.kind == "tensor" and source and not port.element and info.shape is not None:
        port = replace(port, element=source, shape=info.shape)
    return replace(
        port,
        name=info.name,
        element=source if source == f"u{port.element}" else port.element,
        dims=info.dims if len(info.dims) == len(port.shape) else (),
        limit=info.limit,
        source_element=source,
        window=info.window,
    )


def _sized(port: Port, info: PortInfo) -> Port:
    """A size that a node of the model determines is known, though the function's type lacks it."""
    if info.shape is None or len(info.shape) != len(port.shape):
        return port
    sizes = zip(port.shape, info.shape, strict=True)
    return replace(port, shape=tuple(known if own is None else own for own, known in sizes))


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
