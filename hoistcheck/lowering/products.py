"""Matmuls and einsums. Floats are summed in at least float32, and 8-bit integers exactly."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from hoistcheck.lowering import moves, reductions, scalars
from hoistcheck.lowering.casts import cast, widened
from hoistcheck.lowering.elements import F32, I32, Element
from hoistcheck.lowering.errors import MisfitError
from hoistcheck.lowering.program import require_equal
from hoistcheck.lowering.scalars import Scalar, element_at
from hoistcheck.lowering.sizes import Size
from hoistcheck.lowering.structured import (
    Access,
    Reduction,
    aligned,
    broadcast_shapes,
    elementwise,
    generate,
    generic,
    view,
)
from hoistcheck.lowering.tensors import Steps, Tensor

Labels = Sequence[Hashable]

_DEEPEST_EXACT = 2**31 // 255**2
"""The most products of two bytes that 32 bits can always sum."""


@dataclass(frozen=True)
class Factor:
    """An operand of a product. If it has a `zero`, it is bytes from which that is taken first."""

    tensor: Tensor
    zero: int | None = None
    padding: int | None = None
    """What a convolution pads it with, if that is not its zero."""

    @classmethod
    def centred(cls, codes: Tensor, zero: Tensor | None) -> "Factor":
        """A zero point that is not one known number is taken off by an op of its own."""
        numbers = None if zero is None else zero.numbers
        if zero is None or (numbers is not None and (numbers == numbers.flat[0]).all()):
            return cls(codes, 0 if numbers is None else int(numbers.flat[0]))
        return cls(less_zero(codes, zero))

    def read(self, element: Scalar) -> Scalar:
        return widened(element) if self.zero is None else cast(element, I32) - self.zero


def less_zero(codes: Tensor, zero: Tensor | None) -> Tensor:
    """Returns integers less their zero point, in 32 bits."""
    if zero is None:
        return reductions.converted(codes, I32)
    zero = moves.fitted(zero, codes.shape)
    return elementwise(lambda code, centre: cast(code, I32) - cast(centre, I32), codes, zero)


def sum_products(
    shape: Sequence[Size],
    depth: Sequence[Size],
    factors: tuple[Factor, Factor],
    accesses: Sequence[Access],
) -> Tensor:
    """The loops are the result's `shape`, and then the `depth` that is summed."""

    def term(left: Scalar, right: Scalar) -> Scalar:
        return factors[0].read(left) * factors[1].read(right)

    if all(size == 1 for size in depth):
        units = range(len(shape), len(shape) + len(depth))
        if all(isinstance(dim, int | None) for _, dims in accesses for dim in dims):
            return generic(
                shape,
                [(x, [None if d in units else d for d in dims]) for x, dims in accesses],
                term,
            )
    return generic(shape, accesses, term, Reduction(depth, Scalar.__add__, 0))


def contract(
    left: Factor, left_labels: Labels, right: Factor, right_labels: Labels, kept: Labels
) -> Tensor:
    """Multiplies along equal labels, and sums those that are not `kept`. A kept size broadcasts."""
    operands = (left.tensor, left_labels), (right.tensor, right_labels)
    found: dict[Hashable, Size] = {}
    for x, labels in operands:
        for label, size in zip(labels, x.shape, strict=True):
            if label in found and label not in kept:
                require_equal(found[label], size)
            (found[label],) = broadcast_shapes((found.get(label, 1),), (size,))
    loops = [*kept, *(label for label in found if label not in kept)]
    accesses: list[Access] = []
    for x, labels in operands:
        stretched, _ = aligned(x, tuple(found[label] for label in labels))
        dims = [
            None if size == 1 and label in kept else loops.index(label)
            for label, size in zip(labels, stretched.shape, strict=True)
        ]
        accesses.append((stretched, dims))
    lengths = [found[label] for label in loops]
    return sum_products(lengths[: len(kept)], lengths[len(kept) :], (left, right), accesses)


def matmul_labels(
    left: Tensor, right: Tensor, *, left_transposed: bool = False, right_transposed: bool = False
) -> tuple[Labels, Labels, Labels]:
    """Returns the labels of NumPy's matmul: the left's, the right's and the result's."""
    if not left.rank or not right.rank:
        raise MisfitError("it cannot multiply a scalar")
    batch = [*range(max(left.rank, right.rank, 2) - 2)]
    sides = []
    for x, own, flipped in (
        (left, ["m", "k"], left_transposed),
        (right, ["k", "n"], right_transposed),
    ):
        matrix = own[::-1] if flipped else own
        sides.append(["k"] if x.rank == 1 else [*batch[len(batch) + 2 - x.rank :], *matrix])
    return (
        sides[0],
        sides[1],
        [*batch, *(label for label in "mn" if label in (*sides[0], *sides[1]))],
    )


