"""The instruction sets that there are kernels for, and the tiles that fit their registers."""

from dataclasses import dataclass, field, replace

from hoistcheck.codegen.schedules import Tile
from hoistcheck.toolchain.targets import Target, TargetKind


@dataclass(frozen=True)
class Dot:
    """An instruction that adds, to each 32-bit lane, the products of the integers in a word."""

    group: int
    """How many integers a word holds: two of 16 bits, or four of 8."""
    intrinsic: str | None = None
    """Without one, it is spelled out in plain arithmetic."""
    accumulates: bool = True
    """Whether the intrinsic takes the sum so far."""
    unsigned_inputs: bool = False
    """Whether it reads the activations' bytes as unsigned. Weights are always signed."""


@dataclass(frozen=True)
class InstructionSet:
    """An instruction set."""

    name: str
    lanes: int
    """The 32-bit elements in a vector."""
    tiles: tuple[Tile, ...]
    """The best first."""
    registers: tuple[str, ...]
    """LLVM's names for those that hold vectors."""
    pairs: Dot = field(default_factory=lambda: Dot(2))
    quads: Dot | None = None
    permute: str | None = None
    """The intrinsic that looks lanes up in one vector of floats."""
    has_masks: bool = False
    """Whether a masked load or store is as quick as a whole one."""


AVX512 = InstructionSet(
    "AVX-512",
    lanes=16,
    tiles=(Tile(6, 4), Tile(8, 3), Tile(8, 2), Tile(8, 1)),
    registers=tuple(f"xmm{number}" for number in range(32)),
    pairs=Dot(2, "llvm.x86.avx512.pmaddw.d.512", accumulates=False),
    permute="llvm.x86.avx512.permvar.sf.512",
    has_masks=True,
)
AVX512_VNNI = replace(
    AVX512,
    name="AVX-512 VNNI",
    quads=Dot(4, "llvm.x86.avx512.vpdpbusd.512", unsigned_inputs=True),
)
AVX2 = InstructionSet(
    "AVX2",
    lanes=8,
    tiles=(Tile(6, 2), Tile(4, 3), Tile(8, 1)),
    registers=AVX512.registers[:16],
    pairs=Dot(2, "llvm.x86.avx2.pmadd.wd", accumulates=False),
    permute="llvm.x86.avx2.permps",
)
NEON = InstructionSet(
    "NEON", lanes=4, tiles=AVX512.tiles, registers=tuple(f"v{number}" for number in range(32))
)
NEON_DOT = replace(
    NEON, name="NEON with dot products", quads=Dot(4, "llvm.aarch64.neon.sdot.v4i32.v16i8")
)

_AVX512 = {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
_INSTRUCTION_SETS: tuple[tuple[str, set[str], InstructionSet], ...] = (
    ("x86_64", _AVX512 | {"avx512vnni"}, AVX512_VNNI),
    ("x86_64", _AVX512, AVX512),
    ("x86_64", {"avx2", "fma"}, AVX2),
    ("aarch64", {"dotprod"}, NEON_DOT),
    ("aarch64", set(), NEON),
)


def instruction_set_for(target: Target) -> InstructionSet | None:
    """Returns the best instruction set that a compile target has, if there are kernels for one."""
    if target.kind is not TargetKind.CPU:
        return None
    for architecture, features, isa in _INSTRUCTION_SETS:
        if target.architecture == architecture and features <= target.features:
            return isa
    return None


def best_tile(isa: InstructionSet, columns: int | None, rows: int | None = None) -> Tile:
    """Returns the tile that wastes the least on the last panel of so many columns.

    A tile that holds all the rows goes first, as the kernel then needs no stage.
    """

    def cost(tile: Tile) -> float:
        panel = tile.vectors * isa.lanes
        computed = -(-(columns or panel) // panel) * panel
        # A narrow tile loads more for each product.
        return computed / (columns or panel) * (1 + 0.2 / tile.vectors + 0.6 / tile.rows)

    whole = [tile for tile in isa.tiles if rows and rows <= tile.rows]
    return min(whole or isa.tiles, key=cost)
