"""Ops that compute each element of their result by itself, as `linalg.generic`."""

import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from hoistcheck.lowering import scalars, sizes, tensors
from hoistcheck.lowering.elements import BOOL, INDEX, Array, Element, holder_of
from hoistcheck.lowering.program import current, require, require_equal
from hoistcheck.lowering.sampling import samples
from hoistcheck.lowering.scalars import Body, NotFoldableError, Scalar, element_at
from hoistcheck.lowering.sizes import Size
from hoistcheck.lowering.tensors import Shape, Tensor

Formula = Callable[..., Scalar]
Access = tuple[Tensor, Sequence[int | str | None]]
"""A tensor and, for each axis, its loop, an affine expression in loops `dN`, or None if it is 1."""
_MOST_NEEDS = 26
"""A dispatch takes 64 words, and a dynamic size or a tensor's place takes two."""


@dataclass(frozen=True)
class Reduction:
    """The loops after those of the result, and how their elements are combined."""

    shape: Sequence[Size]
    combine: Callable[[Scalar, Scalar], Scalar]
    start: float | Tensor


def position(loop: int) -> Scalar:
    """Returns the position along a loop of the op whose body is being written."""
    return Scalar(INDEX, scalars.body().emit(f"linalg.index {loop} : index"), range=(0, 2**62))


def generic(
    shape: Sequence[Size],
    inputs: Sequence[Access],
    formula: Formula,
    reduction: Reduction | None = None,
) -> Tensor:
    """Returns `formula` of the inputs' elements. The first loops are the result's axes."""
    program, region = current(), Body()
    shape = tuple(map(sizes.resolved, shape))
    loops = (*shape, *map(sizes.resolved, reduction.shape if reduction else ()))
    read = [each for each in inputs if not _is_one_number(each[0])]
    arguments = [_argument(tensor) for tensor, _ in inputs]
    with scalars.within(region):
        value = formula(*arguments)
        total = Scalar(value.element, program.fresh())
        yielded = (reduction.combine(total, value) if reduction else value).value
    element = value.element
    if 0 in shape:
        return tensors.nothing(shape, element)
    if reduction is None:
        start = tensors.empty(shape, element)
    elif isinstance(reduction.start, Tensor):
        start = reduction.start
    else:
        start = filled(shape, reduction.start, element)
    if 0 in loops:
        return start
    names = [f"{each.name}: {each.element.mlir}" for each in arguments if each.known is None]
    read, needs = _within_one_dispatch(read, {*region.needs, *loops})
    operands = [_without_units(each) for each in read]
    unsized = [n for n in range(len(shape), len(loops)) if all(n not in dims for _, dims in read)]
    if unsized:
        # A loop takes its length from an operand.
        operands.append((tensors.empty([loops[n] for n in unsized], element), unsized))
        names.append(f"{program.fresh()}: {element.mlir}")
    every = ", ".join(f"d{n}" for n in range(len(loops)))
    places = (
        ", ".join(f"d{d}" if isinstance(d, int) else str(d) for d in dims)
        for _, dims in (*operands, (start, range(len(shape))))
    )
    maps = ", ".join(f"affine_map<({every}) -> ({each})>" for each in places)
    kinds = ", ".join(['"parallel"'] * len(shape) + ['"reduction"'] * (len(loops) - len(shape)))
    parameters = ", ".join([*names, f"{total.name}: {element.mlir}"])
    ins = ""
    if operands:
        values, types = ([each.value for each, _ in operands], [each.type for each, _ in operands])
        ins = f"ins({', '.join(values)} : {', '.join(types)}) "
    lines = "\n".join([*region.lines, f"linalg.yield {yielded} : {element.mlir}"])
    (name,) = program.emit(
        f"linalg.generic {{indexing_maps = [{maps}], iterator_types = [{kinds}]}}"
        f" {ins}outs({start.value} : {start.type}) {{\n"
        f"^bb0({parameters}):\n{lines}\n}} -> {start.type}"
    )
    found = tensors.result(name, element, shape)
    if reduction:
        return found
    rank = max((x.rank for x, _ in operands), default=0)
    widths = (min(x.narrowest, x.element.bits) for x, _ in operands if x.rank == rank)
    limits = value.limits if element.is_integer else None
    narrowest, is_part = max(widths, default=element.bits), any(x.is_part for x, _ in operands)
    return replace(found, range=limits, narrowest=narrowest, is_part=is_part, needs=needs)


