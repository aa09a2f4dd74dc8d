"""Every kernel against NumPy, for each instruction set that this machine can run or stand for."""

import functools
import platform
import re
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from hoistcheck.codegen import instruction_sets
from hoistcheck.codegen.instruction_sets import AVX2, AVX512_VNNI, NEON_DOT, instruction_set_for
from hoistcheck.codegen.instructions import FMA, Instruction, spelled_out
from hoistcheck.toolchain.compiler import Compiler
from hoistcheck.toolchain.flags import Flags
from hoistcheck.toolchain.targets import resolve_target
from tests.codegen import layers as make
from tests.codegen.layers import Layers, contract, integer_product, padded, stored, uniform, windows
from tests.programs import HOST
from tools import aarch64

pytestmark = pytest.mark.compiles

# Whole tiles and each partial one of any tile's height, then more than one workgroup.
ROWS = (*range(18), 101)
FORMATS = {
    "i8": make.i8_channels,
    "u8_blocks": make.u8_blocks,
    "nibbles": make.sub_byte,
    "gptq": functools.partial(make.sub_byte, word=np.int32, zeros=False),
    "nibbles_in_f16": functools.partial(make.sub_byte, scale_type=np.float16),
    "two_bits": functools.partial(make.sub_byte, bits=2),
    "table": make.table,
    "f16": functools.partial(make.halves, element="f16"),
    "bf16": functools.partial(make.halves, element="bf16"),
    "f32": make.floats,
}


def float_matmul(layers, name, weight, depth, columns, rows="?", seen=np.float64):
    """`seen` returns the input as the kernel multiplies it."""
    p = layers.program(name)
    x, w = p.argument((rows, depth)), weight(p, depth, columns)
    inputs = [uniform(p, count, depth) for count in (ROWS if rows == "?" else [rows])]
    inputs += [inputs[-1] - 3, np.ones_like(inputs[-1])]
    layers.weights[name] = w.array
    layers.add(p, p.matmul(x, w.value), (([x], seen(x) @ w.array) for x in inputs))


def extreme_input(layers, name):
    """A sum of input times code overflows, or would underflow if the codes were made small."""
    p = layers.program(name)
    x, w = p.argument((1, 64)), make.sub_byte(p, 64, 32, zeros=False)
    tiny = p.binary("mulf", w.value, stored(p, np.full(32, 2.0**-10, np.float32)))
    inputs = [np.full((1, 64), number, np.float32) for number in (3e38, 1e33, 1e-25, 1e-32)]
    layers.add(p, p.matmul(x, tiny), (([x], x.astype(float) @ w.array / 1024) for x in inputs))


def integer_matmul(layers, name, x_type, x_zero, w_type, w_zeros, depth, columns, rows="?"):
    p = layers.program(name)
    casts = {np.int8: "extsi", np.uint8: "extui"}
    x, q = p.argument((rows, depth), "i8"), uniform(p, depth, columns, dtype=w_type)
    zeros = uniform(p, columns, dtype=w_type) if w_zeros else np.zeros(columns, w_type)
    w = p.cast(stored(p, q), casts[w_type], "i32")
    w = p.binary("subi", w, p.cast(stored(p, zeros), casts[w_type], "i32"))
    body = f"%z = arith.constant {x_zero} : i32\n%e = arith.{casts[x_type]} %a : i8 to i32\n"
    wide = p.generic("ij->ij", [x], "i32", f"{body}%r = arith.subi %e, %z : i32")
    counts = ROWS if rows == "?" else [rows]
    inputs = [uniform(p, count, depth, dtype=x_type) for count in counts]
    inputs.append(np.full((counts[-1], depth), np.iinfo(x_type).max, x_type))
    calls = (([x], (x.astype(int) - x_zero) @ (q.astype(int) - zeros)) for x in inputs)
    layers.add(p, p.matmul(wide, w), calls)


