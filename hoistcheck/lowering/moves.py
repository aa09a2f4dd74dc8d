"""Ops that only move elements: reshapes, transposes, slices, joins and padding."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from hoistcheck.lowering import scalars, sizes, tensors
from hoistcheck.lowering.elements import INDEX, Array
from hoistcheck.lowering.errors import MisfitError
from hoistcheck.lowering.program import current, require, require_at_least, require_equal
from hoistcheck.lowering.scalars import Scalar, element_at, where
from hoistcheck.lowering.sizes import Size
from hoistcheck.lowering.structured import (
    aligned,
    broadcast_shapes,
    generate,
    generic,
    owned,
    view,
)
from hoistcheck.lowering.tensors import Shape, Steps, Tensor, mixed

PadMode = Literal["constant", "edge", "reflect", "symmetric", "wrap"]
TO_THE_END = 2**31 - 1


@dataclass(frozen=True)
class Span:
    """Some positions along an axis, all inside it."""

    start: Size
    length: Size
    step: Size = 1


def reshape(x: Tensor, shape: Sequence[Size]) -> Tensor:
    """Returns the same elements in another shape. One size may be -1, to stand for what is left."""
    shape = list(map(sizes.resolved, shape))
    if shape.count(-1) > 1:
        raise MisfitError("its shape has more than one -1")
    others = [size for size in shape if size != -1]
    for size in others:
        require_at_least(size, 0)
    if -1 in shape:
        known = sizes.product(others)
        if known == 0:
            raise MisfitError("its shape has both 0 and -1")
        shape[shape.index(-1)] = x.count // known
    tensors.require_room(shape)
    require(
        sizes.equal(x.count, sizes.product(map(sizes.resolved, shape))),
        f"[{', '.join(map(str, x.shape))}] cannot be reshaped to [{', '.join(map(str, shape))}]",
    )
    found = view(x, tuple(shape))
    if (steps := x.steps) and steps.scale.count == 1 and found is not x:
        ones = (1,) * len(shape)
        zero = steps.zero and view(steps.zero, ones)
        return replace(
            found, steps=Steps(view(steps.codes, found.shape), view(steps.scale, ones), zero)
        )
    return found


def reshape_as_told(x: Tensor, wanted: Sequence[Size]) -> Tensor:
    """As `reshape`, for sizes that may turn out to be -1."""
    if all(isinstance(size, int) or sizes.bounds(size)[0] >= 0 for size in wanted):
        return reshape(x, wanted)
    # Only a call can tell which size is -1.
    is_left = [sizes.equal(size, -1) for size in wanted]
    require(sizes.at_least(1, sum(is_left)), "its shape has more than one -1")
    others = [sizes.select(left, 1, size) for left, size in zip(is_left, wanted, strict=True)]
    tensors.require_room(others)
    rest = x.count // sizes.maximum(sizes.product(others), 1)
    return reshape(
        x, [sizes.select(left, rest, size) for left, size in zip(is_left, wanted, strict=True)]
    )


def flatten(x: Tensor, *starts: int) -> Tensor:
    """Joins the axes into groups that begin at `starts`, after the one that begins at 0."""
    ends = zip((0, *starts), (*starts, x.rank), strict=True)
    return reshape(x, [sizes.product(x.shape[first:end]) for first, end in ends])


def unsqueeze(x: Tensor, *axes: int) -> Tensor:
    """Adds axes of size 1, which are counted in the result."""
    new, old = {x.axis(axis, len(axes)) for axis in axes}, iter(x.shape)
    if len(new) < len(axes):
        raise MisfitError("it names an axis twice")
    return reshape(x, [1 if axis in new else next(old) for axis in range(x.rank + len(axes))])


def squeeze(x: Tensor, *axes: int) -> Tensor:
    dropped = {x.axis(axis) for axis in axes}
    for axis in sorted(dropped):
        require_equal(x.shape[axis], 1)
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """Returns a vector that broadcasts along one axis of a tensor."""
    return reshape(vector, [vector.count if n == axis else 1 for n in range(rank)])


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    order = [x.axis(axis) for axis in order]
    if sorted(order) != list(range(x.rank)):
        raise MisfitError(f"{order} is no order of {x.rank} axes")
    shape = tuple(x.shape[axis] for axis in order)
    long = [axis for axis in order if x.shape[axis] != 1]
    if long == sorted(long) or x.is_empty:
        found = view(x, shape)
    elif (folded := _moved(lambda data: data.transpose(order), shape, x)) is not None:
        found = folded
    else:
        found = generic(shape, [(x, [order.index(axis) for axis in range(x.rank)])], lambda e: e)
    if (steps := x.steps) and found is not x:
        codes, scale = transpose(steps.codes, order), transpose(steps.scale, order)
        return replace(
            found, steps=Steps(codes, scale, steps.zero and transpose(steps.zero, order))
        )
    return found


def move_axis(x: Tensor, source: int, target: int) -> Tensor:
    order = [axis for axis in range(x.rank) if axis != x.axis(source)]
    order.insert(x.axis(target), x.axis(source))
    return transpose(x, order)


def expand(x: Tensor, shape: Sequence[Size]) -> Tensor:
    """Broadcasts a tensor and a shape against each other."""
    tensors.require_room(shape)
    wanted = broadcast_shapes(x.shape, tuple(shape))
    if (1,) * (len(wanted) - x.rank) + x.shape == wanted:
        return reshape(x, wanted)
    folded = _moved(lambda data: np.broadcast_to(data, tensors.fixed(wanted)), wanted, x)
    return folded or generic(wanted, [aligned(x, wanted)], lambda element: element)


def fitted(x: Tensor, shape: Shape) -> Tensor:
    """Requires a tensor to broadcast to a shape without changing it."""
    if x.rank > len(shape):
        raise MisfitError(f"an input has {x.rank} dimensions, where at most {len(shape)} fit")
    for size, wanted in zip(x.shape[::-1], shape[::-1], strict=False):
        fits = sizes.either(sizes.equal(size, wanted), sizes.equal(size, 1))
        require(fits, f"{size} must equal {wanted}, or be broadcast from 1")
    return aligned(x, shape)[0]


def with_shape(x: Tensor, shape: Sequence[Size]) -> Tensor:
    """Requires a tensor to have a shape."""
    for size, wanted in zip(x.require_rank(len(shape)).shape, shape, strict=True):
        require_equal(size, wanted)
    return x


def tile(x: Tensor, repeats: Sequence[Size]) -> Tensor:
    x.require_rank(len(repeats))
    for count in repeats:
        require_at_least(count, 0)
    pairs = list(zip(repeats, x.shape, strict=True))
    spaced = reshape(x, [each for size in x.shape for each in (1, size)])
    repeated = expand(spaced, [each for pair in pairs for each in pair])
    return reshape(repeated, [count * size for count, size in pairs])


def in_reach(place: Size) -> Size:
    """Cuts a slice's bound or step, which may be INT64_MAX, to a number that means the same."""
    return max(min(place, TO_THE_END), -TO_THE_END) if isinstance(place, int) else place


