"""Random chains of operators around quantized layers, where fusion can go wrong.

Each step is drawn for the tensor that the chain has so far, whose values onnxruntime gives.
"""

import numpy as np

from tests.generators.onnx.drawing import Draw, reference
from tests.generators.onnx.layers import weight, window


class Chain:
    """A model under construction, and its latest tensor."""

    def __init__(self, seed):
        self.draw = draw = Draw("chain", seed)
        draw.opset, draw.may_be_empty = 21, False
        shape = [
            draw.between(1, 2),
            *(draw.pick(3, 4, 6, 8, 16, 20) for _ in range(draw.between(1, 3))),
        ]
        if draw.large:
            shape[draw.between(1, len(shape) - 1)] = 1
            shape[shape.index(1, 1)] = min(draw.large[0], 12_000 // int(np.prod(shape)))
        self.name = draw.given(draw.tame("f32", shape), 0, fixed=draw.pick([1], [-1], [1, -1]))
        self.shape, self.earlier = shape, []

    def then(self, name):
        """Goes on from another tensor. Returns its values."""
        self.earlier.append((self.name, self.shape))
        self.name = self.draw.output(name)
        values = reference(self.draw.model(), self.draw.feeds)[-1]
        self.draw.outputs.pop()
        self.shape = list(values.shape)
        return values

    def matmul(self):
        draw, columns = self.draw, self.draw.pick(1, 5, 16, 24, 33, 64)
        if self.shape[-1] % 16 == 0 and draw.chance():
            blocks = self.shape[-1] // 16
            stored = draw.weight("u8", [columns, blocks, 8]), draw.scale([columns, blocks])
            return draw.ms(
                "MatMulNBits",
                self.name,
                *stored,
                K=self.shape[-1],
                N=columns,
                bits=4,
                block_size=16,
            )
        return draw.op("MatMul", self.name, self.stored([self.shape[-1], columns], 1))

    def stored(self, shape, axis):
        draw, around = self.draw, 0.012 / (np.prod(shape) / shape[axis]) ** 0.5
        if draw.chance(0.2):
            return draw.op("Mul", weight(draw, "f32", shape), draw.const(around * 80, "f32"))
        return draw.dq(
            draw.weight("s8", shape),
            draw.scale(draw.pick([], [shape[axis]]), around=around),
            axis=axis,
        )

    def convolution(self):
        draw, (_, depth, *space) = self.draw, self.shape + [0] * (len(self.shape) < 2)
        if not 0 < len(space) < 4:
            return self.matmul()
        _, taps, attributes = window(draw, rank=len(space), dilates=False)
        taps = np.minimum(taps, space).tolist()
        attributes["strides"] = np.minimum(attributes["strides"], taps).tolist()
        groups, outs = draw.pick((1, draw.pick(1, 8, 20)), (1, 16), (depth, 1))
        if "pads" in attributes and draw.chance(0.15):
            filters = self.stored([depth, outs, *taps], 1)
            return draw.op(
                "ConvTranspose", self.name, filters, group=groups, strides=attributes["strides"]
            )
        filters = self.stored([groups * outs, depth // groups, *taps], 0)
        return draw.op(
            "Conv",
            self.name,
            filters,
            draw.const(draw.tame("f32", groups * outs)),
            group=groups,
            **attributes,
        )

    def requantized(self):
        """Where a value lies near a tie, a step may flip, so the scale is one that has none."""
        draw, kind = self.draw, self.draw.pick("u8", "s8")
        values = self.then(self.name)
        for scale in np.abs(values).max() / draw.rng.uniform(20, 100, 50).astype(
            np.float32
        ) + np.float32(1e-6):
            if np.abs(values / scale % 1 - 0.5).min() > 1e-3:
                grid = (
                    draw.const(scale, "f32"),
                    draw.const(draw.between(-9, 9) + 128 * (kind == "u8"), kind),
                )
                return draw.dq(draw.q(self.name, *grid), *grid)
        return self.pointwise()

    def pointwise(self):
        draw, name = (
            self.draw,
            self.draw.pick(
                "Relu", "Tanh", "Sigmoid", "Gelu", "HardSwish", "Neg", "Abs", "Sin", "Softplus"
            ),
        )
        return (
            draw.op(name, self.name)
            if draw.chance(0.8)
            else draw.op("Clip", self.name, draw.const(0, "f32"), draw.const(1.5, "f32"))
        )

    def binary(self):
        draw = self.draw
        alike = [name for name, shape in self.earlier if shape == self.shape]
        other = (
            draw.pick(*alike)
            if alike and draw.chance(0.7)
            else draw.given(draw.tame("f32", draw.broadcast_from(self.shape)), 0.7)
        )
        return draw.op(
            draw.pick("Add", "Mul", "Sub", "Max"), *draw.rng.permutation([self.name, other])
        )

    def move(self):
        draw, shape, axis = self.draw, self.shape, self.draw.between(0, len(self.shape) - 1)
        match draw.pick(
            "transpose",
            "transpose",
            "join",
            "split",
            "slice",
            "pad",
            "concat",
            "gather",
            "diagonal",
        ):
            case "transpose":
                return draw.op(
                    "Transpose", self.name, perm=draw.rng.permutation(len(shape)).tolist()
                )
            case "join" if axis + 1 < len(shape):
                return draw.op(
                    "Reshape", self.name, draw.const([*[0] * axis, -1, *shape[axis + 2 :]])
                )
            case "split" if shape[axis] % 2 == 0 and len(shape) < 5:
                return draw.op(
                    "Reshape",
                    self.name,
                    draw.const([*[0] * axis, *draw.pick([-1, 2], [2, -1]), *shape[axis + 1 :]]),
                )
            case "slice":
                start, end, step = draw.pick(
                    (shape[axis] // 2, 999, 1), (0, 999, 2), (-1, -999, -1), (-1, 999, 1)
                )
                return draw.op(
                    "Slice", self.name, *(draw.const([each]) for each in (start, end, axis, step))
                )
            case "pad":
                mode = draw.pick("constant", "constant", "edge", "wrap")
                return draw.op(
                    "Pad",
                    self.name,
                    draw.const([1, draw.between(0, 1)]),
                    None,
                    draw.const([axis]),
                    mode=mode,
                )
            case "concat":
                return draw.op("Concat", self.name, draw.op("Neg", self.name), axis=axis)
            case "diagonal" if len(shape) > 2 and shape[-1] == shape[-2]:
                return draw.op("Einsum", self.name, equation="...ii->...i")
        return draw.op(
            "Gather", self.name, draw.const(draw.rng.integers(0, shape[axis], 3)), axis=axis
        )

    def reduction(self):
        draw, shape, axis = self.draw, self.shape, self.draw.between(0, len(self.shape) - 1)
        match draw.pick("softmax", "norm", "reduce", "pool", "attend"):
            case "softmax":
                return draw.op(
                    draw.pick("Softmax", "LogSoftmax"), self.name, axis=draw.pick(-1, axis)
                )
            case "norm":
                return draw.op(
                    "LayerNormalization",
                    self.name,
                    draw.const(draw.tame("f32", shape[-1])),
                    epsilon=0.1,
                )
            case "pool" if 2 < len(shape) < 6:
                taps = np.minimum(shape[2:], draw.between(2, 3)).tolist()
                return draw.op(
                    draw.pick("MaxPool", "AveragePool"),
                    self.name,
                    kernel_shape=taps,
                    strides=[draw.between(1, 2)] * len(taps),
                )
            case "attend" if len(shape) > 1:
                keys = draw.op(
                    "Transpose",
                    self.name,
                    perm=[*range(len(shape) - 2), len(shape) - 1, len(shape) - 2],
                )
                scores = draw.op(
                    "Mul", draw.op("MatMul", self.name, keys), draw.const(1 / shape[-1], "f32")
                )
                return draw.op("MatMul", draw.op("Softmax", scores), self.name)
        keeps = int(len(shape) < 3 or draw.chance())
        return draw.op(
            draw.pick("ReduceMean", "ReduceMax"), self.name, draw.const([axis]), keepdims=keeps
        )


class ImageChain(Chain):
    """The steps of a convolutional network, on images that its kernels leave channels-last."""

    def __init__(self, seed):
        self.draw = draw = Draw("images", seed)
        draw.opset, draw.may_be_empty = 21, False
        space = [draw.between(3, 19) for _ in range(draw.pick(1, 2, 2))]
        shape = [draw.between(1, 2), draw.pick(1, 3, 4, 16), *space]
        self.name = draw.given(draw.tame("f32", shape), 0, fixed=[1])
        self.shape, self.earlier = shape, []

    def filters(self, kind, outs, taps, groups=1, **attributes):
        draw, depth, rank = self.draw, self.shape[1], len(self.shape) - 2
        shape = [groups * outs, depth // groups] if kind == "Conv" else [depth, outs]
        stored = self.stored([*shape, *[taps] * rank], int(kind != "Conv"))
        bias = draw.const(draw.tame("f32", groups * outs))
        return draw.op(kind, self.name, stored, bias, group=groups, **attributes)

    def same_size(self):
        draw, taps = self.draw, self.draw.pick(1, 3, 3, 5)
        outs, groups = draw.pick(
            (draw.pick(1, 4, 8, 12, 16, 24, 33), 1), (20, 1), (1, self.shape[1])
        )
        return self.filters("Conv", outs, taps, groups, pads=[taps // 2] * 2 * len(self.shape[2:]))

    def spread(self):
        (taps, stride), rank = self.draw.pick((2, 2), (4, 2), (3, 2), (3, 3)), len(self.shape) - 2
        pads = [self.draw.between(0, 1) for _ in range(2 * rank)]
        outs = self.draw.pick(1, 8, 24)
        return self.filters("ConvTranspose", outs, taps, strides=[stride] * rank, pads=pads)

    def resize(self):
        scales = [1, 1, *(self.draw.pick(1, 2, 2, 4) for _ in self.shape[2:])]
        mode = self.draw.pick("nearest", "linear")
        return self.draw.op("Resize", self.name, None, self.draw.const(scales, "f32"), mode=mode)

    def join(self):
        draw, (batch, _, *space) = self.draw, self.shape
        alike = [
            name for name, shape in self.earlier[1:] if [shape[0], *shape[2:]] == [batch, *space]
        ]
        parts = [self.name, self.same_size(), *alike[-draw.between(1, 2) :]]
        return draw.op("Concat", *draw.rng.permutation(parts), axis=1)

    def channels(self):
        draw, depth = self.draw, self.shape[1]
        if depth < 4 or draw.chance():
            pads = draw.const([draw.pick(0, 3, 16), draw.pick(4, 13)])
            return draw.op("Pad", self.name, pads, None, draw.const([1]))
        ends = draw.pick((0, depth // 2), (depth // 2, depth), (1, depth - 1))
        return draw.op("Slice", self.name, *(draw.const([each]) for each in (*ends, 1)))

    def pool(self):
        draw, rank, taps = self.draw, len(self.shape) - 2, self.draw.pick(3, 5)
        if draw.chance(0.3):
            return draw.op("Sub", self.name, draw.op("ReduceMin", self.name))
        return draw.op(
            draw.pick("MaxPool", "AveragePool"),
            self.name,
            kernel_shape=[taps] * rank,
            pads=[taps // 2] * 2 * rank,
        )


def image_case(seed):
    chain = ImageChain(seed)
    others = (
        *(chain.same_size, chain.same_size, chain.spread, chain.resize, chain.join, chain.join),
        *(chain.channels, chain.pool, chain.pointwise, chain.binary),
    )
    count = chain.draw.between(2, 4)
    steps = [chain.same_size, *(chain.draw.pick(*others) for _ in range(count)), chain.same_size]
    return _finished(chain, steps)


def case(seed):
    chain = Chain(seed)
    draw, layers = chain.draw, (chain.matmul, chain.convolution)
    others = (
        chain.pointwise,
        chain.binary,
        chain.move,
        chain.move,
        chain.reduction,
        chain.requantized,
        *layers,
    )
    steps = [draw.pick(*others) for _ in range(draw.between(3, 7))]
    steps.insert(draw.between(0, 2), draw.pick(*layers))
    return _finished(chain, steps)


def _finished(chain, steps):
    draw, largest = chain.draw, 1
    for step in steps:
        if np.prod(chain.shape) < 20_000:
            largest = max(largest, np.abs(chain.then(step())).max())
    draw.output(chain.name)
    if (
        draw.chance(0.3)
        and (side := draw.pick(*chain.earlier[1:] or chain.earlier)[0]) != chain.name
    ):
        draw.output(side)
    draw.tolerance.absolute, draw.tolerance.looser = largest, 2
    return draw.case()
