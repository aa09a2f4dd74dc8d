"""Gives each dynamic dimension of a function's inputs its size under a workload."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import zip_longest

from hoistcheck.artifacts.records import Function, Port
from hoistcheck.calling import roles
from hoistcheck.calling.roles import Role
from hoistcheck.frontend.dimensions import Dimension
from hoistcheck.runtime.options import Workload
from hoistcheck.support.errors import InputError

_Axis = tuple[int, int]
"""An input's position, and one of its axes."""


@dataclass(frozen=True)
class Sizes:
    """The shape of each input. A size that nothing decides is None."""

    shapes: tuple[tuple[int | None, ...], ...]
    context: int
    """The tokens that a language model's cache holds before the call."""

    @property
    def complete(self) -> bool:
        return not any(None in shape for shape in self.shapes)


def find_sizes(
    function: Function,
    workload: Workload,
    given: Mapping[int, tuple[int, ...]],
    default: int | None,
    subject: str,
    batch: int | None = None,
) -> Sizes:
    """Returns the sizes that follow from a workload, and from the shapes `given` by position.

    Axes with one name have one size. Every other size is `default`, and a cache is then empty.
    If there is a `batch`, it takes the place of `default` on the first of an input's several axes.
    """
    axes = _Axes(function, given, subject)
    for axis, names in dimension_names(function).items():
        if name := next((name for name in names if name in workload.dims), None):
            axes.require([axis], workload.dims[name], f"{name}={workload.dims[name]}")
    lengths = _Lengths(function)
    firsts = [(index, 0) for index, shape in enumerate(axes.shapes) if len(shape) > 1]
    if batch is not None:
        axes.offer([axis for axis in firsts if axes.size(axis) is None], batch)
    tokens, context = (
        _size_step(axes, lengths, workload) if workload.step else _agree(axes, lengths, default)
    )
    _size_encoder(axes, lengths, context, default)
    if function.max_context and tokens + context > function.max_context:
        raise InputError(
            f"{subject} has a cache for {function.max_context:,} tokens, and this workload needs "
            f"{tokens + context:,}. Give fewer, or compile with a larger --cache-length."
        )
    shapes = tuple(
        tuple(axes.size((index, axis), default) for axis in range(len(shape)))
        for index, shape in enumerate(axes.shapes)
    )
    return Sizes(shapes, context)


def dimension_names(function: Function) -> dict[_Axis, tuple[str, ...]]:
    """Returns what `--dim` may call each axis. One that the source left unnamed goes by place."""
    found: dict[_Axis, tuple[str, ...]] = {}
    for index, port in enumerate(function.inputs):
        own_name = None if port.name == f"input{index}" else port.name
        for axis, (size, name) in enumerate(zip_longest(port.shape, port.dims)):
            if name:
                found[index, axis] = (name,)
            elif size is None:
                found[index, axis] = Dimension(index, own_name, axis).aliases
    return found


class _Axes:
    """The sizes that are known so far."""

    def __init__(self, function: Function, given: Mapping[int, tuple[int, ...]], subject: str):
        self.ports, self.subject = function.inputs, subject
        self.shapes = [list(given.get(index, port.shape)) for index, port in enumerate(self.ports)]
        self.names = {
            (index, axis): name
            for index, port in enumerate(self.ports)
            for axis, name in enumerate(port.dims[: len(self.shapes[index])])
            if name
        }

    def size(self, axis: _Axis, default: int | None = None) -> int | None:
        """Returns an axis's own size, or else the one that its name has."""
        own = self.shapes[axis[0]][axis[1]]
        if own is not None or axis not in self.names:
            return default if own is None else own
        return self._named(self.names[axis], default)

    def first(self, axes: list[_Axis]) -> int | None:
        return next((size for size in map(self.size, axes) if size is not None), None)

    def offer(self, axes: list[_Axis], size: int) -> None:
        """Gives a size to those of `axes` that have none of their own."""
        for index, axis in axes:
            if self.shapes[index][axis] is None:
                self.shapes[index][axis] = size

    def require(self, axes: list[_Axis], size: int, cause: str) -> None:
        """Gives `axes` a size, and refuses one that has another."""
        self.offer(axes, size)
        for index, axis in axes:
            if (found := self.shapes[index][axis]) != size:
                port = self.ports[index]
                fixed = "is given" if port.shape[axis] is None else "was compiled with"
                raise InputError(
                    f"{cause} needs a size of {size} on axis {axis} of input {port.name!r}, and "
                    f"{self.subject} {fixed} {found}. Change one of them."
                )

    def _named(self, name: str, default: int | None) -> int | None:
        for (index, axis), each in self.names.items():
            if each == name and self.shapes[index][axis] is not None:
                return self.shapes[index][axis]
        if "+" not in name:
            return int(name) if name.isdecimal() else default
        # Exporters write such names as `past_sequence_length + 1`.
        terms = [self._named(term.strip(), default) for term in name.split("+")]
        return None if None in terms else sum(term or 0 for term in terms)


