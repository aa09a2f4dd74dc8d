"""Reading and writing at indices that are data. An index outside its axis fails the call."""

from collections.abc import Callable, Sequence

from hoistcheck.lowering import moves, procedures, scalars, sizes, tensors
from hoistcheck.lowering.casts import cast
from hoistcheck.lowering.elements import BOOL, I64, INDEX, U8
from hoistcheck.lowering.errors import ABOUT_VALUES, MisfitError
from hoistcheck.lowering.program import Check, current, require, require_at_least, require_equal
from hoistcheck.lowering.readback import require_each
from hoistcheck.lowering.scalars import Scalar, element_at, where
from hoistcheck.lowering.sizes import Size
from hoistcheck.lowering.structured import elementwise, generate, generic, owned, position
from hoistcheck.lowering.tensors import Shape, Tensor

Combine = Callable[[Scalar, Scalar], Scalar]


def require_inside(indices: Tensor, size: Size, *, wraps: bool = True) -> None:
    """Checks indices into an axis. If it `wraps`, a negative one counts from the end."""
    if not indices.element.is_integer:
        raise MisfitError(f"its indices are {indices.element}")
    cause = (
        f"an index lies outside an axis of {size}"
        if isinstance(size, int)
        else "an index lies outside its axis"
    )

    def is_inside(index: Scalar) -> Scalar:
        wide = cast(index, I64)
        return (wide < size) & (wide >= (-size if wraps else 0))

    def check() -> bool:
        # Even a clamped index would be outside an empty axis.
        has_room = sizes.either(sizes.at_least(size, 1), sizes.equal(indices.count, 0))
        if has_room == 0:
            raise MisfitError(cause)
        current().check(Check(has_room, f"{current().subject} {ABOUT_VALUES}: {cause}"))
        require_each(is_inside, indices, cause=cause)
        return True

    current().once((indices, "inside", size, wraps), check)


def inside(index: Scalar, size: Size) -> Scalar:
    """Returns a checked index as a position, which is inside its axis even if the check fails."""
    place = cast(index, INDEX)
    place = where(place < 0, place + size, place)
    if isinstance(size, int) and place.limits[0] >= 0 and place.limits[1] < size:
        return place
    return place.clamp(0, size - 1)


def gather(x: Tensor, indices: Tensor, axis: int, batch: int = 0, *, wraps: bool = True) -> Tensor:
    """Puts the axes of `indices` in the place of one. The first `batch` axes of both are shared."""
    axis = x.axis(axis)
    if not 0 <= batch <= min(axis, indices.rank):
        raise MisfitError(f"it has {batch} batch dimensions before axis {axis}")
    for size, other in zip(x.shape[:batch], indices.shape[:batch], strict=True):
        require_equal(size, other)
    size, own = x.shape[axis], indices.shape[batch:]
    require_inside(indices, size, wraps=wraps)
    shape = (*x.shape[:axis], *own, *x.shape[axis + 1 :])
    if indices.count == 1 and indices.known is not None and x.data is None and not batch:
        (place,) = tensors.as_objects(indices.known).flat
        place = sizes.select(sizes.at_least(place, 0), place, place + size)
        return moves.reshape(moves.part(x, axis, place, 1), shape)

    def element(index: Scalar, at: Sequence[Scalar]) -> Scalar:
        return element_at(x, [*at[:axis], inside(index, size), *at[axis + len(own) :]])

    return _looked_up(shape, indices, [*range(batch), *range(axis, axis + len(own))], element)


