"""Every method against float64 NumPy, on values that punish any change to the arithmetic.

A method may reorder a sum and move an f32 scale across it. So each output may be off by a few
roundings of the sum of its products' magnitudes, and no more.
"""

import ml_dtypes
import numpy as np
import pytest

import hoistcheck
from hoistcheck.methods.registry import METHODS
from tests.programs import Program, measured, policy_file

pytestmark = pytest.mark.compiles

DEPTH, WIDTH = 96, 24
TOLERANCE = 16 * np.finfo(np.float32).eps
HALVES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16}


def scaled(p, value, array, scale):
    return p.binary("mulf", value, p.constant(scale, element=value.element)), array * scale


def scales(p, dtype=np.float32):
    return p.random.uniform(0.005, 0.02, WIDTH).astype(dtype)


def near_its_zero_point(p, shape):
    zero = p.random.integers(200, 250, WIDTH).astype(np.float32)
    q = (zero + p.random.integers(-1, 2, shape)).astype(np.uint8)
    value = p.binary("subf", p.cast(p.constant(q), "uitofp", "f32"), p.constant(zero))
    return scaled(p, value, q - zero, scales(p))


def integer_zero_point(p, shape):
    zero = p.random.integers(30000, 32000, WIDTH).astype(np.int16)
    q = (zero + p.random.integers(-2, 3, shape)).astype(np.int16)
    wide, offset = (p.cast(p.constant(each), "extsi", "i32") for each in (q, zero))
    value = p.cast(p.binary("subi", wide, offset), "sitofp", "f32")
    return scaled(p, value, (q - zero).astype(np.float32), scales(p))


def full_range(p, shape):
    q = p.random.integers(-128, 128, shape).astype(np.int8)
    return scaled(p, p.cast(p.constant(q), "sitofp", "f32"), q.astype(np.float32), scales(p))


def rounded_to_f16(p, shape):
    return rounded_to_bf16(p, shape, "f16")


def rounded_to_bf16(p, shape, element="bf16"):
    q = p.random.integers(-128, 128, shape).astype(np.int8)
    value = p.cast(p.constant(q), "sitofp", element)
    return scaled(p, value, q.astype(HALVES[element]), scales(p, HALVES[element]))


def huge_with_a_tiny_scale(p, shape):
    q = p.random.uniform(1e36, 3e36, shape).astype(ml_dtypes.bfloat16)
    value = p.cast(p.constant(q, element="bf16"), "extf", "f32")
    return scaled(p, value, q.astype(np.float32), scales(p) * np.float32(1e-34))


