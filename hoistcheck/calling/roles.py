"""The inputs of a language model, known by the names that exporters give them.

Their sizes and values depend on each other. A call has some new tokens, and a context of earlier
ones in its key/value cache. The mask covers both, and the positions go on from the context. The
decoder of an encoder-decoder model also reads the encoder's output, or a cache made of it.
"""

import re
from enum import Enum, auto
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hoistcheck.artifacts.records import Port


class Role(Enum):
    """What an input is to a language model."""

    TOKENS = auto()
    EMBEDDINGS = auto()
    MASK = auto()
    POSITIONS = auto()
    CACHE = auto()
    HAS_CONTEXT = auto()
    """Chooses the branch of a merged decoder that reads its caches."""
    ENCODER_STATES = auto()
    ENCODER_MASK = auto()
    CROSS_CACHE = auto()
    """The keys or values of the encoder's output, which the first call makes and the rest read."""


ENCODER_ROLES = (Role.ENCODER_STATES, Role.ENCODER_MASK, Role.CROSS_CACHE)

_CACHE = r"(past|(key|value|kv?|v)_cache).*"
_ROLES = (
    # A name, and the ranks that it can have. The first that fits counts.
    (Role.TOKENS, r"(decoder_)?input_ids|token_ids|tokens", (1, 2)),
    (Role.EMBEDDINGS, r"inputs?_embeds", (3,)),
    (Role.MASK, r"(decoder_)?attention_mask", (2, 4)),
    (Role.POSITIONS, r"position_ids|cache_position|input_pos", (1, 2, 3)),
    (Role.CROSS_CACHE, rf"(?=.*(encoder|cross)){_CACHE}", (3, 4, 5)),
    (Role.CACHE, _CACHE, (3, 4, 5)),
    (Role.HAS_CONTEXT, r"use_cache_branch", (0, 1)),
    (Role.ENCODER_STATES, r"encoder_hidden_states|encoder_outputs", (3,)),
    (Role.ENCODER_MASK, r"encoder_attention_mask", (2,)),
)
_HIDDEN = -1e4
"""What a mask of floats adds to the score of a position that it hides."""


def role_of(port: Port) -> Role | None:
    """Returns an input's role, if its name and rank give it one."""
    for role, name, ranks in _ROLES:
        if len(port.shape) in ranks and re.fullmatch(name, port.name):
            return role
    return None


def is_state(port: Port) -> bool:
    """Does a caller keep this input from one call to the next?"""
    return port.updated_by is not None or role_of(port) in (Role.CACHE, Role.CROSS_CACHE)


def token_axis(port: Port) -> int | None:
    """Returns the axis that counts an input's new tokens, if it has one."""
    role, rank = role_of(port), len(port.shape)
    if role in (Role.TOKENS, Role.POSITIONS):
        return rank - 1
    return rank - 2 if role is Role.EMBEDDINGS or (role is Role.MASK and rank == 4) else None


def batch_axis(port: Port) -> int | None:
    """Returns the axis that counts an input's sequences, if it has one."""
    role, rank = role_of(port), len(port.shape)
    if role is None or rank < 2:
        return None
    if role in (Role.CACHE, Role.CROSS_CACHE):
        return max(rank - 4, 0)  # Keys and values may be stacked in front of it.
    return rank - 2 if role is Role.POSITIONS else 0


def context_axis(cache: Port) -> int:
    """Returns the axis along which a cache grows."""
    named = (axis for axis, name in enumerate(cache.dims) if re.search("past|seq", name or ""))
    return next(named, len(cache.shape) - 2)


def encoder_axis(port: Port) -> int | None:
    """Returns the axis that counts the positions of an encoder's output, if an input has one."""
    role = role_of(port)
    if role is Role.CROSS_CACHE:
        return context_axis(port)
    return 1 if role in ENCODER_ROLES else None


def derived_values(
    role: Role | None, port: Port, shape: tuple[int, ...], context: int, tokens: int
) -> NDArray[Any] | None:
    """Returns an input that follows from the lengths of a call, or None for any other."""
    if role is Role.POSITIONS:
        return np.broadcast_to(context + np.arange(shape[-1]), shape)
    if role is Role.HAS_CONTEXT:
        return np.full(shape, context > 0)
    if role is Role.ENCODER_MASK:
        return np.ones(shape, bool)
    if role is Role.MASK and len(shape) == 2:
        seen = np.ones(shape, bool)
        seen[:, context + tokens :] = False  # A mask of fixed length has room to spare.
        return seen
    if role is Role.MASK:
        seen = np.broadcast_to(np.tri(shape[-2], shape[-1], context, dtype=bool), shape)
        return np.where(seen, 0, _HIDDEN) if "f" in (port.element or "") else seen
    return None
