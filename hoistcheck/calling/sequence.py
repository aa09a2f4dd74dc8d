"""A language model's cache for one sequence of tokens, which stays on the device between calls."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hoistcheck.artifacts.records import Port
from hoistcheck.calling import roles
from hoistcheck.calling.entry_point import EntryPoint
from hoistcheck.calling.program import frees_tensors_on_failure, result
from hoistcheck.calling.roles import Role
from hoistcheck.calling.tensors import Array
from hoistcheck.support.errors import InputError
from hoistcheck.support.text import listed

PIECE_LENGTH = 256
"""Enough tokens to use each weight well, and few enough that their logits stay small."""

_PER_CALL = (Role.TOKENS, Role.MASK, Role.POSITIONS, Role.HAS_CONTEXT)


class Sequence:
    """The tokens that a language model has been fed, as its cache. `Module.sequence` makes one.

    A sequence is for one thread at a time. A module may serve any number of them.

    Attributes:
        length: How many tokens it holds.
        max_length: The most that it can hold, or None if its cache grows.
    """

    def __init__(self, entry: EntryPoint, given: Mapping[str, ArrayLike], piece: int) -> None:
        if not isinstance(piece, int) or piece < 1:
            raise InputError(f"the length of a piece is {piece!r}. Give at least 1.")
        self._entry, function = entry, entry.signature
        self._ports, self._roles = function.inputs, list(map(roles.role_of, function.inputs))
        self._tokens, self._logits = _find_ports(entry, self._roles)
        self._makers = [
            (index, _maker(port, role, entry.inputs[index].dtype))
            for index, (port, role) in enumerate(zip(self._ports, self._roles, strict=True))
            if role in _PER_CALL
        ]
        widest = np.iinfo(entry.inputs[self._roles.index(Role.TOKENS)].dtype or np.int64).max
        self._limit = self._tokens.limit or widest + 1
        self._piece = self._tokens.shape[-1] or piece
        # The graph that optimum exports for a step with a cache has no causal mask.
        self._steps_singly = not {Role.HAS_CONTEXT, Role.CROSS_CACHE}.isdisjoint(self._roles)
        masks = (p for p, role in zip(self._ports, self._roles, strict=True) if role is Role.MASK)
        self.max_length = function.max_context or next((port.shape[-1] for port in masks), None)
        values = {entry.position(name): value for name, value in given.items()}
        self.length = 0
        self._arguments = self._first_arguments(values)
        pairs = [(i, p.updated_by) for i, p in enumerate(self._ports) if p.updated_by is not None]
        crossed = [pair for pair in pairs if self._roles[pair[0]] is Role.CROSS_CACHE]
        # After its first call, a merged decoder returns placeholders for the encoder's keys.
        self._carried = [pair for pair in pairs if pair not in crossed]
        self._carried_first = self._carried + [pair for pair in crossed if pair[0] not in values]

    def __del__(self) -> None:
        """The cache must be freed before its device, of which this may be the last owner."""
        vars(self).pop("_arguments", None)

    def feed(self, tokens: ArrayLike) -> Array:
        """Appends tokens, and returns the logits that follow the last of them, as one row.

        Args:
            tokens: One token's id, or several. A long prompt goes to the model in pieces.

        Raises:
            InputError: A token is not in the vocabulary, or the cache has no room for them all.
                The sequence is then as it was.
        """
        return self._feed(self._checked(tokens))

    @frees_tensors_on_failure
    def _feed(self, ids: Array) -> Array:
        """Its results are freed while `feed` still holds the sequence, and so their device."""
        while ids.size:
            count = 1 if self._steps_singly and self.length else self._piece
            results = self._step(ids[:count])
            ids = ids[count:]
        port = self._entry.signature.results[self._logits]
        return self._entry.download_last_row(result(results, self._logits), port)

    def _checked(self, tokens: ArrayLike) -> Array:
        ids, subject, limit = np.asarray(tokens), self._entry.subject, self._limit
        if not ids.size or ids.dtype.kind not in "iu" or ids.size != (*ids.shape, 1)[ids.ndim - 1]:
            raise InputError(
                f"{subject} must be fed one or more token ids, not {ids.dtype}{list(ids.shape)}."
            )
        ids = ids.reshape(-1)
        least, most = min(listed_ids := ids.tolist()), max(listed_ids)
        if least < 0 or most >= limit:
            token = least if least < 0 else most
            raise InputError(f"{subject} has no token {token}. Give 0 to {limit - 1:,}.")
        if self.max_length and self.length + ids.size > self.max_length:
            raise InputError(
                f"{subject} has a cache for {self.max_length:,} tokens, and this sequence needs "
                f"{self.length + ids.size:,}. Compile with a larger --cache-length."
            )
        if ids.size % (fixed := self._tokens.shape[-1] or 1):
            raise InputError(
                f"{subject} was compiled for {fixed} tokens a call, and was fed {ids.size}. "
                "Compile it without a --dim for their number."
            )
        return ids

    def _step(self, ids: Array) -> Any:
        entry, arguments = self._entry, self._arguments
        for index, make in self._makers:
            arguments[index] = entry.upload(index, make(ids, self.length))
        results = entry.call(arguments)
        for index, position in self._carried if self.length else self._carried_first:
            arguments[index] = results.get_as_ref(position)
        self.length += ids.size
        return results

    @frees_tensors_on_failure
    def _first_arguments(self, given: Mapping[int, ArrayLike]) -> list[Any]:
        """Returns the arguments that are kept between calls, with None for each of the others."""
        entry, encoded = self._entry, None
        arguments: list[Any] = [None] * len(self._ports)
        for index, value in given.items():
            port, role = self._ports[index], self._roles[index]
            if role in _PER_CALL:
                raise InputError(f"a sequence makes {port.name!r} from its tokens. Leave it out.")
            arguments[index] = entry.upload(index, value)
            if role is Role.CACHE:
                if port.window or port.shape[roles.context_axis(port)] is not None:
                    raise InputError(f"{port.name!r} does not tell how full it is. Leave it out.")
                self.length = np.shape(value)[roles.context_axis(port)]
            if (axis := roles.encoder_axis(port)) is not None:
                encoded = np.shape(value)[axis]
        missing = []
        for index, (port, role) in enumerate(zip(self._ports, self._roles, strict=True)):
            if index in given or role in _PER_CALL:
                continue
            if role is Role.ENCODER_MASK and encoded is not None:
                arguments[index] = entry.upload(index, [[1] * encoded])
            elif (shape := self._empty_shape(port, role)) is not None:
                arguments[index] = entry.upload(index, np.zeros(shape, entry.inputs[index].dtype))
            else:
                missing.append(repr(entry.inputs[index]))
        if missing:
            raise InputError(
                f"{entry.subject} also needs {listed(missing, '; ')}. "
                "Give that to `sequence`, in a dictionary by name."
            )
        return arguments

    def _empty_shape(self, port: Port, role: Role | None) -> list[int] | None:
        """Returns the shape of a state before the first token, if the module tells it."""
        is_made_elsewhere = role is Role.CROSS_CACHE and Role.HAS_CONTEXT not in self._roles
        if port.updated_by is None or self.length or is_made_elsewhere:
            return None
        defaults = {roles.batch_axis(port) or 0: 1}
        if role in (Role.CACHE, Role.CROSS_CACHE):
            defaults[roles.context_axis(port)] = port.window or 0
        sizes = [defaults.get(a) if size is None else size for a, size in enumerate(port.shape)]
        return None if None in sizes else [size or 0 for size in sizes]


def _maker(
    port: Port, role: Role | None, dtype: np.dtype[Any] | None
) -> Callable[[Array, int], Array]:
    """Returns what makes an input from a call's tokens and the length of its context."""
    leading = (1,) * (len(port.shape) - 1)
    if role is Role.TOKENS:
        return lambda ids, _: ids.astype(dtype, copy=False).reshape(*leading, -1)

    def derived(ids: Array, context: int) -> Array:
        wanted = [1] * len(port.shape)
        if (axis := roles.token_axis(port)) is not None:
            wanted[axis] = ids.size
        if role is Role.MASK:
            wanted[-1] = context + ids.size
        shape = tuple(size or own for size, own in zip(port.shape, wanted, strict=True))
        return np.asarray(roles.derived_values(role, port, shape, context, ids.size), dtype)

    if role is Role.MASK and port.shape[1:] == (None,):
        return lambda ids, context: np.full((1, context + ids.size), 1, dtype)
    return derived


def _find_ports(entry: EntryPoint, found: list[Role | None]) -> tuple[Port, int]:
    """Returns a language model's input for tokens, and the position of its logits."""
    function = entry.signature
    updates = {port.updated_by for port in function.inputs} - {None}
    others = [index for index in range(len(function.results)) if index not in updates]
    takes_ids = Role.TOKENS in found and "i" in (
        function.inputs[found.index(Role.TOKENS)].element or ""
    )
    if not takes_ids or not updates or not others:
        raise InputError(
            f"{entry.subject} is not a language model with a cache, which takes input_ids and "
            "inputs named like past_key_values.0.key, and returns logits and present.0.key. "
            "Call it with `run`."
        )
    tokens = function.inputs[found.index(Role.TOKENS)]
    if len(tokens.shape) == 2 and tokens.shape[0] not in (None, 1):
        raise InputError(
            f"{entry.subject} was compiled for a batch of {tokens.shape[0]}, and a sequence is "
            "one. Compile it with a batch of 1."
        )
    named = (index for index in others if function.results[index].name == "logits")
    return tokens, next(named, others[0])
