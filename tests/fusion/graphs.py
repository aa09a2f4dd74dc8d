"""Seeded ONNX graphs that mix layers with the views, reductions and branches around them."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

SIZES = {"B": 3, "L": 13}


class Graph:
    """Each step takes a value and its shape, and returns new ones, or None if it does not apply."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.nodes, self.initializers, self.inputs, self.outputs = [], [], {}, []
        self.earlier = []

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def constant(self, array, dtype=None):
        name = f"c{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(np.asarray(array, dtype), name))
        return name

    def node(self, kind, *inputs, **attributes):
        name = f"t{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], **attributes))
        return name

    def weight(self, shape, axis):
        depth = np.prod(shape) / shape[axis]
        scale = self.random.uniform(0.5, 1.5, shape[axis]) / 70 / depth**0.5
        codes = self.constant(self.random.integers(-128, 128, shape), "i1")
        return self.node("DequantizeLinear", codes, self.constant(scale, "f4"), axis=axis)

    def matmul(self, x, shape):
        if isinstance(shape[-1], int) and len(shape) > 1:
            columns = self.pick(6, 16, 24, 48)
            return self.node("MatMul", x, self.weight((shape[-1], columns), 1)), (
                *shape[:-1],
                columns,
            )
        return None

    def conv(self, x, shape):
        if len(shape) not in (3, 4) or not all(isinstance(size, int) for size in shape[1:]):
            return None
        groups, window, stride = self.pick(1, 1, shape[1]), self.pick(1, 3), self.pick(1, 2)
        features, rank = (
            groups * self.pick(1, 1, 2) if groups > 1 else self.pick(8, 20),
            len(shape) - 2,
        )
        weight = self.weight((features, shape[1] // groups, *[window] * rank), 0)
        bias = self.constant(self.random.standard_normal(features), "f4")
        options = {"pads": [window // 2] * 2 * rank, "strides": [stride] * rank, "group": groups}
        sizes = (-(-size // stride) for size in shape[2:])
        return self.node("Conv", x, weight, bias, **options), (shape[0], features, *sizes)

    def pool(self, x, shape):
        if len(shape) != 4 or not all(isinstance(size, int) and size > 1 for size in shape[2:]):
            return None
        return self.node("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4), shape

    def transpose(self, x, shape):
        order = self.random.permutation(len(shape)).tolist()
        return self.node("Transpose", x, perm=order), tuple(shape[dim] for dim in order)

    def split(self, x, shape):
        if len(shape) > 3 or not isinstance(shape[-1], int) or shape[-1] % 2 or shape[-1] < 4:
            return None
        tail = self.pick((2, shape[-1] // 2), (shape[-1] // 2, 2))
        sizes = self.constant([0] * (len(shape) - 1) + list(tail), "i8")
        return self.node("Reshape", x, sizes), (*shape[:-1], *tail)

    def merge(self, x, shape):
        if len(shape) < 3 or not all(isinstance(size, int) for size in shape[-2:]):
            return None
        size = shape[-2] * shape[-1]
        sizes = self.constant([0] * (len(shape) - 2) + [size], "i8")
        return self.node("Reshape", x, sizes), (*shape[:-2], size)

    def cut(self, x, shape):
        axis = int(self.random.integers(len(shape)))
        if not isinstance(shape[axis], int) or shape[axis] < 4:
            return None
        step = self.pick(1, 2)
        bounds = (self.constant([n], "i8") for n in (1, shape[axis] - 1, axis, step))
        size = -(-(shape[axis] - 2) // step)
        return self.node("Slice", x, *bounds), (*shape[:axis], size, *shape[axis + 1 :])

    def scale(self, x, shape):
        sizes = [self.pick(1, size) if isinstance(size, int) else 1 for size in shape]
        other = self.constant(self.random.uniform(0.5, 2, sizes), "f4")
        return self.node(self.pick("Add", "Mul", "Div", "Sub"), x, other), shape

    def residual(self, x, shape):
        others = [name for name, other in self.earlier if other == shape]
        return self.node(self.pick("Add", "Mul", "Max"), self.pick(*others), x), shape

    def shifted(self, x, shape):
        """Adds an earlier value, moved along one axis."""
        other = self.pick(*(name for name, earlier in self.earlier if earlier == shape))
        axis = self.pick(*(dim for dim, size in enumerate(shape) if isinstance(size, int)))
        if shape[axis] == 1:
            return None
        kept = self.node(
            "Slice", other, *(self.constant([n], "i8") for n in (1, shape[axis], axis))
        )
        sides = self.constant(
            [int(dim == axis) for dim in range(len(shape))] + [0] * len(shape), "i8"
        )
        moved = self.node("Pad", kept, sides, self.constant(0.5, "f4"))
        return self.node("Add", x, moved), shape

    def activation(self, x, shape):
        return self.node(self.pick("Relu", "Sigmoid", "Erf", "Tanh", "Abs"), x), shape

    def softmax(self, x, shape):
        return self.node("Softmax", x, axis=self.pick(-1, -1, 0)), shape

    def reduce(self, x, shape):
        axis = int(self.random.integers(len(shape)))
        total = self.node(self.pick("ReduceMax", "ReduceMean"), x, self.constant([axis], "i8"))
        return self.node("Add", x, total), shape

    def attend(self, x, shape):
        if len(shape) < 3:
            return None
        order = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
        scores = self.node("MatMul", x, self.node("Transpose", x, perm=order))
        scores = self.node("Div", scores, self.constant(64, "f4"))
        return self.node("MatMul", self.node("Softmax", scores), x), shape

    def chain(self, length):
        shape = self.pick((5, 24), ("B", "L", 16), (2, 7, 32), (1, 8, 6, 10), ("B", 4, 7, 8))
        x = f"x{len(self.inputs)}"
        self.inputs[x], self.earlier = shape, [(x, shape)]
        layers = (self.matmul, self.conv)
        others = (self.pool, self.transpose, self.split, self.merge, self.cut, self.scale)
        others += (
            self.shifted,
            self.residual,
            self.activation,
            self.softmax,
            self.reduce,
            self.attend,
        )
        while len(self.earlier) <= length:
            first = len(self.earlier) == 1
            if step := self.pick(*layers * 2, *(() if first else others))(x, shape):
                x, shape = step
                self.earlier.append(step)
        self.outputs += dict.fromkeys([self.earlier[-1], self.pick(*self.earlier[1:])])

    def shortcut(self):
        """A layer plus an input that is padded along the lanes, as in some residual networks."""
        x, shape = f"x{len(self.inputs)}", (3, 21)
        self.inputs[x] = shape
        padded = self.node("Pad", x, self.constant([0, 5, 0, 9], "i8"))
        layer = self.node("MatMul", x, self.weight((21, 35), 1))
        self.outputs.append((self.node("Add", layer, padded), (3, 35)))

    def model(self):
        def ports(pairs):
            return [helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, s) for n, s in pairs]

        graph = helper.make_graph(
            self.nodes, "main", ports(self.inputs.items()), ports(self.outputs), self.initializers
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)

    def feed(self):
        return {
            name: self.random.standard_normal([SIZES.get(size, size) for size in shape], "f4")
            for name, shape in self.inputs.items()
        }
