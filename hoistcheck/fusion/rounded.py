"""Whether a layer can round its input to 8 bits, and in which blocks."""

from collections.abc import Sequence
from dataclasses import dataclass

from hoistcheck.codegen.instructions import BlockDot
from hoistcheck.expr.errors import UnsupportedError
from hoistcheck.expr.evaluation import Data
from hoistcheck.expr.indices import extent
from hoistcheck.ir.graph import Node
from hoistcheck.layouts.affine import as_affine
from hoistcheck.layouts.codings import FIELD_CODINGS, QUAD
from hoistcheck.layouts.formats import RangeOfLoad, WeightFormat, read_format
from hoistcheck.layouts.matrix import Matrix
from hoistcheck.layouts.packing import Runs
from hoistcheck.lifting.contractions import as_contraction

_LEAST_BLOCK, _USUAL_BLOCK, _LARGEST_BLOCK = 16, 32, 64
_LARGEST_TABLE = 16
_MOST_STEPS = 6
_RECTIFIERS = ("arith.maximumf", "arith.maxnumf", "arith.select")


@dataclass(frozen=True)
class Rounded:
    """How a weight is stored and multiplied if its layer rounds."""

    format: WeightFormat
    runs: Runs
    """The input's channels, and how many of them share a scale."""
    instruction: BlockDot


def as_rounded(
    matrix: Matrix,
    found: WeightFormat,
    channels: int,
    dots: Sequence[BlockDot],
    most_bytes: float,
    of_load: RangeOfLoad,
    data: Data,
) -> Rounded:
    """`found` is the weight's format for exact products. May raise UnsupportedError."""
    if not dots:
        raise UnsupportedError("this CPU has no instruction that multiplies bytes")
    if found.coding.bits > 8:
        raise UnsupportedError("its weight has more than 8 bits")
    if channels < _LEAST_BLOCK:
        raise UnsupportedError(f"its input has fewer than {_LEAST_BLOCK} channels")
    if not found.coding.has_fields:
        columns, codes = matrix.batch + matrix.columns, found.codes.term
        found = read_format(matrix.term, columns, matrix.depth, of_load, codes, FIELD_CODINGS)
    affine = as_affine(found, data)
    fits = affine and affine.is_whole and (affine.is_linear or len(affine.levels) <= _LARGEST_TABLE)
    if not affine or not fits or (span := int(max(affine.levels) - min(affine.levels))) > 255:
        raise UnsupportedError("its weight is not small integers times a scale")
    runs = _runs(matrix, found, channels, most_bytes)
    return Rounded(found, runs, next(dot for dot in dots if dot.is_exact(span, runs.block)))


def follows_rectifier(node: Node, steps: int = _MOST_STEPS) -> bool:
    """Is a tensor likely to have no negative values? A wrong guess costs only a little time."""
    op = node.op
    if not op or not steps or as_contraction(op):
        return False
    if any(child.name in _RECTIFIERS for child in op.children):
        return True
    sources = (each for each in op.operands[:2] if each.type.is_tensor)
    return any(follows_rectifier(each, steps - 1) for each in sources)


def _runs(matrix: Matrix, found: WeightFormat, channels: int, most_bytes: float) -> Runs:
    """Returns the blocks that take the least work. None reaches across two of the weight's own."""
    depth, columns = matrix.shape[2], extent(matrix.batch + matrix.columns).factor
    shared, group = {side.block for side in found.sides.values()} - {depth}, found.coding.rows

    def fits(runs: Runs) -> bool:
        turn, padded = max(runs.block, group), depth // channels * runs.padded
        if turn % runs.block or turn % group or padded % turn:
            return False
        if shared and (padded > depth or any(each % runs.block for each in shared)):
            return False
        growth = columns * (padded - depth) * found.coding.bits / 8
        return found.bytes(columns, depth) + growth <= most_bytes

    def work(runs: Runs) -> float:
        """A block is scaled once, and rounded in the widest vectors that divide it."""
        narrow = sum(runs.block % lanes > 0 for lanes in (8, 16))
        return runs.padded * (1 + 8 / min(runs.block, _USUAL_BLOCK) + narrow / 20)

    blocks = range(_LEAST_BLOCK, _LARGEST_BLOCK + 1, QUAD)
    if not (fitting := list(filter(fits, (Runs(channels, block) for block in blocks)))):
        raise UnsupportedError(
            f"its channels or its weight's blocks do not divide into blocks of {_LEAST_BLOCK} "
            f"to {_LARGEST_BLOCK}"
        )
    return min(fitting, key=work)
