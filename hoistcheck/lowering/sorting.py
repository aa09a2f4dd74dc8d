"""Ops that go through their elements in some order: scans, sorts, searches and eliminations."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from hoistcheck.lowering import indexing, maths, moves, procedures, scalars, sizes, tensors
from hoistcheck.lowering.casts import cast, widened
from hoistcheck.lowering.elements import BOOL, I32, I64, INDEX, U8, signed
from hoistcheck.lowering.program import require, require_at_least, require_equal
from hoistcheck.lowering.readback import read_one
from hoistcheck.lowering.scalars import Scalar, element_at, reinterpreted, where
from hoistcheck.lowering.sizes import Size
from hoistcheck.lowering.structured import elementwise, full, generate, owned, reduce
from hoistcheck.lowering.tensors import Tensor


def scan(
    x: Tensor,
    axis: int,
    combine: Callable[[Scalar, Scalar], Scalar],
    start: float,
    *,
    exclusive: bool = False,
    backwards: bool = False,
) -> Tensor:
    """Returns the running totals along an axis. An `exclusive` one leaves out its own element."""
    axis = x.axis(axis)
    if x.is_empty:
        return x
    length, inner = x.shape[axis], sizes.product(x.shape[axis + 1 :])
    wide = elementwise(widened, x) if x.element.is_float and x.element.bits < 32 else x
    with procedures.writing("scan", sizes.product(x.shape[:axis])) as (code, row):
        given, totals = code.input(wide), code.output(x.shape, wide.element)
        with code.each(length) as step:
            here = (
                row * length + (scalars.index(length - 1) - step if backwards else step)
            ) * inner
            before = here + (inner if backwards else -inner)
            with code.when(step.equals(0)), code.each(inner) as column:
                totals[here + column] = start if exclusive else given[here + column]
            with code.when(step > 0), code.each(inner) as column:
                term = given[(before if exclusive else here) + column]
                totals[here + column] = combine(totals[before + column], term)
    found = code.results[0]
    return found if wide is x else elementwise(lambda total: cast(total, x.element), found)


def _key(element: Scalar) -> Scalar:
    """Returns an integer that sorts as the element does. -0 equals 0, and NaN is the greatest."""
    if not element.element.is_float:
        return cast(element, U8) if element.element == BOOL else element
    real = widened(element)
    bits = reinterpreted(abs(real), signed(real.element.bits))
    return where(maths.is_nan(real), bits.element.limits[1], where(real < 0, -bits, bits))


def first_in_order(keys: Tensor, count: Size, *, descending: bool) -> Tensor:
    """Sorts [rows, entries, digits], and returns the positions of each row's first `count` entries.

    Of equal entries, the earlier comes first. A heap holds the best so far, with the worst on top.
    """
    rows, length, digits = keys.shape
    require_at_least(count, 0)
    require(sizes.at_least(length, count), f"it takes {count} of {length} elements")
    if 0 in (rows, count):
        return tensors.nothing((rows, count), I64)
    if digits == 0:
        return generate((rows, count), lambda _, place: cast(place, I64))
    keys = elementwise(_key, keys)
    with procedures.writing("sort", rows) as (code, row):
        table, heap, top = code.input(keys), code.output((rows, count), I64), row * count

        def is_after(first: Scalar, second: Scalar) -> Scalar:
            verdict = code.variable(cast(first > second, I32))
            with code.each(digits) as step:
                digit = scalars.index(digits - 1) - step
                a, b = (
                    table[(row * length + cast(e, INDEX)) * digits + digit] for e in (first, second)
                )
                verdict.set(
                    where(a.equals(b), verdict.get(), cast(a < b if descending else a > b, I32))
                )
            return verdict.get().differs(0)

        def sink(entry: Scalar, start: Scalar, end: Scalar) -> None:
            place, going = code.variable(start), code.variable(cast(start * 2 + 1 < end, I32))
            with code.until_zero(going):
                left = place.get() * 2 + 1
                right = (left + 1).min(end - 1)
                child = where(is_after(heap[top + right], heap[top + left]), right, left)
                going.set(0)
                with code.when(is_after(heap[top + child], entry)):
                    heap[top + place.get()] = heap[top + child]
                    place.set(child)
                    going.set(cast(child * 2 + 1 < end, I32))
            heap[top + place.get()] = entry

        whole, zero = scalars.index(count), scalars.index(0)
        with code.each(count) as step:
            place = whole - 1 - step
            sink(cast(place, I64), place, whole)
        with (
            code.each(where(whole > 0, scalars.index(length), 0), count) as place,
            code.when(is_after(heap[top], cast(place, I64))),
        ):
            sink(cast(place, I64), zero, whole)
        with code.each(count, 1) as step:
            last = heap[top + whole - step]
            heap[top + whole - step] = heap[top]
            sink(last, zero, whole - step)
    most = length - 1 if isinstance(length, int) else 2**62
    return replace(code.results[0], range=(0, most))


def top_k(x: Tensor, count: Size, axis: int, *, largest: bool) -> tuple[Tensor, Tensor]:
    """Returns the `count` largest or smallest along an axis in order, and their indices."""
    last = moves.move_axis(x, axis, -1)
    rows = moves.flatten(last, x.rank - 1)
    places = first_in_order(moves.unsqueeze(rows, 2), count, descending=largest)
    values = generate(
        places.shape,
        lambda row, n: element_at(rows, [row, cast(element_at(places, [row, n]), INDEX)]),
    )
    values, places = (
        moves.move_axis(moves.reshape(each, (*last.shape[:-1], count)), -1, axis)
        for each in (values, places)
    )
    return values, places


def true_positions(x: Tensor) -> Tensor:
    """Returns the row-major positions of the elements that are not zero."""
    if x.is_empty:
        return tensors.nothing((0,), I64)
    if x.known is not None and x.numbers is not None:
        return tensors.constant(x.numbers.reshape(-1).nonzero()[0], I64)
    flags = elementwise(lambda element: cast(cast(element, BOOL), U8), x)
    with procedures.writing("find") as (code, _):
        given, places, total = code.input(flags), code.output((x.count,), I64), code.output((), I32)
        found = code.variable(scalars.index(0))
        with code.each(x.count) as place:
            places[found.get()] = cast(place, I64)
            found.set(found.get() + cast(given[place], INDEX))
        total[0] = cast(found.get(), I32)
    most = x.count if isinstance(x.count, int) else tensors.LARGEST_SIZE
    count = read_one(replace(code.results[1], range=(0, most)), "count")
    return moves.part(code.results[0], 0, 0, count)


def coordinates(places: Tensor, shape: tuple[Size, ...]) -> Tensor:
    """Returns [positions, axes] of the coordinates of some row-major positions."""

    def coordinate(number: Scalar, wanted: Scalar) -> Scalar:
        place, found = cast(element_at(places, [number]), INDEX), scalars.index(0)
        for axis in reversed(range(len(shape))):
            size = sizes.maximum(shape[axis], 1)
            found, place = where(wanted.equals(axis), place % size, found), place / size
        return cast(found, I64)

    return generate((places.count, len(shape)), coordinate)


@dataclass(frozen=True)
class Distinct:
    """The distinct entries of a tensor."""

    firsts: Tensor
    """Where each first occurs."""
    inverse: Tensor
    """Which of them each entry is."""
    counts: Tensor


def distinct(x: Tensor, *, in_order: bool) -> Distinct:
    """Finds the distinct rows of a matrix: `in_order` of their values, or else as they occur."""
    length = x.shape[0]
    order = moves.entry(first_in_order(moves.unsqueeze(x, 0), length, descending=False), 0, 0)
    ranked = elementwise(_key, indexing.gather(x, order, 0))
    changes = generate(
        x.shape,
        lambda row, n: cast(
            element_at(ranked, [row, n]).differs(element_at(ranked, [(row - 1).max(0), n])), I32
        ),
    )
    changed = reduce(changes, [1], Scalar.max, 0)
    is_new = generate(
        (length,), lambda n: cast(n.equals(0) | element_at(changed, [n]).differs(0), I64)
    )
    starts = true_positions(is_new)
    ends = moves.part(
        moves.concatenate([starts, tensors.from_sizes([length])], 0), 0, 1, starts.count
    )
    firsts, counts = indexing.gather(order, starts, 0), elementwise(Scalar.__sub__, ends, starts)
    groups = scan(is_new, 0, Scalar.__add__, 0)
    inverse = _placed(elementwise(lambda group: group - 1, groups), order)
    if in_order:
        return Distinct(firsts, inverse, counts)
    earliest = first_in_order(moves.unsqueeze(firsts, 0, 2), starts.count, descending=False)
    earliest = moves.entry(earliest, 0, 0)
    numbers = _placed(generate(earliest.shape, lambda n: cast(n, I64)), earliest)
    firsts, counts = (indexing.gather(each, earliest, 0) for each in (firsts, counts))
    return Distinct(firsts, indexing.gather(numbers, inverse, 0), counts)


def _placed(values: Tensor, places: Tensor) -> Tensor:
    return indexing.scatter_elements(full(values.shape, 0, I64), places, values, 0)


def determinant(x: Tensor) -> Tensor:
    """Of each square matrix in the last two axes, by elimination with the largest pivots."""
    size, batch = require_equal(x.shape[x.axis(-2)], x.shape[-1]), x.shape[:-2]
    if x.is_empty:
        return full(batch, 1, x.element)
    wide = owned(elementwise(widened, x))
    with procedures.writing("determinant", sizes.product(batch)) as (code, number):
        cells, results = code.updated(wide), code.output(batch, wide.element)

        def at(row: Scalar, column: Scalar) -> Scalar:
            return (number * size + row) * size + column

        total = code.variable(scalars.known(1, wide.element))
        with code.each(size) as step:
            best = code.variable(step)
            with code.each(size, step + 1) as row:
                is_larger = abs(cells[at(row, step)]) > abs(cells[at(best.get(), step)])
                best.set(where(is_larger, row, best.get()))
            with code.each(size, step) as column:
                first, second = at(step, column), at(best.get(), column)
                cells[first], cells[second] = cells[second], cells[first]
            pivot = cells[at(step, step)]
            total.set(total.get() * where(best.get().equals(step), pivot, -pivot))
            with code.when(pivot.differs(0)), code.each(size, step + 1) as row:
                factor = cells[at(row, step)] / pivot
                with code.each(size, step + 1) as column:
                    cells[at(row, column)] -= factor * cells[at(step, column)]
        results[number] = total.get()
    return elementwise(lambda each: cast(each, x.element), code.results[1])


def suppress_overlaps(
    corners: Tensor, scores: Tensor, most: Size, overlap: Tensor, least: Tensor | None
) -> Tensor:
    """Returns [batch, class, box] of the best boxes that overlap no better one by over `overlap`.

    `corners` is [batch, boxes, 4], least corner first, and `scores` is [batch, classes, boxes].
    """
    batch, classes, count = scores.require_rank(3).shape
    moves.with_shape(corners, (batch, count, 4))
    if scores.is_empty:
        return tensors.nothing((0, 3), I64)
    rows = moves.flatten(scores, 2)
    order = first_in_order(moves.unsqueeze(rows, 2), count, descending=True)
    with procedures.writing("suppress", batch * classes) as (code, row):
        boxes, ranked, marks = code.input(corners), code.input(order), code.input(rows)
        limit, floor = code.input(overlap)[0], code.input(least)[0] if least else None
        kept, chosen = code.output(order.shape, U8), code.output(order.shape, I64)

        def box(number: Scalar) -> list[Scalar]:
            return [
                boxes[(row / sizes.maximum(classes, 1) * count + cast(number, INDEX)) * 4 + n]
                for n in range(4)
            ]

        found = code.variable(scalars.index(0))
        with code.each(count) as step:
            number = ranked[row * count + step]
            is_wanted = found.get() < most
            if floor is not None:
                is_wanted = is_wanted & (marks[row * count + cast(number, INDEX)] > floor)
            stays = code.variable(cast(is_wanted, U8))
            with code.each(where(is_wanted, found.get(), 0)) as earlier:
                share = _shared_area(box(number), box(chosen[row * count + earlier]))
                stays.set(where(share > limit, 0, stays.get()))
            kept[row * count + step], chosen[row * count + found.get()] = stays.get(), number
            found.set(found.get() + cast(stays.get(), INDEX))
    places = coordinates(true_positions(code.results[0]), scores.shape)
    by_class = moves.reshape(order, scores.shape)

    def selected(number: Scalar, column: Scalar) -> Scalar:
        at = [cast(element_at(places, [number, axis]), INDEX) for axis in range(3)]
        return where(
            column.equals(2), element_at(by_class, at), element_at(places, [number, column])
        )

    return generate(places.shape, selected)


def _shared_area(a: list[Scalar], b: list[Scalar]) -> Scalar:
    """The intersection over the union, or 0 if either is empty."""
    height, width = ((a[n + 2].min(b[n + 2]) - a[n].max(b[n])).max(0) for n in (0, 1))
    first, second = ((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b))
    shared = height * width
    union = first + second - shared
    return where((shared > 0) & (union > 0), shared / union, 0)