def span(size: Size, start: Size | None, end: Size | None, step: Size = 1) -> Span:
    """Returns what `start:end:step` picks from an axis, as in Python."""
    require(1 - sizes.equal(step, 0), "its step must not be 0")
    is_forward = sizes.at_least(step, 1)
    low, high = is_forward - 1, size + is_forward - 1

    def inside(bound: Size | None, default: Size) -> Size:
        if bound is None:
            return default
        if isinstance(bound, int) and abs(bound) >= TO_THE_END:
            return high if bound > 0 else low
        if bound == 0 and is_forward == 1:
            return 0
        from_start, from_end = sizes.minimum(bound, high), sizes.maximum(bound + size, low)
        return sizes.select(sizes.at_least(bound, 0), from_start, from_end)

    first = inside(start, sizes.select(is_forward, low, high))
    last = inside(end, sizes.select(is_forward, high, low))
    if is_forward == 1 and (first == 0 or last == size):
        distance = last - first
        sizes.facts().note_at_least(distance, 0)
    else:
        distance = sizes.maximum(sizes.select(is_forward, last - first, first - last), 0)
    step = in_reach(step)
    return Span(first, sizes.rounded_up(distance, sizes.select(is_forward, step, -step)), step)


def take(x: Tensor, spans: Mapping[int, Span]) -> Tensor:
    """Returns the part of a tensor that lies in a span along each of some axes."""
    every = [spans.get(axis, Span(0, size)) for axis, size in enumerate(x.shape)]
    starts, shape, steps = (
        tuple(sizes.resolved(getattr(each, name)) for each in every)
        for name in ("start", "length", "step")
    )
    # MLIR rejects a start at the end of an axis, unless it sees that the length is 0.
    shape = tuple(0 if at == end else n for at, end, n in zip(starts, x.shape, shape, strict=True))
    steps = tuple(1 if length == 1 else step for length, step in zip(shape, steps, strict=True))
    if shape == x.shape and all(step == 1 for step in steps):
        return x
    if 0 in shape:
        return tensors.nothing(shape, x.element)
    if x.is_empty:
        return tensors.empty(shape, x.element)
    is_forward = all(isinstance(step, int) and step > 0 for step in steps)
    if not is_forward or (
        x.data is not None and tensors.is_few(shape) and tensors.is_fixed(starts)
    ):

        def element(*indices: Scalar) -> Scalar:
            places = zip(indices, starts, steps, strict=True)
            return element_at(x, [at * step + start for at, start, step in places])

        return generate(shape, element)
    text = f"{mixed(starts)} {mixed(shape)} {mixed(steps)} : {x.type}"
    wanted = tensors.tensor_type(shape, x.element)
    whole = x.apart if x.is_widened and set(steps) != {1} else x.value
    (name,) = current().emit(f"tensor.extract_slice {whole}{text} to {wanted}")
    found = tensors.result(name, x.element, shape, x)
    if found.count == 1:
        # IREE would fold a reshape into it, and give the slice more axes than its source has.
        return tensors.result(found.apart, x.element, shape, x)
    return replace(found, is_part=True)