def gather_elements(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """Reads an element for each index, whose other coordinates are the index's own."""
    axis = _require_within(x, indices, axis)

    def element(index: Scalar, at: Sequence[Scalar]) -> Scalar:
        return element_at(x, [*at[:axis], inside(index, x.shape[axis]), *at[axis + 1 :]])

    return _looked_up(indices.shape, indices, range(x.rank), element)


def _require_within(x: Tensor, indices: Tensor, axis: int) -> int:
    axis = x.axis(axis)
    for other, size in enumerate(indices.require_rank(x.rank).shape):
        if other != axis:
            require_at_least(x.shape[other], size)
    require_inside(indices, x.shape[axis])
    return axis


def _looked_up(
    shape: Shape,
    indices: Tensor,
    loops: Sequence[int],
    element: Callable[[Scalar, Sequence[Scalar]], Scalar],
) -> Tensor:
    if indices.data is not None and tensors.is_few(shape):
        return generate(shape, lambda *at: element(element_at(indices, [at[n] for n in loops]), at))
    return generic(
        shape,
        [(indices, list(loops))],
        lambda index: element(index, [position(n) for n in range(len(shape))]),
    )


def gather_nd(x: Tensor, indices: Tensor, batch: int = 0, *, wraps: bool = True) -> Tensor:
    """The last axis of `indices` holds coordinates along the axes of `x` after its `batch`."""
    if not 0 <= batch < indices.rank:
        raise MisfitError(f"it has {batch} batch dimensions")
    offsets, depth = _offsets(indices, x.shape[batch:], wraps)
    rows = moves.reshape(
        x,
        (
            *x.shape[:batch],
            sizes.product(x.shape[batch : batch + depth]),
            *x.shape[batch + depth :],
        ),
    )
    for size, other in zip(x.shape[:batch], offsets.shape[:batch], strict=True):
        require_equal(size, other)

    def element(offset: Scalar, at: Sequence[Scalar]) -> Scalar:
        return element_at(rows, [*at[:batch], cast(offset, INDEX), *at[offsets.rank :]])

    shape = (*offsets.shape, *rows.shape[batch + 1 :])
    return _looked_up(shape, offsets, range(offsets.rank), element)


def _offsets(indices: Tensor, shape: Shape, wraps: bool) -> tuple[Tensor, int]:
    """Returns each tuple of coordinates as one row-major position, and the tuples' length."""
    depth = indices.shape[indices.axis(-1)]
    if not isinstance(depth, int) or depth > len(shape):
        raise MisfitError(f"its indices have {depth} coordinates for {len(shape)} axes")
    columns = [moves.entry(indices, -1, axis) for axis in range(depth)]
    for column, size in zip(columns, shape, strict=False):
        require_inside(column, size, wraps=wraps)

    def offset(*at: Scalar) -> Scalar:
        total = scalars.index(0)
        for axis, size in enumerate(shape[:depth]):
            total = total * size + inside(element_at(indices, [*at, axis]), size)
        return cast(total, I64)

    return generate(indices.shape[:-1], offset), depth


def scatter_nd(
    x: Tensor,
    indices: Tensor,
    updates: Tensor,
    combine: Combine | None = None,
    *,
    wraps: bool = True,
) -> Tensor:
    """Writes slices at some coordinates, in order. Without `combine`, the last one wins."""
    offsets, depth = _offsets(indices, x.shape, wraps)
    moves.with_shape(updates, (*offsets.shape, *x.shape[depth:]))
    return _scattered(x, offsets, updates, sizes.product(x.shape[depth:]), combine)


def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, axis: int, combine: Combine | None = None
) -> Tensor:
    """Undoes `gather_elements`."""
    axis = _require_within(x, indices, axis)
    moves.with_shape(updates, indices.shape)

    def offset(index: Scalar, at: Sequence[Scalar]) -> Scalar:
        total = scalars.index(0)
        for other, size in enumerate(x.shape):
            total = total * size + (inside(index, size) if other == axis else at[other])
        return cast(total, I64)

    return _scattered(
        x, _looked_up(indices.shape, indices, range(x.rank), offset), updates, 1, combine
    )


def _scattered(
    x: Tensor, offsets: Tensor, updates: Tensor, width: Size, combine: Combine | None
) -> Tensor:
    if updates.element != x.element:
        raise MisfitError(f"its inputs are {x.element} and {updates.element}")
    if updates.is_empty or x.is_empty:
        return x
    if x.element == BOOL:
        x, updates = (elementwise(lambda e: cast(e, U8), each) for each in (x, updates))
        written = _scattered(
            x, offsets, updates, width, combine and (lambda a, b: combine(a, b).min(1))
        )
        return elementwise(lambda e: cast(e, BOOL), written)
    x = owned(x)
    with procedures.writing("scatter") as (code, _):
        places, given, target = code.input(offsets), code.input(updates), code.updated(x)
        with code.each(offsets.count) as row:
            start = cast(places[row], INDEX) * width
            with code.each(width) as column:
                new = given[row * width + column]
                target[start + column] = combine(target[start + column], new) if combine else new
    return code.results[0]


def overwrite(x: Tensor, update: Tensor, corner: Callable[..., Sequence[Scalar]]) -> Tensor:
    """Returns `x` with a block replaced. `corner` gives its start, from an element's position."""
    if update.element != x.element:
        raise MisfitError(f"its inputs are {x.element} and {update.element}")
    for size, whole in zip(update.require_rank(x.rank).shape, x.shape, strict=True):
        require(sizes.at_least(whole, size), f"an update of {size} does not fit an axis of {whole}")
    if update.is_empty:
        return x
    # An element that is not replaced still reads one, so a dynamic update must have one to read.
    readable = moves.pad(update, [(0, 1 - sizes.at_least(size, 1)) for size in update.shape])

    def element(old: Scalar) -> Scalar:
        at = [position(n) for n in range(x.rank)]
        places, is_new = [], scalars.known(True, BOOL)
        for place, start, size in zip(at, corner(*at), update.shape, strict=True):
            is_new = is_new & (place >= start) & (place - start < size)
            places.append((place - start).min(size - 1).max(0))
        return where(is_new, element_at(readable, places), old)

    return generic(x.shape, [(x, range(x.rank))], element)
