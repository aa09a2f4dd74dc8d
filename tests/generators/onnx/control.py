"""Generators of control flow, sequences and the random operators."""

import numpy as np
from onnx import helper

from tests.frontend.onnx.support import onnx_type
from tests.generators.onnx.drawing import generates
from tests.generators.onnx.layers import sums_of, weight


def size_of(draw, x, axis):
    return draw.op("Gather", draw.op("Shape", x), draw.const(axis))


def _condition(draw, x):
    """Constants, sizes or values decide it."""
    match draw.pick("given", "size", "value"):
        case "given":
            return draw.setting(draw.pick([True], [False], True, False), "bool", 0.2)
        case "size":
            return draw.op(
                draw.pick("Equal", "Greater"), size_of(draw, x, 0), draw.const(draw.between(1, 3))
            )
    return draw.op("Greater", draw.op("ReduceSum", x, keepdims=0), draw.const(0, "f32"))


@generates("If")
def branches(draw):
    draw.opsets(13)
    rows, width = draw.size(), draw.pick(4, 16)
    x, matrix = (
        draw.given(draw.tame("f32", [rows, width]), 0, fixed=[1]),
        weight(draw, "f32", [width, width]),
    )

    def arm(depth):
        match draw.pick(
            "same",
            "layer",
            "layer",
            "longer",
            "empty",
            "heads",
            "part",
            "nested" if depth else "same",
            "around" if depth else "layer",
        ):
            case "same":
                return draw.op("Identity", x)
            case "layer":
                return draw.op("Relu", draw.op("MatMul", x, matrix))
            case "longer":
                return draw.op("Concat", x, draw.op("MatMul", x, matrix), axis=0)
            case "empty":
                return draw.op("Identity", draw.const(np.zeros([0, width], np.float32)))
            case "heads":
                shape = draw.op(
                    "Concat",
                    draw.op("Slice", draw.op("Shape", x), draw.const([0]), draw.const([1])),
                    draw.const([2, width // 2]),
                    axis=0,
                )
                return draw.op("Flatten", draw.op("Softmax", draw.op("Reshape", x, shape)))
            case "part":
                return draw.op("Slice", x, draw.const([1]), draw.const([3]))
            case "around":
                before = draw.op("Neg", x)
                inner = draw.op("ReduceSum", choice(depth - 1))
                return draw.op("Add", draw.op("MatMul", before, matrix), inner)
        return choice(depth - 1)

    def choice(depth):
        arms = {name: draw.branch(lambda: arm(depth)) for name in ("then_branch", "else_branch")}
        return draw.op("If", _condition(draw, x), **arms)

    sums_of(draw, 10 * width)
    found = choice(1)
    if draw.chance(0.3):
        # As exporters write a squeeze of a size that may be 1.
        is_one = draw.op("Equal", size_of(draw, found, 0), draw.const(1))
        squeezed = draw.branch(lambda: draw.op("Squeeze", found, draw.const([0])))
        found = draw.op(
            "If",
            is_one,
            then_branch=squeezed,
            else_branch=draw.branch(lambda: draw.op("Identity", found)),
        )
        found = draw.op("Reshape", found, draw.const([-1, width]))
    draw.output(draw.op("MatMul", found, matrix) if draw.chance() else found)


@generates("Loop")
def loop(draw):
    draw.opsets(13)
    rows, width, grows, adds = draw.size(1), draw.pick(3, 16), draw.chance(0.3), draw.chance()
    x, matrix = (
        draw.given(draw.tame("f32", [rows, width]), 0.1, fixed=[1]),
        weight(draw, "f32", [width, width]),
    )
    ends_early, has_count = draw.pick((False, True), (True, True), (True, False))
    count = draw.setting(draw.between(adds, 5), constant=0.5) if has_count else None
    going = (
        draw.setting(adds or draw.chance(0.85), "bool", 0.6)
        if ends_early or draw.chance()
        else None
    )
    scatters = not grows and draw.chance()
    outer, ones = draw.op("Neg", x), draw.const(np.ones([1, width], np.float32))

    def body(number, condition, state, total):
        new = draw.op("Tanh", draw.op("MatMul", state, matrix))
        total = draw.op("Add", total, draw.op("Cast", number, to=onnx_type("s32")))
        again = (
            draw.op("Less", total, draw.const(draw.between(0, 7), "s32"))
            if ends_early
            else draw.op("Identity", condition)
        )
        if scatters:
            # Each iteration starts from the same tensor, and writes to another row of it.
            row = draw.op("Reshape", draw.op("Mod", number, draw.const(rows)), draw.const([1, 1]))
            new = draw.op("Add", new, draw.op("ScatterND", outer, row, ones))
        added = [draw.op("Mul", x, draw.op("Cast", total, to=1))] * adds
        return again, draw.op("Concat", x, new, axis=0) if grows else new, total, *added

    graph = draw.branch(body, ("s64", []), ("bool", []), ("f32", [None, width]), ("s32", []))
    draw.tolerance.absolute, draw.tolerance.looser = 3, 100
    draw.emit(count, going, x, draw.setting(0, "s32"), count=2 + adds, body=graph)


@generates("Scan")
def scan(draw):
    draw.opsets(11)
    length, shape = draw.size(1), draw.shape(0, 2, least=1)
    axes = [draw.between(0, len(shape)) for _ in range(3)]
    sources = [
        draw.given(draw.tame("f32", [*shape[:axis], length, *shape[axis:]])) for axis in axes[:2]
    ]

    def body(state, a, b):
        total = draw.op("Add", state, draw.op("Mul", a, b))
        return total, draw.op("Tanh", total)

    sums_of(draw, 4 * length)
    draw.emit(
        draw.given(draw.tame("f32", shape), 0.5),
        *sources,
        count=2,
        body=draw.branch(body, *[("f32", shape)] * 3),
        num_scan_inputs=2,
        scan_input_axes=axes[:2],
        scan_input_directions=[draw.between(0, 1) for _ in range(2)],
        **draw.sometimes(scan_output_axes=axes[2:], scan_output_directions=[1]),
    )


@generates(
    *("ConcatFromSequence", "SequenceAt", "SequenceConstruct", "SequenceEmpty", "SequenceErase"),
    *("SequenceInsert", "SequenceLength", "SequenceMap", "SplitToSequence"),
)
def sequence(draw):
    """A case makes a sequence, changes it and reads it, with its operator among the steps."""
    draw.opsets(17)
    name, shape, length = draw.op_type, draw.shape(1, 3, least=1), draw.between(2, 4)
    axis = draw.axis(len(shape))

    def step(*names):
        return name if name in names else draw.pick(*names)

    def part():
        return draw.given(draw.hostile("f32", shape))

    match step("SequenceConstruct", "SequenceEmpty", "SplitToSequence"):
        case "SequenceConstruct":
            parts = draw.op("SequenceConstruct", *(part() for _ in range(length)))
        case "SequenceEmpty":
            parts = draw.op("SequenceEmpty")
            for _ in range(length):
                parts = draw.op("SequenceInsert", parts, part())
        case _:
            whole = np.concatenate([draw.hostile("f32", shape) for _ in range(length)], axis)
            lengths = draw.pick(draw.const(shape[axis]), draw.const([shape[axis]] * length))
            parts = draw.op("SplitToSequence", draw.given(whole, fixed=[axis]), lengths, axis=axis)
    place = draw.const(draw.between(-length + 1, length - 2))
    match step("SequenceErase", "SequenceInsert", "SequenceMap"):
        case "SequenceErase":
            parts = draw.op("SequenceErase", parts, draw.pick(place, None))
        case "SequenceInsert":
            parts = draw.op("SequenceInsert", parts, part(), draw.pick(place, None))
        case _:
            body = draw.branch(lambda a, b: draw.op("Mul", a, b), ("f32", None), ("f32", None))
            body.output[0].type.CopyFrom(body.input[0].type)
            parts = draw.op("SequenceMap", parts, part(), body=body)
    match step("ConcatFromSequence", "SequenceAt", "SequenceLength"):
        case "ConcatFromSequence":
            draw.output(
                draw.op("ConcatFromSequence", parts, axis=axis, new_axis=draw.between(0, 1))
            )
        case last:
            draw.output(draw.op(last, parts, place if last == "SequenceAt" else None))


@generates("Optional", "OptionalGetElement", "OptionalHasElement")
def optional(draw):
    draw.opsets(18)
    if draw.op_type != "OptionalGetElement" and draw.chance(0.3):
        empty = draw.op("Optional", type=helper.make_tensor_type_proto(1, [2]))
        draw.output(draw.op("OptionalHasElement", empty))
        return
    held = draw.op("Optional", draw.given(draw.hostile("f32", draw.shape())))
    draw.output(
        draw.op(
            "OptionalHasElement" if draw.op_type == "OptionalHasElement" else "OptionalGetElement",
            held,
        )
    )


def has_moments(draw, mean, deviation):
    """Judges a sample by its mean, its deviation and its neighbours' correlation, at six sigma."""

    def check(results):
        sample = (results[0].astype(np.float64).ravel() - mean) / deviation
        moments = sample.mean(), (sample**2).mean() - 1, (sample[1:] * sample[:-1]).mean()
        return (
            f"its moments are off by {moments}"
            if max(map(abs, moments)) > 12 / sample.size**0.5
            else None
        )

    draw.check = check


@generates(
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
    "Bernoulli",
    "Multinomial",
)
def random(draw):
    name, shape, kind = (
        draw.op_type,
        draw.pick([4000], [50, 90], [2, 3, 700]),
        draw.pick("f32", "f64"),
    )
    seed, (a, b) = (
        draw.sometimes(seed=float(draw.between(0, 99))),
        sorted(draw.rng.uniform(0.2, 0.8, 2)),
    )
    if name == "Bernoulli":
        has_moments(draw, a, (a * (1 - a)) ** 0.5)
        draw.emit(draw.given(np.full(shape, a, np.float32)), **seed)
    elif name == "Multinomial":
        has_moments(draw, 2 * a, 2 * (a * (1 - a)) ** 0.5)
        draw.emit(
            draw.given(np.float32([[np.log(1 - a), -np.inf, np.log(a)]] * 2) + 3),
            sample_size=2000,
            **seed,
        )
    else:
        settings = {"mean": a, "scale": b} if "Normal" in name else {"low": a, "high": b + 1}
        has_moments(
            draw, *((a, b) if "Normal" in name else ((a + b + 1) / 2, (b + 1 - a) / 12**0.5))
        )
        like = draw.given(draw.tame(kind, shape)) if name.endswith("Like") else None
        draw.emit(like, shape=None if like else shape, dtype=onnx_type(kind), **settings, **seed)


@generates("Dropout")
def dropout(draw):
    ratio = draw.rng.uniform(0.2, 0.8)
    if draw.opset < 12:
        draw.emit(draw.given(draw.hostile("f32", draw.shape())), ratio=ratio)
    elif draw.chance(0.7):
        training = draw.setting(False, "bool") if draw.chance() else None
        draw.emit(
            draw.given(draw.hostile("f32", draw.shape())),
            draw.setting(ratio, "f32"),
            training,
            count=2,
        )
    else:
        has_moments(draw, 1, (ratio / (1 - ratio)) ** 0.5)
        draw.emit(
            draw.given(np.ones([40, 100], np.float32)),
            draw.setting(ratio, "f32"),
            draw.setting(True, "bool"),
        )