class _Lengths:
    """The axes of a language model's inputs that have to agree."""

    def __init__(self, function: Function) -> None:
        def where(pick: Callable[[Port], int | None]) -> list[_Axis]:
            picked = enumerate(map(pick, function.inputs))
            return [(index, axis) for index, axis in picked if axis is not None]

        def having(role: Role) -> list[tuple[int, Port]]:
            return [(i, p) for i, p in enumerate(function.inputs) if roles.role_of(p) is role]

        self.batches = where(roles.batch_axis)
        self.tokens = where(roles.token_axis)
        self.masks = [(index, len(port.shape) - 1) for index, port in having(Role.MASK)]
        self.caches = [(index, roles.context_axis(port)) for index, port in having(Role.CACHE)]
        self.encoded = where(roles.encoder_axis)
        crossed = [(index, roles.context_axis(port)) for index, port in having(Role.CROSS_CACHE)]
        self.unread = crossed if having(Role.HAS_CONTEXT) else []
        """A merged decoder does not read these in its first call."""
        self.contexts = [] if function.max_context else self.caches
        """A cache in place keeps its length, and only the mask tells how much of it is used."""


def _size_step(axes: _Axes, lengths: _Lengths, workload: Workload) -> tuple[int, int]:
    """Sizes a prompt or a step of decoding, of one sequence unless told. Returns its lengths."""
    step, tokens, context = str(workload.step), workload.prompt or 1, workload.decode or 0
    if not lengths.tokens or not (lengths.caches or workload.prompt):
        lack = "key/value cache" if lengths.tokens else "input named input_ids"
        raise InputError(f"{axes.subject} has no {lack}, so it takes no {step}. Use --dim.")
    axes.require(lengths.tokens, tokens, step)
    axes.require(lengths.contexts, context, step)
    axes.require(lengths.masks, tokens + context, step)
    axes.offer(lengths.batches, axes.first(lengths.batches) or workload.dynamic_size or 1)
    return tokens, context


def _size_encoder(axes: _Axes, lengths: _Lengths, context: int, default: int | None) -> None:
    """Gives one length to the encoder's output, its mask and its cache, whatever they call it."""
    used = [axis for axis in lengths.encoded if context or axis not in lengths.unread]
    length = axes.first(used) or axes.first(lengths.encoded) or default
    if length is not None:
        axes.offer(used, length)
    axes.offer([] if context else lengths.unread, 0)


def _agree(axes: _Axes, lengths: _Lengths, default: int | None) -> tuple[int, int]:
    """Makes the tokens, the context and the mask agree, from those that are known."""
    tokens = axes.first(lengths.tokens)
    context = axes.first(lengths.contexts) if lengths.caches else 0
    if tokens is None:
        total = axes.first(lengths.masks)
        tokens = default if total is None or context is None else max(total - context, 0)
    if tokens is None or not lengths.tokens:
        return 0, context or 0
    axes.offer(lengths.tokens, tokens)
    # A mask whose length has the tokens' name by mistake says nothing about the context.
    taken = {axes.names[axis] for axis in lengths.tokens if axis in axes.names}
    total = axes.first([axis for axis in lengths.masks if axes.names.get(axis) not in taken])
    if context is None:
        if total is None and default is None:
            return tokens, 0
        context = max((total or 0) - tokens, 0)
    axes.offer(lengths.contexts, context)
    axes.offer(lengths.masks, tokens + context)
    if lengths.caches:
        dynamic = [(i, axis) for i, axis in lengths.masks if axes.ports[i].shape[axis] is None]
        axes.require(dynamic, tokens + context, f"a context of {context} with {tokens} more")
    return tokens, context
