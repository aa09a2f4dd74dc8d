"""A kernel as a `stream.executable`, which stock IREE compiles as it stands."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from jinja2 import Environment, PackageLoader, StrictUndefined

from hoistcheck.codegen.builder import Builder, Number, Value
from hoistcheck.expr.indices import Symbol
from hoistcheck.expr.terms import Argument, Buffer, PushConstant

GROUP = Value("%group")
"""The number of the workgroup that a kernel's body computes."""

_TEMPLATES = Environment(
    loader=PackageLoader(__package__),
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    autoescape=False,
)


def render(template: str, **values: object) -> str:
    return _TEMPLATES.get_template(f"{template}.mlir.jinja").render(values)


@dataclass(frozen=True)
class Executable:
    """An executable's text, and what a dispatch of it passes, in this order."""

    name: str
    text: str
    inputs: tuple[Buffer, ...]
    symbols: tuple[Symbol, ...]
    """These are the workload too."""
    arguments: tuple[Argument | PushConstant, ...]
    results: tuple[Buffer, ...]
    """Any after the first are scratch, which it writes and reads again."""


def make_executable(
    name: str, code: Builder, results: Sequence[Buffer], groups: Callable[[Builder], Number]
) -> Executable:
    """Wraps the ops of one workgroup. `groups` gives the number of workgroups."""
    signature = code.signature
    counting, sizing = Builder(signature), Builder(signature)
    count = counting.index(groups(counting))
    inputs = [each for each in signature.values if isinstance(each, Buffer) and each not in results]
    bindings = [
        (signature[each], sizing.index(sizing.size(each.size))) for each in (*inputs, *results)
    ]
    symbols = [each for each in signature.values if isinstance(each, Symbol)]
    arguments = [each for each in signature.values if isinstance(each, Argument | PushConstant)]
    text = render(
        "executable",
        name=name,
        workload=[signature[each] for each in symbols],
        arguments=[signature[each] for each in arguments],
        bindings=bindings,
        inputs=len(inputs),
        counting=counting,
        count=count,
        sizing=sizing,
        body=code,
    )
    # IREE links all executables into one, so unequal kernels need unequal names.
    unique = f"{name}_{hashlib.sha256(text.encode()).hexdigest()[:8]}"
    return Executable(
        unique,
        text.replace(f"@{name}", f"@{unique}"),
        tuple(inputs),
        tuple(symbols),
        tuple(arguments),
        tuple(results),
    )