def _within_one_dispatch(
    inputs: Sequence[Access], own: set[Hashable]
) -> tuple[list[Access], set[Hashable]]:
    """Sets inputs apart that IREE could fuse into a dispatch that its runtime cannot call."""
    needs, found = {each for each in own if not isinstance(each, int)}, []
    for x, dims in inputs:
        stored: set[Hashable] = {x.name, *(size for size in x.shape if not isinstance(size, int))}
        fits = len(needs | x.needs) + len(inputs) <= _MOST_NEEDS or tensors.is_fixed(x.shape)
        needs |= x.needs if fits and x.needs else stored
        is_apart = x.needs and not fits
        x.needs.clear()
        found.append((tensors.result(x.apart, x.element, x.shape, x) if is_apart else x, dims))
    return found, needs


def _is_one_number(tensor: Tensor) -> bool:
    return tensor.data is not None and tensor.data.size == 1


def _argument(tensor: Tensor) -> Scalar:
    element = tensor.element
    if _is_one_number(tensor) and tensor.known is not None:
        return scalars.known(tensor.known.reshape(()), element)
    return Scalar(element, current().fresh(), range=tensor.limits if element.is_integer else None)


def _without_units(access: Access) -> Access:
    tensor, dims = access
    if None not in dims:
        return access
    kept = tuple(size for size, dim in zip(tensor.shape, dims, strict=True) if dim is not None)
    return view(tensor, kept), [dim for dim in dims if dim is not None]


def view(x: Tensor, shape: Shape) -> Tensor:
    """Reshapes a tensor that is known to have as many elements."""
    shape = tuple(map(sizes.resolved, shape))
    if shape == x.shape:
        return x
    if 0 in shape:
        return tensors.nothing(shape, x.element)
    if x.is_empty:
        return tensors.empty(shape, x.element)
    if x.data is not None and tensors.is_fixed(shape):
        return replace(x, given_shape=shape, data=x.data.reshape(tensors.fixed(shape)), steps=None)
    name = current().once(
        (x, x.shape, shape), lambda: tensors.regrouped(x.value, x.element, x.shape, shape)
    )
    return replace(tensors.result(name, x.element, shape, x), is_part=x.is_part)


def filled(shape: Sequence[Size], number: float, element: Element) -> Tensor:
    """Returns an op's result that has one number everywhere."""
    program, room = current(), tensors.empty(shape, element)
    scalar = program.on_host(f"arith.constant {scalars.literal(number, element)} : {element.mlir}")
    text = f"linalg.fill ins({scalar} : {element.mlir}) outs({room.name} : {room.type})"
    found = tensors.result(program.emit(f"{text} -> {room.type}")[0], element, shape)
    return replace(found, range=(int(number), int(number))) if element.is_integer else found


def owned(x: Tensor) -> Tensor:
    """Returns a copy that may be written to. The op that makes `x` takes the copying over.

    IREE writes in place to any tensor that has one reader, even if it is the caller's input or
    the next iteration needs it. It also drops a plain copy, so this one adds a hidden zero.
    """
    program, nothing = current(), sizes.new_symbol("zero")
    program.bind(nothing, name := program.fresh())
    text = f"util.optimization_barrier {program.index(0)} : index"
    program.block.head.append(f"{name} = {text} {program.location()}")

    def copied(each: Scalar) -> Scalar:
        if each.element == BOOL:
            return each | ~scalars.index(nothing).equals(0)
        bits = scalars.bits_of(replace(each, element=holder_of(each.element)))
        hidden = scalars.converted("index_cast", scalars.index(nothing), bits.element)
        same = scalars.reinterpreted(bits | hidden, holder_of(each.element))
        return replace(same, element=each.element)

    return replace(generic(x.shape, [(x, range(x.rank))], copied), range=x.range)


def full(shape: Sequence[Size], number: float, element: Element) -> Tensor:
    """Returns a tensor with one number everywhere."""
    return generate(shape, lambda *_: scalars.known(number, element))


def generate(shape: Sequence[Size], formula: Formula) -> Tensor:
    """Returns the tensor whose element at some indices is `formula` of those."""
    shape = tuple(map(sizes.resolved, shape))
    tensors.require_room(shape)
    if tensors.is_few(shape) and 0 not in shape:
        grid = np.indices(tensors.fixed(shape), sparse=True)
        if found := _folded(shape, formula, [scalars.known(each, INDEX) for each in grid]):
            return found

    def at_position() -> Scalar:
        return formula(*(_bounded(n, size) for n, size in enumerate(shape)))

    return generic(shape, [], at_position)


def _bounded(loop: int, size: Size) -> Scalar:
    if size == 1:
        return scalars.index(0)
    return replace(position(loop), range=(0, size - 1 if isinstance(size, int) else 2**62))


def _folded(shape: Shape, formula: Formula, operands: Sequence[Scalar]) -> Tensor | None:
    with suppress(NotFoldableError), scalars.within(None):
        found = formula(*operands)
        if found.known is not None:
            elements = np.broadcast_to(found.known, tensors.fixed(shape))
            return tensors.constant(elements.copy(), found.element)
    return None


