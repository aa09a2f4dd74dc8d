"""What the plan says of each kernel is what the compiler is given."""

import re

import numpy as np
import pytest

import hoistcheck
from hoistcheck.codegen.instruction_sets import INSTRUCTION_SETS
from hoistcheck.codegen.schedules import Tile
from hoistcheck.ir import mlir, mlir_io
from hoistcheck.ir.names import describe_location
from hoistcheck.ir.types import value_type
from hoistcheck.ir.walking import children, nested_ops, producer, symbol_name
from tests.codegen import test_kernels as cases
from tests.codegen.layers import Layers
from tests.programs import HOST, Program, command

pytestmark = pytest.mark.compiles

TRIPLE = "--iree-llvmcpu-target-triple=x86_64-linux-gnu"
AVX2 = (*HOST[:2], TRIPLE, "--iree-llvmcpu-target-cpu=x86-64-v3")
VNNI = (*HOST[:2], TRIPLE, "--iree-llvmcpu-target-cpu=cascadelake")
NAMES = ["i8", "nibbles", "static_4", "static_11", "u8_s8", "u8_u8_zero_points", "attention"]
NAMES += ["activations", "nchw_strided", "depthwise"]


def read_at_8_and_120_rows():
    p = Program("shared")
    weight = p.dequantized(p.weight(64, 64, name="w"))
    results = [p.matmul(p.argument((rows, 64)), weight) for rows in (8, 120)]
    return p.text(*results, p.softmax(p.argument((9, 40))))


def tiles_in(executable, instruction):
    """Returns the sums that each innermost loop with the instruction carries."""
    mark = {"fma": "vector.fma", "vpmaddwd": "pmadd"}.get(instruction, instruction)
    loops = (op for op in nested_ops(executable) if op.name == "scf.for")
    inner = (op for op in loops if "scf.for" not in (each.name for each in children(op)))
    return [len(op.results) for op in inner if len(op.results) and mark in str(op)]


@pytest.mark.parametrize("flags", [AVX2, VNNI], ids=["avx2", "vnni"])
def test_each_emitted_kernel_is_as_planned(flags, tmp_path):
    layers = Layers()
    for name in NAMES:
        cases.CASES[name](layers, name)
    model, output = tmp_path / "model.mlir", tmp_path / "dispatches.mlir"
    model.write_text("\n".join([*layers.programs.values(), read_at_8_and_120_rows()]))
    options = [*flags, "--compile-to=dispatch-creation", "--mlir-print-debuginfo"]
    plan = hoistcheck.compile(model, output, flags=options).plan
    assert plan.kernels == hoistcheck.analyze(model, flags=flags).kernels
    assert {"matmul", "conv", "depthwise", "attention", "reduce", "prepare"} <= {
        k.kind for k in plan.kernels
    }
    tiles = {use.id: widening.tile for _, use, widening in plan.choices}
    with mlir_io.opened(output) as module:
        executables = {symbol_name(op): op for op in children(module) if "executable" in op.name}
        calls = [op for op in nested_ops(module) if op.name == "flow.dispatch"]
        assert len(calls) == len(plan.kernels)
        for kernel, call in zip(plan.kernels, calls, strict=True):
            name = mlir.SymbolRefAttr(mlir.ArrayAttr(call.attributes["entry_points"])[0]).value[0]
            assert name.rpartition("_")[0] == kernel.name
            assert (symbol_name(call.parent), describe_location(call.location)) == (
                kernel.function,
                kernel.layers[0],
            )
            loads = (each for each in call.operands if "__packed" in str(producer(each))[:40])
            stored = sum(value_type(each.type).bytes for each in loads)
            assert stored == (kernel.layout.bytes if kernel.layout else 0)
            if kernel.schedule:
                check_schedule(kernel, executables[name], tiles.get(kernel.use))


def check_schedule(kernel, executable, tile):
    (isa,) = (each for each in INSTRUCTION_SETS if each.name == kernel.instruction_set)
    blocks, vectors = kernel.schedule, kernel.schedule.nr // isa.lanes
    rows = kernel.name.split("_")[1].split("x")[0]
    if tile:
        assert Tile.parse(tile).vectors == vectors
        assert blocks.mr in (Tile.parse(tile).rows, int(rows.replace("D", "0")))
    assert kernel.layout is None or kernel.layout.width == blocks.nr
    stack = re.findall(r"memref.alloca.*memref<(\d+)x[fi]32>", str(executable))
    if blocks.streamed_rows and rows != "D":
        assert list(map(int, stack)) == [(blocks.mc + 2) * blocks.nr]
        assert max(tiles_in(executable, kernel.instruction)) % (blocks.streamed_rows * vectors) == 0
        return
    sums = (
        (blocks.mc + 1) * blocks.kc if kernel.kind == "attention" else (blocks.mc + 2) * blocks.nr
    )
    assert {blocks.kc * blocks.nr, sums} <= set(map(int, stack))
    assert blocks.mr * vectors in tiles_in(executable, kernel.instruction)


def test_explain_names_the_tiles_of_a_weight_that_two_layers_share(tmp_path, capsys):
    """Alone, the 8 rows would take 8x1. The layer with more rows sets the panels' width."""
    model = tmp_path / "model.mlir"
    model.write_text(read_at_8_and_120_rows())
    text = " ".join(command(capsys, "explain", model, "w", *AVX2)[1].split())
    assert re.findall(r"in tiles of (\w+)", text) == ["6x2", "6x2"]
    assert re.findall(r"MR (\d+), NR (\d+)", text) == [("6", "16")] * 2
    assert "16 columns of i8 codes, and f32 for each column: 4,352 bytes" in text


def test_a_refused_fusion_has_its_reason(tmp_path, capsys):
    p = Program()

    def named(name, value):
        p.lines[-1] += f' loc("{name}")'
        return value

    x = named("layer", p.matmul(p.argument((9, 16)), p.dequantized(p.weight(16, 16, name="w"))))
    x = named("bias", p.binary("addf", x, p.weight(16, dtype=np.float32)))
    x = named("sine", p.generic("ij->ij", [x], "f32", "%r = math.sin %a : f32"))
    shares = p.softmax(named("scoring", p.matmul(x, p.argument((16, 24)))))
    mixed = named("mixing", p.matmul(shares, p.argument((24, 8))))
    model = p.save(tmp_path, shares, mixed, named("thin", p.matmul(x, p.argument((16, 2)))))
    document = hoistcheck.analyze(model, flags=AVX2).to_json()
    kernels = {each["layers"][0]: each for each in document["kernels"]}
    assert kernels["layer"]["layers"] == ("layer", "bias")
    assert kernels["layer"]["refused"] == (
        {"layer": "sine", "reason": "a kernel cannot compute math.sin"},
    )
    (refused,) = kernels["mixing"]["refused"]
    assert refused == {
        "layer": "scoring",
        "reason": "not as attention, since something else reads its scores",
    }
    assert [each["layer"] for each in document["left_to_iree"]] == ["thin"]
    text = command(capsys, "explain", model, "w", *AVX2)[1]
    assert "not fused     sine: a kernel cannot compute math.sin" in text
