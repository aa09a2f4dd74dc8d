"""How a kernel cuts its work into blocks. Reading this loads neither NumPy nor MLIR."""

import re
from dataclasses import dataclass

# IREE allows a dispatch 32 KiB of stack, which is also the size of the first cache.
_STAGE_WORDS = 4096
_SUM_WORDS = 3584
_SCORE_WORDS = 3520
_MOST_ROWS = 96
_MOST_KEYS = 64
_MOST_TILE_ROWS = 16
_MOST_TILE_VECTORS = 4


@dataclass(frozen=True)
class Tile:
    """The sums that a kernel keeps in registers: some rows, each of some vectors."""

    rows: int
    vectors: int

    @classmethod
    def parse(cls, text: str) -> "Tile":
        """Reads `ROWSxVECTORS`, or raises ValueError."""
        found = re.fullmatch(r"\s*(\d\d?)\s*[xX\u00d7]\s*(\d)\s*", text)
        tile = cls(int(found[1]), int(found[2])) if found else cls(0, 0)
        if not (1 <= tile.rows <= _MOST_TILE_ROWS and 1 <= tile.vectors <= _MOST_TILE_VECTORS):
            raise ValueError(
                f"a tile is 1 to {_MOST_TILE_ROWS} rows by 1 to {_MOST_TILE_VECTORS} vectors, "
                'such as "6x2"'
            )
        return tile

    def __str__(self) -> str:
        return f"{self.rows}x{self.vectors}"


@dataclass(frozen=True)
class Schedule:
    """The block sizes of a GEMM."""

    mr: int
    """The rows of sums that the microkernel keeps in registers."""
    nr: int
    """Their columns, which is the width of a panel."""
    kc: int
    """The steps along the depth that are widened at a time, to stay in the first cache."""
    mc: int
    """The rows that a workgroup takes. Their sums wait on the stack."""
    streamed_rows: int = 0
    """So many rows, if any, use each weight as it is read, with no stage."""

    @classmethod
    def of(
        cls,
        tile: Tile,
        lanes: int,
        rows: int | None,
        streamed_rows: int = 0,
        steps: int = 16,
        beside: int = 0,
    ) -> "Schedule":
        """Fills the stack. Two more rows of sums hold a spare row's, and those of the weights.

        KC is a multiple of `steps`, for each of which the stage has `beside` further rows.
        """
        nr = tile.vectors * lanes
        mr, mc = _rows(tile, rows, _SUM_WORDS // nr - 2)
        return cls(mr, nr, _STAGE_WORDS // nr // (steps + beside) * steps, mc, streamed_rows)

    @classmethod
    def of_attention(cls, tile: Tile, lanes: int, rows: int | None, keys: int | None) -> "Schedule":
        """KC is also the keys that are taken at a time, which are whole panels of the scores."""
        nr = tile.vectors * lanes
        kc = nr * min(max(_MOST_KEYS // nr, 1), -(-(keys or _MOST_KEYS) // nr))
        mr, mc = _rows(tile, rows, _SCORE_WORDS // kc - 1)
        return cls(mr, nr, kc, mc)


def _rows(tile: Tile, rows: int | None, most: int) -> tuple[int, int]:
    """Returns MR and MC. A static number of rows is shared evenly among the workgroups."""
    mr = min(tile.rows, rows or tile.rows)
    tiles = max(min(most, _MOST_ROWS) // mr, 1)
    if rows:
        needed = -(-rows // mr)
        tiles = -(-needed // -(-needed // tiles))
    return mr, tiles * mr