def matmul(left: Tensor, right: Tensor, **transposed: bool) -> Tensor:
    """Returns the sums, which are float32 for narrower floats."""
    if left.element != right.element:
        raise MisfitError(f"its inputs are {left.element} and {right.element}")
    ours, theirs, kept = matmul_labels(left, right, **transposed)

    def multiply(a: Factor, b: Factor) -> Tensor:
        return contract(a, ours, b, theirs, kept)

    def scale_of(scale: Tensor, rank: int) -> Tensor | None:
        by_label = dict(zip(theirs, scale.shape, strict=True))
        return moves.along(scale, rank - 1, rank) if by_label.get("n", 1) == scale.count else None

    depth = right.shape[list(theirs).index("k")]
    return in_integers(left, right, depth, len(kept), multiply, scale_of) or multiply(
        Factor(left), Factor(right)
    )


def in_integers(
    left: Tensor,
    right: Tensor,
    depth: Size,
    rank: int,
    multiply: Callable[[Factor, Factor], Tensor],
    scale_of: Callable[[Tensor, int], Tensor | None],
) -> Tensor | None:
    """Multiplies two dequantized tensors as the bytes that they came from, if their scales allow.

    `scale_of` lines the right one's scales up with a result of some rank, unless they are summed.
    """
    first, second = left.steps, right.steps
    if not _are_bytes(first) or not _are_bytes(second) or not first or not second:
        return None
    if first.scale.count != 1 or not isinstance(depth, int) or depth > _DEEPEST_EXACT:
        return None
    scale = view(second.scale, ()) if second.scale.count == 1 else scale_of(second.scale, rank)
    if scale is None:
        return None
    sums = multiply(*(Factor.centred(each.codes, each.zero) for each in (first, second)))
    return elementwise(
        lambda total, a, b: cast(total, F32) * (a * b), sums, view(first.scale, ()), scale
    )


def _are_bytes(steps: Steps | None) -> bool:
    if steps is None or steps.scale.element != F32:
        return False
    element: Element = steps.codes.element
    return element.is_integer and element.bits == 8


def einsum(operands: Sequence[tuple[Tensor, Labels]], kept: Labels) -> Tensor:
    """Multiplies the operands from the left, summing each label once nothing else needs it."""
    element = operands[0][0].element
    parts = [_diagonal(x, labels) for x, labels in operands]
    found, ours = parts[0]
    for number, (other, theirs) in enumerate(parts[1:], 2):
        later = {*kept, *(label for _, labels in parts[number:] for label in labels)}
        for label in set(ours) & set(theirs) - later:
            # A size of 1 broadcasts along a summed label too.
            if 1 in (found.shape[list(ours).index(label)], other.shape[list(theirs).index(label)]):
                later.add(label)
        found, ours = _summed(found, ours, later | set(theirs))
        other, theirs = _summed(other, theirs, later | set(ours))
        needed = [label for label in dict.fromkeys([*kept, *ours, *theirs]) if label in later]
        needed = [label for label in needed if label in (*ours, *theirs)]
        found, ours = contract(Factor(found), ours, Factor(other), theirs, needed), needed
    found, ours = _summed(found, ours, set(kept))
    if set(kept) != set(ours) or len(kept) != len(ours):
        raise MisfitError("its result has a label twice, or one that no input has")
    return reductions.converted(
        moves.transpose(found, [list(ours).index(label) for label in kept]), element
    )


def _summed(x: Tensor, labels: Labels, needed: set[Hashable]) -> tuple[Tensor, Labels]:
    axes = [axis for axis, label in enumerate(labels) if label not in needed]
    found = reductions.total(reductions.wide(x), axes, keep=False) if axes else x
    return found, [label for label in labels if label in needed]


def _diagonal(x: Tensor, labels: Labels) -> tuple[Tensor, Labels]:
    x.require_rank(len(labels))
    distinct, labels = list(dict.fromkeys(labels)), list(labels)
    if distinct == labels:
        return x, labels
    for label, size in zip(labels, x.shape, strict=True):
        require_equal(size, x.shape[labels.index(label)])

    def element(*at: scalars.Scalar) -> Scalar:
        return element_at(x, [at[distinct.index(label)] for label in labels])

    return generate([x.shape[labels.index(label)] for label in distinct], element), distinct