WEIGHTS = (
    near_its_zero_point,
    integer_zero_point,
    full_range,
    rounded_to_f16,
    rounded_to_bf16,
    huge_with_a_tiny_scale,
)
CONSUMERS = {
    "matmul": ((5, DEPTH), "mk,kn->mn"),
    "one row": ((1, DEPTH), "mk,kn->mn"),
    "einsum": ((2, 3, DEPTH), "bmk,kn->bmn"),
    "convolution": ((1, 3, 3, DEPTH // 4), "bhwijk,ijkn->bhwn"),
    "gather": ((7,), ""),
}


def activations(p, shape):
    """A large mean and a few outliers."""
    x = p.random.normal(1000, 1, shape)
    x[p.random.random(shape) < 0.002] *= -1000
    return x.astype(np.float32)


def layer(p, make_weight, consumer):
    """Returns the result, its input, the right values and the error that each may have."""
    shape, equation = CONSUMERS[consumer]
    convolves = consumer == "convolution"
    value, weight = make_weight(p, (2, 2, DEPTH // 4, WIDTH) if convolves else (DEPTH, WIDTH))
    weight = weight.astype(np.float64)
    if consumer == "gather":
        ids = p.random.integers(0, DEPTH, shape).astype(np.int32)
        rows = p.gather(value, p.argument(shape, "i32"))
        return rows if rows.element == "f32" else p.cast(rows, "extf", "f32"), ids, weight[ids], 0
    x = seen = activations(p, shape)
    argument = p.argument(shape)
    if convolves:
        result = p.conv(argument, value)
        seen = np.lib.stride_tricks.sliding_window_view(x, (2, 2), (1, 2)).transpose(
            0, 1, 2, 4, 5, 3
        )
    elif consumer == "einsum":
        cast = "" if value.element == "f32" else f"%w = arith.extf %b : {value.element} to f32\n"
        body = f"{cast}%m = arith.mulf %a, {'%w' if cast else '%b'} : f32\n"
        result = p.generic(
            equation, [argument, value], "f32", f"{body}%r = arith.addf %out, %m : f32"
        )
    else:
        result = p.matmul(argument, value)
    bound = TOLERANCE * np.einsum(equation, np.abs(seen), np.abs(weight))
    return result, x, np.einsum(equation, seen, weight), bound


@pytest.mark.parametrize("method", [str(method.name) for method in METHODS])
def test_a_method_keeps_the_arithmetic(tmp_path, method):
    p = Program(seed=list(method.encode()))
    contractions = ["matmul", "one row", "einsum", "convolution"]
    cases = [(make, "gather") for make in WEIGHTS]
    if method != "after-gather":
        cases = [(rounded_to_bf16, "gather")] + [
            (make, str(consumer))
            for make in WEIGHTS
            for consumer in p.random.choice(
                contractions, 3 if method in ("fused", "packed") else 1, False
            )
        ]
    results, inputs, expected, bounds = zip(*(layer(p, *case) for case in cases), strict=True)
    module, policy = tmp_path / "model.vmfb", policy_file(tmp_path, f'widen = "{method}"')
    plan = hoistcheck.compile(p.save(tmp_path, *results), module, policy).plan
    used = [w.method for entry in plan.entries for w in entry.decision.widening]
    assert used.count(method) >= len(cases) // 2
    outputs = measured(module, inputs=tuple(map(hoistcheck.Input, inputs)))[0].outputs
    wrong = [
        (make.__name__, consumer)
        for (make, consumer), found, right, bound in zip(
            cases, outputs, expected, bounds, strict=True
        )
        if not (np.abs(found - right) <= bound).all()
    ]
    assert wrong == []


INTEGERS = {"i1": "uitofp"} | dict.fromkeys(("i4", "i8", "i16", "i32", "i64"), "sitofp")
CASTS = INTEGERS | dict.fromkeys(("f8E4M3FN", "f16", "bf16"), "extf") | {"f32": "", "f64": "truncf"}


def test_constants_that_differ_in_their_last_element_are_not_shared(tmp_path):
    """Two functions compute alike from them, and what they compute is stored."""
    bits, texts = np.arange(128) % 2, []
    for name, last in (("other", 0), ("main", 1)):
        p, bits[-1], results = Program(name), last, []
        x, scale = p.argument((128,)), p.constant(np.arange(1, 129, dtype=np.float32))
        for element, verb in CASTS.items():
            numbers = bits.astype(int if element in INTEGERS else float).tolist()
            value = p.op(f"arith.constant dense<{numbers}> : $T", (128,), element)
            value = p.cast(value, verb, "f32") if verb else value
            results.append(p.binary("mulf", x, p.binary("mulf", value, scale)))
        texts.append(p.text(*results))
    model, module = tmp_path / "model.mlir", tmp_path / "model.vmfb"
    model.write_text("".join(texts))
    hoistcheck.compile(model, module, "unpacked")
    ones = (hoistcheck.Input(np.ones(128, np.float32)),)
    outputs = measured(module, function="main", inputs=ones)[0].outputs
    right = bits * np.arange(1, 129)
    assert [e for e, found in zip(CASTS, outputs, strict=True) if (found != right).any()] == []
