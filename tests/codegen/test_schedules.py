"""Block sizes for every tile, and the instruction set of a target."""

from itertools import product

import pytest

from hoistcheck.codegen.instruction_sets import AVX2, AVX512, instruction_set_for
from hoistcheck.codegen.schedules import Schedule, Tile
from hoistcheck.toolchain.targets import Target, TargetKind

STACK_WORDS = 32768 // 4
TILES = [Tile(rows, vectors) for rows in range(1, 17) for vectors in range(1, 5)]
SIZES = [None, 1, 7, 49, 97, 1370]


@pytest.mark.parametrize("lanes", [4, 8, 16])
def test_the_blocks_of_any_tile_are_whole_and_fit_the_stack(lanes):
    for tile, rows in product(TILES, SIZES):
        gemm = Schedule.of(tile, lanes, rows)
        assert (gemm.mr, gemm.nr, gemm.mc % gemm.mr, gemm.kc % 16) == (
            min(tile.rows, rows or 16),
            tile.vectors * lanes,
            0,
            0,
        )
        assert (gemm.kc + gemm.mc + 2) * gemm.nr + 2 * (gemm.mc + 1) < STACK_WORDS
        for keys in SIZES:
            blocks = Schedule.of_attention(tile, lanes, rows, keys)
            assert (blocks.mc % blocks.mr, blocks.kc % blocks.nr) == (0, 0)
            assert blocks.kc * (blocks.nr + blocks.mc + 1) + 7 * (blocks.mc + 1) < STACK_WORDS


def test_static_rows_are_shared_evenly():
    assert [Schedule.of(Tile(6, 2), 8, rows).mc for rows in (None, 5, 96, 97)] == [96, 5, 96, 54]


def test_the_best_tile_wastes_little_and_holds_a_few_rows():
    assert [str(AVX512.best_tile(columns)) for columns in (128, 48, 32, 10)] == [
        "6x4",
        "8x3",
        "8x2",
        "8x1",
    ]
    assert [str(AVX2.best_tile(64, rows)) for rows in (6, 8, 9)] == ["6x2", "8x1", "6x2"]


@pytest.mark.parametrize(
    ("architecture", "features", "name"),
    [
        ("x86_64", "avx2 fma avx512f avx512bw avx512dq avx512vl avx512vnni", "AVX-512 VNNI"),
        ("x86_64", "avx2 fma avx512f", "AVX2"),
        ("x86_64", "avx2", None),
        ("aarch64", "dotprod", "NEON with dot products"),
        ("aarch64", "", "NEON"),
        ("riscv64", "v", None),
    ],
)
def test_a_target_gets_the_best_instruction_set_that_it_has(architecture, features, name):
    found = instruction_set_for(Target(TargetKind.CPU, architecture, frozenset(features.split())))
    assert (found and found.name) == name
