"""Generated values for the inputs of a language model, which have to suit their roles."""

import numpy as np

from hoistcheck.artifacts.records import Port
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