def part(x: Tensor, axis: int, start: Size, length: Size) -> Tensor:
    return take(x, {x.axis(axis): Span(start, length)})


def entry(x: Tensor, axis: int, place: Size) -> Tensor:
    """Returns what lies at one position of an axis, without that axis."""
    return squeeze(part(x, axis, place, 1), axis)


def reverse(x: Tensor, *axes: int) -> Tensor:
    return take(x, {x.axis(axis): Span(x.shape[axis] - 1, x.shape[axis], -1) for axis in axes})


def split(x: Tensor, axis: int, lengths: Sequence[Size]) -> list[Tensor]:
    for length in lengths:
        require_at_least(length, 0)
    require_equal(sum(lengths), x.shape[x.axis(axis)])
    return [part(x, axis, sum(lengths[:n]), length) for n, length in enumerate(lengths)]


def put(x: Tensor, update: Tensor, starts: Sequence[Size]) -> Tensor:
    """Writes a tensor into another, from a corner at which it fits. `x` must be `owned`."""
    if update.is_empty:
        return x
    place = f"{mixed(starts)} {mixed(update.shape)} {[1] * x.rank}"
    text = f"tensor.insert_slice {update.value} into {x.value}{place} : {update.type} into {x.type}"
    return tensors.result(current().emit(text)[0], x.element, x.shape)


def concatenate(parts: Sequence[Tensor], axis: int) -> Tensor:
    first = parts[0]
    axis = first.axis(axis)
    for other in parts[1:]:
        if other.element != first.element:
            raise MisfitError(f"its inputs are {first.element} and {other.element}")
        with_shape(other.require_rank(first.rank), _with(first.shape, axis, other.shape[axis]))
    shape = _with(first.shape, axis, sum(each.shape[axis] for each in parts))
    parts = [each for each in parts if not each.is_empty]
    if len(parts) < 2:
        return parts[0] if parts else tensors.nothing(shape, first.element)
    if folded := _moved(lambda *arrays: np.concatenate(arrays, axis), shape, *parts):
        return folded
    values, types = ", ".join(each.value for each in parts), ", ".join(each.type for each in parts)
    wanted = tensors.tensor_type(shape, first.element)
    (name,) = current().emit(f"tensor.concat dim({axis}) {values} : ({types}) -> {wanted}")
    return tensors.result(name, first.element, shape)


def stack(parts: Sequence[Tensor], axis: int) -> Tensor:
    return concatenate([unsqueeze(each, axis) for each in parts], axis)


