"""The rewrites of consumers against stock IREE's results, on a CPU that gets no kernels."""

import functools
import platform
import random

import numpy as np
import pytest

import hoistcheck
from hoistcheck import InputError
from tests import programs
from tests.programs import Program, layers, measured, policy_file

pytestmark = [
    pytest.mark.compiles,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="runs code for an old x86 CPU"),
]
OLD_CPU = (*programs.HOST[:2], "--iree-llvmcpu-target-cpu=x86-64-v2")
against_stock = functools.partial(programs.against_stock, flags=OLD_CPU)


def methods(plan):
    return [
        (each.method, each.panels)
        for entry in plan.entries
        if entry.decision.placement == "inline"
        for each in entry.decision.widening
    ]


def random_weight(p, rng, rows, columns):
    """A random way to store a weight narrowly."""
    transposed = rng.random() < 0.4
    shape = [columns, rows] if transposed else [rows, columns]
    blocked = rng.choice([None, None, 0, 1])
    if blocked is not None:
        shape[blocked : blocked + 1] = [shape[blocked] // 8, 8]
    kind = rng.choice(["i8", "u8", "i16", "f16", "nibbles", "integer offset"])
    if kind == "nibbles":
        loops = "ijk"[: len(shape)]
        body = (
            "%h = arith.shrui %a, %b : i8\n%m = arith.constant 15 : i8\n%r = arith.andi %h, %m : i8"
        )
        packed = [p.weight(*shape[:-1], shape[-1] // 2), p.constant(np.array([0, 4], np.int8))]
        fields = p.generic(f"{loops},p->{loops}p", packed, "i8", body)
        groups = [[dim] for dim in range(len(shape) - 1)] + [[len(shape) - 1, len(shape)]]
        value = p.cast(p.collapse(fields, groups), "uitofp", "f32")
    elif kind == "integer offset":
        dim, verb = rng.randrange(len(shape)), rng.choice(["extsi", "extui"])
        wide, zero = (p.cast(p.weight(*s), verb, "i32") for s in (shape, [shape[dim]]))
        value = p.cast(p.binary("subi", wide, zero, [dim]), "sitofp", "f32")
    else:
        dtype = {"f16": np.float16, "i16": np.int16}.get(kind, np.int8)
        verb = {"f16": "extf", "u8": "uitofp"}.get(kind, "sitofp")
        value = p.cast(p.weight(*shape, dtype=dtype), verb, "f32")
    for _ in range(rng.randint(1, 2)):
        along = sorted(rng.sample(range(len(shape)), rng.randint(0, len(shape) - 1)))
        operand = p.weight(*(shape[dim] for dim in along), dtype=np.float32)
        value = p.binary(
            rng.choice(["mulf", "mulf", "subf", "addf", "divf"]), value, operand, along
        )
    if blocked is not None:
        value = p.collapse(value, [[0, 1], [2]] if blocked == 0 else [[0], [1, 2]])
    return p.transpose(value) if transposed else value


def random_layer(p, rng):
    rows, columns = rng.choice([16, 24]), rng.choice([16, 40])
    weight = random_weight(p, rng, rows, columns)
    kind = rng.choice(
        ["matmul", "matmul", "bias", "dynamic", "left", "batched", "gather", "one row"]
    )
    if kind == "gather":
        return p.gather(weight, p.argument((5,), "i32"))
    if kind == "left":
        return p.matmul(weight, p.argument((columns, 3)))
    if kind == "batched":
        body = "%m = arith.mulf %a, %b : f32\n%r = arith.addf %out, %m : f32"
        return p.generic("bmk,kn->bmn", [p.argument((2, 3, rows)), weight], "f32", body)
    x = p.argument(({"dynamic": "?", "one row": 1}.get(kind, 5), rows))
    return p.matmul(x, weight, p.argument((5, columns)) if kind == "bias" else None)


@pytest.mark.parametrize(
    ("seed", "setting"),
    [(0, ""), (1, 'widen = "fused"'), (2, 'widen = "just-in-time"\nscratch-limit = 700')],
)
def test_random_layers_match_stock(tmp_path, seed, setting):
    p, rng = Program(seed=seed), random.Random(seed)
    model = p.save(tmp_path, *(random_layer(p, rng) for _ in range(10)))
    plan, ours, _ = against_stock(model, policy_file(tmp_path, setting), dynamic_size=3)
    assert ours.load_bytes == 0
    assert len(set(methods(plan))) >= 3


def test_a_short_matmul_is_fused_and_needs_no_scratch(tmp_path):
    plan, ours, _ = against_stock(layers(tmp_path, "a", "b", size=256))
    assert methods(plan) == [("fused", 1)] * 2
    assert ours.scratch_bytes <= 3 * 4 * 256 * 4


def test_convolutions_share_one_scratch_buffer(tmp_path):
    p = Program()
    x = p.argument((1, 64, 12, 12))
    for _ in range(4):
        x = p.conv_nchw(x, p.dequantized(p.weight(64, 64, 3, 3), axis=0))
    plan, ours, _ = against_stock(p.save(tmp_path, x), tolerance=0)
    assert methods(plan) == [("just-in-time", 1)] * 4
    assert ours.scratch_bytes < 1.5 * 3 * 3 * 64 * 64 * 4


def test_a_channels_last_convolution_is_fused(tmp_path):
    p = Program()
    model = p.save(
        tmp_path, p.conv(p.argument((1, 4, 4, 32)), p.dequantized(p.weight(3, 3, 32, 32)))
    )
    plan, ours, _ = against_stock(model)
    assert methods(plan) == [("fused", 1)]
    assert ours.scratch_bytes < 3 * 3 * 32 * 32


def test_a_large_weight_goes_through_scratch_in_panels(tmp_path):
    policy = policy_file(tmp_path, 'widen = "just-in-time"\nscratch-limit = "512 KiB"')
    plan, ours, _ = against_stock(layers(tmp_path, size=1000, rows=8), policy)
    assert methods(plan) == [("just-in-time", 8)]
    assert ours.scratch_bytes < 700_000


def test_a_result_that_is_quantized_again_keeps_every_bit(tmp_path):
    p = Program()
    y = p.matmul(p.argument((16, 256)), p.dequantized(p.weight(256, 256)))
    plan, ours, _ = against_stock(p.save(tmp_path, y, p.cast(y, "fptosi", "i8")), tolerance=0)
    assert methods(plan) == [("fused", 1)]
    assert ours.scratch_bytes < 256 * 256


@pytest.mark.parametrize("accumulator", ["i32", "i64"])
def test_integer_matmuls_stay_exact(tmp_path, accumulator):
    p = Program()
    wide, zero = (p.cast(p.weight(*shape), "extui", "i32") for shape in ((64, 48), (48,)))
    x = p.binary("muli", p.argument((5, 64), "i32"), p.weight(64, dtype=np.int32))
    y = p.matmul(x, p.binary("subi", wide, zero), element=accumulator)
    other = p.matmul(x, p.cast(p.weight(64, 16), "extsi", "i32"), element=accumulator)
    results = [p.cast(y, "trunci", "i32") if accumulator == "i64" else y, other]
    plan, _, _ = against_stock(p.save(tmp_path, *results), tolerance=0)
    assert set(methods(plan)) == {("fused", 1)}


def test_an_offset_that_wraps_is_not_moved_past_the_sum(tmp_path):
    p = Program()
    wrapped = p.binary(
        "subi", p.cast(p.weight(32, 32), "extsi", "i16"), p.weight(32, dtype=np.int16)
    )
    model = p.save(tmp_path, p.matmul(p.argument((4, 32)), p.cast(wrapped, "sitofp", "f32")))
    plan, _, _ = against_stock(model)
    assert not plan.entries[-1].candidate.uses[0].rescales


def test_a_weight_used_in_a_loop(tmp_path):
    p = Program()
    x, fused = p.argument((4, 32)), p.dequantized(p.weight(32, 32))
    blocked = p.binary("mulf", p.cast(p.weight(4, 8, 32), "sitofp", "f32"), p.scale(4, 32), [0, 2])
    blocked = p.collapse(blocked, [[0, 1], [2]])
    low, high, step = (p.scalar(number, "index").name for number in (0, 3, 1))
    start, state = len(p.lines), type(x)("%state", x.shape, "f32")
    result = p.matmul(p.matmul(state, fused), blocked)
    body, p.lines = "\n".join(p.lines[start:]), p.lines[:start]
    loop = f"scf.for %n = {low} to {high} step {step} iter_args(%state = {x.name}) -> $T"
    y = p.op(f"{loop} {{\n{body}\nscf.yield {result.name} : $T\n}}", x.shape, "f32")
    plan, ours, _ = against_stock(p.save(tmp_path, y))
    assert methods(plan) == [("fused", 1), ("just-in-time", 1)]
    assert ours.constants_bytes == plan.weight_bytes


def test_an_impossible_widening_is_an_error(tmp_path):
    policy = policy_file(tmp_path, '[[override]]\nname = "w"\nwiden = "after-gather"')
    with pytest.raises(InputError, match="its matmul consumer does not allow"):
        hoistcheck.analyze(layers(tmp_path), policy)


def test_only_a_function_that_needs_it_loses_its_concurrency(tmp_path):
    texts = []
    for name, count, size in (("many", 3, 160), ("two", 2, 100)):
        p = Program(name, count)
        x = p.argument((4, size))
        for _ in range(count):
            x = p.matmul(x, p.dequantized(p.weight(size, size)))
        texts.append(p.text(x))
    model = tmp_path / "model.mlir"
    model.write_text("".join(texts))
    policy = policy_file(tmp_path, 'widen = "just-in-time"')
    hoistcheck.compile(model, tmp_path / "model.vmfb", policy)
    many, two = (measured(tmp_path / "model.vmfb", function=name)[0] for name in ("many", "two"))
    wide = 160 * 160 * 4
    assert many.measurement.scratch_bytes < 2 * wide
    # Two small weights are not worth ordering, so they are widened side by side.
    assert two.measurement.scratch_bytes >= 2 * 100 * 100 * 4