def activations(layers, name, transposed):
    """Both operands are inputs, so one kernel meets every partial panel."""
    p = layers.program(name)
    x, y = p.argument((7, "?")), p.argument(("?", "?"))
    number = p.scalar(0 if transposed else 1, "index")
    columns = p.op(f"tensor.dim {y.name}, {number.name} : {y.type}", None, "index")
    init = p.op(f"tensor.empty({columns.name}) : $T", (7, "?"), "f32")
    init = p.op(
        f"linalg.fill ins({p.scalar(0.0, 'f32').name} : f32) outs({init.name} : $T) -> $T",
        init.shape,
        "f32",
    )
    body = "%m = arith.mulf %a, %b : f32\n%r = arith.addf %out, %m : f32"
    total = p.generic(f"mk,{'nk' if transposed else 'kn'}->mn", [x, y], "f32", body, init=init)
    w = make.floats(p, 7, 7)
    result = p.generic("km,kn->mn", [w.value, total], "f32", body, init=init)
    calls = []
    for count in range(1, 70):
        a, b = uniform(p, 7, depth := 1 + count * 7 % 90), uniform(p, depth, count)
        calls.append(([a, b.T.copy() if transposed else b], w.array.T @ (a.astype(float) @ b)))
    layers.add(p, result, calls)


def attention(layers, name):
    """The rows are dynamic. No size is a multiple of a vector."""
    p = layers.program(name)
    x, keys, values = p.argument(("?", 9)), p.argument((9, 75)), p.argument((75, 21))
    w = make.floats(p, 9, 9)
    scores = p.matmul(p.matmul(x, w.value), keys)
    result = p.matmul(p.softmax(scores), values)
    calls = []
    for count in (*ROWS, 201):
        given = [uniform(p, count, 9), uniform(p, 9, 75) / 64, uniform(p, 75, 21)]
        powers = np.exp(given[0].astype(float) @ w.array @ given[1])
        calls.append((given, powers / powers.sum(1, keepdims=True) @ given[2]))
    layers.add(p, result, calls)