def elementwise(formula: Formula, *operands: Tensor) -> Tensor:
    """Applies a formula to the elements of some tensors, which broadcast as in NumPy."""
    shape, accesses = broadcast(*operands)
    if tensors.is_few(shape) and all(each.known is not None for each in operands):
        known = [scalars.known(each.known, each.element) for each in operands]
        if found := _folded(shape, formula, known):
            return found
    return generic(shape, accesses, formula)


def broadcast(*operands: Tensor) -> tuple[Shape, list[Access]]:
    """Returns the shape that some tensors broadcast to, and how each is read along its axes."""
    shape = broadcast_shapes(*(each.shape for each in operands))
    return shape, [aligned(each, shape) for each in operands]


def broadcast_shapes(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    found: list[Size] = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            found[axis] = _broadcast_size(sizes.resolved(found[axis]), sizes.resolved(size))
    return tuple(map(sizes.resolved, found))


def aligned(x: Tensor, shape: Shape) -> Access:
    """Returns how a tensor is read along the last axes of a shape that it is known to fit."""
    first = len(shape) - x.rank
    wanted = [
        1 if size == 1 else sizes.resolved(goal)
        for size, goal in zip(x.shape, shape[first:], strict=True)
    ]
    unequal = [(size, goal) for size, goal in zip(x.shape, wanted, strict=True) if size != goal]
    if unequal:
        # A dynamic size is either the wanted one or 1, and only a call can tell which.
        current().block.unproved += unequal
        source = x

        def element(*indices: Scalar) -> Scalar:
            triples = zip(indices, source.shape, wanted, strict=True)
            places = [at if size == goal else at.min(size - 1) for at, size, goal in triples]
            return element_at(source, places)

        x = current().once((x, "stretched", *wanted), lambda: generate(wanted, element))
    return x, [None if size == 1 else axis for axis, size in enumerate(wanted, first)]


def _broadcast_size(first: Size, second: Size) -> Size:
    """Sizes that the model names alike, or that no sample finds to be 1 alone, must be equal."""
    if first == second or 1 in (first, second):
        return second if first == 1 else first
    namesakes = current().namesakes
    is_named_alike = sizes.substituted(first, namesakes) == sizes.substituted(second, namesakes)
    a, b = samples([first, second])
    first_grows, second_grows = _may_grow(a, b), _may_grow(b, a)
    if is_named_alike or not (first_grows or second_grows):
        return require_equal(first, second)
    fits = sizes.equal(first, second)
    for size, grows in ((first, first_grows), (second, second_grows)):
        fits = sizes.either(fits, sizes.equal(size, 1)) if grows else fits
    require(fits, f"{first} must equal {second}, or be broadcast from 1")
    if first_grows and second_grows:
        return sizes.resolved(sizes.select(sizes.equal(first, 1), second, first))
    return second if first_grows else first


def _may_grow(size: Array, other: Array) -> bool:
    """Where the other size can be large, a call that has only 0 for it is not worth a copy."""
    return bool(np.any((size == 1) & (other > 1 if np.any(other > 1) else other == 0)))


def reduce(
    x: Tensor,
    axes: Sequence[int],
    combine: Callable[[Scalar, Scalar], Scalar],
    start: float,
    *,
    keep: bool = False,
) -> Tensor:
    """Combines the elements along some axes. With `keep`, those stay with a size of 1."""
    kept = [axis for axis in range(x.rank) if axis not in axes]
    long = [axis for axis in sorted(set(axes)) if x.shape[axis] != 1]
    shape = tuple(x.shape[axis] for axis in kept)
    if not long:
        found = view(x, shape)
    elif x.known is not None and x.known.size and (folded := _reduced(x, long, combine)):
        found = view(folded, shape)
    else:
        order = [*kept, *long]
        dims = [order.index(axis) if axis in order else None for axis in range(x.rank)]
        reduction = Reduction([x.shape[axis] for axis in long], combine, start)
        found = generic(shape, [(x, dims)], lambda element: element, reduction)
    return (
        view(found, tuple(1 if n in axes else s for n, s in enumerate(x.shape))) if keep else found
    )


def _reduced(
    x: Tensor, axes: Sequence[int], combine: Callable[[Scalar, Scalar], Scalar]
) -> Tensor | None:
    assert x.known is not None
    moved = np.moveaxis(x.known, axes, range(len(axes)))
    rest = moved.shape[len(axes) :]
    rows = moved.reshape(math.prod(moved.shape[: len(axes)]), *rest)

    def total(first: Scalar, *others: Scalar) -> Scalar:
        for other in others:
            first = combine(first, other)
        return first

    parts = [scalars.known(rows[n, ...], x.element) for n in range(len(rows))]
    return _folded(rest, total, parts)
