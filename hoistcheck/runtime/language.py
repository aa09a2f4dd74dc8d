"""A language model's generated inputs, and how a module's ports differ from its source's."""

from collections.abc import Sequence

import numpy as np

from hoistcheck.artifacts.records import Function, Port
from hoistcheck.calling import roles
from hoistcheck.calling.roles import Role
from hoistcheck.calling.tensors import Array


def valid_values(
    port: Port, shape: tuple[int, ...], context: int, random: np.random.Generator
) -> Array | None:
    """Returns values that suit an input's role, or None if any will do."""
    role = roles.role_of(port)
    if role is not Role.CACHE:
        return roles.derived_values(role, port, shape, context, max(shape, default=0))
    values = random.random(shape, np.float32)
    np.moveaxis(values, roles.context_axis(port), 0)[context:] = 0
    return values


def source_inputs(function: Function, arrays: Sequence[Array], context: int) -> list[Array]:
    """The source's cache grows with each call, where one in place has room that is still zero."""
    return [
        array.take(range(context), roles.context_axis(port)) if _grows(function, port) else array
        for array, port in zip(arrays, function.inputs, strict=True)
    ]


def as_results(
    function: Function, shapes: Sequence[tuple[int, ...]], outputs: Sequence[Array]
) -> list[Array]:
    """Returns the source's outputs as a module gives them, whose inputs have these shapes."""
    results = list(outputs)
    for port, shape in zip(function.inputs, shapes, strict=True):
        if _grows(function, port) and port.updated_by is not None:
            grown = results[port.updated_by]
            room = zip(shape, grown.shape, strict=True)
            results[port.updated_by] = np.pad(grown, [(0, max(a - b, 0)) for a, b in room])
    if function.last_token:
        position = [port.name for port in function.results].index("logits")
        results[position] = results[position][:, -1:]
    return results


def _grows(function: Function, port: Port) -> bool:
    return bool(function.max_context) and roles.role_of(port) is Role.CACHE and not port.window