def pad(
    x: Tensor,
    pads: Sequence[tuple[Size, Size]],
    mode: PadMode = "constant",
    filler: float | Tensor = 0,
) -> Tensor:
    """Adds elements before and after each axis. A negative number takes them away."""
    x.require_rank(len(pads))
    shape = tuple(low + size + high for (low, high), size in zip(pads, x.shape, strict=True))
    tensors.require_room(shape)
    spans = {}
    for axis, ((low, high), size) in enumerate(zip(pads, x.shape, strict=True)):
        start = sizes.minimum(sizes.maximum(-low, 0), size)
        spans[axis] = Span(start, sizes.maximum(size - start - sizes.maximum(-high, 0), 0))
    x = take(x, spans)
    if x.shape == tuple(map(sizes.resolved, shape)):
        return x
    if 0 in shape:
        return tensors.nothing(shape, x.element)
    lows = [
        sizes.minimum(sizes.maximum(low, 0), whole)
        for (low, _), whole in zip(pads, shape, strict=True)
    ]
    if mode != "constant":
        return _repeated(x, lows, shape, mode)
    if not isinstance(filler, Tensor):
        filler = tensors.constant(filler, x.element)
    filler = reshape(filler, ())
    highs = [whole - low - size for whole, low, size in zip(shape, lows, x.shape, strict=True)]
    if filler.numbers is None or x.is_empty or not tensors.is_fixed([*lows, *highs]):
        return put(owned(expand(filler, shape)), x, lows)
    if x.known is not None and tensors.is_few(shape):
        widths = list(zip(tensors.fixed(lows), tensors.fixed(highs), strict=True))
        return tensors.constant(
            np.pad(x.known, widths, constant_values=filler.numbers.item()), x.element
        )
    program, mlir = current(), x.element.mlir
    number = program.on_host(
        f"arith.constant {scalars.literal(filler.numbers, x.element)} : {mlir}"
    )
    places = ", ".join(f"{program.fresh()}: index" for _ in shape)
    (name,) = program.emit(
        f"tensor.pad {x.value} low{lows} high{highs} {{\n^bb0({places}):\n"
        f"tensor.yield {number} : {mlir}\n}} : {x.type} to {tensors.tensor_type(shape, x.element)}"
    )
    return tensors.result(name, x.element, shape)


def _repeated(x: Tensor, lows: Sequence[Size], shape: Shape, mode: PadMode) -> Tensor:
    for size, whole in zip(x.shape, shape, strict=True):
        has_source = sizes.either(sizes.at_least(size, 1), sizes.equal(whole, 0))
        require(has_source, "an empty axis has nothing to pad with")

    def source(at: Scalar, low: Size, size: Size, whole: Size) -> Scalar:
        return at if sizes.resolved(whole) == size else folded_in(at - low, size, mode)

    return generate(shape, lambda *at: element_at(x, list(map(source, at, lows, x.shape, shape))))


def folded_in(place: Scalar, size: Size, mode: PadMode) -> Scalar:
    """Returns the position inside an axis whose element padding repeats at some place."""
    if mode == "edge":
        return place.clamp(0, size - 1)
    period = sizes.maximum({"wrap": size, "reflect": 2 * size - 2, "symmetric": 2 * size}[mode], 1)
    rest = (
        place if mode == "wrap" else where(place < 0, -place - int(mode == "symmetric"), place)
    ) % period
    if mode == "wrap":
        return where(rest < 0, rest + period, rest)
    return where(rest < size, rest, scalars.known(period - int(mode == "symmetric"), INDEX) - rest)


def _with(shape: Shape, axis: int, size: Size) -> Shape:
    return (*shape[:axis], sizes.resolved(size), *shape[axis + 1 :])


def _moved(move: Callable[..., Array], shape: Shape, *operands: Tensor) -> Tensor | None:
    """Moves known elements at compile time."""
    arrays = [each.known for each in operands if each.known is not None]
    if len(arrays) < len(operands) or not tensors.is_few(shape):
        return None
    if any(each.dtype == object for each in arrays):
        arrays = list(map(tensors.as_objects, arrays))
    return tensors.constant(move(*arrays), operands[0].element)
