"""The instruction sets that there are kernels for, and the tiles that fit their registers."""

from dataclasses import dataclass, replace

from hoistcheck.codegen.instructions import (
    FMA,
    BlockDot,
    Instruction,
    block_dot,
    intrinsic,
    saturating_dots,
    spelled_out,
)
from hoistcheck.codegen.schedules import Tile
from hoistcheck.codegen.vectors import Registers
from hoistcheck.toolchain.targets import Target


@dataclass(frozen=True, kw_only=True)
class InstructionSet(Registers):
    name: str
    architecture: str
    features: frozenset[str]
    """What a target must have."""
    tiles: tuple[Tile, ...]
    """The best first."""
    instructions: tuple[Instruction, ...]
    block_dots: tuple[BlockDot, ...] = ()
    """For activations that are rounded to 8 bits, the fastest first."""

    def with_quads(self, name: str, feature: str, quads: Instruction) -> "InstructionSet":
        """Returns the set that also has an instruction which multiplies four bytes."""
        return replace(
            self,
            name=name,
            features=self.features | {feature},
            instructions=(*self.instructions, quads),
            block_dots=(block_dot(quads),),
        )

    def instruction(self, group: int) -> Instruction | None:
        """Returns the first that multiplies so many elements in a word."""
        return next((each for each in self.instructions if each.group == group), None)

    def best_tile(self, columns: int | None, rows: int | None = None) -> Tile:
        """Returns the tile that wastes the least on the last panel of so many columns.

        A tile that holds all the rows goes first, as the kernel then needs no stage.
        """

        def cost(tile: Tile) -> float:
            panel = tile.vectors * self.lanes
            computed = -(-(columns or panel) // panel) * panel
            # A narrow tile loads more for each product.
            return computed / (columns or panel) * (1 + 0.2 / tile.vectors + 0.6 / tile.rows)

        whole = [tile for tile in self.tiles if rows and rows <= tile.rows]
        return min(whole or self.tiles, key=cost)

    def best_fold(self, columns: int, run: int) -> tuple[int, Tile] | None:
        """Returns how many steps of a few columns should share a vector, and the tile for that."""

        def cost(fold: int) -> float:
            vectors = -(-columns * fold // self.lanes)
            # With one vector in a row, the loads are slower than the products.
            return max(vectors + 0.2, 1.45) / fold

        tiles = {tile.vectors: tile for tile in self.tiles}
        fits = {fold: tiles.get(-(-columns * fold // self.lanes)) for fold in (2, 4)}
        gains = [f for f in fits if fits[f] and run % f == 0 and cost(f) < 0.85 * cost(1)]
        best = min(gains, key=lambda fold: cost(fold) + 0.03 * fold, default=None)
        return (best, tile) if best and (tile := fits[best]) else None


_PAIRS_256 = intrinsic("vpmaddwd", "i16", "llvm.x86.avx2.pmadd.wd", adds=False)
_PAIRS_512 = intrinsic("vpmaddwd", "i16", "llvm.x86.avx512.pmaddw.d.512", adds=False)

AVX2 = InstructionSet(
    name="AVX2",
    architecture="x86_64",
    features=frozenset({"avx2", "fma"}),
    lanes=8,
    registers=tuple(f"xmm{number}" for number in range(16)),
    permute="llvm.x86.avx2.permps",
    permute_bytes="llvm.x86.avx2.pshuf.b",
    tiles=(Tile(6, 2), Tile(4, 3), Tile(8, 1)),
    instructions=(FMA, _PAIRS_256),
    block_dots=saturating_dots("llvm.x86.avx2.pmadd.ub.sw", _PAIRS_256, "llvm.x86.avx2.psign.b"),
)
AVX_VNNI = AVX2.with_quads(
    "AVX-VNNI", "avxvnni", intrinsic("vpdpbusd", "u8", "llvm.x86.avx512.vpdpbusd.256")
)
AVX512 = InstructionSet(
    name="AVX-512",
    architecture="x86_64",
    features=frozenset({"avx512f", "avx512bw", "avx512dq", "avx512vl"}),
    lanes=16,
    registers=tuple(f"xmm{number}" for number in range(32)),
    permute="llvm.x86.avx512.permvar.sf.512",
    permute_bytes="llvm.x86.avx512.pshuf.b.512",
    has_masks=True,
    tiles=(Tile(6, 4), Tile(8, 3), Tile(8, 2), Tile(8, 1)),
    instructions=(FMA, _PAIRS_512),
    block_dots=saturating_dots("llvm.x86.avx512.pmaddubs.w.512", _PAIRS_512, None),
)
AVX512_VNNI = AVX512.with_quads(
    "AVX-512 VNNI", "avx512vnni", intrinsic("vpdpbusd", "u8", "llvm.x86.avx512.vpdpbusd.512")
)
NEON = InstructionSet(
    name="NEON",
    architecture="aarch64",
    features=frozenset(),
    lanes=4,
    registers=tuple(f"v{number}" for number in range(32)),
    permute_bytes="llvm.aarch64.neon.tbl1.v16i8",
    tiles=AVX512.tiles,
    instructions=(FMA, spelled_out("mla", "i16")),
)
NEON_DOT = NEON.with_quads(
    "NEON with dot products",
    "dotprod",
    intrinsic("sdot", "i8", "llvm.aarch64.neon.sdot.v4i32.v16i8"),
)
PORTABLE = replace(NEON, name="portable", architecture="", registers=(), tiles=AVX2.tiles)
"""For a kernel that a front end asks for, on a CPU that has none of the others."""

INSTRUCTION_SETS = [AVX512_VNNI, AVX512, AVX_VNNI, AVX2, NEON_DOT, NEON]
"""The best first. To add one, list it here."""


def instruction_set_for(target: Target) -> InstructionSet | None:
    """Returns the best instruction set that a compile target has, if there are kernels for one."""
    known = (each for each in INSTRUCTION_SETS if each.architecture == target.architecture)
    return next((each for each in known if each.features <= target.features), None)