def convolution(
    layers,
    name,
    *,
    nchw,
    channels,
    features,
    window,
    stride=1,
    dilation=1,
    groups=1,
    integer=False,
    seen=np.float64,
):
    """With as many groups as channels it is depthwise."""
    p, size, dtype = layers.program(name), (9, 11), np.int8 if integer else np.float32
    element, number = ("i8", -7) if integer else ("f32", 0.0)
    sides = [(0, 0), (window[0] // 2, 1), (0, window[1] // 2)]
    w_shape = (groups, features, channels, *window)
    if integer:
        q = uniform(p, *w_shape, dtype=np.uint8)
        w = make.Known(stored(p, q), q.astype(int) - 200)
    else:
        w = make.i8_channels(p, *w_shape, axis=0 if features == 1 else 1)
    images = [uniform(p, batch, *size, groups, channels, dtype=dtype) for batch in (1, 3)]
    calls = []
    for image in images:
        whole = np.pad(image, [*sides, (0, 0), (0, 0)], constant_values=number)
        whole = whole.astype(int) - number if integer else seen(whole)
        views = windows(whole.reshape(*whole.shape[:3], -1), window, stride, dilation)
        views = views.reshape(*views.shape[:-1], groups, channels)
        sums = np.einsum("nhwijgc,gfcij->nhwgf", views, w.array)
        order = (0, 3, 4, 1, 2) if nchw else range(5)
        calls.append(([image.transpose(order).copy()], sums.transpose(order)))
    at = f"h * {stride} + i * {dilation}, w * {stride} + j * {dilation}"
    maps = (f"n, g, c, {at}", "g, f, c, i, j", "n, g, f, h, w")
    maps = maps if nchw else (f"n, {at}, g, c", maps[1], "n, h, w, g, f")
    x = p.argument(("?", *calls[0][0][0].shape[1:]), element)
    x = padded(p, x, [(0, 0)] * 2 + sides if nchw else sides + [(0, 0)] * 2, number)
    product = [integer_product("extsi", number, "extui", 200)] if integer else []
    shape = ("?", *calls[0][1].shape[1:])
    result = contract(
        p, "nhwgf|ijc", maps, x, w.value, shape, "i32" if integer else "f32", *product
    )
    layers.add(p, result, calls)


def _cases():
    cases = {
        name: functools.partial(float_matmul, weight=weight, depth=288, columns=columns)
        for (name, weight), columns in zip(
            FORMATS.items(), (75, 64, 113, 48, 17, 35, 40, 7, 96, 130), strict=True
        )
    }
    for rows in (1, 7, 8, 9, 10, 11):
        cases[f"static_{rows}"] = functools.partial(
            float_matmul, weight=make.i8_channels, depth=13, columns=64, rows=rows
        )
    for rows, name in enumerate(("nibbles", "u8_blocks", "f16", "table", "bf16"), 2):
        cases[f"static_{rows}"] = functools.partial(
            float_matmul, weight=FORMATS[name], depth=96, columns=11 * rows, rows=rows
        )
    # On some instruction set, each of these takes two or four steps of the depth in a vector.
    for columns, name in ((2, "f32"), (4, "i8"), (7, "f16"), (12, "f32"), (16, "i8"), (23, "bf16")):
        cases[f"folded_{columns}"] = functools.partial(
            float_matmul, weight=FORMATS[name], depth=1100, columns=columns
        )
    cases["banded"] = functools.partial(
        float_matmul, weight=make.i8_channels, depth=520, columns=1030, rows=331
    )
    cases["extreme_input"] = extreme_input
    for name, arguments in {
        "u8_s8": (np.uint8, 131, np.int8, False, 301, 53),
        "s8_s8": (np.int8, -5, np.int8, False, 32, 16),
        "u8_s8_static_3": (np.uint8, 7, np.int8, False, 30, 35, 3),
        "u8_u8_zero_points": (np.uint8, 255, np.uint8, True, 66, 70),
    }.items():
        cases[name] = lambda layers, name, given=arguments: integer_matmul(layers, name, *given)
    cases["activations"] = functools.partial(activations, transposed=False)
    cases["activations_transposed"] = functools.partial(activations, transposed=True)
    cases["attention"] = attention
    for name, options in {
        "nchw_strided": {
            "nchw": True,
            "channels": 3,
            "features": 20,
            "window": (3, 5),
            "stride": 2,
        },
        "nhwc_dilated": {
            "nchw": False,
            "channels": 40,
            "features": 9,
            "window": (3, 3),
            "dilation": 2,
        },
        "single_filter": {"nchw": True, "channels": 11, "features": 1, "window": (3, 5)},
        "single_filter_integer": {
            "nchw": False,
            "channels": 6,
            "features": 1,
            "window": (3, 3),
            "integer": True,
        },
        "folded_window": {"nchw": False, "channels": 12, "features": 6, "window": (3, 3)},
        "grouped": {"nchw": True, "channels": 4, "features": 6, "window": (1, 3), "groups": 3},
        "depthwise": {
            "nchw": True,
            "channels": 1,
            "features": 1,
            "window": (3, 3),
            "groups": 21,
            "stride": 2,
        },
        "depthwise_integer": {
            "nchw": False,
            "channels": 1,
            "features": 1,
            "window": (5, 3),
            "groups": 8,
            "integer": True,
        },
        "integer_grouped_and_dilated": {
            "nchw": True,
            "channels": 6,
            "features": 5,
            "window": (2, 3),
            "groups": 3,
            "dilation": 2,
            "integer": True,
        },
        "integer_odd_run": {
            "nchw": False,
            "channels": 3,
            "features": 18,
            "window": (3, 3),
            "integer": True,
        },
    }.items():
        cases[name] = functools.partial(convolution, **options)
    return cases


CASES = _cases()
INTEGER = ["u8_s8", "u8_s8_static_3", "s8_s8", "u8_u8_zero_points"]
# What differs with the vector's width or the instruction set. The rest is the same code.
BY_MACHINE = [
    *("i8", "nibbles", "table", "u8_s8", "activations_transposed", "attention", "depthwise"),
    *("folded_2", "folded_7", "folded_12", "single_filter"),
]


def compiled(names, folder, flags=HOST, **policy):
    layers = Layers()
    for name in names:
        CASES[name](layers, name)
    built = layers.compile(folder, flags, **policy)
    for name in names:
        assert {each.method for each in built.methods(name)} == {"packed"}, name
    return built


def cpu(name):
    return (*HOST[:2], f"--iree-llvmcpu-target-cpu={name}")


@pytest.mark.parametrize("names", [list(CASES)[::2], list(CASES)[1::2]], ids=["even", "odd"])
def test_this_machines_kernels(names, tmp_path, subtests):
    built = compiled(names, tmp_path)
    run = built.runner("local-task")
    for name in names:
        with subtests.test(name):
            assert all(each.repacks for each in built.methods(name))
            built.check(name, run)


x86 = pytest.mark.skipif(platform.machine().lower() not in ("x86_64", "amd64"), reason="runs AVX2")


@x86
def test_the_avx2_kernels(tmp_path):
    built = compiled(BY_MACHINE, tmp_path, cpu("x86-64-v3"))
    assert "AVX2" in built.methods("i8")[0].detail
    (folded,) = (each for each in built.build.plan.kernels if each.function == "folded_7")
    assert (folded.schedule.mr, folded.schedule.nr) == (6, 16)
    built.check_all()


def test_the_avx_vnni_kernels(tmp_path):
    if "avxvnni" not in make.host_features():
        pytest.skip("runs AVX-VNNI")
    flags = [*cpu("x86-64-v3"), "--iree-llvmcpu-target-cpu-features=+avxvnni"]
    built = compiled(["u8_s8", "u8_u8_zero_points"], tmp_path, flags)
    assert {each.instruction for each in built.build.plan.kernels} - {None} == {"vpdpbusd"}
    built.check_all()


@x86
@pytest.mark.parametrize("isa", [AVX512_VNNI, AVX2, NEON_DOT], ids=lambda isa: isa.name)
def test_every_tile_of_each_instruction_set(isa, tmp_path, monkeypatch, subtests):
    """Its own lanes and tiles are compiled for AVX2, with its dot instructions spelled out."""
    dots = [spelled_out(each.name, each.activations) for each in isa.instructions[1:]]
    stand_in = replace(
        isa, architecture="x86_64", features=frozenset(), permute=None, instructions=(FMA, *dots)
    )
    monkeypatch.setattr(instruction_sets, "INSTRUCTION_SETS", [stand_in])
    layers, overrides = Layers(), []
    for number, tile in enumerate(isa.tiles):
        depth, columns = 70 + number, 2 * tile.vectors * isa.lanes - 1
        float_matmul(layers, f"floats_{tile}", make.i8_channels, depth, columns)
        integer_matmul(layers, f"integers_{tile}", np.uint8, 9, np.int8, False, depth, columns)
        size = 4 * depth * columns
        overrides.append({"min-size": size, "max-size": size, "tile": str(tile)})
    built = layers.compile(tmp_path, cpu("x86-64-v3"), override=overrides)
    run, kernels = built.runner(), {k.function: k for k in built.build.plan.kernels if k.schedule}
    for tile, (kind, instruction) in product(isa.tiles, [("floats", FMA), ("integers", dots[-1])]):
        with subtests.test(name := f"{kind}_{tile}"):
            schedule = kernels[name].schedule
            assert (schedule.mr, schedule.nr) == (tile.rows, tile.vectors * isa.lanes)
            assert kernels[name].instruction == instruction.name
            built.check(name, run)


def toy_product(code, inputs, weights, total):
    """Picks one byte out of each word at a time."""
    both = [code.bitcast(each, 4 * code.lanes, "i8") for each in (inputs, weights)]
    for place in range(4):
        picked = (code.shuffle(each, each, range(place, 4 * code.lanes, 4)) for each in both)
        x, w = (code.apply("arith.extsi", each, to="i32") for each in picked)
        total = code.apply("arith.addi", total, code.apply("arith.muli", x, w))
    return total


def test_an_instruction_from_another_file(tmp_path, monkeypatch):
    host = instruction_set_for(resolve_target(Compiler.find(), Flags(HOST)))
    toy = replace(
        host, name="toy", instructions=(Instruction("toy4", "i8", toy_product), *host.instructions)
    )
    monkeypatch.setattr(instruction_sets, "INSTRUCTION_SETS", [toy])
    dump = f"--iree-hal-dump-executable-sources-to={tmp_path}/sources"
    built = compiled(["u8_s8", "u8_s8_static_3"], tmp_path, [*HOST, dump])
    kernels = [each for each in built.build.plan.kernels if each.kind == "matmul"]
    assert [(each.instruction_set, each.instruction) for each in kernels] == [("toy", "toy4")] * 2
    sources = [path.read_text() for path in tmp_path.glob("sources/*matmul*")]
    assert ["[3, 7, 11, 15" in text for text in sources] == [True, True]
    built.check_all()


@pytest.mark.parametrize(
    ("flags", "instruction"),
    [(cpu("cascadelake"), "vpdpbusd"), (aarch64.target_flags("cortex-a55"), "sdot")],
    ids=["vnni", "sdot"],
)
def test_the_target_chooses_the_dot_instruction(flags, instruction, tmp_path):
    triple = [] if "sdot" in instruction else ["--iree-llvmcpu-target-triple=x86_64-linux-gnu"]
    dump = f"--iree-hal-dump-executable-intermediates-to={tmp_path}"
    compiled(["u8_s8"], tmp_path, [*flags, *triple, dump])
    assert any(instruction in path.read_text() for path in tmp_path.glob("*.s"))


@pytest.mark.parametrize("core", ["cortex-a53", "cortex-a55"])
def test_the_aarch64_kernels_under_qemu(core, tmp_path, request, subtests):
    if not request.config.getoption("--aarch64"):
        pytest.skip("make test-aarch64 runs these")
    names = list(CASES) if core == "cortex-a55" else INTEGER
    built = compiled(names, tmp_path, aarch64.target_flags(core))
    for name in names:
        with subtests.test(name):
            under_qemu(built, name)


def under_qemu(built, name):
    """Starting the emulator is slow, so this takes a few of the calls, the largest too."""
    calls = built.layers.calls[name]
    calls[:] = calls[::-1][1::6][:4] + calls[1:2] or calls
    built.check(name, lambda name, x: aarch64.run(built.module, x, function=name)[0])


def test_no_tile_spills_its_sums(tmp_path):
    """With 16 registers, the constants that unpack 4-bit codes can crowd a tile's sums out."""
    triple = "--iree-llvmcpu-target-triple=x86_64-linux-gnu"
    dump = f"--iree-hal-dump-executable-intermediates-to={tmp_path}"
    layers = Layers()
    for name in ("nibbles", "table"):
        float_matmul(layers, name, FORMATS[name], depth=384, columns=64, rows=30)
    layers.compile(tmp_path, [*cpu("znver3"), triple, dump])
    assembly = next(tmp_path.glob("*.s")).read_text()
    loops = re.findall(r"(?ms)^(\.LBB\w+):((?:(?!^\.LBB).)*?)\tj\w+\t\1$", assembly)
    tiles = [body for _, body in loops if body.count("vfmadd") == 24]
    assert len(tiles) == 2
    assert not any(re.search(r"%ymm\d+, -?\d*\(%r[sb]p\)", body) for body in tiles)
